"""Deferred jobs on Celery's workers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from degrade.core.errors import WiringError
from degrade.integrations import queues

if TYPE_CHECKING:
    from celery import Celery

MAX_COUNTDOWN = 300.0
"""A later job is left to the sweep: Celery would hold its message in a worker's memory, and brokers time that out."""


class CeleryQueue:
    """For `configure(queue=...)`, in the program and in its workers. It needs a PostgreSQL ledger, and Celery beat.

    Args:
        app: Your Celery app.
        queue: The name of the queue that the tasks go to. By default, the app's.
        sweep_every: The seconds between two looks for jobs whose message or worker was lost.
    """

    def __init__(self, app: Celery, *, queue: str | None = None, sweep_every: float = 15) -> None:
        if not (isinstance(sweep_every, int | float) and 0 < sweep_every < math.inf):
            raise WiringError(f"CeleryQueue: sweep_every={sweep_every!r} must be a number of seconds above 0.")
        self._route = {"queue": queue} if queue else {}
        self._run = app.task(name=queues.RUN_TASK, shared=False, ignore_result=True)(queues.run_job)
        sweep = app.task(name=queues.SWEEP_TASK, shared=False, ignore_result=True)(queues.sweep)

        def schedule(**_: object) -> None:
            options = {"expires": 4 * sweep_every, **self._route}  # or sweeps would pile up while no worker runs
            app.add_periodic_task(sweep_every, sweep.s(), (), (), queues.SWEEP_TASK, **options)

        if app.finalized:
            schedule()
        else:  # last, so that the program's own `beat_schedule` or `config_from_object` cannot wipe it out
            app.on_after_finalize.connect(schedule, weak=False)

    def send(self, job_id: str, delay: float) -> None:
        if delay <= MAX_COUNTDOWN:  # with no retry, as a caller is waiting and the sweep mends a loss
            self._run.apply_async((job_id,), countdown=delay or None, retry=False, **self._route)
