"""What a turn gives back, and the moves that it may make on the way."""

from __future__ import annotations

from enum import StrEnum
from typing import Generic, TypeVar

import attrs

from degrade.core.errors import TurnFailed
from degrade.core.failure import Failure, type_only
from degrade.pipeline.outcome import render

T_co = TypeVar("T_co", covariant=True)


class Stage(StrEnum):
    """The step of the ladder that answered."""

    PRIMARY = "primary"
    ALTERNATIVE = "alternative"
    NO_TOOLS = "no_tools"
    PARTIAL = "partial"
    TEMPLATE = "template"


class Status(StrEnum):
    """Where a turn stands. A result has one of the last five."""

    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    DEGRADED = "degraded"
    SUCCESS = "success"
    PARTIAL = "partial"
    PAUSED = "paused"
    FAILED = "failed"


MOVES: dict[Status, frozenset[Status]] = {
    Status.PENDING: frozenset({Status.RUNNING, Status.DEGRADED, Status.FAILED}),
    Status.RUNNING: frozenset(Status) - {Status.PENDING},
    Status.WAITING: frozenset({Status.RUNNING, Status.DEGRADED, Status.FAILED}),
    Status.DEGRADED: frozenset({Status.RUNNING, Status.FAILED}),
}


def moved(trace: tuple[Status, ...], to: Status) -> tuple[Status, ...]:
    if to is trace[-1]:
        return trace
    if to not in MOVES.get(trace[-1], ()):
        raise ValueError(f"A turn cannot go from {trace[-1]} to {to}.")
    return (*trace, to)


class EffectState(StrEnum):
    DONE = "done"
    UNDONE = "undone"
    UNDO_FAILED = "undo_failed"
    UNKNOWN = "unknown"
    QUEUED = "queued"


@attrs.frozen
class Effect:
    """One write of a turn, as it stood when the turn ended."""

    tool: str
    state: EffectState
    id: str
    """For `degrade ledger show`."""
    irreversible: bool = False


@attrs.frozen(kw_only=True, slots=False)
class TurnResult(Generic[T_co]):
    """The best answer that was available, and what it took."""

    _value: T_co | None
    stage: Stage | None
    """None when there is no answer."""
    notices: tuple[str, ...]
    """Sentences that the user is owed. `text` includes them."""
    error: BaseException | None = attrs.field(repr=type_only)
    """The last failure of an executor, unless the primary one answered."""
    attempt_count: int
    reported_failures: tuple[Failure, ...]
    """Every failure of a tool or an executor, those that were retried or swallowed too."""
    effects: tuple[Effect, ...]
    trace: tuple[Status, ...]

    @property
    def value(self) -> T_co:
        """The answer, without the notices. Raises `TurnFailed` if there is none."""
        if self.stage is None:
            raise self.failure() from self.error
        return self._value  # type: ignore[return-value]

    def failure(self) -> TurnFailed:
        """The error that stands for a turn with no answer."""
        cause = type(self.error).__name__ if self.error else "none"
        message = f"The turn has no answer after {self.attempt_count} attempt(s); the last error was {cause}."
        return TurnFailed(message, self.notices, self.reported_failures)

    @property
    def text(self) -> str:
        """The answer, then the notices."""
        answer = "" if self._value is None else render(self._value)
        return "\n\n".join(part for part in (answer, "\n".join(self.notices)) if part)

    @property
    def status(self) -> Status:
        return self.trace[-1]

    @property
    def is_success(self) -> bool:
        """Whether there is an answer, from whichever stage."""
        return self.status not in (Status.FAILED, Status.PAUSED)

    @property
    def used_fallback_path(self) -> bool:
        return self.stage is not Stage.PRIMARY
