"""A world of its own for a test."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

from degrade.circuits.circuit import CIRCUITS, breaker_of
from degrade.core.clock import Clock
from degrade.core.errors import Duration, to_seconds
from degrade.core.events import Event
from degrade.core.world import World, enter, runtime


class FakeClock(Clock):
    """Stands still until it is advanced or slept on."""

    def __init__(self) -> None:
        super().__init__()
        self.slept: list[float] = []
        """The waits so far, in order."""
        self._lock = threading.Lock()
        self._epoch, self._elapsed = float(int(time.time())), 0.0
        self.time: Callable[[], float] = lambda: self._epoch + self._elapsed
        self.monotonic: Callable[[], float] = lambda: self._elapsed

    def advance(self, seconds: Duration) -> None:
        with self._lock:
            self._elapsed += to_seconds(seconds)

    def sleep(self, seconds: float) -> None:
        self.slept.append(seconds)
        self.advance(seconds)

    async def asleep(self, seconds: float) -> None:
        self.sleep(seconds)
        await super().asleep(0)

    def reach(self, deadline: float) -> None:
        with self._lock:
            self._elapsed = max(self._elapsed, deadline)

    def skew(self) -> float:
        return self._elapsed


class Sandbox:
    """What `sandbox()` gives. Nothing runs in the background here: alerts go out at once, and the test runs jobs."""

    def __init__(self, world: World, clock: FakeClock, ledger: str) -> None:
        self.clock: FakeClock = clock
        self.events: list[Event] = []
        self.ledger: str = ledger
        """The path of the temporary ledger, for the `degrade` command."""
        self._world = world

    def run_deferred(self) -> int:
        """Give each waiting job one try, and send the alerts that are due. Returns how many jobs were tried.

        A job's backoff is skipped, as all backoff is here. A server's `retry_after` is not: advance the clock.
        From async code, call it through `asyncio.to_thread` to have async tools run on the test's loop.
        """
        from degrade.later.incidents import Incidents
        from degrade.ledger.opening import ledger_of
        from degrade.pipeline.jobs import worker_of

        worker, count = worker_of(self._world), 0
        for job in worker.upcoming(1_000_000):
            due_at = job.not_before if job.holder is None else job.due_at
            if due_at is not None and due_at <= ledger_of(self._world).now():
                count += worker.run(job)
        self._world.service(Incidents).deliver_due()
        return count

    def run_health_checks(self) -> None:
        """Run each circuit's `HealthCheck` once."""
        for circuit in list(CIRCUITS):
            if (monitor := breaker_of(circuit, self._world).monitor) is not None:
                monitor.step()


@contextlib.contextmanager
def sandbox() -> Iterator[Sandbox]:
    """A temporary ledger, fresh circuits, caches, budgets and settings, and a clock on which waits take no time.

    It applies to every thread, and to tools that were decorated earlier. Time limits still run in real time.
    """
    outer, clock = runtime.world, FakeClock()
    world = World(clock, background=False)
    with tempfile.TemporaryDirectory(prefix="degrade-", ignore_cleanup_errors=True) as folder:
        box = Sandbox(world, clock, os.path.join(folder, "ledger.db"))
        world.default_ledger = lambda: box.ledger
        world.update(listeners=(*outer.listeners, box.events.append))
        enter(world)
        try:
            yield box
        finally:
            enter(outer)
            from degrade.ledger.opening import Ledgers

            world.service(Ledgers).close()
