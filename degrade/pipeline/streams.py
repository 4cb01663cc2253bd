"""Generators. An attempt lasts until the first item; after that, nothing may be repeated."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator
from typing import TYPE_CHECKING, Any

from degrade.core.frames import CURRENT
from degrade.pipeline.limits import unwrap
from degrade.pipeline.ports import AWAITING, BLOCKING, drive

if TYPE_CHECKING:
    from degrade.core.frames import Frame


class End:
    """In place of an item, when a generator has returned."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


class Opened:
    """A generator that has given its first item, and the frame that its later steps run in."""

    def __init__(self, items: Any, first: Any) -> None:
        self.items: Any = items
        self.first: Any = first
        self.frame: Frame = CURRENT.get()


def step(method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except StopIteration as stop:
        return End(stop.value)


async def astep(method: Callable[..., Any], *args: Any) -> Any:
    try:
        return await method(*args)
    except StopAsyncIteration:
        return End()


def _generate(items: Any) -> Generator[Any, Any, Any]:
    return (yield from items)


async def _agenerate(items: Any) -> AsyncGenerator[Any, Any]:
    if hasattr(items, "__await__"):
        items = await items
    if hasattr(items, "__aiter__"):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def opener(fn: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """A body that starts `fn`, which returns any iterable, and waits for its first item."""

    def open_stream(*args: Any, **kwargs: Any) -> Opened:
        items = fn(*args, **kwargs)
        items = items if isinstance(items, Generator) else _generate(items)
        return Opened(items, step(items.send, None))

    async def aopen_stream(*args: Any, **kwargs: Any) -> Opened:
        items = fn(*args, **kwargs)
        items = items if isinstance(items, AsyncGenerator) else _agenerate(items)
        return Opened(items, await astep(items.asend, None))

    return aopen_stream if is_async else open_stream


def resume(start: Callable[[], Opened]) -> Generator[Any, Any, Any]:
    """The caller's generator: what is sent or thrown into it, and closing it, reach the tool's."""
    opened = start()
    item = opened.first
    while type(item) is not End:
        try:
            move = opened.items.send, (yield item)
        except GeneratorExit:
            unwrap(drive(BLOCKING.run(opened.frame, opened.items.close, (), {})))
            raise
        except BaseException as thrown:
            move = opened.items.throw, thrown
        item = unwrap(drive(BLOCKING.run(opened.frame, step, move, {})))
    return item.value


def aresumer(start: Callable[..., Any]) -> Callable[..., AsyncGenerator[Any, Any]]:
    """The same for async generators, which have no `yield from` to delegate with."""

    async def aresume(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        opened = await start(*args, **kwargs)
        item = opened.first
        while type(item) is not End:
            try:
                move = opened.items.asend, (yield item)
            except GeneratorExit:
                unwrap(await AWAITING.run(opened.frame, opened.items.aclose, (), {}))
                raise
            except BaseException as thrown:
                move = opened.items.athrow, thrown
            item = unwrap(await AWAITING.run(opened.frame, astep, move, {}))

    return aresume
