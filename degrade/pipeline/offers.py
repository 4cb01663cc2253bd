"""Calling a tool for its `Outcome`, and offering it to a model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from types import MethodType
from typing import Any, ParamSpec, TypeVar, overload

from degrade.core.errors import WiringError
from degrade.core.failure import Trait
from degrade.core.signatures import is_async, is_generator, signature_of
from degrade.core.world import log_fault
from degrade.pipeline import streams
from degrade.pipeline.call import Call
from degrade.pipeline.entry import new_call
from degrade.pipeline.outcome import Outcome, Source
from degrade.pipeline.ports import drive
from degrade.pipeline.tool import MARK, Tool, tool_of

P = ParamSpec("P")
T = TypeVar("T")

_OFFERS = f"{MARK}offers__"


def locate(fn: Callable[..., Any], name: str | None = None) -> tuple[Tool, tuple[Any, ...]]:
    """The pipeline that runs `fn`, and the arguments to put first. Any other function gets one with no policies."""
    tool, first = tool_of(fn), ()
    if tool is None and type(fn) is MethodType and (tool := tool_of(fn.__func__)) is not None:
        return _not_a_turn(tool), (fn.__self__,)
    return Tool(fn, name=name) if tool is None else _not_a_turn(tool), first


def _not_a_turn(tool: Tool) -> Tool:
    if tool.turn is not None:
        raise WiringError(f"{tool.name} is a turn, which has a TurnResult and no Outcome. Call it directly.")
    return tool


def run(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any], *, offered: bool) -> Any:
    """The call's `Outcome`, to be awaited if the tool is async. `offered` says that a model gets it."""
    call = new_call(tool, args, kwargs)
    call.offered = offered
    return _finish(call) if tool.is_async else drive(_finish(call))


async def _finish(call: Call) -> Outcome[Any]:
    await call.run()
    if call.offered and call.source is Source.FAILED and call.failure and call.failure.trait is Trait.UNRECOGNISED:
        log_fault(call.tool.name, call.failure.error)  # the model hears only its type, and nobody else hears of it
    if type(opened := call.value) is streams.Opened:

        async def started() -> streams.Opened:
            return opened

        call.value = streams.aresumer(started)() if call.tool.is_async else streams.resume(lambda: opened)
    return call.outcome()


@overload
def outcome(  # type: ignore[overload-overlap]
    tool: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
) -> Coroutine[Any, Any, Outcome[T]]: ...
@overload
def outcome(  # type: ignore[overload-overlap]
    tool: Callable[P, AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs
) -> Coroutine[Any, Any, Outcome[AsyncIterator[T]]]: ...
@overload
def outcome(tool: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]: ...
def outcome(tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a tool and return what became of the call. Await it for an async tool. Only control flow is raised."""
    found, first = locate(tool)
    return run(found, first + args, kwargs, offered=False)


def offerable(fn: Callable[..., Any]) -> tuple[Tool, tuple[Any, ...]]:
    """As `locate`, but a generator's items are gathered into a list, since a model reads a result whole."""
    if not is_generator(fn):
        return locate(fn)

    def gather(*args: Any, **kwargs: Any) -> list[Any]:
        return list(fn(*args, **kwargs))

    async def agather(*args: Any, **kwargs: Any) -> list[Any]:
        return [item async for item in fn(*args, **kwargs)]

    return locate(functools.wraps(fn)(agather if is_async(fn) else gather))


@overload
def for_model(
    tool: Callable[P, Coroutine[Any, Any, Any] | AsyncIterator[Any]], /
) -> Callable[P, Coroutine[Any, Any, str]]: ...
@overload
def for_model(tool: Callable[P, Any], /) -> Callable[P, str]: ...
def for_model(tool: Callable[..., Any], /) -> Callable[..., Any]:
    """The tool as a framework should see it: the same name, parameters and docstring, returning `Outcome.text`.

    The model then learns that data is stale or that a write is queued, and never sees an exception's text.
    """
    found, first = offerable(tool)

    def offer(*args: Any, **kwargs: Any) -> str:
        return run(found, first + args, kwargs, offered=True).text  # type: ignore[no-any-return]

    async def aoffer(*args: Any, **kwargs: Any) -> str:
        return (await run(found, first + args, kwargs, offered=True)).text  # type: ignore[no-any-return]

    wrapper: Any = aoffer if found.is_async else offer
    functools.update_wrapper(wrapper, tool, updated=())
    # Hints are resolved here, as frameworks would look a string up in the wrong module.
    hints, declared = found.parameters.hints, signature_of(tool).parameters.values()
    parameters = [p if p.annotation is p.empty else p.replace(annotation=hints[p.name]) for p in declared]
    wrapper.__signature__ = inspect.Signature(parameters, return_annotation=str)
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    wrapper.__annotations__["return"] = str
    if not hasattr(tool, "__name__"):
        wrapper.__name__ = wrapper.__qualname__ = found.name
    if isinstance(tool, functools.partial):
        wrapper.__doc__ = tool.func.__doc__
    vars(wrapper)[_OFFERS] = found
    return wrapper  # type: ignore[no-any-return]


def offered_tool(fn: Any) -> Tool | None:
    """The tool behind what `for_model` has returned. Such a function's result has its notice in it already."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, _OFFERS, None)


def without_for_model(fn: Any) -> Any:
    """The function that `for_model` was given, bound as `fn` is. Else `fn`, as when a decorator is on top."""
    if offered_tool(fn) is None:
        return fn
    if isinstance(fn, functools.partial):
        return functools.partial(without_for_model(fn.func), *fn.args, **fn.keywords)
    if isinstance(fn, MethodType):
        return MethodType(without_for_model(fn.__func__), fn.__self__)
    return fn if offered_tool(fn.__wrapped__) else fn.__wrapped__
