"""One test body, run sync and async.

Write bodies as plain functions and pass them through `mode.fn`, which makes them async in the async run. Call tools
with `mode.call`. Inside a body, `yield Call(tool, ...)` calls another tool, and `yield Sleep(s)` waits in real time.
"""

import asyncio
import functools
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import degrade


class Call:
    def __init__(self, fn, /, *args, **kwargs):
        self.start = functools.partial(fn, *args, **kwargs)


class Sleep:
    def __init__(self, seconds):
        self.seconds = seconds


class Wait:
    """Hang until a `threading.Event` is set."""

    def __init__(self, event):
        self.event = event


def _do(step):
    if isinstance(step, Sleep):
        return time.sleep(step.seconds)
    return step.event.wait(30) if isinstance(step, Wait) else step.start()


async def _ado(step):
    if isinstance(step, Sleep):
        return await asyncio.sleep(step.seconds)
    if isinstance(step, Wait):
        while not step.event.is_set():
            await asyncio.sleep(0.002)
        return True
    result = step.start()
    return await result if inspect.isawaitable(result) else result


class _Script:
    """Steps a generator with the results of what it yields."""

    def __init__(self, started):
        self.steps = started if inspect.isgenerator(started) else None
        self.value, self.move = started, (None if self.steps is None else functools.partial(started.send, None))

    def __iter__(self):
        while self.steps is not None:
            try:
                step = self.move()
            except StopIteration as stop:
                self.value = stop.value
                return
            yield step

    def gave(self, value):
        self.move = functools.partial(self.steps.send, value)

    def raised(self, error):
        self.move = functools.partial(self.steps.throw, error)


def _named_as(body, wrapper):
    functools.update_wrapper(wrapper, body)
    return wrapper


class Mode:
    def __init__(self, is_async):
        self.is_async = is_async

    def fn(self, body):
        """The body as a function of this mode's kind."""

        def sync(*args, **kwargs):
            script = _Script(body(*args, **kwargs))
            for step in script:
                try:
                    script.gave(_do(step))
                except BaseException as error:
                    script.raised(error)
            return script.value

        async def asynchronous(*args, **kwargs):
            script = _Script(body(*args, **kwargs))
            for step in script:
                try:
                    script.gave(await _ado(step))
                except BaseException as error:
                    script.raised(error)
            return script.value

        return _named_as(body, asynchronous if self.is_async else sync)

    def gen(self, body):
        """The same for a generator: what it yields besides steps are its items."""

        def sync(*args, **kwargs):
            script = _Script(body(*args, **kwargs))
            for step in script:
                try:
                    script.gave(_do(step) if isinstance(step, Call | Sleep | Wait) else (yield step))
                except BaseException as error:
                    script.raised(error)

        async def asynchronous(*args, **kwargs):
            script = _Script(body(*args, **kwargs))
            for step in script:
                try:
                    script.gave(await _ado(step) if isinstance(step, Call | Sleep | Wait) else (yield step))
                except BaseException as error:
                    script.raised(error)

        return _named_as(body, asynchronous if self.is_async else sync)

    def call(self, fn, /, *args, **kwargs):
        if not self.is_async:
            return fn(*args, **kwargs)

        async def run():  # as a value, since a loop treats KeyboardInterrupt and CancelledError as its own
            try:
                return await fn(*args, **kwargs), None
            except BaseException as error:
                return None, error

        value, error = asyncio.run(run())
        if error is not None:
            raise error
        return value

    def outcome(self, tool, /, *args, **kwargs):
        return self.call(degrade.outcome, tool, *args, **kwargs)

    def drain(self, items, into, limit=None):
        """Append a generator's items to `into`, and close it after `limit` of them."""

        async def adrain():
            async for item in items:
                into.append(item)
                if len(into) == limit:
                    await items.aclose()

        if self.is_async:
            self.call(adrain)
            return into
        for item in items:
            into.append(item)
            if len(into) == limit:
                items.close()
        return into

    def together(self, *calls):
        """Run `Call`s at once, on threads or as tasks. Gives each one's value or exception."""

        async def gather():
            return await asyncio.gather(*(_ado(call) for call in calls), return_exceptions=True)

        if self.is_async:
            return asyncio.run(gather())
        with ThreadPoolExecutor(len(calls)) as pool:
            futures = [pool.submit(call.start) for call in calls]
        return [future.exception() or future.result() for future in futures]


class Faults:
    """A fake service: each hit raises the next scripted error, or returns."""

    def __init__(self, *script, then=None):
        self.script, self.then, self.hits = list(script), then, 0
        self._lock = threading.Lock()

    def __call__(self):
        with self._lock:
            self.hits += 1
            fault = self.script.pop(0) if self.script else self.then
        if fault is not None:
            raise fault


def eventually(condition, seconds=20):
    """Wait for another thread or process."""
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)
    return found
