"""Where a deferred job's async code runs. Async clients are tied to one loop, so a new loop a job would break them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from degrade.core.frames import time_left
from degrade.core.threads import Forkable, Result


class _OwnLoop(Forkable):
    """For a worker, and for a program whose loop has stopped. It starts with the first job that needs it."""

    def reset(self) -> None:
        super().reset()
        self.loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        with self.lock:
            if self.loop is None:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="degrade-loop", daemon=True).start()
                self.loop = loop
            return self.loop


_OWN = _OwnLoop()


def on_loop(loop: asyncio.AbstractEventLoop | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run async code on the loop that deferred it, or on ours if that one is not running. Blocks until it ends."""
    turn = threading.Lock()  # whoever takes it runs the code, so it cannot run on both loops

    async def run() -> Result | None:
        if not turn.acquire(blocking=False):
            return None
        try:
            async with asyncio.timeout(time_left()):
                return await fn(*args, **kwargs), None
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # as a value: a SystemExit would stop the loop
            return None, error

    ours = loop is None or not loop.is_running() or _is_blocked_by_us(loop)
    loop = _OWN.get() if ours or loop is None else loop
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    while not wait([future], timeout=0.1).done and not loop.is_closed():
        if not (ours or loop.is_running()) and turn.acquire(blocking=False):
            return on_loop(None, fn, *args, **kwargs)
    if future.done() and not future.cancelled():
        value, error = future.result() or (None, None)
        if error is not None:
            raise error
        return value
    if turn.acquire(blocking=False):
        return on_loop(None, fn, *args, **kwargs)
    raise ConnectionAbortedError("The event loop stopped while the job was running.")


def _is_blocked_by_us(loop: asyncio.AbstractEventLoop) -> bool:
    """As when an async test runs the sandbox's jobs."""
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
