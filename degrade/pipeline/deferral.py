"""Putting a call into the ledger as a job."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import attrs
import msgspec

from degrade.core.errors import Deferred, LedgerError
from degrade.core.events import Step
from degrade.core.failure import Failure
from degrade.core.frames import Origin, user
from degrade.core.values import digest
from degrade.core.world import World, log
from degrade.later import jobs
from degrade.ledger import codec
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import JobRecord, JobState, WriteState
from degrade.ledger.store import Ledger
from degrade.pipeline.jobs import stored_arguments, watch_alerts, worker_of
from degrade.pipeline.tool import Tool
from degrade.pipeline.write import WriteCall

if TYPE_CHECKING:
    from degrade.pipeline.call import Call


def resume(tool: Tool, world: World) -> None:
    """On a tool's first call, pick up the jobs and alerts that an earlier run left. Does not block."""
    watch_alerts(world, tool)
    if tool.defer is not None:
        _note_loop(tool, world)
        worker_of(world).wake()


def _note_loop(tool: Tool, world: World) -> None:
    if tool.is_async:
        import asyncio

        tool.prepare(world).loop = asyncio.get_running_loop()


def store_arguments(call: Call) -> bytes | str:
    """Encoded before the body can change them. Defaults that cannot be stored are the worker's to fill in."""
    parameters = call.tool.parameters
    named, declared = call.named(), parameters.signature.parameters
    worker_of(call.world).check_queue()
    _note_loop(call.tool, call.world)
    given = {}
    for name in parameters.names:
        value, parameter = named[name], declared[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            value = list(value)
        if value is not parameter.default or isinstance(value, str | int | float | None):
            given[name] = value
    try:
        return codec.encode_arguments(given, parameters.hints)
    except codec.Unstorable as why:
        return str(why)


async def enqueue(call: Call, failure: Failure) -> Deferred | None:
    try:
        if not isinstance(call.stored, bytes):
            raise codec.Unstorable(call.stored)
        job = await call.port.io(functools.partial(_enqueue, call, failure))
    except (codec.Unstorable, LedgerError) as why:
        log.warning("%s cannot be deferred: %s", call.tool.name, why)
        call.skipped += (f"No deferral: {why}.",)
        return None
    call.emit(Step.JOB_CHANGED, state=job.state, record=job.id, attempt=job.attempts)
    return Deferred(f"{call.tool.name} is queued as job {job.id}, and will run later.", job.id)


def _place(ledger: Ledger, job_id: str) -> tuple[str, JobRecord | None]:
    """An equal call's open job, or else a place for a new one. An ended job stays while somebody must hear of it."""
    spare = None
    while (found := ledger.get(JobRecord, job_id)) is not None:
        if found.state in jobs.OPEN:
            return job_id, found
        if found.due_at is None and found.irreversible is None:
            spare = spare or found
        job_id = digest(("after", job_id))
    return spare.id if spare else job_id, spare


def _enqueue(call: Call, failure: Failure) -> JobRecord:
    tool, policy, ledger = call.tool, call.tool.defer, ledger_of(call.world)
    assert policy is not None and isinstance(call.stored, bytes)
    claim = call.claim if isinstance(call, WriteCall) else None
    named: dict[str, Any] = tool.parameters.named(*stored_arguments(tool, call.stored))
    owner = (policy.scope and user(tool.picker(policy.scope)(named))) or call.parent.owner()
    same = claim.record.request_id if claim else (owner, [named[name] for name in tool.parameters.data])
    first_id = digest(("job", tool.identity, same))
    hint = max(each.retry_after or 0.0 for each in (failure, *call.failures[-1:]))
    while True:
        now, (job_id, found) = ledger.now(), _place(ledger, first_id)
        if found is not None and found.state in jobs.OPEN:
            if claim is None:
                return found
            job = found
        else:
            due_at = now + min(policy.give_up_after, max(hint, jobs.backoff(0)))
            job = JobRecord(
                id=job_id,
                tool=tool.identity,
                state=JobState.PENDING,
                created_at=now,
                updated_at=now,
                stamp=found.stamp if found else None,
                due_at=due_at,
                not_before=min(due_at, now + hint),
                give_up_at=now + policy.give_up_after,
                arguments=call.stored,
                write_id=claim.record.id if claim else None,
                owner=owner,
                origin=msgspec.json.encode(attrs.evolve(call.parent.origin or Origin(None), owner=owner)).decode(),
                error_type=type(failure.error).__name__,
            )
        if claim is not None:
            claim.release(WriteState.QUEUED, job.error_type, job)
        elif ledger.save(job) is None:
            continue
        worker_of(call.world).wake(job)
        return job
