"""What an operator may do to a record. A write and its job change together, or not at all."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from degrade.later import jobs
from degrade.later.survey import AnyRecord, Item, Refused, find, item
from degrade.ledger import codec
from degrade.ledger.holders import is_alive
from degrade.ledger.records import (
    IncidentRecord,
    IncidentState,
    JobRecord,
    JobState,
    TurnRecord,
    TurnState,
    WriteRecord,
)
from degrade.ledger.records import WriteState as S
from degrade.ledger.store import Ledger
from degrade.writes import states
from degrade.writes.claims import look


def stored_result(text: str) -> bytes:
    try:
        return codec.from_json(text)
    except codec.Unstorable as why:
        raise Refused(f"--result takes JSON, such as '\"T-1\"' or '{{\"id\": 7}}', and {why}.") from None


def resolve(
    ledger: Ledger, prefix: str, applied: bool | None = None, result: bytes | None = None, force: bool = False
) -> list[Item]:
    """Settle a record, and return all that changed. `applied` is what a person found out about a write."""
    if result is not None and not applied:
        raise Refused("--result goes with --applied.")

    def plan(record: AnyRecord, now: float) -> list[AnyRecord]:
        if isinstance(record, TurnRecord | IncidentRecord):
            if applied is not None:
                raise Refused(f"{record.id} is not a write or a job. Resolve it without --applied or --not-applied.")
            return [_close(record, now, force)]
        case = _Case.of(ledger, record, now)
        case.require_idle(force)
        if applied is None:
            return case.drop(record)
        if force and result is not None and case.write is not None and case.state is S.DONE and case.job is None:
            return [attrs.evolve(case.write, result=result)]
        return case.applied(result) if applied else case.not_applied()

    return _change(ledger, prefix, plan)


def retry(ledger: Ledger, prefix: str) -> list[Item]:
    """Make a dead or waiting job due now, given its id or its write's."""

    def plan(record: AnyRecord, now: float) -> list[AnyRecord]:
        if isinstance(record, TurnRecord | IncidentRecord):
            raise Refused(f"Only a deferred job can be retried, and {record.id} is none.")
        return _Case.of(ledger, record, now).retry()

    return _change(ledger, prefix, plan)


def _change(ledger: Ledger, prefix: str, plan: Callable[[AnyRecord, float], list[AnyRecord]]) -> list[Item]:
    while True:  # a worker got in between, so judge again what it has left
        now = ledger.now()
        changed = plan(find(ledger, prefix).record, now)
        if ledger.save(*changed) is not None:
            return [item(attrs.evolve(each, updated_at=now), now) for each in changed]


def _still_running(record: AnyRecord) -> Refused:
    return Refused(
        f"{record.id} may still be running, in process {(record.holder or '').split(':')[1]}. Wait until it has ended. "
        "If you are sure that it will do nothing more, pass --force."
    )


def _close(record: TurnRecord | IncidentRecord, now: float, force: bool) -> AnyRecord:
    if record.state in (TurnState.ENDED, IncidentState.RESOLVED):
        raise Refused(f"{record.id} is already {record.state}.")
    if isinstance(record, IncidentRecord):
        return attrs.evolve(record, state=IncidentState.RESOLVED, due_at=None)
    if is_alive(record.holder, record.lease_until, now) and not force:
        raise _still_running(record)
    return attrs.evolve(record, state=TurnState.ENDED, holder=None)


