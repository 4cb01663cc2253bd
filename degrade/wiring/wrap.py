"""Adding a policy to a function, and handing back something that is still an ordinary function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from degrade.core.errors import WiringError
from degrade.core.policies import Policy
from degrade.pipeline.entry import entry_for
from degrade.pipeline.tool import GUARDED, MARK, Tool, tool_of
from degrade.wiring.runtime import check_at_decoration, check_at_first_call

F = TypeVar("F", bound=Callable[..., Any])


class Decorator:
    """Policies, or other decorators, waiting for a function. One can be applied to any number of them."""

    def __init__(self, *steps: Policy | Callable[[Any], Any]) -> None:
        self._steps = steps

    def __call__(self, fn: F, /) -> F:
        for step in reversed(self._steps):
            fn = apply(step, fn) if isinstance(step, Policy) else step(fn)
        return fn


def decorate(policy: Policy, fn: Any) -> Any:
    """Serve a decorator that works both bare and with options."""
    return Decorator(policy) if fn is None else apply(policy, fn)


def apply(policy: Policy, target: Any) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(apply(policy, target.__func__))
    if not callable(target):
        raise WiringError(
            f"@{policy.decorator} needs a function, and got {type(target).__name__!r}. Give options by keyword, "
            "and put a framework's tool decorator above ours."
        )
    if isinstance(target, MethodType) and tool_of(target.__func__) is not None:
        return MethodType(apply(policy, target.__func__), target.__self__)
    below = tool_of(target)
    if below is None:
        tool = Tool(target, (policy,), check_at_first_call)
    else:
        tool = Tool(below.fn, (policy, *below.policies), check_at_first_call)
        if below.guard is not None:
            tool.circuit = below.circuit
        if "parameters" in vars(below):
            tool.parameters = below.parameters
    check_at_decoration(tool)
    if below is not None and below.live.breaker is None:
        GUARDED.discard(below)  # only a step on the way to this stack, unless it is ever called
    tool.register()
    tool.wrapper = _dress(_entry(tool), tool, target)
    return tool.wrapper


def _entry(tool: Tool) -> Callable[..., Any]:
    if tool.turn is None:
        return entry_for(tool)
    from degrade.turns.entry import turn_entry

    return turn_entry(tool)


def _dress(entry: Callable[..., Any], tool: Tool, target: Any) -> Any:
    fn = tool.fn
    binds = hasattr(type(fn), "__get__") and not isinstance(fn, MethodType | functools.partial)
    if not (inspect.isfunction(fn) or binds):
        from degrade.wiring.proxy import CallableProxy

        return CallableProxy(tool, entry)
    functools.update_wrapper(entry, target)
    vars(entry).update({"__wrapped__": fn, MARK: tool})
    return entry
