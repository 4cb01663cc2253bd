"""One caller's hold on one write's record. Its methods block on the ledger, and any thread may call them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from degrade.core.errors import LedgerError
from degrade.core.threads import LEDGER_IO, Result, Running
from degrade.core.world import log
from degrade.ledger.holders import HEARTBEAT, is_alive, new_holder
from degrade.ledger.records import JobRecord, WriteRecord
from degrade.ledger.records import WriteState as S
from degrade.ledger.store import Ledger
from degrade.writes import states

if TYPE_CHECKING:
    from degrade.ledger.records import WriteState


def look(ledger: Ledger, record: WriteRecord, lasting: bool = False) -> tuple[S, WriteRecord]:
    """What a record means now, and the record that says so: an alternative's, if one was handed the write."""
    now = ledger.now()
    state = states.standing(record, 0 if lasting else now, is_alive(record.holder, record.lease_until, now))
    if state is not S.DELEGATED:
        return state, record
    delegate = ledger.get(WriteRecord, record.via or "")
    if delegate is None or delegate.via == record.id:
        return S.FREE, record
    state, truth = look(ledger, delegate, lasting=True)  # the alternative's ttl is not this key's
    return (S.FREE, record) if state in states.TAKEABLE else (state, truth)


class Claim:
    def __init__(
        self,
        ledger: Ledger,
        wanted: WriteRecord,
        lease: float,
        encode: Callable[[Any], bytes | None],
        changed: Callable[[WriteRecord], None],
    ) -> None:
        self.ledger: Ledger = ledger
        self.wanted: WriteRecord = wanted
        self.lease: float = lease
        self._encode, self._changed = encode, changed
        self.record: WriteRecord = wanted
        """The record as we last saw or left it."""
        self.state: WriteState = S.FREE
        self.held: bool = False
        """From `take` until `release`."""
        self.doubt: bool = False
        self.ended_at: float | None = None
        self.stragglers: int = 0
        """Bodies that ran past their time limit, and have not ended."""
        self.late: tuple[Any] | None = None
        """A straggler's result."""
        self.conflict: str | None = None
        self._holder = new_holder()
        self._unsaved = False
        self._lock = threading.RLock()

    def take(self, *, resend: bool, confirm: bool, job: str | None, undoable: bool) -> None:
        """Hold the record if this caller may run or settle the write. Else learn its `state`, or a `conflict`."""
        ledger = self.ledger
        while True:
            found, now = ledger.get(WriteRecord, self.wanted.id), ledger.now()
            if found is not None:
                self.state, self.record = look(ledger, found)
                if self.state not in states.TAKEABLE:
                    self.conflict = states.difference(found, self.wanted)
                    if self.conflict is not None:
                        return
                    if self.state in states.STANDING:
                        if self._given(found, undoable):
                            return
                        continue
                    ours = self.state is S.QUEUED and job is not None and found.job == job
                    in_doubt = self.state is S.UNKNOWN and (resend or confirm)
                    busy = is_alive(found.holder, found.lease_until, now)
                    if self.record is not found or not (ours or in_doubt) or (busy and not resend):
                        return
            mine = attrs.evolve(self.wanted, holder=self._holder, lease_until=now + self.lease, created_at=now)
            if found is not None:
                mine = states.taken(found, self.state, mine, now, is_alive(found.holder, found.lease_until, now))
            if (saved := ledger.save(mine)) is not None:
                self.held, self.doubt, self.ended_at = True, saved.doubt, saved.ended_at
                HEARTBEAT.keep(self._holder, self._renew, self.lease)
                self._adopt(saved)
                return

    def _given(self, found: WriteRecord, undoable: bool) -> bool:
        """Before another turn gets the result, make sure that the turn that wrote it cannot undo it."""
        record = self.record
        if record.given or record.turn in (None, self.wanted.turn) or record.state is not S.DONE:
            return True
        return not (undoable or found.via) or self.ledger.save(attrs.evolve(record, given=True)) is not None

    def suspect(self, straggler: Running | None) -> None:
        """An attempt failed with no evidence that it had no effect. Does not block."""
        self.doubt, self.ended_at = True, None
        if straggler is not None:
            self.stragglers += 1
            straggler.then(lambda result: LEDGER_IO.submit(lambda: self._straggler_ended(result)))

    def unsettled(self, settle: float) -> float:
        """The seconds until "nothing found" would count."""
        if self.stragglers or self.late:
            return max(settle, 0.05)
        now = self.ledger.now()
        if self.ended_at is None:
            self.ended_at = now
        return self.ended_at + settle - now

    def delegate(self, to: str) -> None:
        """Point at an alternative's record before it runs, so that a crash cannot lose the link."""
        with self._lock:
            saved = self.ledger.save(states.move(self.record, S.RUNNING, via=to, doubt=False))
            if saved is None:
                raise LedgerError("The write's record was changed by somebody else, so no alternative ran.")
            self.record = saved

    def complete(self, value: Any) -> None:
        with self._lock:
            self.held = False
            self._store(lambda now: states.done(self.record, self._encode(value), now))

    def release(self, state: S, error_type: str | None = None, job: JobRecord | None = None) -> None:
        """End the claim with no result. With a `job`, both are stored or `LedgerError` is raised."""
        with self._lock:
            if self.late is not None:
                return self.complete(*self.late)

            def released(now: float) -> WriteRecord:
                if state is S.FREE:
                    return attrs.evolve(states.freed(self.record), error_type=error_type)
                if state is S.DONE:
                    return states.done(self.record, None, now)
                return states.move(
                    self.record,
                    state,
                    holder=self._holder if self.stragglers else None,
                    lease_until=now + self.lease,
                    doubt=self.doubt,
                    ended_at=(self.ended_at or now) if self.doubt else None,
                    error_type=error_type,
                    job=job.id if job else self.record.job,
                    via=self.record.via if state is S.DELEGATED else None,
                )

            if job is None:
                self._store(released)
            elif (saved := self.ledger.save(released(self.ledger.now()), job)) is not None:
                self._adopt(saved)
            else:
                raise LedgerError("The write's record or its job was changed by somebody else.")
            self.held = False

    def _straggler_ended(self, result: Result) -> None:
        value, error = result
        with self._lock:
            if error is None:
                self.late = (value,)
            self.stragglers -= 1
            if self.held or self.record.holder != self._holder:
                return
            if error is None:
                self.complete(value)
            elif not self.stragglers:
                self._store(lambda now: states.move(self.record, self.record.state, holder=None, ended_at=now))

    def refresh(self) -> None:
        """Learn what others have made of a write that was left unsettled."""
        with self._lock:
            if not (self.held or self._unsaved) and (found := self.ledger.get(WriteRecord, self.wanted.id)):
                self.state, self.record = look(self.ledger, found)

    def begin_undo(self) -> bool:
        """False if the result has been given to somebody else, or the record is no longer our write's."""

        def undoing(record: WriteRecord) -> WriteRecord | None:
            if record.state is not S.DONE or record.given or record.request_id != self.record.request_id:
                return None
            until = self.ledger.now() + self.lease
            return states.move(record, S.UNDOING, holder=self._holder, lease_until=until)

        with self._lock:
            if self._unsaved:
                self._flush()
            if (saved := self.ledger.amend(WriteRecord, self.wanted.id, undoing)) is not None:
                HEARTBEAT.keep(self._holder, self._renew, self.lease)
                self._adopt(saved)
            return saved is not None

    def end_undo(self, state: S, error_type: str | None = None) -> None:
        with self._lock:
            self._store(lambda _: states.move(self.record, state, holder=None, error_type=error_type))

    def _store(self, change: Callable[[float], WriteRecord]) -> None:
        """Record what has happened. If the ledger fails, the key stays taken and the heartbeat tries again."""
        try:
            now = self.ledger.now()
        except LedgerError:
            now = self.record.updated_at
        self.record = change(now)
        self.state, self._unsaved = self.record.state, True
        try:
            self._flush()
        except LedgerError as error:
            log.error("%s: its write could not be recorded as %s yet. %s", self.record.tool, self.state, error)

    def _flush(self) -> None:
        saved = self.ledger.save(self.record)
        self._unsaved = False
        if saved is not None:
            self._adopt(saved)
        else:  # a newer record stands
            self.record = attrs.evolve(self.record, holder=None)
            HEARTBEAT.drop(self._holder)

    def _adopt(self, saved: WriteRecord) -> None:
        self.record, self.state = saved, saved.state
        if saved.holder != self._holder:
            HEARTBEAT.drop(self._holder)
        self._changed(saved)

    def _renew(self) -> None:
        if self.ledger.closed:
            HEARTBEAT.drop(self._holder)
        elif self._unsaved:
            with self._lock:
                if self._unsaved:
                    self._flush()
        else:
            self.ledger.renew(WriteRecord, self.wanted.id, self._holder, self.lease)
