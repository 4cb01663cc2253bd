"""All that differs between sync and async. The pipeline is one coroutine, which awaits only these ports.

The blocking port never suspends, so `drive` runs that coroutine to its end with no event loop.
"""

from __future__ import annotations

import abc
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from typing import Any, TypeVar

from degrade.core.errors import LedgerError
from degrade.core.frames import CURRENT, Frame
from degrade.core.signatures import is_async
from degrade.core.threads import BODIES, LEDGER_IO, Pool, Result, Running
from degrade.core.world import runtime
from degrade.pipeline import limits
from degrade.pipeline.limits import unwrap

T = TypeVar("T")


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("the blocking port suspended")


class Port(abc.ABC):
    @abc.abstractmethod
    async def run(
        self, frame: Frame, fn: Any, args: Any, kwargs: Any, limit: float | None = None, apart: bool = False
    ) -> Result:
        """Run a body of this port's kind inside `frame`. With `apart`, nothing that it does can outlast `limit`."""

    @abc.abstractmethod
    async def callback(self, frame: Frame, fn: Any, args: Any, kwargs: Any, limit: float | None = None) -> Result:
        """Run a function of either kind."""

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None:
        """Back off, on the world's clock."""

    @abc.abstractmethod
    async def pause(self, seconds: float) -> None:
        """Wait in real time, for something that another thread or process is doing."""

    @abc.abstractmethod
    async def io(self, work: Callable[[], T]) -> T:
        """Do ledger work to its end. A cancellation is raised only after that."""

    @abc.abstractmethod
    async def peek(self, work: Callable[[], T], limit: float) -> T:
        """Read the ledger, or raise `LedgerError` after `limit` seconds."""

    @abc.abstractmethod
    async def shield(self, cleanup: Coroutine[Any, Any, None]) -> None:
        """Finish a bounded clean-up, however often the caller is cancelled meanwhile."""


_TOO_SLOW = "The ledger did not answer in time."


class Blocking(Port):
    async def run(
        self, frame: Frame, fn: Any, args: Any, kwargs: Any, limit: float | None = None, apart: bool = False
    ) -> Result:
        token = CURRENT.set(frame)
        try:
            if limit is not None:
                return limits.on_thread(frame, limit, fn, args, kwargs), None
            if frame.context is not None:
                return frame.context.run(fn, *args, **kwargs), None
            return fn(*args, **kwargs), None
        except BaseException as error:
            return None, error
        finally:
            CURRENT.reset(token)

    async def callback(self, frame: Frame, fn: Any, args: Any, kwargs: Any, limit: float | None = None) -> Result:
        value, error = await self.run(frame, fn, args, kwargs, limit)
        if not inspect.iscoroutine(value):
            return value, error
        import asyncio

        # On a worker, as this thread may be running a loop already.
        return await self.run(frame, asyncio.run, (value,), {}, threading.TIMEOUT_MAX if limit is None else limit)

    async def sleep(self, seconds: float) -> None:
        runtime.world.clock.sleep(seconds)

    async def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    async def io(self, work: Callable[[], T]) -> T:
        return work()

    async def peek(self, work: Callable[[], T], limit: float) -> T:
        ended = threading.Event()
        running = LEDGER_IO.submit(work, lambda _: ended.set())
        ended.wait(limit)
        return unwrap(running.result or (None, LedgerError(_TOO_SLOW)))  # type: ignore[no-any-return]

    async def shield(self, cleanup: Coroutine[Any, Any, None]) -> None:
        await cleanup


class Awaiting(Port):
    async def run(
        self, frame: Frame, fn: Any, args: Any, kwargs: Any, limit: float | None = None, apart: bool = False
    ) -> Result:
        token = CURRENT.set(frame)
        try:
            if limit is None:
                result = await fn(*args, **kwargs), None
            else:
                result = (
                    await (limits.beside_task if apart else limits.in_task)(frame, limit, fn, args, kwargs),
                    None,
                )
        except GeneratorExit:  # closed by the garbage collector, in a context that is not the token's
            raise
        except BaseException as error:
            CURRENT.reset(token)
            return None, error
        CURRENT.reset(token)
        return result

    async def callback(self, frame: Frame, fn: Any, args: Any, kwargs: Any, limit: float | None = None) -> Result:
        if is_async(fn):
            return await self.run(frame, fn, args, kwargs, limit, apart=True)
        threads: list[Running] = []

        async def off_the_loop() -> Any:
            ended, running = _submit(BODIES, functools.partial(fn, *args, **kwargs))
            threads.append(running)
            value = unwrap(await ended)
            return await value if inspect.isawaitable(value) else value

        result = await self.run(frame, off_the_loop, (), {}, limit, apart=True)
        if result[1] is not None and threads and threads[0].result is None:
            frame.abandoned, frame.straggler = True, threads[0]
        return result

    def sleep(self, seconds: float) -> Awaitable[None]:  # type: ignore[override]
        return runtime.world.clock.asleep(seconds)

    async def pause(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)

    async def io(self, work: Callable[[], T]) -> T:
        return unwrap(await _outlast(_submit(LEDGER_IO, work)[0]))  # type: ignore[no-any-return]

    async def peek(self, work: Callable[[], T], limit: float) -> T:
        ended, _ = _submit(LEDGER_IO, work)
        timer = ended.get_loop().call_later(limit, _settle, ended, (None, LedgerError(_TOO_SLOW)))
        try:
            return unwrap(await ended)  # type: ignore[no-any-return]
        finally:
            timer.cancel()

    async def shield(self, cleanup: Coroutine[Any, Any, None]) -> None:
        import asyncio

        await _outlast(asyncio.create_task(cleanup))


def _settle(future: Any, result: Result) -> None:
    if not future.done():
        future.set_result(result)


def _submit(pool: Pool, work: Callable[[], Any]) -> tuple[Any, Running]:
    """Start work on a thread, with this task's context variables. The future gets its `Result`."""
    import asyncio

    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def ended(result: Result) -> None:
        try:
            loop.call_soon_threadsafe(_settle, future, result)
        except RuntimeError:  # the loop has closed, so nobody is waiting
            return

    return future, pool.submit(functools.partial(copy_context().run, work), ended)


async def _outlast(future: Any) -> Any:
    import asyncio

    cancelled = None
    while not future.done():
        try:
            await asyncio.shield(future)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
    return future.result()


BLOCKING, AWAITING = Blocking(), Awaiting()
