"""The life of a deferred job, with no I/O."""

from __future__ import annotations

from typing import Any

import attrs

from degrade.ledger.records import JobRecord
from degrade.ledger.records import JobState as S

MOVES: dict[S, frozenset[S]] = {
    S.PENDING: frozenset({S.RUNNING, S.PENDING, S.DONE, S.DROPPED}),
    S.RUNNING: frozenset({S.RUNNING, S.PENDING, S.DONE, S.DEAD, S.DROPPED}),  # to itself on a new lease
    S.DONE: frozenset({S.DONE}),
    S.DEAD: frozenset({S.DEAD, S.PENDING, S.DONE, S.DROPPED}),
    S.DROPPED: frozenset({S.DROPPED}),
}

OPEN = frozenset({S.PENDING, S.RUNNING})
MAX_BACKOFF = 3600.0
MAX_NOTIFICATIONS = 10


@attrs.frozen
class Verdict:
    """How one try at a job went."""

    state: S
    result: bytes | None = None
    error_type: str | None = None
    retry_after: float | None = None
    ran: bool = True
    """False when the body never started, which does not use up an attempt."""
    notice: str | None = None
    age: float | None = None
    irreversible: str | None = None
    subject: str | None = None


def backoff(failures: int) -> float:
    """1 s, 3 s, 9 s and so on, up to an hour. Ten attempts span about two hours."""
    return min(MAX_BACKOFF, 3.0 ** min(failures, 10))


def move(job: JobRecord, state: S, /, **changes: Any) -> JobRecord:
    if state not in MOVES[job.state]:
        raise ValueError(f"A job cannot go from {job.state} to {state}.")
    return attrs.evolve(job, state=state, **changes)


def leased(job: JobRecord, holder: str, until: float) -> JobRecord:
    """An attempt is counted before it starts, so that a job that kills its worker does not run for ever."""
    if job.state in OPEN:
        return move(job, S.RUNNING, holder=holder, due_at=until, attempts=job.attempts + 1)
    return move(job, job.state, holder=holder, due_at=until)


def judged(job: JobRecord, verdict: Verdict, now: float, lease: float) -> JobRecord:
    attempts = job.attempts - (not verdict.ran)
    job = attrs.evolve(
        job,
        attempts=attempts,
        error_type=verdict.error_type,
        irreversible=verdict.irreversible,
        subject=verdict.subject,
    )
    if verdict.state is not S.PENDING:  # the worker keeps it until it has told of the outcome
        return move(
            job, verdict.state, result=verdict.result, notice=verdict.notice, age=verdict.age, due_at=now + lease
        )
    not_before = now + (verdict.retry_after or 0.0)
    due_at = min(job.give_up_at, max(not_before, now + backoff(attempts if verdict.ran else 0)))
    return move(job, S.PENDING, holder=None, not_before=min(not_before, due_at), due_at=due_at)


def cleared(job: JobRecord) -> JobRecord:
    """A person has looked into it, so what its last try left to be said no longer holds."""
    return attrs.evolve(job, notice=None, age=None, irreversible=None, subject=None)


def restarted(job: JobRecord, now: float) -> JobRecord:
    """A person wants it run now. A dead job gets its attempts and its time again."""
    if job.state is S.DEAD:
        job = attrs.evolve(job, attempts=0, created_at=now, give_up_at=now + job.give_up_at - job.created_at)
    return move(cleared(job), S.PENDING, holder=None, due_at=now, not_before=now, notifications=0)


def closed(job: JobRecord, state: S, result: bytes | None, now: float) -> JobRecord:
    """A person has ended it. `notify` is owed the news, unless it has heard of the failure already."""
    told = state is S.DROPPED and job.state is S.DEAD and job.due_at is None
    due_at = None if told else now
    return move(cleared(job), state, holder=None, result=result, due_at=due_at, not_before=now, notifications=0)


def notified(job: JobRecord, heard: bool, now: float) -> JobRecord:
    tries = job.notifications + 1
    due_at = None if heard or tries >= MAX_NOTIFICATIONS else now + backoff(tries)
    return move(job, job.state, holder=None, notifications=tries, due_at=due_at)
