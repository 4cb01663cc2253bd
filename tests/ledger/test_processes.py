"""Races, crashes and forks, with real processes."""

import signal

import pytest

from degrade.ledger.records import WriteRecord
from tests.support.modes import eventually


@pytest.fixture
def programs(programs, location):
    programs.use(location)
    return programs


def test_8_processes_of_8_threads_make_one_effect_for_each_of_500_keys(programs):
    programs.write("""
    import random
    from concurrent.futures import ThreadPoolExecutor

    @idempotent(key="n")
    def pay(n: int) -> str:
        note(n, receipt := os.urandom(8).hex())
        return receipt

    def race(seed):
        keys = list(range(500))
        if seed % 2:  # half go in step, to meet on each key, and half arrive at any time
            random.Random(seed).shuffle(keys)
        return {f"{n} {pay(n)}" for n in keys}

    note("ready", to="ready")
    wait_for("go")
    with ThreadPoolExecutor(8) as pool:
        print(*set().union(*pool.map(race, range(first := 8 * int(sys.argv[1]), first + 8))), sep="\\n")
    """)
    racers = [programs.start("app.py", number) for number in range(8)]
    eventually(lambda: len(programs.lines("ready")) == 8, 60)
    programs.flag("go")
    seen = [sorted(programs.finish(each).stdout.splitlines()) for each in racers]
    assert sorted(int(line.split()[0]) for line in programs.lines()) == list(range(500))
    assert seen == [sorted(programs.lines())] * 8


KILLED = """
    moment = sys.argv[1]

    def at(now):
        if moment == now:
            die()

    def effect(n):
        at("before")
        note(n)
        at("during")
        note(n, to="answered")
        at("after")
        return "receipt"

    def lookup(n):
        return "receipt" if os.path.exists("effects") else None

    {kind}def pay(n: int) -> str:
        return effect(n)

    pay = retryable(idempotent(key="n", settle=0, confirm=lookup if moment == "confirm" else None)(pay))
    ended = {run}(outcome(pay, 1))
    at("recorded")
    print(ended.source, type(ended.error).__name__)
"""


@pytest.mark.parametrize(("moment", "effects"), [("before", 0), ("during", 1), ("after", 1), ("recorded", 1)])
def test_sigkill_never_leads_to_a_second_effect(programs, mode, moment, effects):
    programs.write(KILLED.format(kind="async " * mode.is_async, run="asyncio.run" * mode.is_async))
    programs.run("app.py", moment, status=-signal.SIGKILL)
    repeat = programs.run("app.py", "never").stdout.split()
    assert repeat == (["replay", "NoneType"] if moment == "recorded" else ["failed", "OutcomeUnknown"])
    assert len(programs.lines()) == effects
    assert programs.run("app.py", "confirm").stdout.split() == ["replay" if effects else "direct", "NoneType"]
    assert programs.lines() == ["1"]


def test_stalled_owner_holds_its_key_and_cannot_overwrite_what_a_person_forces(programs):
    programs.write("""
    configure(lease=0.01, write_wait=0.1)

    @idempotent(key="n", confirm=lambda: None, settle=0)
    def pay(n: int) -> str:
        note(n)
        wait_for("go")
        return "late"

    ended = outcome(pay, 1)
    print(ended.value or type(ended.error).__name__)
    """)
    owner = programs.start("app.py")
    eventually(programs.lines)
    assert programs.run("app.py").stdout == "InProgress\n"
    resolve = ["-m", "degrade", "ledger", "resolve", programs.records(WriteRecord)[0].id, "--applied"]
    assert f"may still be running, in process {owner.pid}" in programs.run(*resolve, status=2).stderr
    programs.run(*resolve, "--result", '"forced"', "--force")
    programs.flag("go")
    assert programs.finish(owner).stdout == "late\n"
    assert programs.run("app.py").stdout == "forced\n" and programs.lines() == ["1"]


def test_ledger_survives_forks_while_it_is_in_use(programs):
    programs.write("""
    pay = idempotent(key="n")(lambda n: note(n))
    pay(0)
    done = threading.Event()

    def busy():
        while not done.is_set():
            pay(0)

    threading.Thread(target=busy).start()
    children = []
    for _ in range(4):
        if not (child := os.fork()):
            for n in range(30):
                pay(n)
            sys.exit()  # runs the exit hooks, which must leave the parent's connections alone
        children.append(child)
    for n in range(40):
        pay(n)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    done.set()
    pay(40)
    sys.exit(any(statuses))
    """)
    assert programs.run("-Wignore:This process", "app.py").stderr == ""  # Python's own warning on fork
    assert sorted(map(int, programs.lines())) == list(range(41))
    assert {record.state for record in programs.records(WriteRecord)} == {"done"}
