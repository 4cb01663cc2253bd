"""Our threads. All are daemons that start when needed and end when idle, and a forked child starts afresh."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from degrade.core.world import after_fork, log_fault

Result: TypeAlias = tuple[Any, BaseException | None]
"""A value and None, or None and an error. Raising instead would turn a tool's `StopIteration` into another error."""

IDLE_SECONDS = 10.0

_forkable: weakref.WeakSet[Forkable] = weakref.WeakSet()


@after_fork
def _start_afresh() -> None:
    for each in list(_forkable):
        each.reset()


class Forkable:
    """Has locks or threads, which mean nothing in a forked child. `reset` runs now and after each fork."""

    def __init__(self) -> None:
        self.reset()
        _forkable.add(self)

    def reset(self) -> None:
        self.lock: threading.RLock = threading.RLock()


def capture(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Result:
    try:
        return fn(*args, **kwargs), None
    except BaseException as error:
        return None, error


class Running:
    """Work that is under way somewhere else."""

    __slots__ = ("_listeners", "result")

    def __init__(self, *listeners: Callable[[Result], object]) -> None:
        self.result: Result | None = None
        self._listeners = list(listeners)

    def then(self, listener: Callable[[Result], object]) -> None:
        """Call a quick function once, when the work has ended."""
        self._listeners.append(listener)
        if self.result is not None:
            self.finish(self.result)

    def finish(self, result: Result) -> None:
        self.result = result
        while self._listeners:
            try:
                listener = self._listeners.pop()  # atomic, so two racing threads never get the same one
            except IndexError:
                return
            listener(result)


class Pool(Forkable):
    """Reused workers. The standard executor's would keep the process alive while a tool hangs."""

    def __init__(self, name: str, limit: float) -> None:
        self.name: str = name
        self.limit: float = limit
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.threads: int = 0
        self.idle: list[_Worker] = []
        self.backlog: deque[tuple[Callable[[], Any], Running]] = deque()

    def submit(self, work: Callable[[], Any], *listeners: Callable[[Result], object]) -> Running:
        running = Running(*listeners)
        with self.lock:
            if self.idle:
                worker = self.idle.pop()
                worker.job = work, running
                worker.bell.release()
            elif self.threads < self.limit:
                threading.Thread(target=_Worker(self, work, running).serve, name=self.name, daemon=True).start()
                self.threads += 1
            else:
                self.backlog.append((work, running))
        return running


class _Worker:
    def __init__(self, pool: Pool, work: Callable[[], Any], running: Running) -> None:
        self.pool = pool
        self.job: tuple[Callable[[], Any], Running] | None = (work, running)
        self.bell = threading.Lock()

    def serve(self) -> None:
        while True:
            if self.bell.acquire(timeout=IDLE_SECONDS):
                self._work()
                continue
            with self.pool.lock:
                if self in self.pool.idle:
                    self.pool.idle.remove(self)
                    self.pool.threads -= 1
                    return

    def _work(self) -> None:
        assert self.job is not None
        (work, running), self.job = self.job, None
        result = capture(work)
        with self.pool.lock:  # be free before the caller wakes, so that its next call finds this worker
            if self.pool.backlog:
                self.job = self.pool.backlog.popleft()
                self.bell.release()
            else:
                self.pool.idle.append(self)
        running.finish(result)


BODIES = Pool("degrade-worker", float("inf"))
"""For users' code, which may hang: it has no limit, so a hung tool cannot starve another."""
LEDGER_IO = Pool("degrade-ledger", 8)


class Duty(Forkable):
    """A thread that repeats `step`, which returns the seconds until the next one, or None when nothing is left."""

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self.name: str = name
        self.step = step
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.active: bool = False
        self._bell = threading.Event()
        self.resting: threading.Event = threading.Event()
        """Set while the thread has nothing to do right now."""
        self.resting.set()

    def wake(self) -> bool:
        """Have `step` run soon. False if no thread can start, as from Python 3.12 while the process exits."""
        with self.lock:
            self._bell.set()
            if not self.active:
                try:
                    threading.Thread(target=self._serve, name=self.name, daemon=True).start()
                except RuntimeError:
                    return False
                self.active = True
            self.resting.clear()
            return True

    def _serve(self) -> None:
        while True:
            self._bell.clear()
            delay, error = capture(self.step)
            if error is not None:
                log_fault(self.name, error)
                delay = 5.0
            with self.lock:
                if self._bell.is_set():
                    continue
                self.resting.set()
                if delay is None:
                    self.active = False
                    return
            self._bell.wait(delay)
