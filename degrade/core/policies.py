"""What each decorator records. Durations are in seconds. The wiring rules check the values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import attrs

from degrade.core.events import Observer
from degrade.core.failure import On

if TYPE_CHECKING:
    from degrade.circuits.circuit import Circuit
    from degrade.later.alerts import Incident
    from degrade.turns.inputs import FallbackPolicy
    from degrade.turns.state import StateManager

Callback: TypeAlias = Callable[..., Any]
Alerter: TypeAlias = "Callable[[Incident], object] | str"

NOTHING: Any = attrs.NOTHING
MAX_HINT_SECONDS = 30.0
"""With no deadline, the longest `retry_after` that a call sits out."""


class Policy:
    """Policies are never compared or printed; leaving those methods out makes importing them cheaper."""

    decorator: ClassVar[str]


@attrs.frozen(eq=False, repr=False, slots=False)
class Retry(Policy):
    decorator = "retryable"
    max_attempts: int
    on: On | None
    first_wait: float
    max_retry_wait: float
    exponential: bool = True


@attrs.frozen(eq=False, repr=False, slots=False)
class Timeout(Policy):
    decorator = "times_out"
    seconds: float
    total: float | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Guard(Policy):
    decorator = "guarded"
    circuit: Circuit | None
    """None gives each tool a circuit of its own."""


@attrs.frozen(eq=False, repr=False, slots=False)
class FailsIf(Policy):
    decorator = "fails_if"
    predicate: Callable[[Any], object]


@attrs.frozen(eq=False, repr=False, slots=False)
class Alternative(Policy):
    decorator = "degrades_to"
    alt: Callback
    map_args: Callback | None
    on: On | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Cache(Policy):
    decorator = "cached_fallback"
    max_age: float
    maxsize: int
    scope: Callback | None
    shared: bool
    mark: Callable[[Any, float], Any] | None
    on: On | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Defer(Policy):
    decorator = "defers"
    max_attempts: int
    give_up_after: float
    notify: Callback | None
    scope: Callback | None
    on: On | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Escalate(Policy):
    decorator = "escalates"
    to: Alerter | None
    on: On | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Default(Policy):
    decorator = "defaults_to"
    value: Any
    on: On | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Idempotent(Policy):
    decorator = "idempotent"
    key: tuple[str, ...] | Callback
    """Parameter names or dotted paths, or a callback."""
    within: Literal["turn", "session"] | None
    ttl: float | None
    ignore: tuple[str, ...]
    undo: Callback | None
    confirm: Callback | None
    settle: float
    downstream_dedupes: bool
    not_applied: On
    scope: Callback | None
    shared: bool
    name: str | None


@attrs.frozen(eq=False, repr=False, slots=False)
class Irreversible(Policy):
    decorator = "irreversible"
    not_applied: On


@attrs.frozen(eq=False, repr=False, slots=False)
class Turn(Policy):
    decorator = "turn"
    policy: FallbackPolicy
    template: Any
    """A value, a function of the input, or `NOTHING`."""
    partial: Callback | None
    state: StateManager | None
    observer: Observer | None
