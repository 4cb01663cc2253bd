"""Recording incidents, and delivering their alerts off the call path until they arrive."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import attrs

from degrade.core.errors import LedgerError
from degrade.core.events import Step
from degrade.core.failure import Kind
from degrade.core.policies import Alerter
from degrade.core.threads import Duty, Forkable
from degrade.core.values import digest
from degrade.core.world import World, log, log_fault, new_id
from degrade.later import alerts
from degrade.later.alerts import Incident
from degrade.later.bounds import bounded
from degrade.later.jobs import backoff
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import IncidentRecord, IncidentState
from degrade.ledger.store import Ledger

STORM_GAP_SECONDS = 900.0
"""A failure this long after the last one starts a new incident."""
QUIET_SECONDS = 300.0
"""The least time between two alerts of one incident."""
MAX_RETRY_WAIT = 300.0
LEDGER_RETRY_SECONDS = 30.0
EXIT_GRACE_SECONDS = 3.0
APPRISE_EXIT_GRACE_SECONDS = 10.0
"""Longer, as Apprise may have to load its plugins first, and has time limits of its own."""

Change: TypeAlias = Callable[[IncidentRecord], IncidentRecord | None]


class Incidents(Forkable):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.routes: dict[str, tuple[str, Alerter | None]] = {}
        """By identity, the name and the `to=` of each tool whose alerts this process delivers."""
        self._duty = Duty("degrade-alerts", self.deliver_due)
        if world.background:
            atexit.register(self._at_exit)

    def reset(self) -> None:
        super().reset()
        self._unrecorded: dict[str, IncidentRecord] = {}
        """By tool, an incident that the ledger could not take. It is counted and delivered from memory."""

    def watch(self, routes: dict[str, tuple[str, Alerter | None]]) -> None:
        """Deliver these tools' alerts, those left by an earlier run too."""
        self.routes.update(routes)
        if self._uses_apprise():
            with suppress(RuntimeError):  # Apprise needs this module, which refuses to load once the exit has begun
                import concurrent.futures.thread  # noqa: F401
        if self.world.background:
            self._duty.wake()

    def _uses_apprise(self) -> bool:
        return any(isinstance(to or self.world.settings.alerter, str) for _, to in list(self.routes.values()))

    def _at_exit(self) -> None:
        self._duty.resting.wait(APPRISE_EXIT_GRACE_SECONDS if self._uses_apprise() else EXIT_GRACE_SECONDS)

    def report(
        self,
        tool: str,
        name: str,
        to: Alerter | None,
        kind: Kind,
        error_type: str,
        reason: str,
        subject: str | None,
    ) -> str:
        """Count a failure into the tool's open incident, or open one. Blocks on the ledger; returns the id."""
        now = self.world.clock.time()
        fresh = IncidentRecord(
            id=new_id(),
            tool=tool,
            state=IncidentState.OPEN,
            created_at=now,
            updated_at=now,
            last_at=now,
            due_at=now,
            kind=kind,
            error_type=error_type,
            reason=alerts.inert(reason),
            subject=subject,
        )
        self.routes[tool] = name, to
        try:
            saved = self._record(ledger_of(self.world), fresh)
        except LedgerError as error:  # people are needed more than ever
            log.error("An incident could not be recorded. %s", error)
            with self.lock:
                saved = self._unrecorded[tool] = _counted(self._unrecorded.get(tool), fresh, now)
        self.world.emit(Step.INCIDENT_CHANGED, tool=name, state=saved.state, record=saved.id)
        if self.world.background and self._duty.active and saved.count > saved.told + 1:
            return saved.id  # an alert is on its way already, and will give the count
        if not (self.world.background and self._duty.wake()):
            self.deliver_due()
        return saved.id

    def _record(self, ledger: Ledger, fresh: IncidentRecord) -> IncidentRecord:
        while True:
            found = ledger.select(IncidentRecord, "tool = ? ORDER BY created_at DESC LIMIT 1", fresh.tool)
            if (saved := ledger.save(_counted(found[0] if found else None, fresh, ledger.now()))) is not None:
                return saved

    def deliver_due(self) -> float | None:
        """Send the alerts that are owed. Returns the seconds until the next one, if there is one."""
        clock = self.world.clock.time
        delays = [
            self._deliver(record, clock, functools.partial(self._amend_unrecorded, tool))
            for tool, record in self._unrecorded.copy().items()
        ]
        try:
            ledger = ledger_of(self.world)
            for tool in list(self.routes) if ledger.exists() else ():
                for record in ledger.select(IncidentRecord, "tool = ? AND due_at IS NOT NULL ORDER BY due_at", tool):
                    amend = functools.partial(ledger.amend, IncidentRecord, record.id)
                    delays.append(self._deliver(record, ledger.now, amend))
        except LedgerError as error:
            log.error("Owed alerts cannot be read. %s", error)
            delays.append(LEDGER_RETRY_SECONDS)
        return min((each for each in delays if each is not None), default=None)

    def _amend_unrecorded(self, tool: str, change: Change) -> IncidentRecord | None:
        with self.lock:
            if (changed := change(self._unrecorded[tool])) is not None:
                self._unrecorded[tool] = changed
            return changed

    def _deliver(
        self, record: IncidentRecord, now: Callable[[], float], amend: Callable[[Change], IncidentRecord | None]
    ) -> float | None:
        """Send its alert if one is due and nobody else is sending it. Returns the seconds until the next."""
        if (mine := amend(lambda found: _leased(found, now()))) is not None:
            told = mine.count if self._send(mine) else None
            record = amend(lambda found: _sent(found, told, now())) or mine
        return None if record.due_at is None else max(0.0, record.due_at - now())

    def _send(self, record: IncidentRecord) -> bool:
        name, to = self.routes[record.tool]
        incident = Incident(
            record.id,
            name,
            Kind(record.kind),
            record.error_type,
            record.reason,
            record.count,
            record.created_at,
            record.last_at,
            record.subject,
        )
        work = functools.partial(alerts.deliver, to or self.world.settings.alerter, incident)
        if (error := bounded(work, alerts.TIMEOUT_SECONDS)[1]) is not None:
            log_fault(f"the alerter of {name}", error)
            if not record.attempts:  # until it gets through, the log is all that people have
                alerts.deliver(None, incident)
        return error is None


