import asyncio
import threading

import pytest
from langgraph.errors import GraphInterrupt
from pydantic_ai import ApprovalRequired

import degrade
from degrade import OutcomeUnknown, RateLimitError, Rejected, degrades_to, idempotent, irreversible, retryable
from tests.support.modes import Call, Faults, Sleep, Wait, eventually


class Bank:
    """`before` fails a request on its way in, and `after` loses its response."""

    def __init__(self, *after, before=()):
        self.before, self.after, self.requests, self.paid = Faults(*before), Faults(*after), [], []

    def tool(self, mode, *decorators, name="pay", **options):
        def pay(order: str) -> str:
            self.requests.append(degrade.request_id())
            self.before()
            if degrade.request_id() not in self.paid or not options.get("downstream_dedupes"):
                self.paid.append(degrade.request_id())
            self.after()
            return name

        pay.__name__ = pay.__qualname__ = name
        return degrade.compose(*decorators, idempotent(key="order", **options))(mode.fn(pay))

    def find(self):
        return "pay" if degrade.request_id() in self.paid else None


@pytest.mark.parametrize("error", [TimeoutError(), ConnectionError(), KeyError()])
def test_lost_response_is_not_resent(mode, box, error):
    bank, backup = Bank(error), Bank()
    pay = bank.tool(mode, retryable(on=lambda f: True), degrades_to(backup.tool(mode, name="backup")), ttl=5)
    with pytest.raises(OutcomeUnknown) as caught:
        mode.call(pay, "1")
    assert caught.value.__cause__ is error
    assert f"degrade ledger resolve {caught.value.write_id} --ledger {box.ledger} --applied" in str(caught.value)
    box.clock.advance(10**9)
    repeat = mode.outcome(pay, "1")
    assert repeat.error.write_id == caught.value.write_id and "could not tell" in repeat.notice
    assert not any(event.name == "incident_changed" for event in box.events)
    assert "degrade ledger" not in repeat.text and (len(bank.requests), backup.requests) == (1, [])


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (RateLimitError(1), {}),
        (degrade.ToolExecutionError("busy", should_retry=True, maybe_applied=False), {}),
        (ConnectionRefusedError(), {"not_applied": ConnectionRefusedError}),
    ],
)
def test_a_write_that_was_not_applied_is_retried_under_the_same_request_id(mode, box, error, options):
    bank = Bank(before=[error] * 4)
    pay = bank.tool(mode, retryable, **options)
    outcome = mode.outcome(pay, "1")
    assert outcome.error is error and not outcome.failures[0].maybe_applied
    assert mode.call(pay, "1") == "pay"
    assert (len(bank.requests), len(set(bank.requests)), len(bank.paid)) == (5, 1, 1)


def test_a_freed_key_takes_other_arguments_under_a_new_request_id(mode, box):
    seen = []

    @idempotent(key="order")
    @mode.fn
    def pay(order, amount):
        seen.append(degrade.request_id())
        if amount < 0:
            raise Rejected("negative")

    assert [mode.outcome(pay, "1", amount).ok for amount in (-1, 1)] == [False, True] and seen[0] != seen[1]


def test_one_matching_member_of_a_group_is_no_evidence(mode, box):
    bank = Bank(ExceptionGroup("both", [ConnectionRefusedError(), TimeoutError()]))
    assert isinstance(mode.outcome(bank.tool(mode, not_applied=ConnectionRefusedError), "1").error, OutcomeUnknown)


@pytest.mark.parametrize("signal", [Rejected("no"), ApprovalRequired()], ids=repr)
def test_a_signal_raised_while_handling_a_timeout_is_no_evidence(mode, box, signal):
    @idempotent(key="order")
    @mode.fn
    def pay(order):
        try:
            raise TimeoutError
        except TimeoutError:
            raise signal from None

    with pytest.raises((OutcomeUnknown, ApprovalRequired)):
        mode.call(pay, "1")
    assert isinstance(mode.outcome(pay, "1").error, OutcomeUnknown)


