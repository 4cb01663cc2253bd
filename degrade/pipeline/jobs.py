"""What a worker does with a tool's job: try it, and tell of how it ended."""

from __future__ import annotations

import contextlib
import functools
import shlex
import sys
from typing import Any

import attrs
import msgspec

from degrade.core import errors
from degrade.core.classify import classify
from degrade.core.failure import Kind
from degrade.core.frames import Beneath, Frame, Origin, detached
from degrade.core.messages import for_user
from degrade.core.policies import Alerter
from degrade.core.signatures import Arguments
from degrade.core.values import digest
from degrade.core.world import World, log_fault
from degrade.later.incidents import Incidents
from degrade.later.jobs import MAX_NOTIFICATIONS, Verdict
from degrade.later.worker import Runner, Worker
from degrade.ledger import codec
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import JobRecord, JobState, WriteRecord, WriteState
from degrade.pipeline.job_call import JobCall, JobWrite, on_tools_loop
from degrade.pipeline.outcome import Outcome, Source
from degrade.pipeline.ports import BLOCKING, drive
from degrade.pipeline.tool import DURABLE, Tool
from degrade.writes import states

NOTIFY_SECONDS = 60.0
TOOL_CHANGED = "ToolChanged"


def stored_arguments(tool: Tool, stored: bytes) -> Arguments:
    return tool.parameters.spread(codec.decode_arguments(stored, tool.parameters.hints))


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

    def attempt(self, job: JobRecord) -> tuple[JobRecord, Verdict, Outcome[Any] | None]:
        ledger, outcome = ledger_of(self.world), None
        write = ledger.get(WriteRecord, job.write_id) if job.write_id else None
        if write is not None and write.job == job.id and write.state is WriteState.DONE:
            return job, Verdict(JobState.DONE, write.result, ran=False), None  # also if its key has expired since
        arguments = self._arguments(job)
        if arguments is None or self.tool.claims != (job.write_id is not None):
            verdict = Verdict(JobState.DEAD, error_type=TOOL_CHANGED, ran=False, irreversible=job.irreversible)
        else:
            call = (JobWrite if self.tool.claims else JobCall)(self.tool, arguments, self._frame(job), job, write)
            try:
                drive(call.run())
            except BaseException as signal:  # a pause or an exit, with nobody here to hear it
                call.error, call.source = signal, Source.FAILED
            job, verdict, outcome = call.job, call.verdict(), call.outcome()
        if verdict.state is JobState.DEAD and job.write_id is not None:
            ledger.amend(WriteRecord, job.write_id, functools.partial(_unqueued, job))
        return job, verdict, outcome

    def _arguments(self, job: JobRecord) -> Arguments | None:
        """None if a deploy has changed the tool's parameters. Rolling back and `ledger retry` mends that."""
        try:
            args, kwargs = stored_arguments(self.tool, job.arguments)
            self.tool.parameters.signature.bind(*args, **kwargs)
        except (codec.Unstorable, TypeError, KeyError):
            return None
        return args, kwargs

    def tell(self, job: JobRecord, outcome: Outcome[Any] | None) -> bool:
        assert self.tool.defer is not None
        if job.state is JobState.DEAD:
            outcome = self._gave_up(job, outcome)
        if (notify := self.tool.defer.notify) is None or (arguments := self._arguments(job)) is None:
            return True
        picker = self.tool.picker(notify, 1)
        args, kwargs = picker.arguments(self.tool.parameters.named(*arguments), outcome or self._recall(job))
        if picker.is_async:
            notify = on_tools_loop(self.tool, self.world, notify)
        frame = self._frame(job)
        if frame.origin is not None and frame.origin.turn is None:  # so that after a crash a keyless write replays
            frame.origin = attrs.evolve(frame.origin, turn=digest(("notify", job.id, job.created_at, job.state.value)))
        _, error = drive(BLOCKING.callback(frame, notify, args, kwargs, NOTIFY_SECONDS))
        if error is None:
            return True
        log_fault(f"the notify of {self.name}", error)
        beneath = frame.beneath or Beneath()
        in_flight = (write.tool.name for write in list(beneath.unsettled) if write.tool.idempotent is None)
        if keyless := beneath.irreversible or next(in_flight, None):
            self._escalate(job, classify(error).kind, f"its notify failed after running {keyless}, so is not repeated")
        elif job.notifications + 1 >= MAX_NOTIFICATIONS:
            self._escalate(job, classify(error).kind, "its notify keeps failing")
        return bool(keyless)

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
                    return Outcome(
                        self.name, Source.DIRECT, value, None, job.attempts, (), job.age, job.notice, self.tool.is_write
                    )
        return Outcome(self.name, Source.FAILED, None, error, job.attempts, notice=self._say(notice))

    def _gave_up(self, job: JobRecord, last: Outcome[Any] | None) -> Outcome[Any]:
        failures = last.failures if last else ()
        unknown = self._unknown_write(job)
        why = f"its deferred job gave up after {job.attempts} attempt(s)" + (", outcome unknown" if unknown else "")
        kind = failures[-1].kind if failures else Kind.BROKEN
        incident_id = "" if job.notifications else self._escalate(job, kind, why)
        message = f"{self.name} failed: {why}."
        error: errors.DegradeError
        if unknown:
            error, sentence = errors.OutcomeUnknown(message, unknown), "unknown"
        elif job.subject is not None:
            error, sentence = errors.Deferred(message, job.subject), "queued"
        else:
            alerted = _alerter(self.tool) or self.world.settings.alerter
            error, sentence = errors.Escalated(message, incident_id), "alerted" if alerted else "unavailable"
        error.__cause__ = last.error if last else None
        notice = job.notice or self._say(sentence)
        return Outcome(self.name, Source.ESCALATED, None, error, job.attempts, failures, None, notice)

    def _unknown_write(self, job: JobRecord) -> str | None:
        """The id of the job's own write, or of one inside it, that may have taken effect."""
        write = ledger_of(self.world).get(WriteRecord, job.write_id) if job.write_id else None
        if write is not None and write.job == job.id and (write.doubt or write.state is WriteState.RUNNING):
            return write.id
        return job.subject if job.error_type == errors.OutcomeUnknown.__name__ else None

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
