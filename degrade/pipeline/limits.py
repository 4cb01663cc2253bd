"""Running a body under a time limit. Each function frees its caller with `AttemptTimeout`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from degrade.core.errors import AttemptTimeout
from degrade.core.frames import Frame
from degrade.core.threads import BODIES, Result, Running
from degrade.core.world import runtime

if TYPE_CHECKING:
    import asyncio

CLEANUP_SECONDS = 0.05
"""How long a caller waits for a cancelled task to end."""

_tasks: set[asyncio.Task[Result]] = set()  # the loop holds tasks only weakly


def _timed_out(frame: Frame, seconds: float) -> AttemptTimeout:
    assert frame.deadline is not None
    runtime.world.clock.reach(frame.deadline)
    return AttemptTimeout(f"There was no answer within {seconds:.3g} s.")


def _start(frame: Frame, seconds: float) -> None:
    frame.deadline, frame.ended = runtime.world.clock.monotonic() + seconds, False


def unwrap(result: Result) -> Any:
    if result[1] is not None:
        raise result[1]
    return result[0]


def on_thread(frame: Frame, seconds: float, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A thread cannot be stopped, so a body that runs over is left to finish as the frame's straggler."""
    _start(frame, seconds)
    context = frame.context = frame.context or copy_context()
    bell = threading.Lock()
    bell.acquire()
    running = BODIES.submit(functools.partial(context.run, fn, *args, **kwargs), lambda _: bell.release())
    try:
        bell.acquire(True, min(seconds, threading.TIMEOUT_MAX))
    finally:
        if (result := running.result) is None:
            frame.abandoned, frame.straggler = True, running
    if result is None:
        raise _timed_out(frame, seconds)
    frame.ended = True
    return unwrap(result)


def _expire(frame: Frame, task: asyncio.Task[Any]) -> None:
    frame.abandoned = True
    task.cancel()


async def in_task(frame: Frame, seconds: float, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Cancel the body where it is, as `asyncio.timeout` does, at half the cost."""
    task = _asyncio().current_task()
    loop, cancelling = task.get_loop(), task.cancelling()
    _start(frame, seconds)
    timer = loop.call_at(loop.time() + seconds, _expire, frame, task)
    try:
        return await fn(*args, **kwargs)
    except _asyncio().CancelledError:
        if frame.abandoned and task.cancelling() <= cancelling + 1:
            raise _timed_out(frame, seconds) from None
        raise
    finally:
        timer.cancel()
        if frame.abandoned:
            task.uncancel()
        else:
            frame.ended = True


async def beside_task(frame: Frame, seconds: float, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the body as a task of its own, so that one that resists cancellation cannot hold its caller."""
    import asyncio

    _start(frame, seconds)
    running = Running()
    task = asyncio.create_task(acapture(fn, *args, **kwargs))
    _tasks.add(task)

    def ended(_: object) -> None:
        _tasks.discard(task)
        running.finish((None, asyncio.CancelledError()) if task.cancelled() else task.result())

    task.add_done_callback(ended)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        if not task.done():
            _expire(frame, task)
            frame.straggler = running
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)
    if task.done():
        frame.straggler = None
        if not frame.abandoned or (not task.cancelled() and task.result()[1] is None):
            frame.ended = True
            return unwrap(task.result())
    raise _timed_out(frame, seconds)


async def acapture(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Result:
    try:
        return await fn(*args, **kwargs), None
    except GeneratorExit:  # this coroutine is being closed, and may not go on
        raise
    except BaseException as error:
        return None, error


@functools.cache
def _asyncio() -> Any:
    """Imported late: it would double the cost of `import degrade` for a sync program."""
    import asyncio

    return asyncio
