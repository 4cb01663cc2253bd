"""Recording incidents, and delivering their alerts off the call path until they arrive."""

from __future__ import annotations

import atexit
import functools
import threading

import attrs

from degrade.core.errors import LedgerError
from degrade.core.events import Step
from degrade.core.failure import Kind
from degrade.core.policies import Alerter
from degrade.core.threads import BODIES, Duty, Forkable, Running
from degrade.core.values import digest
from degrade.core.world import World, log, log_fault, new_id
from degrade.later import alerts
from degrade.later.alerts import Incident
from degrade.later.jobs import backoff
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import IncidentRecord, IncidentState
from degrade.ledger.store import Ledger

STORM_GAP_SECONDS = 900.0
"""A failure this long after the last one starts a new incident."""
QUIET_SECONDS = 300.0
"""The least time between two alerts of one incident."""
MAX_RETRY_WAIT = 300.0
EXIT_GRACE_SECONDS = 3.0


class Incidents(Forkable):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.routes: dict[str, tuple[str, Alerter | None]] = {}
        """By identity, the name and the `to=` of each tool whose alerts this process delivers."""
        self._unrecorded: dict[str, float] = {}
        self._duty = Duty("degrade-alerts", self.deliver_due)
        if world.background:
            atexit.register(lambda: self._duty.resting.wait(EXIT_GRACE_SECONDS))

    def watch(self, routes: dict[str, tuple[str, Alerter | None]]) -> None:
        """Deliver these tools' alerts, those left by an earlier run too."""
        self.routes.update(routes)
        if self.world.background:
            self._duty.wake()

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
            if now >= self._unrecorded.get(tool, 0.0):
                self._unrecorded[tool] = now + QUIET_SECONDS
                log.error("An incident could not be recorded. %s", error)
                self._send(fresh, wait=not self.world.background)
            return fresh.id
        self.world.emit(Step.INCIDENT_CHANGED, tool=name, state=saved.state, record=saved.id)
        if not self.world.background:
            self.deliver_due()
        elif saved.count == saved.told + 1 or not self._duty.active:
            self._duty.wake()
        return saved.id

    def _record(self, ledger: Ledger, fresh: IncidentRecord) -> IncidentRecord:
        with self.lock:  # this process's threads need not race each other as well
            while True:
                now = ledger.now()
                found = ledger.select(IncidentRecord, "tool = ? ORDER BY created_at DESC LIMIT 1", fresh.tool)
                last = found[0] if found else None
                if last and last.state is IncidentState.OPEN and now - last.last_at < STORM_GAP_SECONDS:
                    record = attrs.evolve(
                        last,
                        count=last.count + 1,
                        last_at=now,
                        due_at=max(now, last.quiet_until) if last.due_at is None else last.due_at,
                        kind=fresh.kind,
                        error_type=fresh.error_type,
                        reason=fresh.reason,
                        subject=fresh.subject or last.subject,
                    )
                else:  # rivals derive the same id, so one storm opens one incident
                    record = attrs.evolve(
                        fresh,
                        id=digest((fresh.tool, last and (last.id, last.created_at))),
                        created_at=max(now, last.created_at + 0.001) if last else now,
                        last_at=now,
                        due_at=now,
                    )
                if (saved := ledger.save(record)) is not None:
                    return saved

    def deliver_due(self) -> float | None:
        """Send the alerts that are owed. Returns the seconds until the next one, if there is one."""
        ledger, delays = ledger_of(self.world), []
        for tool in list(self.routes) if ledger.exists() else ():
            for record in ledger.select(IncidentRecord, "tool = ? AND due_at IS NOT NULL ORDER BY due_at", tool):
                if (due_at := self._deliver(ledger, record)) is not None:
                    delays.append(max(0.0, due_at - ledger.now()))
        return min(delays, default=None)

    def _deliver(self, ledger: Ledger, record: IncidentRecord) -> float | None:
        def leased(found: IncidentRecord) -> IncidentRecord | None:
            now = ledger.now()
            due = found.due_at is not None and found.due_at <= now
            return attrs.evolve(found, due_at=now + 2 * alerts.TIMEOUT_SECONDS) if due else None

        if (mine := ledger.amend(IncidentRecord, record.id, leased)) is None:
            return record.due_at
        delivered, told = self._send(mine, wait=True), mine.count

        def ended(found: IncidentRecord) -> IncidentRecord:
            now, is_open = ledger.now(), found.state is IncidentState.OPEN
            if not delivered:
                retry_at = now + min(MAX_RETRY_WAIT, backoff(found.attempts))
                return attrs.evolve(found, attempts=found.attempts + 1, due_at=retry_at if is_open else None)
            quiet_until = now + QUIET_SECONDS
            due_at = quiet_until if found.count > told and is_open else None
            return attrs.evolve(found, told=told, attempts=0, quiet_until=quiet_until, due_at=due_at)

        saved = ledger.amend(IncidentRecord, record.id, ended)
        return saved.due_at if saved else None

    def _send(self, record: IncidentRecord, wait: bool) -> bool:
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
        ended = threading.Event()
        work = functools.partial(alerts.deliver, to or self.world.settings.alerter, incident)
        sending: Running = BODIES.submit(work, lambda _: ended.set())
        if not (wait and ended.wait(alerts.TIMEOUT_SECONDS)):
            return False
        assert sending.result is not None
        if (error := sending.result[1]) is not None:
            log_fault(f"the alerter of {name}", error)
            if not record.attempts:  # until it gets through, the log is all that people have
                alerts.deliver(None, incident)
        return error is None
