"""The life of a write's record, with no I/O.

Invariants:
- A body runs only while its caller holds the record as RUNNING.
- A record in doubt is freed only by a confirmation that counts, or by a person.
- Only a record that is done can expire.
"""

from __future__ import annotations

from typing import Any

import attrs

from degrade.ledger.records import WriteRecord
from degrade.ledger.records import WriteState as S

MOVES: dict[S, frozenset[S]] = {
    S.FREE: frozenset({S.RUNNING}),
    S.RUNNING: frozenset({S.RUNNING, S.DONE, S.FREE, S.UNKNOWN, S.QUEUED, S.DELEGATED}),
    S.UNKNOWN: frozenset({S.UNKNOWN, S.RUNNING, S.DONE, S.FREE}),
    S.QUEUED: frozenset({S.QUEUED, S.RUNNING, S.DONE, S.FREE, S.UNKNOWN}),
    S.DELEGATED: frozenset({S.RUNNING, S.DONE, S.FREE}),
    S.DONE: frozenset({S.DONE, S.UNDOING, S.RUNNING}),
    S.UNDOING: frozenset({S.UNDONE, S.UNDO_FAILED, S.DONE}),
    S.UNDO_FAILED: frozenset({S.UNDONE, S.DONE, S.UNDO_FAILED}),
    S.UNDONE: frozenset({S.RUNNING}),
}

TAKEABLE = frozenset({S.FREE, S.UNDONE})
STANDING = frozenset({S.DONE, S.UNDO_FAILED})


def move(record: WriteRecord, state: S, /, **changes: Any) -> WriteRecord:
    if state not in MOVES[record.state]:
        raise ValueError(f"A write cannot go from {record.state} to {state}.")
    return attrs.evolve(record, state=state, **changes)


def done(record: WriteRecord, result: bytes | None, now: float) -> WriteRecord:
    expires_at = None if record.ttl is None else now + record.ttl
    return move(record, S.DONE, result=result, doubt=False, holder=None, ended_at=now, expires_at=expires_at)


def freed(record: WriteRecord) -> WriteRecord:
    return move(record, S.FREE, doubt=False, holder=None, ended_at=None, via=None)


def standing(record: WriteRecord, now: float, held: bool) -> S:
    """What a stored state means now. `held` says whether the record's holder is still alive."""
    if record.state is S.DONE and record.expires_at is not None and record.expires_at <= now:
        return S.FREE
    if record.state is S.RUNNING and not held:
        return S.UNKNOWN if record.via is None else S.DELEGATED
    if record.state is S.UNDOING and not held:
        return S.UNDO_FAILED
    return record.state


def taken(found: WriteRecord, state: S, wanted: WriteRecord, now: float, held: bool) -> WriteRecord:
    """The record once the caller who `wanted` it has it. `state` is what `found` stands for."""
    if state in TAKEABLE:
        # A service may remember a refusal under its request id, so other arguments need another id.
        same = found.state is S.FREE and (found.fingerprint, found.owner) == (
            wanted.fingerprint,
            wanted.owner,
        )
        return attrs.evolve(wanted, stamp=found.stamp, request_id=found.request_id if same else wanted.request_id)
    doubt = found.doubt or state is S.UNKNOWN
    # A holder that is gone stopped at the end of its lease, if not before.
    ended_at = found.ended_at if found.holder is None else now if held else min(now, found.lease_until)
    return move(
        found,
        S.RUNNING,
        holder=wanted.holder,
        lease_until=wanted.lease_until,
        doubt=doubt,
        ended_at=ended_at if doubt else None,
        given=found.given or found.turn != wanted.turn,
    )


def difference(found: WriteRecord, wanted: WriteRecord) -> str | None:
    """How a repeat differs from the write that has its key. Arguments that only one of them has do not count."""
    if found.owner != wanted.owner:
        return "for another owner"
    if found.fingerprint == wanted.fingerprint:
        return None
    before, now = (dict(word.split("=") for word in each.fingerprint.split()) for each in (found, wanted))
    changed = [name for name, value in now.items() if before.get(name, value) != value]
    return f"with a different {', '.join(changed)}" if changed else None
