"""`@turn`, the one decorator that changes a function's type, and its twin as a call."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from degrade.core import policies
from degrade.core.events import Observer
from degrade.core.policies import NOTHING
from degrade.core.signatures import is_async, is_generator
from degrade.pipeline.outcome import Outcome
from degrade.turns.inputs import FallbackPolicy, TurnInput
from degrade.turns.result import TurnResult
from degrade.turns.state import StateManager
from degrade.turns.streaming import AsyncTurnStream, TurnStream
from degrade.wiring.wrap import apply

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_DEFAULT_POLICY = FallbackPolicy()


class TurnExecutor(Protocol[T_co]):
    """An agent as an object. `state` is the attempt's copy of the history."""

    def execute_turn(self, *, turn_input: TurnInput, state: list[Any]) -> T_co: ...


class TurnDecorator:
    """What `turn(...)` returns."""

    def __init__(self, policy: policies.Turn) -> None:
        self._policy = policy

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, executor: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Callable[P, Coroutine[Any, Any, TurnResult[T]]]: ...
    @overload
    def __call__(self, executor: Callable[P, AsyncIterator[T]], /) -> Callable[P, AsyncTurnStream[T]]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, executor: Callable[P, Iterator[T]], /) -> Callable[P, TurnStream[T]]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, executor: Callable[P, T], /) -> Callable[P, TurnResult[T]]: ...
    def __call__(self, executor: Any, /) -> Any:
        return apply(self._policy, executor)


@overload
def turn(  # type: ignore[overload-overlap]
    executor: Callable[P, Coroutine[Any, Any, T]], /
) -> Callable[P, Coroutine[Any, Any, TurnResult[T]]]: ...
@overload
def turn(executor: Callable[P, AsyncIterator[T]], /) -> Callable[P, AsyncTurnStream[T]]: ...  # type: ignore[overload-overlap]
@overload
def turn(executor: Callable[P, Iterator[T]], /) -> Callable[P, TurnStream[T]]: ...  # type: ignore[overload-overlap]
@overload
def turn(executor: Callable[P, T], /) -> Callable[P, TurnResult[T]]: ...
@overload
def turn(
    policy: FallbackPolicy = ...,
    *,
    template: object = ...,
    partial: Callable[[TurnInput, tuple[Outcome[Any], ...]], object] | None = None,
    state: StateManager | None = None,
    observer: Observer | None = None,
) -> TurnDecorator: ...
def turn(
    policy: Any = _DEFAULT_POLICY,
    *,
    template: object = NOTHING,
    partial: Callable[[TurnInput, tuple[Outcome[Any], ...]], object] | None = None,
    state: StateManager | None = None,
    observer: Observer | None = None,
) -> Any:
    """Make an executor, `(inp: TurnInput, ...) -> T`, return a `TurnResult[T]` whatever fails.

    Args:
        policy: The attempts, time limits and steps that the turn may use.
        template: The answer of last resort: a value, or a function of the input.
        partial: Builds an answer without a model from the input and the outcomes that stand, or returns None.
        state: Keeps the session's history.
        observer: Hears this turn's events, and those of its tools.
    """
    if callable(policy):
        return apply(policies.Turn(_DEFAULT_POLICY, template, partial, state, observer), policy)
    return TurnDecorator(policies.Turn(policy, template, partial, state, observer))


@overload
def run_agent_turn_with_fallback(  # type: ignore[overload-overlap]
    *,
    turn_input: TurnInput,
    executor: Callable[[TurnInput], Coroutine[Any, Any, T]] | TurnExecutor[Coroutine[Any, Any, T]],
    fallback_policy: FallbackPolicy,
    state_manager: StateManager | None = None,
    observer: Observer | None = None,
    template: object = ...,
) -> Coroutine[Any, Any, TurnResult[T]]: ...
@overload
def run_agent_turn_with_fallback(  # type: ignore[overload-overlap]
    *,
    turn_input: TurnInput,
    executor: Callable[[TurnInput], AsyncIterator[T]] | TurnExecutor[AsyncIterator[T]],
    fallback_policy: FallbackPolicy,
    state_manager: StateManager | None = None,
    observer: Observer | None = None,
    template: object = ...,
) -> AsyncTurnStream[T]: ...
@overload
def run_agent_turn_with_fallback(  # type: ignore[overload-overlap]
    *,
    turn_input: TurnInput,
    executor: Callable[[TurnInput], Iterator[T]] | TurnExecutor[Iterator[T]],
    fallback_policy: FallbackPolicy,
    state_manager: StateManager | None = None,
    observer: Observer | None = None,
    template: object = ...,
) -> TurnStream[T]: ...
@overload
def run_agent_turn_with_fallback(
    *,
    turn_input: TurnInput,
    executor: Callable[[TurnInput], T] | TurnExecutor[T],
    fallback_policy: FallbackPolicy,
    state_manager: StateManager | None = None,
    observer: Observer | None = None,
    template: object = ...,
) -> TurnResult[T]: ...
def run_agent_turn_with_fallback(
    *,
    turn_input: TurnInput,
    executor: Any,
    fallback_policy: FallbackPolicy,
    state_manager: StateManager | None = None,
    observer: Observer | None = None,
    template: object = NOTHING,
) -> Any:
    """Run one turn, as `@turn` would. Await it if the executor is async."""
    if hasattr(executor, "execute_turn"):
        executor = _as_function(executor)
    return apply(policies.Turn(fallback_policy, template, None, state_manager, observer), executor)(turn_input)


def _as_function(executor: TurnExecutor[Any]) -> Callable[[TurnInput], Any]:
    """A function of the same kind as `execute_turn`."""

    def plain(inp: TurnInput) -> Any:
        return executor.execute_turn(turn_input=inp, state=inp.history)

    async def awaited(inp: TurnInput) -> Any:
        return await plain(inp)

    def streamed(inp: TurnInput) -> Iterator[Any]:
        yield from plain(inp)

    async def astreamed(inp: TurnInput) -> AsyncIterator[Any]:
        from contextlib import aclosing

        async with aclosing(plain(inp)) as chunks:
            async for chunk in chunks:
                yield chunk

    method = executor.execute_turn
    function: Callable[[TurnInput], Any] = ((plain, awaited), (streamed, astreamed))[is_generator(method)][
        is_async(method)
    ]
    function.__name__ = type(executor).__name__
    return function
