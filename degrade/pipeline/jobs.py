"""One try at a deferred job, as a call of its tool with no retries and no fallbacks."""

from __future__ import annotations

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from degrade.core import errors
from degrade.core.classify import classify
from degrade.core.failure import Failure, Kind
from degrade.core.frames import Frame, Origin, detached
from degrade.core.messages import for_user
from degrade.core.policies import Alerter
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
from degrade.pipeline.tool import DURABLE, Tool
from degrade.pipeline.write import WriteCall
from degrade.writes import states

NOTIFY_SECONDS = 60.0
TOOL_CHANGED = "ToolChanged"


class GaveUp(errors.DegradeError):
    """A job's attempts or time were used up before this try."""


def stored_arguments(tool: Tool, stored: bytes) -> Arguments:
    return tool.parameters.spread(codec.decode_arguments(stored, tool.parameters.hints))


class JobCall(Call):
    job: JobRecord
    found: WriteRecord | None
    """Its write's record, as it was just before this try."""

    @property
    def ran(self) -> bool:
        """Whether this try uses up one of the job's attempts."""
        return self.attempts > 0

    def waits(self) -> bool:
        """After a failed try: whether the job is to have another."""
        return self.goes_on

    def enter(self, frame: Frame) -> Callable[..., Any]:
        if self._spent(self.job.attempts - 1):
            raise GaveUp(f"{self.tool.name} ran out of attempts or time.")
        body = super().enter(frame)
        return _on_loop(self.tool, self.world, body) if self.tool.is_async else body

    def _spent(self, attempts: int) -> bool:
        assert self.tool.defer is not None
        return attempts >= self.tool.defer.max_attempts or ledger_of(self.world).now() >= self.job.give_up_at

    @functools.cached_property
    def goes_on(self) -> bool:
        """Whether the job is to try again. Decided once, so that its record and its write's agree."""
        assert self.tool.defer is not None
        if self._spent(self.job.attempts - (not self.ran)):
            return False
        if self.failure is None or self.refused or isinstance(self.error, errors.InProgress | errors.LedgerError):
            return True  # stopped by something that says nothing of the tool
        return not (self.unsafe or self.conclusive) and covers(self.tool.defer.on, OUTAGES, self.failure)


class JobWrite(JobCall, WriteCall):
    def wanted(self) -> WriteRecord:
        if (found := self.found) is None or found.job != self.job.id:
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

    @property
    def ran(self) -> bool:
        # A confirm that fails is a try too, or a dead service would be asked each second until the job's time is up.
        asked_in_vain = self._only_asked() and self.failure is not None and self.failure.retry_after is None
        return self.attempts > 0 or asked_in_vain

    def _only_asked(self) -> bool:
        return self.performed and self.claim.doubt and bool(self.confirm) and not (self.attempts or self.resends)

    def job_goes_on(self) -> bool:
        if self.claim.doubt and not (self.resends or self.confirm):
            return False
        return not self._spent(self.job.attempts - (not self.ran)) if self._only_asked() else self.goes_on

    def waits(self) -> bool:
        if self.performed:  # as it has left the write's record
            return self.claim.state is WriteState.QUEUED
        return isinstance(self.error, errors.InProgress | errors.LedgerError) and not self._spent(0)

    async def fall_back(self, failure: Failure) -> None:
        self.failure: Failure | None = failure  # with the wait that `confirm` needs
        await super().fall_back(failure)


def _on_loop(tool: Tool, world: World, fn: Callable[..., Any]) -> Callable[..., Any]:
    from degrade.later.loops import on_loop

    return functools.partial(on_loop, tool.prepare(world).loop, fn)


def _unqueued(job: JobRecord, write: WriteRecord) -> WriteRecord | None:
    """A dead job's write is not queued any more, and repeats must not be told that it is."""
    if write.state is not WriteState.QUEUED or write.job != job.id:
        return None
    return states.move(write, WriteState.UNKNOWN) if write.doubt else states.freed(write)


def _alerter(tool: Tool) -> Alerter | None:
    part: Tool | None = DURABLE.get(tool.identity) if tool.escalate is None else tool
    while part is not None and part.escalate is None:
        part = part.inner
    return part.escalate.to if part and part.escalate else None


