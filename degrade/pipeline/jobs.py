"""One try at a deferred job, as a call of its tool with no retries and no fallbacks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from degrade.core import errors
from degrade.core.classify import classify
from degrade.core.failure import Failure, Kind
from degrade.core.frames import Frame, Origin, detached, time_left
from degrade.core.messages import for_user
from degrade.core.signatures import Arguments
from degrade.core.world import World, log_fault, new_id
from degrade.later.incidents import Incidents
from degrade.later.jobs import MAX_NOTIFICATIONS, Verdict
from degrade.later.worker import Runner, Worker
from degrade.ledger import codec
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import JobRecord, JobState, WriteRecord, WriteState
from degrade.pipeline.call import Call
from degrade.pipeline.fallbacks import OUTAGES, covers
from degrade.pipeline.outcome import Outcome, Source
from degrade.pipeline.ports import BLOCKING, drive
from degrade.pipeline.tool import DURABLE, Tool, importable
from degrade.pipeline.write import WriteCall

NOTIFY_SECONDS = 60.0


class GaveUp(errors.DegradeError):
    """A job's attempts or time were used up before this try."""


def stored_arguments(tool: Tool, stored: bytes) -> Arguments:
    return tool.parameters.spread(codec.decode_arguments(stored, tool.parameters.hints))


class JobCall(Call):
    job: JobRecord

    def enter(self, frame: Frame) -> Callable[..., Any]:
        if self._spent(self.job.attempts - 1):
            raise GaveUp(f"{self.tool.name} ran out of attempts or time.")
        body = super().enter(frame)
        return functools.partial(on_loop, self.live.loop, body) if self.tool.is_async else body

    def _spent(self, attempts: int) -> bool:
        assert self.tool.defer is not None
        return attempts >= self.tool.defer.max_attempts or ledger_of(self.world).now() >= self.job.give_up_at

    @functools.cached_property
    def goes_on(self) -> bool:
        """Whether the job is to try again. Decided once, so that its record and its write's agree."""
        assert self.tool.defer is not None
        if self._spent(self.job.attempts - (not self.attempts)):
            return False
        if self.failure is None or self.refused or isinstance(self.error, errors.InProgress | errors.LedgerError):
            return True  # stopped by something that says nothing of the tool
        return not (self.unsafe or self.conclusive) and covers(self.tool.defer.on, OUTAGES, self.failure)


class JobWrite(JobCall, WriteCall):
    def wanted(self) -> WriteRecord:
        found = ledger_of(self.world).get(WriteRecord, self.job.write_id or "")
        if found is None or found.job != self.job.id:
            raise errors.WriteConflict(f"{self.tool.name} was not carried out: a later call has taken its key.")
        return attrs.evolve(
            found,
            state=WriteState.RUNNING,
            stamp=None,
            request_id=new_id(),
            doubt=False,
            ended_at=None,
            result=None,
        )

    def job_goes_on(self) -> bool:
        if self.claim.doubt and not (self.resends or self.confirm):
            return False
        return self.goes_on

    async def fall_back(self, failure: Failure) -> None:
        self.failure = failure  # with the wait that `confirm` needs
        await super().fall_back(failure)


