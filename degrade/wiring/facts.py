"""What the wiring rules know of a stack. Run time fills it in from objects, and the mypy plugin from types.

Whatever is not known is never a mistake.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, TypeAlias

Type: TypeAlias = Any
"""An annotation or a mypy type. Only the `Stack` that gave it can read it."""
Options: TypeAlias = Mapping[str, Any]
"""A decorator's options by name. One that is missing has its default."""
Use: TypeAlias = tuple[str, Options]
"""A decorator's name, and its options."""

WRITES = frozenset({"idempotent", "irreversible"})
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Opaque:
    """An option whose value is not known before the program runs."""


class Param(NamedTuple):
    name: str
    kind: Any
    """One of the kinds of `inspect.Parameter`."""
    optional: bool
    type: Type


class Function(NamedTuple):
    name: str
    params: Sequence[Param]
    returns: Type
    """For a coroutine function, the result once it is awaited."""
    is_async: bool
    is_generator: bool | None
    fault: str | None = None
    """What is wrong inside a lambda, once its parameters have the tool's types."""

    def has(self, kind: Any) -> bool:
        return any(p.kind is kind for p in self.params)


class Stack(ABC):
    """One function and our decorators on it."""

    name: str
    uses: Sequence[Use]
    """From the top down."""
    below: Sequence[Sequence[Use]] = ()
    """The pipelines further down, past other people's decorators."""
    is_split: bool = True
    """False when the decorator that parts them may only be a helper that applies more of ours."""
    complete: bool = True
    """False while there may be more decorators than those in `uses`."""

    def options(self, decorator: str) -> list[Options]:
        return [options for name, options in self.uses if name == decorator]

    def has(self, decorator: str) -> bool:
        return any(name == decorator for name, _ in self.uses)

    def write_markers(self) -> dict[str, Options]:
        """The markers that make it a write, here or further down."""
        return {name: options for uses in (*self.below, self.uses) for name, options in uses if name in WRITES}

    @property
    @abstractmethod
    def body(self) -> Function:
        """The function under the decorators. A method's `self` is its first parameter, bound or not."""

    @abstractmethod
    def obstacle_to_import(self) -> str | None:
        """What the body is, when another process could not find it by name: "a nested function", say."""

    @abstractmethod
    def function(self, value: Any) -> Function | None:
        """What is known of an option as a callable."""

    @abstractmethod
    def is_context(self, hint: Type) -> bool | None:
        """Whether a framework fills in a parameter of this type. None when it may."""

    @abstractmethod
    def known(self, name: str) -> Type:
        """The type with this full name, such as "builtins.float"."""

    @abstractmethod
    def fits(self, actual: Type, *expected: Type) -> bool:
        """False only when `actual` is certain to be none of `expected`."""

    @abstractmethod
    def type_of(self, value: Any) -> Type: ...

    @abstractmethod
    def is_none(self, hint: Type) -> bool: ...

    @abstractmethod
    def awaited(self, hint: Type) -> Type:
        """The result of an awaitable, and any other type as it is."""

    @abstractmethod
    def item(self, hint: Type) -> Type | None:
        """What iterating gives, sync or async. None when it cannot be iterated."""

    @abstractmethod
    def show(self, hint: Type) -> str: ...

    def is_generator(self) -> bool | None:
        return self.body.is_generator

    def url_problem(self, url: str) -> str | None:
        return None

    def decorators_on(self, value: Any) -> frozenset[str] | None:
        """Our decorators on another function, or None when they cannot be seen."""
        return None

    def attribute(self, hint: Type, name: str) -> Type | None:
        """The type of one step of a dotted path. None when it is certain to be missing."""
        return hint

    def entries(self, value: Any) -> Mapping[str, Type] | None:
        """The keys of the dict that a callback returns, with their types, when they can be seen."""
        return None
