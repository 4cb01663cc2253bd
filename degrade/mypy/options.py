"""Reading a decorator's options from its call, and keeping them in the type of a variable."""

from __future__ import annotations

from typing import Any

from mypy import nodes, types
from mypy.constant_fold import constant_fold_expr
from mypy.plugin import FunctionContext

from degrade.wiring.facts import Opaque, Use

_ANSWERS = ("value", "template")
_TAG = "degrade "  # no attribute has a space in its name


class Static(Opaque):
    """An option of which mypy knows the type, and perhaps the expression."""

    def __init__(self, option: str, type: types.Type, expr: nodes.Expression | None = None) -> None:
        self.option: str = option
        self.type: types.ProperType = types.get_proper_type(type)
        self.expr: nodes.Expression | None = expr


def read(ctx: FunctionContext, decorator: str) -> Use | None:
    """None when `*` or `**` hides which options are given."""
    options = {}
    for name, exprs, given, kinds in zip(ctx.callee_arg_names, ctx.args, ctx.arg_types, ctx.arg_kinds, strict=True):
        if exprs and kinds[0].is_star():
            return None
        if exprs and name is not None:
            options[name] = _value(Static(name, given[0], exprs[0]))
    return decorator, options


def _value(static: Static) -> Any:
    """The option as run time would hold it, if it is a constant."""
    if static.option in _ANSWERS:
        return static
    value = _constant(static.type, static.expr)
    if value is Opaque:
        return static
    return (value,) if static.option in ("key", "ignore") and isinstance(value, str) else value


def _constant(hint: types.Type, expr: nodes.Expression | None) -> Any:
    hint = types.get_proper_type(hint)
    if isinstance(hint, types.NoneType):
        return None
    if isinstance(hint, types.Instance) and hint.last_known_value is not None:
        hint = hint.last_known_value
    if isinstance(hint, types.LiteralType) and not hint.is_enum_literal():
        return hint.value
    if isinstance(expr, nodes.ListExpr | nodes.SetExpr | nodes.TupleExpr):
        items = [constant_fold_expr(item, "") for item in expr.items]
    elif isinstance(hint, types.TupleType):
        items = [_constant(item, None) for item in hint.items]
    else:
        folded = None if expr is None else constant_fold_expr(expr, "")
        return Opaque if folded is None else folded
    return tuple(items) if all(isinstance(item, str) for item in items) else Opaque


def store(use: Use, variable: str, hint: types.Instance, anything: types.Instance) -> types.Instance:
    """Extra attributes reach other modules through mypy's cache, and leave the type's meaning as it is."""

    def as_type(value: Any) -> types.Type:
        if isinstance(value, Static):
            return value.type
        if isinstance(value, tuple):
            return types.TupleType([as_type(item) for item in value], anything)
        return types.NoneType() if value is None else types.LiteralType(value, anything)

    entries = {**use[1], "decorator": use[0], "variable": variable}
    tagged = hint.copy_modified()
    tagged.extra_attrs = types.ExtraAttrs({_TAG + name: as_type(value) for name, value in entries.items()})
    return tagged


def load(variable: nodes.Var) -> Use | None:
    """None for a variable that only took its type from another, since it may hold something else by now."""
    hint = types.get_proper_type(variable.type)
    if not isinstance(hint, types.Instance) or hint.extra_attrs is None:
        return None
    stored = {name.removeprefix(_TAG): each for name, each in hint.extra_attrs.attrs.items()}
    options = {name: _value(Static(name, each)) for name, each in stored.items()}
    return (options.pop("decorator"), options) if options.pop("variable", None) == variable.fullname else None
