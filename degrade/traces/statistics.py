"""Folds events into figures, in one pass.

A run is one call of a tool or one run of a turn. Its state is dropped when it ends, so memory follows the
number of tools and of runs in flight, not the length of the trace.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from enum import StrEnum

import attrs

from degrade.core.events import Step, Stop
from degrade.core.failure import Kind
from degrade.traces.format import Line
from degrade.traces.reader import TraceError
from degrade.traces.series import Activity, Durations

MAX_NAMES = 5_000
MAX_IN_FLIGHT = 100_000
"""Past this, the oldest runs are taken for those of killed processes and forgotten."""
EXAMPLES = 5

UNANSWERED = ("failed", "template", "partial")
"""The ends of a turn in which no model gave the answer."""

# What the server never sent: our own errors use `retry_after` for a cooldown or a settling time.
_OWN_WAITS = ("CircuitOpen", "OutcomeUnknown")


class Cause(StrEnum):
    """Why no model answered a turn. The first that applies is taken."""

    WRITE_CONFLICT = "write conflict after a retry"
    CONTEXT_TOO_LONG = "degraded step failed (context too long)"
    BROKE_OFF = "stream broke off"
    USED_UP = "retries used up"
    CUT_SHORT = "retries cut short"
    NEVER_RETRIED = "never retried"
    UNKNOWN = "start not in the trace"


def verdict(source: str) -> str:
    """Sorts the layers and stages that can end a run into four."""
    if source in ("direct", "primary", "replay"):
        return "answered"
    return source if source in ("failed", "interrupted") else "fell back"


@attrs.define
class Subject:
    """The figures of one tool or turn function. Attempts are those of its own body or primary executor."""

    name: str
    is_turn: bool
    latency: Durations = attrs.Factory(Durations)
    """Of whole runs, as the caller felt it."""
    successes: Durations = attrs.Factory(Durations)
    """Of attempts that succeeded."""
    hints: Durations = attrs.Factory(Durations)
    sources: Counter[str] = attrs.Factory(Counter)
    statuses: Counter[str] = attrs.Factory(Counter)
    tried: Counter[int] = attrs.Factory(Counter)
    """By attempt number, like `succeeded`. An attempt that control flow ended is in neither."""
    succeeded: Counter[int] = attrs.Factory(Counter)
    failures: Counter[str] = attrs.Factory(Counter)
    errors: Counter[str] = attrs.Factory(Counter)
    stops: Counter[str] = attrs.Factory(Counter)
    refusals: Counter[str] = attrs.Factory(Counter)
    """The errors of calls that made no attempt: an open circuit, a write conflict."""
    writes: bool = False

    def count_failure(self, line: Line) -> None:
        if line.kind:
            self.failures[line.kind] += 1
            self.errors[line.error_type or "(unnamed)"] += 1

    @property
    def runs(self) -> int:
        return self.sources.total()

    @property
    def retried(self) -> int:
        return self.tried[2]

    @property
    def helped(self) -> int:
        return self.succeeded.total() - self.succeeded[1]

    @property
    def retries(self) -> int:
        return self.tried.total() - self.tried[1]

    @property
    def added_load(self) -> float | None:
        return self.retries / self.tried[1] if self.tried[1] else None


@attrs.define
class FailedTurns:
    """The turns of one function that one cause left without a model's answer."""

    endings: Counter[str] = attrs.Factory(Counter)
    errors: Counter[str] = attrs.Factory(Counter)
    examples: list[str] = attrs.Factory(list)


@attrs.define
class _Story:
    """What is known of a turn in flight."""

    attempts: int = 0
    """In every stage."""
    retried: bool = False
    stop: str | None = None
    error: str | None = None
    spent_below: bool = False
    """A tool in the last primary attempt failed after retries of its own, so the turn adds none."""
    conflict: bool = False
    overflow: bool = False
    success: Line | None = None
    """The end of the attempt that answered. For a stream, that is its first chunk."""

    def cause(self) -> Cause:
        if self.conflict:
            return Cause.WRITE_CONFLICT
        if self.success:
            return Cause.BROKE_OFF
        if self.overflow:
            return Cause.CONTEXT_TOO_LONG
        if self.stop == Stop.EXHAUSTED and (self.retried or self.spent_below):
            return Cause.USED_UP
        return Cause.CUT_SHORT if self.retried else Cause.NEVER_RETRIED


