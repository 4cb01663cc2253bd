"""The last good results of one tool."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import cachetools

from degrade.core.clock import Clock
from degrade.core.frames import Frame, user
from degrade.core.threads import Forkable
from degrade.core.values import PLAIN, Snapshot, shape
from degrade.core.world import log

if TYPE_CHECKING:
    from degrade.pipeline.tool import Tool


class _Same:
    """Equal only for the very same object, which it keeps alive only if it cannot refer to it weakly."""

    __slots__ = ("get", "id")

    def __init__(self, value: Any) -> None:
        self.id = id(value)
        self.get: Any = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.get() is other.get() is not None

    def __repr__(self) -> str:
        return f"object {self.id}"


def _by_identity(value: Any, depth: int) -> Hashable:
    """An object is itself with its attributes as they are now: a query that was changed is another query."""
    if hasattr(value, "__next__") or hasattr(value, "__array__") or hasattr(value, "__iter__"):
        raise TypeError("its contents cannot be compared")
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()) if name[:2] != "__"]
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return _Same(value), shape(state, lambda inner, _: _Same(inner), depth)


def cache_key(tool: Tool, parent: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """None if the call cannot be cached. Work it out before the body runs, which may change its arguments."""
    policy, parameters = tool.cache, tool.parameters
    assert policy is not None
    try:
        values = parameters.bind(*args, **kwargs)
        if policy.shared:
            owner = None
        elif policy.scope is None:
            owner = parent.owner()
        elif (owner := user(tool.picker(policy.scope)(parameters.named(args, kwargs))) or parent.owner()) is None:
            return None  # the tool has owners, and this call's is not known
        if PLAIN.issuperset(map(type, values)) and not parameters.contexts:
            return owner, values
        return owner, *[
            _Same(value) if name == parameters.receiver else shape(value, _by_identity)
            for name, value in zip(parameters.names, values, strict=True)
            if name not in parameters.contexts
        ]
    except Exception as error:
        log.debug("%s: this call is not cached, as its key raised %s", tool.name, type(error).__name__)
        return None


class LastGood(Forkable):
    def __init__(self, maxsize: int, clock: Clock) -> None:
        super().__init__()
        self._now = clock.time  # the monotonic clock stands still while a laptop sleeps
        self._entries: cachetools.LRUCache[Hashable, tuple[float, Any]] = cachetools.LRUCache(maxsize)
        self._newest = float("-inf")

    def keep(self, key: Hashable, value: Any) -> None:
        try:
            held = value if type(value) in PLAIN else Snapshot(value)
        except Exception:  # the old value is no longer the last good one
            return self.drop(key)
        now = self._newest = self._now()
        with self.lock:
            self._entries[key] = now, held

    def drop(self, key: Hashable) -> None:
        with self.lock:
            self._entries.pop(key, None)

    def find(self, key: Hashable, max_age: float) -> tuple[Any, float] | None:
        """A copy of the value, and its age."""
        with self.lock:
            stored_at, held = self._entries.get(key) or (float("-inf"), None)
        if (age := max(0.0, self._now() - stored_at)) > max_age or age == float("inf"):
            return None
        return held.copy() if isinstance(held, Snapshot) else held, age

    def any(self, max_age: float) -> bool:
        return bool(self._entries) and self._now() - self._newest <= max_age
