"""What a call costs under degrade and under its peers, in one run. Each entry is checked before it is timed.

Times are what a call takes beyond one call of the bare tool. The ratio is the fastest peer's time over ours, so above
1 we are faster. Logging is off for all. Scenarios are named like `retry-sync`, and chosen by prefix.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import attrs

from benchmarks import durable, peers, timing
from benchmarks.peers import ATTEMPTS, THRESHOLD, Job, Tool
from benchmarks.timing import OURS, Driver, duration, expect

OK, BACKUP = {"ok": True}, {"backup": True}
THREADS, CALLS_EACH, THROUGHPUT_FLOOR = 32, 20, 0.95


class Service:
    """A tool and its backup, with switches for the faults."""

    def __init__(self, awaited: bool) -> None:
        self.down = self.flaky = self.backup_down = False
        self.failures = 0
        self.value = dict(OK)

        def search(query: str, limit: int = 10) -> dict[str, bool]:
            if self.flaky:
                self.down = not self.down
            if self.down:
                self.failures += 1
                raise ConnectionError("down")
            return self.value

        async def asearch(query: str, limit: int = 10) -> dict[str, bool]:
            return search(query, limit)

        # Some peers hand their fallback the error, and not the call's arguments.
        def backup(*args: Any, **kwargs: Any) -> dict[str, bool]:
            if self.backup_down:
                raise ConnectionError("down")
            return BACKUP

        async def abackup(*args: Any, **kwargs: Any) -> dict[str, bool]:
            return backup()

        self.tool, self.backup = (asearch, abackup) if awaited else (search, backup)


@attrs.frozen
class Scenario:
    title: str
    floors: tuple[float, float]
    """The least ratios that we accept, sync and async."""
    job: Callable[[Tool], Job] | None = None


SCENARIOS = {
    "retry": Scenario("Retry, on success", (2.5, 1.5), lambda backup: Job()),
    "breaker": Scenario("Retry, breaker and fallback", (3, 3), lambda backup: Job(backup=backup)),
    "cache": Scenario("Retry, breaker, fallback and cache", (2, 2), lambda backup: Job(backup=backup, cache=True)),
    "limit": Scenario("Retry, breaker, fallback and time limit", (1.3, 2), lambda backup: Job(backup=backup, limit=30)),
    "failure": Scenario("One failure, then success", (1, 0.8), lambda backup: Job()),
    "open": Scenario("Open breaker to fallback", (0.4, 0.4), lambda backup: Job(retry=False, backup=backup)),
    "write": Scenario("Durable write, first call", (4, 3)),
    "replay": Scenario("Durable write, replay", (10, 3)),
}


class Entry:
    """One library on a service of its own."""

    def __init__(self, run: Driver, name: str, build: peers.Builder, job: Callable[[Tool], Job]) -> None:
        self.run, self.name, self.service = run, name, Service(run.is_async)
        self.job = job(self.service.backup)
        tool = run.once(lambda: build(self.service.tool, self.job))  # hyx needs a running loop to decorate
        self.call = lambda: tool("q", limit=5)

    def result(self) -> Any:
        try:
            return self.run.once(self.call)
        except Exception as error:
            return error

    def check(self, what: str, value: object, failures: int, calls: int = 1) -> None:
        before = self.service.failures
        for _ in range(calls):
            expect(self.result(), value, f"{self.name} {what}")
        expect(self.service.failures - before, failures * calls, f"{self.name} {what}; failed attempts")

    def check_layers(self) -> None:
        """Show that each layer of the job is there. This spends the entry."""
        service = self.service
        self.check("succeeds", OK, 0)
        service.down = True
        if not self.job.backup:
            self.result()
            return expect(service.failures, ATTEMPTS, f"{self.name} retries")
        if self.job.cache:
            service.backup_down, service.value["ok"] = True, False
            self.check("serves a snapshot", OK, ATTEMPTS)
            service.backup_down = False
        elif self.job.retry:
            self.check("retries and falls back", BACKUP, ATTEMPTS)
        self.trip()
        self.check("opens its breaker", BACKUP, 0)

    def trip(self) -> None:
        self.service.down = True
        for _ in range(THRESHOLD + 1):
            self.result()


def _check_limit(run: Driver, name: str, build: peers.Builder) -> None:
    def slow(query: str, limit: int = 10) -> dict[str, bool]:
        time.sleep(0.1)
        return OK

    async def aslow(query: str, limit: int = 10) -> dict[str, bool]:
        return await asyncio.sleep(5, OK)

    job = Job(backup=Service(run.is_async).backup, limit=0.005)
    tool = run.once(lambda: build(aslow if run.is_async else slow, job))
    expect(run.once(lambda: tool("q", limit=5)), BACKUP, f"{name} cuts off a slow tool")


@contextlib.contextmanager
def _no_sleep() -> Iterator[None]:
    async def awake(seconds: float) -> None:
        pass

    with mock.patch("time.sleep", lambda seconds: None), mock.patch("asyncio.sleep", awake):
        yield


def measure(scenario: str, mode: str, rounds: int) -> dict[str, float]:
    """Each entry's overhead in nanoseconds."""
    job = SCENARIOS[scenario].job
    if job is None:
        return durable.measure(mode, scenario == "replay", rounds)
    with timing.driver(mode) as run, _no_sleep() if scenario == "failure" else contextlib.nullcontext():
        bare, entries = Service(run.is_async), []
        for name, build in peers.entries(job(bare.backup), run.is_async).items():
            Entry(run, name, build, job).check_layers()
            entries.append(entry := Entry(run, name, build, job))
            entry.service.flaky = scenario == "failure"
            if scenario == "limit":
                _check_limit(run, name, build)
            if scenario == "open":
                entry.trip()

        # More calls than degrade's retry budget has in its burst: a refused retry would show here as an error.
        def check_all() -> None:
            for entry in entries:
                entry.check("is on the timed path", BACKUP if scenario == "open" else OK, entry.service.flaky, 150)

        check_all()
        tool = bare.backup if scenario == "open" else bare.tool
        times = run.overheads({entry.name: entry.call for entry in entries}, lambda: tool("q", limit=5), rounds, 20)
        check_all()
        return times


