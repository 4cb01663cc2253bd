"""Deferred calls whose bodies call other tools."""

import pytest

from degrade import (
    Deferred,
    Escalated,
    OutcomeUnknown,
    RateLimitError,
    cached_fallback,
    configure,
    defers,
    idempotent,
    irreversible,
)
from degrade.ledger.records import JobRecord, WriteRecord
from tests.support.ledgers import everything, top_level
from tests.support.modes import Call, Faults

BUSY = RateLimitError(None)


class Flow:
    """A deferred tool that calls `inner` once its own service is back, and may fail after that."""

    def __init__(self, mode, inner, *after):
        self.heard, self.deaf, self.before, self.after = [], Faults(), Faults(BUSY), Faults(*after)

        @defers(notify=lambda ended: self.deaf() or self.heard.append(ended))
        @mode.fn
        @top_level
        def follow_up(order: str) -> str:
            self.before()
            found = yield Call(inner, order)
            self.after()
            return found

        self.tool = follow_up
        self.job_id = mode.outcome(follow_up, "o1").error.job_id


def sms(mode, *faults):
    service = Faults(*faults)

    @irreversible
    @mode.fn
    def send_sms(order: str) -> str:
        return service() or "sent"

    return send_sms, service


@pytest.mark.parametrize("marker", ["", "@idempotent(key='n', downstream_dedupes=True)"], ids=["read", "write"])
def test_job_whose_worker_was_killed_after_an_sms_does_not_send_it_again(programs, location, marker):
    programs.use(location)
    programs.write(f"""
    configure(lease=0.3)

    @irreversible
    def send_sms(n: int) -> None:
        note("sms")

    {marker}
    @defers(notify=lambda ended: note(type(ended.error).__name__, to="told"))
    def follow_up(n: int) -> None:
        service()
        send_sms(n)
        if not os.path.exists("died"):
            note(to="died")
            die()

    if __name__ == "__main__":
        note(to="down")
        outcome(follow_up, 1)
        os.remove("down")
        threading.Event().wait()
    """)
    programs.run("app.py", status=-9)
    programs.run("-m", "degrade", "worker", "app", "--drain")
    assert programs.lines() == ["sms"] and programs.lines("told") == ["OutcomeUnknown"]
    assert [(job.state, job.irreversible) for job in programs.records(JobRecord)] == [("dead", "send_sms")]


@pytest.mark.parametrize("fault", [ConnectionError(), SystemExit()], ids=repr)
def test_job_that_fails_after_an_sms_runs_again_only_when_a_person_says_that_none_went_out(box, command, mode, fault):
    send_sms, service = sms(mode)
    flow = Flow(mode, send_sms, fault)
    assert [box.run_deferred() for _ in range(2)] == [1, 0] and type(flow.heard[0].error) is Escalated
    assert "has started send_sms" in command("retry", flow.job_id)
    command("resolve", flow.job_id, "--not-applied")
    assert box.run_deferred() == 0 and service.hits == 1
    command("retry", flow.job_id)
    assert box.run_deferred() == 1 and flow.heard[-1].value == "sent"


def test_job_goes_on_when_its_sms_was_refused(ledger, box, mode):
    send_sms, service = sms(mode, BUSY)
    flow = Flow(mode, send_sms)
    assert [box.run_deferred() for _ in range(3)] == [1, 1, 0]
    assert service.hits == 2 and flow.heard[0].value == "sent"


def test_sms_does_not_go_out_once_somebody_else_has_taken_the_job(ledger, box, mode):
    send_sms, service = sms(mode)

    def taken_meanwhile(order):
        ledger.amend(JobRecord, flow.job_id, lambda job: job)
        return (yield Call(send_sms, order))

    flow = Flow(mode, mode.fn(taken_meanwhile))
    box.run_deferred()
    assert service.hits == 0 and not flow.heard


@pytest.mark.parametrize("deaf", [0, 1])
def test_notify_hears_that_a_write_inside_the_job_is_unknown(ledger, box, mode, deaf):
    @idempotent(key="order")
    @mode.fn
    def refund(order: str) -> str:
        raise TimeoutError

    flow = Flow(mode, refund)
    flow.deaf.script = [ConnectionError()] * deaf
    box.run_deferred(), box.run_deferred()
    (ended,), (write,) = flow.heard, everything(ledger, WriteRecord)
    assert type(ended.error) is OutcomeUnknown and ended.error.write_id == write.id
    assert "whether “refund”" in ended.notice