def test_the_callers_own_timeout_does_not_spoil_the_evidence(mode, box):
    pay = Bank(before=[Rejected("no")]).tool(mode)

    def caller():
        try:
            raise TimeoutError
        except TimeoutError:
            return (yield Call(degrade.outcome, pay, "1"))

    assert isinstance(mode.call(mode.fn(caller)).error, Rejected)


@pytest.mark.parametrize("signal", [GraphInterrupt(), ApprovalRequired()], ids=repr)
def test_a_pause_passes_through_and_the_resumed_write_runs_once(mode, box, signal):
    bank, backup = Bank(before=[signal]), Bank()
    layers = retryable, degrade.guarded, degrade.escalates, degrade.times_out(30)
    pay = bank.tool(mode, *layers, degrades_to(backup.tool(mode, name="backup")))
    with pytest.raises(type(signal)):
        mode.call(pay, "1")
    assert mode.call(pay, "1") == mode.call(pay, "1") == "pay"
    assert (len(bank.requests), len(bank.paid), backup.requests) == (2, 1, [])


@pytest.mark.parametrize("signal", [asyncio.CancelledError(), KeyboardInterrupt()], ids=repr)
def test_an_interrupted_write_is_unknown(mode, box, signal):
    pay = Bank(signal).tool(mode)
    with pytest.raises(type(signal)):
        mode.call(pay, "1")
    assert isinstance(mode.outcome(pay, "1").error, OutcomeUnknown)


def test_downstream_dedupes_sends_it_again_now_or_on_a_repeat(mode, box):
    bank = Bank(*[TimeoutError()] * 3)
    pay = bank.tool(mode, retryable(max_attempts=2), downstream_dedupes=True)
    assert isinstance(mode.outcome(pay, "1").error, OutcomeUnknown)
    assert mode.call(pay, "1") == "pay" and (len(bank.requests), len(bank.paid)) == (4, 1)


def test_a_later_refusal_never_clears_the_doubt(mode, box):
    bank, backup = Bank(TimeoutError(), before=[None, RateLimitError(), RateLimitError(), Rejected("dup")]), Bank()
    pay = bank.tool(mode, retryable, degrades_to(backup.tool(mode, name="backup")), downstream_dedupes=True)
    assert [type(mode.outcome(pay, "1").error) for _ in range(2)] == [OutcomeUnknown] * 2 and not backup.requests


def test_confirm_finds_the_result(mode, box):
    bank = Bank(TimeoutError())
    pay = bank.tool(mode, confirm=mode.fn(bank.find))
    assert [mode.outcome(pay, "1").source for _ in range(2)] == ["direct", "replay"]
    assert (len(bank.requests), box.clock.slept) == (1, [])


def test_confirms_nothing_counts_only_after_settle(mode, box):
    bank = Bank(before=[TimeoutError()])
    pay = bank.tool(mode, confirm=bank.find, settle=20)
    assert mode.outcome(pay, "1").error.retry_after == 20
    box.clock.advance(19)
    assert mode.outcome(pay, "1").error.retry_after == 1
    box.clock.advance(1)
    assert mode.call(pay, "1") == "pay" and bank.requests == bank.paid * 2


def test_a_retry_waits_out_settle_and_asks_again(mode, box):
    bank = Bank(before=[TimeoutError()])

    def slow_server():
        return "late" if box.clock.slept else None

    assert mode.call(bank.tool(mode, retryable, confirm=slow_server), "1") == "late"
    assert (box.clock.slept, len(bank.requests)) == ([30], 1)
    bank = Bank(before=[TimeoutError()])
    assert mode.call(bank.tool(mode, retryable, confirm=bank.find), "2") == "pay" and len(bank.paid) == 1


def test_a_settle_too_long_to_wait_for_leaves_it_unknown(mode, box):
    bank = Bank(before=[TimeoutError()])
    outcome = mode.outcome(bank.tool(mode, retryable, confirm=bank.find, settle=600), "1")
    assert (outcome.error.retry_after, box.clock.slept, len(bank.requests)) == (600, [], 1)


