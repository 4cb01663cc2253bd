"""Delivers faults to calls. Which faults, and when, is for `inject` and `explore` to say.

A tool's faults come at its attempts. A turn's come at its *steps*, the moments when its model is at work: before
each tool call that the executor makes, and before its answer. A fault at a step has to get from a tool's doorstep
up to the executor, past `for_model`, a `Toolbox` or a framework, all of which turn errors into text. So the attempt
is marked as cut, and left by a `BaseException`. Even if something swallows that, no later tool of the attempt runs,
and it ends in the fault's error whatever it returns.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from degrade.core.clients import Role, profile
from degrade.core.errors import AttemptTimeout
from degrade.core.frames import CURRENT, Frame
from degrade.core.world import runtime
from degrade.pipeline.attempts import Attempts
from degrade.pipeline.streams import aresumer, opener
from degrade.pipeline.tool import Tool
from degrade.testing.box import FakeClock
from degrade.testing.faults import Fault, Hang, LoseResponse
from degrade.turns.executors import Executor

_NOT_OURS = (KeyboardInterrupt, SystemExit, GeneratorExit, asyncio.CancelledError)
_OVERRUN = 0.05
"""On the real clock a hang outlasts the limit by this much, so that the limit is what ends it."""


class _Cut(BaseException):
    """Leaves an attempt that an injected fault has ended."""


class _Stall(BaseException):
    """Asks the wrapper to wait on the real clock, in its own sync or async way, and then to raise."""

    def __init__(self, seconds: float, error: BaseException) -> None:
        self.seconds, self.error = seconds, error


class Injector(abc.ABC):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._cut: weakref.WeakKeyDictionary[Frame, Fault] = weakref.WeakKeyDictionary()

    @abc.abstractmethod
    def next_fault(self, call: Attempts, upcoming: Tool | None = None) -> Fault | None:
        """The fault for a tool's next attempt, or for an executor's step before the `upcoming` tool or its answer."""

    def ran(self, call: Attempts, returned: bool, heard: bool) -> None:  # noqa: B027
        """Hear that a tool's body has run: whether it returned, and whether its caller learns so."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        world = runtime.world
        world.update(interceptors=(*world.interceptors, self))
        try:
            yield
        finally:
            world.update(interceptors=tuple(each for each in world.interceptors if each is not self))

    def before_call(self, call: Attempts) -> None:
        frames = list(call.parent.lineage())
        if any(frame in self._cut for frame in frames):
            raise _Cut
        nearest = next((frame for frame in frames if frame.call is not None), None)
        if nearest is not None and isinstance(nearest.call, Executor) and self._step(nearest.call, nearest, call.tool):
            raise _Cut

    def _step(self, executor: Executor, frame: Frame, upcoming: Tool | None = None) -> bool:
        with self._lock:
            if frame not in self._cut and (fault := self.next_fault(executor, upcoming)) is not None:
                self._cut[frame] = fault
            return frame in self._cut

    def wrap_body(self, call: Attempts, body: Callable[..., Any]) -> Callable[..., Any]:
        if not call.tool.is_generator:
            return self._plain(call, body)
        return self._streamed(call, body) if isinstance(call, Executor) else self._started(call, body)

    def _plain(self, call: Attempts, body: Callable[..., Any]) -> Callable[..., Any]:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with _stalling(), self._attempt(call):
                return body(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            async with _astalling():
                with self._attempt(call):
                    return await body(*args, **kwargs)

        return awaited if call.tool.is_async else plain

    def _started(self, call: Attempts, body: Callable[..., Any]) -> Callable[..., Any]:
        """A generator tool's attempt ends at its first item, so its faults come before that."""
        with self._lock:
            fault = self.next_fault(call)
        if fault is None:
            return body

        def fail(*args: Any, **kwargs: Any) -> None:
            with _stalling():
                raise self._error(fault, call.tool, CURRENT.get())

        async def afail(*args: Any, **kwargs: Any) -> None:
            async with _astalling():
                raise self._error(fault, call.tool, CURRENT.get())

        return afail if call.tool.is_async else fail

    def _streamed(self, call: Executor, body: Callable[..., Any]) -> Callable[..., Any]:
        def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with _stalling(), self._attempt(call):
                yield from body(*args, **kwargs)

        async def astream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with _astalling():
                with self._attempt(call):
                    async with contextlib.aclosing(aresumer(opener(body, True))(*args, **kwargs)) as chunks:
                        async for chunk in chunks:
                            yield chunk

        return astream if call.tool.is_async else stream

    @contextlib.contextmanager
    def _attempt(self, call: Attempts) -> Iterator[None]:
        frame, fault = CURRENT.get(), None
        if not isinstance(call, Executor):
            with self._lock:
                fault = self.next_fault(call)
        if fault is not None and not fault.applied:
            raise self._error(fault, call.tool, frame)
        returned = False
        try:
            yield
            returned = True
        except _NOT_OURS:
            raise
        except BaseException as error:
            if frame not in self._cut and (fault is None or not isinstance(error, Exception)):
                raise
        finally:
            if not isinstance(call, Executor):
                self.ran(call, returned, heard=returned and fault is None and frame not in self._cut)
        if isinstance(call, Executor):
            self._step(call, frame)
        if (fault := self._cut.get(frame, fault)) is not None:
            raise self._error(fault, call.tool, frame) from None

    def _error(self, fault: Fault, tool: Tool, frame: Frame) -> BaseException:
        if isinstance(fault, Hang):
            return self._hang(fault, frame)
        mistaken = _mistaken_error(tool) if isinstance(fault, LoseResponse) and fault.error is None else None
        return mistaken or fault.make()

    def _hang(self, fault: Hang, frame: Frame) -> BaseException:
        clock, left = runtime.world.clock, frame.time_left()
        if left is not None and left <= fault.seconds:
            seconds, error = left, AttemptTimeout("An injected hang ran into the time limit.")
            if not isinstance(clock, FakeClock):
                return _Stall(seconds + _OVERRUN, error)
            limited = [(each.deadline, each) for each in frame.lineage() if each.deadline and not each.ended]
            nearest = min(deadline for deadline, _ in limited)
            clock.reach(nearest)
            # The real timers will not fire, so the attempts whose time is up are ended here.
            self._cut.update({each: fault for deadline, each in limited if deadline <= nearest})
            return error
        if not isinstance(clock, FakeClock):
            return _Stall(fault.seconds, fault.make())
        clock.advance(fault.seconds)
        return fault.make()


@contextlib.contextmanager
def _stalling() -> Iterator[None]:
    try:
        yield
    except _Stall as stall:
        time.sleep(stall.seconds)
        raise stall.error from None


@contextlib.asynccontextmanager
async def _astalling() -> AsyncIterator[None]:
    try:
        yield
    except _Stall as stall:
        await asyncio.sleep(stall.seconds)
        raise stall.error from None


def _mistaken_error(tool: Tool) -> BaseException | None:
    """An error that `not_applied=` takes for proof of no effect, though a lost response can raise it."""
    declared = [policy.not_applied for policy in (tool.idempotent, tool.irreversible) if policy]
    classes = [cls for on in declared for cls in (on if isinstance(on, tuple) else (on,)) if isinstance(cls, type)]
    for cls in classes:  # grows as it is read, so the most general class comes first
        with contextlib.suppress(Exception):  # one that takes more than a message
            error: BaseException = cls("The response was lost, by injection.")
            if profile(error).role in (Role.TIMEOUT, Role.CONNECTION) and not profile(error).unsent:
                return error
        classes += cls.__subclasses__()
    return None
