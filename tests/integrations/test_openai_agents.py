import asyncio
import json

import agents
import pytest
from typing_extensions import TypedDict

from degrade import (
    FallbackPolicy,
    Kind,
    MemoryState,
    TurnInput,
    WiringError,
    cached_fallback,
    configure,
    for_model,
    turn,
)
from degrade.integrations.openai_agents import run, run_sync
from examples.loopback import Fault, Reply, ToolCall, script
from tests.integrations.shop import TEMPLATE, TRACK, Chat, sms, ticket
from tests.integrations.stacks import OpenAIAgents
from tests.support.modes import Mode


@pytest.fixture
def stack(model, box):
    return OpenAIAgents(model, Mode(True))


def chat_with(stack, agent, policy=None, state=None, **options):
    return Chat(stack).using(stack.running(agent, **options), policy, state)


def trip(*_):
    return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)


def make_stale(chat, model, shop, box):
    model.script = script(TRACK, "Fresh.", TRACK, "Stale.")
    chat.ask()
    box.clock.advance(600)
    shop.fault = ConnectionError()


@pytest.mark.parametrize("after", [[], [Fault(503), Fault(503)]], ids=["first-attempt", "no-tools-step"])
def test_output_guardrail_is_never_routed_around(stack, model, shop, after):
    model.script = script(ticket(), *after, "Something forbidden.")
    agent = stack.agent(shop.tools, output_guardrails=[agents.OutputGuardrail(trip)])
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        chat_with(stack, agent).ask()
    assert (len(model.requests), len(shop.tickets), shop.open_tickets) == (2 + len(after), 1, [])


def test_guardrail_of_an_agent_used_as_a_tool_stops_the_turn(stack, model):
    guard = agents.InputGuardrail(trip, run_in_parallel=False)
    expert = stack.agent(name="expert", input_guardrails=[guard]).as_tool("expert", "Knows.")
    model.script = script(ToolCall("expert", {"input": "?"}), "Never said.")
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        chat_with(stack, stack.agent([expert])).ask()
    assert len(model.requests) == 1


def test_tool_guardrail_sees_the_stale_value_itself_and_its_refusal_stands(stack, model, shop, box):
    seen = []

    def screen(data):
        seen.append(data.output)
        return agents.ToolGuardrailFunctionOutput.reject_content("Withheld.")

    tool = agents.function_tool(shop.track_order, tool_output_guardrails=[agents.ToolOutputGuardrail(screen)])
    chat = chat_with(stack, stack.agent([tool]))
    make_stale(chat, model, shop, box)
    chat.ask()
    assert seen == [{"location": "Leipzig"}] * 2
    assert model.requests[-1].result("track_order") == "Withheld."


@pytest.mark.parametrize("prepare", [lambda tool: tool, for_model], ids=["decorated", "for_model"])
def test_result_that_a_tool_guardrail_withheld_stays_out_of_the_notes(stack, model, shop, prepare):
    screen = agents.ToolOutputGuardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("Withheld."))
    tool = agents.function_tool(prepare(shop.track_order), tool_output_guardrails=[screen])
    model.script = script(TRACK, Fault(503), Fault(503), "I cannot say.")
    assert chat_with(stack, stack.agent([tool])).ask().stage == "no_tools"
    assert "Leipzig" not in model.requests[-1].system and "Withheld." in model.requests[-1].system


def test_own_control_flow_comes_out_of_a_tool_as_itself(stack, model, shop):
    class Halt(Exception):
        pass

    configure(errors={Halt: Kind.CONTROL})
    shop.fault, model.script = Halt(), script(TRACK, "Never said.")
    with pytest.raises(Halt):
        chat_with(stack, stack.agent(shop.tools)).ask()


