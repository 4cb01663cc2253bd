import asyncio
import contextlib
import os
import sqlite3
import stat
import threading
from pathlib import Path

import attrs
import msgspec
import pytest

from degrade import (
    Deferred,
    LedgerError,
    OutcomeUnknown,
    RateLimitError,
    configure,
    defers,
    escalates,
    idempotent,
    outcome,
)
from degrade.ledger.records import JobRecord, WriteRecord
from tests.support.ledgers import a_write, everything, top_level
from tests.support.modes import Faults, eventually
from tests.support.servers import unprivileged, unprivileged_folder


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "private" / "ledger.db")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("degrade.ledger.sqlite.BUSY_SECONDS", 0.1)


def lock(location):
    rival = sqlite3.connect(location, isolation_level=None, check_same_thread=False)
    rival.execute("BEGIN IMMEDIATE")
    return rival


def assert_refused(mode, words):
    service = Faults()
    with pytest.raises(LedgerError, match=words):
        mode.call(idempotent(key="n")(mode.fn(lambda n: service())), 1)
    assert service.hits == 0


def test_locked_ledger_stops_the_write(impatient, ledger, location, mode):
    ledger.save(a_write())
    with contextlib.closing(lock(location)):
        assert_refused(mode, "is locked by another process")


@pytest.mark.parametrize("start", [0, 100, 4096], ids=["header", "schema", "tables"])
def test_corrupt_ledger_stops_the_write_and_is_left_as_it_is(ledger, location, mode, start):
    ledger.save(a_write())
    ledger.disconnect()
    good = Path(location).read_bytes()
    Path(location).write_bytes(damaged := good[:start] + b"\xa5" * (len(good) - start))
    assert_refused(mode, "is corrupt")
    assert Path(location).read_bytes() == damaged


def test_folder_in_place_of_the_file_stops_the_write(ledger, location, mode):
    os.makedirs(location)
    assert_refused(mode, "cannot be opened")


HINDERED = """
    @idempotent(key="n")
    def pay(n: int, size: int = 0) -> bytes:
        print("ran", n)
        return b"x" * size

    def attempt(n):
        try:
            pay(n)
        except LedgerError as error:
            print(error)

    configure(ledger="warm-up.db")  # imports all that is needed while it can still be read
    pay(0)
"""


@pytest.mark.parametrize("exists", [True, False])
def test_read_only_ledger_stops_the_write(programs, exists):
    with unprivileged_folder() as folder:
        programs.write(f"""{HINDERED}
    import degrade.ledger.opening, degrade.core.world
    if ids := {unprivileged()}:
        os.setgid(ids["group"])
        os.setuid(ids["user"])
    configure(ledger="{folder}/ledger.db")
    if {exists}:
        pay(1)
        degrade.ledger.opening.ledger_of(degrade.core.world.runtime.world).disconnect()
        os.chmod("{folder}/ledger.db", 0o400)
    else:
        os.chmod("{folder}", 0o500)
    attempt(2)
    """)
        said = programs.run("app.py").stdout
    assert ("is read-only" if exists else "cannot be created (Permission denied)") in said and "ran 2" not in said


def test_full_ledger_stops_the_write_and_works_again_with_space(programs):
    programs.write(f"""{HINDERED}
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("warm-up.db-wal"), resource.RLIM_INFINITY))
    attempt(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    attempt(1)
    """)
    _, refusal, later = programs.run("app.py").stdout.splitlines()
    assert "free space" in refusal and later == "ran 1"


def test_ledger_that_fails_after_the_body_still_gives_the_result_and_keeps_the_key(impatient, ledger, location, mode):
    configure(lease=0.2, write_wait=0.05)
    rivals = []

    @idempotent(key="n")
    @mode.fn
    def pay(n: int) -> str:
        rivals.append(lock(location))
        return "receipt"

    assert mode.call(pay, 1) == "receipt"
    assert [record.state for record in everything(ledger, WriteRecord)] == ["running"]
    assert not mode.outcome(pay, 1).ok
    rivals[0].close()
    eventually(lambda: everything(ledger, WriteRecord)[0].state == "done")
    assert mode.call(pay, 1) == "receipt" and len(rivals) == 1


def test_event_loop_keeps_ticking_while_the_ledger_is_locked(ledger, location):
    @idempotent(key="n")
    async def pay(n: int) -> int:
        return n

    @defers
    @escalates
    @top_level
    async def look(error: str) -> None:
        raise RateLimitError(None) if error == "busy" else ValueError

    async def main():
        await pay(0)
        rival = lock(location)
        failsafe = threading.Timer(10, rival.rollback)
        failsafe.start()
        calls = asyncio.gather(outcome(pay, 1), outcome(look, "busy"), outcome(look, "bug"))
        for _ in range(20):  # only these ticks free the ledger, so a blocked loop would have to be rescued
            await asyncio.sleep(0.1)
        assert rival.in_transaction and not calls.done()
        failsafe.cancel()
        rival.close()
        return [each.source for each in await calls]

    assert asyncio.run(main()) == ["direct", "deferred", "escalated"]


@attrs.frozen
class Receipt:
    number: int


def test_files_are_owner_only_and_hold_no_pickle_and_no_error_text(ledger, location, box):
    @idempotent(key="n", not_applied=ConnectionRefusedError)
    @defers(max_attempts=1)
    @escalates
    @top_level
    def pay(n: int) -> Receipt:
        if n:
            raise [ConnectionRefusedError, TimeoutError, ValueError][n - 1]("token=hunter2")
        return Receipt(7)

    previous = os.umask(0)
    try:
        errors = [type(outcome(pay, n).error) for n in range(4)]
    finally:
        os.umask(previous)
    assert errors == [type(None), Deferred, OutcomeUnknown, OutcomeUnknown] and box.run_deferred() == 1
    files = list(Path(location).parent.iterdir())
    assert len(files) == 3 and {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE(Path(location).parent.stat().st_mode) == 0o700
    assert not any(b"hunter2" in file.read_bytes() for file in files)
    stored = [record.result for record in everything(ledger, WriteRecord) if record.result]
    assert [msgspec.msgpack.decode(each) for each in stored] == [["", {"number": 7}]]
    assert list(msgspec.msgpack.decode(everything(ledger, JobRecord)[0].arguments)) == ["n"]


def test_default_path_is_fixed_at_first_use(programs):
    programs.write("""
    pay = idempotent(key="n")(lambda n: note(n, to=effects))
    effects = os.path.abspath("effects")
    pay(1)
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    pay(1)
    """)
    programs.run("app.py")
    assert programs.lines() == ["1"] and not (programs.folder / "elsewhere/.degrade").exists()
