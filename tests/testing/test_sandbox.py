import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import degrade
from degrade import Circuit, cached_fallback, defers, guarded, idempotent, retryable, times_out
from degrade.testing import Fail, Outage, inject, sandbox
from tests.support.modes import Faults, Sleep

delivered = []


@defers
def deliver(parcel: str) -> None:
    delivered.append(parcel)


def test_each_has_its_own_circuits_for_tools_decorated_earlier(mode):
    circuit = Circuit("shop", consecutive=1)
    tool = guarded(circuit)(mode.fn(lambda: "ok"))
    assert mode.call(tool) == "ok"
    with sandbox():
        circuit.open()
        with sandbox():
            assert mode.call(tool) == "ok"
        assert isinstance(mode.outcome(tool).error, degrade.CircuitOpen)
    assert mode.call(tool) == "ok"


def test_each_has_its_own_caches(mode):
    service = Faults(None, then=ConnectionError())
    tool = cached_fallback(shared=True)(mode.fn(lambda: service() or "ok"))
    mode.call(tool)
    with sandbox():
        assert mode.outcome(tool).source == "failed"
    assert mode.outcome(tool).source == "cache"


def test_each_has_its_own_retry_budgets(mode):
    service = Faults(then=ConnectionError())
    tool = retryable(first_wait=0)(mode.fn(lambda: service()))
    for _ in range(2):
        with sandbox():
            attempts = [mode.outcome(tool).attempts for _ in range(70)]
        assert attempts[0] == 3 and 1 in attempts


def test_each_has_its_own_settings(tmp_path):
    def kind():
        return degrade.classify(KeyError()).kind

    heard, tool = [], idempotent(key="key")(lambda key: key)
    with sandbox():
        degrade.configure(errors={KeyError: degrade.Kind.TRANSIENT}, observers=[heard.append], ledger=tmp_path / "db")
        with sandbox() as inner:
            assert (kind(), tool("a")) == ("broken", "a")
            assert inner.events and not heard and not (tmp_path / "db").exists()
        assert kind() == "transient"
    assert kind() == "broken"


def test_each_has_its_own_ledger_which_goes_with_it(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEGRADE_LEDGER", str(tmp_path / "production.db"))
    tool = idempotent(key="key")(mode.fn(lambda key: key))
    for _ in range(2):
        with sandbox() as box:
            assert [mode.outcome(tool, "a").source for _ in range(2)] == ["direct", "replay"]
            assert os.path.exists(box.ledger)
        assert not os.path.exists(os.path.dirname(box.ledger))
    assert list(tmp_path.iterdir()) == []


def test_it_applies_to_threads_that_were_started_earlier(mode):
    service = Faults(ConnectionError())
    tool = retryable(first_wait=1000, max_retry_wait=1000)(mode.fn(lambda: service()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with sandbox() as box:
            pool.submit(mode.call, tool).result()
    assert len(box.clock.slept) == 1 and 500 <= box.clock.slept[0] <= 1000
    assert "retry_scheduled" in [event.name for event in box.events]


def test_it_is_left_when_the_block_raises():
    with pytest.raises(KeyError), sandbox() as box:
        raise KeyError
    retryable(lambda: None)()
    assert box.events == []


def test_advancing_the_clock_ages_a_cache(mode, box):
    tool = cached_fallback(max_age=60, shared=True)(mode.fn(lambda: "ok"))
    with inject(tool, None, Outage()):
        mode.call(tool)
        box.clock.advance(45)
        assert mode.outcome(tool).age == 45
        box.clock.advance(16)
        assert not mode.outcome(tool).ok


def test_time_limits_still_cut_a_body_off(mode, box):
    @times_out(0.02)
    @mode.fn
    def slow():
        yield Sleep(0.5)

    assert isinstance(mode.outcome(slow).error, degrade.AttemptTimeout)


def test_deferred_jobs_wait_for_the_test(box):
    delivered.clear()
    with inject(deliver, Fail(), Fail()):
        with pytest.raises(degrade.Deferred):
            deliver("a")
        assert (box.run_deferred(), delivered) == (1, [])
        assert (box.run_deferred(), delivered) == (1, ["a"])
    assert box.run_deferred() == 0
