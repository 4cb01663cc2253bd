"""The wiring rules, applied to live objects."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from inspect import Parameter
from types import MethodType, NoneType
from typing import Any

from degrade.core import signatures
from degrade.core.errors import WiringError
from degrade.core.signatures import CONTEXT_TYPES, VARIADIC
from degrade.pipeline.tool import Tool, tool_of, tool_under
from degrade.wiring import hints, rules
from degrade.wiring.facts import Function, Param, Stack, Use
from degrade.wiring.hints import ANY, Hint, Named

_BUILT_IN: dict[str, Any] = {
    "builtins.bool": bool,
    "builtins.float": float,
    "builtins.tuple": tuple,
    "typing.Any": Any,
    "typing.Mapping": Mapping,
}

ON_MISTAKE: ContextVar[Callable[[Tool, str], None] | None] = ContextVar("on_mistake", default=None)
"""`degrade check` sets it, to hear every mistake in a module and not only the first. A call still raises."""


def check_at_decoration(tool: Tool) -> None:
    """Raise for a mistake that the top decorator makes and no outer one could mend."""
    if isinstance(tool.fn, type) and issubclass(tool.fn, BaseException):
        name = tool.policies[0].decorator
        raise WiringError(f"@{name} took {tool.name} for the tool. Give options by keyword: on={tool.name}.")
    report = ON_MISTAKE.get()
    stack = LiveStack(tool, complete=False)
    for _, mistake in rules.mistakes(stack, rules.reopened_by(stack.uses)):
        if report is None:
            raise WiringError(mistake)
        report(tool, mistake)


def check_at_first_call(tool: Tool) -> None:
    for mistake in mistakes_of(tool):
        raise WiringError(mistake)


def mistakes_of(tool: Tool) -> list[str]:
    """Everything that is wrong with a finished stack."""
    stack = LiveStack(tool, complete=True)
    return [mistake for _, mistake in rules.mistakes(stack, stack.uses)]


def refuse_bare(decorator: str, argument: object) -> None:
    """Raise if a decorator that needs an argument was written without one, and so got the tool in its place.

    A function can be a proper argument too. It is the tool only when the line that called the decorator lies
    inside that function's own definition.
    """
    if not (callable(argument) or isinstance(argument, classmethod)):
        return
    function = inspect.unwrap(argument)  # type: ignore[arg-type]
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        return
    code, caller = function.__code__, sys._getframe(2)
    if (
        code.co_firstlineno <= caller.f_lineno <= max(line or 0 for _, _, line in code.co_lines())
        and any(each is code for each in caller.f_code.co_consts)
    ) or decorator == "times_out":
        raise WiringError(rules.bare(function.__name__, decorator))


def _uses(tool: Tool) -> list[Use]:
    return [(policy.decorator, vars(policy)) for policy in tool.policies]


def _pipelines(tool: Tool | None) -> list[list[Use]]:
    return [] if tool is None else [_uses(tool), *_pipelines(tool.inner)]


def _describe(name: str, fn: Any, signature: inspect.Signature) -> Function:
    # Somebody else's wrapper shows the annotations of the function inside it, which it need not keep to.
    code = signatures.underlying(fn)
    trusted = not hasattr(tool.fn if (tool := tool_of(code)) else code, "__wrapped__")

    def hint(annotation: Any) -> Hint:
        return ANY if annotation is Parameter.empty else Hint(annotation, fn)

    params = [
        Param(p.name, p.kind, p.default is not p.empty, hint(p.annotation)) for p in signature.parameters.values()
    ]
    returns = hint(signature.return_annotation) if trusted and not isinstance(fn, type) else ANY
    return Function(name, params, returns, signatures.is_async(fn), signatures.is_generator(fn))


class LiveStack(Stack):
    def __init__(self, tool: Tool, *, complete: bool) -> None:
        self.tool: Tool = tool
        self.name: str = tool.name
        self.uses: Sequence[Use] = _uses(tool)
        self.below: Sequence[Sequence[Use]] = _pipelines(tool.inner)
        self.complete = complete
        self._body: Function | None = None

    @property
    def body(self) -> Function:
        if self._body is None:
            parameters = self.tool.parameters
            body = _describe(self.name, self.tool.fn, parameters.signature)
            implied = [Param(name, Parameter.POSITIONAL_OR_KEYWORD, False, ANY) for name in parameters.implied]
            self._body = body._replace(params=[*implied, *body.params]) if implied else body
        return self._body

    def is_generator(self) -> bool:
        return self.tool.is_generator

    def obstacle_to_import(self) -> str | None:
        if isinstance(self.tool.fn, functools.partial):
            return "a partial"
        return "a nested function" if "<locals>" in getattr(self.tool.fn, "__qualname__", "") else None

    def function(self, value: Any) -> Function | None:
        if not (callable(value) or isinstance(value, classmethod)):
            return None
        fn = value.__func__ if isinstance(value, MethodType | staticmethod | classmethod) else value
        name = getattr(fn.func if isinstance(fn, functools.partial) else fn, "__name__", type(fn).__name__)
        function = _describe(name, fn, signatures.signature_of(fn))
        params = function.params
        if isinstance(value, MethodType | classmethod) and params and params[0].kind not in VARIADIC:
            return function._replace(params=params[1:])
        return function

    def decorators_on(self, value: Any) -> frozenset[str]:
        return frozenset(name for uses in _pipelines(tool_under(value)) for name, _ in uses)

    def url_problem(self, url: str) -> str | None:
        from degrade.later.alerts import url_problem

        return url_problem(url)

    def is_context(self, hint: Hint) -> bool:
        if hint is ANY or sys.modules.keys().isdisjoint(CONTEXT_TYPES):
            return False
        return signatures.is_context(signatures.resolve_hint(hint.annotation, hint.fn))

    def known(self, name: str) -> Hint:
        return Hint(_BUILT_IN.get(name) or Named(name))

    def fits(self, actual: Hint, *expected: Hint) -> bool:
        if actual is ANY or any(each is ANY or each.annotation is actual.annotation for each in expected):
            return True
        given = actual.resolved()
        return any(hints.overlap(given, each.resolved()) for each in expected)

    def type_of(self, value: Any) -> Hint:
        return Hint(value.__class__)

    def is_none(self, hint: Hint) -> bool:
        return hint.resolved() is NoneType

    def awaited(self, hint: Hint) -> Hint:
        return Hint(hints.awaited(hint.resolved()))

    def item(self, hint: Hint) -> Hint | None:
        found = hints.item(hint.resolved())
        return None if found is None else Hint(found)

    def show(self, hint: Hint) -> str:
        return hints.show(hint.resolved())
