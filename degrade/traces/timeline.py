"""The events of one turn, in order and nested."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from degrade.core.events import Step
from degrade.traces.format import Line
from degrade.traces.reader import TraceError
from degrade.traces.words import counted, seconds

MAX_EVENTS = 50_000


@attrs.frozen
class Entry:
    """One event of a turn."""

    line: Line
    offset: float
    """Seconds since the turn's first event."""
    depth: int

    @property
    def text(self) -> str:
        return _describe(self.line)


@attrs.define
class Timeline:
    """Picks one turn's events out of a trace. A turn that was resumed has all its runs here."""

    turn: str
    _lines: list[Line] = attrs.Factory(list)

    def collect(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Passes every line on, so that one reading serves the statistics too."""
        for line in lines:
            if line.turn == self.turn:
                if len(self._lines) >= MAX_EVENTS:
                    raise TraceError(
                        f"Turn {self.turn!r} has more than {MAX_EVENTS:,} events. Give each turn its own id."
                    )
                self._lines.append(line)
            yield line

    def entries(self) -> list[Entry]:
        if not self._lines:
            raise TraceError(
                f"No event belongs to turn {self.turn!r}. Give the whole turn_id; "
                "without --turn, the report lists the ids of some failed turns."
            )
        lines = sorted(self._lines, key=lambda line: line.time)
        depths: dict[str | None, int] = {}
        entries = []
        for line in lines:
            depth = depths.get(line.parent, -1) + 1
            if line.call:
                depth = depths.setdefault(line.call, depth)
            entries.append(Entry(line, line.time - lines[0].time, depth))
        return entries


def _describe(line: Line) -> str:
    took = "" if line.duration is None else f" after {seconds(line.duration)}"
    failure = f"{line.error_type} ({line.kind}{', context too long' if line.overflow else ''})"
    attempt = f"attempt {line.attempt}" + (f" ({line.source})" if line.source else "")
    match line.name:
        case Step.TURN_STARTED:
            return "turn started"
        case Step.CALL_STARTED:
            return "called"
        case Step.STAGE_ENTERED:
            return f"moved down to {line.source}"
        case Step.ATTEMPT_STARTED:
            return f"{attempt} started"
        case Step.ATTEMPT_ENDED if line.kind:
            hint = "" if line.retry_after is None else f", retry_after {seconds(line.retry_after)}"
            return f"{attempt} raised {failure}{took}{hint}"
        case Step.ATTEMPT_ENDED:
            return f"{attempt} succeeded{took}"
        case Step.RETRY_SCHEDULED:
            return f"waits {seconds(line.duration or 0)} to retry"
        case Step.RETRY_STOPPED:
            return f"no retry: {line.stop}"
        case Step.FELL_BACK:
            return f"fell back to {line.source}"
        case Step.CALL_ENDED:
            why = f", {failure}" if line.kind else ""
            return f"ended{took} and {counted(line.attempt or 0, 'attempt')}: {line.source}{why}"
        case Step.TURN_ENDED:
            stage = f", at stage {line.source}" if line.source else ""
            return f"turn ended{took}: {line.state}{stage}" + (f", {failure}" if line.kind else "")
    return " ".join(filter(None, (line.name.removesuffix("_changed"), line.record, line.state)))
