"""The last good results of one tool."""

from __future__ import annotations

import contextlib
import marshal
import pickle
import weakref
from collections.abc import Hashable
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import cachetools

from degrade.core.clock import Clock
from degrade.core.frames import Frame, user
from degrade.core.signatures import Parameters
from degrade.core.threads import Forkable
from degrade.core.values import PLAIN, asks_for_input, restore, shape, snapshot
from degrade.core.world import log, runtime

if TYPE_CHECKING:
    from degrade.pipeline.tool import Tool

LARGE_BYTES = 4096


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


def _itself(value: Any, depth: int = 0) -> Hashable:
    """A value such as an address or a URL goes by a copy of its state, since a key must not change once stored."""
    cls: Any = type(value)
    if cls.__hash__ is not None and cls.__eq__ is not object.__eq__:
        with contextlib.suppress(Exception):
            return cls.__qualname__, pickle.dumps(value, 5)
    return _Same(value)


def _by_identity(value: Any, depth: int) -> Hashable:
    """An object is itself with its attributes as they are now: a query that was changed is another query."""
    if hasattr(value, "__next__") or hasattr(value, "__array__") or hasattr(value, "__iter__"):
        raise TypeError("its contents cannot be compared")
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()) if name[:2] != "__"]
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return _itself(value), shape(state, _itself, depth)


class CacheKey(Protocol):
    def __call__(
        self, parent: Frame, args: tuple[Any, ...], kwargs: dict[str, Any], to_drop: bool = False
    ) -> Hashable | None:
        """A call's key, or None if it cannot be cached. Ask before the body runs: it may change its arguments.

        With `to_drop`, a call that may be some turn's has a key too, as dropping a value shows it to nobody.
        """


def key_maker(tool: Tool) -> CacheKey:
    policy, parameters = tool.cache, tool.parameters
    assert policy is not None
    bind, contexts, shared = parameters.bind, parameters.contexts, policy.shared
    scope = None if policy.scope is None else tool.picker(policy.scope)

    def cache_key(
        parent: Frame, args: tuple[Any, ...], kwargs: dict[str, Any], to_drop: bool = False
    ) -> Hashable | None:
        try:
            values = bind(*args, **kwargs)
            if scope is None:
                owner = None if shared else parent.owner()
                if owner is None and runtime.world.turns and not (shared or to_drop):
                    return None  # it may be any running turn's, on a thread that was not given its context
            elif (owner := user(scope(parameters.named(args, kwargs))) or parent.owner()) is None:
                return None  # the tool has owners, and this call's is not known
            for value in values:
                if type(value) not in PLAIN or contexts:
                    return owner, *_shapes(parameters, values)
            return owner, values
        except Exception as error:
            log.debug("%s: this call is not cached, as its key raised %s", tool.name, type(error).__name__)
            return None

    return cache_key


def _shape(value: Any) -> Hashable:
    """A large list or dict is hashed in C and not kept. Its order then counts, which at worst costs a miss."""
    if type(value) in (list, dict):
        with contextlib.suppress(ValueError):  # it holds more than built-in types
            if len(flat := marshal.dumps(value, 2)) > LARGE_BYTES:  # version 2 ignores which parts are shared
                return "large", blake2b(flat).digest()
    return shape(value, _by_identity)


def _shapes(parameters: Parameters, values: tuple[Any, ...]) -> list[Hashable]:
    return [
        _Same(value) if name == parameters.receiver else _shape(value)
        for name, value in zip(parameters.names, values, strict=True)
        if name not in parameters.contexts
    ]


@attrs.define(eq=False)
class _Entry:
    kept: tuple[float, Any]
    """When, and the snapshot: one field, so that no reader sees half of a change."""
    moved_at: int


_peek: Any = cachetools.Cache.__getitem__  # a plain dict's look-up, which changes nothing and needs no lock


class LastGood(Forkable):
    def __init__(self, maxsize: int, clock: Clock) -> None:
        super().__init__()
        self._now = clock.time  # the monotonic clock stands still while a laptop sleeps
        self._entries: cachetools.LRUCache[Hashable, _Entry] = cachetools.LRUCache(maxsize)
        self._added = 0
        self._newest = float("-inf")

    def keep(self, key: Hashable, value: Any) -> None:
        if type(value) is not dict and asks_for_input(value):
            return None
        try:
            held = snapshot(value)
        except Exception:  # the old value is no longer the last good one
            return self.drop(key)
        now = self._newest = self._now()
        try:
            entry = _peek(self._entries, key)
        except KeyError:
            entry = None
        # Moving an entry up costs more than all the rest, and matters only as others come in: once is enough.
        if entry is not None and entry.moved_at == self._added:
            entry.kept = now, held
            return None
        with self.lock:
            self._added += entry is None
            self._entries[key] = _Entry((now, held), self._added)

    def drop(self, key: Hashable) -> None:
        with self.lock:
            self._entries.pop(key, None)

    def find(self, key: Hashable, max_age: float) -> tuple[Any, float] | None:
        """A copy of the value, and its age."""
        with self.lock:
            entry = self._entries.get(key)
        if entry is None:
            return None
        stored_at, held = entry.kept
        age = max(0.0, self._now() - stored_at)
        return None if age > max_age else (restore(held), age)

    def any(self, max_age: float) -> bool:
        return bool(self._entries) and self._now() - self._newest <= max_age
