"""The same stories on each agent framework and plain SDK: sync and async, whole and streamed."""

import asyncio
import json
import threading

import pytest

from degrade import FallbackPolicy, MemoryState, TurnInput
from examples.loopback import Fault, Reply, ToolCall, script
from tests.integrations.shop import TEMPLATE, TRACK, Chat, offered, sms, ticket
from tests.integrations.stacks import FRAMEWORKS, INSTRUCTIONS, STACKS, LangGraphThread, OpenAIAgents
from tests.support.modes import Mode, eventually

WAYS = {"sync": (False, False), "async": (True, False), "sync-stream": (False, True), "async-stream": (True, True)}


def over(stacks, *ways):
    cases = [
        pytest.param((stack, *WAYS[way]), id=f"{stack.__name__}-{way}")
        for stack in stacks
        for way in ways or WAYS
        if (stack, way) != (OpenAIAgents, "sync-stream")  # which that SDK does not have
    ]
    return pytest.mark.parametrize("chat", cases, indirect=True)


everywhere, unstreamed, once = over(STACKS), over(STACKS, "sync", "async"), over(STACKS, "async")
plain_and_streamed = over(STACKS, "sync", "async-stream")
LIMITED = FallbackPolicy(timeout_per_attempt=1.2)


@pytest.fixture
def chat(request, model, box):
    stack, is_async, streams = request.param
    return Chat(stack(model, Mode(is_async)), streams)


def effects(result):
    return [(effect.tool, str(effect.state)) for effect in result.effects]


def sent(request):
    return json.dumps(request.body["messages"], ensure_ascii=False)


@everywhere
def test_reworded_retry_leaves_one_ticket_and_one_sms(chat, model, shop):
    model.script = script(ticket(), sms(), Fault(503), ticket(), sms(), "It is all arranged.")
    result = chat.start(shop.tools).ask()

    assert (len(shop.tickets), len(shop.open_tickets), len(shop.sms)) == (1, 1, 1)
    assert (result.text.splitlines()[0], result.stage, result.attempt_count) == ("It is all arranged.", "primary", 2)
    assert effects(result) == [("create_ticket", "done"), ("send_sms", "done")]
    retry, last = model.requests[3], model.requests[-1]
    assert retry.calls == ()
    assert INSTRUCTIONS in retry.system and "send_sms was already carried out" in retry.system
    assert retry.system.count("Result of create_ticket") == 1 and '"T-1"' in retry.system
    assert "T-1" in last.result("create_ticket")
    assert "Do not call send_sms again" in last.result("send_sms")


@everywhere
def test_lasting_outage_ends_in_the_template_and_names_what_stands(chat, model, shop):
    model.script = script(ticket(), sms(), Fault(503))
    result = chat.start(shop.tools).ask()

    assert (result.status, result.stage, len(shop.open_tickets), len(shop.sms)) == ("degraded", "template", 1, 1)
    assert result.text == (
        f"{TEMPLATE}\n\n“create ticket” was done, so there is no need to ask again.\n"
        "“send sms” was done, so there is no need to ask again."
    )
    assert [bool(request.tools) for request in model.requests[2:]] == [True, True, False]


@plain_and_streamed
@pytest.mark.parametrize("prepare", [list, offered])
def test_stale_result_reaches_the_model_with_its_age_once(chat, model, shop, box, prepare):
    chat.start(prepare(shop.tools))
    model.script = script(TRACK, "In Leipzig.", TRACK, "In Leipzig, last I heard.")
    assert chat.ask().status == "success"
    assert "Notice" not in sent(model.requests[-1])
    box.clock.advance(12 * 60)
    shop.fault = ConnectionError()
    result = chat.ask(session_id="another")

    told = model.requests[-1].result("track_order")
    assert told.count("12 minutes old") == 1 and "Leipzig" in told
    assert (result.status, result.text.count("12 minutes old")) == ("partial", 1)


@plain_and_streamed
def test_write_called_in_the_no_tools_step_does_not_run(chat, model, shop):
    hours = ToolCall("opening_hours")
    model.script = script(TRACK, Fault(503), Fault(503), [sms(), ticket(), hours], "It was in Leipzig.")
    result = chat.start(shop.tools).ask()

    assert (shop.sms, shop.tickets, shop.lookups) == ([], [], 1)
    assert (result.text, result.stage) == ("It was in Leipzig.", "no_tools")
    step = model.requests[3]
    assert step.tools == () and step.system.count("Leipzig") == 1 and "Tools are off" in step.system


