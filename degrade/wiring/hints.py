"""Comparing annotations at run time, where only a certain mismatch counts."""

from __future__ import annotations

import re
import typing
from abc import ABCMeta
from collections import abc
from types import NoneType, UnionType
from typing import Any, NamedTuple

from degrade.core.signatures import resolve_hint
from degrade.core.values import is_pydantic

_PROMOTED: dict[type, tuple[type, ...]] = {
    float: (int,),
    complex: (int, float),
    bytes: (bytearray, memoryview),
}
_AWAITABLES = (abc.Awaitable, abc.Coroutine)


class Hint(NamedTuple):
    """An annotation and its function. It is evaluated only if a rule compares it, and is never cached, since
    a name that is missing at decoration may exist by the first call."""

    annotation: Any
    fn: Any = None

    def resolved(self) -> Any:
        hint = self.annotation
        if self.fn is not None and not isinstance(hint, type):
            hint = resolve_hint(hint, self.fn)
        while typing.get_origin(hint) is typing.Annotated:
            hint = hint.__origin__
        return NoneType if hint is None else hint


class Named(NamedTuple):
    """One of our classes by name, so that no check has to import it."""

    name: str


ANY = Hint(Any)


def _classes(hint: Any) -> list[type] | None:
    """The classes that a value of this type may have, or None for any."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _classes(args[0])
    if origin is typing.Literal:
        return [type(each) for each in args]
    if origin in (typing.Union, UnionType):
        members = [_classes(each) for each in args]
        return None if None in members else [cls for member in members for cls in member or ()]
    if isinstance(hint, typing.NewType):
        return _classes(hint.__supertype__)
    cls = origin or hint
    if not isinstance(cls, type) or cls.__module__ in ("typing", "typing_extensions"):
        return None
    if issubclass(cls, dict) and hasattr(cls, "__total__"):  # a TypedDict
        return [dict]
    # Pydantic's `EmailStr` and the like are classes only at run time. Their values have another type.
    is_marker = hasattr(cls, "__get_pydantic_core_schema__") and not is_pydantic(cls)
    return None if is_marker or getattr(cls, "_is_protocol", False) else [cls]


def overlap(actual: Any, expected: Any) -> bool:
    """Whether some value could have both types."""
    if isinstance(expected, Named):
        actual, expected = expected, actual
    wanted = _classes(expected)
    if isinstance(actual, Named):
        return wanted is None or any(_may_be_ours(cls, actual.name) for cls in wanted)
    given = _classes(actual)
    return given is None or wanted is None or any(_related(one, other) for one in given for other in wanted)


def _may_be_ours(cls: type, name: str) -> bool:
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return cls is object or cls.__module__ == abc.__name__ or name in names


def _related(given: type, wanted: type) -> bool:
    # One class can exist twice: a script is also imported under its name, or a module is reloaded.
    if any(base.__name__ == wanted.__name__ for base in given.__mro__):
        return True
    # Stubs may give a class an abstract base that it does not have at run time.
    if isinstance(wanted, ABCMeta) and wanted.__module__ == abc.__name__ and given.__module__ != "builtins":
        return True
    try:
        return issubclass(given, (wanted, *_PROMOTED.get(wanted, ()))) or issubclass(wanted, given)
    except Exception:  # a metaclass that refuses the question
        return True


def awaited(hint: Any) -> Any:
    args = typing.get_args(hint)
    if typing.get_origin(hint) in _AWAITABLES and args:
        return args[-1]
    return Any if any(issubclass(cls, abc.Awaitable) for cls in _classes(hint) or ()) else hint


def item(hint: Any) -> Any:
    """What iterating gives, or None if that is certain to fail."""
    classes, args = _classes(hint), typing.get_args(hint)
    if classes and not any(map(_may_iterate, classes)):
        return None
    origin = typing.get_origin(hint)
    is_plain = origin in (list, set, frozenset) or getattr(origin, "__module__", None) == abc.__name__
    return (NoneType if args[0] is None else args[0]) if is_plain and args else Any


def _may_iterate(cls: type) -> bool:
    return cls is object or any(hasattr(cls, name) for name in ("__iter__", "__aiter__", "__getitem__"))


def show(hint: Any) -> str:
    if isinstance(hint, Named):
        return hint.name.rpartition(".")[2]
    text = hint.__name__ if isinstance(hint, type) else repr(hint)
    return re.sub(r"(?:[\w<>]+\.)+(?=\w)", "", text).replace("NoneType", "None")
