"""The ledger on a PostgreSQL server, for several machines."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import psycopg
import psycopg_pool

from degrade.core.clock import Clock
from degrade.core.errors import LedgerError
from degrade.ledger.store import AT_EXIT, Execute, Ledger

T = TypeVar("T")

PATIENCE_SECONDS = 15.0
"""How long to wait for a lock, or for a server that is restarting."""
CLOCK_REFRESH_SECONDS = 5.0

_inherited: list[object] = []
"""A parent's pools. Closing or collecting one in a forked child would end the parent's sessions."""


class PostgresLedger(Ledger):
    begin = "BEGIN"
    has_schema = (
        "SELECT 1 FROM pg_tables WHERE tablename = 'degrade_schema' AND schemaname = ANY(current_schemas(false))"
    )
    networked = True
    migration_lock: str = "SELECT pg_advisory_xact_lock(28259006789608549)"

    def __init__(self, url: str, clock: Clock, create: bool) -> None:
        self.pool: psycopg_pool.ConnectionPool[Any] | None = None
        parts = _parse(url)
        location = _without_secrets(parts)
        super().__init__(location, location, create)
        self.url: str = url
        self.clock: Clock = clock
        self.options: dict[str, Any] = {"autocommit": True} | {
            name: value
            for name, value in {
                "connect_timeout": 5,
                "tcp_user_timeout": int(PATIENCE_SECONDS * 1000),
            }.items()
            if name not in parts
        }
        self._offset, self._measured = 0.0, float("-inf")

    def reset(self) -> None:
        super().reset()
        if self.pool is not None:
            _inherited.append(self.pool)
            self.pool = None

    def now(self) -> float:
        # The server's time is carried forward on our monotonic clock, which saves a round trip on most calls.
        if time.monotonic() - self._measured > CLOCK_REFRESH_SECONDS:
            sql = "SELECT extract(epoch FROM clock_timestamp())::float8"
            self._offset = self.run(lambda execute: execute(sql, ()).fetchall()[0][0] - time.monotonic())
            self._measured = time.monotonic()
        return time.monotonic() + self._offset + self.clock.skew()

    def exists(self) -> bool:
        return True

    def run(self, work: Callable[[Execute], T]) -> T:
        give_up = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                # A short wait, since a pool that has failed to connect tries again only for a new request.
                with (self.pool or self._connect()).connection(timeout=1) as connection:
                    return work(_execute_on(connection))
            except psycopg.Error as error:
                if self.closed or not _is_outage(error) or time.monotonic() > give_up:
                    raise LedgerError(
                        f"The ledger {self.name} failed: {str(error).strip().partition(chr(10))[0]}. Check the URL, "
                        "and that the server is up, has space and lets this user write."
                    ) from error
                time.sleep(0.05)

    def _connect(self) -> psycopg_pool.ConnectionPool[Any]:
        with self.lock:
            if self.closed:
                raise LedgerError(f"The ledger {self.name} has been closed.")
            if self.pool is None:
                # Outside the pool, which would hide a wrong password behind a timeout.
                with psycopg.connect(self.url, **self.options) as connection:
                    _set_up(connection)
                    self.migrate(_execute_on(connection))
                self.pool = psycopg_pool.ConnectionPool(
                    self.url,
                    kwargs=self.options,
                    min_size=0,
                    max_size=8,
                    configure=_set_up,
                    reconnect_timeout=0.5,  # then the next caller tries, so no long backoff outlasts a restart
                    open=True,
                )
                AT_EXIT.add(self.disconnect)
            return self.pool

    def disconnect(self) -> None:
        AT_EXIT.discard(self.disconnect)
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close(timeout=1)

    def close(self) -> None:
        self.closed = True
        self.disconnect()


def _parse(url: str) -> dict[str, str]:
    """No error here quotes the URL, and a password that has spilled into another part is refused."""
    with suppress(psycopg.Error):
        parts = {name: str(value) for name, value in psycopg.conninfo.conninfo_to_dict(url).items()}
        if re.fullmatch(r"[\d,]*", parts.get("port", "")) and "@" not in parts.get("host", "") + parts.get(
            "dbname", ""
        ):
            return parts
    raise LedgerError(
        "The ledger's URL is malformed. Write postgresql://user:password@host:port/db, with the password "
        "percent-encoded."
    )


def _without_secrets(parts: dict[str, str]) -> str:
    rest = {name: value for name, value in parts.items() if not re.search("password|secret|scram", name)}
    user = quote(rest.pop("user"), safe="") + "@" if "user" in rest else ""
    host = rest.pop("host") if re.fullmatch(r"[\w.-]+", rest.get("host", "")) else ""
    port = ":" + rest.pop("port") if host and "port" in rest else ""
    database = quote(rest.pop("dbname", ""), safe="")
    return f"postgresql://{user}{host}{port}/{database}?{urlencode(rest, quote_via=quote)}".rstrip("?")


def _set_up(connection: psycopg.Connection[Any]) -> None:
    connection.execute("SELECT set_config('lock_timeout', %s, false)", [str(int(PATIENCE_SECONDS * 1000))])
    connection.execute("SET default_transaction_isolation = 'read committed'")
    # An intent that is not on disk before the body starts could let a write run twice.
    connection.execute(
        "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
    )


def _execute_on(connection: psycopg.Connection[Any]) -> Execute:
    return lambda sql, params: connection.execute(sql.replace("?", "%s").encode(), params)


def _is_outage(error: psycopg.Error) -> bool:
    if not isinstance(error, psycopg.OperationalError):
        return False
    if error.sqlstate is not None:
        return error.sqlstate.startswith(("08", "40", "57P"))
    return not any(
        words in str(error) for words in ("authentication failed", "does not exist", "no password", "pg_hba")
    )
