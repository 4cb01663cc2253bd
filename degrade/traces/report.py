"""A report's content, as tables for people and as data for scripts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import msgspec

from degrade.traces.advice import advise
from degrade.traces.reader import Reader, Skipped
from degrade.traces.series import Durations
from degrade.traces.statistics import Cause, FailedTurns, Statistics, Subject
from degrade.traces.timeline import Entry, Timeline
from degrade.traces.words import NONE, counted, moment, printable, seconds, share, tally

PERCENTILES = (50, 95, 99)


@attrs.frozen
class Table:
    """Plain text, which a terminal or a page has to escape."""

    title: str
    columns: Sequence[str]
    rows: list[list[str]]


@attrs.frozen
class Report:
    """What was read from some trace files."""

    statistics: Statistics
    skipped: Sequence[Skipped] = ()
    turn: str | None = None
    timeline: Sequence[Entry] = ()

    @classmethod
    def read(cls, reader: Reader, turn: str | None = None) -> Report:
        if turn is None:
            return cls(Statistics.of(reader), reader.skipped)
        timeline = Timeline(turn)
        return cls(Statistics.of(timeline.collect(reader)), reader.skipped, turn, timeline.entries())

    def headline(self) -> str:
        statistics = self.statistics
        if not statistics.events:
            return "The trace has no events yet."
        period = f"{moment(statistics.start)} to {moment(statistics.end)} UTC"
        text = f"{counted(statistics.events, 'event')}, {period}."
        if statistics.unfinished:
            text += f" Calls or turns that never ended: {statistics.unfinished:,}."
        return text

    def warnings(self) -> list[str]:
        return [
            printable(
                f"{each.path}: skipped {counted(each.lines, 'damaged line')}, "
                f"first at line {each.first_line} ({each.reason})."
            )
            for each in self.skipped
        ]

    def latency(self) -> Table:
        rows = [
            [label(each), f"{each.runs:,}", *percentiles(each.latency), tally(each.sources)]
            for each in self.statistics.ranked()
        ]
        return Table("Latency and answers", ["Name", "Runs", "P50", "P95", "P99", "Answered by"], rows)

    def retries(self) -> Table:
        rows = [
            [label(each), tally(each.failures), helped(each), added_load(each), tally(each.stops)]
            for each in self.statistics.ranked()
            if each.failures or each.stops
        ]
        columns = ["Name", "Failed attempts", "A retry helped", "Added load", "Why retrying stopped"]
        return Table("Failures and retries", columns, rows)

    def refusals(self) -> Table:
        rows = [[each.name, tally(each.refusals)] for each in self.statistics.ranked() if each.refusals]
        return Table("Calls refused before any attempt", ["Name", "Why"], rows)

    def failed_turns(self) -> Table:
        rows = [[name, cause, tally(turns.endings), tally(turns.errors, 3)] for name, cause, turns in self.causes()]
        return Table("Turns that no model answered", ["Turn", "Cause", "Ended as", "Primary stage's error"], rows)

    def changes(self) -> Table:
        rows = [[*key, tally(states)] for key, states in sorted(self.statistics.changes.items())]
        return Table("Circuits and the ledger", ["What", "Name", "Times that each state was entered"], rows)

    def steps(self) -> Table:
        rows = [
            [f"{entry.offset:.3f}", "· " * min(entry.depth, 12) + (entry.line.tool or ""), entry.text]
            for entry in self.timeline
        ]
        return Table(f"Turn {self.turn}", ["Seconds", "Name", "Step"], rows)

    def data(self) -> dict[str, Any]:
        if self.turn is not None:
            events = [
                {"offset": entry.offset, "depth": entry.depth, **msgspec.to_builtins(entry.line)}
                for entry in self.timeline
            ]
            return {"turn": self.turn, "timeline": events}
        statistics = self.statistics
        return {
            "events": statistics.events,
            "skipped_lines": sum(each.lines for each in self.skipped),
            "unfinished": statistics.unfinished,
            "start": statistics.start if statistics.events else None,
            "end": statistics.end if statistics.events else None,
            "turns": {each.name: _figures(each) for each in statistics.ranked() if each.is_turn},
            "tools": {each.name: _figures(each) for each in statistics.ranked() if not each.is_turn},
            "failed_turns": [
                {"turn": name, "cause": cause, "count": turns.endings.total()} | attrs.asdict(turns, recurse=False)
                for name, cause, turns in self.causes()
            ],
            "changes": [
                {"what": what, "name": name, "states": states}
                for (what, name), states in sorted(statistics.changes.items())
            ],
        }

    def causes(self) -> list[tuple[str, Cause, FailedTurns]]:
        causes = [(*key, turns) for key, turns in self.statistics.failed_turns.items()]
        return sorted(causes, key=lambda each: (-each[2].endings.total(), each[:2]))


def label(subject: Subject) -> str:
    return f"{subject.name} (turn)" if subject.is_turn else subject.name


def percentiles(durations: Durations) -> list[str]:
    return [seconds(durations.percentile(percent)) if durations else NONE for percent in PERCENTILES]


def helped(subject: Subject) -> str:
    if not subject.retried:
        return NONE
    return f"{subject.helped:,} of {subject.retried:,} ({share(subject.helped, subject.retried)})"


def added_load(subject: Subject) -> str:
    return share(subject.retries, subject.tried[1])


def _spread(durations: Durations) -> dict[str, float] | None:
    if not durations:
        return None
    spread = {f"p{percent}": durations.percentile(percent) for percent in PERCENTILES}
    return {"count": len(durations), **spread, "max": durations.percentile(100)}


def _figures(subject: Subject) -> dict[str, Any]:
    return {
        "runs": subject.runs,
        "answered_by": subject.sources,
        **({"statuses": subject.statuses} if subject.is_turn else {}),
        "latency": _spread(subject.latency),
        "successful_attempts": _spread(subject.successes),
        "retry_after": _spread(subject.hints),
        "failures": subject.failures,
        "errors": subject.errors,
        "stops": subject.stops,
        "refusals": subject.refusals,
        "attempts": [
            {"attempt": number, "tried": tried, "succeeded": subject.succeeded[number]}
            for number, tried in sorted(subject.tried.items())
        ],
        "retried": subject.retried,
        "retry_helped": subject.helped,
        "added_load": subject.added_load,
        "advice": [attrs.asdict(advice) | {"code": advice.code(subject)} for advice in advise(subject)],
    }
