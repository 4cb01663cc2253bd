"""Comparing and copying users' values."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping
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
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif attrs.has(cls):
        names = [field.name for field in attrs.fields(cls)]
    elif hasattr(cls, "__struct_fields__"):
        names = list(cls.__struct_fields__)
    else:
        return None
    if (others := getattr(value, "__dict__", {}).keys() - names) and _takes_more(cls, names):
        names += [name for name in others if not _is_bookkeeping(cls, name)]
    return [(name, getattr(value, name, None)) for name in names]


def _is_bookkeeping(cls: type, name: str) -> bool:
    """Python's own attribute, SQLAlchemy's, or a memo."""
    return name.startswith(("__", "_sa_")) or isinstance(getattr(cls, name, None), functools.cached_property)


def _takes_more(cls: Any, names: list[str]) -> bool:
    """Whether the constructor is given more than the fields. If not, other attributes are derived, and may vary."""
    code = getattr(cls.__init__, "__code__", None)
    given = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
    return any(name not in names and f"_{name}" not in names for name in given)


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
