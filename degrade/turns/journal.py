"""What the ledger knows of a turn: its writes in earlier runs, and who is running it now.

A turn gets a record at its first write. Holding that record keeps a second worker, given the same turn, from
sending the same message in other words.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

import attrs
import msgspec

from degrade.core.errors import LedgerError
from degrade.core.frames import Origin
from degrade.core.world import World, log
from degrade.ledger.holders import HEARTBEAT, is_alive, new_holder
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import TurnRecord, TurnState, WriteRecord, WriteState
from degrade.writes import states
from degrade.writes.claims import look

if TYPE_CHECKING:
    from degrade.ledger.store import Ledger
    from degrade.pipeline.write import WriteCall

SESSION_NOTES = 10


def _state(call: WriteCall) -> WriteState:
    return _state(call.delegate) if call.delegate and call.claim.state is WriteState.DELEGATED else call.claim.state


class Journal:
    """Methods that say so block on the ledger. Turns that run inside this one share it."""

    def __init__(self, world: World, origin: Origin, name: str) -> None:
        assert origin.turn is not None
        self.world: World = world
        self.origin: Origin = origin
        self.name: str = name
        self.id: str = origin.turn
        self.ledger: Ledger = ledger_of(world)
        self.earlier: list[tuple[WriteState, WriteRecord]] = []
        """This turn's writes from before a pause or a crash."""
        self.session: list[tuple[WriteState, WriteRecord]] = []
        """The irreversible writes of the session's other turns."""
        self.keyless: list[WriteCall] = []
        self.barred: set[str] = set()
        self.notices: list[str] = []
        """Owed for the results that the turn was given before a pause."""
        self.record: TurnRecord | None = None
        self.closed: bool = False
        self._lock = threading.Lock()

    def load(self) -> None:
        """Blocks."""
        if not self.ledger.exists():
            return
        where = "session = ? AND turn <> ? ORDER BY created_at DESC LIMIT ?"
        found = self.ledger.select(WriteRecord, where, self.origin.session, self.id, SESSION_NOTES)
        self.session = self._standing([record for record in found[::-1] if record.via is None])
        record = self.ledger.get(TurnRecord, self.id)
        if record is not None and (record.state is TurnState.ENDED or not self.open()):
            self._recall(record)

    def _standing(self, records: list[WriteRecord]) -> list[tuple[WriteState, WriteRecord]]:
        pairs = [(look(self.ledger, record, lasting=True)[0], record) for record in records]
        return [pair for pair in pairs if pair[0] is not WriteState.FREE]

    def _recall(self, record: TurnRecord) -> None:
        self.earlier = self._standing(self.ledger.select(WriteRecord, "turn = ? ORDER BY created_at", self.id))
        self.barred.update(record.barred.splitlines())
        self.notices = msgspec.json.decode(record.notices, type=list[str])
        if record.state is not TurnState.PAUSED:  # it crashed or answered, so a new call would be a rewording
            self.bar()

    def open(self) -> bool:
        """Take the turn's record, or return False while another run has it. Blocks."""
        with self._lock:
            while self.record is None and not self.closed:
                found, now, lease = (
                    self.ledger.get(TurnRecord, self.id),
                    self.ledger.now(),
                    self.world.settings.lease,
                )
                if found is not None:
                    if is_alive(found.holder, found.lease_until, now):
                        return False
                    self._recall(found)
                holder = new_holder()
                self.record = self.ledger.save(
                    TurnRecord(
                        id=self.id,
                        tool=self.name,
                        state=TurnState.RUNNING,
                        turn_id=ascii(self.origin.turn_id)[1:-1][:200],
                        created_at=found.created_at if found else now,
                        updated_at=now,
                        holder=holder,
                        lease_until=now + lease,
                        stamp=found.stamp if found else None,
                        notices=found.notices if found else "[]",
                    )
                )
                if self.record is not None:
                    HEARTBEAT.keep(holder, functools.partial(self._renew, holder, lease), lease)
            return True

    def keep(self, notices: Collection[str]) -> None:
        """Have notices outlast a pause. Blocks."""
        self.open()
        self.notices = list(dict.fromkeys([*self.notices, *notices]))

    def _renew(self, holder: str, lease: float) -> None:
        if self.ledger.closed:
            HEARTBEAT.drop(holder)
        elif self.closed:
            self._save_end()
        else:
            self.ledger.renew(TurnRecord, self.id, holder, lease)

    def close_unused(self) -> bool:
        """Close it without blocking, if it has no record and is not getting one."""
        if not self._lock.acquire(blocking=False):
            return False
        self.closed = self.closed or self.record is None
        self._lock.release()
        return self.closed

    def close(self, paused: bool) -> None:
        """Blocks. If the ledger fails, the heartbeat tries again."""
        with self._lock:
            self._end = TurnState.PAUSED if paused else TurnState.ENDED
            self.closed = True
        try:
            self._save_end()
        except LedgerError as error:
            log.error("%s: the end of its turn could not be recorded yet. %s", self.name, error)

    def _save_end(self) -> None:
        if self.record is not None and self.record.holder is not None:
            notices = msgspec.json.encode(self.notices if self._end is TurnState.PAUSED else []).decode()
            ended = attrs.evolve(self.record, state=self._end, holder=None, notices=notices)
            self.ledger.save(attrs.evolve(ended, barred="\n".join(self.barred)))
            HEARTBEAT.drop(self.record.holder)

    def _keyless_runs(self, among: Collection[WriteCall] | None = None) -> list[tuple[str, str, WriteState]]:
        """Each keyless write that has happened or may have: its tool, its id and its state."""
        runs = [(record.tool, record.id, state) for state, record in self.earlier if not record.key and among is None]
        calls = [call for call in list(self.keyless) if among is None or call in among]
        runs += [(self.name_of(call), call.claim.wanted.id, _state(call)) for call in calls]
        return [run for run in runs if run[2] not in states.TAKEABLE]

    def bar(self, among: Collection[WriteCall] | None = None) -> None:
        """What made these calls, or all of them, has failed: their keyless tools may not run with other arguments."""
        self.barred.update(tool for tool, _, _ in self._keyless_runs(among))

    def is_guest(self, call: WriteCall) -> bool:
        """Whether it is a write of another user's turn, which this one has run."""
        return call.claim.wanted.turn != self.id

    def name_of(self, call: WriteCall) -> str:
        """What a bar is on: the tool, and for a guest its user."""
        return f"{call.tool.identity} {call.claim.wanted.owner}" if self.is_guest(call) else call.tool.identity

    def forbids(self, call: WriteCall) -> bool:
        name, wanted, among = self.name_of(call), call.claim.wanted, None
        if self.is_guest(call):  # its own turn's calls are for its own journal to judge
            among = {other for other in list(self.keyless) if other.claim.wanted.turn != wanted.turn}
        runs = [run for run in self._keyless_runs(among) if run[0] == name]
        if any(record_id == wanted.id for _, record_id, _ in runs):
            return False  # an identical call, which replays
        return bool(runs) and (name in self.barred or any(run[2] is WriteState.UNKNOWN for run in runs))
