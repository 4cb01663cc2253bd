"""Putting things right after a failed attempt, and saying what stands."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING

import attrs

from degrade.core.classify import classify
from degrade.core.errors import LedgerError, WriteConflict
from degrade.core.frames import Frame
from degrade.core.threads import LEDGER_IO, Result
from degrade.core.world import log, log_fault
from degrade.ledger.records import WriteState as S
from degrade.pipeline import doubt
from degrade.pipeline.outcome import Source
from degrade.pipeline.ports import Port
from degrade.pipeline.tool import DURABLE
from degrade.turns.attempt import Attempt, Entry
from degrade.turns.result import Effect, EffectState

if TYPE_CHECKING:
    from degrade.pipeline.write import WriteCall
    from degrade.turns.journal import Journal

IN_FLIGHT_SECONDS = 5.0
UNDO_SECONDS = 10.0
LEAST_SECONDS = 1.0
"""What each `undo` and `confirm` gets when the turn's deadline has left less."""

_EFFECTS = {
    S.DONE: EffectState.DONE,
    S.UNDONE: EffectState.UNDONE,
    S.UNDOING: EffectState.UNDO_FAILED,
    S.UNDO_FAILED: EffectState.UNDO_FAILED,
    S.QUEUED: EffectState.QUEUED,
    S.RUNNING: EffectState.UNKNOWN,
    S.UNKNOWN: EffectState.UNKNOWN,
}


async def roll_back(attempt: Attempt, port: Port, time_left: float | None) -> None:
    """The attempt is sealed already. Half of `time_left` at most goes on waiting."""
    entries, spare = list(attempt.entries), IN_FLIGHT_SECONDS if time_left is None else time_left / 2
    give_up = time.monotonic() + min(IN_FLIGHT_SECONDS, spare)
    while any(entry.call.in_flight() for entry in entries) and time.monotonic() < give_up:
        await port.pause(0.005)
    limit = UNDO_SECONDS if time_left is None else max(LEAST_SECONDS, min(UNDO_SECONDS, spare))
    for entry in entries:
        if entry.call.performed and entry.call.finished and entry.call.claim.state is S.UNKNOWN:
            await _confirm(entry.call, port, limit)
    floor = max([attempt.floor, *(entry.ended for entry in entries if _is_final(entry.call))])
    for entry in sorted(entries, key=lambda each: each.ended, reverse=True):
        if entry.started > floor and _is_undoable(entry) and not _given_to_a_sibling(entry, attempt):
            await _undo(entry, port, limit)


def _is_final(call: WriteCall) -> bool:
    """A point of no return: what it sent, or will send, may name any write before it."""
    if not call.performed or call.delegate is not None:
        return False
    return call.claim.state is S.QUEUED or (call.tool.irreversible is not None and call.took_it())


def _is_undoable(entry: Entry) -> bool:
    call, policy = entry.call, entry.call.tool.idempotent
    if not (call.performed and call.finished and policy and policy.undo) or entry.undo_failed:
        return False
    if call.delegate is not None and call.delegate.took_it():
        return False  # the alternative's own undo takes both back
    # A write made inside another is part of it, and stays if that one does.
    enclosing = call.parent.write
    return call.claim.state is S.DONE and (enclosing is None or not enclosing.took_it())


def _given_to_a_sibling(entry: Entry, attempt: Attempt) -> bool:
    """Turns that run side by side inside one turn are one caller to the ledger, but each needs what it was given."""
    outermost, record_id = attempt, entry.call.claim.wanted.id
    while outermost.outer is not None:
        outermost = outermost.outer
    return outermost is not attempt and any(
        other.call.claim.wanted.id == record_id and not other.call.performed and other not in attempt.entries
        for other in list(outermost.entries)
        if other.ended > entry.started
    )


async def _confirm(call: WriteCall, port: Port, limit: float) -> None:
    unsettled = await doubt.inquire(call, port, limit)
    if call.has_value:
        call.kept = call.value
        await port.io(functools.partial(call.claim.complete, call.value))
    elif unsettled is not None and unsettled <= 0:
        await port.io(functools.partial(call.claim.release, S.FREE))


