"""What the frameworks' hooks share: which tools are on, and what a model is told of a call."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from degrade.core.classify import classify
from degrade.core.errors import WiringError
from degrade.core.failure import Trait
from degrade.core.frames import CURRENT, Frame
from degrade.core.world import runtime
from degrade.pipeline.offers import locate, offered_tool, run
from degrade.pipeline.outcome import Outcome, Source
from degrade.pipeline.tool import Tool, tool_under

if TYPE_CHECKING:
    from degrade.turns.attempt import Attempt

T = TypeVar("T")


def running_attempt(caller: str) -> Attempt:
    attempt: Attempt | None = CURRENT.get().turn
    if attempt is None:
        raise WiringError(f"{caller} was called outside a turn. Call it in a function that has @turn.")
    return attempt


def banner(outcome: Outcome[Any]) -> str | None:
    """The notice as `Outcome.text` words it, for a result that has to stay in the framework's own form."""
    return outcome.notice and runtime.world.settings.messages.notice.format(notice=outcome.notice)


class HookedTool:
    """A framework's tool, by the name that the model sees and, if it has one, the function behind it."""

    def __init__(self, name: str, fn: object = None) -> None:
        self._tool: Tool | None = offered_tool(fn) or tool_under(fn)
        self.speaks_for_itself: bool = offered_tool(fn) is not None
        # The turn knows a decorated function by its own name, whatever the framework shows the model.
        self.name: str = name if self._tool is None else self._tool.name

    def is_usable(self) -> bool:
        attempt = CURRENT.get().turn
        return (attempt is None or attempt.allows(self.name)) and (self._tool is None or self._tool.can_answer())

    def call(self, call_id: str | None, handler: Callable[[], Any]) -> Outcome[Any]:
        """Run the framework's own call of the tool, unless the turn forbids it. Only control flow is raised."""
        with self._unread(call_id):
            if self.speaks_for_itself:
                return Outcome(self.name, Source.DIRECT, handler())
            return run(_pipeline(self.name, _call), (handler,), {}, offered=True)  # type: ignore[no-any-return]

    async def acall(self, call_id: str | None, handler: Callable[[], Awaitable[Any]]) -> Outcome[Any]:
        with self._unread(call_id):
            if self.speaks_for_itself:
                frame = CURRENT.get()
                try:
                    return Outcome(self.name, Source.DIRECT, await handler())
                except BaseException as error:  # the framework's time limit, say, past which a sync tool runs on
                    if frame.turn is not None and classify(error).trait is not Trait.PAUSE:
                        frame.turn.bar([call for call in list(frame.turn.keyless) if frame in call.parent.lineage()])
                    raise
            return await run(_pipeline(self.name, _acall), (handler,), {}, offered=True)  # type: ignore[no-any-return]

    def _unread(self, call_id: str | None) -> contextlib.AbstractContextManager[None]:
        """Keep the result out of the turn's notes until `model_reads` says what the guardrails left of it."""
        frame = CURRENT.get().child()
        frame.shown = {}
        if frame.turn is not None and call_id is not None:
            _UNREAD.setdefault(frame.turn, {})[call_id] = self.name, frame.shown
        return inside(frame)


@contextlib.contextmanager
def inside(frame: Frame) -> Iterator[None]:
    token = CURRENT.set(frame)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # closed by the garbage collector, in another context
            CURRENT.reset(token)


_UNREAD: weakref.WeakKeyDictionary[Attempt, dict[str, tuple[str, dict[str, str]]]] = weakref.WeakKeyDictionary()


def model_reads(results: Mapping[str, T], text_of: Callable[[T], str]) -> None:
    """Hear of the tool results in a request that is about to be sent, by their call ids."""
    attempt = CURRENT.get().turn
    unread = {} if attempt is None else _UNREAD.get(attempt, {})
    for call_id in list(unread):
        if call_id in results and (found := unread.pop(call_id, None)):
            name, shown = found
            shown[name] = text_of(results[call_id])


def _call(handler: Callable[[], Any]) -> Any:
    return handler()


async def _acall(handler: Callable[[], Awaitable[Any]]) -> Any:
    return await handler()


@functools.lru_cache(maxsize=1024)
def _pipeline(name: str, body: Callable[..., Any]) -> Tool:
    return locate(body, name=name)[0]
