"""`degrade worker`, as a process."""

import signal

import pytest

from degrade.ledger.records import JobRecord
from tests.support.ledgers import programs
from tests.support.modes import eventually

__all__ = ["programs"]

WORKER = ("-m", "degrade", "worker")
DESK = """
    from degrade.pipeline.jobs import worker_of

    @idempotent(key="n")
    @defers
    def open_ticket(n: int) -> None:
        service()
        note(n, to="started")
        wait_for("go")
        note(n)

    @escalates(to=lambda incident: (service(), note(incident.tool, to="alerts")))
    def track():
        service()

    if __name__ == "__main__":
        worker_of(degrade.core.world.runtime.world).stop(0)
        for word in sys.argv[1:]:
            outcome(track) if word == "track" else outcome(open_ticket, int(word))
"""


@pytest.fixture
def leave(programs):
    """Runs the program in an outage, which is over when this returns."""
    programs.write(DESK)

    def run(*words):
        programs.flag("down")
        programs.run("app.py", *words)
        programs.flag("down", up=False)

    return run


def test_drain_runs_every_job_and_exits(programs, leave):
    leave(1, 2, 3)
    programs.flag("go")
    assert "Serving open_ticket, track from" in programs.run(*WORKER, "app", "--drain").stderr
    assert sorted(programs.lines()) == ["1", "2", "3"]


def test_worker_serves_jobs_and_alerts_that_come_after_it_has_started(programs, leave):
    programs.flag("go")
    worker = programs.start(*WORKER, "app.py")
    assert "Serving" in worker.stderr.readline()
    leave(1, "track")
    eventually(lambda: programs.lines() == ["1"] and programs.lines("alerts") == ["track"])
    worker.terminate()
    programs.finish(worker)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_lets_running_jobs_finish_and_starts_no_more(programs, leave, number):
    leave(*range(5))
    worker = programs.start(*WORKER, "app", "--concurrency", 2)
    eventually(lambda: len(programs.lines("started")) == 2)
    worker.send_signal(number)
    eventually(lambda: "Stopping after 2 running" in worker.stderr.readline())
    programs.flag("go")
    programs.finish(worker)
    assert sorted(job.state for job in programs.records(JobRecord)) == ["done"] * 2 + ["pending"] * 3


@pytest.mark.parametrize("how", ["second_signal", "grace"])
def test_job_that_hangs_does_not_hold_a_stop_for_ever(programs, leave, how):
    leave(1)
    worker = programs.start(*WORKER, "app", "--grace", 1 if how == "grace" else 600)
    eventually(lambda: programs.lines("started"))
    worker.terminate()
    eventually(lambda: "Stopping after" in worker.stderr.readline())
    if how == "second_signal":
        worker.terminate()
    assert "Left 1 job(s) unfinished" in programs.finish(worker, status=1).stderr
    assert "unknown" in programs.run("-m", "degrade", "ledger", "list").stdout


def test_ledger_option_wins_over_the_programs_and_other_tools_jobs_are_named(programs, leave):
    leave(1)
    programs.write("configure(ledger='own.db')\n@defers\ndef other(): ...", "other.py")
    said = programs.run(*WORKER, "other", "--drain", "--ledger", ".degrade/ledger.db").stderr
    assert "Jobs of app.open_ticket are waiting" in said and not (programs.folder / "own.db").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "There is no module absent"),
        (["json"], "No tool in json has @defers"),
        (["app", "--drain"], "There is no ledger in"),
        (["app", "--ledger", "app.py"], "is not a ledger"),
    ],
)
def test_worker_that_cannot_work_says_why(programs, leave, words, message):
    assert message in programs.run(*WORKER, *words, status=2).stderr
