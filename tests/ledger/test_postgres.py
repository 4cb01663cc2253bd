import contextlib
import threading
import time

import pytest

from degrade import LedgerError, configure, idempotent
from degrade.core.clock import Clock
from degrade.ledger.opening import open_ledger
from degrade.ledger.records import WriteRecord
from tests.support.ledgers import a_write, everything
from tests.support.modes import Faults


@pytest.fixture
def location(postgres):
    return postgres.new_database()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("degrade.ledger.postgres.PATIENCE_SECONDS", 0.3)


def refusal(mode):
    service = Faults()
    with pytest.raises(LedgerError) as refused:
        mode.call(idempotent(key="n")(mode.fn(lambda n: service())), 1)
    assert service.hits == 0
    return str(refused.value)


def test_leases_follow_the_servers_clock_and_not_this_machines(location, monkeypatch):
    real, wrong = time.time(), Clock()
    wrong.time = lambda: 1000.0
    with contextlib.closing(open_ledger(location, wrong)) as ledger, monkeypatch.context() as patch:
        patch.setattr(time, "time", wrong.time)
        record = ledger.save(a_write(holder="h"))
        ledger.renew(WriteRecord, record.id, "h", 500)
        assert ledger.get(WriteRecord, record.id).lease_until == pytest.approx(real + 500, abs=60)


def test_calls_wait_out_a_restart(ledger, postgres):
    before = ledger.save(a_write())
    postgres.stop()
    starting = threading.Timer(1.2, postgres.start)
    starting.start()
    try:
        after = ledger.save(a_write(created_at=2.0))
    finally:
        starting.join()
    assert everything(ledger, WriteRecord) == [before, after]


def test_save_whose_commit_was_not_heard_of_still_counts(ledger, monkeypatch):
    run = ledger.run
    monkeypatch.setattr(ledger, "run", lambda work: (run(work), run(work))[1])
    saved = ledger.save(a_write(), a_write(created_at=2.0))
    again = ledger.save(saved)
    assert again is not None and everything(ledger, WriteRecord)[0] == again


def test_server_that_is_down_stops_the_write(ledger, postgres, impatient, mode):
    postgres.stop()
    try:
        assert "the server is up" in refusal(mode)
    finally:
        postgres.start()


def test_read_only_server_stops_the_write(ledger, postgres, location, mode):
    ledger.save(a_write())
    configure(ledger=location + "?options=-c%20default_transaction_read_only%3Don")
    assert "read-only" in refusal(mode)


def test_locked_table_stops_the_write(impatient, ledger, postgres, location, mode):
    ledger.save(a_write())
    with postgres.psycopg.connect(location) as rival:
        rival.execute("LOCK TABLE degrade_writes")
        assert "lock timeout" in refusal(mode)


def test_wrong_password_is_named_and_not_shown(box, postgres, location, mode):
    configure(ledger=location.replace(postgres.PASSWORD, "hunter2"))
    message = refusal(mode)
    assert "authentication failed" in message and "hunter2" not in message


@pytest.mark.parametrize("password", ["hun@ter2", "hun/ter2", "hun%zzter2"])
def test_malformed_url_is_not_quoted(password):
    with pytest.raises(LedgerError, match="malformed") as refused:
        open_ledger(f"postgresql://me:{password}@127.0.0.1/db", Clock())
    assert "ter2" not in str(refused.value) and refused.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgres://me:pw@db.test:6432/shop?sslmode=require", "postgresql://me@db.test:6432/shop?sslmode=require"),
        ("postgresql:///shop?password=pw&sslpassword=pw&host=/run/pg", "postgresql:///shop?host=%2Frun%2Fpg"),
    ],
)
def test_messages_name_the_ledger_without_its_secrets(url, shown):
    assert open_ledger(url, Clock()).location == shown  # nothing connects until a ledger is used


def test_commits_are_durable_whatever_the_servers_default(box, location):
    with contextlib.closing(open_ledger(location + "?options=-c%20synchronous_commit%3Doff", Clock())) as ledger:
        assert ledger.run(lambda execute: execute("SHOW synchronous_commit", ()).fetchall()) == [("on",)]
