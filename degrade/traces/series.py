"""Summaries of a stream of numbers, in bounded memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import attrs

# Round lengths of time. Each divides the next, so that slots merge exactly.
_WIDTHS = (1, 5, 10, 30, 60, 120, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400)


@attrs.define
class Durations:
    """Seconds, counted to three significant digits: at most 900 values for each power of ten."""

    counts: Counter[float] = attrs.Factory(Counter)

    def __len__(self) -> int:
        return self.counts.total()

    def add(self, seconds: float | None) -> None:
        if seconds is not None:
            self.counts[float(f"{seconds:.3g}") if seconds >= 1e-6 else 0.0] += 1

    def percentile(self, percent: int) -> float:
        """The least value that `percent` in a hundred do not exceed (the nearest rank)."""
        rank = math.ceil(len(self) * percent / 100)
        for value in sorted(self.counts):
            rank -= self.counts[value]
            if rank <= 0:
                return value
        raise ValueError("an empty series has no percentiles")

    def above(self, seconds: float) -> int:
        return sum(count for value, count in self.counts.items() if value > seconds)


@attrs.define
class Activity:
    """Counts by label over time. Slots widen as the trace gets longer."""

    width: int = 1
    slots: defaultdict[int, Counter[str]] = attrs.Factory(lambda: defaultdict(Counter))

    def add(self, time: float, label: str) -> None:
        self.slots[int(time // self.width)][label] += 1
        while len(self.slots) > 1000:
            self._widen()

    def columns(self, most: int) -> list[tuple[int, Counter[str]]]:
        """The start and the counts of each slot, with no gaps, after widening until there are few enough."""
        while max(self.slots) - min(self.slots) >= most:
            self._widen()
        return [(n * self.width, self.slots[n]) for n in range(min(self.slots), max(self.slots) + 1)]

    def _widen(self) -> None:
        narrow, self.slots = self.slots, defaultdict(Counter)
        factor = next((width // self.width for width in _WIDTHS if width > self.width), 2)
        self.width *= factor
        for n, counts in narrow.items():
            self.slots[n // factor].update(counts)
