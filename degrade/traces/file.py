"""The observer that writes trace files."""

from __future__ import annotations

import os
import threading
import weakref
from pathlib import Path
from typing import Self

from degrade.core.events import Event
from degrade.core.world import World, after_fork, runtime
from degrade.traces.format import encode

_attaching = threading.Lock()
after_fork(lambda: _attaching.release() if _attaching.locked() else None)


class TraceFile:
    """Appends every event to a JSON Lines file, for `degrade report`.

    Use it as a context manager, or pass it to `configure(observers=[...])`. Threads and processes may share
    a path on a local disk. Nothing is buffered or held open, so the file can be rotated at any time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: Path = Path(path).absolute()
        self._worlds: list[World] = []
        self._heard: weakref.WeakValueDictionary[int, Event] = weakref.WeakValueDictionary()
        # An observer's errors are only logged, so a path that cannot be written has to fail here.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("a+b", buffering=0).close()

    def __enter__(self) -> Self:
        with _attaching:
            world = runtime.world
            if world not in self._worlds:
                world.update(listeners=(*world.listeners, self._listen))
            self._worlds.append(world)
        return self

    def __exit__(self, *exc_info: object) -> None:
        with _attaching:
            world = self._worlds.pop()
            if world not in self._worlds:
                world.update(listeners=tuple(other for other in world.listeners if other != self._listen))

    def __call__(self, event: Event) -> None:
        if id(event) not in self._heard:
            self._append(event)

    def _listen(self, event: Event) -> None:
        # Listeners hear first. If this file is also an observer of the settings or a turn, that is an echo.
        self._heard[id(event)] = event
        self._append(event)

    def _append(self, event: Event) -> None:
        """One appending write is atomic, so there is no lock for a fork or a killed process to leave held."""
        line = encode(event)
        with open(self.path, "a+b", buffering=0) as file:
            written = file.write(line)
            if file.seekable() and (start := file.tell() - written) > 0:
                # Looking before the write would race with other writers; what precedes our line is final.
                file.seek(start - 1)
                if file.read(1) != b"\n":
                    file.write(line)  # the first copy only ended a line that a dying writer had cut off
