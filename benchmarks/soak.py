"""A million mixed calls with faults, to show that memory, threads and file handles stay flat. Linux only.

Threads and tasks call at once, on the real clock, ledger and background threads. The mix and the faults are seeded,
though which call meets which fault depends on the scheduler. The exit status is 1 if anything grows after the warm-up,
if a write is applied twice or a deferred one never, or if some layer never got to answer.
"""

import argparse
import asyncio
import contextlib
import gc
import inspect
import logging
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import degrade
from benchmarks import soak_tools as tools
from benchmarks import timing
from degrade import TurnInput

SAMPLES, WARM_UP = 25, 5
THREADS = TASKS = 2
DRAIN_SECONDS = 30
ENDINGS = (
    *("direct", "replay", "alternative", "cache", "deferred", "escalated", "default"),
    *("AttemptTimeout", "CircuitOpen", "OutcomeUnknown", "turn, primary", "turn, no_tools", "turn, template"),
)

GAUGES: dict[str, tuple[Callable[[], float], float]] = {
    "Resident MB": (lambda: int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6, 4),
    "Python memory blocks": (sys.getallocatedblocks, 1500),
    "Threads": (threading.active_count, 4),
    "File handles": (lambda: len(os.listdir("/proc/self/fd")), 0),
}
"""How to read each, and how far it may drift: pools breathe, and caches hold a changing set of values."""


def _input(number: int) -> TurnInput:
    """Every turn has a new user and session, which shows up anything that is kept for each."""
    return TurnInput(str(number), session_id=f"session-{number}", user_id=f"user-{number}")


def _decorated_on_the_spot(kit: tools.Kit, number: int) -> Any:
    return degrade.outcome(tools.EVERY_LAYER(kit.bare_read), number % 300)


MIX: dict[str, tuple[float, Callable[[tools.Kit, int], Any]]] = {
    "read": (40, lambda kit, number: kit.retried(number)),
    "read with every layer": (36, lambda kit, number: degrade.outcome(kit.layered, number % 300)),
    "toolbox": (5, lambda kit, number: kit.call("search", f'{{"query": {number}}}')),
    "time limit": (8, lambda kit, number: degrade.outcome(kit.limited, number)),
    "stream": (3, lambda kit, number: kit.drain(number)),
    "decoration": (0.5, _decorated_on_the_spot),
    "write": (2, lambda kit, number: degrade.outcome(kit.write, number)),
    "repeated write": (2, lambda kit, number: degrade.outcome(kit.write, number // 50 * 50 + 1)),
    "deferred write": (0.5, lambda kit, number: degrade.outcome(kit.deferred, number)),
    "escalation": (0.5, lambda kit, number: degrade.outcome(kit.escalated, number)),
    "turn": (2.5, lambda kit, number: kit.answer(_input(number))),
}


def _label(result: Any) -> str:
    if isinstance(result, degrade.TurnResult):
        return f"turn, {result.stage}"
    if isinstance(result, degrade.Outcome):
        if result.error is not None and not isinstance(result.error, tools.EXPECTED):
            raise result.error
        if any(isinstance(failure.error, degrade.CircuitOpen) for failure in result.failures):
            return "CircuitOpen"
        return type(result.error).__name__ if result.source == "failed" else str(result.source)
    return "direct"


def _plan(numbers: range, seed: int) -> Iterable[tuple[Callable[[tools.Kit, int], Any], int]]:
    weights, calls = zip(*MIX.values(), strict=True)
    return zip(random.Random(f"{seed} {numbers}").choices(calls, weights, k=len(numbers)), numbers, strict=True)


async def _work(kit: tools.Kit, numbers: range, seed: int) -> Counter[str]:
    """With the sync kit this never suspends."""
    seen: Counter[str] = Counter()
    for call, number in _plan(numbers, seed):
        try:
            result = call(kit, number)
            seen[_label(await result if inspect.iscoroutine(result) else result)] += 1
        except ConnectionError:
            seen["ConnectionError"] += 1
    return seen


def _work_on_thread(numbers: range, seed: int) -> Counter[str]:
    try:
        _work(tools.SYNC, numbers, seed).send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("A sync tool returned something to await.")


async def _soak(calls: int, seed: int) -> tuple[list[dict[str, float]], Counter[str]]:
    samples, seen, started = [], Counter[str](), time.monotonic()
    timing.print_header("Calls", "Seconds", *GAUGES)
    for at in range(SAMPLES):
        # An observer moves calls off the inline path, so both paths get their share.
        degrade.configure(observers=[lambda event: None] if at % 2 else [])
        numbers = range(calls * at // SAMPLES, calls * (at + 1) // SAMPLES)
        shares = [numbers[each :: THREADS + TASKS] for each in range(THREADS + TASKS)]
        workers = [asyncio.to_thread(_work_on_thread, share, seed) for share in shares[:THREADS]]
        for counts in await asyncio.gather(*workers, *(_work(tools.ASYNC, share, seed) for share in shares[THREADS:])):
            seen += counts
        await asyncio.sleep(2 * tools.HANG_SECONDS)
        gc.collect()
        samples.append({name: read() for name, (read, _) in GAUGES.items()})
        cells = [numbers.stop, time.monotonic() - started, *samples[-1].values()]
        timing.print_row(f"{cell:,.0f}" for cell in cells)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            while len(tools.SHOP.finished) < seen["deferred"]:
                await asyncio.sleep(0.1)
    return samples, seen


def growth(samples: list[dict[str, float]]) -> dict[str, float]:
    """From the first few samples after the warm-up to the last few. Medians, so that one busy moment is no leak."""
    early, late = samples[WARM_UP : WARM_UP + 5], samples[-5:]
    return {
        name: statistics.median(each[name] for each in late) - statistics.median(each[name] for each in early)
        for name in GAUGES
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.calls < 20_000:
        parser.error("--calls must be at least 20000, or the caches are still filling after the warm-up")
    logging.getLogger("degrade").addHandler(logging.NullHandler())
    shop = tools.SHOP
    shop.start(args.calls, args.seed)

    with timing.scratch_ledger():
        samples, seen = asyncio.run(_soak(args.calls, args.seed))

    print("\nEndings:", ", ".join(f"{name} {count:,}" for name, count in seen.most_common()))
    grown = growth(samples)
    print("Growth after the warm-up:", ", ".join(f"{name} {change:+,.0f}" for name, change in grown.items()))
    faults = [f"{name} grew by more than {limit}." for name, (_, limit) in GAUGES.items() if grown[name] > limit]
    if twice := shop.applied_twice():
        faults.append(f"{twice} writes were applied twice.")
    if lost := seen["deferred"] - len(shop.finished):
        faults.append(f"{lost} deferred writes did not finish.")
    if missed := [ending for ending in ENDINGS if not seen[ending]]:
        faults.append(f"No call ended as: {'; '.join(missed)}.")
    if not shop.alerts:
        faults.append("No alert was delivered.")
    if faults:
        sys.exit("\n".join(faults))
    print("All flat. No write was applied twice, and every deferred one finished.")


if __name__ == "__main__":
    main()