@once
@pytest.mark.parametrize("prepare", [list, offered])
def test_only_allowed_tools_are_offered_or_run(chat, model, shop, prepare):
    model.script = script([sms(), ToolCall("opening_hours"), TRACK], "In Leipzig.")
    result = chat.start(prepare(shop.tools), FallbackPolicy(allowed_tools=[shop.track_order])).ask()

    assert model.requests[0].tools == ("track_order",)
    assert (result.value, shop.sms, shop.lookups) == ("In Leipzig.", [], 1)


@once
@pytest.mark.parametrize("prepare", [list, offered])
def test_tool_that_cannot_answer_is_hidden_until_it_can(chat, model, shop, prepare):
    shop.warehouse.open()
    shop.before_ticket = shop.warehouse.close
    model.script = script(ticket(), "Done.")
    chat.start(prepare(shop.tools)).ask()

    assert ["check_stock" in request.tools for request in model.requests] == [False, True]
    assert "cannot answer right now: check_stock" in model.requests[0].system


@plain_and_streamed
@pytest.mark.parametrize(("budget", "requests"), [(100, 2), (101, 3)])
def test_tokens_of_a_failed_attempt_count_against_the_budget(chat, model, shop, budget, requests):
    model.script = script(Reply(calls=[TRACK], input_tokens=90, output_tokens=10), Fault(503), "In Leipzig.")
    result = chat.start(shop.tools, FallbackPolicy(token_budget=budget)).ask()

    assert (len(model.requests), result.value) == (requests, TEMPLATE if requests == 2 else "In Leipzig.")


@over([*STACKS, LangGraphThread], "sync", "async-stream")
def test_failed_attempts_leave_no_history(chat, model, shop):
    chat.start(shop.tools, state=None if isinstance(chat.stack, LangGraphThread) else MemoryState())
    model.script = script(ticket(), Fault(503), TRACK, "In Leipzig.")
    assert effects(chat.ask("first question")) == [("create_ticket", "undone")]
    model.script = script(ticket(), Fault(503))
    assert chat.ask("second question").stage == "template"
    model.script = script(ticket(), Fault(503), "Goodbye.")
    chat.ask("third question")
    chat.ask("fourth question")

    last = model.requests[-1]
    assert shop.open_tickets == [] and [call.name for call in last.calls] == ["track_order"]
    words = ["first question", "In Leipzig.", "second question", "third question", "Goodbye.", "earlier attempt"]
    assert [sent(last).count(each) for each in words] == [1, 1, 0, 1, 1, 0]


@unstreamed
def test_sync_write_that_outlives_its_attempt_is_waited_for_and_undone(chat, model, shop, box):
    def outlive():
        shop.before_ticket = lambda: None
        eventually(lambda: any(event.error_type == "AttemptTimeout" for event in box.events))

    chat.start(shop.tools, LIMITED).ask("Warm up.")
    shop.before_ticket = outlive
    model.script = lambda request: "I could not open one." if "earlier attempt" in request.system else ticket()
    result = chat.ask()

    assert (len(shop.tickets), shop.open_tickets) == (1, [])
    assert (result.value, effects(result)) == ("I could not open one.", [("create_ticket", "undone")])
    assert any("create_ticket was carried out and then undone" in request.system for request in model.requests)


@once
def test_sync_write_that_does_not_end_is_reported_as_unknown(chat, model, shop, monkeypatch):
    monkeypatch.setattr("degrade.turns.rollback.IN_FLIGHT_SECONDS", 0.05)
    release = threading.Event()
    shop.before_ticket = lambda: release.wait(30)
    answer = chat.start(shop.tools, LIMITED).answer

    async def ask():
        try:
            return await answer(TurnInput("Order 42 is lost.", session_id="s"))
        finally:
            release.set()  # before the loop closes, which waits for its threads

    chat.ask("Warm up.")
    model.script = lambda request: "I am not sure." if "earlier attempt" in request.system else ticket()
    result = asyncio.run(ask())

    assert effects(result) == [("create_ticket", "unknown")]
    assert "We could not tell whether “create ticket” went through" in result.text
    assert "It is not known whether create_ticket took effect" in model.requests[-1].system
    eventually(lambda: len(shop.tickets) == 1)


