"""Writes made inside wrappers, sub-agents and other users' turns."""

import contextvars
import threading

import pytest

import degrade
from degrade import FallbackPolicy, MemoryState, TurnInput, WriteConflict, for_model, outcome, turn
from tests.support.modes import Call, Faults
from tests.turns.desk import Desk

HI = TurnInput("hi", user_id="u", session_id="s")


def run(mode, body, inp=HI, **options):
    return mode.call(turn(**options)(mode.fn(body)), inp)


def test_sms_inside_a_tool_that_failed_is_told_of_and_not_sent_again_in_other_words(mode, box):
    desk = Desk(mode)

    @mode.fn
    def messenger(text):
        yield Call(desk.sms, text)
        raise ConnectionError

    def body(inp):
        return (yield Call(for_model(messenger), "first")), (yield Call(outcome, messenger, "second"))

    read, again = run(mode, body).value
    assert "“send sms” went through" in read and type(again.error) is WriteConflict and desk.log == ["sms first"]


def test_failure_tells_of_a_write_from_an_earlier_attempt(mode, box):
    desk, before = Desk(mode), Faults(None, then=ConnectionError())

    @degrade.retryable
    @mode.fn
    def checkout():
        before()
        yield Call(desk.ticket, "A")
        raise ConnectionError

    assert "“create ticket” went through" in mode.outcome(checkout).notice


def test_sms_that_runs_on_past_its_callers_time_limit_is_not_sent_again(box):
    sent, release = [], threading.Event()

    @degrade.irreversible
    def send_sms(text):
        sent.append(text)
        release.wait(30)

    @degrade.times_out(2)
    def tell(text):
        send_sms(text)

    answer = turn(lambda inp: [type(outcome(tell, text).error) for text in ("first", "second")])
    assert answer(HI).value == [degrade.OutcomeUnknown, WriteConflict]
    release.set()
    assert sent == ["first"]


def test_sub_agent_that_fails_bars_only_what_it_has_sent(mode, box):
    desk, model = Desk(mode), Faults(ConnectionError())
    research = turn(mode.fn(lambda inp: model()))

    def body(inp):
        yield Call(desk.sms, "to the buyer")
        yield Call(research, TurnInput("look it up"))
        yield Call(desk.sms, "to the seller")

    assert run(mode, body).status == "success" and desk.log == ["sms to the buyer", "sms to the seller"]


@pytest.mark.parametrize("retry", ["tool", "turn"])
def test_sms_in_another_users_turn_is_not_repeated_by_a_retry_around_it(mode, box, retry):
    desk = Desk(mode)
    seller = turn(mode.fn(lambda inp: (yield Call(desk.sms, "new order"))))

    @degrade.retryable(max_attempts=3 if retry == "tool" else 1)
    @mode.fn
    def place():
        yield Call(seller, TurnInput("tell them", user_id="seller"))
        raise ConnectionError

    assert run(mode, lambda inp: (yield Call(place))).attempt_count == 3 and desk.log == ["sms new order"]


def test_trouble_with_one_users_sms_does_not_hold_up_anothers(mode, box):
    desk = Desk(mode)
    desk.sms_faults.script = [TimeoutError()]
    tell = turn(mode.fn(lambda inp: (yield Call(outcome, desk.sms, inp.user_id))))

    def body(inp):
        for user in ("ann", "bob", "ann"):
            yield Call(tell, TurnInput("tell them", user_id=user))

    run(mode, body)
    assert desk.log == ["sms ann", "sms bob"]


@pytest.mark.parametrize("late", ["in the retry", "after the turn"])
def test_failed_attempt_that_runs_another_users_turn_late_does_not_double_its_sms(mode, box, late):
    desk, contexts = Desk(mode), []
    seller = turn(mode.fn(lambda inp: (yield Call(outcome, desk.sms, "new order"))))

    def tell():
        return mode.call(seller, TurnInput("tell them", user_id="seller"))

    @turn
    def answer(inp):
        if inp.attempt == 1:
            contexts.append(contextvars.copy_context())
            raise ConnectionError
        if late == "in the retry":
            contexts[0].run(tell)
        tell()

    answer(HI), contexts[0].run(tell)
    assert desk.log == ["sms new order"]


def test_sms_that_went_out_through_its_alternative_does_not_hold_up_the_next(mode, box):
    desk, main = Desk(mode), Faults(then=degrade.RateLimitError())
    sms = degrade.degrades_to(desk.sms)(degrade.irreversible(mode.fn(lambda text: main())))

    def body(inp):
        yield Call(sms, "to ann")
        yield Call(sms, "to bob")

    run(mode, body)
    assert desk.log == ["sms to ann", "sms to bob"]


def test_observers_calls_are_no_part_of_the_turn_that_it_watches(mode, box):
    ship = degrade.defaults_to(None)(lambda event: 1 / 0)
    result = run(mode, lambda inp: (yield Call(degrade.retryable(mode.fn(lambda: 1)))), observer=ship)
    assert (result.status, result.notices) == ("success", ())


def test_task_from_a_failed_attempt_shares_nothing_with_another_users_turn(mode, box):
    desk, contexts = Desk(mode), []
    run(mode, lambda inp: (yield Call(desk.sms, "cancelled")))

    def fails(inp):
        contexts.append(contextvars.copy_context())
        raise ConnectionError

    def bobs(inp):
        return inp.notes, (yield Call(outcome, desk.ticket, "B")).ok, (yield Call(outcome, desk.sms, "late")).ok

    run(mode, fails, TurnInput("again", user_id="u", session_id="s"))
    assert contexts[0].run(run, mode, bobs, TurnInput("hi", user_id="bob")).value == ((), True, True)


def test_sub_agent_keeps_apart_the_users_of_one_session(mode, box):
    @turn(state=MemoryState())
    @mode.fn
    def sub_agent(inp):
        inp.history.append(inp.user_message)
        return inp.history

    def body(inp):
        return (yield Call(sub_agent, TurnInput(inp.user_message, session_id=inp.session_id))).value

    seen = [run(mode, body, TurnInput(user, user_id=user, session_id="room")).value for user in ("ann", "bob", "ann")]
    assert seen == [["ann"], ["bob"], ["ann", "ann"]]


def test_router_that_passes_on_a_template_still_tells_of_the_write(mode, box):
    desk = Desk(mode, undo=None)

    @turn(FallbackPolicy(max_attempts=1), template="Sorry.")
    @mode.fn
    def billing(inp):
        yield Call(desk.ticket, "A")
        raise TimeoutError

    result = run(mode, lambda inp: (yield Call(billing, TurnInput("pay"))).value)
    assert result.value == "Sorry." and "“create ticket” was done" in result.text


def test_sub_agent_cannot_write_in_the_outer_turns_step_with_no_tools(mode, box):
    desk = Desk(mode)
    sub_agent = turn(mode.fn(lambda inp: (yield Call(outcome, desk.ticket, "A")).error))

    def body(inp):
        if not inp.skip_tool_calls:
            raise ValueError
        return (yield Call(sub_agent, TurnInput("do it"))).value

    assert type(run(mode, body).value) is degrade.ToolsDisabled and not desk.log


def test_alternative_of_an_allowed_write_is_allowed(mode, box):
    desk = Desk(mode)

    @degrade.degrades_to(desk.sms)
    @degrade.irreversible
    @mode.fn
    def push(text):
        raise degrade.RateLimitError()

    run(mode, lambda inp: (yield Call(push, "hi")), policy=FallbackPolicy(allowed_tools=["push"]))
    assert desk.log == ["sms hi"]
