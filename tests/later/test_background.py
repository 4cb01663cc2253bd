"""The threads that run jobs and alerts in a program with no set-up."""

import shlex

import pytest

from degrade.ledger.records import JobRecord
from tests.support.modes import eventually

DESK = """
    @idempotent(key="n")
    @defers(notify=lambda ended, n: note(n, ended.source, to="told"))
    def open_ticket(n: int) -> str:
        note(n, os.getpid(), to="tries")
        service()
        note(n)
        return "T"
"""


def test_deferring_process_finishes_its_job(programs, location):
    programs.use(location)
    programs.write(f"""{DESK}
    note(to="down")
    print(outcome(open_ticket, 1).source)
    os.remove("down")
    wait_for("told")
    """)
    ended = programs.run("app.py")
    assert ended.stdout == "deferred\n" and "pending" not in ended.stderr
    assert programs.lines() == ["1"] and programs.lines("told") == ["1 direct"]


def test_async_job_and_its_notify_run_on_the_programs_loop(programs):
    programs.write("""
    async def told(ended):
        heard.set_result(asyncio.get_running_loop())

    @defers(notify=told)
    async def track(n: int) -> None:
        loops.append(asyncio.get_running_loop())
        if len(loops) == 1:
            raise ConnectionError

    async def main():
        global heard, loops
        heard, loops = asyncio.Future(), []
        await outcome(track, 1)
        print([await heard] + loops == [asyncio.get_running_loop()] * 3)

    asyncio.run(main())
    """)
    assert programs.run("app.py").stdout == "True\n"


def test_command_in_the_message_at_exit_finishes_a_scripts_job_and_the_script_replays_it(programs, location):
    programs.write(f"""{DESK}
    if __name__ == "__main__":
        configure(ledger={location!r})
        print(outcome(open_ticket, 1).source)
    """)
    programs.flag("down")
    said = programs.run("app.py").stderr.splitlines()[-1]
    assert said.startswith("1 deferred call(s) are still pending") and "s3cret" not in said
    programs.flag("down", up=False)
    programs.env["PGPASSWORD"] = "s3cret-of-the-ledger"
    programs.run("-m", *shlex.split(said.partition("run: ")[2]), "--drain")
    assert programs.run("app.py").stdout == "replay\n" and programs.lines() == ["1"]


def test_next_call_after_a_restart_picks_the_job_up(programs):
    programs.write(f"""{DESK}
    if outcome(open_ticket, int(sys.argv[1])).ok:
        wait_for("told")
    """)
    programs.flag("down")
    programs.run("app.py", 1)
    programs.flag("down", up=False)
    programs.run("app.py", 2)
    assert sorted(programs.lines()) == ["1", "2"]


def test_attempts_persist_over_a_restart_and_two_workers_run_the_job_once(programs, location):
    programs.use(location)
    programs.write(f"""{DESK}
    if __name__ == "__main__":
        outcome(open_ticket, 1)
        threading.Event().wait()
    """)
    programs.flag("down")
    first = programs.start("app.py")
    eventually(lambda: [(job.state, job.attempts) for job in programs.records(JobRecord)] == [("pending", 1)])
    programs.kill(first)
    programs.flag("down", up=False)
    for worker in [programs.start("-m", "degrade", "worker", "app", "--drain") for _ in range(2)]:
        programs.finish(worker)
    assert [(job.state, job.attempts) for job in programs.records(JobRecord)] == [("done", 2)]
    assert len(programs.lines("tries")) == 3 and programs.lines() == ["1"] and programs.lines("told") == ["1 direct"]


def test_notify_is_heard_though_its_worker_was_killed_in_it(programs):
    programs.write("""
    configure(lease=0.3)

    def told(ended):
        if not os.path.exists("died"):
            note(to="died")
            die()
        note(ended.value, to="told")

    @defers(notify=told)
    def track(n: int) -> int:
        service()
        note(n)
        return n + 1

    if __name__ == "__main__":
        note(to="down")
        outcome(track, 1)
        os.remove("down")
        threading.Event().wait()
    """)
    programs.run("app.py", status=-9)
    programs.run("-m", "degrade", "worker", "app", "--drain")
    assert programs.lines() == ["1"] and programs.lines("told") == ["2"]


def test_threads_start_only_when_needed_and_end_when_idle(programs):
    programs.write(f"""
    import degrade.core.threads
    degrade.core.threads.IDLE_SECONDS = 0.05
    configure(lease=0.2)
    {DESK}
    def settle():
        while threading.active_count() > 1:
            time.sleep(0.01)

    retryable(lambda: None)()
    print(threading.active_count())
    escalates(lambda: None)()
    settle()
    print(os.path.exists(".degrade"))
    note(to="down")
    outcome(open_ticket, 1)
    os.remove("down")
    wait_for("told")
    settle()
    """)
    assert programs.run("app.py").stdout.split() == ["1", "False"]


def test_forked_child_runs_its_own_jobs_and_alerts(programs, location):
    programs.use(location)
    programs.write(f"""{DESK}
    @escalates(to=lambda incident: note(os.getpid(), to="alerts"))
    def track():
        raise ConnectionError

    note(to="down")
    outcome(open_ticket, 1)
    escalates(lambda: None)()
    if os.fork():
        os._exit(0)
    outcome(open_ticket, 2), outcome(track)
    os.remove("down")
    wait_for("alerts")
    while not os.path.exists("told") or len(open("told").readlines()) < 2:
        time.sleep(0.01)
    """)
    programs.run("app.py")
    assert sorted(programs.lines()) == ["1", "2"] and len(programs.lines("alerts")) == 1


def test_hung_job_and_hung_alerter_do_not_keep_the_process_alive(programs, location):
    programs.use(location)
    programs.write("""
    def hang(what):
        note(what, to=what)
        threading.Event().wait()

    @idempotent(key="n")
    @defers
    def open_ticket(n: int) -> None:
        service()
        hang("job")

    @escalates(to=lambda incident: hang("alert"))
    def track():
        raise ConnectionError

    note(to="down")
    outcome(open_ticket, 1), outcome(track)
    os.remove("down")
    wait_for("job"), wait_for("alert")
    """)
    assert "1 deferred call(s) are still pending" in programs.run("app.py").stderr


@pytest.mark.parametrize("when", ["just_before", "during"])
def test_work_at_exit_is_stored_told_of_and_alerted(programs, when):
    """From Python 3.12, no thread can start once the main one has ended."""
    programs.write(f"""{DESK}
    @escalates(to=lambda incident: note("alert"))
    def track():
        raise ConnectionError

    def work():
        print(outcome(open_ticket, 1).source, outcome(track).source)

    def late():
        threading.main_thread().join()
        work()

    note(to="down")
    {"work()" if when == "just_before" else "threading.Thread(target=late).start()"}
    """)
    ended = programs.run("app.py")
    assert ended.stdout == "deferred escalated\n" and programs.lines() == ["alert"]
    assert "app.py --ledger" in ended.stderr and "RuntimeError" not in ended.stderr
