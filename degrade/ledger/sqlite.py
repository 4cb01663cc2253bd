"""The ledger in a file, for any number of processes on one machine."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from degrade.core.clock import Clock
from degrade.core.errors import LedgerError
from degrade.ledger.store import Execute, Ledger

T = TypeVar("T")

BUSY_SECONDS = 15.0
"""How long to wait for another writer."""

_ADVICE = {
    "BUSY": "is locked by another process. End that process's transaction",
    "READONLY": "is read-only. Give this user write access to the file and its folder",
    "CANTOPEN": "cannot be opened. Check that it is a file, and that this user may write to it and its folder",
    "FULL": "is on a full disk. Free some space",
    "IOERR": "could not be read or written. Check the disk and its free space",
    "CORRUPT": "is corrupt. Restore it from a backup: a new one would not know of earlier writes",
    "NOTADB": "is corrupt, or is not a ledger. Check the path, or restore it from a backup",
}

_open: weakref.WeakSet[SqliteLedger] = weakref.WeakSet()


class SqliteLedger(Ledger):
    begin = "BEGIN IMMEDIATE"
    has_schema = "SELECT 1 FROM sqlite_master WHERE name = 'degrade_schema'"

    def __init__(self, path: str, clock: Clock, create: bool) -> None:
        self.path: str = os.path.abspath(os.path.expanduser(path))
        super().__init__(self.path, self.path, create)
        self.clock = clock
        self.connection: sqlite3.Connection | None = None
        _open.add(self)

    def now(self) -> float:
        return self.clock.time()

    def exists(self) -> bool:
        return self.connection is not None or os.path.exists(self.path)

    def run(self, work: Callable[[Execute], T]) -> T:
        if not self.lock.acquire(timeout=2 * BUSY_SECONDS):
            raise LedgerError(f"The ledger {self.name} {_ADVICE['BUSY']}.")
        try:
            return work((self.connection or self._connect()).execute)
        except sqlite3.Error as error:
            code = (getattr(error, "sqlite_errorname", None) or "_").split("_")[1]
            raise LedgerError(f"The ledger {self.name} {_ADVICE.get(code, 'failed')} ({error}).") from error
        except OSError as error:
            raise LedgerError(
                f"The ledger {self.name} cannot be created ({error.strerror}). Name a writable place with "
                "configure(ledger=...) or DEGRADE_LEDGER."
            ) from error
        finally:
            self.lock.release()

    def _connect(self) -> sqlite3.Connection:
        if self.closed:
            raise LedgerError(f"The ledger {self.name} has been closed.")
        if not (self.create or self.exists()):
            raise self.missing()
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self.version(connection.execute)  # before anything changes a file that is not ours to use
            _use_wal(connection)
            connection.execute("PRAGMA synchronous = FULL")
            self.migrate(connection.execute)
        except BaseException:
            connection.close()
            raise
        self.connection = connection
        return connection

    def disconnect(self) -> None:
        with self.lock:
            if self.connection is not None:
                self.connection.close()
                self.connection = None

    def close(self) -> None:
        self.closed = True
        self.disconnect()


def _use_wal(connection: sqlite3.Connection) -> None:
    # Switching a new file ignores the busy timeout when two processes try at once.
    give_up = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > give_up:
                raise
            time.sleep(0.005)


_forking: dict[int, list[SqliteLedger]] = {}
"""By thread, the ledgers that it has locked for a fork."""


def _before_fork() -> None:
    # A child that inherits a connection believes it holds the parent's file locks, and can corrupt the file.
    locked = _forking[threading.get_ident()] = []
    for ledger in sorted(_open, key=id):
        ledger.lock.acquire()
        locked.append(ledger)
        ledger.disconnect()


def _after_fork_in_parent() -> None:
    for ledger in _forking.pop(threading.get_ident(), ()):
        ledger.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_forking.clear)
