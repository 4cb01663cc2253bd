"""What an exception means for the pipeline."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from typing import TypeAlias

import attrs


class Kind(StrEnum):
    """Decides which layers may act on a failure."""

    TRANSIENT = "transient"
    UNAVAILABLE = "unavailable"
    BROKEN = "broken"
    REJECTED = "rejected"
    CONTROL = "control"


class Health(StrEnum):
    """How a circuit's service is doing."""

    HEALTHY = "healthy"
    DEGRADED = "degraded"
    UNHEALTHY = "unhealthy"
    UNKNOWN = "unknown"


class Trait(StrEnum):
    """What is special about a failure, beyond its kind."""

    PAUSE = "pause"  # control flow: a framework waits for approval or input, and will resume
    REPROMPT = "reprompt"  # control flow: a framework asks the model to try again
    FINAL = "final"  # the error says `should_retry=False`, which `on=` cannot overrule
    OVERFLOW = "overflow"  # the prompt is longer than the model's context
    UNRECOGNISED = "unrecognised"  # nothing is known about it, so it may be a bug


def type_only(error: BaseException | None) -> str:
    """An exception in a repr, which may be logged: its text could hold a secret."""
    return "None" if error is None else type(error).__name__


@attrs.frozen(slots=False)  # without slots, a frozen class is built in half the time
class Failure:
    """A classified exception, as `on=` predicates and results see it."""

    error: BaseException = attrs.field(repr=type_only)
    kind: Kind
    retry_after: float | None = None
    maybe_applied: bool = True
    """False when there is evidence that the attempt had no effect."""
    tool: str | None = None
    health: Health = Health.UNKNOWN
    """The status of the tool's circuit when it failed."""
    trait: Trait | None = None


On: TypeAlias = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Failure], bool]
