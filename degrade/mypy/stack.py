"""The facts that the wiring rules ask for, read from mypy's types."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from mypy import errorcodes, nodes, types
from mypy.checker import TypeChecker
from mypy.erasetype import erase_typevars
from mypy.maptype import map_instance_to_supertype
from mypy.meet import is_overlapping_types
from mypy.messages import format_type_bare
from mypy.subtypes import find_member, is_subtype
from mypy.typeops import try_getting_instance_fallback
from mypy.types import CallableType, Instance, ProperType, get_proper_type

from degrade.core.signatures import CONTEXT_TYPES, RECEIVERS
from degrade.mypy.options import Static
from degrade.wiring.callbacks import ROLES, leading_type
from degrade.wiring.facts import Function, Param, Stack, Use


class Typed(NamedTuple):
    type: ProperType
    inferred: bool = False
    """mypy inferred it with no context, so that `[]` is not yet a `list[str]`, nor a dict a TypedDict."""
    spelling: types.Type | None = None
    """The annotation as written. Only there is the metadata of `Annotated`."""


_ANY = Typed(types.AnyType(types.TypeOfAny.special_form))
_KINDS = {
    nodes.ARG_POS: Parameter.POSITIONAL_OR_KEYWORD,
    nodes.ARG_OPT: Parameter.POSITIONAL_OR_KEYWORD,
    nodes.ARG_STAR: Parameter.VAR_POSITIONAL,
    nodes.ARG_NAMED: Parameter.KEYWORD_ONLY,
    nodes.ARG_NAMED_OPT: Parameter.KEYWORD_ONLY,
    nodes.ARG_STAR2: Parameter.VAR_KEYWORD,
}
_ANYTHING = (
    Param("args", Parameter.VAR_POSITIONAL, False, _ANY),
    Param("kwargs", Parameter.VAR_KEYWORD, False, _ANY),
)
_CONTEXT_NAMES = frozenset[str]().union(*CONTEXT_TYPES.values())


def _typed(hint: types.Type, inferred: bool = False) -> Typed:
    return Typed(get_proper_type(hint), inferred)


def _argument(hint: ProperType, base: str, at: int) -> types.Type | None:
    """One type argument that `hint` gives to a generic base, if it has that base."""
    instance = try_getting_instance_fallback(hint)
    for info in instance.type.mro if instance else ():
        if instance and info.fullname == base:
            return map_instance_to_supertype(instance, info).args[at]
    return None


def _params(signature: CallableType, names: Sequence[str | None]) -> Sequence[Param]:
    if any(name is None and not kind.is_star() for name, kind in zip(names, signature.arg_kinds, strict=True)):
        return _ANYTHING  # a `Callable[...]` has no names, and the cache drops those of positional-only ones
    return [
        Param(name or "args", _KINDS[kind], kind.is_optional(), _typed(hint))
        for name, kind, hint in zip(names, signature.arg_kinds, signature.arg_types, strict=True)
    ]


class TypedStack(Stack):
    """`wrapped` is the type under our decorators when another decorator, lower down, may have changed it."""

    def __init__(
        self,
        api: TypeChecker,
        lookup: Callable[[str], nodes.SymbolTableNode | None],
        definition: nodes.FuncDef,
        pipelines: Sequence[Sequence[Use]],
        *,
        wrapped: types.Type | None,
        nested: bool,
        complete: bool,
    ) -> None:
        self._api, self._lookup, self._nested = api, lookup, nested
        self.name: str = definition.name
        self.complete: bool = complete
        self.is_split: bool = False
        self.uses: Sequence[Use] = pipelines[0]
        self.below: Sequence[Sequence[Use]] = pipelines[1:]
        self._functions: dict[Static, Function | None] = {}
        self._body = self._defined(definition) if wrapped is None else self._wrapped(definition, wrapped)

    def _defined(self, definition: nodes.FuncDef) -> Function:
        signature = self._api.function_type(definition)
        assert isinstance(signature, CallableType)
        params = _params(signature, [argument.variable.name for argument in definition.arguments])
        if isinstance(written := definition.unanalyzed_type, CallableType):
            params = [
                Param(*p[:3], Typed(p.type.type, False, spelling))
                for p, spelling in zip(params, written.arg_types, strict=True)
            ]
        returns = _typed(signature.ret_type)
        if definition.is_coroutine and not definition.is_generator:
            returns = self.awaited(returns)
        return Function(self.name, params, returns, definition.is_coroutine, definition.is_generator)

    def _wrapped(self, definition: nodes.FuncDef, hint: types.Type) -> Function:
        signature, defined = get_proper_type(hint), self._defined(definition)
        declared = self._api.function_type(definition)
        parts = ("arg_types", "arg_kinds", "arg_names", "ret_type")
        if all(getattr(signature, part, None) == getattr(declared, part) for part in parts):
            return defined
        return Function(self.name, _ANYTHING, _ANY, is_async=True, is_generator=None)

    @property
    def body(self) -> Function:
        return self._body

    def obstacle_to_import(self) -> str | None:
        return "a nested function" if self._nested else None

    def function(self, value: Any) -> Function | None:
        if not isinstance(value, Static):
            return None
        if value not in self._functions:
            self._functions[value] = self._describe(value)
        return self._functions[value]

    def _describe(self, value: Static) -> Function | None:
        hint, fault, name = value.type, None, getattr(value.expr, "name", None)
        if isinstance(hint, Instance) and hint.type.has_readable_member("__call__"):
            name, hint = name or hint.type.name, get_proper_type(find_member("__call__", hint, hint) or hint)
        if not isinstance(hint, types.FunctionLike | types.TypeType):
            return None
        is_class = isinstance(hint, types.TypeType) or hint.is_type_obj()
        if is_class and value.option in ("on", "not_applied"):
            return None
        if not isinstance(hint, CallableType):
            return Function(name or "function", _ANYTHING, _ANY, False, None)
        name = name or (hint.name or "<lambda>").partition(" of ")[0]
        params, returns = _params(hint, hint.arg_names), _typed(hint.ret_type, name == "<lambda>")
        if isinstance(value.expr, nodes.LambdaExpr):
            params, returns, fault = self._infer(value.option, value.expr, hint)
        is_async = _argument(returns.type, "typing.Coroutine", 2) is not None
        if is_async:
            returns = self.awaited(returns)
        elif self.body.is_generator:
            is_async = _argument(returns.type, "typing.AsyncIterator", 0) is not None
        return Function(name, params, returns, is_async, None, fault)

    def _infer(
        self, option: str, expr: nodes.LambdaExpr, hint: CallableType
    ) -> tuple[Sequence[Param], Typed, str | None]:
        """mypy saw the lambda before the tool. Have it look again, with the types that it will be given."""
        names = [argument.variable.name for argument in expr.arguments]
        offered = {
            p.name: p.type.type for p in self.body.params if p.kind not in (_ANYTHING[0].kind, _ANYTHING[1].kind)
        }
        given = [offered.get(name, _ANY.type) for name in names]
        first = bool(names) and names[0] in RECEIVERS
        for at, what in enumerate(ROLES[option].leading if option in ROLES else (), first):
            if at < len(given):
                given[at] = leading_type(self, what).type
        context = CallableType(given, expr.arg_kinds, [*names], _ANY.type, hint.fallback)
        with self._api.msg.filter_errors(save_filtered_errors=True) as watcher:
            found = get_proper_type(self._api.expr_checker.accept(expr, context))
        faults = [each.message for each in watcher.filtered_errors() if each.code == errorcodes.ATTR_DEFINED]
        returns = _typed(found.ret_type, inferred=True) if isinstance(found, CallableType) else _ANY
        params = [Param(*p[:3], _ANY) for p in _params(context, names)]
        return params, returns, faults[0].partition(";")[0] if faults else None

    def entries(self, value: Any) -> Mapping[str, Typed] | None:
        function = self.function(value)
        if function is None:
            return None
        if isinstance(value.expr, nodes.LambdaExpr) and isinstance(display := value.expr.expr(), nodes.DictExpr):
            found = {
                key.value: _typed(self._api.lookup_type(item), inferred=True)
                for key, item in display.items
                if isinstance(key, nodes.StrExpr)
            }
            return found if len(found) == len(display.items) else None
        returns = function.returns.type
        if isinstance(returns, types.TypedDictType) and returns.required_keys == set(returns.items):
            return {name: _typed(hint) for name, hint in returns.items.items()}
        return None

    def is_context(self, hint: Typed) -> bool | None:
        for member in types.flatten_nested_unions([hint.type]):
            instance = try_getting_instance_fallback(member)
            for info in instance.type.mro if instance else ():
                if info.name in CONTEXT_TYPES.get(info.module_name.partition(".")[0], ()):
                    return True
        if isinstance(hint.type, types.AnyType) and hint.type.type_of_any == types.TypeOfAny.from_unimported_type:
            return None
        if not isinstance(hint.spelling, types.UnboundType):
            return False
        if hint.spelling.name.rpartition(".")[2] == "Annotated":
            return not _CONTEXT_NAMES.isdisjoint(re.findall(r"\w+", str(hint.spelling.args[1:]))) or None
        named = self._api.tree.names.get(hint.spelling.name.partition(".")[0])
        return None if named and isinstance(named.node, nodes.TypeAlias | nodes.MypyFile) else False

    def known(self, name: str) -> Typed:
        found = self._lookup(name)
        if found is None or not isinstance(found.node, nodes.TypeInfo) or name == "typing.Any":
            return _ANY
        return Typed(Instance(found.node, [_ANY.type] * len(found.node.type_vars)), inferred=True)

    def fits(self, actual: Typed, *expected: Typed) -> bool:
        given, wanted = actual.type, types.UnionType.make_union([each.type for each in expected])
        if is_subtype(given, wanted):
            return True
        compare = is_overlapping_types if actual.inferred else is_subtype
        return compare(erase_typevars(given), erase_typevars(wanted))

    def type_of(self, value: Any) -> Typed:
        if value is None:
            return Typed(types.NoneType())
        if not isinstance(value, Static):
            return _ANY
        members = types.flatten_nested_unions([value.type])
        may_be_called = len(members) > 1 and any(self.function(Static("", each)) for each in members)
        return _ANY if may_be_called else Typed(value.type, inferred=True)

    def is_none(self, hint: Typed) -> bool:
        return isinstance(hint.type, types.NoneType)

    def awaited(self, hint: Typed) -> Typed:
        members = [get_proper_type(each) for each in types.flatten_nested_unions([hint.type])]
        results = [_argument(each, "typing.Awaitable", 0) or each for each in members]
        return _typed(types.UnionType.make_union(results), hint.inferred)

    def item(self, hint: Typed) -> Typed | None:
        for base in ("typing.Iterable", "typing.AsyncIterable"):
            if (found := _argument(hint.type, base, 0)) is not None:
                return _ANY if isinstance(hint.type, types.TupleType) else _typed(found, hint.inferred)
        if isinstance(hint.type, Instance):
            ways = ("__iter__", "__aiter__", "__getitem__")
            return _ANY if hint.type.type.fallback_to_any or any(map(hint.type.type.get, ways)) else None
        return None if self.is_none(hint) else _ANY

    def attribute(self, hint: Typed, name: str) -> Typed | None:
        if isinstance(hint.type, types.TypedDictType):
            return _typed(hint.type.items[name]) if name in hint.type.items else None
        instance = hint.type.partial_fallback if isinstance(hint.type, types.TupleType) else hint.type
        if not isinstance(instance, Instance):
            return _ANY
        info = instance.type
        if (member := info.get(name)) is not None:
            return _typed(member.type) if isinstance(member.node, nodes.Var) and member.type else _ANY
        is_open = info.fallback_to_any or info.fullname == "builtins.object"
        return _ANY if is_open or info.get("__getattr__") or info.has_base("typing.Mapping") else None

    def show(self, hint: Typed) -> str:
        return format_type_bare(hint.type, self._api.options).removesuffix("[Any]")
