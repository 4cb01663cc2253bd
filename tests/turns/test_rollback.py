import asyncio
import contextvars
import multiprocessing
import os
import signal
import threading

import pytest
from langgraph.errors import GraphInterrupt
from pydantic_ai.exceptions import UsageLimitExceeded

import degrade
from degrade import FallbackPolicy, TurnInput, WriteConflict, for_model, outcome, turn
from degrade.core.world import runtime
from degrade.ledger.opening import ledger_of
from degrade.turns import rollback
from tests.support.modes import Call, Faults, Sleep, Wait, eventually
from tests.turns.desk import Desk, effects

HI = TurnInput("hi", user_id="u", session_id="s")
ONCE = FallbackPolicy(max_attempts=1)


def failing(mode, body, policy=ONCE, notes=None, inp=HI):
    """A turn whose model fails after `body`, and also with tools off."""

    @turn(policy, template="Sorry.")
    @mode.fn
    def answer(inp):
        if notes is not None:
            notes.append(" ".join(inp.notes))
        if not inp.skip_tool_calls:
            yield from body(inp)
        raise TimeoutError

    return mode.call(answer, inp)


def calls(*steps):
    def body(inp):
        for step in steps:  # noqa: UP028 - a tuple's iterator cannot be sent to
            yield step

    return body


def test_a_reworded_retry_leaves_one_ticket_and_one_sms(mode, box):
    desk, seen = Desk(mode), []

    @turn
    @mode.fn
    def answer(inp):
        seen.append(inp.notes)
        ticket = yield Call(for_model(desk.ticket), "42", f"wording {inp.attempt}")
        seen.append((yield Call(for_model(desk.sms), f"{ticket}, wording {inp.attempt}")))
        if inp.attempt == 1:
            raise TimeoutError
        return ticket

    result = mode.call(answer, HI)
    assert desk.log == ["opened 42", "sms T1, wording 1"] and (result.text, result.notices) == ("T1", ())
    assert effects(result) == ["create_ticket done", "send_sms done"]
    assert "send_sms was already carried out in this turn. Do not repeat it." in seen[2]
    assert "not carried out" in seen[3]


def test_writes_are_undone_newest_first_and_run_again_under_new_request_ids(mode, box):
    desk, notes = Desk(mode), []
    result = failing(mode, calls(*(Call(for_model(desk.ticket), x) for x in "ABA")), FallbackPolicy(), notes)
    assert desk.log == ["opened A", "opened B", "closed B", "closed A"] * 2
    assert (effects(result), result.text) == (["create_ticket undone"] * 4, "Sorry.")
    assert "undone" in notes[1] and "T1" not in notes[1] + notes[2]


def test_a_tool_error_that_the_model_recovers_from_undoes_nothing(mode, box):
    desk, broken = Desk(mode), for_model(mode.fn(lambda: 1 / 0))
    result = mode.call(turn(mode.fn(calls(Call(desk.ticket, "A"), Call(broken)))), HI)
    assert (desk.log, result.status) == (["opened A"], "partial")


@pytest.mark.parametrize("sms_fault", [None, TimeoutError()])
def test_rollback_stops_at_an_irreversible_write(mode, box, sms_fault):
    desk, notes = Desk(mode), []
    desk.sms_faults.then = sms_fault
    result = failing(
        mode, calls(Call(desk.ticket, "A"), Call(outcome, desk.sms, "x"), Call(desk.ticket, "B")), ONCE, notes
    )
    assert desk.log == ["opened A", "sms x", "opened B", "closed B"]
    assert result.notices[0] == "“create ticket” was done, so there is no need to ask again."
    assert ("could not tell" if sms_fault else "was done") in result.notices[1] and len(result.notices) == 2
    assert (
        "create_ticket (call 1) was already" in notes[1]
        and "create_ticket (call 2) was carried out and then" in notes[1]
    )


def test_a_refused_irreversible_write_is_no_point_of_no_return(mode, box):
    desk = Desk(mode)
    desk.sms_faults.then = degrade.Rejected("bad number")
    result = failing(mode, calls(Call(desk.ticket, "A"), Call(outcome, desk.sms, "x")))
    assert effects(result) == ["create_ticket undone"]


