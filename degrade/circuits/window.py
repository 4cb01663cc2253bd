"""Recent successes and failures."""

from __future__ import annotations


class Window:
    """Counts in one-second buckets. It takes no lock: a count lost in a race moves a rate by very little."""

    __slots__ = ("_closed", "failed", "failures", "length", "passed", "successes", "until")

    def __init__(self, length: float) -> None:
        self.length: float = length
        self.passed: int = 0
        self.failed: int = 0
        """The open bucket, which callers add to after a `roll`."""
        self.until: float = float("-inf")
        self.successes: int = 0
        self.failures: int = 0
        """The sums over the closed buckets."""
        self._closed: list[tuple[float, int, int]] = []

    def roll(self, now: float) -> None:
        """Close the open bucket and forget the old ones. Call it when `now` has reached `until`."""
        bucket = self.until, self.passed, self.failed
        self.until, self.passed, self.failed = now + min(1.0, self.length), 0, 0
        recent = self._closed = [each for each in (*self._closed, bucket) if each[0] > now - self.length]
        self.successes, self.failures = sum(each[1] for each in recent), sum(each[2] for each in recent)

    def counts(self, now: float) -> tuple[int, int]:
        """The calls in the window, and how many of them failed."""
        if now >= self.until:
            self.roll(now)
        failures = self.failures + self.failed
        return self.successes + self.passed + failures, failures
