"""What both databases must do alike."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from degrade import LedgerError, configure, idempotent
from degrade.core.clock import Clock
from degrade.ledger import schema
from degrade.ledger.holders import Heartbeat, is_alive, new_holder
from degrade.ledger.opening import open_ledger
from degrade.ledger.records import WriteRecord
from tests.support.ledgers import a_write, everything
from tests.support.modes import Call, Faults, eventually

ELSEWHERE = "another-machine:1:1:token"


def test_record_comes_back_as_it_was_saved(ledger):
    saved = ledger.save(a_write(key="'订单 100% ? \\x00'", result=bytes(range(256)), doubt=True, ttl=0.1 + 0.2))
    assert ledger.get(WriteRecord, saved.id) == saved
    assert ledger.get(WriteRecord, "absent") is None


def test_only_one_of_two_new_records_gets_an_id(ledger):
    first = ledger.save(a_write())
    assert ledger.save(a_write(id=first.id, key="'rival'")) is None
    assert everything(ledger, WriteRecord) == [first]


def test_late_owner_cannot_overwrite_renew_or_delete_a_newer_record(ledger):
    old = ledger.save(a_write(state="running", holder=ELSEWHERE))
    new = ledger.save(attrs.evolve(old, holder=new_holder(), lease_until=5.0))
    assert ledger.save(attrs.evolve(old, state="done")) is None
    ledger.renew(WriteRecord, old.id, ELSEWHERE, 1000)
    assert ledger.delete([old]) == 0
    assert everything(ledger, WriteRecord) == [new]


def test_records_saved_together_are_all_stored_or_none(ledger):
    taken = ledger.save(a_write())
    assert ledger.save(a_write(), a_write(id=taken.id)) is None
    assert everything(ledger, WriteRecord) == [taken]
    assert ledger.save(a_write(), a_write()) is not None
    assert len(everything(ledger, WriteRecord)) == 3


def test_racing_amendments_lose_nothing(ledger):
    record = ledger.save(a_write(ttl=0.0))
    with ThreadPoolExecutor(8) as pool:
        for _ in range(200):
            pool.submit(ledger.amend, WriteRecord, record.id, lambda found: attrs.evolve(found, ttl=found.ttl + 1))
    assert ledger.get(WriteRecord, record.id).ttl == 200


def test_racing_first_uses_set_the_ledger_up_once(location):
    def first_use(_):
        with contextlib.closing(open_ledger(location, Clock())) as opened:
            opened.save(a_write())
            return opened.run(lambda execute: execute("SELECT version FROM degrade_schema", ()).fetchall())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(first_use, range(8))) == [[(1,)]] * 8


def test_holder_on_another_machine_lives_as_long_as_its_lease_is_renewed(ledger, box):
    record = ledger.save(a_write(state="running", holder=ELSEWHERE, lease_until=ledger.now() + 20))

    def alive():
        return is_alive(ELSEWHERE, ledger.get(WriteRecord, record.id).lease_until, ledger.now())

    heartbeat = Heartbeat()
    heartbeat.keep(ELSEWHERE, lambda: ledger.renew(WriteRecord, record.id, ELSEWHERE, 20), lease=0.04)
    for _ in range(3):
        box.clock.advance(60)
        eventually(alive)
    heartbeat.drop(ELSEWHERE)
    eventually(lambda: not heartbeat.duty.active)
    box.clock.advance(60)
    assert not alive()


def test_lease_is_renewed_while_a_body_runs(ledger, box, mode):
    configure(lease=0.05)

    @idempotent(key="n")
    @mode.fn
    def slow(n: int) -> None:
        box.clock.advance(3600)
        later = ledger.now()
        eventually(lambda: everything(ledger, WriteRecord)[0].lease_until > later)

    assert mode.outcome(slow, 1).ok


def test_write_runs_once_and_replays(ledger, mode):
    service = Faults()

    @idempotent(key="order")
    @mode.fn
    def pay(order: str) -> tuple[int, bytes]:
        service()
        return service.hits, b"\0"

    assert mode.together(*[Call(pay, "a\0" * 10_000)] * 12) == [(1, b"\0")] * 12


def test_newer_format_is_refused_before_the_body(ledger, location, mode):
    with contextlib.closing(open_ledger(location, Clock())) as future:
        future.run(lambda execute: execute("INSERT INTO degrade_schema VALUES (?)", (schema.VERSION + 1,)))
    service = Faults()
    with pytest.raises(LedgerError, match=r"has format 2.*Upgrade degrade"):
        mode.call(idempotent(key="n")(mode.fn(lambda n: service())), 1)
    assert service.hits == 0


def test_record_that_makes_no_sense_is_a_clear_error(ledger):
    record = ledger.save(a_write())
    ledger.run(lambda execute: execute("UPDATE degrade_writes SET state = 'garbled'", ()))
    with pytest.raises(LedgerError, match="is corrupt"):
        ledger.get(WriteRecord, record.id)


def test_closed_ledger_says_so(ledger):
    ledger.save(a_write())
    ledger.close()
    with pytest.raises(LedgerError, match="closed"):
        ledger.save(a_write())


@pytest.mark.parametrize("where", [":memory:", "mysql://user:hunter2@127.0.0.1/db", "sqlite:///ledger.db"])
def test_other_kinds_of_location_are_refused(where):
    with pytest.raises(LedgerError, match="must be a file's path or a postgresql:// URL") as refusal:
        open_ledger(where, Clock())
    assert "hunter2" not in str(refusal.value)


def test_clock_is_the_real_time(location):
    with contextlib.closing(open_ledger(location, Clock())) as opened:
        assert opened.now() == pytest.approx(time.time(), abs=30)
