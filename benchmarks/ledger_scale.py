"""Does a large ledger slow anything down? Claims, replays, `ledger list` and a worker's poll, at two sizes.

    python -m benchmarks.ledger_scale [--records 1000000] [sqlite] [postgres]

It starts a PostgreSQL server of its own, with the default durability. The two sizes are timed in turns, so that
noise from the disk or from other programs falls on both.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from degrade import configure, defers, idempotent
from degrade.core.world import new_id, runtime
from degrade.later import survey
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import JobRecord, WriteRecord
from degrade.ledger.store import Ledger
from degrade.pipeline.jobs import worker_of
from degrade.pipeline.tool import tool_of

SMALL, ROUNDS = 1000, 400
WAITING = 20
"""How many unknown writes, dead jobs and pending jobs each ledger has."""


@idempotent(key="n")
def pay(n: int) -> int:
    return n


@defers
def open_ticket(n: int) -> None: ...


def fill(ledger: Ledger, records: int) -> None:
    """Half writes and half jobs, nearly all finished. The database copies the rows itself, which takes seconds."""
    now = ledger.now()
    common: dict[str, Any] = {"tool": tool_of(open_ticket).identity, "created_at": now, "updated_at": now}
    write = WriteRecord(id="w", state="done", key="'k'", owner=None, fingerprint="", request_id=new_id(), **common)
    job = JobRecord(id="j", state="done", due_at=None, give_up_at=now, arguments=b"\x80", origin="{}", **common)
    random_id = "md5(random()::text)" if ledger.networked else "lower(hex(randomblob(16)))"
    for model in (write, job):
        ledger.save(model)
        columns = [field.name for field in attrs.fields(type(model))]
        values = [{"id": random_id, "updated_at": "updated_at - n"}.get(name, name) for name in columns]
        run(
            ledger,
            f"WITH RECURSIVE counter(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < {records // 2}) "
            f"INSERT INTO {model.table} ({', '.join(columns)}) "
            f"SELECT {', '.join(values)} FROM counter, {model.table} WHERE id = '{model.id}'",
        )
    for _ in range(WAITING):
        ledger.save(
            attrs.evolve(write, id=new_id(), state="unknown"),
            attrs.evolve(job, id=new_id(), state="dead"),
            attrs.evolve(job, id=new_id(), state="pending", due_at=now + 3600),
        )
    # What the database would long have done by itself in a ledger that grew over months.
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] if ledger.networked else ["PRAGMA wal_checkpoint(TRUNCATE)"]:
        run(ledger, statement)


def run(ledger: Ledger, statement: str) -> None:
    ledger.run(lambda execute: execute(statement, ()))


def steps() -> dict[str, Callable[[], bool]]:
    """Each says whether it gave the right answer."""
    world, keys = runtime.world, itertools.count(1)
    return {
        "claim a new key and record it": lambda: pay(key := next(keys)) == key,
        "replay": lambda: pay(0) == 0,
        "list what needs a person": lambda: len(survey.listing(ledger_of(world), limit=100)) == 2 * WAITING,
        "list the newest 100 done": lambda: len(survey.listing(ledger_of(world), ["done"], limit=100)) == 100,
        "poll for jobs": lambda: len(worker_of(world).upcoming()) == WAITING,
    }


@contextlib.contextmanager
def two_ledgers(database: str) -> Iterator[list[str]]:
    if database == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield [f"{folder}/small.db", f"{folder}/large.db"]
    else:
        from tests.support.servers import Postgres

        with Postgres("fsync=on") as server:
            yield [server.new_database(), server.new_database()]


def measure(database: str, records: int) -> None:
    with two_ledgers(database) as locations, contextlib.ExitStack() as opened:
        for location, size in zip(locations, (SMALL, records), strict=True):
            configure(ledger=location)
            fill(opened.enter_context(contextlib.closing(ledger_of(runtime.world))), size)
        for name, step in steps().items():
            times: dict[str, list[float]] = {location: [] for location in locations}
            for location in locations * ROUNDS:
                configure(ledger=location)
                started = time.perf_counter()
                right = step()
                times[location].append(time.perf_counter() - started)
                if not right:
                    raise SystemExit(f"{name} gave a wrong answer on {database}.")
            small, large = (1000 * statistics.median(each) for each in times.values())
            print(f"{database:9} {name:30} {small:10.3f} {large:10.3f} {large / small:6.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("databases", nargs="*", default=["sqlite", "postgres"], help="sqlite, postgres or both")
    parser.add_argument("--records", type=int, default=1_000_000)
    args = parser.parse_args()
    if set(args.databases) - {"sqlite", "postgres"} or args.records < SMALL:
        parser.error(f"the databases are sqlite and postgres, and --records is at least {SMALL}")
    print(f"{'Median ms with this many records':40} {SMALL:10,} {args.records:10,}  ratio")
    for database in args.databases:
        measure(database, args.records)


if __name__ == "__main__":
    main()
