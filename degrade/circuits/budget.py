"""The limit on how much load a tool's retries may add to a service that is mostly failing."""

from __future__ import annotations

from degrade.circuits.window import Window

WINDOW = 60.0
FAILURE_RATE = 0.6
BURST = 100.0
RETRY_SHARE = 0.1
BATCH = 32
"""Successes are dated in batches of this many, which spares the success path a look at the clock."""


class RetryBudget:
    __slots__ = ("tokens", "undated", "window")

    def __init__(self) -> None:
        self.window: Window = Window(WINDOW)
        self.undated: int = 0
        self.tokens: float = BURST

    def date(self, now: float) -> None:
        window = self.window
        if now >= window.until:
            window.roll(now)
        window.passed += self.undated
        self.tokens += self.undated * RETRY_SHARE
        self.undated = 0

    def failed(self, now: float, first_attempt: bool) -> None:
        if self.undated or now >= self.window.until:
            self.date(now)
        self.window.failed += 1
        if first_attempt:
            self.tokens += RETRY_SHARE

    def allows_retry(self) -> bool:
        """Ask after `failed`, which brings the window up to date."""
        window = self.window
        failures = window.failures + window.failed
        if failures <= FAILURE_RATE * (failures + window.successes + window.passed):
            self.tokens = BURST
            return True
        if self.tokens < 1:
            return False
        self.tokens = min(self.tokens, BURST) - 1
        return True