def test_a_repeat_confirms_an_earlier_callers_write(mode, box):
    bank, lookups = Bank(TimeoutError()), Faults(ConnectionError())
    pay = bank.tool(mode, retryable, confirm=lambda: lookups() or bank.find(), settle=0)
    assert isinstance(mode.outcome(pay, "1").error, OutcomeUnknown)
    assert [mode.outcome(pay, "1").source for _ in range(2)] == ["replay"] * 2
    assert (len(bank.requests), lookups.hits) == (1, 2)


def test_a_default_inside_confirm_proves_nothing(mode, box):
    bank = Bank(TimeoutError())
    lookup = degrade.defaults_to(None)(mode.fn(lambda: Faults(ConnectionError())()))
    outcome = mode.outcome(bank.tool(mode, retryable, confirm=lookup, settle=0), "1")
    assert isinstance(outcome.error, OutcomeUnknown) and len(bank.requests) == 1


@pytest.mark.parametrize(("found", "runs"), [(True, 1), (False, 2)])
def test_confirm_gives_a_bool_for_a_tool_that_returns_none(mode, box, found, runs):
    faults, asked = Faults(TimeoutError()), []

    @retryable
    @idempotent(key="order.id", confirm=lambda order: asked.append(order) or found, settle=0)
    @mode.fn
    def pay(order: dict) -> None:
        order.pop("id", None)
        faults()

    assert mode.call(pay, {"id": 1}) is None and (faults.hits, asked) == (runs, [{"id": 1}])


def test_escalates_alerts_on_an_unknown_write(mode, box):
    alerts = []
    outcome = mode.outcome(Bank(TimeoutError()).tool(mode, degrade.escalates(to=alerts.append)), "1")
    assert [alert.subject for alert in alerts] == [outcome.error.write_id] and "alerted" in outcome.notice


def stubborn(mode, release, ends, *decorators, **options):
    """A write that outlives its time limit: a thread cannot be stopped, and this task refuses to be."""
    effects = []

    def pay(order: str) -> str:
        effects.append(order)
        while not release.is_set():
            try:
                yield Wait(release)
            except asyncio.CancelledError:
                continue
        ends()
        return "late"

    layers = degrade.times_out(0.05), idempotent(key="order", **options), *decorators
    return degrade.compose(*layers)(mode.fn(pay)), effects


@pytest.mark.parametrize("error", [None, ConnectionError()])
def test_nothing_is_absent_while_the_body_runs_and_a_late_result_is_recorded(mode, box, error):
    release = threading.Event()
    pay, effects = stubborn(mode, release, Faults(error), retryable, confirm=lambda: None, settle=1)

    def scenario():
        for _ in range(2):
            box.clock.advance(1000)
            assert isinstance((yield Call(degrade.outcome, pay, "1")).error, OutcomeUnknown)
        assert effects == ["1"]
        changes = len(box.events)
        release.set()
        while not any(event.name == "write_changed" for event in box.events[changes:]):
            yield Sleep(0.005)
        return (yield Call(degrade.outcome, pay, "1"))

    outcome = mode.call(mode.fn(scenario))
    assert (outcome.source, len(effects)) == (("replay", 1) if error is None else ("direct", 2))


@pytest.mark.parametrize("dedupes", [False, True])
def test_a_repeat_that_arrives_mid_call_waits_for_the_result(mode, box, dedupes):
    release, effects = threading.Event(), []

    @idempotent(key="order", downstream_dedupes=dedupes)
    @mode.fn
    def pay(order):
        effects.append(order)
        threading.Timer(0.1, release.set).start()
        yield Wait(release)
        return "paid"

    assert mode.together(*[Call(pay, "1")] * 8) == ["paid"] * 8 and effects == ["1"]