@degrade.defers
@degrade.idempotent(key="order")
def refund(order: str) -> None:
    raise degrade.RateLimitError(60)


def test_rollback_stops_at_a_queued_write(mode, box):
    desk = Desk(mode)
    result = failing(mode, calls(Call(desk.ticket, "A"), Call(refund, "A")))
    assert effects(result) == ["create_ticket done", "refund queued"]
    assert sum("queued" in notice for notice in result.notices) == 1


def test_a_write_with_no_undo_stays_and_earlier_ones_are_still_undone(mode, box):
    desk, note = Desk(mode), degrade.idempotent(key="x")(mode.fn(lambda x: None))
    assert effects(failing(mode, calls(Call(desk.ticket, "A"), Call(note, 1)))) == [
        "create_ticket undone",
        "<lambda> done",
    ]


def test_a_write_that_was_only_replayed_stays(mode, box):
    desk = Desk(mode, shared=True)
    mode.call(desk.ticket, "A")
    assert effects(failing(mode, calls(Call(desk.ticket, "A")))) == ["create_ticket done"] and desk.open


def test_a_write_that_another_caller_has_been_given_stays(mode, box):
    desk = Desk(mode, shared=True)

    def body(inp):
        yield Call(desk.ticket, "A")
        other = threading.Thread(target=mode.call, args=(desk.ticket, "A"))
        other.start(), other.join()

    assert effects(failing(mode, body)) == ["create_ticket done"] and desk.log == ["opened A"]


def test_a_failed_undo_is_reported_and_the_others_still_run(mode, box):
    desk = Desk(mode)
    desk.undo_faults.script = [ConnectionError()]
    result = failing(mode, calls(Call(desk.ticket, "A"), Call(desk.ticket, "B")), FallbackPolicy())
    assert desk.log == ["opened A", "opened B", "closed A", "opened A", "closed A"]
    assert "create_ticket undo_failed" in effects(result) and "could not take it back" in result.text
    assert any(isinstance(failure.error, ConnectionError) for failure in result.reported_failures)


def test_an_undo_that_hangs_is_bounded(mode, box, monkeypatch):
    monkeypatch.setattr(rollback, "UNDO_SECONDS", 0.02)
    release = threading.Event()
    desk = Desk(mode, undo=lambda ticket: release.wait(30))
    assert effects(failing(mode, calls(Call(desk.ticket, "A")))) == ["create_ticket undo_failed"]
    release.set()
    eventually(lambda: any(event.state == "undone" for event in box.events))


def test_an_undo_of_either_kind_may_be_a_decorated_write(mode, box):
    closed = []

    @degrade.irreversible
    async def close(ticket):
        closed.append(ticket)

    failing(mode, calls(Call(Desk(mode, undo=close).ticket, "A")))
    assert closed == ["T1"]


@pytest.mark.parametrize(
    ("found", "settle", "left"), [(True, 30, ["undone"]), (False, 30, ["unknown"]), (False, 5, [])]
)
def test_an_unknown_write_is_confirmed_before_the_undoing(mode, box, found, settle, left):
    lookups = Faults(ConnectionError())
    desk = Desk(mode, confirm=lambda: lookups() or (desk.find() if found else None), settle=settle)
    desk.lost.then = TimeoutError()

    def body(inp):
        yield Call(outcome, desk.ticket, "A")
        box.clock.advance(10)

    assert [effect.state for effect in failing(mode, body).effects] == left and lookups.hits == 2


def test_an_alternatives_write_is_undone_by_its_own_undo(mode, box):
    desk, wrong, faults = Desk(mode), Faults(), Faults(degrade.RateLimitError())

    @degrade.degrades_to(desk.ticket)
    @degrade.idempotent(key="order", undo=lambda ticket: wrong(), shared=True)
    @mode.fn
    def primary(order: str) -> str:
        faults()
        return "P1"

    result = failing(mode, calls(Call(primary, "A"), Call(primary, "A")))
    assert (desk.log, wrong.hits, effects(result)) == (["opened A", "closed A"], 0, ["create_ticket undone"])
    assert mode.call(primary, "A") == "P1"