def _counted(last: IncidentRecord | None, fresh: IncidentRecord, now: float) -> IncidentRecord:
    """The tool's last incident with one more failure, or if that is over, a new one."""
    if last and last.state is IncidentState.OPEN and now - last.last_at < STORM_GAP_SECONDS:
        return attrs.evolve(
            last,
            count=last.count + 1,
            last_at=now,
            due_at=max(now, last.quiet_until) if last.due_at is None else last.due_at,
            kind=fresh.kind,
            error_type=fresh.error_type,
            reason=fresh.reason,
            subject=fresh.subject or last.subject,
        )
    return attrs.evolve(
        fresh,
        id=digest((fresh.tool, last and (last.id, last.created_at))),  # rivals derive the same, and only one wins
        created_at=max(now, last.created_at + 0.001) if last else now,
        last_at=now,
        due_at=now,
    )


def _leased(record: IncidentRecord, now: float) -> IncidentRecord | None:
    if record.due_at is None or record.due_at > now:
        return None
    return attrs.evolve(record, due_at=now + 2 * alerts.TIMEOUT_SECONDS)


def _sent(record: IncidentRecord, told: int | None, now: float) -> IncidentRecord:
    """`told` is the count that people have been given, or None if the alert did not arrive."""
    is_open = record.state is IncidentState.OPEN
    if told is None:
        retry_at = now + min(MAX_RETRY_WAIT, backoff(record.attempts))
        return attrs.evolve(record, attempts=record.attempts + 1, due_at=retry_at if is_open else None)
    quiet_until = now + QUIET_SECONDS
    due_at = quiet_until if record.count > told and is_open else None
    return attrs.evolve(record, told=told, attempts=0, quiet_until=quiet_until, due_at=due_at)