@attrs.define
class _Run:
    name: str | None
    is_turn: bool
    story: _Story | None
    """Of this turn, or of the turn that this call is part of."""
    attempted: bool = False
    wrapped: str | None = None
    """What answered a call of the same name inside the first attempt.

    That is one tool seen twice, through a framework's hook or somebody else's decorator. The inner one counts.
    """

    def only_wraps(self, line: Line) -> bool:
        return self.wrapped is not None and line.attempt == 1


@attrs.define
class Statistics:
    """Everything that a report says about a trace."""

    events: int = 0
    start: float = math.inf
    end: float = -math.inf
    subjects: dict[tuple[bool, str], Subject] = attrs.Factory(dict)
    failed_turns: defaultdict[tuple[str, Cause], FailedTurns] = attrs.Factory(lambda: defaultdict(FailedTurns))
    changes: defaultdict[tuple[str, str], Counter[str]] = attrs.Factory(lambda: defaultdict(Counter))
    """How often the circuits, writes, jobs and incidents of each name entered each state."""
    call_activity: Activity = attrs.Factory(Activity)
    turn_activity: Activity = attrs.Factory(Activity)
    _forgotten: int = 0
    _runs: OrderedDict[str | None, _Run] = attrs.Factory(OrderedDict)

    @classmethod
    def of(cls, lines: Iterable[Line]) -> Statistics:
        statistics = cls()
        for line in lines:
            statistics.events += 1
            statistics.start = min(statistics.start, line.time)
            statistics.end = max(statistics.end, line.time)
            if fold := _FOLDS.get(line.name):
                fold(statistics, line)
        for name in (name for what, name in statistics.changes if what == "write"):
            if tool := statistics.subjects.get((False, name)):
                tool.writes = True
        return statistics

    @property
    def unfinished(self) -> int:
        """Runs that started and did not end in the trace."""
        return len(self._runs) + self._forgotten

    def ranked(self) -> list[Subject]:
        """Turns before tools, and the busiest first."""
        return sorted(self.subjects.values(), key=lambda each: (not each.is_turn, -each.runs, each.name))

    def _subject(self, line: Line, is_turn: bool) -> Subject:
        key = (is_turn, line.tool or "(unnamed)")
        if key not in self.subjects:
            if len(self.subjects) >= MAX_NAMES:
                raise TraceError(
                    f"The trace names more than {MAX_NAMES:,} tools and turns. Report on fewer files, "
                    "and keep ids out of the names of tools."
                )
            self.subjects[key] = Subject(key[1], is_turn)
        return self.subjects[key]

    def _started(self, line: Line) -> None:
        is_turn = line.name == Step.TURN_STARTED
        parent = self._runs.get(line.parent) if line.parent else None
        story = _Story() if is_turn else parent.story if parent else None
        self._runs[line.call] = _Run(line.tool, is_turn, story)
        if len(self._runs) > MAX_IN_FLIGHT:
            self._runs.popitem(last=False)
            self._forgotten += 1

    def _place(self, line: Line) -> tuple[Subject, _Story | None, bool]:
        """Whose attempt this is, its story if it is a turn's, and whether it is the subject's own."""
        run = self._runs.get(line.call)
        is_turn = run.is_turn if run else line.source is not None
        story = run.story if run and is_turn else None
        return self._subject(line, is_turn), story, line.source in (None, "primary")

    def _attempt_ended(self, line: Line) -> None:
        if run := self._runs.get(line.call):
            run.attempted = True
        if line.kind == Kind.CONTROL or (run and run.only_wraps(line)):
            return
        subject, story, own = self._place(line)
        subject.count_failure(line)
        if story:
            story.success = None if line.kind else line
            story.attempts += 1
            story.overflow = line.overflow and not own
        if not own:
            return
        number = line.attempt or 1
        subject.tried[number] += 1
        if not line.kind:
            subject.succeeded[number] += 1
            if not story:  # a turn's attempt is timed when the turn ends
                subject.successes.add(line.duration)
        elif line.error_type not in _OWN_WAITS:
            subject.hints.add(line.retry_after)
        if story:
            story.retried, story.error = number > 1, line.error_type

    def _retry_stopped(self, line: Line) -> None:
        subject, story, own = self._place(line)
        run = self._runs.get(line.call)
        if own and line.stop and line.kind != Kind.CONTROL and not (run and run.only_wraps(line)):
            subject.stops[line.stop] += 1
            if story:
                story.stop, story.error = line.stop, line.error_type

    def _call_ended(self, line: Line) -> None:
        run = self._runs.pop(line.call, None)
        source = "interrupted" if line.kind == Kind.CONTROL else line.source or "failed"
        subject = self._subject(line, False)
        if not (run and run.only_wraps(line) and source in ("direct", run.wrapped)):
            self._ended(line, subject, source, self.call_activity)
        if line.error_type and not line.attempt and source != "interrupted":
            subject.refusals[line.error_type] += 1
        outer = self._runs.get(line.parent) if line.parent else None
        if outer and outer.name == line.tool and not (outer.is_turn or outer.attempted):
            outer.wrapped = source
        if run and (story := run.story):
            story.conflict |= line.error_type == "WriteConflict" and story.attempts > 0
            story.spent_below |= source == "failed" and (line.attempt or 0) > 1 and story.stop is None

    def _turn_ended(self, line: Line) -> None:
        run = self._runs.pop(line.call, None)
        subject = self._subject(line, True)
        if line.kind == Kind.CONTROL or line.state == "paused":
            source, status = "interrupted", "paused" if line.state == "paused" else "interrupted"
        else:
            status = line.state or "failed"
            source = line.source if line.source and status != "failed" else "failed"
        subject.statuses[status] += 1
        self._ended(line, subject, source, self.turn_activity)
        story = run.story if run else None
        success = story.success if story else None
        if success and source == "primary":  # `timeout_per_attempt` covers a stream to its end
            subject.successes.add((success.duration or 0) + (line.time - success.time))
        if source in UNANSWERED:
            if success:
                subject.count_failure(line)
            failed = self.failed_turns[subject.name, story.cause() if story else Cause.UNKNOWN]
            failed.endings[source] += 1
            failed.errors[(story and story.error) or line.error_type or "(unnamed)"] += 1
            if line.turn and len(failed.examples) < EXAMPLES and line.turn not in failed.examples:
                failed.examples.append(line.turn)

    def _ended(self, line: Line, subject: Subject, source: str, activity: Activity) -> None:
        subject.sources[source] += 1
        if source != "interrupted":
            subject.latency.add(line.duration)
        activity.add(line.time, verdict(source))

    def _changed(self, line: Line) -> None:
        self.changes[line.name.removesuffix("_changed"), line.tool or "(unnamed)"][line.state or "?"] += 1


_FOLDS: dict[str, Callable[[Statistics, Line], None]] = {
    Step.TURN_STARTED: Statistics._started,
    Step.CALL_STARTED: Statistics._started,
    Step.ATTEMPT_ENDED: Statistics._attempt_ended,
    Step.RETRY_STOPPED: Statistics._retry_stopped,
    Step.CALL_ENDED: Statistics._call_ended,
    Step.TURN_ENDED: Statistics._turn_ended,
    Step.WRITE_CHANGED: Statistics._changed,
    Step.JOB_CHANGED: Statistics._changed,
    Step.INCIDENT_CHANGED: Statistics._changed,
    Step.CIRCUIT_CHANGED: Statistics._changed,
}