def on_loop(loop: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run async code on the loop that deferred it, where its clients live, or on a new one if that has stopped."""
    import asyncio
    from concurrent.futures import wait

    async def run() -> Any:
        async with asyncio.timeout(time_left()):
            return await fn(*args, **kwargs)

    if loop is None or not loop.is_running():
        return asyncio.run(run())
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    while not wait([future], timeout=0.5).done and not loop.is_closed():
        continue
    if not future.done() or future.cancelled():
        raise ConnectionAbortedError("The event loop stopped while the job was running.")
    return future.result()


class ToolRunner:
    def __init__(self, tool: Tool, world: World) -> None:
        self.tool, self.world = tool, world
        self.name = tool.name

    @property
    def module(self) -> str:
        return importable(self.tool.fn.__module__ if self.tool.fn.__module__ in sys.modules else "__main__")

    def _frame(self, job: JobRecord) -> Frame:
        return detached(msgspec.json.decode(job.origin, type=Origin))

    def attempt(self, job: JobRecord) -> tuple[Verdict, Outcome[Any] | None]:
        try:
            args, kwargs = stored_arguments(self.tool, job.arguments)
        except codec.Unstorable:  # a deploy changed the tool; rolling back and `ledger retry` mends it
            return Verdict(JobState.DEAD, error_type="ArgumentsChanged", ran=False), None
        call = (JobWrite if self.tool.claims else JobCall)(self.tool, args, kwargs, BLOCKING, self._frame(job))
        call.job, call.policy = job, None
        try:
            drive(call.run())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as signal:  # nobody is here to resume it
            call.error = signal
        ran = call.attempts > 0
        if call.error is None or isinstance(call.error, errors.AlreadyDone):
            return Verdict(JobState.DONE, self._stored(call), ran=ran), call.outcome()
        if isinstance(call, JobWrite) and hasattr(call, "claim") and call.claim.conflict is None:
            state = call.claim.state
            waiting = state is WriteState.QUEUED or isinstance(call.error, errors.InProgress | errors.LedgerError)
            goes_on = waiting and (call.performed or not call._spent(0))
        else:
            goes_on = call.goes_on
        hint = call.failure.retry_after if call.failure else None
        error_type = job.error_type if isinstance(call.error, GaveUp) else type(call.error).__name__
        return Verdict(JobState.PENDING if goes_on else JobState.DEAD, None, error_type, hint, ran), call.outcome()

    def _stored(self, call: Call) -> bytes | None:
        try:
            return None if call.error else codec.encode(call.value, self.tool.parameters.hints["return"])
        except codec.Unstorable:
            return None

    def tell(self, job: JobRecord, outcome: Outcome[Any] | None) -> bool:
        assert self.tool.defer is not None
        if job.state is JobState.DEAD:
            outcome = self._gave_up(job, outcome)
        if (notify := self.tool.defer.notify) is None or job.error_type == "ArgumentsChanged":
            return True
        try:
            picker = self.tool.picker(notify, 1)
            named = self.tool.parameters.named(*stored_arguments(self.tool, job.arguments))
            args, kwargs = picker.arguments(named, outcome or self._recall(job))
            if picker.is_async:
                notify = functools.partial(on_loop, self.tool.prepare(self.world).loop, notify)
            _, error = drive(BLOCKING.callback(self._frame(job), notify, args, kwargs, NOTIFY_SECONDS))
        except codec.Unstorable as why:
            error = why
        if error is not None:
            log_fault(f"the notify of {self.name}", error)
            if job.notifications + 1 >= MAX_NOTIFICATIONS:
                self._escalate(job, classify(error).kind, "its notify keeps failing")
        return error is None

    def _recall(self, job: JobRecord) -> Outcome[Any]:
        hint = self.tool.parameters.hints["return"]
        if job.result is None and hint is not type(None):
            error = errors.AlreadyDone(f"{self.name} was carried out, and its result was not stored.")
            return Outcome(self.name, Source.FAILED, None, error, job.attempts, notice=self._say("already_done"))
        value = None if job.result is None else codec.decode(job.result, hint)
        return Outcome(self.name, Source.DIRECT, value, None, job.attempts, write=self.tool.is_write)

    def _gave_up(self, job: JobRecord, last: Outcome[Any] | None) -> Outcome[Any]:
        kind = last.failures[-1].kind if last and last.failures else Kind.BROKEN
        write = ledger_of(self.world).get(WriteRecord, job.write_id) if job.write_id else None
        unknown = write is not None and write.job == job.id and (write.doubt or write.state is WriteState.RUNNING)
        why = f"its deferred job gave up after {job.attempts} attempt(s)" + (", outcome unknown" if unknown else "")
        incident_id = "" if job.notifications else self._escalate(job, kind, why)
        message = f"{self.name} failed: {why}."
        error = (
            errors.OutcomeUnknown(message, write.id) if write and unknown else errors.Escalated(message, incident_id)
        )
        error.__cause__ = last.error if last else None
        alerted = (self.tool.escalate and self.tool.escalate.to) or self.world.settings.alerter
        notice = self._say("unknown" if unknown else "alerted" if alerted else "unavailable")
        return Outcome(
            self.name,
            Source.ESCALATED,
            None,
            error,
            job.attempts,
            last.failures if last else (),
            None,
            notice,
        )

    def _escalate(self, job: JobRecord, kind: Kind, why: str) -> str:
        to = self.tool.escalate.to if self.tool.escalate else None
        report = self.world.service(Incidents).report
        return report(self.tool.identity, self.name, to, kind, job.error_type or "", why, job.id)

    def _say(self, sentence: str) -> str:
        return for_user(getattr(self.world.settings.messages, sentence), self.name)


def served_tools() -> list[Tool]:
    """The tools of this process that may have jobs or alerts waiting."""
    return [tool for tool in list(DURABLE.values()) if tool.defer or tool.escalate]


def watch_alerts(world: World, *tools: Tool) -> None:
    """Deliver what is owed for these tools, or for all. Does not block."""
    routes = {tool.identity: (tool.name, tool.escalate and tool.escalate.to) for tool in tools or served_tools()}
    world.service(Incidents).watch(routes)


def _build_worker(world: World) -> Worker:
    def runners() -> dict[str, Runner]:
        return {name: ToolRunner(tool, world) for name, tool in list(DURABLE.items()) if tool.defer is not None}

    return Worker(world, runners)


def worker_of(world: World) -> Worker:
    return world.service(_build_worker)