@pytest.mark.parametrize(("undo", "log"), [(None, ["opened A"]), (lambda result: None, ["opened A", "closed A"])])
def test_a_write_inside_another_stays_if_that_one_does(mode, box, undo, log):
    desk = Desk(mode)
    outer = degrade.idempotent(key="order", undo=undo)(mode.fn(lambda order: (yield Call(desk.ticket, order))))
    failing(mode, calls(Call(outer, "A")))
    assert desk.log == log


def test_a_write_in_flight_is_waited_for_and_undone(mode, box):
    log, started = [], threading.Event()

    @degrade.idempotent(key="order", undo=log.append)
    def slow(order):
        started.set()
        threading.Event().wait(0.1)
        return "undone"

    def body(inp):
        threading.Thread(target=contextvars.copy_context().run, args=(slow, "A")).start()
        yield Wait(started)

    assert effects(failing(mode, body)) == ["slow undone"] and log == ["undone"]


def test_a_write_that_outlasts_the_wait_is_unknown_and_holds_what_came_before(mode, box, monkeypatch):
    monkeypatch.setattr(rollback, "IN_FLIGHT_SECONDS", 0.02)
    desk, started, release = Desk(mode), threading.Event(), threading.Event()
    sms = degrade.irreversible(lambda: started.set() or release.wait(30))

    def body(inp):
        yield Call(desk.ticket, "A")
        threading.Thread(target=contextvars.copy_context().run, args=(sms,)).start()
        yield Wait(started)

    result = failing(mode, body)
    release.set()
    assert effects(result) == ["create_ticket done", "<lambda> unknown"]


def test_tools_called_late_by_a_failed_attempt_refuse_to_run(mode, box):
    desk, contexts = Desk(mode), []
    failing(mode, lambda inp: iter(contexts.append(contextvars.copy_context()) or ()))
    for tool in (desk.ticket, degrade.retryable(mode.fn(lambda x: x))):
        assert isinstance(contexts[0].run(mode.outcome, tool, "A").error, degrade.ToolsDisabled)
    assert desk.log == []


def test_in_a_healthy_attempt_identical_calls_replay_and_others_run(mode, box):
    desk = Desk(mode)
    mode.call(turn(mode.fn(calls(Call(desk.sms, "x"), Call(desk.sms, text="x"), Call(desk.sms, "y")))), HI)
    mode.call(desk.sms, "x"), mode.call(desk.sms, "x")
    assert desk.log == ["sms x", "sms y", "sms x", "sms x"]


def test_after_an_unknown_outcome_no_other_call_runs(mode, box):
    desk = Desk(mode)
    desk.sms_faults.script = [TimeoutError()]

    def body(inp):
        return [
            (yield Call(outcome, desk.sms, "x")),
            (yield Call(outcome, desk.sms, "y")),
            (yield Call(outcome, desk.sms, "x")),
        ]

    result = mode.call(turn(mode.fn(body)), HI)
    assert [type(each.error) for each in result.value] == [
        degrade.OutcomeUnknown,
        WriteConflict,
        degrade.OutcomeUnknown,
    ]
    assert desk.log == ["sms x"] and len(result.notices) == 1


def test_another_instances_identical_call_is_refused_and_not_lost_in_silence(mode, box):
    class Phone:
        send = degrade.irreversible(mode.fn(lambda self, text: None))

    def body(inp):
        return [(yield Call(outcome, Phone().send, "x")).error, (yield Call(outcome, Phone().send, "x")).error]

    first, second = mode.call(turn(mode.fn(body)), HI).value
    assert first is None and isinstance(second, WriteConflict)


def test_with_a_key_other_keys_still_run_after_a_failure(mode, box):
    desk = Desk(mode)
    sms = degrade.idempotent(key="phone", ignore="text", within="turn")(desk.sms)

    def body(inp):
        for phone in range(inp.attempt):
            yield Call(sms, f"{phone} in attempt {inp.attempt}", str(phone))

    failing(mode, body, FallbackPolicy())
    assert desk.log == ["sms 0 in attempt 1", "sms 1 in attempt 2"]


