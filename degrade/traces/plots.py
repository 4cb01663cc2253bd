"""Plots as inline SVG. They are drawn in percentages of the width, so text keeps its size on any screen."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

from degrade.core.events import Step
from degrade.core.failure import Kind
from degrade.traces.series import Activity, Durations
from degrade.traces.statistics import Subject, verdict
from degrade.traces.timeline import Entry
from degrade.traces.words import moment, printable, seconds, share

_VERDICTS = {"failed": "bad", "fell back": "warn", "interrupted": "idle", "answered": "good"}
_LAYERS = (
    "alternative",
    "cache",
    "deferred",
    "escalated",
    "default",
    "no_tools",
    "partial",
    "template",
    "replay",
)


def text(value: str) -> str:
    """Anything from a trace goes through this on its way into the page."""
    return escape(printable(value))


def _svg(label: str, height: float, parts: Sequence[str]) -> str:
    return f'<svg role="img" aria-label="{text(label)}" width="100%" height="{height}">{"".join(parts)}</svg>'


def _bar(x: float, width: float, y: float, height: float, style: str, tip: str) -> str:
    box = f'x="{x:.2%}" width="{width:.2%}" y="{y:.1f}" height="{height:.1f}"'
    return f'<rect {box} class="{style}"><title>{text(tip)}</title></rect>'


def _label(x: float, y: float, words: str, anchor: str | None = None) -> str:
    anchor = anchor or ("start" if x < 0.06 else "end" if x > 0.94 else "middle")
    return f'<text x="{x:.2%}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'


def _rule(x: float, top: float, bottom: float, style: str) -> str:
    return f'<line x1="{x:.2%}" x2="{x:.2%}" y1="{top}" y2="{bottom}" class="{style}"/>'


def _level(y: float) -> str:
    return f'<line x1="0" x2="100%" y1="{y}" y2="{y}" class="grid"/>'


def _legend(items: Sequence[tuple[str, str]]) -> str:
    keys = "".join(f'<li><i class="{style}"></i>{text(words)}</li>' for style, words in items)
    return f'<ul class="legend">{keys}</ul>'


def activity(series: Activity, noun: str) -> str:
    """Stacked columns over time, with trouble at the bottom, where it is easiest to compare."""
    columns = series.columns(120)
    peak = max(counts.total() for _, counts in columns)
    top, floor, step = 20, 140, 1 / max(len(columns), 12)
    layout = "%d %b %H:%M" if series.width * len(columns) > 43_200 else "%H:%M:%S"
    parts = [_level(top), _level(floor), _label(0, top - 6, f"Peak: {peak:,} in {seconds(series.width)}")]
    for index, (start, counts) in enumerate(columns):
        y: float = floor
        for name, style in _VERDICTS.items():
            if counts[name]:
                height = max((floor - top) * counts[name] / peak, 1)
                y -= height
                tip = f"{moment(start)} UTC: {counts[name]:,} {name}"
                parts.append(_bar(index * step, step * 0.85, y, height, style, tip))
        if index % math.ceil(1 / step / 3) == 0:
            parts += [_rule(index * step, floor, floor + 5, "grid")]
            parts += [_label(index * step, floor + 17, moment(start, layout), "start")]
    seen = [(style, name) for name, style in _VERDICTS.items() if any(counts[name] for _, counts in columns)]
    return _svg(f"{noun} over time", floor + 22, parts) + _legend(seen[::-1])


def latency(durations: Durations) -> str:
    """A histogram on a logarithmic axis, with the percentiles marked."""
    # Refused calls take next to no time. They share the first bar, or they would squeeze all the others.
    least = 10 ** math.floor(math.log10(max(durations.percentile(50) / 30, 1e-6)))
    logs = {value: math.log10(max(value, least)) for value in durations.counts}
    low, high = math.floor(min(logs.values())), math.floor(max(logs.values())) + 1
    while logs[durations.percentile(99)] > low + 0.76 * (high - low):  # room for its label
        high += 1
    slots, top, floor = 40, 42, 120
    bins: Counter[int] = Counter()
    for value, count in durations.counts.items():
        bins[int((logs[value] - low) / (high - low) * slots)] += count
    parts = [_level(floor)]
    for slot, count in bins.items():
        height = max((floor - top) * count / max(bins.values()), 1.5)
        start, end = (seconds(10 ** (low + (high - low) * edge / slots)) for edge in (slot, slot + 1))
        parts.append(
            _bar(
                slot / slots,
                0.85 / slots,
                floor - height,
                height,
                "plain",
                f"{start if slot else 0} to {end}: {count:,}",
            )
        )
    for power in range(low, high + 1, math.ceil((high - low) / 4)):
        x = (power - low) / (high - low)
        parts += [_rule(x, floor, floor + 5, "grid"), _label(x, floor + 17, seconds(10.0**power))]
    # Each percentile has a row of its own, since they may all fall on one spot.
    for row, percent in enumerate((50, 95, 99)):
        value = durations.percentile(percent)
        x, y = (logs[value] - low) / (high - low), 11 + 13 * row
        words = f"P{percent} {seconds(value)}"
        parts += [_rule(x, y + 3, floor, "mark"), _label(x, y, words, "start")]
    return _svg("Latency", floor + 22, parts)


def _layer_style(source: str) -> str:
    return source if source in _LAYERS else _VERDICTS[verdict(source)]


def answers(sources: Counter[str]) -> str:
    """One bar, split by the layer that answered."""
    total, x, parts, keys = sources.total(), 0.0, [], []
    for source, count in sources.most_common():
        words = f"{source} {count:,} ({share(count, total)})"
        parts.append(_bar(x, count / total, 0, 20, _layer_style(source), words))
        keys.append((_layer_style(source), words))
        x += count / total
    return _svg("Which layer answered", 20, parts) + _legend(keys)


def attempts(subject: Subject, most: int = 6) -> str:
    """A bar for each attempt number, filled as far as it succeeded."""
    numbers, parts = sorted(subject.tried)[:most], []
    for row, number in enumerate(numbers):
        tried, succeeded, y = subject.tried[number], subject.succeeded[number], 32 * row
        words = f"{succeeded:,} of {tried:,} ({share(succeeded, tried)})"
        parts += [_label(0, y + 12, f"Attempt {number}"), _label(1, y + 12, words)]
        parts += [_bar(0, 1, y + 17, 8, "track", words), _bar(0, succeeded / tried, y + 17, 8, "good", words)]
    return _svg("How often each attempt succeeded", 32 * len(numbers), parts)


def waterfall(entry: Entry, length: float) -> str:
    """The stretch of the turn that one event covers: behind it for an end, ahead of it for a wait."""
    line, length = entry.line, length or 1
    duration = max(line.duration or 0, 0)
    start = entry.offset if line.name == Step.RETRY_SCHEDULED else max(entry.offset - duration, 0)
    if line.duration is None or line.name == Step.RETRY_SCHEDULED or line.kind == Kind.CONTROL:
        style = "idle"
    elif line.name == Step.ATTEMPT_ENDED:
        style = "bad" if line.kind else "good"
    else:
        style = "bad" if line.state == "failed" else _VERDICTS[verdict(line.source or "failed")]
    width = min(max(duration / length, 0.006), 1)
    return _svg(entry.text, 10, [_bar(min(start / length, 1 - width), width, 0, 10, style, entry.text)])
