"""Health checks, which watch a service between calls."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from degrade.core.errors import Duration, WiringError, to_seconds
from degrade.core.numbers import check_numbers
from degrade.core.threads import BODIES, Duty, Running

if TYPE_CHECKING:
    from degrade.circuits.breaker import Breaker


class HealthCheck:
    """Probes a service in the background, from its circuit's first use on.

    Args:
        target: An http(s) URL that must answer 2xx, or a function, sync or async, that neither raises nor
            returns False.
        fail_threshold: This many failures in a row hold the circuit open, until a check passes.
    """

    def __init__(
        self,
        target: Callable[[], object] | str,
        interval: Duration = 10,
        timeout: Duration = 2,
        fail_threshold: int = 3,
    ) -> None:
        if not (callable(target) or (isinstance(target, str) and target.startswith(("http://", "https://")))):
            raise WiringError("HealthCheck: give it a function with no arguments, or an http(s):// URL.")
        self.target: Callable[[], object] | str = target
        self.interval: float = to_seconds(interval)
        self.timeout: float = to_seconds(timeout)
        self.fail_threshold: int = fail_threshold
        check_numbers("HealthCheck", interval=self.interval, timeout=self.timeout, fail_threshold=fail_threshold)

    def passes(self) -> bool:
        """Probe once, on this thread. An exception means no."""
        if isinstance(self.target, str):
            from urllib.request import urlopen

            with urlopen(self.target, timeout=self.timeout):
                return True
        verdict: Any = self.target()
        if inspect.isawaitable(verdict):
            import asyncio

            verdict = asyncio.run(asyncio.wait_for(verdict, self.timeout))
        return verdict is not False


class Monitor:
    """Runs one circuit's check. Its thread ends when the circuit is gone."""

    def __init__(self, check: HealthCheck, breaker: Breaker) -> None:
        self.check = check
        self.background: bool = breaker.world.background
        self.failures: int = 0
        self._breaker = weakref.ref(breaker)
        self._running: Running | None = None
        self._duty = Duty("degrade-health", self.step)

    def start(self) -> None:
        if self.background and not self._duty.active:
            self._running = None
            self._duty.wake()

    def step(self) -> float | None:
        if self._breaker() is None:
            return None
        if self._running is None or self._running.result is not None:  # never stack probes on a hung one
            self._running = BODIES.submit(self.check.passes)
        ended = threading.Event()
        self._running.then(lambda _: ended.set())
        passed = ended.wait(self.check.timeout) and self._running.result == (True, None)
        self.failures = 0 if passed else self.failures + 1
        if (breaker := self._breaker()) is not None and (passed or self.failures >= self.check.fail_threshold):
            breaker.hear_check(passed)
        return self.check.interval
