"""What a turn is given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from degrade.core.errors import Duration, WiringError, to_seconds
from degrade.core.failure import On
from degrade.core.frames import CURRENT
from degrade.core.numbers import check_numbers
from degrade.core.world import new_id, runtime


def _optional_seconds(duration: Duration | None) -> float | None:
    return None if duration is None else to_seconds(duration)


def _names(tools: Iterable[object] | None) -> frozenset[str] | None:
    if tools is None:
        return None
    each = [tools] if isinstance(tools, str) else tools
    return frozenset(str(getattr(tool, "__name__", tool)) for tool in each)


def _on(errors: On | list[type[BaseException]] | None) -> On | None:
    return tuple(errors) if isinstance(errors, list) else errors


@attrs.frozen(kw_only=True, slots=False)
class FallbackPolicy:
    """How hard a turn tries. The time limits have no default, as one would cut healthy long turns short."""

    max_attempts: int = 2
    timeout_per_attempt: float | None = attrs.field(default=None, converter=_optional_seconds)
    deadline: float | None = attrs.field(default=None, converter=_optional_seconds)
    """For the whole turn. A quarter of it is kept back for the step with no tools."""
    retryable_errors: On | None = attrs.field(default=None, converter=_on)
    """The failures to retry, in place of the transient ones."""
    first_wait: float = attrs.field(default=0.5, converter=to_seconds)
    max_retry_wait: float = attrs.field(default=5, converter=to_seconds)
    use_exponential_backoff: bool = True
    enable_graceful_degradation: bool = True
    """False raises `TurnFailed` once the executor and its alternatives have failed."""
    degrade_to_template: bool = True
    token_budget: int | None = None
    """No executor starts once `inp.spend` has counted this many."""
    allowed_tools: frozenset[str] | None = attrs.field(default=None, converter=_names)
    """The tools, or their names, that the model may use."""

    def __attrs_post_init__(self) -> None:
        names = ["max_attempts", "timeout_per_attempt", "deadline", "first_wait", "max_retry_wait", "token_budget"]
        check_numbers("FallbackPolicy", **{name: getattr(self, name) for name in names})
        on = self.retryable_errors
        if on is not None and not all(callable(each) for each in (on if isinstance(on, tuple) else (on,))):
            raise WiringError("FallbackPolicy: retryable_errors takes exception classes, or a predicate.")


@attrs.frozen(slots=False)
class TurnInput:
    """The user's message. Each attempt gets its own copy, with the fields from `attempt` on filled in."""

    user_message: str
    session_id: str | None = attrs.field(default=None, kw_only=True)
    user_id: str | None = attrs.field(default=None, kw_only=True)
    turn_id: str = attrs.field(factory=new_id, kw_only=True)
    """Give the same one to run a turn again after a pause or a crash: it then knows its earlier writes."""
    timestamp: float = attrs.field(factory=lambda: runtime.world.clock.time(), kw_only=True)
    metadata: dict[str, Any] = attrs.field(factory=dict, kw_only=True)

    attempt: int = attrs.field(default=1, kw_only=True)
    notes: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """For the model: what failed, what stands and what must not be repeated. Add them to its instructions."""
    history: list[Any] = attrs.field(factory=list, kw_only=True)
    """The session's messages. What the answering attempt appends is saved."""
    skip_tool_calls: bool = attrs.field(default=False, kw_only=True)
    prefer_cache_info: bool = attrs.field(default=False, kw_only=True)
    shrink_context: bool = attrs.field(default=False, kw_only=True)
    """An earlier attempt's prompt was too long for the model."""
    _meter: Any = attrs.field(default=None, kw_only=True, repr=False, eq=False)

    def spend(self, tokens: int) -> None:
        """Count tokens against the policy's `token_budget`."""
        if self._meter is not None:
            self._meter(tokens)


def current_turn() -> TurnInput | None:
    """The input of the attempt that this code is running in, or None outside a turn."""
    attempt = CURRENT.get().turn
    return None if attempt is None else attempt.inp
