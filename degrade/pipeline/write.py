"""A call that is a write: the same pipeline, inside a claim on its key."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import attrs

from degrade.core import errors
from degrade.core.classify import classify
from degrade.core.events import Step, Stop
from degrade.core.failure import Failure, Kind
from degrade.core.frames import Frame, detached, user
from degrade.core.messages import date
from degrade.core.threads import LEDGER_IO
from degrade.core.values import asks_for_input, copy_containers
from degrade.core.world import log, new_id
from degrade.ledger import codec
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import WriteRecord
from degrade.ledger.records import WriteState as S
from degrade.pipeline import doubt, fallbacks
from degrade.pipeline.call import Call
from degrade.pipeline.outcome import Source
from degrade.writes import states
from degrade.writes.claims import Claim


class WriteCall(Call):
    apart = True
    claim: Claim
    arguments: dict[str, Any]
    """For `confirm` and `undo`: as they were before the body ran."""
    performed: bool = False
    """This call held the key, and did not only learn of another's write."""
    has_value: bool = False
    kept: Any = None
    """For `undo`: the result as it was before its caller could change it."""
    in_body: bool = False
    delegate: WriteCall | None = None
    """The alternative's write."""
    covering: WriteCall | None = None
    """The write that this one is the alternative of."""
    finished: bool = False

    @property
    def confirm(self) -> Any:
        return self.tool.idempotent and self.tool.idempotent.confirm

    @property
    def resends(self) -> bool:
        return self.tool.idempotent is not None and self.tool.idempotent.downstream_dedupes

    async def proceed(self) -> None:
        self._ambient = sys.exception()
        self.arguments, policy = self.named(), self.tool.idempotent
        if policy is not None and (policy.confirm or policy.undo):
            self.arguments = copy_containers(self.arguments)
        wanted = self.wanted()
        self.claim = Claim(ledger_of(self.world), wanted, self.world.settings.lease, self._encode, self._changed)
        # Seen by the enclosing attempts before we look at them: either they wait for us, or we do not start.
        reports = list(self.parent.reports())
        for beneath in reports:
            beneath.unsettled[self] = None
        try:
            if self.parent.turn is not None:
                await self.parent.turn.admit_write(self)
            if policy is None:
                await self._bar_job()
            await self._cover()
            if await self._acquire():
                await self.recover(await self._first_attempt())
        except GeneratorExit:  # the task is being destroyed, and may await nothing more
            LEDGER_IO.submit(self._release)
            self.finished = True
            raise
        finally:
            try:
                if self.claim.held and not self.finished:
                    await self.port.io(self._release)
            finally:
                self._report(reports)

    def wanted(self) -> WriteRecord:
        tool, policy, origin = self.tool, self.tool.idempotent, self.parent.origin
        record_id, label, fingerprint = tool.keyer.identify(self.arguments, origin)
        owner = None
        if policy is None or not policy.shared:
            scope = policy.scope if policy else None
            owner = (scope and user(tool.picker(scope)(self.arguments))) or self.parent.owner()
        turn = origin.turn if origin else None
        if origin is None and policy is None and self.world.turns and not self.live.warned:
            self.live.warned = True
            log.warning(
                "%s was called outside a turn while one is running. If that turn called it, on a thread of yours, "
                "a retry will send it again: submit contextvars.copy_context().run to the thread.",
                tool.name,
            )
        return WriteRecord(
            id=record_id,
            tool=tool.identity,
            state=S.RUNNING,
            created_at=0.0,
            updated_at=0.0,
            key=label,
            owner=owner,
            fingerprint=fingerprint,
            request_id=new_id(),
            ttl=policy.ttl if policy else None if turn else 0.0,  # nothing can repeat a keyless call outside a turn
            turn=turn,
            session=origin.session if origin and tool.irreversible else None,
        )

    async def _bar_job(self) -> None:
        """Inside a deferred job, no key would stop the next worker from repeating this if ours dies."""
        for frame in self.parent.lineage():
            if getattr(frame.call, "job", None) is not None:
                await self.port.io(functools.partial(frame.call.bar, self))

    async def _cover(self) -> None:
        """If this is a write's alternative, have that write's record point here first."""
        for frame in self.parent.lineage():
            outer = frame.call
            if isinstance(outer, WriteCall):
                if frame.tried is not None and (outer.delegate is None or not outer.delegate.took_it()):
                    await self.port.io(functools.partial(outer.claim.delegate, self.claim.wanted.id))
                    outer.delegate, self.covering = self, outer
                return

    def took_it(self) -> bool:
        """Whether this write has happened, may have, or is going to."""
        return self.claim.conflict is None and self.claim.state not in states.TAKEABLE

    async def _acquire(self) -> bool:
        """True when this call holds the key. Else it has the earlier write's result, or raises."""
        claim, policy = self.claim, self.tool.idempotent
        take = functools.partial(
            claim.take,
            resend=self.resends,
            confirm=bool(self.confirm),
            job=self.job and self.job.id,
            undoable=bool(policy and policy.undo),
        )
        give_up, pause = None, 0.002
        while True:
            await self.port.io(take)
            if claim.held:
                self.performed = True
                return True
            if claim.conflict is not None:
                raise errors.WriteConflict(
                    f"{self.tool.name} was not carried out: its key was used before {claim.conflict}. For a new "
                    "write use another key. If an argument may differ on a repeat, name it in ignore=."
                )
            if claim.state not in (S.RUNNING, S.UNDOING):
                break
            give_up = give_up or time.monotonic() + self.patience()
            if time.monotonic() >= give_up:
                raise errors.InProgress(f"{self.tool.name} is still being carried out by another caller.")
            await self.port.pause(pause)
            pause = min(2 * pause, 0.1)
        if claim.state is S.QUEUED:
            raise errors.Deferred(f"{self.tool.name} is already queued.", claim.record.job or "")
        if claim.state is S.UNKNOWN:
            await self._fail_unknown(None)
        else:
            self._replay()
        return False

    def patience(self) -> float:
        """How long to wait for another caller. Not at all for a job, or if that caller is waiting for us."""
        outers = (frame.call for frame in self.parent.lineage() if isinstance(frame.call, WriteCall))
        if self.job is not None or any(outer.claim.wanted.id == self.claim.wanted.id for outer in outers):
            return 0.0
        own = None if self.deadline is None else self.deadline - self.world.clock.monotonic()
        return min(each for each in (self.world.settings.write_wait, self.parent.time_left(), own) if each is not None)

    def _replay(self) -> None:
        record = self.claim.record
        try:
            if record.result is None:
                raise codec.Unstorable("it was not stored")
            self.value: Any = codec.decode(record.result, self.tool.parameters.hints["return"])
        except codec.Unstorable as why:
            if record.result is not None or self.tool.parameters.hints["return"] is not type(None):
                raise errors.AlreadyDone(
                    f"{self.tool.name} was already carried out, and its result cannot be replayed: {why}."
                ) from None
        self._mark_replayed(record)

    def _mark_replayed(self, record: WriteRecord) -> None:
        when = record.ended_at or record.created_at
        self.source: Source = Source.REPLAY
        self.age: float | None = max(0.0, self.world.clock.time() - when)
        if record.turn is None or record.turn != self.claim.wanted.turn:
            self.notices: tuple[str, ...] = (self.say("replayed", date=date(when)),)

    async def _first_attempt(self) -> Failure | None:
        if self.claim.doubt and self.confirm:  # an earlier caller's
            failure = await doubt.resolve(self, Failure(self.unknown(None), Kind.TRANSIENT, tool=self.tool.name))
            if failure is None:
                self._mark_replayed(self.claim.record)
                return None
            if self.claim.doubt and not self.resends:
                return failure
        return await self.attempt()

    async def attempt(self) -> Failure | None:
        failure = await super().attempt()
        if failure is not None and self.claim.doubt:
            return await doubt.resolve(self, failure)
        self.has_value = failure is None
        return failure

    def enter(self, frame: Frame) -> Callable[..., Any]:
        if (refusal := self._too_late()) is not None:
            raise refusal
        frame.write, frame.request_id, frame.busy = self, self.claim.record.request_id, True
        body = super().enter(frame)
        self.in_body = True
        return body

    def _too_late(self) -> BaseException | None:
        """Whoever asked for this write may have moved on, to a retry or a fallback that does it another way."""
        if self.parent.write is None or not self.parent.write.in_flight():
            keyless = self.tool.idempotent is None
            if any(frame.abandoned or (keyless and frame.failed) for frame in self.parent.lineage()):
                return errors.ToolsDisabled(f"{self.tool.name} did not run: the attempt that called it has ended.")
        return None if self.parent.turn is None else self.parent.turn.refusal(self)

    def in_flight(self) -> bool:
        return not self.finished or self.claim.stragglers > 0

    def judge(self, frame: Frame, ticket: Any, result: Any, started: float = 0.0) -> Failure | None:
        try:
            return super().judge(frame, ticket, result, started)
        except errors.WiringError:  # a coroutine, which was closed before it could start
            self.in_body = False
            raise

    def assess(self, frame: Frame, failure: Failure) -> Failure:
        super().assess(frame, failure)
        if frame.write is not self:  # an alternative, whose own record says what it did
            if self.delegate is not None and self.delegate.took_it():
                self.unsafe: str | None = f"{self.delegate.tool.name} has taken the write"
            return failure
        not_applied = doubt.is_not_applied(self, frame, failure, self._ambient)
        if not not_applied:
            self.claim.suspect(doubt.judged(self, frame.straggler))
        self.in_body = False
        return attrs.evolve(failure, maybe_applied=not not_applied)

    def aside(self) -> Frame:
        """A frame for `confirm` or `undo`, which run even when the turn's tools may not."""
        frame = detached(self.parent.origin)
        frame.request_id = self.claim.record.request_id
        return frame

    def reason_to_stop(self, failure: Failure) -> Stop | None:
        if (self.claim.doubt and not self.resends) or self._too_late() is not None:
            return Stop.FATAL
        return super().reason_to_stop(failure)

    async def fall_back(self, failure: Failure) -> None:
        if self._too_late() is not None:
            self.unsafe = self.unsafe or "the attempt that called it has ended"
        if not self.claim.doubt:
            await super().fall_back(failure)
            self.has_value = self.error is None
        elif self.conclusive is not None:
            self.fail(self.conclusive)
        elif self.job is None and (self.resends or self.confirm) and (queued := await fallbacks.defer(self, failure)):
            self.fail(queued)
        elif self.claim.late is not None:
            (self.value,), self.has_value = self.claim.late, True
        else:
            await self._fail_unknown(failure)

    async def _fail_unknown(self, failure: Failure | None) -> None:
        error = self.unknown(failure.error if failure else None, failure.retry_after if failure else None)
        if failure is not None and isinstance(failure.error, errors.OutcomeUnknown):
            error.__cause__ = None
        its = self.note(classify(error, tool=self.tool.name))
        self.failure: Failure | None = self.failure or its
        if self.tool.escalate is not None and self.job is None:
            await fallbacks.escalate(self, its, error.write_id)
        self.fail(error)

    def unknown(self, cause: BaseException | None, retry_after: float | None = None) -> errors.OutcomeUnknown:
        write_id = self.claim.record.id
        command = f"degrade ledger resolve {write_id}{self.claim.ledger.option}"
        error = errors.OutcomeUnknown(
            f"{self.tool.name} may or may not have taken effect, so it is not sent again. Check with the service, "
            f"then run `{command} --applied` or `{command} --not-applied`. To settle such cases without a person, "
            "give @idempotent confirm= or downstream_dedupes=True, and name errors that prove no effect in "
            "not_applied=.",
            write_id,
            retry_after,
        )
        error.__cause__ = cause
        return error

    def _release(self) -> None:
        claim = self.claim
        if not claim.held:
            return
        if self.has_value and not asks_for_input(self.value):
            self.kept = copy_containers(self.value) if self.tool.idempotent and self.tool.idempotent.undo else None
            return claim.complete(self.value)
        if self.in_body and not self.has_value:  # interrupted before its failure was looked at
            claim.suspect(None)
        if self.delegate is not None and self.delegate.took_it():
            state = S.DELEGATED
        elif self.job is not None and self.job_goes_on():
            state = S.QUEUED
        else:
            state = S.UNKNOWN if claim.doubt else S.FREE
        claim.release(state, type(self.failure.error).__name__ if self.failure else None)

    def job_goes_on(self) -> bool:
        return False

    def _report(self, reports: list[Any]) -> None:
        self.finished = True
        took_it = self.took_it() and self.delegate is None
        for beneath in reports:
            if took_it:
                beneath.wrote[self.tool.name] = self
                if self.tool.idempotent is None:
                    beneath.irreversible = self.tool.name
            if not (took_it and self.claim.state is S.UNKNOWN):
                del beneath.unsettled[self]

    def _encode(self, value: Any) -> bytes | None:
        try:
            return codec.encode(value, self.tool.parameters.hints["return"])
        except codec.Unstorable as why:
            if self.claim.wanted.ttl != 0:
                log.warning("%s: its result is not stored, as %s. A repeat raises AlreadyDone.", self.tool.name, why)
            return None

    def _changed(self, record: WriteRecord) -> None:
        self.emit(Step.WRITE_CHANGED, state=record.state, record=record.id)