async def _undo(entry: Entry, port: Port, limit: float) -> None:
    call = entry.call
    assert call.tool.idempotent is not None
    calls = [call]
    while calls[0].covering is not None:
        calls.insert(0, calls[0].covering)

    def begin() -> bool:
        for at, each in enumerate(calls):
            if not each.claim.begin_undo():
                for begun in calls[:at]:
                    begun.claim.end_undo(S.DONE)
                return False
        return True

    def end(result: Result) -> None:
        error = result[1]
        entry.undo_failed = error is not None
        for each in calls:
            each.claim.end_undo(
                S.UNDONE if error is None else S.UNDO_FAILED, None if error is None else type(error).__name__
            )

    try:
        if not await port.io(begin):
            return
    except LedgerError as error:
        log.error("%s was not undone. %s", call.tool.name, error)
        entry.undo_failed = True
        return
    picker, frame = call.tool.picker(call.tool.idempotent.undo, 1), call.aside()
    if frame.origin is not None:  # each undo is a turn of its own, or a second one would pass for a repeat
        frame.origin = attrs.evolve(frame.origin, turn=call.claim.record.request_id)
    args, kwargs = picker.arguments(call.arguments, call.claim.late[0] if call.claim.late else call.kept)
    result = await port.callback(frame, picker.bound(call.arguments), args, kwargs, limit)
    if result[1] is None and (stale := _replayed_earlier(frame, call)) is not None:
        result = None, WriteConflict(f"The undo of {call.tool.name} did nothing: {stale} had its key already.")
    if result[1] is not None:
        log_fault(f"the undo of {call.tool.name}", result[1])
        call.parent.turn.note(classify(result[1], tool=call.tool.name))
    if frame.straggler is None:
        await port.io(functools.partial(end, result))
    else:  # the record stays taken until the undo has really ended
        entry.undo_failed = True
        frame.straggler.then(lambda late: LEDGER_IO.submit(functools.partial(end, late)))


def _replayed_earlier(frame: Frame, call: WriteCall) -> str | None:
    """A write in the undo that was only a replay of one from before the write that it should take back."""
    for inner in list(frame.beneath.degraded.values()) if frame.beneath else ():
        replayed = inner.source is Source.REPLAY and inner.tool.claims
        if replayed and inner.claim.record.created_at <= call.claim.record.created_at:
            return str(inner.tool.name)
    return None


async def refresh(entries: list[Entry], port: Port) -> None:
    """Learn whether a job, a late body or a person has settled a write meanwhile."""
    for entry in list(entries):
        claim = entry.call.claim
        if entry.call.finished and claim.conflict is None and claim.state in (S.UNKNOWN, S.QUEUED, S.RUNNING):
            try:
                await port.io(claim.refresh)
            except LedgerError:
                return


def effects(entries: list[Entry], journal: Journal) -> tuple[Effect, ...]:
    """Each write once, however often it was replayed."""
    found: dict[tuple[str, str], Effect] = {}
    for state, record in (pair for pair in journal.earlier if pair[1].via is None):
        found[record.id, record.request_id] = Effect(
            tool_name(record.tool), _EFFECTS[state], record.id, record.session is not None
        )
    performed = set()
    for entry in list(entries):
        call, record = entry.call, entry.call.claim.record
        key = (record.id, record.request_id) if record.via is None else None
        if key is None and call.delegate is None and not any(e.call.claim.record.id == record.via for e in entries):
            key = record.id, record.request_id  # a replay of what an alternative did in another turn
        if key is None or call.claim.conflict is not None or (key in performed and not call.performed):
            continue
        if call.claim.state not in _EFFECTS:
            found.pop(key, None)
            continue
        effect = EffectState.UNDO_FAILED if entry.undo_failed else _EFFECTS[call.claim.state]
        found[key] = Effect(call.tool.name, effect, record.id, call.tool.irreversible is not None)
        if call.performed:
            performed.add(key)
    return tuple(found.values())


def tool_name(identity: str) -> str:
    tool = DURABLE.get(identity)
    return identity.rpartition(".")[2] if tool is None else tool.name
