"""One call of a tool: what it inherits from the calls around it, and what it leaves for them."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

from degrade.core import errors
from degrade.core.classify import chain, classify
from degrade.core.events import Step
from degrade.core.failure import Failure, Kind
from degrade.core.frames import ROOT, Beneath, Frame
from degrade.core.messages import for_user
from degrade.core.threads import Result
from degrade.core.world import log, new_id
from degrade.pipeline import fallbacks
from degrade.pipeline.attempts import Attempts
from degrade.pipeline.outcome import FRESH, Outcome, Source
from degrade.pipeline.tool import Live

if TYPE_CHECKING:
    from degrade.core.events import Observer

Inline: TypeAlias = tuple[Live, Frame, Any, Hashable | None, Result]
"""What the inline path hands over: the tool's state, and the frame, ticket, cache key and result of its one run."""

_REMARKS = {
    errors.OutcomeUnknown: "unknown",
    errors.InProgress: "in_progress",
    errors.AlreadyDone: "already_done",
    errors.WriteConflict: "conflict",
}


class Call(Attempts):
    source: Source = Source.DIRECT
    error: BaseException | None = None
    age: float | None = None
    notices: tuple[str, ...] = ()
    """Sentences that the user is owed, wherever the result goes."""
    lasting: tuple[str, ...] = ()
    """Those of them that are owed even if the result is not used: of a queued job, or of an alert."""
    concluded: bool = False
    degrading: bool = False
    """Its alternatives are running."""
    remark: str | None = None
    """A sentence about this outcome alone."""
    skipped: tuple[str, ...] = ()
    """What the fallbacks did or why they did not apply, for the error's note."""
    offered = False
    """The result goes to a model."""
    cache_key: Hashable | None = None
    stored: bytes | str | None = None
    """For a tool that defers: its arguments as they were given, or why they cannot be stored."""
    detour: tuple[Frame, Result] | None = None
    """The first alternative's run, if the inline path has made it."""
    job: Any = None
    """The deferred job that this call is a try at."""
    writes: tuple[Any, ...] = ()
    """In a turn: this call if it is a write, and the writes made inside it."""

    async def run(self, inline: Inline | None = None) -> Call:
        """Run the pipeline, or the rest of it after what has run `inline`. Only control flow is raised."""
        started = 0.0 if inline else self._announce()
        try:
            if inline is None:
                self._prepare()
                await self.proceed()
            else:
                self.live, frame, ticket, self.cache_key, result = inline
                if frame.tried is None:
                    await self.recover(self.judge(frame, ticket, result))
                else:
                    await self._after_detour(frame, result)
        except BaseException as error:  # control flow, or a fault before the body: no fallback covers either
            self.error, self.source = error, Source.FAILED
            failure = classify(error, tool=self.tool.name)
            if failure.kind is Kind.CONTROL:
                self._finish(started, failure)
                raise
            if isinstance(error, errors.WiringError):
                log.error("%s", error)
            self.failure: Failure | None = self.note(failure)
            self.fail(error)
        if self.parent is not ROOT or self.observers is not None:
            self._finish(started, self.failure)
        return self

    def _announce(self) -> float:
        world, turn = self.world, self.parent.turn
        for interceptor in world.interceptors:
            interceptor.before_call(self)
        if not world.observers and (turn is None or not turn.observers):
            return 0.0
        self.observers: tuple[Observer, ...] | None = turn.observers if turn else ()
        self.id: str | None = new_id()[:16]
        self.emit(Step.CALL_STARTED)
        return world.clock.monotonic()

    def _prepare(self) -> None:
        tool = self.tool
        self.live: Live = tool.prepare(self.world)
        if self.parent.busy and (refusal := self.refusal()) is not None:
            raise refusal
        if tool.timeout is not None and tool.timeout.total is not None:
            self.deadline: float | None = self.world.clock.monotonic() + tool.timeout.total
        if tool.cache is not None and self.job is None:  # a job lacks its caller's context, so may get other data
            self.cache_key = tool.cache_key(self.parent, self.args, self.kwargs)
        if self.job is None and (tool.defer or (tool.escalate and self.live.resumed_in is None)):
            from degrade.pipeline import deferral

            if self.live.resumed_in != os.getpid():
                self.live.resumed_in = os.getpid()
                deferral.resume(tool, self.world)
            if tool.defer is not None:
                self.stored = deferral.store_arguments(self)

    async def _after_detour(self, frame: Frame, result: Result) -> None:
        assert self.live.breaker is not None
        self.detour = frame, result
        if self.tool.cache is not None:
            self.cache_key = self.tool.cache_key(self.parent, self.args, self.kwargs)
        await self.recover(self.turn_away(self.circuit_open(self.live.breaker.open_refusal())))

    def refusal(self) -> BaseException | None:
        earlier = self.parent.tried.get(self.tool) if self.parent.tried else None
        # A cycle of alternatives has come round, or two of them lead to the same tool.
        if earlier is not None and (earlier.degrading or earlier.error) and earlier.has_arguments_of(self):
            return earlier.failure.error  # type: ignore[no-any-return]
        return None if self.parent.turn is None else self.parent.turn.refusal(self)

    def has_arguments_of(self, other: Call) -> bool:
        try:
            return self.named() == other.named()
        except Exception:  # arrays, say
            return False

    def named(self) -> dict[str, Any]:
        return self.tool.parameters.named(self.args, self.kwargs)

    async def proceed(self) -> None:
        await self.recover(await self.attempt())

    async def recover(self, failure: Failure | None) -> None:
        """Go on from the first attempt."""
        if failure is not None and (failure := await self.retry(failure)) is not None:
            if self.live.cache is not None and failure.kind is Kind.REJECTED:
                key = self.cache_key or self.tool.cache_key(self.parent, self.args, self.kwargs, to_drop=True)
                self.live.cache.drop(key)
            await self.fall_back(failure)
        elif self.beneath is not None and self.beneath.degraded:
            self.inherit(self.beneath)
        elif self.cache_key is not None:
            assert self.live.cache is not None
            self.live.cache.keep(self.cache_key, self.value)

    async def fall_back(self, failure: Failure) -> None:
        if self.conclusive is not None:
            self.fail(self.conclusive)
        elif self.job is not None:
            self.fail(failure.error)
        else:
            await fallbacks.descend(self, failure)

    def inherit(self, beneath: Beneath | None) -> None:
        """A result made from stale or stand-in data is not fresh: it keeps their notices, and is not cached."""
        for inner in list(beneath.degraded.values()) if beneath else ():
            if inner.error is None:
                self.notices += tuple(notice for notice in inner.notices if notice not in self.notices)
                self.remark = self.remark or inner.remark
                if inner.age is not None:
                    self.age = max(self.age or 0.0, inner.age)
                if self.source is Source.DIRECT and self._wraps(inner):
                    self.source = inner.source

    def _wraps(self, inner: Call) -> bool:
        """Whether this is the same tool, seen through somebody else's decorator or a framework's hook."""
        return inner.tool is self.tool.inner or (not self.tool.policies and inner.tool.name == self.tool.name)

    def say(self, sentence: str, **fields: str) -> str:
        return for_user(getattr(self.world.settings.messages, sentence), self.tool.name, **fields)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.value: Any = None
        self.source = Source.FAILED
        links = list(chain(error))
        for inner in list(self.beneath.degraded.values()) if self.beneath else ():
            if any(inner.error is link for link in links):
                self.notices += tuple(notice for notice in inner.notices if notice not in self.notices)
                self.source, self.remark = inner.source, inner.remark
        if isinstance(error, errors.Deferred):
            self.source, self.notices = Source.DEFERRED, self.notices or (self.say("queued"),)
        elif isinstance(error, errors.Escalated):
            self.source = Source.ESCALATED
        elif self.remark is None and type(error) in _REMARKS:
            self.remark = self.say(_REMARKS[type(error)])
        self.lasting = self.notices

    def _finish(self, started: float, failure: Failure | None) -> None:
        if self.observers is not None:
            duration = self.world.clock.monotonic() - started
            cause = None if self.source in FRESH else failure
            self.emit(Step.CALL_ENDED, cause, attempt=self.attempts, duration=duration, source=self.source)
        if self.notices or self.remark or self.age is not None:
            for beneath in self.parent.reports():
                earlier = beneath.degraded.get(self.tool.name)
                if earlier is None or (earlier.age or 0.0) <= (self.age or 0.0):  # the oldest data counts
                    beneath.degraded[self.tool.name] = self
        if self.parent.write is not None and self.error is not None and not (failure and failure.kind is Kind.CONTROL):
            for beneath in self.parent.reports():
                beneath.raised.append((self.tool, self.error))
        self.concluded = True
        if self.parent.turn is not None:
            self.parent.turn.record(self, failure)

    def result(self) -> Any:
        """What a plain call returns or raises."""
        if self.error is None:
            return self.value
        if self.tool.policies and (self.stop is not None or self.skipped):
            self._annotate(self.error)
        raise self.error

    def _annotate(self, error: BaseException) -> None:
        prefix = f"degrade: {self.tool.name} "
        stopped = "an argument is an iterator that was used up" if self.spent_an_argument() else self.unsafe
        note = f"{prefix}made {self.attempts} attempt(s), then stopped: {stopped or self.stop}."
        try:  # one exception object may be raised again and again
            others = [each for each in getattr(error, "__notes__", ()) if not str(each).startswith(prefix)]
            error.__notes__ = [*others, " ".join((note, *self.skipped))]
        except (AttributeError, TypeError):  # a frozen exception
            return

    def outcome(self) -> Outcome[Any]:
        sentences = (self.remark, *self.notices) if self.remark else self.notices
        if self.wrote and self.source not in FRESH:  # else whoever hears of the failure would ask for them again
            done = dict.fromkeys(write.tool.name for write in self.wrote if write.claim.state == "done")
            sentences += tuple(for_user(self.world.settings.messages.in_part, name) for name in done)
        attempts, failures = self.attempts, self.failures
        if not self.tool.policies and self.beneath is not None:
            for inner in list(self.beneath.degraded.values()):
                if self._wraps(inner):
                    attempts, failures = inner.attempts, inner.failures
        return Outcome(
            self.tool.name,
            self.source,
            self.value,
            self.error,
            attempts,
            failures,
            self.age,
            " ".join(sentences) or None,
            self.tool.is_write,
        )
