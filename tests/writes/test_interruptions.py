"""A write whose caller, ledger or record gives way at an awkward moment."""

import asyncio
import threading

import attrs
import pytest

import degrade
from degrade import LedgerError, OutcomeUnknown, idempotent, retryable, times_out
from degrade.core.world import runtime
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import WriteRecord
from tests.support.modes import Call, Faults, Wait, eventually


def states(box):
    return [event.state for event in box.events if event.name == "write_changed"]


def test_a_result_that_the_ledger_could_not_take_is_recorded_later_and_once(mode, box, monkeypatch):
    degrade.configure(lease=0.04)
    ledger, failures = ledger_of(runtime.world), Faults(None, LedgerError("full"), LedgerError("full"))
    save = ledger.save
    monkeypatch.setattr(ledger, "save", lambda *records: failures() or save(*records))
    runs = Faults()
    pay = idempotent(key="order")(mode.fn(lambda order: runs() or "paid"))
    assert mode.call(pay, "1") == "paid"
    eventually(lambda: states(box) == ["running", "done"])
    assert (mode.call(pay, "1"), runs.hits, failures.hits) == ("paid", 1, 4)


def test_no_alternative_runs_once_the_record_has_been_taken_away(mode, box):
    ledger, backup = ledger_of(runtime.world), Faults()

    @degrade.degrades_to(idempotent(key="order")(mode.fn(lambda order: backup())))
    @idempotent(key="order")
    @mode.fn
    def pay(order):
        (record,) = ledger.select(WriteRecord, "state = 'running'")
        ledger.save(attrs.evolve(record, state="done", holder=None))
        raise degrade.RateLimitError

    assert not mode.outcome(pay, "1").ok and backup.hits == 0


def test_an_interrupt_between_the_body_and_its_record_leaves_it_unknown(mode, box):
    interrupt = Faults(KeyboardInterrupt())
    pay = degrade.fails_if(lambda value: interrupt())(idempotent(key="order")(mode.fn(lambda order: "paid")))
    with pytest.raises(KeyboardInterrupt):
        mode.call(pay, "1")
    assert isinstance(mode.outcome(pay, "1").error, OutcomeUnknown)


def test_a_write_whose_task_is_destroyed_is_unknown(box):
    started = []

    @idempotent(key="order")
    async def pay(order):
        started.append(order)
        await asyncio.Future()

    async def scenario():
        call = pay("1")
        while (waiting := call.send(None)) and not started:
            await asyncio.wait([waiting])
        call.close()

    asyncio.run(scenario())
    eventually(lambda: states(box) == ["running", "unknown"])


def test_a_late_result_does_not_end_a_claim_that_is_being_retried(box):
    hits, release, late = Faults(), threading.Event(), threading.Event()

    @retryable
    @times_out(0.5)
    @idempotent(key="order", downstream_dedupes=True)
    def pay(order):
        hits()
        if hits.hits == 1:
            release.wait(30)
            return late.set() or "late"
        release.set(), late.wait(30), threading.Event().wait(0.05)
        return "second"

    assert pay("1") == pay("1") == "second" and states(box) == ["running", "done"]


def test_a_write_that_ran_past_its_limit_may_finish_its_inner_writes(box):
    release, inner = threading.Event(), Faults()
    step = idempotent(key="order")(lambda order: inner())
    pay = times_out(0.01)(idempotent(key="order")(lambda order: release.wait(30) and step(order)))
    assert isinstance(degrade.outcome(pay, "1").error, OutcomeUnknown)
    release.set()
    eventually(lambda: degrade.outcome(pay, "1").ok)
    assert inner.hits == 1


def test_a_repeat_waits_no_longer_than_its_own_total(mode, box):
    degrade.configure(write_wait=3600)
    release, started = threading.Event(), threading.Event()
    body = idempotent(key="order")(mode.fn(lambda order: started.set() or (yield Wait(release))))
    first = threading.Thread(target=mode.call, args=(body, "1"))
    first.start(), started.wait(30)
    assert isinstance(mode.outcome(times_out(0.02, total=0.02)(body), "1").error, degrade.InProgress)
    release.set(), first.join()


@pytest.mark.parametrize(("outer", "limit"), [(600, 30), (10, 10)])
def test_confirm_has_a_time_limit_within_the_callers(mode, box, outer, limit):
    seen = []
    pay = idempotent(key="order", confirm=lambda: seen.append(degrade.time_left()))
    pay = pay(mode.fn(lambda order: Faults(TimeoutError())()))
    mode.outcome(times_out(outer)(mode.fn(lambda: (yield Call(pay, "1")))))
    assert seen == [limit]


def test_a_hint_that_is_longer_than_settle_is_passed_on(mode, box):
    busy = degrade.ToolExecutionError("busy", should_retry=True, retry_after=900)
    pay = idempotent(key="order", confirm=lambda: None)(mode.fn(lambda order: Faults(busy)()))
    assert mode.outcome(pay, "1").error.retry_after == 900