def test_a_cancelled_turn_finishes_its_undo_first(box):
    log = []

    async def scenario():
        written, undoing = asyncio.Event(), asyncio.Event()

        async def undo(result):
            undoing.set()
            await asyncio.sleep(0.02)
            log.append("undone")

        @degrade.idempotent(key="x", undo=undo)
        async def write(x): ...

        @turn(template="Sorry")
        async def answer(inp):
            await write(1)
            written.set()
            await asyncio.sleep(30)

        task = asyncio.create_task(answer(HI))
        for moment in (written, undoing):
            await moment.wait()
            task.cancel()
        await asyncio.wait([task])
        log.append(task.cancelled())

    asyncio.run(scenario())
    assert log == ["undone", True]


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), UsageLimitExceeded("limit")], ids=lambda e: type(e).__name__)
def test_a_stop_rolls_back_and_propagates(mode, box, stop):
    desk = Desk(mode)
    with pytest.raises(type(stop)):
        failing(mode, calls(Call(desk.ticket, "A"), Call(Faults(stop))))
    assert desk.log == ["opened A", "closed A"]


def test_a_pause_keeps_its_writes_and_the_resumed_turn_knows_them(mode, box):
    desk, pause, notes = Desk(mode), Faults(GraphInterrupt()), []

    @turn
    @mode.fn
    def answer(inp):
        notes.append(inp.notes)
        yield from calls(Call(desk.ticket, "A"), Call(desk.sms, "x"), Call(pause), Call(desk.sms, "approved"))(inp)

    with pytest.raises(GraphInterrupt):
        mode.call(answer, HI)
    result = mode.call(answer, HI)
    assert desk.log == ["opened A", "sms x", "sms approved"] and len(notes[1]) == 2
    assert effects(result) == ["create_ticket done", "send_sms done", "send_sms done"]


def test_a_pause_that_the_framework_caught_gives_status_paused(mode, box):
    tool = degrade.retryable(mode.fn(lambda: Faults(GraphInterrupt())()))

    def body(inp):
        try:
            yield Call(tool)
        except GraphInterrupt:
            return "waiting"

    result = mode.call(turn(mode.fn(body)), HI)
    assert (result.status, result.value, result.is_success) == ("paused", "waiting", False)


