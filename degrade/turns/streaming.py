"""Turns whose executor is a generator. Before the first chunk the whole ladder applies; after it, nothing repeats."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator
from typing import Any, Generic, Self, TypeVar

from degrade.core.classify import classify
from degrade.core.errors import DegradeError
from degrade.core.failure import Kind, Trait
from degrade.core.world import log_fault
from degrade.pipeline.ports import drive
from degrade.pipeline.streams import End, Opened, astep, step
from degrade.turns.attempt import tick
from degrade.turns.ladder import Ladder
from degrade.turns.result import Stage, TurnResult

T_co = TypeVar("T_co", covariant=True)

CLOSE_SECONDS = 5.0


class _Pump:
    """Gives a turn's chunks one at a time, for both kinds of stream."""

    def __init__(self, ladder: Ladder) -> None:
        self.ladder = ladder
        self.result: TurnResult[Any] | None = None
        self.chunks: list[Any] = []
        self._opened: Opened | None = None
        self._started = False
        self._tail: list[Any] = []
        self._used = 0.0
        """The executor's time so far. A slow consumer does not count against `timeout_per_attempt`."""

    async def next(self) -> Any:
        ladder = self.ladder
        if not self._started:
            self._started = True
            await ladder.descend()
            if type(ladder.value) is not Opened:
                await self._end(answered=False)
            else:
                self._opened, ladder.streamed = ladder.value, True
                if (deadline := ladder.value.frame.deadline) and (limit := ladder.policy.timeout_per_attempt):
                    self._used = max(0.0, limit - (deadline - ladder.world.clock.monotonic()))
                return await self._deliver(ladder.value.first)
        elif self._opened is not None:
            return await self._deliver(await self._step(self._opened))
        return self._tail.pop(0) if self._tail else End()

    async def _deliver(self, chunk: Any) -> Any:
        if type(chunk) is End:
            await self._end(answered=self._opened is not None)
            return await self.next()
        assert self.ladder.attempt is not None
        self.ladder.attempt.floor = tick()
        self.chunks.append(chunk)
        return chunk

    async def _step(self, opened: Opened) -> Any:
        ladder, now = self.ladder, self.ladder.world.clock.monotonic
        started, per_attempt = now(), ladder.policy.timeout_per_attempt
        limits = [per_attempt - self._used] if per_attempt else []
        limits += [ladder.deadline - started] if ladder.deadline else []
        stepper, send = (astep, opened.items.asend) if ladder.tool.is_async else (step, opened.items.send)
        chunk, error = await ladder.port.run(
            opened.frame, stepper, (send, None), {}, max(0.0, min(limits)) if limits else None
        )
        self._used += now() - started
        if error is None:
            return chunk
        self._opened, ladder.stage, ladder.value = None, None, None
        failure = ladder.call.broke_off(classify(error, tool=ladder.tool.name))
        try:
            if failure.kind is Kind.CONTROL:
                raise error
            if failure.trait is Trait.UNRECOGNISED:
                log_fault(ladder.tool.name, error)
            await ladder.abandon_attempt()
            if ladder.policy.enable_graceful_degradation:
                await ladder.answer_without_model(partial=False)
            if ladder.stage is None:  # with no template, nothing else says that the text is not whole
                ladder.owed[ladder.world.settings.messages.cut_short] = None
        except BaseException as signal:
            await ladder.interrupted(signal)
            raise
        return End()

    async def _end(self, answered: bool) -> None:
        ladder, self._opened = self.ladder, None
        if not answered and ladder.stage in (Stage.PARTIAL, Stage.TEMPLATE):
            self._add(ladder.value)
        self.result = await self._finish(save=True)
        if self.result.notices and all(isinstance(chunk, str) for chunk in self.chunks):
            self._add("\n".join(self.result.notices))

    def _add(self, chunk: Any) -> None:
        if self.chunks and isinstance(chunk, str) and isinstance(self.chunks[-1], str):
            chunk = "\n\n" + chunk
        self.chunks.append(chunk)
        self._tail.append(chunk)

    async def _finish(self, save: bool) -> TurnResult[Any]:
        is_text = all(isinstance(chunk, str) for chunk in self.chunks)
        self.ladder.value = "".join(self.chunks) if is_text else list(self.chunks)
        return await self.ladder.finish(save)

    async def close(self) -> None:
        """The consumer has stopped early. What it was given stands; the history is not saved."""
        ladder, opened, self._opened = self.ladder, self._opened, None
        if opened is not None:
            # A sync generator has to be closed on the caller's thread, where nothing can limit it.
            close, limit = (opened.items.aclose, CLOSE_SECONDS) if ladder.tool.is_async else (opened.items.close, None)
            _, error = await ladder.port.run(opened.frame, close, (), {}, limit)
            ladder.troubled = True
            await ladder.abandon_attempt()
            self.result = await self._finish(save=False)
            if error is not None:
                ladder.report("closing", error)


class _Stream:
    _pump: _Pump

    @property
    def result(self) -> TurnResult[Any]:
        """Once the stream has ended. Its value is the chunks: joined if they are text, else as a list."""
        if self._pump.result is None:
            raise DegradeError("A streaming turn has its result only when it has ended. Iterate it first.")
        return self._pump.result


def _chunks(pump: _Pump) -> Generator[Any, None, None]:
    try:
        while type(chunk := drive(pump.next())) is not End:
            yield chunk
    finally:
        drive(pump.close())


async def _achunks(pump: _Pump) -> AsyncGenerator[Any, None]:
    try:
        while type(chunk := await pump.next()) is not End:
            yield chunk
    finally:
        await pump.close()


class TurnStream(_Stream, Generic[T_co]):
    """A turn's chunks. A stream of text ends with the notices that the user is owed."""

    def __init__(self, ladder: Ladder) -> None:
        self._pump = _Pump(ladder)
        self._chunks: Generator[T_co, None, None] = _chunks(self._pump)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTurnStream(_Stream, Generic[T_co]):
    """The same, for an async generator."""

    def __init__(self, ladder: Ladder) -> None:
        self._pump = _Pump(ladder)
        self._chunks: AsyncGenerator[T_co, None] = _achunks(self._pump)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
