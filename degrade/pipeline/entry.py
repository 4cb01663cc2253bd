"""The functions that callers call. A read that succeeds at once never leaves them; all else joins the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Generator
from types import CoroutineType
from typing import Any

from degrade.core.frames import CURRENT, Frame
from degrade.core.world import runtime
from degrade.pipeline import limits, streams
from degrade.pipeline.call import Call
from degrade.pipeline.ports import AWAITING, BLOCKING, Port, drive
from degrade.pipeline.tool import Live, Tool


def new_call(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    port = AWAITING if tool.is_async else BLOCKING
    if not tool.claims:
        return Call(tool, args, kwargs, port, CURRENT.get())
    from degrade.pipeline.write import WriteCall

    return WriteCall(tool, args, kwargs, port, CURRENT.get())


def entry_for(tool: Tool) -> Callable[..., Any]:
    """A function of the tool's own kind."""

    def whole(*args: Any, **kwargs: Any) -> Any:
        return drive(new_call(tool, args, kwargs).run()).result()

    async def awhole(*args: Any, **kwargs: Any) -> Any:
        return (await new_call(tool, args, kwargs).run()).result()

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from streams.resume(lambda: whole(*args, **kwargs)))

    if tool.is_generator:
        return streams.aresumer(awhole) if tool.is_async else generate
    if tool.claims or tool.defer or tool.escalate or tool.fails_if or (tool.timeout and tool.timeout.total):
        return awhole if tool.is_async else whole
    return _inline_async(tool, awhole) if tool.is_async else _inline_sync(tool, whole)


def _join(
    tool: Tool,
    live: Live,
    args: Any,
    kwargs: Any,
    port: Port,
    frame: Frame,
    ticket: Any,
    key: Any,
    result: Any,
) -> Any:
    """Enter the pipeline with the first attempt already made."""
    assert frame.parent is not None
    call = Call(tool, args, kwargs, port, frame.parent)
    call.live, call.cache_key = live, key

    async def work() -> None:
        await call.recover(call.judge(frame, ticket, result))

    return call.conclude(work())


def _inline_sync(tool: Tool, whole: Callable[..., Any]) -> Callable[..., Any]:
    fn, seconds = tool.fn, tool.timeout.seconds if tool.timeout else None
    get, put, reset = CURRENT.get, CURRENT.set, CURRENT.reset

    def call(*args: Any, **kwargs: Any) -> Any:
        live, parent, ticket = tool.live, get(), None
        breaker = live.breaker
        if (
            live.world is not runtime.unwatched
            or parent.busy
            or live.stragglers
            or (breaker is not None and (ticket := breaker.free_pass) is None)
        ):
            return whole(*args, **kwargs)
        key = None if live.cache is None else tool.cache_key(parent, args, kwargs)
        frame = Frame()
        frame.parent = parent
        token = put(frame)
        try:
            value = fn(*args, **kwargs) if seconds is None else limits.on_thread(frame, seconds, fn, args, kwargs)
        except BaseException as error:
            result: Any = None, error
        else:
            if frame.beneath is None and type(value) is not CoroutineType:
                live.succeeded(ticket, key, value)
                return value
            result = value, None
        finally:
            reset(token)
        return drive(_join(tool, live, args, kwargs, BLOCKING, frame, ticket, key, result)).result()

    return call


def _inline_async(tool: Tool, whole: Callable[..., Any]) -> Callable[..., Any]:
    fn, seconds = tool.fn, tool.timeout.seconds if tool.timeout else None
    get, put, reset = CURRENT.get, CURRENT.set, CURRENT.reset

    async def call(*args: Any, **kwargs: Any) -> Any:
        live, parent, ticket = tool.live, get(), None
        breaker = live.breaker
        if (
            live.world is not runtime.unwatched
            or parent.busy
            or (breaker is not None and (ticket := breaker.free_pass) is None)
        ):
            return await whole(*args, **kwargs)
        key = None if live.cache is None else tool.cache_key(parent, args, kwargs)
        frame = Frame()
        frame.parent = parent
        token = put(frame)
        try:
            value = await (fn(*args, **kwargs) if seconds is None else limits.in_task(frame, seconds, fn, args, kwargs))
        except GeneratorExit:  # closed by the garbage collector, in a context that is not the token's
            raise
        except BaseException as error:
            result: Any = None, error
        else:
            if frame.beneath is None and type(value) is not CoroutineType:
                reset(token)
                live.succeeded(ticket, key, value)
                return value
            result = value, None
        reset(token)
        return (await _join(tool, live, args, kwargs, AWAITING, frame, ticket, key, result)).result()

    return call
