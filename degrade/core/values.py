"""Comparing and copying users' values."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs

MAX_DEPTH = 100

PLAIN = frozenset({str, int, bytes, type(None)})
"""Immutable types whose values equal no value of another type in this set, so each is its own shape."""
_STR = frozenset({str})
_SPELLED = frozenset({"bool", "float", "complex", "Decimal", "Fraction", "UUID", "PurePath", "range"})
_TEMPORAL = frozenset({"date", "time", "timedelta"})


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")


def shape(value: Any, opaque: Callable[[Any, int], Hashable], depth: int = 0) -> Hashable:
    """Nested tuples that are equal exactly when two values are equal in content and in type.

    `opaque` decides for an object that is neither a container, a model nor a well-known scalar.
    """
    cls = type(value)
    if cls in PLAIN:
        return value  # type: ignore[no-any-return]
    if depth > MAX_DEPTH:
        raise TooDeep
    name, depth = cls.__qualname__, depth + 1
    if cls is float or cls is bool:
        return name, repr(value)
    if cls is dict and _STR.issuperset(map(type, value)):  # most data is like this
        return name, *[
            (key, item if type(item) in PLAIN else shape(item, opaque, depth)) for key, item in sorted(value.items())
        ]
    if isinstance(value, (list, tuple)):
        return name, *[item if type(item) in PLAIN else shape(item, opaque, depth) for item in value]
    if isinstance(value, enum.Enum):
        return name, shape(value.value, opaque, depth)
    if isinstance(value, (set, frozenset)):
        return name, *sorted([shape(item, opaque, depth) for item in value], key=ascii)
    if (fields := _fields(value)) is not None:
        pairs = [(shape(key, opaque, depth), shape(item, opaque, depth)) for key, item in fields]
        return name, *sorted(pairs, key=lambda pair: ascii(pair[0]))
    if isinstance(value, str):
        return name, str.__str__(value), None  # its own `__str__` may mask it
    if isinstance(value, bytes | bytearray | int) or any(
        base.__name__ in _SPELLED or (base.__name__ in _TEMPORAL and base.__module__ == "datetime")
        for base in cls.__mro__
    ):
        # An offset says all that a fixed zone does; a named zone also has rules.
        return name, str(value), getattr(getattr(value, "tzinfo", None), "key", None)
    return opaque(value, depth)


def _fields(value: Any) -> Iterable[tuple[Any, Any]] | None:
    cls = type(value)
    if isinstance(value, Mapping):  # for a query string's, `items` gives one value of each key
        every: Any = getattr(cls, "multi_items", None) or getattr(cls, "lists", None)
        return every(value) if callable(every) else value.items()
    if is_pydantic(cls):
        return [*value, *(value.__pydantic_private__ or {}).items()]
    if (names := field_names(cls)) is None:
        return None
    for other in getattr(value, "__dict__", {}).keys() - names:
        if other[:2] != "__" and not isinstance(getattr(cls, other, None), functools.cached_property):
            return None  # its fields are not all of it
    return [(name, getattr(value, name, None)) for name in names]


def field_names(cls: type) -> Sequence[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return [field.name for field in attrs.fields(cls)] if attrs.has(cls) else getattr(cls, "__struct_fields__", None)


def asks_for_input(value: Any) -> bool:
    """MCP pauses a tool by a returned value: it is no result, and the client will call again with the input."""
    return type(value).__name__ == "InputRequiredResult" and type(value).__module__.startswith("mcp")


def is_pydantic(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_validate")


def by_state(value: Any, depth: int) -> Hashable:
    """An opaque object's shape across processes: its state, or only its type if it has none that can be read."""
    name = type(value).__qualname__
    if callable(value) and hasattr(value, "__qualname__"):
        return name, value.__qualname__
    try:
        _, *state = value.__reduce_ex__(4)
    except Exception:  # a connection, a lock, a file
        return (name,)
    parts = [list(part) if at > 1 and hasattr(part, "__next__") else part for at, part in enumerate(state)]
    return name, shape(parts, by_state, depth)


def identical(a: Any, b: Any) -> bool:
    """Whether two values are equal in content and in type, all the way down."""
    with contextlib.suppress(Exception):  # equal pickles prove it at a tenth of the cost, and unequal ones nothing
        if _flat_pickle(a) == _flat_pickle(b):
            return True
    return shape(a, by_state) == shape(b, by_state)


def _flat_pickle(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True  # no memo, so that it does not matter which equal parts are the same object
    pickler.dump(value)
    return file.getvalue()


def digest(value: Any) -> str:
    """A hash that is the same in every process and release. Ledger ids are made of it."""
    import hashlib  # here, as it loads OpenSSL, which a program that only reads need not pay for

    return hashlib.blake2b(ascii(shape(value, by_state)).encode(), digest_size=16).hexdigest()


def snapshot(value: Any) -> Any:
    """A value as it is now, from which `restore` makes any number of copies. It never leaves this process."""
    if type(value) is str:
        return value
    try:
        return pickle.dumps(value, 5)
    except Exception:  # an instance of a local class, say: slower to copy, but possible
        return [copy.deepcopy(value)]


def restore(held: Any) -> Any:
    return pickle.loads(held) if type(held) is bytes else copy.deepcopy(held[0]) if type(held) is list else held


def copy_containers(value: Any, depth: int = 0) -> Any:
    """Copy dicts, lists and sets, and share all else, which may be a live client."""
    if depth > MAX_DEPTH:
        return value
    if type(value) is dict:
        return {key: copy_containers(item, depth + 1) for key, item in value.items()}
    if type(value) is list:
        return [item if type(item) in PLAIN else copy_containers(item, depth + 1) for item in value]
    return set(value) if type(value) is set else value


def holds_iterator(values: Iterable[Any], depth: int = 3) -> bool:
    """Whether an attempt may have used up one of these arguments: a generator, a stream, an open file."""
    for value in values:
        cls = type(value)
        if cls in PLAIN:
            continue
        if cls is dict or cls is list or cls is tuple:
            if depth and holds_iterator(value.values() if cls is dict else value, depth - 1):
                return True
        elif hasattr(cls, "__next__") or hasattr(cls, "__anext__"):
            return True
    return False
