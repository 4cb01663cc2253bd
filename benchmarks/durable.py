"""A write that is on disk before it starts and after it ends, by degrade and by DBOS, both on SQLite.

Both commit with `synchronous=FULL`, which is read back from each one's connection. DBOS leaves SQLite's rollback
journal on, and is faster with the write-ahead log that degrade uses, so it is timed both ways. Its workflow calls the
tool directly: a step, which its users would add, costs a further commit.
"""

import itertools
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import degrade
from benchmarks.timing import OURS, Driver, driver, expect, scratch_ledger
from degrade.core.world import runtime
from degrade.ledger.opening import ledger_of

FULL = 2
JOURNALS = {"DBOS": "delete", "DBOS with WAL": "wal"}

runs = itertools.count()


def charge(order_id: str, cents: int) -> dict[str, Any]:
    return {"order_id": order_id, "cents": cents, "run": next(runs)}


async def acharge(order_id: str, cents: int) -> dict[str, Any]:
    return charge(order_id, cents)


@contextmanager
def _dbos(path: Path, journal: str, run: Driver) -> Iterator[Any]:
    from dbos import DBOS, SetWorkflowID

    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA journal_mode = {journal}")
    # With no Conductor key and no OTLP, this version opens no port and sends nothing.
    config = {"system_database_url": f"sqlite:///{path}", "enable_otlp": False, "auto_upgrade": False}
    instance = DBOS(config={"name": "benchmark", "log_level": "CRITICAL", **config})
    workflow = DBOS.workflow()(acharge if run.is_async else charge)

    def keyed(order_id: str, cents: int) -> Any:
        with SetWorkflowID(order_id):
            return workflow(order_id, cents)

    async def akeyed(order_id: str, cents: int) -> Any:
        with SetWorkflowID(order_id):
            return await workflow(order_id, cents)

    DBOS.launch()
    try:
        with instance._sys_db.engine.connect() as connection:
            found = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("synchronous", "journal_mode")]
        expect(found, [FULL, journal], "DBOS's durability")
        yield akeyed if run.is_async else keyed
    finally:
        DBOS.destroy(destroy_registry=True)


def measure(mode: str, replay: bool, rounds: int) -> dict[str, float]:
    times: dict[str, float] = {}
    # DBOS is one to a process and takes over its loop's executor, so each set-up meets ours in a bout of its own.
    for peer, journal in JOURNALS.items():
        with scratch_ledger() as folder, driver(mode) as run, _dbos(folder / "dbos.db", journal, run) as theirs:
            bare = acharge if run.is_async else charge
            tools = {peer: theirs, OURS: degrade.idempotent(key="order_id")(bare)}
            for name, tool in tools.items():
                _check(run, name, tool)
            ours = ledger_of(runtime.world).run(lambda execute: execute("PRAGMA synchronous", ()).fetchone()[0])
            expect(ours, FULL, "degrade's durability")
            keys = itertools.repeat("first") if replay else map(str, itertools.count())
            calls = {name: lambda tool=tool, keys=keys: tool(next(keys), 100) for name, tool in tools.items()}
            # DBOS gets batches of one call. Longer ones would rarely escape other load, which would flatter us.
            found = run.overheads(calls, lambda bare=bare, keys=keys: bare(next(keys), 100), max(30, rounds))
        times |= {name: min(ns, times.get(name, ns)) for name, ns in found.items()}
    return times


def _check(run: Driver, name: str, tool: Any) -> None:
    first, again, other = (run.once(lambda key=key: tool(key, 100)) for key in ("first", "first", "other"))
    expect(again, first, f"{name} replays")
    expect(other["run"], first["run"] + 1, f"{name} runs the body once for each key")
