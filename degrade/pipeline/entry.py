"""The functions that callers call.

Most reads end with the first thing that they run: the body, or the first alternative while the circuit is open.
That much happens here, inline. If it does not end the call, the call joins the pipeline with that result in hand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from logging import INFO
from types import CoroutineType
from typing import Any

from degrade.core.frames import CURRENT, ROOT, Frame, calling_frame
from degrade.core.world import log, runtime
from degrade.pipeline import limits, streams
from degrade.pipeline.call import Call
from degrade.pipeline.ports import AWAITING, BLOCKING, drive
from degrade.pipeline.tool import Live, Tool

_get, _put, _reset = CURRENT.get, CURRENT.set, CURRENT.reset


def new_call(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    port = AWAITING if tool.is_async else BLOCKING
    return (_write_call() if tool.claims else Call)(tool, args, kwargs, port, calling_frame())


@functools.cache
def _write_call() -> type[Call]:
    """Imported late: a program with no writes need not load the ledger."""
    from degrade.pipeline.write import WriteCall

    return WriteCall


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
    if tool.claims or tool.defer or tool.fails_if or (tool.timeout and tool.timeout.total):
        return awhole if tool.is_async else whole
    return _inline_async(tool, awhole) if tool.is_async else _inline_sync(tool, whole)


def _detour(tool: Tool, live: Live, frame: Frame) -> Callable[..., Any] | None:
    """The alternative to run in `frame` at once, if the circuit is open and nobody has to hear of this call."""
    assert live.breaker is not None
    if frame.parent is not ROOT or not live.breaker.refusing() or log.isEnabledFor(INFO):
        return None
    frame.busy, frame.tried = True, {tool: None}
    return tool.first_alternative


def _inline_sync(tool: Tool, whole: Callable[..., Any]) -> Callable[..., Any]:
    body = tool.fn
    limit = tool.timeout.seconds if tool.timeout else None

    def call(*args: Any, **kwargs: Any) -> Any:
        live = tool.live
        frame = Frame()
        frame.beneath = None  # read back below, which is quicker from the instance than from the class
        parent = frame.parent = _get()
        if live.world is not runtime.unwatched or (parent is not ROOT and parent.busy) or live.stragglers:
            return whole(*args, **kwargs)
        fn: Any = body
        seconds = limit
        ticket = key = None
        if live.breaker is not None and (ticket := live.breaker.free_pass) is None:
            if (fn := _detour(tool, live, frame)) is None:
                return whole(*args, **kwargs)
            seconds = None
        elif live.cache is not None:
            key = tool.cache_key(parent, args, kwargs)
        token = _put(frame)
        try:
            value = fn(*args, **kwargs) if seconds is None else limits.on_thread(frame, seconds, fn, args, kwargs)
        except BaseException as error:
            result: Any = None, error
        else:
            if frame.beneath is None and type(value) is not CoroutineType:
                if fn is body:
                    live.succeeded(ticket, key, value)
                return value
            result = value, None
        finally:
            _reset(token)
        try:
            return drive(Call(tool, args, kwargs, BLOCKING, parent).run((live, frame, ticket, key, result))).result()
        finally:
            del result  # the error's traceback holds this frame, and the cycle would be left to the collector

    return call


def _inline_async(tool: Tool, whole: Callable[..., Any]) -> Callable[..., Any]:
    body = tool.fn
    limit = tool.timeout.seconds if tool.timeout else None

    async def call(*args: Any, **kwargs: Any) -> Any:
        live = tool.live
        frame = Frame()
        frame.beneath = None
        parent = frame.parent = _get()
        if live.world is not runtime.unwatched or (parent is not ROOT and parent.busy):
            return await whole(*args, **kwargs)
        fn: Any = body
        seconds = limit
        ticket = key = None
        if live.breaker is not None and (ticket := live.breaker.free_pass) is None:
            if (fn := _detour(tool, live, frame)) is None:
                return await whole(*args, **kwargs)
            seconds = None
        elif live.cache is not None:
            key = tool.cache_key(parent, args, kwargs)
        token = _put(frame)
        try:
            value = await (fn(*args, **kwargs) if seconds is None else limits.in_task(frame, seconds, fn, args, kwargs))
        except GeneratorExit:  # closed by the garbage collector, in a context that is not the token's
            raise
        except BaseException as error:
            result: Any = None, error
        else:
            if frame.beneath is None and type(value) is not CoroutineType:
                _reset(token)
                if fn is body:
                    live.succeeded(ticket, key, value)
                return value
            result = value, None
        _reset(token)
        try:
            return (await Call(tool, args, kwargs, AWAITING, parent).run((live, frame, ticket, key, result))).result()
        finally:
            del result

    return call
