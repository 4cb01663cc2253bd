"""A session's history, of which each attempt gets its own copy."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Sequence
from typing import Any, Protocol

from degrade.core.values import copy_containers, restore, snapshot
from degrade.turns.inputs import current_turn


class StateManager(Protocol):
    """Keeps each session's messages. `current_turn()` tells it whose turn is asking. Its methods may be async."""

    def get_state(self, session_id: str, /) -> Sequence[Any] | Awaitable[Sequence[Any] | None] | None: ...

    def append(self, session_id: str, messages: list[Any], /) -> object: ...


class MemoryState:
    """History in this process's memory. A user never sees what another user added under the same session id."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions: dict[str, list[tuple[str | None, Any]]] = {}

    def get_state(self, session_id: str) -> list[Any]:
        inp = current_turn()
        with self._lock:
            stored = list(self._sessions.get(session_id, ()))
        return [message for user, message in stored if inp is None or user is None or user == inp.user_id]

    def append(self, session_id: str, messages: Sequence[Any]) -> None:
        user = inp.user_id if (inp := current_turn()) else None
        with self._lock:
            self._sessions.setdefault(session_id, []).extend((user, message) for message in messages)


class History:
    """The messages as they were when the turn began."""

    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages = list(messages)
        try:
            self._snapshot = snapshot(self._messages) if self._messages else None
        except Exception:  # a message holds something live
            self._snapshot = None

    def copy(self) -> list[Any]:
        return restore(self._snapshot) if self._snapshot else copy_containers(self._messages)  # type: ignore[no-any-return]

    def added(self, given: list[Any], now: list[Any]) -> list[Any]:
        """What an attempt added to the messages that it was `given`, even if it dropped or replaced some."""
        known = {id(message) for message in given}
        count = len(given)
        if len(now) >= count and all(a is b or _equal(a, b) for a, b in zip(given, now, strict=False)):
            return now[count:]
        last_kept = max((at for at, message in enumerate(now) if id(message) in known), default=-1)
        return now[last_kept + 1 :]


def _equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except Exception:  # arrays, say
        return False
