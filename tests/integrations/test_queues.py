"""Deferred jobs on real Procrastinate and Celery workers."""

import subprocess

import pytest

import degrade
from degrade.integrations.queues import SWEEP_TASK
from tests.support.drill import drill
from tests.support.ledgers import programs
from tests.support.modes import eventually
from tests.support.servers import postgres, redis_url

__all__ = ["postgres", "programs", "redis_url"]


class Procrastinate:
    worker = ("-m", "procrastinate", "--app", "app.engine", "worker", "--concurrency", 4, "-p", 0.5)

    def __init__(self, request, programs, url):
        procrastinate = pytest.importorskip("procrastinate")
        with procrastinate.App(connector=procrastinate.SyncPsycopgConnector(conninfo=url)).open() as app:
            app.schema_manager.apply_schema()
        self.source = f"""
    import procrastinate
    from degrade.integrations.procrastinate import ProcrastinateQueue

    engine = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo={url!r}))
    configure(queue=ProcrastinateQueue(engine, sweep_every=SWEEP))
    opened = engine.open
"""

    def start_sweeps(self):
        """Its workers do that."""


class Celery:
    worker = ("-m", "celery", "-A", "app.engine", "worker", "-c", 2, "--without-mingle", "--without-gossip")

    def __init__(self, request, programs, url):
        pytest.importorskip("celery")
        self.programs = programs
        self.source = f"""
    import celery
    from contextlib import nullcontext as opened
    from degrade.integrations.celery import CeleryQueue

    engine = celery.Celery("app", broker={request.getfixturevalue("redis_url")!r})
    configure(queue=CeleryQueue(engine, sweep_every=SWEEP))
    engine.conf.beat_schedule = {{}}  # the program's own, which must not take the sweep's place
"""

    def start_sweeps(self):
        self.programs.start("-m", "celery", "-A", "app.engine", "beat", stderr=subprocess.DEVNULL)


@pytest.fixture(params=[Procrastinate, Celery], ids=["procrastinate", "celery"])
def engine(request, programs, postgres):
    programs.use(url := postgres.new_database())
    return request.param(request, programs, url)


DESK = """
    SWEEP = {sweep}

    @idempotent(key="n")
    @defers
    async def open_ticket(n: int) -> None:
        note(n, __name__, to="tries")
        if len(open("tries").readlines()) <= {failures}:
            raise RateLimitError(None)
        note(n)

    @escalates(to=lambda incident: note("alert") if __name__ == "app" else 1 / 0)
    def track():
        raise ConnectionError
"""


@pytest.mark.parametrize("dedupes", [False, True], ids=["plain", "dedupes"])
def test_killed_workers_and_a_restarted_server_lose_and_repeat_no_write(programs, postgres, engine, dedupes):
    def restart():
        postgres.stop()
        postgres.start()

    set_up = f"""    SWEEP = 4{engine.source}
    if __name__ == "__main__":
        with opened():
            defer_all()
"""
    drill(programs, engine.worker, dedupes, set_up, restart, ready=engine.start_sweeps)


def test_job_and_its_retry_go_through_the_engine_with_no_sweep(programs, engine):
    programs.write(f"""{DESK.format(sweep=60, failures=2)}{engine.source}
    from degrade.later.worker import Worker
    Worker.sweep = lambda self: 0

    async def main():
        async with getattr(engine, "open_async", opened)():
            print((await outcome(open_ticket, 1)).source)

    if __name__ == "__main__":
        asyncio.run(main())
    """)
    ended = programs.run("app.py")
    assert ended.stdout == "deferred\n" and "sending a job" not in ended.stderr
    programs.start(*engine.worker)
    eventually(programs.lines, 60)
    assert programs.lines("tries") == ["1 __main__", "1 app", "1 app"]


def test_sweep_repairs_a_lost_message_and_sends_an_owed_alert(programs, engine):
    programs.write(f"""{DESK.format(sweep=1, failures=1)}{engine.source}
    class Lossy:
        def send(self, job_id, delay):
            raise ConnectionError

    if __name__ == "__main__":
        configure(queue=Lossy())
        print(asyncio.run(outcome(open_ticket, 1)).source, outcome(track).source)
    """)
    assert programs.run("app.py").stdout == "deferred escalated\n"
    engine.start_sweeps()
    programs.start(*engine.worker)
    eventually(lambda: sorted(programs.lines()) == ["1", "alert"], 60)


def test_ledger_that_is_not_postgresql_is_refused_before_the_body(programs, engine):
    programs.use("ledger.db")
    programs.write(f"""{DESK.format(sweep=1, failures=0)}{engine.source}
    from degrade.integrations import queues
    print(asyncio.run(outcome(open_ticket, 1)).error)
    queues.sweep()
    """)
    ended = programs.run("app.py", status=1)
    assert "needs a PostgreSQL ledger" in ended.stdout and "WiringError" in ended.stderr and not programs.lines("tries")


def test_celery_leaves_a_distant_job_to_the_sweep_and_uses_the_named_queue(redis_url):
    celery, redis = pytest.importorskip("celery"), pytest.importorskip("redis")
    from degrade.integrations.celery import CeleryQueue

    with celery.Celery(broker=redis_url, set_as_current=False) as app, redis.from_url(redis_url) as broker:
        queue = CeleryQueue(app, queue="later")
        queue.send("near", 5), queue.send("far", 3600)
        app.finalize()
        assert broker.llen("later") == 1 and app.conf.beat_schedule[SWEEP_TASK]["schedule"] == 15
        with pytest.raises(degrade.WiringError, match="sweep_every=0"):
            CeleryQueue(app, sweep_every=0)


def test_procrastinate_holds_one_message_for_a_job_however_often_it_is_swept():
    procrastinate = pytest.importorskip("procrastinate")
    from procrastinate.testing import InMemoryConnector

    from degrade.integrations.procrastinate import ProcrastinateQueue

    app = procrastinate.App(connector=InMemoryConnector())
    queue = ProcrastinateQueue(app, queue="later")
    queue.send("job", 0), queue.send("job", 0)
    assert [job["queue_name"] for job in app.connector.jobs.values()] == ["later"]
    with pytest.raises(degrade.WiringError, match="sweep_every=90"):
        ProcrastinateQueue(app, sweep_every=90)
