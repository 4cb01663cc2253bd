"""The hooks. A call of a decorator records its options, and the top decorator of a stack checks them all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

from mypy import nodes, types
from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.plugin import FunctionContext, MethodContext, Plugin

from degrade.core.signatures import CONTEXT_TYPES
from degrade.mypy import options
from degrade.mypy.source import Source
from degrade.mypy.stack import TypedStack
from degrade.wiring import rules
from degrade.wiring.facts import Use

WIRING: ErrorCode = ErrorCode("degrade-wiring", "Check that degrade's decorators fit their function", "General")

_DECORATORS = {f"degrade.{'turn_decorator' if name == 'turn' else 'decorators'}.{name}": name for name in rules.RULES}
_WAITING = ("degrade.wiring.wrap.Decorator", "degrade.turn_decorator.TurnDecorator")
_APPLY = frozenset(f"{name}.__call__" for name in _WAITING)


class WiringPlugin(Plugin):
    _source: Source | None = None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], types.Type] | None:
        return functools.partial(self._hook, _DECORATORS[fullname]) if fullname in _DECORATORS else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], types.Type] | None:
        return functools.partial(self._hook, None) if fullname in _APPLY else None

    def _hook(self, decorator: str | None, ctx: FunctionContext | MethodContext) -> types.Type:
        api = cast("TypeChecker", ctx.api)
        try:
            if self._source is None or self._source.defs is not api.tree.defs:
                self._source = Source(api.tree)
            given = ctx.args[0][0] if ctx.args and ctx.args[0] else None
            if isinstance(given, nodes.TempNode) and (given.line, given.column) in self._source.places:
                self._applied(api, self._source, decorator, given)
            elif decorator and isinstance(ctx, FunctionContext):
                return _called(ctx, self._source, decorator)
        except Exception:  # run time checks what we cannot, so this is no reason to stop mypy
            if api.options.raise_exceptions:
                raise
        return ctx.default_return_type

    def _applied(self, api: TypeChecker, source: Source, decorator: str | None, given: nodes.TempNode) -> None:
        definition, expr, nested = source.places[given.line, given.column]
        if decorator in rules.EXAMPLE_ARGUMENTS:
            return _report(api, rules.bare(definition.name, decorator), expr)
        top = definition.decorators.index(expr)
        above, lower = definition.decorators[:top], definition.decorators[top:]
        if (above and _is_ours(above[-1])) or api.current_node_deferred:
            return None
        complete = all(map(_is_a_frameworks, above))
        pipelines: list[list[Use]] = [[]]
        places = []
        for each in lower:
            if use := _use(each, source):
                pipelines[-1].append(use)
                places.append(each)
                continue
            complete = False
            if not (api.has_type(each) and _is_waiting(api.lookup_type(each))):
                pipelines.append([])
        # `@turn` changes the type on its way up, and only the body's own is wanted.
        changed = any(name == "turn" for uses in pipelines for name, _ in uses) and places[0] is not expr
        wrapped = None if len(pipelines) == 1 else types.NoneType() if changed else given.type
        stack = TypedStack(
            api,
            self.lookup_fully_qualified,
            definition.func,
            pipelines,
            wrapped=wrapped,
            nested=nested,
            complete=complete,
        )
        for at, mistake in rules.mistakes(stack, stack.uses):
            _report(api, mistake, places[at])
        return None


def _called(ctx: FunctionContext, source: Source, decorator: str) -> types.Type:
    result = types.get_proper_type(ctx.default_return_type)
    if isinstance(result, types.Instance) and _is_waiting(result) and (use := options.read(ctx, decorator)):
        source.uses[ctx.context] = use
        if (variable := source.variable_for(ctx.context)) is not None:
            return options.store(use, variable.fullname, result, ctx.api.named_generic_type("builtins.object", []))
    return result


def _is_waiting(hint: types.Type | None) -> bool:
    hint = types.get_proper_type(hint)
    return isinstance(hint, types.Instance) and hint.type.fullname in _WAITING


def _is_ours(expr: nodes.Expression) -> bool:
    """Judged before mypy has looked at it."""
    if isinstance(expr, nodes.CallExpr):
        return isinstance(expr.callee, nodes.RefExpr) and expr.callee.fullname in _DECORATORS
    if isinstance(expr, nodes.RefExpr):
        return expr.fullname in _DECORATORS or (isinstance(expr.node, nodes.Var) and _is_waiting(expr.node.type))
    return False


def _is_a_frameworks(expr: nodes.Expression) -> bool:
    """Any other decorator may be a helper that adds more of ours."""
    while isinstance(expr, nodes.CallExpr | nodes.MemberExpr) and not getattr(expr, "node", None):
        expr = expr.callee if isinstance(expr, nodes.CallExpr) else expr.expr
    if not isinstance(expr, nodes.RefExpr):
        return False
    hint = types.get_proper_type(expr.node.type) if isinstance(expr.node, nodes.Var) else None
    name = hint.type.fullname if isinstance(hint, types.Instance) else expr.fullname
    return name.partition(".")[0] in CONTEXT_TYPES


def _use(expr: nodes.Expression, source: Source) -> Use | None:
    if not isinstance(expr, nodes.RefExpr):
        return source.uses.get(expr)
    if isinstance(expr.node, nodes.Var):
        return options.load(expr.node)
    name = _DECORATORS.get(expr.fullname)
    return None if name is None or name in rules.EXAMPLE_ARGUMENTS else (name, {})


def _report(api: TypeChecker, mistake: str, where: nodes.Context) -> None:
    # A bare decorator is an overloaded call, and mypy would take our error for an overload that does not fit.
    watchers = api.errors._watchers
    api.errors._watchers = []
    try:
        api.fail(mistake, where, code=WIRING)
    finally:
        api.errors._watchers = watchers
