"""The tables. One text serves SQLite and PostgreSQL.

Stored ledgers must open in every later release: never edit a migration, add one.
"""

_RECORD = """
    id TEXT PRIMARY KEY, tool TEXT NOT NULL, state TEXT NOT NULL, holder TEXT, stamp TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL
"""

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        f"""CREATE TABLE degrade_writes ({_RECORD},
            key TEXT NOT NULL, owner TEXT, fingerprint TEXT NOT NULL, request_id TEXT NOT NULL,
            lease_until DOUBLE PRECISION NOT NULL, doubt BOOLEAN NOT NULL, ended_at DOUBLE PRECISION,
            ttl DOUBLE PRECISION, expires_at DOUBLE PRECISION, result BYTEA, error_type TEXT,
            turn TEXT, session TEXT, given BOOLEAN NOT NULL, job TEXT, via TEXT)""",
        "CREATE INDEX degrade_writes_state ON degrade_writes (state, updated_at)",
        "CREATE INDEX degrade_writes_turn ON degrade_writes (turn) WHERE turn IS NOT NULL",
        "CREATE INDEX degrade_writes_session ON degrade_writes (session, created_at) WHERE session IS NOT NULL",
        "CREATE INDEX degrade_writes_via ON degrade_writes (via) WHERE via IS NOT NULL",
        f"""CREATE TABLE degrade_jobs ({_RECORD},
            due_at DOUBLE PRECISION, not_before DOUBLE PRECISION NOT NULL, give_up_at DOUBLE PRECISION NOT NULL,
            attempts INTEGER NOT NULL, arguments BYTEA NOT NULL, write_id TEXT, owner TEXT, origin TEXT NOT NULL,
            result BYTEA, error_type TEXT, notifications INTEGER NOT NULL,
            notice TEXT, age DOUBLE PRECISION, irreversible TEXT, subject TEXT)""",
        "CREATE INDEX degrade_jobs_state ON degrade_jobs (state, updated_at)",
        "CREATE INDEX degrade_jobs_due ON degrade_jobs (tool, due_at) WHERE due_at IS NOT NULL",
        f"""CREATE TABLE degrade_turns ({_RECORD},
            turn_id TEXT NOT NULL, lease_until DOUBLE PRECISION NOT NULL, barred TEXT NOT NULL,
            notices TEXT NOT NULL)""",
        "CREATE INDEX degrade_turns_state ON degrade_turns (state, updated_at)",
        f"""CREATE TABLE degrade_incidents ({_RECORD},
            kind TEXT NOT NULL, error_type TEXT NOT NULL, reason TEXT NOT NULL, subject TEXT,
            last_at DOUBLE PRECISION NOT NULL,
            count INTEGER NOT NULL, told INTEGER NOT NULL, attempts INTEGER NOT NULL,
            quiet_until DOUBLE PRECISION NOT NULL, due_at DOUBLE PRECISION)""",
        "CREATE INDEX degrade_incidents_state ON degrade_incidents (state, updated_at)",
        "CREATE INDEX degrade_incidents_tool ON degrade_incidents (tool, created_at)",
        "CREATE INDEX degrade_incidents_due ON degrade_incidents (tool, due_at) WHERE due_at IS NOT NULL",
    ),
)

VERSION = len(MIGRATIONS)
