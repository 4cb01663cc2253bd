"""Finding this world's ledger."""

from __future__ import annotations

import os

from degrade.core.clock import Clock
from degrade.core.errors import LedgerError
from degrade.core.world import World
from degrade.ledger.store import Ledger

DEFAULT_PATH = os.path.join(".degrade", "ledger.db")


def default_location() -> str:
    return os.environ.get("DEGRADE_LEDGER") or DEFAULT_PATH


def open_ledger(location: str, clock: Clock, *, create: bool = True) -> Ledger:
    """A ledger for a path or a URL. It connects when first used."""
    scheme, is_url, _ = location.partition("://")
    if scheme in ("postgresql", "postgres") and is_url:
        try:
            from degrade.ledger.postgres import PostgresLedger
        except ImportError as error:
            raise LedgerError("A PostgreSQL ledger needs degrade's `postgres` extra. Install it.") from error
        return PostgresLedger(location, clock, create)
    if is_url or location == ":memory:":
        raise LedgerError(f"The ledger must be a file's path or a postgresql:// URL, and not {scheme}{is_url}.")
    from degrade.ledger.sqlite import SqliteLedger

    return SqliteLedger(location, clock, create)


def open_named(option: str | None, clock: Clock) -> Ledger:
    """The existing ledger that a command names."""
    return open_ledger(with_secrets(option) if option else default_location(), clock, create=False)


def with_secrets(location: str) -> str:
    """Our messages print a URL without its password, which `DEGRADE_LEDGER` may have."""
    whole = default_location()
    return whole if "://" in location and open_ledger(whole, Clock()).location == location else location


class Ledgers:
    """The ledgers that a world has opened, by their setting. A relative path is fixed at its first use."""

    def __init__(self, world: World) -> None:
        self.opened: dict[str | None, Ledger] = {}

    def close(self) -> None:
        for ledger in self.opened.values():
            ledger.close()


def ledger_of(world: World) -> Ledger:
    opened, setting = world.service(Ledgers).opened, world.settings.ledger
    if (ledger := opened.get(setting)) is not None:
        return ledger
    if setting is not None:
        location = setting
    elif world.default_ledger is not None:
        location = world.default_ledger()
    else:
        location = default_location()
    return opened.setdefault(setting, open_ledger(location, world.clock))