def test_notify_hears_that_a_write_inside_the_job_is_queued(ledger, box, mode):
    @idempotent(key="order")
    @defers
    @mode.fn
    @top_level
    def refund(order: str) -> str:
        raise RateLimitError(3600)

    flow = Flow(mode, refund)
    box.run_deferred()
    (ended,), (write,) = flow.heard, everything(ledger, WriteRecord)
    assert type(ended.error) is Deferred and ended.error.job_id == write.job and "“refund”" in ended.notice


def test_job_is_not_done_because_a_write_inside_it_was(ledger, box, mode):
    @idempotent(key="order")
    @mode.fn
    def refund(order: str) -> object:
        return object()  # cannot be stored, so a repeat raises AlreadyDone

    mode.call(refund, "o1")
    flow = Flow(mode, refund)
    box.run_deferred()
    assert ledger.get(JobRecord, flow.job_id).state == "dead"


def test_notify_that_is_tried_again_still_hears_that_the_data_is_stale(ledger, box, mode):
    service = Faults(None, then=ConnectionError())

    @cached_fallback(max_age=3600)
    @mode.fn
    def track(order: str) -> str:
        return service() or "Leipzig"

    mode.call(track, "o1")
    box.clock.advance(600)
    flow = Flow(mode, track)
    flow.deaf.script = [ConnectionError()]
    box.run_deferred(), box.run_deferred()
    (ended,) = flow.heard
    assert ended.value == "Leipzig" and "10 minutes old" in ended.notice and ended.age >= 600


def test_call_that_comes_while_an_ended_jobs_notify_is_owed_gets_a_job_of_its_own(ledger, box, mode):
    flow = Flow(mode, mode.fn(lambda order: "found"))
    flow.deaf.script = [ConnectionError()]
    box.run_deferred()
    flow.before.script = [BUSY] * 2
    later, again = (mode.outcome(flow.tool, "o1").error.job_id for _ in range(2))
    assert later == again != flow.job_id
    box.run_deferred()
    assert [ended.value for ended in flow.heard] == ["found", "found"]


@pytest.mark.parametrize("fails_in", ["sms", "notify"])
def test_notify_that_has_sent_an_sms_is_escalated_and_not_repeated(ledger, box, mode, fails_in):
    send_sms, service = sms(mode, *[TimeoutError()] * (fails_in == "sms"))
    desk, alerts = Faults(BUSY), []
    configure(alerter=alerts.append)

    @mode.fn
    def tell(ended):
        yield Call(send_sms, f"wording {service.hits}")
        raise ConnectionError

    @defers(notify=tell)
    @mode.fn
    @top_level
    def report() -> None:
        desk()

    mode.outcome(report)
    assert [box.run_deferred() for _ in range(2)] == [1, 0] and service.hits == 1
    assert "after running send_sms" in alerts[0].text


def test_notify_that_is_heard_again_after_a_crash_does_not_send_its_sms_again(programs):
    programs.write("""
    configure(lease=0.3)

    @irreversible
    def send_sms() -> None:
        note("sms")

    def tell(ended):
        send_sms()
        note(to="told")
        if not os.path.exists("died"):
            note(to="died")
            die()

    @defers(notify=tell)
    def report() -> None:
        service()

    if __name__ == "__main__":
        note(to="down")
        outcome(report)
        os.remove("down")
        threading.Event().wait()
    """)
    programs.run("app.py", status=-9)
    programs.run("-m", "degrade", "worker", "app", "--drain")
    assert programs.lines() == ["sms"] and len(programs.lines("told")) == 2


def test_result_of_a_job_is_not_cached_as_its_callers(ledger, box, mode):
    service = Faults(BUSY, None, BUSY)

    @cached_fallback
    @defers
    @mode.fn
    @top_level
    def orders() -> None:
        service()

    mode.outcome(orders)
    assert box.run_deferred() == 1 and mode.outcome(orders).source == "deferred"
