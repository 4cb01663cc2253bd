"""Figures as a reader wants them."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime

NONE = "-"


def seconds(value: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if value >= size * (20 if size > 1 else 1):
            return f"{_short(value / size)} {unit}"
    return f"{_short(value * 1e6)} µs" if value > 0 else "0 s"


def _short(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def share(part: int, whole: int) -> str:
    """A percentage that never rounds some to none, or most to all."""
    if not whole:
        return NONE
    percent = 100 * part / whole
    if 0 < percent < 0.1 or 99.9 < percent < 100:
        return "<0.1%" if percent < 1 else ">99.9%"
    return f"{percent:.1f}".removesuffix(".0") + "%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tally(counts: Counter[str], most: int = 8) -> str:
    common = counts.most_common(most)
    if rest := counts.total() - sum(count for _, count in common):
        common.append(("others", rest))
    return ", ".join(f"{name} {count:,}" for name, count in common) or NONE


def moment(time: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(layout)


def printable(text: str) -> str:
    """Spell out control characters: a turn id may come from a request, and must not drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
