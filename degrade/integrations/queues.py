"""What the tasks of a queue engine do, whichever it is. A message holds a job's id and nothing else."""

from __future__ import annotations

from degrade.core.world import runtime
from degrade.later.worker import Worker
from degrade.pipeline.jobs import watch_alerts, worker_of

RUN_TASK = "degrade.run_job"
SWEEP_TASK = "degrade.sweep"


def _worker() -> Worker:
    worker = worker_of(runtime.world)
    worker.check_queue()
    return worker


def run_job(job_id: str) -> None:
    _worker().run_job(job_id)


def sweep() -> None:
    _worker().sweep()
    watch_alerts(runtime.world)