@plain_and_streamed
def test_limit_on_the_run_stops_the_turn_and_rolls_back(chat, model, shop):
    model.script = script(ticket(), TRACK, "Never said.")
    with pytest.raises(chat.stack.stop):
        chat.start(shop.tools, limit=2).ask()

    assert (len(model.requests), len(shop.tickets), shop.open_tickets) == (2, 1, [])


@plain_and_streamed
@pytest.mark.parametrize("prepare", [list, offered])
def test_stop_raised_inside_a_tool_is_not_swallowed(chat, model, shop, prepare):
    model.script = script(ticket(), TRACK, "Never said.")
    shop.fault = chat.stack.signal()
    with pytest.raises(chat.stack.stop):
        chat.start(prepare(shop.tools)).ask()

    assert (len(model.requests), len(shop.tickets), shop.open_tickets) == (2, 1, [])


@once
@pytest.mark.parametrize("call", [TRACK, ToolCall("opening_hours")], ids=["decorated", "undecorated"])
def test_failed_tool_is_reported_and_its_text_is_kept_from_the_model(chat, model, shop, call):
    shop.fault = ConnectionError("token=hunter2")
    model.script = script(call, "I cannot see that now.")
    result = chat.start(shop.tools).ask()

    assert f"{call.name} failed (ConnectionError)" in model.requests[-1].result(call.name)
    assert "hunter2" not in sent(model.requests[-1])
    assert (result.status, [failure.error for failure in result.reported_failures]) == ("partial", [shop.fault])


@once
@pytest.mark.parametrize("prepare", [list, offered])
def test_model_can_mend_bad_arguments(chat, model, shop, prepare):
    model.script = script(ToolCall("create_ticket", {"order_id": "42"}), ticket(), "Done.")
    result = chat.start(prepare(shop.tools)).ask()

    assert model.requests[1].result("create_ticket")
    assert (result.value, result.attempt_count, len(shop.open_tickets)) == ("Done.", 1, 1)


def pause(chat, model, shop):
    model.script = script(ticket(), sms())
    result = chat.start(shop.tools, state=MemoryState(), approve=[shop.send_sms]).ask(turn_id="t")
    assert (result.status, effects(result), shop.sms) == ("paused", [("create_ticket", "done")], [])
    chat.stack.approved()


def next_turn(chat, model):
    chat.stack.resume, model.script = None, script("You are welcome.")
    assert chat.ask("Thanks.").value == "You are welcome."
    assert all(call.result is not None for call in model.requests[-1].calls)
    return model.requests[-1]


@over([*FRAMEWORKS, LangGraphThread], "sync", "async-stream")
@pytest.mark.parametrize("faults", [0, 1])
def test_approval_pauses_and_resumes_without_repeating_a_write(chat, model, shop, faults):
    pause(chat, model, shop)
    model.script = script(*[Fault(503)] * faults, "Sent.")
    result = chat.ask(turn_id="t")

    assert (result.value, result.status, result.attempt_count) == ("Sent.", "success", 1 + faults)
    assert (len(shop.tickets), len(shop.open_tickets), len(shop.sms)) == (1, 1, 1)
    later = next_turn(chat, model)
    assert [call.name for call in later.calls] == ["create_ticket", "send_sms"]
    assert [sent(later).count(words) for words in ("Order 42 is lost.", "Sent.")] == [1, 1]


@over([*FRAMEWORKS, LangGraphThread], "async")
@pytest.mark.parametrize("last", ["It was sent.", Fault(503)], ids=["no-tools", "template"])
def test_resumed_turn_descends_the_ladder_and_the_session_goes_on(chat, model, shop, last):
    pause(chat, model, shop)
    model.script = script(Fault(503), Fault(503), last)
    result = chat.ask(turn_id="t")

    assert (result.value, len(shop.open_tickets), len(shop.sms)) == (last if isinstance(last, str) else TEMPLATE, 1, 1)
    assert "send_sms was already carried out" in model.requests[-1].system
    next_turn(chat, model)
