"""From a call's arguments to the record that it wants."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Hashable, Mapping
from typing import Any

from degrade.core.errors import InvalidKey, WiringError
from degrade.core.frames import Origin
from degrade.core.policies import Idempotent
from degrade.core.signatures import Parameters, Picker
from degrade.core.values import TooDeep, digest, shape
from degrade.core.world import new_id

LABEL_LENGTH = 120


def _content(value: Any) -> str:
    """A hash of an argument. Lists and dicts, which can be large, go through JSON's encoder, which is in C."""
    if type(value) in (list, dict):
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # odd keys, or too deep: `digest` decides
            return digest(("json", json.dumps(value, sort_keys=True, default=digest)))
    return digest(value)


class Keyer:
    """Works out one tool's keys."""

    def __init__(self, identity: str, name: str, policy: Idempotent | None, parameters: Parameters) -> None:
        self.identity: str = identity
        self.name: str = name
        self.policy: Idempotent | None = policy
        self.parameters = parameters
        self.compared: list[str] = [each for each in parameters.data if policy is None or each not in policy.ignore]
        self.callback: Picker | None = Picker(policy.key, parameters) if policy and callable(policy.key) else None
        self.consumed: set[str] = {p.name for p in self.callback.wanted} if self.callback else set()
        self.fixed: tuple[Any, ...] = parameters.fn.args if isinstance(parameters.fn, functools.partial) else ()

    def identify(self, named: Mapping[str, Any], origin: Origin | None) -> tuple[str, str, str]:
        """The record's id, a label for people, and the fingerprint of the other arguments."""
        fingerprint = self._fingerprint(named)
        turn = origin.turn if origin else None
        if self.policy is None:  # with no key, only an identical call in the same turn is a repeat
            return digest((self.identity, turn or new_id(), fingerprint)), "", fingerprint
        key = self._key(named)
        span = None
        if self.policy.within is not None:
            if origin is None or turn is None:
                raise WiringError(
                    f"{self.name}: within={self.policy.within!r} needs a turn, and this call is outside one. "
                    "Call it from a @turn, or use ttl= instead."
                )
            span = turn if self.policy.within == "turn" else origin.session
        return digest((self.identity, span, key)), repr(key)[:LABEL_LENGTH], fingerprint

    def _key(self, named: Mapping[str, Any]) -> Hashable:
        assert self.policy is not None
        if self.callback is not None:
            value = self.callback(named)
            parts = value if type(value) is tuple and value else (value,)
        else:
            assert isinstance(self.policy.key, tuple)
            parts = tuple(self._follow(path, named) for path in self.policy.key)
        shapes = tuple(self._part(part) for part in parts)
        return shapes[0] if len(shapes) == 1 else shapes

    def _follow(self, path: str, named: Mapping[str, Any]) -> Any:
        first, *rest = path.split(".")
        try:
            value = named[first] if first in named else named[self.parameters.names[-1]][first]  # in **kwargs
            for step in rest:
                value = value[step] if isinstance(value, Mapping) else getattr(value, step)
        except (LookupError, AttributeError, TypeError):
            raise InvalidKey(f"{self.name} did not run: its arguments have no {path}, which is its key.") from None
        return value

    def _part(self, part: Any) -> Hashable:
        if part is None or (isinstance(part, str | bytes) and not part):
            raise InvalidKey(f"{self.name} did not run: its key is missing or empty. Give it a value.")
        if isinstance(part, str):
            return str.__str__(part)
        # An id is the same id whether a model sends it as 42 or as "42".
        if type(part) is int or type(part).__name__ == "UUID":
            return str(part)
        try:
            return shape(part, self._refuse)
        except TooDeep as error:
            raise InvalidKey(f"{self.name} did not run: its key cannot be used, as {error}.") from None

    def _refuse(self, value: Any, depth: int) -> Hashable:
        raise InvalidKey(
            f"{self.name} did not run: a {type(value).__qualname__} cannot be a key, as it would differ after a "
            "restart. Key on an id inside it, with a dotted path."
        )

    def _fingerprint(self, named: Mapping[str, Any]) -> str:
        words = [f"partial={digest(self.fixed)[:16]}"] if self.fixed else []
        for name in self.compared:
            value = named[name]
            if self.policy is not None and self._is_key(name, value):
                continue
            if self.policy and self.policy.ignore and self._is_keywords(name):
                value = {key: item for key, item in value.items() if key not in self.policy.ignore}
            try:
                words.append(f"{name}={_content(value)[:16]}")
            except TooDeep as error:
                raise InvalidKey(
                    f"{self.name} did not run: {name} cannot be compared with a repeat's, as {error}. Flatten it, "
                    "or name it in @idempotent(ignore=...)."
                ) from None
        return " ".join(words)

    def _is_key(self, name: str, value: Any) -> bool:
        """Whether the key stands for all of this argument. A callback may use one field of an object."""
        assert self.policy is not None
        if isinstance(self.policy.key, tuple):
            return name in self.policy.key
        return name in self.consumed and isinstance(value, str | int)

    def _is_keywords(self, name: str) -> bool:
        parameter = self.parameters.signature.parameters[name]
        return parameter.kind is parameter.VAR_KEYWORD
