"""Decorating code that belongs to somebody else."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, Self

import wrapt

from degrade.core.errors import WiringError
from degrade.core.signatures import is_async
from degrade.wiring.wrap import Decorator


class Woven:
    """Decorators that are in place. `undo()`, or the end of a `with` block, takes them off."""

    def __init__(self, owner: Any, name: str, before: Any, after: Any) -> None:
        self._owner, self._name, self._before, self._after = owner, name, before, after

    def undo(self) -> None:
        if self._after is None:
            return
        if inspect.getattr_static(self._owner, self._name) is not self._after:
            raise WiringError(f"{self._name} has been replaced since it was woven. Undo the later change first.")
        if self._before is None:
            delattr(self._owner, self._name)
        else:
            wrapt.apply_patch(self._owner, self._name, self._before)
        self._after = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def weave(owner: object, name: str, *decorators: Callable[[Any], Any]) -> Woven:
    """Put decorators, from top to bottom, on a function that you do not own.

    Args:
        owner: A client object, a class (for all its instances), or a module or its name.
        name: The attribute, or a dotted path to it such as `"chat.completions.create"`.
    """
    try:
        parent, attribute, original = wrapt.resolve_path(owner, name)
    except (AttributeError, ImportError) as error:
        raise WiringError(f"weave: cannot find {name!r} ({error}). Check its spelling and its owner.") from None
    own = attribute in getattr(parent, "__dict__", (attribute,))
    woven = Decorator(*decorators)(_truthful(original))
    try:
        wrapt.apply_patch(parent, attribute, woven)
    except (AttributeError, TypeError) as error:
        raise WiringError(f"weave: {name!r} cannot be replaced ({error}). Weave its class, or wrap it.") from None
    return Woven(parent, attribute, original if own else None, woven)


def _truthful(fn: Any) -> Any:
    """Some SDKs put a sync wrapper that checks arguments on their async methods, which hides that they are async."""
    if isinstance(fn, MethodType | staticmethod | classmethod):
        if (function := _truthful(fn.__func__)) is fn.__func__:
            return fn
        return MethodType(function, fn.__self__) if isinstance(fn, MethodType) else type(fn)(function)
    if not callable(fn) or is_async(fn) or not inspect.iscoroutinefunction(inspect.unwrap(fn)):
        return fn

    @functools.wraps(fn)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    return awaited