def test_a_repeat_gives_up_with_in_progress(mode, box):
    release, started = threading.Event(), threading.Event()
    degrade.configure(write_wait=0.02)
    pay = idempotent(key="order")(mode.fn(lambda order: started.set() or (yield Wait(release))))
    first = threading.Thread(target=mode.call, args=(pay, "1"))
    first.start()
    eventually(started.is_set)
    box.clock.advance(1000)  # a lapsed lease does not make a live process dead
    with pytest.raises(degrade.InProgress):
        mode.call(pay, "1")
    release.set()
    first.join()


def test_a_write_that_calls_itself_does_not_wait_for_itself(mode, box):
    degrade.configure(write_wait=3600)
    pay = idempotent(key="order")(mode.fn(lambda order: (yield Call(pay, order))))
    assert isinstance(mode.outcome(pay, "1").error, degrade.InProgress)


def test_what_an_alternative_does_is_recorded_under_the_key(mode, box):
    bank, backup = Bank(before=[RateLimitError()]), Bank()
    pay = bank.tool(mode, degrades_to(backup.tool(mode, name="backup", ttl=1)))
    assert mode.outcome(pay, "1").source == "alternative"
    box.clock.advance(5)
    assert mode.call(pay, "1") == "backup" and (bank.paid, len(backup.paid)) == ([], 1)


def test_an_alternatives_unknown_holds_the_key_until_it_is_settled(mode, box):
    bank, backup, third = Bank(before=[RateLimitError()]), Bank(TimeoutError()), Bank()
    other = backup.tool(mode, name="backup", downstream_dedupes=True)
    layers = degrades_to(other), degrades_to(third.tool(mode, name="third"))
    pay = bank.tool(mode, *layers, downstream_dedupes=True)
    errors = [mode.outcome(pay, "1").error for _ in range(2)]
    assert errors[0].write_id == errors[1].write_id
    mode.call(other, "1")
    assert mode.call(pay, "1") == "backup" and (len(bank.requests), len(backup.paid), third.requests) == (1, 1, [])


def test_the_key_is_freed_if_no_alternative_takes_the_write(mode, box):
    bank, backup = Bank(before=[RateLimitError()]), Bank(before=[RateLimitError()])
    pay = bank.tool(mode, degrades_to(backup.tool(mode, name="backup")))
    assert isinstance(mode.outcome(pay, "1").error, RateLimitError)
    assert mode.call(pay, "1") == "pay"


def enclosing(mode, body, *decorators):
    backup, runs = Faults(), Faults()

    def outer():
        runs()
        yield from body()

    layers = retryable(on=lambda f: True), degrades_to(lambda: backup()), degrade.defaults_to(0), *decorators
    outcome = mode.outcome(degrade.compose(*layers)(mode.fn(outer)))
    return outcome, runs.hits, backup.hits


@pytest.mark.parametrize("handling", ["raised", "wrapped", "replaced"])
def test_an_unknown_write_ends_every_enclosing_pipeline(mode, any_path, handling):
    pay = Bank(TimeoutError()).tool(mode)

    def body():
        try:
            yield Call(pay, "1")
        except OutcomeUnknown as error:
            if handling == "raised":
                raise
            raise ConnectionError from (error if handling == "wrapped" else None)

    outcome, runs, backups = enclosing(mode, body)
    assert (outcome.ok, runs, backups) == (False, 1, 0) and "could not tell" in outcome.notice


def test_a_timeout_above_a_running_write_is_an_unknown_outcome(mode, box):
    release = threading.Event()
    pay = idempotent(key="order")(mode.fn(lambda order: (yield Wait(release))))
    outcome, runs, backups = enclosing(mode, lambda: (yield Call(pay, "1")), degrade.times_out(1))
    release.set()
    assert (type(outcome.error), runs, backups) == (OutcomeUnknown, 1, 0)


def test_a_tool_that_has_run_an_irreversible_one_is_not_retried_or_replaced(mode, any_path):
    sent = Faults()
    sms = irreversible(mode.fn(lambda: sent()))
    middle = degrade.guarded(mode.fn(lambda: (yield Call(sms))))

    def body():
        yield Call(middle)
        raise ConnectionError

    for times in (1, 2):
        outcome, runs, backups = enclosing(mode, body)
        assert (type(outcome.error), runs, backups, sent.hits) == (ConnectionError, 1, 0, times)


