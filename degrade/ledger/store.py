"""The ledger's SQL, shared by both databases. Every method blocks, and raises only `LedgerError`."""

from __future__ import annotations

import abc
import atexit
import operator
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import attrs

from degrade.core.errors import LedgerError
from degrade.core.threads import Forkable
from degrade.core.world import new_id
from degrade.ledger import schema
from degrade.ledger.records import IncidentRecord, JobRecord, Record, TurnRecord, WriteRecord

R = TypeVar("R", bound=Record)
T = TypeVar("T")

Execute: TypeAlias = Callable[[str, Sequence[Any]], Any]
"""Runs one statement with `?` placeholders, and returns its cursor."""

AT_EXIT: set[Callable[[], None]] = set()
"""What closes connections. Exit hooks run newest first, so those of jobs and alerts still have their ledger."""


@atexit.register
def _disconnect() -> None:
    for disconnect in list(AT_EXIT):
        disconnect()


class _Lost(Exception):
    """Rolls a transaction back."""


class _Table:
    def __init__(self, cls: type[Record]) -> None:
        self.columns = [field.name for field in attrs.fields(cls)]
        self.values = operator.attrgetter(*self.columns)
        names, table = ", ".join(self.columns), cls.table
        self.select = f"SELECT {names} FROM {table} WHERE "
        # Both accept their own new stamp, so they can be sent again when a lost connection hid the commit.
        self.insert = (
            f"INSERT INTO {table} ({names}) VALUES ({', '.join('?' for _ in self.columns)}) "
            f"ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp WHERE {table}.stamp = excluded.stamp"
        )
        changes = ", ".join(f"{name} = ?" for name in self.columns[1:])
        self.update = f"UPDATE {table} SET {changes} WHERE id = ? AND stamp IN (?, ?)"


_TABLES = {cls.table: _Table(cls) for cls in (WriteRecord, JobRecord, TurnRecord, IncidentRecord)}


class Ledger(Forkable, abc.ABC):
    begin: str
    """Starts a transaction that will write."""
    has_schema: str
    """Selects a row if the table `degrade_schema` exists."""
    migration_lock: str | None = None
    networked = False
    """Whether other machines can reach it."""

    def __init__(self, name: str, location: str, create: bool) -> None:
        super().__init__()
        self.name = name
        """For messages. Never holds a password."""
        self.location = location
        """Its path, or its URL without secrets."""
        self.option: str = f" --ledger {shlex.quote(location)}"
        """What a `degrade` command needs in order to find this ledger."""
        self.create = create
        self.closed = False

    @abc.abstractmethod
    def run(self, work: Callable[[Execute], T]) -> T:
        """Do `work` on a connection in autocommit mode. It may be run again if the connection is lost."""

    @abc.abstractmethod
    def now(self) -> float:
        """The database's clock."""

    @abc.abstractmethod
    def exists(self) -> bool:
        """False if nothing can have been stored yet, so that readers need not create it."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def get(self, cls: type[R], id: str) -> R | None:
        found = self.select(cls, "id = ?", id)
        return found[0] if found else None

    def select(self, cls: type[R], where: str, *params: Any) -> list[R]:
        """The records that match `where`, which is our own SQL: values go in `params`."""
        table = _TABLES[cls.table]
        rows = self.run(lambda execute: execute(table.select + where, params).fetchall())
        try:
            return [cls(**dict(zip(table.columns, row, strict=True))) for row in rows]
        except ValueError as error:
            raise LedgerError(f"The ledger {self.name} is corrupt ({error}). Restore it from a backup.") from None

    def save(self, record: R, *others: Record) -> R | None:
        """Store all the records, or none and return None if somebody has changed one since it was read."""
        statements = []
        records: tuple[Record, ...] = (record, *others)
        now = self.now()
        saved = [attrs.evolve(each, stamp=new_id(), updated_at=now) for each in records]
        for old, new in zip(records, saved, strict=True):
            table = _TABLES[new.table]
            values = table.values(new)
            if old.stamp is None:
                statements.append((table.insert, values))
            else:
                statements.append((table.update, (*values[1:], new.id, old.stamp, new.stamp)))

        def change(execute: Execute) -> None:
            for sql, params in statements:
                if execute(sql, params).rowcount != 1:
                    raise _Lost

        try:
            self.run((lambda execute: self._atomically(execute, change)) if others else change)
        except _Lost:
            return None
        return saved[0]  # type: ignore[return-value]

    def amend(self, cls: type[R], id: str, change: Callable[[R], R | None]) -> R | None:
        """Read, change and save a record until no rival is in the way. None if it is gone or `change` declines."""
        while (record := self.get(cls, id)) is not None and (changed := change(record)) is not None:
            if (saved := self.save(changed)) is not None:
                return saved
        return None

    def delete(self, records: Sequence[Record]) -> int:
        """Remove those of the records that nobody has changed since they were read. Returns how many."""

        def remove(execute: Execute) -> int:
            sql = "DELETE FROM {} WHERE id = ? AND stamp = ?"
            return sum(execute(sql.format(each.table), (each.id, each.stamp)).rowcount for each in records)

        return self.run(lambda execute: self._atomically(execute, remove)) if records else 0

    def renew(self, cls: type[Record], id: str, holder: str, lease: float) -> None:
        sql = f"UPDATE {cls.table} SET {cls.lease_column} = ? WHERE id = ? AND holder = ?"
        params = self.now() + lease, id, holder
        self.run(lambda execute: execute(sql, params))

    def _atomically(self, execute: Execute, work: Callable[[Execute], T]) -> T:
        execute(self.begin, ())
        try:
            result = work(execute)
            execute("COMMIT", ())
            return result
        except BaseException:
            with suppress(Exception):  # the database may have ended the transaction itself
                execute("ROLLBACK", ())
            raise

    def missing(self) -> LedgerError:
        return LedgerError(f"There is no ledger in {self.name}. Name yours with --ledger or DEGRADE_LEDGER.")

    def version(self, execute: Execute) -> int:
        """The stored format, 0 for an empty database. Raises if this is not a ledger that we may use."""
        found = 0
        if execute(self.has_schema, ()).fetchall():
            found = int(execute("SELECT COALESCE(MAX(version), 0) FROM degrade_schema", ()).fetchall()[0][0])
        if found > schema.VERSION:
            raise LedgerError(
                f"The ledger {self.name} has format {found}, and this release of degrade knows formats up to "
                f"{schema.VERSION}. Upgrade degrade."
            )
        if not (found or self.create):
            raise self.missing()
        return found

    def migrate(self, execute: Execute) -> None:
        """Bring a new or older ledger up to date."""

        def upgrade(execute: Execute) -> None:
            if self.migration_lock:
                execute(self.migration_lock, ())
            execute("CREATE TABLE IF NOT EXISTS degrade_schema (version INTEGER NOT NULL)", ())
            for at in range(self.version(execute), schema.VERSION):
                for statement in schema.MIGRATIONS[at]:
                    execute(statement, ())
                execute("INSERT INTO degrade_schema VALUES (?)", (at + 1,))

        if self.version(execute) < schema.VERSION:
            self._atomically(execute, upgrade)