def _calls_per_second(tool: Tool) -> float:
    start: list[float] = []
    results: list[Any] = []
    barrier = threading.Barrier(THREADS, action=lambda: start.append(time.perf_counter()))

    def work() -> None:
        barrier.wait()
        results.extend([tool("q", limit=5) for _ in range(CALLS_EACH)])

    threads = [threading.Thread(target=work) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    elapsed = time.perf_counter() - start[0]
    expect(results, [OK] * THREADS * CALLS_EACH, "the threads' results")
    return len(results) / elapsed


def throughput(rounds: int) -> dict[str, float]:
    """Calls a second, when many threads share one circuit in front of a tool that waits 5 ms."""

    def bare(query: str, limit: int = 10) -> dict[str, bool]:
        time.sleep(0.005)
        return OK

    job = Job(retry=False, backup=Service(False).backup)
    tools = {name: build(bare, job) for name, build in peers.entries(job, False).items()} | {"bare tool": bare}
    best = {name: _calls_per_second(tool) for name, tool in tools.items()}
    # A breaker that holds its lock through the call takes seconds a round, and noise does not explain that.
    close = [name for name in tools if best[name] > max(best.values()) / 10]
    for _ in range(max(2, rounds // 20)):
        for name in close:
            best[name] = max(best[name], _calls_per_second(tools[name]))
    return best


def _row(scenario: str, mode: str, rounds: int) -> dict[str, Any]:
    times = measure(scenario, mode, rounds)
    peer = min(times.keys() - {OURS}, key=times.__getitem__)
    title, floor = SCENARIOS[scenario].title, SCENARIOS[scenario].floors[timing.MODES.index(mode)]
    ratio = times[peer] / times[OURS]
    verdict = f"{floor:g}x" + ("" if ratio >= floor else " (short)")
    timing.print_row([title, mode, peer, duration(times[peer]), duration(times[OURS]), f"{ratio:.2f}x", verdict])
    return {"scenario": scenario, "title": title, "mode": mode, "peer": peer, "floor": floor, "ns": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help=", ".join([*SCENARIOS, "threads"]))
    parser.add_argument("-r", "--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--json", type=Path, help="save every entry's time, for benchmarks.plot")
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)

    chosen = [(s, mode) for s in SCENARIOS for mode in timing.MODES if timing.selected(f"{s}-{mode}", args.prefixes)]
    threads = timing.selected("threads", args.prefixes)
    if not chosen and not threads:
        parser.error(f"no scenario starts with {' or '.join(args.prefixes)}")
    if chosen:
        timing.print_header("Scenario", "Mode", "Fastest peer", "Its overhead", "Ours", "Ratio", "Floor")
    results: dict[str, Any] = {"rows": [_row(scenario, mode, args.rounds) for scenario, mode in chosen]}
    if any(SCENARIOS[scenario].job is None for scenario, _ in chosen):
        print("\nDurable writes use SQLite with synchronous=FULL on both sides. DBOS is timed with and without WAL.")
    if threads:
        results["calls_per_second"] = rates = throughput(args.rounds)
        print()
        timing.print_header(f"{THREADS} threads, one breaker, a 5 ms tool", "Calls a second", "Of the bare tool")
        for name in sorted(rates, key=rates.__getitem__, reverse=True):
            floor = f" (floor {THROUGHPUT_FLOOR:.0%})" if name == OURS else ""
            timing.print_row([name, f"{rates[name]:,.0f}", f"{rates[name] / rates['bare tool']:.1%}{floor}"])
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
