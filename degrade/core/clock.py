"""Time, behind one object so that the sandbox can replace it."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable


class Clock:
    """The real clock."""

    def __init__(self) -> None:
        self.time: Callable[[], float] = time.time
        self.monotonic: Callable[[], float] = time.monotonic

    def sleep(self, seconds: float) -> None:
        if seconds:
            time.sleep(seconds)

    def asleep(self, seconds: float) -> Awaitable[None]:
        import asyncio

        return asyncio.sleep(seconds)

    def reach(self, deadline: float) -> None:
        """Hear that a time limit ran out in real time. A clock that stands still has to catch up."""

    def skew(self) -> float:
        """How far this clock was moved by hand, to be added to a database server's time."""
        return 0.0
