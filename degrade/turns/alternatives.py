"""Another executor for the same turn."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

from degrade.core.frames import CURRENT
from degrade.core.policies import Alternative
from degrade.pipeline.limits import unwrap
from degrade.pipeline.ports import AWAITING
from degrade.pipeline.tool import Tool, tool_of
from degrade.turns.inputs import TurnInput


def route(
    primary: Tool, policy: Alternative, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tool, tuple[Any, ...], dict[str, Any]]:
    """The alternative as a tool, and its arguments. The input goes by position, so it may have any name."""
    named, picker = primary.parameters.named(args, kwargs), primary.picker(policy.alt, 1)
    alt = picker.bound(named)
    if policy.map_args is not None:
        args, kwargs = primary.picker(policy.alt).place(primary.picker(policy.map_args)(named))
    else:
        name = next(name for name, value in named.items() if isinstance(value, TurnInput))
        inp = named.pop(name)
        args, kwargs = picker.arguments(named, inp)
    if isinstance(alt, MethodType):
        args, alt = (alt.__self__, *args), alt.__func__
    tool = tool_of(alt)
    if (
        tool is None
        or tool.cache
        or tool.default
        or tool.alternatives
        or tool.escalate
        or tool.is_async != primary.is_async
    ):
        body = alt if primary.is_generator or picker.is_async or not primary.is_async else _awaitable(alt)
        tool = Tool(body)
        if primary.is_generator:
            tool.is_generator, tool.is_async = True, primary.is_async
    return tool, args, kwargs


def _awaitable(fn: Any) -> Any:
    @functools.wraps(fn)
    async def off_the_loop(*args: Any, **kwargs: Any) -> Any:
        return unwrap(await AWAITING.callback(CURRENT.get(), fn, args, kwargs))

    return off_the_loop
