"""Running deferred jobs. The ledger says what is due; a queue's messages are only hints."""

from __future__ import annotations

import atexit
import functools
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from degrade.core.errors import LedgerError, WiringError
from degrade.core.events import Step
from degrade.core.threads import BODIES, Duty, Forkable, Result
from degrade.core.world import World, log, log_fault
from degrade.later import jobs
from degrade.later.bounds import bounded
from degrade.ledger.holders import HEARTBEAT, new_holder
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import JobRecord
from degrade.ledger.store import Ledger

POLL_SECONDS = 1.0
EXIT_GRACE_SECONDS = 2.0
BATCH = 32


class Runner(Protocol):
    """Runs the jobs of one tool."""

    name: str

    @property
    def module(self) -> str:
        """What `degrade worker` has to import."""

    def attempt(self, job: JobRecord) -> tuple[JobRecord, jobs.Verdict, Any]:
        """Try once. Returns the job as the try last stored it, how it went, and the outcome for `tell`."""

    def tell(self, job: JobRecord, outcome: Any) -> bool:
        """Escalate a dead job and call `notify`. The outcome is None if another worker had it. False to try again."""


class Worker(Forkable):
    """One world's worker: embedded in the program that defers, or serving under `degrade worker`."""

    def __init__(self, world: World, runners: Callable[[], Mapping[str, Runner]]) -> None:
        super().__init__()
        self.world: World = world
        self.runners = runners
        self.concurrency = 4
        """Jobs at once for each tool, so that one that hangs cannot hold up the others."""
        self.serving: bool = False
        self.stopping: bool = False
        self._duty = Duty("degrade-jobs", self._step)
        self._shuffle = random.SystemRandom().shuffle

    def reset(self) -> None:
        super().reset()
        self.running: dict[str, str] = {}
        self._exit_hook = False

    def check_queue(self) -> None:
        if self.world.settings.queue is not None and self.world.background and not ledger_of(self.world).networked:
            raise WiringError(
                f"configure(queue=...) needs a PostgreSQL ledger, and the ledger is the file "
                f"{ledger_of(self.world).name}, which workers on other machines cannot see. Give configure(ledger=...) "
                "or DEGRADE_LEDGER a postgresql:// URL."
            )

    def wake(self, job: JobRecord | None = None) -> None:
        """Hear of a new or rescheduled job, or with None, that some may be waiting from an earlier run."""
        if self.world.settings.queue is not None and not self.serving:
            if job is not None:
                self._send(job)
        elif self.world.background:
            if not (self._exit_hook or self.serving):
                self._exit_hook = True
                atexit.unregister(self._at_exit)
                atexit.register(self._at_exit)
            if not self._duty.wake() and job is not None:  # the process is exiting already
                self._say_pending()

    def serve(self) -> None:
        """Keep polling in the background until `stop`, also while there are no jobs."""
        self.serving, self.stopping = True, False
        self._duty.wake()

    def stop(self, grace: float, hurry: Callable[[], bool] = bool) -> None:
        """Start no more jobs, and give those that are running `grace` seconds to finish, or until `hurry`."""
        with self.lock:
            self.stopping = True
        give_up = time.monotonic() + grace
        while self.running and time.monotonic() < give_up and not hurry():
            time.sleep(0.01)

    def strangers(self) -> list[str]:
        """The tools that have jobs waiting, and that this process has not imported."""
        ledger, found = ledger_of(self.world), [""]
        while first := ledger.select(JobRecord, "tool > ? AND due_at IS NOT NULL ORDER BY tool LIMIT 1", found[-1]):
            found.append(first[0].tool)
        return sorted(set(found[1:]) - self.runners().keys())

    def upcoming(self, limit: int = BATCH) -> list[JobRecord]:
        """For each tool that this process knows, the jobs that need a worker soonest."""
        ledger = ledger_of(self.world)
        if not ledger.exists():
            return []
        where = "tool = ? AND due_at IS NOT NULL ORDER BY due_at LIMIT ?"
        return [job for tool in self.runners() for job in ledger.select(JobRecord, where, tool, limit)]

    def run_job(self, job_id: str) -> bool:
        """Run a job if it is due, as a queue's task does. An early, late or doubled message does no harm."""
        ledger = ledger_of(self.world)
        job = ledger.get(JobRecord, job_id)
        if job is None or job.due_at is None:
            return False
        if (early := job.due_at - ledger.now()) > 0:
            if job.holder is not None or early > POLL_SECONDS:
                return False
            time.sleep(early)  # the queue's clock is a little ahead of the ledger's
        return self.run(job)

    def sweep(self, limit: int = 1000) -> int:
        """Send the queue every job that is due, which repairs lost messages and dead workers. Returns how many."""
        now = ledger_of(self.world).now()
        due = [job for job in self.upcoming(limit) if job.due_at is not None and job.due_at <= now]
        for job in due:
            self._send(job)
        return len(due)

    def run(self, job: JobRecord) -> bool:
        """Take the job and do its next step, on this thread. False if somebody else has it."""
        ledger, lease, holder = ledger_of(self.world), self.world.settings.lease, new_holder()
        runner = self.runners().get(job.tool)
        if runner is None:
            log.error("Job %s is for %s, which this process has not imported.", job.id, job.tool)
            return False
        mine = self._save(ledger, runner, jobs.leased(job, holder, ledger.now() + lease))
        if mine is None:
            return False
        HEARTBEAT.keep(holder, functools.partial(ledger.renew, JobRecord, job.id, holder, lease), lease)
        try:
            outcome = None
            if mine.state in jobs.OPEN:
                mine, verdict, outcome = runner.attempt(mine)
                mine = self._save(ledger, runner, jobs.judged(mine, verdict, ledger.now(), lease))
            if mine is not None and mine.state not in jobs.OPEN:
                heard = runner.tell(mine, outcome)
                mine = ledger.save(jobs.notified(mine, heard, ledger.now()))
        finally:
            HEARTBEAT.drop(holder)
        if mine is not None and mine.due_at is not None:
            self.wake(mine)
        return True

    def _save(self, ledger: Ledger, runner: Runner, job: JobRecord) -> JobRecord | None:
        if (saved := ledger.save(job)) is not None:
            self.world.emit(Step.JOB_CHANGED, tool=runner.name, state=job.state, record=job.id, attempt=job.attempts)
        return saved

    def _send(self, job: JobRecord) -> None:
        queue = self.world.settings.queue
        if queue is not None and job.due_at is not None:
            try:
                queue.send(job.id, max(0.0, job.due_at - ledger_of(self.world).now()))
            except Exception as error:  # the job is in the ledger, where the next sweep finds it
                log_fault("sending a job to the queue", error)

    def _step(self) -> float | None:
        if self.stopping:
            return None
        try:
            upcoming = self.upcoming(BATCH + self.concurrency)
            now = ledger_of(self.world).now() if upcoming else 0.0
        except LedgerError as error:
            log.error("Deferred jobs cannot be read. %s", error)
            return 5 * POLL_SECONDS
        self._shuffle(upcoming)  # or all workers would race for the same job
        busy, delay = Counter(self.running.copy().values()), POLL_SECONDS
        for job in upcoming:
            assert job.due_at is not None
            if job.due_at > now:
                delay = min(delay, job.due_at - now)
            elif job.id not in self.running and busy[job.tool] < self.concurrency:
                busy[job.tool] += 1
                self._start(job)
        return delay if upcoming or self.serving else None

    def _start(self, job: JobRecord) -> None:
        with self.lock:
            if not self.stopping:
                self.running[job.id] = job.tool
                try:
                    BODIES.submit(functools.partial(self.run, job), functools.partial(self._ran, job.id))
                except RuntimeError:  # no thread can start, as at exit: the job stays in the ledger
                    del self.running[job.id]

    def _ran(self, job_id: str, result: Result) -> None:
        self.running.pop(job_id, None)
        if result[1] is not None:
            log_fault("running a deferred job", result[1])
        elif not self.stopping:
            self._duty.wake()

    def _at_exit(self) -> None:
        if self._exit_hook and self._duty.active:
            self.stop(EXIT_GRACE_SECONDS)
            bounded(self._say_pending, EXIT_GRACE_SECONDS)  # a ledger that does not answer must not hold up the exit

    def _say_pending(self) -> None:
        runners = self.runners()
        if pending := self.upcoming(1000):
            modules = " ".join(sorted({runners[job.tool].module for job in pending}))
            log.warning(
                "%s deferred call(s) are still pending. To finish them, run: degrade worker %s%s",
                len(pending) if len(pending) < 1000 else "1000 or more",
                modules,
                ledger_of(self.world).option,
            )