@attrs.frozen
class _Case:
    """A write, its job, or both."""

    write: WriteRecord | None
    job: JobRecord | None
    now: float

    @classmethod
    def of(cls, ledger: Ledger, record: WriteRecord | JobRecord, now: float) -> _Case:
        if isinstance(record, WriteRecord):
            write = look(ledger, record, lasting=True)[1]
            job = ledger.get(JobRecord, write.job or "")
            return cls(write, job if job and job.state not in (JobState.DONE, JobState.DROPPED) else None, now)
        if record.state in (JobState.DONE, JobState.DROPPED):
            raise Refused(f"The job {record.id} is already {record.state}.")
        found = ledger.get(WriteRecord, record.write_id or "")
        return cls(found if found and found.job == record.id else None, record, now)

    @property
    def state(self) -> S | None:
        """The write's, once nobody holds it."""
        return states.standing(self.write, 0, held=False) if self.write else None

    def require_idle(self, force: bool) -> None:
        write, job = self.write, self.job
        if not force and write and is_alive(write.holder, write.lease_until, self.now):
            raise _still_running(write)
        if not force and job and job.state is JobState.RUNNING and is_alive(job.holder, job.due_at or 0, self.now):
            raise _still_running(job)

    def require_certain(self) -> None:
        if self.write and (self.write.doubt or self.state is S.UNKNOWN):
            raise Refused(
                f"The write {self.write.id} may have taken effect. Check with the service, then resolve it with "
                "--applied or --not-applied."
            )

    def require_unsettled(self) -> None:
        if self.write and self.job is None and self.state not in (S.UNKNOWN, S.QUEUED, S.UNDO_FAILED):
            mend = " To replace its result, pass --applied --result JSON --force." if self.state is S.DONE else ""
            raise Refused(f"The write {self.write.id} is {self.state}, so there is nothing to settle.{mend}")

    def _taken(self) -> WriteRecord:
        """A person settles a write as a caller does, by holding it. Only what they leave is stored."""
        assert self.write is not None
        return states.move(self.write, S.RUNNING, via=None)

    def _queued(self) -> WriteRecord:
        return states.move(self._taken(), S.QUEUED, holder=None, doubt=False, ended_at=None)

    def applied(self, result: bytes | None) -> list[AnyRecord]:
        self.require_unsettled()
        changed: list[AnyRecord] = []
        if self.write is not None:
            if self.state in states.STANDING:
                result = result or self.write.result
                changed.append(states.move(self.write, S.DONE, holder=None, error_type=None, result=result))
            else:
                changed.append(states.done(self._taken(), result, self.now))
        return changed + ([jobs.closed(self.job, JobState.DONE, result, self.now)] if self.job else [])

    def not_applied(self) -> list[AnyRecord]:
        """The work is still owed: a waiting job goes on, and a dead one stays to be retried or dropped."""
        self.require_unsettled()
        if self.write is None:
            if self.job is not None and self.job.irreversible is not None:
                return [jobs.restarted(self.job, self.now) if self.job.state in jobs.OPEN else jobs.cleared(self.job)]
            raise Refused("This job holds no write. Run it with `degrade ledger retry`, or resolve it with no option.")
        if self.state is S.UNDO_FAILED:
            return [states.move(self.write, S.UNDONE, holder=None, error_type=None)]
        if self.state is S.DONE:
            raise Refused(f"The write {self.write.id} is done: its result came late. Resolve it with --applied.")
        if self.job is not None and self.job.state in jobs.OPEN:
            return [self._queued(), jobs.restarted(self.job, self.now)]
        return [states.freed(self._taken()), *([jobs.cleared(self.job)] if self.job else [])]

    def drop(self, named: AnyRecord) -> list[AnyRecord]:
        if named is not self.job or self.job is None:
            self.require_unsettled()
            raise Refused(f"Say what became of the write {named.id}: pass --applied or --not-applied.")
        self.require_certain()
        if self.write is not None and self.state is S.DONE:
            return self.applied(None)
        freed = [states.freed(self._taken())] if self.state is S.QUEUED else []
        return [*freed, jobs.closed(self.job, JobState.DROPPED, None, self.now)]

    def retry(self) -> list[AnyRecord]:
        if self.job is None:
            raise Refused("This write has no dead or waiting job. Only a deferred job can be retried.")
        if self.job.state is JobState.RUNNING:
            raise Refused(f"The job {self.job.id} is running. If its worker has died, another takes it by itself.")
        if self.job.write_id is not None and self.write is None:
            raise Refused(f"A later call has taken the key of job {self.job.id}. Resolve the job, to drop it.")
        self.require_certain()
        if self.job.irreversible is not None:
            raise Refused(
                f"The job {self.job.id} has started {self.job.irreversible}, which a retry would run again. Finish the "
                "work by hand and resolve it with --applied, or if none of it took effect, with --not-applied."
            )
        # A write that is done stays so, and its job only tells of the result.
        write = [self._queued()] if self.state in (S.FREE, S.QUEUED) else []
        return [*write, jobs.restarted(self.job, self.now)]