class ToolRunner:
    def __init__(self, tool: Tool, world: World) -> None:
        self.tool: Tool = tool
        self.world: World = world
        self.name: str = tool.name

    @property
    def module(self) -> str:
        module = sys.modules.get(self.tool.fn.__module__) or sys.modules["__main__"]
        if module.__spec__ is not None:
            return module.__spec__.name
        # A script, whose `__file__` is gone by the time that the process exits.
        return shlex.quote(getattr(module.__loader__, "path", module.__name__))

    def _frame(self, job: JobRecord) -> Frame:
        return detached(msgspec.json.decode(job.origin, type=Origin))

    def attempt(self, job: JobRecord) -> tuple[Verdict, Outcome[Any] | None]:
        ledger = ledger_of(self.world)
        write = ledger.get(WriteRecord, job.write_id) if job.write_id else None
        if write is not None and write.job == job.id and write.state is WriteState.DONE:
            return Verdict(JobState.DONE, write.result, ran=False), None  # also if its key has expired since
        verdict, outcome = self._run(job, write)
        if verdict.state is JobState.DEAD and job.write_id is not None:
            ledger.amend(WriteRecord, job.write_id, functools.partial(_unqueued, job))
        return verdict, outcome

    def _run(self, job: JobRecord, write: WriteRecord | None) -> tuple[Verdict, Outcome[Any] | None]:
        arguments = self._arguments(job)
        if arguments is None or self.tool.claims != (job.write_id is not None):
            return Verdict(JobState.DEAD, error_type=TOOL_CHANGED, ran=False), None
        call = (JobWrite if self.tool.claims else JobCall)(self.tool, *arguments, BLOCKING, self._frame(job))
        call.job, call.found, call.policy = job, write, None
        try:
            drive(call.run())
        except BaseException as signal:  # a pause or an exit, with nobody here to hear it
            call.error, call.source = signal, Source.FAILED
        if call.error is None or isinstance(call.error, errors.AlreadyDone):
            return Verdict(JobState.DONE, self._stored(call), ran=call.ran), call.outcome()
        hint = call.failure.retry_after if call.failure else None
        error_type = job.error_type if isinstance(call.error, GaveUp) else type(call.error).__name__
        state = JobState.PENDING if call.waits() else JobState.DEAD
        return Verdict(state, None, error_type, hint, call.ran), call.outcome()

    def _arguments(self, job: JobRecord) -> Arguments | None:
        """None if a deploy has changed the tool's parameters. Rolling back and `ledger retry` mends that."""
        try:
            args, kwargs = stored_arguments(self.tool, job.arguments)
            self.tool.parameters.signature.bind(*args, **kwargs)
        except (codec.Unstorable, TypeError, KeyError):
            return None
        return args, kwargs

    def _stored(self, call: Call) -> bytes | None:
        try:
            return None if call.error else codec.encode(call.value, self.tool.parameters.hints["return"])
        except codec.Unstorable:
            return None

    def tell(self, job: JobRecord, outcome: Outcome[Any] | None) -> bool:
        assert self.tool.defer is not None
        if job.state is JobState.DEAD:
            outcome = self._gave_up(job, outcome)
        if (notify := self.tool.defer.notify) is None or (arguments := self._arguments(job)) is None:
            return True
        picker = self.tool.picker(notify, 1)
        args, kwargs = picker.arguments(self.tool.parameters.named(*arguments), outcome or self._recall(job))
        if picker.is_async:
            notify = _on_loop(self.tool, self.world, notify)
        _, error = drive(BLOCKING.callback(self._frame(job), notify, args, kwargs, NOTIFY_SECONDS))
        if error is not None:
            log_fault(f"the notify of {self.name}", error)
            if job.notifications + 1 >= MAX_NOTIFICATIONS:
                self._escalate(job, classify(error).kind, "its notify keeps failing")
        return error is None

    def _recall(self, job: JobRecord) -> Outcome[Any]:
        """The outcome of a job that another worker, or a person, has ended."""
        error: errors.DegradeError
        if job.state is JobState.DROPPED:
            error, notice = errors.ToolExecutionError("The queued call was dropped.", self.name), "unavailable"
        else:
            error, notice = (
                errors.AlreadyDone(f"{self.name} was carried out. Its result is not stored."),
                "already_done",
            )
            hint = self.tool.parameters.hints["return"]
            if job.result is not None or hint is type(None):
                with contextlib.suppress(codec.Unstorable):
                    value = None if job.result is None else codec.decode(job.result, hint)
                    return Outcome(self.name, Source.DIRECT, value, None, job.attempts, write=self.tool.is_write)
        return Outcome(self.name, Source.FAILED, None, error, job.attempts, notice=self._say(notice))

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
        alerted = _alerter(self.tool) or self.world.settings.alerter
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
        report = self.world.service(Incidents).report
        return report(self.tool.identity, self.name, _alerter(self.tool), kind, job.error_type or "", why, job.id)

    def _say(self, sentence: str) -> str:
        return for_user(getattr(self.world.settings.messages, sentence), self.name)


def served_tools() -> list[Tool]:
    """The tools of this process that may have jobs or alerts waiting."""
    tools = list(DURABLE.values())
    for tool in tools:  # the parts of a stack that somebody else's decorator has split
        if tool.inner is not None and tool.inner.identity == tool.identity:
            tools.append(tool.inner)
    return [tool for tool in tools if tool.defer or tool.escalate]


def watch_alerts(world: World, *tools: Tool) -> None:
    """Deliver what is owed for these tools, or for all. Does not block."""
    routes = {tool.identity: (tool.name, _alerter(tool)) for tool in tools or served_tools()}
    world.service(Incidents).watch(routes)


def _build_worker(world: World) -> Worker:
    def runners() -> dict[str, Runner]:
        return {tool.identity: ToolRunner(tool, world) for tool in served_tools() if tool.defer is not None}

    return Worker(world, runners)


def worker_of(world: World) -> Worker:
    return world.service(_build_worker)
