"""The rows of the ledger. Times are seconds since the epoch on the database's clock.

Every change is a compare-and-swap on `stamp`, so a late or rival writer can never overwrite a newer record.
"""

from __future__ import annotations

from enum import StrEnum
from typing import ClassVar

import attrs


class WriteState(StrEnum):
    FREE = "free"
    RUNNING = "running"
    DONE = "done"
    UNKNOWN = "unknown"
    QUEUED = "queued"
    DELEGATED = "delegated"  # an alternative took it and has not settled: its record is the truth
    UNDOING = "undoing"
    UNDONE = "undone"
    UNDO_FAILED = "undo_failed"


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    DEAD = "dead"
    DROPPED = "dropped"  # by a person


class TurnState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


class IncidentState(StrEnum):
    OPEN = "open"
    RESOLVED = "resolved"


@attrs.frozen(kw_only=True, slots=False)
class Record:
    table: ClassVar[str]
    lease_column: ClassVar[str] = "lease_until"

    id: str
    tool: str
    created_at: float
    updated_at: float
    holder: str | None = None
    """Who is working on it now."""
    stamp: str | None = None
    """Changes with every save. None on a record that was never saved."""


@attrs.frozen(kw_only=True, slots=False)
class WriteRecord(Record):
    table = "degrade_writes"

    state: WriteState = attrs.field(converter=WriteState)
    key: str
    """The key in short, for the person who has to settle it."""
    owner: str | None
    fingerprint: str
    """A hash of each argument that a repeat must match, as `name=hash` words."""
    request_id: str
    lease_until: float = 0.0
    doubt: bool = attrs.field(default=False, converter=bool)
    """An attempt may have taken effect. Only a result, a confirmation or a person clears this."""
    ended_at: float | None = None
    """When the last body in doubt stopped running."""
    ttl: float | None = None
    expires_at: float | None = None
    result: bytes | None = None
    error_type: str | None = None
    turn: str | None = None
    session: str | None = None
    """Set for irreversible writes only, of which later turns are told."""
    given: bool = attrs.field(default=False, converter=bool)
    """A caller outside its turn has had the result, so it must not be undone."""
    job: str | None = None
    via: str | None = None
    """The record of the alternative that was handed this write."""


@attrs.frozen(kw_only=True, slots=False)
class JobRecord(Record):
    table = "degrade_jobs"
    lease_column = "due_at"

    state: JobState = attrs.field(converter=JobState)
    due_at: float | None
    """When a worker should next look at it: its next try, the end of its lease, or an owed `notify`."""
    not_before: float = 0.0
    """A server's `retry_after`."""
    give_up_at: float
    attempts: int = 0
    arguments: bytes
    write_id: str | None = None
    owner: str | None = None
    origin: str
    """The `Origin` of the call, as JSON."""
    result: bytes | None = None
    error_type: str | None = None
    notifications: int = 0
    """How often telling of the final outcome has been tried."""
    notice: str | None = None
    age: float | None = None
    """With `notice`, what marks the final outcome, for a `notify` that is tried later."""
    irreversible: str | None = None
    """A tool with no key that a try has started, and that another try would run again."""
    subject: str | None = None
    """The write or job inside it that it ended on."""


@attrs.frozen(kw_only=True, slots=False)
class TurnRecord(Record):
    """Exists only for a turn that writes, or that pauses with a notice owed."""

    table = "degrade_turns"

    state: TurnState = attrs.field(converter=TurnState)
    turn_id: str
    lease_until: float = 0.0
    barred: str = ""
    """One a line, the keyless irreversible tools that may not run again in this turn."""
    notices: str = "[]"
    """As JSON, what the user is owed for results from before a pause."""


@attrs.frozen(kw_only=True, slots=False)
class IncidentRecord(Record):
    table = "degrade_incidents"
    lease_column = "due_at"

    state: IncidentState = attrs.field(converter=IncidentState)
    kind: str
    error_type: str
    reason: str
    subject: str | None = None
    """The latest unknown write or dead job in it."""
    last_at: float
    count: int = 1
    told: int = 0
    """The count in the last alert that was delivered."""
    attempts: int = 0
    quiet_until: float = 0.0
    due_at: float | None
    """When an alert is next owed."""