@pytest.mark.parametrize("link", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
def test_turn_follows_a_handoff_through_a_pause_that_is_stored_as_text(stack, model, shop, box, link):
    expert = stack.agent(shop.tools, approve=[shop.send_sms], name="expert")
    front = stack.agent(handoffs=[link(expert)])
    chat = chat_with(stack, front)
    model.script = script(ToolCall("transfer_to_expert"), TRACK, sms())
    assert chat.ask(turn_id="t").status == "paused"
    stack.approved()
    stack.resume = asyncio.run(agents.RunState.from_string(front, stack.resume.to_string()))
    box.clock.advance(600)
    shop.fault, model.script = ConnectionError(), script(TRACK, "Sent.")

    assert chat.ask(turn_id="t").value == "Sent."
    assert len(shop.sms) == 1 and model.requests[-1].result("track_order").count("10 minutes old") == 1


def test_resumed_run_keeps_its_context_and_counts_only_its_own_tokens(stack, model, shop):
    seen, context = [], object()

    def refund(ctx: agents.RunContextWrapper[object]) -> str:
        seen.append(ctx.context)
        return "paid"

    chat = chat_with(stack, stack.agent([refund], [refund]), FallbackPolicy(token_budget=500), context=context)
    model.script = script(Reply(calls=[ToolCall("refund")], input_tokens=900))
    chat.ask(turn_id="t")
    stack.approved()
    model.script = script(Reply(calls=[TRACK], input_tokens=1), Fault(503), "Paid.")
    chat = chat_with(stack, stack.agent([refund, shop.track_order], [refund]), FallbackPolicy(token_budget=500))
    assert chat.ask(turn_id="t").value == "Paid."
    assert set(seen) == {context}


def test_approved_tool_whose_circuit_has_opened_does_not_break_the_resumed_run(stack, model, shop):
    chat = chat_with(stack, stack.agent(shop.tools, approve=shop.tools))
    model.script = script(ToolCall("check_stock", {"item": "tea"}), "I cannot check that now.")
    chat.ask(turn_id="t")
    stack.approved()
    shop.warehouse.open()
    result = chat.ask(turn_id="t")
    assert (result.value, result.stage) == ("I cannot check that now.", "primary")


def test_users_hooks_filter_and_error_function_still_apply(stack, model, shop):
    ended = []

    class Hooks(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            ended.append(agent.name)

    def sign(data):
        return agents.run_config.ModelInputData(data.model_data.input, "Be brief.")

    shop.fault, model.script = ConnectionError(), script(Fault(503), TRACK, "Sorry.")
    tool = agents.function_tool(shop.track_order, failure_error_function=lambda context, error: "Try the phone.")
    chat_with(stack, stack.agent([tool]), hooks=Hooks(), run_config={"call_model_input_filter": sign}).ask()
    last = model.requests[-1]
    assert (ended, last.result("track_order")) == (["clerk"] * 2, "Try the phone.")
    assert last.system.startswith("Be brief.\n\nAn earlier attempt")


def test_tool_with_no_error_function_still_fails_the_run(stack, model, shop):
    shop.fault, model.script = KeyError(), script(TRACK, Fault(503))
    result = chat_with(stack, stack.agent([agents.function_tool(shop.track_order, failure_error_function=None)])).ask()
    assert result.value == TEMPLATE and all(request.calls == () for request in model.requests)


def test_last_agent_can_start_the_next_turn_with_no_notice_twice(stack, model, shop, box):
    agent = stack.agent(shop.tools, handoffs=[stack.agent(name="expert")])
    before = list(agent.tools)
    make_stale(chat_with(stack, agent), model, shop, box)
    chat_with(stack, stack.last.last_agent).ask()
    assert model.requests[-1].result("track_order").count("10 minutes old") == 1
    assert "transfer_to_expert" in model.requests[-1].tools
    assert agent.tools == before and "get_all_tools" not in vars(agent)


def test_last_agent_of_a_no_tools_step_has_its_tools_and_handoffs_back(stack, model, shop):
    model.script = script(Fault(503), Fault(503), "Hello.")
    settings = agents.ModelSettings(tool_choice="required")
    agent = stack.agent([shop.track_order], handoffs=[stack.agent(name="expert")], model_settings=settings)
    assert chat_with(stack, agent).ask().stage == "no_tools"
    assert model.requests[-1].tools == () and "tool_choice" not in model.requests[-1].body
    chat_with(stack, stack.last.last_agent).ask()
    assert model.requests[-1].tools == ("track_order", "transfer_to_expert")


def test_image_keeps_its_form_beside_the_notice(stack, model, shop, box):
    @cached_fallback(max_age=900)
    def track_order(order_id: str) -> list[agents.ToolOutputText | agents.ToolOutputImage]:
        if shop.fault:
            raise shop.fault
        return [agents.ToolOutputText(text="A map."), agents.ToolOutputImage(image_url="data:image/png;base64,AA==")]

    state = MemoryState()
    chat = chat_with(stack, stack.agent([track_order]), state=state)
    make_stale(chat, model, shop, box)
    chat.ask()
    output = state.get_state("s")[-2]["output"]
    assert [part["type"] for part in output] == ["input_text", "input_text", "input_image"]
    assert "10 minutes old" in json.dumps(output[0])


def test_session_is_refused_because_it_would_keep_failed_attempts(stack, model):
    agent = stack.agent()
    result = turn(lambda inp: run_sync(agent, inp, session=agents.SQLiteSession("s")))(TurnInput("Hi"))
    assert isinstance(result.error, WiringError) and "state=" in str(result.error)
    assert model.requests == []


def test_outside_a_turn_is_an_error(stack):
    with pytest.raises(WiringError, match="outside a turn"):
        asyncio.run(run(stack.agent(), TurnInput("Hi")))


def test_tokens_of_an_agent_used_as_a_tool_count_when_the_next_request_fails(stack, model):
    expert = stack.agent(name="expert").as_tool("expert", "Knows.")
    model.script = script(ToolCall("expert", {"input": "?"}), Reply("Yes.", input_tokens=5000), Fault(503), "Yes.")
    assert chat_with(stack, stack.agent([expert]), FallbackPolicy(token_budget=5000)).ask().value == TEMPLATE


def test_tool_with_an_output_schema_gets_its_notice_and_its_failure(stack, model, shop, box, monkeypatch):
    class Tracking(TypedDict):
        location: str

    # The SDK sends output schemas only to the Responses API, which the loopback server does not speak.
    check = "agents.models.chatcmpl_converter.ensure_function_tool_supports_responses_only_features"
    monkeypatch.setattr(check, lambda *args, **kwargs: None)
    chat = chat_with(stack, stack.agent([agents.function_tool(shop.track_order, output_type=Tracking)]))
    make_stale(chat, model, shop, box)
    for user, told in ("u", "10 minutes old"), ("another", "track_order failed (ConnectionError)"):
        model.script = script(TRACK, "I see.")
        assert chat.ask(user_id=user).stage == "primary"
        assert told in model.requests[-1].result("track_order")
