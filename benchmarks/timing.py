"""Timing that holds up on a busy machine.

Entries take turns, in short batches, and each keeps its best batch. Other load can only add time, a batch is short
enough to fit between two interruptions, and a slow spell hits every entry alike.
"""

import asyncio
import gc
import inspect
import random
import tempfile
from asyncio import sleep as real_sleep  # some scenarios replace asyncio.sleep
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import degrade

OURS = "degrade"
MODES = ("sync", "async")
BATCH_NS = 1_000_000
ROUNDS = 100

Call = Callable[[], Any]


class CheckFailed(Exception):
    """An entry did not do its job, so its time would mean nothing."""


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise CheckFailed(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")


class Driver:
    """Makes calls in one mode. Sync calls run with no event loop around them, and async ones share a loop."""

    def __init__(self, runner: asyncio.Runner | None) -> None:
        self._runner = runner
        self.is_async = runner is not None

    def once(self, call: Call) -> Any:
        async def on_loop() -> Any:
            result = call()
            return await result if inspect.isawaitable(result) else result

        return self._runner.run(on_loop()) if self._runner else call()

    def batch(self, call: Call, size: int) -> float:
        """Nanoseconds for each of `size` calls."""
        if self._runner:
            return self._runner.run(_awaited_batch(call, size))
        start = perf_counter_ns()
        for _ in repeat(None, size):
            call()
        return (perf_counter_ns() - start) / size

    def fastest(self, calls: Mapping[str, Call], rounds: int, least: int = 1) -> dict[str, float]:
        """Each call's nanoseconds in its best batch. A batch has at least `least` calls."""
        # The collector stays on, as garbage is part of the cost, but does not walk what the benchmark imported.
        gc.collect()
        gc.freeze()
        best = {name: min(self.batch(call, least) for _ in range(3)) for name, call in calls.items()}
        order, shuffle = list(calls), random.Random(0).shuffle
        for _ in range(rounds):
            shuffle(order)
            for name in order:
                best[name] = min(best[name], self.batch(calls[name], max(least, int(BATCH_NS / best[name]))))
        gc.unfreeze()
        return best

    def overheads(self, calls: Mapping[str, Call], bare: Call, rounds: int, least: int = 1) -> dict[str, float]:
        """What each call takes beyond `bare`, which is timed in the same rounds."""
        best = self.fastest({**calls, "": bare}, rounds, least)
        return {name: best[name] - best[""] for name in calls}


async def _awaited_batch(call: Call, size: int) -> float:
    start = perf_counter_ns()
    for _ in repeat(None, size):
        await call()
    await real_sleep(0)  # pays for any cancelled timers that the calls left on the loop
    return (perf_counter_ns() - start) / size


@contextmanager
def driver(mode: str) -> Iterator[Driver]:
    if mode == "sync":
        yield Driver(None)
    else:
        with asyncio.Runner() as runner:
            yield Driver(runner)


@contextmanager
def scratch_ledger() -> Iterator[Path]:
    """Put the ledger in a new folder. It is beside the benchmarks, as /tmp may be memory, where fsync is free."""
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent) as folder:
        degrade.configure(ledger=Path(folder, "ledger.db"))
        yield Path(folder)


def selected(name: str, prefixes: Sequence[str]) -> bool:
    return not prefixes or name.startswith(tuple(prefixes))


def duration(ns: float) -> str:
    for unit, scale in (("ms", 1e6), ("µs", 1e3)):
        if abs(ns) >= scale:
            value = ns / scale
            return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
    return f"{ns:.0f} ns"


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(titles)
    print("|" + "---|" * len(titles))
