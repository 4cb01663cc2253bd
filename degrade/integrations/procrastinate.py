"""Deferred jobs on Procrastinate's workers."""

from __future__ import annotations

import contextlib

import procrastinate

from degrade.core.errors import WiringError
from degrade.integrations import queues


class ProcrastinateQueue:
    """For `configure(queue=...)`, in the program and in its workers. It needs a PostgreSQL ledger.

    Args:
        app: Your Procrastinate app, which the program opens as it does for its own tasks.
        queue: The name of the queue that the tasks go to.
        sweep_every: The seconds between two looks for jobs whose message or worker was lost, from 1 to 60.
    """

    def __init__(self, app: procrastinate.App, *, queue: str = "default", sweep_every: int = 15) -> None:
        if not (isinstance(sweep_every, int) and 1 <= sweep_every <= 60):
            raise WiringError(f"ProcrastinateQueue: sweep_every={sweep_every!r} must be a whole number from 1 to 60.")
        self._run = app.task(name=queues.RUN_TASK, queue=queue)(queues.run_job)

        @app.periodic(cron=f"* * * * * */{sweep_every}")
        @app.task(name=queues.SWEEP_TASK, queue=queue, queueing_lock=queues.SWEEP_TASK)
        def sweep(timestamp: int) -> None:
            queues.sweep()

    def send(self, job_id: str, delay: float) -> None:
        if delay:
            self._run.configure(schedule_in={"milliseconds": int(delay * 1000) + 1}).defer(job_id=job_id)
        else:  # each sweep of a backlog would add it again
            with contextlib.suppress(procrastinate.exceptions.AlreadyEnqueued):
                self._run.configure(queueing_lock=f"degrade:{job_id}").defer(job_id=job_id)