def test_it_is_retried_if_the_irreversible_one_was_refused_or_has_a_key(mode, box):
    refused, bank, faults = Faults(RateLimitError()), Bank(), Faults(ConnectionError())
    sms, pay = irreversible(mode.fn(lambda: refused())), bank.tool(mode, irreversible)

    def body():
        yield Call(pay, "1")
        faults()
        yield Call(sms)

    outcome, runs, _ = enclosing(mode, body)
    assert (outcome.source, runs, len(bank.paid)) == ("direct", 3, 1)


def test_a_refusal_after_an_irreversible_step_does_not_free_the_key(mode, box):
    sent = Faults()
    sms = irreversible(mode.fn(lambda: sent()))

    @idempotent(key="order")
    @mode.fn
    def notify(order):
        yield Call(sms)
        raise Rejected("no")

    assert [type(mode.outcome(notify, "1").error) for _ in range(2)] == [OutcomeUnknown] * 2 and sent.hits == 1


def test_an_abandoned_attempt_cannot_write_late(box):
    release, sent, refusals = threading.Event(), Faults(), []
    pay = idempotent(key="order")(lambda order: sent())

    @degrade.defaults_to("default")
    @degrade.times_out(0.01)
    def outer():
        release.wait(30)
        refusals.append(degrade.outcome(pay, "1").error)

    assert outer() == "default"
    release.set()
    assert isinstance(eventually(lambda: refusals)[0], degrade.ToolsDisabled) and sent.hits == 0
    assert degrade.outcome(pay, "1").source == "direct"


@pytest.mark.parametrize("error", [RateLimitError(), Rejected("no")], ids=repr)
@pytest.mark.parametrize("declared", [False, True])
def test_another_tools_refusal_is_no_evidence_unless_it_is_declared(mode, box, error, declared):
    charges, receipt = Faults(), degrade.guarded(mode.fn(lambda: Faults(error)()))

    @retryable(max_attempts=2)
    @idempotent(key="order", not_applied=type(error) if declared else ())
    @mode.fn
    def pay(order):
        charges()
        yield Call(receipt)

    assert type(mode.outcome(pay, "1").error) is (type(error) if declared else OutcomeUnknown)
    assert declared or charges.hits == 1


@pytest.mark.parametrize("error", [None, ConnectionError()])
def test_a_late_error_or_a_late_result_that_fails_if_refuses_stays_unknown(mode, box, error):
    release = threading.Event()
    pay, effects = stubborn(mode, release, Faults(error), degrade.fails_if(lambda value: value == "late"))

    def scenario():
        yield Call(degrade.outcome, pay, "1")
        changes = len(box.events)
        release.set()
        while len(box.events) == changes:
            yield Sleep(0.005)
        return (yield Call(degrade.outcome, pay, "1"))

    assert isinstance(mode.call(mode.fn(scenario)).error, OutcomeUnknown) and effects == ["1"]


@pytest.mark.parametrize(("found", "returns"), [([], str), ("", str), (False, bool)])
def test_an_ambiguous_answer_from_confirm_proves_nothing(mode, box, found, returns):
    faults = Faults(TimeoutError())

    def pay(order):
        faults()

    pay.__annotations__ = {"return": returns}
    tool = retryable(idempotent(key="order", confirm=lambda: found, settle=0)(mode.fn(pay)))
    assert isinstance(mode.outcome(tool, "1").error, OutcomeUnknown) and faults.hits == 1


def test_with_dedupes_a_confirm_that_finds_nothing_does_not_hold_up_the_repeat(mode, box):
    bank = Bank(before=[TimeoutError()])
    pay = bank.tool(mode, confirm=bank.find, downstream_dedupes=True, settle=600)
    assert mode.outcome(pay, "1").error.retry_after is None
    assert mode.call(pay, "1") == "pay" and (box.clock.slept, len(bank.paid)) == ([], 1)
