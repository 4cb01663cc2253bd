"""One try at a deferred job, as a call of its tool with no retries and no fallbacks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import attrs

from degrade.core import errors
from degrade.core.classify import chain
from degrade.core.failure import Failure
from degrade.core.frames import Frame
from degrade.core.policies import Retry
from degrade.core.signatures import Arguments
from degrade.core.world import World, new_id
from degrade.later.jobs import Verdict
from degrade.ledger import codec
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import JobRecord, JobState, WriteRecord, WriteState
from degrade.pipeline.call import Call
from degrade.pipeline.fallbacks import OUTAGES, covers
from degrade.pipeline.ports import BLOCKING
from degrade.pipeline.tool import Tool
from degrade.pipeline.write import WriteCall


class GaveUp(errors.DegradeError):
    """A job's attempts or time were used up before this try."""


class JobCall(Call):
    def __init__(
        self, tool: Tool, arguments: Arguments, frame: Frame, job: JobRecord, found: WriteRecord | None
    ) -> None:
        super().__init__(tool, *arguments, BLOCKING, frame)
        self.policy: Retry | None = None
        self.job: JobRecord = job
        self.found: WriteRecord | None = found
        """Its write's record, as it was just before this try."""
        self.interrupted: bool = job.irreversible is not None
        """A worker has died in an earlier try, after starting a write that has no key."""
        self._barring = threading.Lock()

    def bar(self, write: WriteCall) -> None:
        """Store that this try is about to run a write with no key. Blocks."""
        with self._barring:
            if self.job.irreversible is None:
                ledger = ledger_of(self.world)
                until = ledger.now() + self.world.settings.lease  # our copy's is from before the renewals
                barred = attrs.evolve(
                    self.job, irreversible=write.tool.name, subject=write.claim.wanted.id, due_at=until
                )
                if (saved := ledger.save(barred)) is None:
                    raise errors.LedgerError(f"{write.tool.name} did not run: somebody else has taken its job.")
                self.job = saved

    def verdict(self) -> Verdict:
        # AlreadyDone from a write inside the body says nothing of the rest of the body.
        its_own = not self.attempts or (self.tool.is_write and not self.tool.claims)
        if self.error is None or (isinstance(self.error, errors.AlreadyDone) and its_own):
            return Verdict(JobState.DONE, self._stored(), ran=self.ran, notice=self.outcome().notice, age=self.age)
        job, hint = self.job, self.failure.retry_after if self.failure else None
        error_type = job.error_type if isinstance(self.error, GaveUp) else type(self.error).__name__
        if self.waits():
            return Verdict(JobState.PENDING, error_type=error_type, retry_after=hint, ran=self.ran)
        subject = notice = None
        if self.interrupted:
            error_type, subject = errors.OutcomeUnknown.__name__, job.subject
        elif ended := next((link for link in chain(self.error) if isinstance(link, errors.Conclusive)), None):
            error_type, notice = type(ended).__name__, self.outcome().notice
            subject = getattr(ended, "write_id", None) or getattr(ended, "job_id", None)
        barred = job.irreversible if self.interrupted or self.unsafe or self.conclusive else None
        return Verdict(
            JobState.DEAD, error_type=error_type, ran=self.ran, notice=notice, irreversible=barred, subject=subject
        )

    def _stored(self) -> bytes | None:
        try:
            return None if self.error else codec.encode(self.value, self.tool.parameters.hints["return"])
        except codec.Unstorable:
            return None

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
        return on_tools_loop(self.tool, self.world, body) if self.tool.is_async else body

    def _spent(self, attempts: int) -> bool:
        assert self.tool.defer is not None
        if self.interrupted or attempts >= self.tool.defer.max_attempts:
            return True
        return ledger_of(self.world).now() >= self.job.give_up_at

    @functools.cached_property
    def goes_on(self) -> bool:
        """Whether the job is to try again. Decided once, so that its record and its write's agree."""
        assert self.tool.defer is not None
        if self.unsafe or self._spent(self.job.attempts - (not self.ran)):
            return False
        if self.failure is None or self.refused or isinstance(self.error, errors.InProgress | errors.LedgerError):
            return True  # stopped by something that says nothing of the tool
        return not self.conclusive and covers(self.tool.defer.on, OUTAGES, self.failure)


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


def on_tools_loop(tool: Tool, world: World, fn: Callable[..., Any]) -> Callable[..., Any]:
    from degrade.later.loops import on_loop

    return functools.partial(on_loop, tool.prepare(world).loop, fn)