def test_a_pause_does_not_lift_the_bar_of_a_failed_attempt(mode, box):
    desk, faults = Desk(mode), Faults(TimeoutError(), GraphInterrupt())
    answer = turn(mode.fn(lambda inp: [(yield Call(outcome, desk.sms, f"wording {faults.hits}")), faults()]))
    with pytest.raises(GraphInterrupt):
        mode.call(answer, HI)
    mode.call(answer, HI)
    assert desk.log == ["sms wording 0"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_turn_run_again_after_a_crash_does_not_reword_its_sms(mode, box):
    desk, notes = Desk(mode), []

    def crash():
        failing(mode, calls(Call(desk.sms, "first wording"), Call(os.kill, os.getpid(), signal.SIGKILL)))

    child = multiprocessing.get_context("fork").Process(target=crash)
    child.start(), child.join()
    result = failing(mode, calls(Call(desk.sms, "other wording")), ONCE, notes)
    assert (child.exitcode, desk.log, effects(result)) == (-9, [], ["send_sms done"])
    assert "already carried out" in notes[0] and "was done" in result.text


def test_two_workers_given_the_same_turn_send_one_sms(mode, box):
    desk = Desk(mode)

    @turn
    @mode.fn
    def answer(inp, wording):
        yield Call(outcome, desk.sms, wording)
        yield Sleep(0.05)

    mode.together(Call(answer, HI, "a"), Call(answer, HI, "b"))
    assert len(desk.log) == 1


def test_later_turns_of_the_session_hear_of_irreversible_actions(mode, box):
    desk = Desk(mode)
    mode.call(turn(mode.fn(calls(Call(desk.sms, "x"), Call(desk.ticket, "A")))), HI)
    ask = turn(mode.fn(lambda inp: inp.notes))
    (note,) = mode.call(ask, TurnInput("and?", user_id="u", session_id="s")).value
    assert "earlier turn" in note and "send_sms was carried out" in note
    assert mode.call(ask, TurnInput("and?", user_id="other", session_id="s")).value == ()


def test_a_turn_inside_a_turn_is_part_of_it(mode, box):
    desk, count = Desk(mode), Faults()

    @turn
    @mode.fn
    def sub_agent(inp):
        count()
        yield Call(outcome, desk.sms, f"wording {count.hits}")
        yield Call(desk.ticket, "A")

    failing(mode, lambda inp: (yield Call(sub_agent, TurnInput("do it"))), FallbackPolicy())
    assert desk.log == ["sms wording 1", "opened A", "closed A", "opened A", "closed A"]


@pytest.mark.parametrize("fault", [None, TimeoutError()])
def test_an_sms_that_its_alternative_took_is_not_sent_again_in_other_words(mode, box, fault):
    desk, main = Desk(mode), Faults(degrade.RateLimitError())
    desk.sms_faults.then = fault
    sms = degrade.degrades_to(desk.sms)(degrade.irreversible(mode.fn(lambda text: main())))
    steps = [Call(outcome, sms, "first wording")] + [Call(outcome, sms, "second wording")] * bool(fault)
    mode.call(turn(mode.fn(calls(*steps))), HI)
    mode.call(turn(mode.fn(calls(Call(outcome, sms, "delivered again")))), HI)
    assert (desk.log, main.hits) == (["sms first wording"], 1)


def test_calls_that_differ_in_a_closure_or_a_file_are_refused_and_not_lost_in_silence(mode, box):
    def sender(phone):
        return degrade.irreversible(mode.fn(lambda text: phone))

    upload = degrade.irreversible(mode.fn(lambda file: next(file)))
    steps = [(sender(1), "x"), (sender(2), "x"), (upload, (x for x in "a")), (upload, (x for x in "b"))]

    def body(inp):
        errors = []
        for step in steps:
            errors.append((yield Call(outcome, *step)).error)
        return [type(error) for error in errors]

    assert mode.call(turn(mode.fn(body)), HI).value == [type(None), WriteConflict] * 2


@pytest.mark.parametrize(
    ("marker", "last"), [(degrade.irreversible, "undone"), (degrade.idempotent("order"), "undo_failed")]
)
def test_a_marked_write_in_a_second_undo_runs_or_is_reported(mode, box, marker, last):
    released = Faults()
    release = marker(mode.fn(lambda order: released()))
    desk = Desk(mode, undo=lambda ticket, order: release(order))
    result = failing(mode, calls(Call(desk.ticket, "A")), FallbackPolicy())
    assert [effect.state for effect in result.effects] == ["undone", last]
    assert released.hits == (2 if last == "undone" else 1)


def test_undo_gets_the_result_as_it_was(mode, box):
    undone = []
    create = degrade.idempotent(key="x", undo=undone.append)(mode.fn(lambda x: {"id": 1}))
    failing(mode, lambda inp: [(yield Call(create, 1)).pop("id")])
    assert undone == [{"id": 1}]


def test_a_write_that_a_sibling_turn_was_given_stays(mode, box):
    desk, written, replayed = Desk(mode), threading.Event(), threading.Event()

    @turn(ONCE, template="Sorry")
    @mode.fn
    def first(inp):
        yield from calls(Call(desk.ticket, "A"), Call(written.set), Wait(replayed), Call(Faults(KeyError())))(inp)

    second = turn(mode.fn(calls(Wait(written), Call(desk.ticket, "A"), Call(replayed.set))))

    @turn
    def answer(inp):
        context = contextvars.copy_context()
        other = threading.Thread(target=context.run, args=(mode.call, second, TurnInput("b")))
        other.start(), mode.call(first, TurnInput("a")), other.join()

    assert effects(answer(HI)) == ["create_ticket done"]


def test_a_task_that_outlives_its_turn_runs_later_turns_as_their_own(mode, box):
    desk, contexts = Desk(mode), []
    mode.call(turn(mode.fn(lambda inp: contexts.append(contextvars.copy_context()))), HI)
    for session in ("bob", "carol"):
        contexts[0].run(mode.call, turn(mode.fn(calls(Call(desk.sms, "x")))), TurnInput("hi", session_id=session))
    assert desk.log == ["sms x"] * 2


def test_a_write_that_is_settled_before_the_turn_ends_is_owed_no_notice(mode, box):
    desk = Desk(mode, downstream_dedupes=True, shared=True)
    desk.lost.script = [TimeoutError()]

    def body(inp):
        yield Call(outcome, desk.ticket, "A")
        other = threading.Thread(target=mode.call, args=(desk.ticket, "A"))
        other.start(), other.join()

    result = mode.call(turn(mode.fn(body)), HI)
    assert (effects(result), result.notices) == (["create_ticket done"], ())
    assert {event.turn for event in box.events} == {HI.turn_id, None}


def test_the_result_of_a_tool_whose_inner_write_was_undone_is_void(mode, box):
    desk, notes = Desk(mode), []
    outer = for_model(mode.fn(lambda: (yield Call(desk.ticket, "A"))))
    failing(mode, calls(Call(outer)), ONCE, notes)
    assert "undone" in notes[1] and "T1" not in notes[1]


def test_nothing_is_undone_that_the_ledger_cannot_record(mode, box):
    desk = Desk(mode)
    result = failing(mode, calls(Call(desk.ticket, "A"), Call(ledger_of(runtime.world).close)))
    assert (desk.log, effects(result)) == (["opened A"], ["create_ticket undo_failed"])


def test_an_undo_whose_write_the_attempt_has_made_already_is_done(mode, box):
    release = degrade.idempotent("order")(mode.fn(lambda order: None))
    desk = Desk(mode, undo=lambda ticket, order: release(order))
    result = failing(mode, calls(Call(desk.ticket, "A"), Call(box.clock.advance, 1), Call(release, "A")))
    assert effects(result)[0] == "create_ticket undone"


def test_an_irreversible_write_that_was_only_replayed_is_no_point_of_no_return(mode, box):
    desk = Desk(mode)
    failing(mode, calls(Call(desk.sms, "x"), Call(desk.ticket, "A"), Call(desk.sms, "x")))
    assert desk.log == ["sms x", "opened A", "closed A"]


def test_undo_gets_the_arguments_as_they_were(mode, box):
    undone = []

    @degrade.idempotent(key="order", undo=lambda result, items: undone.append(items))
    @mode.fn
    def reserve(order, items):
        items.clear()

    failing(mode, calls(Call(reserve, "A", ["tea"])))
    assert undone == [["tea"]]


def test_an_alternatives_write_that_another_turn_was_given_stays(mode, box):
    desk = Desk(mode, shared=True)
    main = degrade.idempotent(key="order", shared=True)(mode.fn(lambda order: Faults(degrade.RateLimitError())()))
    ticket = degrade.degrades_to(desk.ticket)(main)
    other = threading.Thread(target=contextvars.Context().run, args=(mode.call, ticket, "A"))
    failing(mode, calls(Call(ticket, "A"), Call(other.start), Call(other.join)))
    assert desk.log == ["opened A"]


def test_a_second_worker_gives_up_waiting_for_the_first_ones_turn(mode, box):
    degrade.configure(write_wait=0.05)
    desk, errors = Desk(mode), []
    second = turn(mode.fn(lambda inp: errors.append((yield Call(outcome, desk.sms, "second")).error)))
    other = threading.Thread(target=contextvars.Context().run, args=(mode.call, second, HI))
    mode.call(turn(mode.fn(calls(Call(desk.sms, "first"), Call(other.start), Call(other.join)))), HI)
    assert desk.log == ["sms first"] and type(errors[0]) is degrade.InProgress
