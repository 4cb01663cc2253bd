"""A circuit's state: admit a call, let it run with no lock held, then hear how it went.

pybreaker keeps the state, counts consecutive failures and reopens after a failed probe. Its `call` holds a lock
and its timer reads the wall clock, so outcomes are replayed through it, and the timing is ours.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import attrs
import pybreaker

from degrade.circuits.window import Window
from degrade.core.events import Step
from degrade.core.failure import Health
from degrade.core.threads import Forkable
from degrade.core.world import World, log

QUIET_PROBE_SECONDS = 1.0
"""A tool with too little traffic to reach its share of probes may still probe this often."""
PROBE_LEASE_SECONDS = 60.0
"""After this, a probe that hangs no longer keeps the next one out."""
_NEVER = 10**9


@attrs.frozen
class Limits:
    name: str
    failure_rate: float
    window: float
    min_calls: int
    consecutive: int
    cooldown: float
    probe_share: float
    min_healthy: float
    max_concurrency: int | None


@attrs.frozen(eq=False)
class Ticket:
    """Admits one attempt. Its result is dropped if the circuit has changed state since."""

    epoch: int
    probe: bool = False


@attrs.frozen
class Refusal:
    why: str
    retry_after: float | None = None
    held: bool = False
    """The service asked for this wait, so a caller may sit it out."""


class _Strike(Exception):
    pass


def _strike() -> None:
    raise _Strike


class Breaker(Forkable, pybreaker.CircuitBreakerListener):
    def __init__(self, limits: Limits, world: World) -> None:
        self.limits: Limits = limits
        self.world: World = world
        self.now: Callable[[], float] = world.clock.monotonic
        self.state: str = pybreaker.STATE_CLOSED
        self.window: Window = Window(limits.window)
        self.ticket: Ticket = Ticket(0)
        self.free_pass: Ticket | None = None
        """Set while every call may go in unasked, and a success changes nothing but a count."""
        self.probes_at: float = 0.0
        self.held_until: float = 0.0
        self.next_probe: float = 0.0
        self.healthy_since: float | None = None
        self.turned_away: int = 0
        self.checked: bool | None = None
        """What the health check last concluded."""
        self.monitor: Any = None
        self._changes: list[str] = []
        self._machine = pybreaker.CircuitBreaker(
            fail_max=limits.consecutive,
            reset_timeout=_NEVER,
            success_threshold=_NEVER,
            listeners=[self],
            throw_new_error_on_trip=False,
        )
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.in_flight: int = 0
        self.probe: Ticket | None = None
        self.free_pass = None  # so that the next call goes through `admit`, which restarts the health check

    def state_change(self, cb: Any, old_state: Any, new_state: Any) -> None:
        """pybreaker's listener. Runs under our lock."""
        if new_state.name != self.state:
            self._changes.append(new_state.name)
        self.state, self.ticket = new_state.name, Ticket(self.ticket.epoch + 1)
        self.probe = self.healthy_since = self.free_pass = None
        self.probes_at, self.next_probe = self.now() + self.limits.cooldown, 0.0
        self.window = Window(self.limits.window)

    def admit(self) -> Ticket | Refusal:
        if self.monitor is not None:
            self.monitor.start()
        with self.lock:
            answer = self._admit(self.now())
        self._announce()
        return answer

    def _admit(self, now: float) -> Ticket | Refusal:
        if self.state == pybreaker.STATE_OPEN:
            if self.refusing():
                return self.open_refusal()
            self._machine.half_open()
        if now < self.held_until:
            return Refusal("is waiting out the service's retry_after", self.held_until - now, held=True)
        if self.limits.max_concurrency is not None and self.in_flight >= self.limits.max_concurrency:
            return Refusal("is full")
        ticket = self.ticket
        if self.state == pybreaker.STATE_HALF_OPEN:
            self.turned_away += 1
            its_turn = self.probe is None and self.turned_away * self.limits.probe_share >= 1
            if now < self.next_probe and not its_turn:
                return Refusal("is recovering, and lets only a few calls through")
            ticket = self.probe = Ticket(ticket.epoch, probe=True)
            self.turned_away, self.next_probe = 0, now + PROBE_LEASE_SECONDS
        elif self.limits.max_concurrency is None and not self._machine.fail_counter:
            self.free_pass = ticket
        if self.limits.max_concurrency is not None:
            self.in_flight += 1
        return ticket

    def honours(self, ticket: Ticket | None) -> bool:
        """Whether an attempt holds the probe or a limited place, which the calls inside it then share."""
        if ticket is None or self.now() < self.held_until:
            return False
        return ticket is self.probe or (ticket is self.ticket and self.limits.max_concurrency is not None)

    def open_refusal(self) -> Refusal:
        wait = self.probes_at - self.now()
        return Refusal("is open", wait if 0 < wait < math.inf else None)

    def refusing(self) -> bool:
        """Whether a call now would be turned away for more than a moment."""
        return self.state == pybreaker.STATE_OPEN and (self.checked is False or self.now() < self.probes_at)

    def leave(self) -> None:
        """An admitted body has stopped running."""
        if self.limits.max_concurrency is not None:
            with self.lock:
                self.in_flight = max(0, self.in_flight - 1)

    def succeeded(self, ticket: Ticket) -> None:
        window, now = self.window, self.now()
        if now >= window.until:
            window.roll(now)
        window.passed += 1
        if ticket is self.free_pass:
            return
        with self.lock:
            if ticket.epoch == self.ticket.epoch:
                self._machine.call(int)
                if ticket is self.probe:
                    self.probe, self.next_probe = None, now + QUIET_PROBE_SECONDS
                    self.healthy_since = now if self.healthy_since is None else self.healthy_since
                    if now - self.healthy_since >= self.limits.min_healthy:
                        self._machine.close()
        self._announce()

    def failed(self, ticket: Ticket, strike: bool, retry_after: float | None) -> None:
        """A failure that is no strike says nothing about the service, either way."""
        with self.lock:
            now = self.now()
            if strike and retry_after:
                # Calls that were in flight together hear of the same limit, and make one strike between them.
                strike = now >= self.held_until
                self.held_until, self.free_pass = max(self.held_until, now + retry_after), None
            if ticket is self.probe:
                self.probe, self.next_probe = None, 0.0
            if strike and ticket.epoch == self.ticket.epoch:
                self.free_pass = None
                calls, failures = self.window.counts(now)
                self.window.failed += 1
                with contextlib.suppress(_Strike):
                    self._machine.call(_strike)
                too_many = failures + 1 >= self.limits.failure_rate * (calls + 1)
                if self.state == pybreaker.STATE_CLOSED and calls + 1 >= self.limits.min_calls and too_many:
                    self._machine.open()
        self._announce()

    def open(self, seconds: float | None = None) -> None:
        with self.lock:
            self._machine.open()
            if seconds is not None:
                self.probes_at = self.now() + seconds
        self._announce()

    def close(self) -> None:
        with self.lock:
            self._machine.close()
            self.held_until, self.checked = 0.0, None
        self._announce()

    def hear_check(self, healthy: bool) -> None:
        """A failing check holds the circuit open. When it passes again, probing starts at once."""
        with self.lock:
            if not healthy and self.state != pybreaker.STATE_OPEN:
                self._machine.open()
            elif healthy and self.checked is False and self.probes_at < math.inf:
                self.probes_at = self.now()
            self.checked = healthy
        self._announce()

    def status(self) -> Health:
        if self.state != pybreaker.STATE_CLOSED:
            return Health.UNHEALTHY if self.state == pybreaker.STATE_OPEN else Health.DEGRADED
        now = self.now()
        calls, failures = self.window.counts(now)
        shaky = failures and (self._machine.fail_counter or failures >= calls * self.limits.failure_rate / 2)
        if shaky or now < self.held_until:
            return Health.DEGRADED
        return Health.HEALTHY if calls or self.checked or self.probes_at > now else Health.UNKNOWN

    def _announce(self) -> None:
        """Observers and log handlers are users' code, so they run after the lock is released."""
        if self._changes:
            with self.lock:
                changes, self._changes = self._changes, []
            for state in changes:
                log.warning("The circuit %s is now %s", self.limits.name, state)
                self.world.emit(Step.CIRCUIT_CHANGED, tool=self.limits.name, state=state)
