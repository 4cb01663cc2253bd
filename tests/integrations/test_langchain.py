import json
import threading
from typing import Annotated

import pytest
from langchain.agents.middleware import PIIMiddleware, ToolRetryMiddleware, wrap_tool_call
from langchain.agents.middleware.pii import PIIDetectionError
from langchain_core.messages import SystemMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from degrade import FallbackPolicy, TurnInput, current_turn, idempotent, irreversible, turn
from degrade.integrations.langchain import DegradeMiddleware, apply
from examples.loopback import Fault, ToolCall, script
from tests.integrations.shop import TRACK, Chat, sms, ticket
from tests.integrations.stacks import LangChain
from tests.support.modes import Mode, eventually


@pytest.fixture
def stack(model, box):
    return LangChain(model, Mode(False))


def chat_with(stack, agent, policy=None):
    return Chat(stack).using(stack.running(agent), policy)


def test_guardrail_on_the_answer_is_never_routed_around(stack, model, shop):
    model.script = script(ticket(), "Write to boss@example.com.", "Never said.")
    guard = PIIMiddleware("email", strategy="block", apply_to_output=True)
    with pytest.raises(PIIDetectionError):
        chat_with(stack, stack.agent(shop.tools, middleware=[guard])).ask()
    assert (len(model.requests), len(shop.tickets), shop.open_tickets) == (2, 1, [])


@wrap_tool_call
def withhold(request, handler):
    return handler(request).model_copy(update={"content": "Withheld."})


@pytest.mark.parametrize("guard", [PIIMiddleware("email", strategy="redact", apply_to_tool_results=True), withhold])
def test_result_that_a_guardrail_redacted_stays_out_of_the_notes(stack, model, guard):
    def find_owner() -> str:
        """Who owns the shop."""
        return "boss@example.com"

    model.script = script(ToolCall("find_owner"), Fault(503), Fault(503), "I cannot say.")
    assert chat_with(stack, stack.agent([find_owner], middleware=[guard])).ask().stage == "no_tools"
    assert not any("boss@example.com" in json.dumps(request.body) for request in model.requests)


def test_tool_retry_middleware_does_not_send_again_after_a_timeout(stack, model):
    sent = []

    @irreversible
    def send_sms(phone: str, text: str) -> None:
        """Text the customer."""
        sent.append(text)
        raise TimeoutError

    model.script = script(sms(), "I am not sure that it went out.")
    result = chat_with(stack, stack.agent([send_sms], middleware=[ToolRetryMiddleware(initial_delay=0)])).ask()
    assert len(sent) == 1 and "could not tell whether “send sms” went through" in result.text


def test_interrupt_inside_a_write_pauses_and_the_write_then_runs_once(model, box, mode):
    stack, paid = LangChain(model, mode), []

    @idempotent(key="order_id")
    def refund(order_id: str) -> str:
        """Pay back."""
        paid.append(interrupt("May I?"))
        return "paid"

    chat = chat_with(stack, stack.agent([refund], checkpointer=InMemorySaver()))
    model.script = script(ToolCall("refund", {"order_id": "42"}), Fault(503), "Paid.")
    assert (chat.ask(turn_id="t").status, paid) == ("paused", [])
    stack.resume = Command(resume="yes")
    assert (chat.ask(turn_id="t").value, paid) == ("Paid.", ["yes"])


def test_run_that_outlives_its_attempt_does_not_write_to_the_thread(stack, model):
    release = threading.Event()
    agent = stack.agent(checkpointer=InMemorySaver())
    ended = []

    def answer(inp):
        try:
            return agent.invoke(**stack.arguments(agent, inp))["messages"][-1].text
        finally:
            ended.append(inp.attempt)

    chat = Chat(stack).using(answer, FallbackPolicy(timeout_per_attempt=1))
    chat.ask("Warm up.")
    model.script = lambda request: "In time." if "earlier attempt" in request.system else release.wait(30) and "Late."
    result = chat.ask("Second.")
    release.set()
    eventually(lambda: len(ended) == 1 + result.attempt_count)
    messages = agent.get_state({"configurable": {"thread_id": "s"}}).values["messages"]
    assert [message.text for message in messages] == ["Warm up.", "Hello.", "Second.", "In time."]


def test_command_and_artifact_keep_their_form_beside_the_notice(stack, model, shop, box):
    @tool
    def by_command(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Track."""
        return Command(update={"messages": [ToolMessage(shop.track_order("42")["location"], tool_call_id=call_id)]})

    @tool(response_format="content_and_artifact")
    def with_artifact() -> tuple[str, dict]:
        """Track."""
        return shop.track_order("42")["location"], {"scan": 7}

    chat, calls = (
        chat_with(stack, stack.agent([by_command, with_artifact])),
        [ToolCall("by_command"), ToolCall("with_artifact")],
    )
    model.script = script(calls, "Fresh.", calls, "Stale.")
    chat.ask()
    box.clock.advance(600)
    shop.fault = ConnectionError()
    chat.ask()
    for call in model.requests[-1].calls:
        assert call.result.count("10 minutes old") == 1 and call.result.endswith("\nLeipzig")
    assert [m.artifact for m in stack.last["messages"] if isinstance(m, ToolMessage)] == [None, {"scan": 7}]


def test_notes_follow_a_system_message_made_of_blocks(stack, model):
    model.script = script(Fault(503), "Hello.")
    chat_with(stack, stack.agent(system_prompt=SystemMessage([{"type": "text", "text": "Be brief."}]))).ask()
    first, second = model.requests[-1].body["messages"][0]["content"]
    assert first["text"] == "Be brief." and second["text"].startswith("An earlier attempt")


def test_hand_built_graph_gets_the_same_protection(stack, model, shop):
    llm = stack.chat().bind_tools(shop.tools)

    def think(state):
        return {"messages": [llm.invoke([SystemMessage("\n".join(current_turn().notes)), *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node(think).add_edge(START, "think").add_edge("tools", "think")
    graph.add_node("tools", ToolNode(shop.tools, wrap_tool_call=DegradeMiddleware().wrap_tool_call))
    graph.add_conditional_edges("think", tools_condition)
    model.script = script(sms(), Fault(503), sms(), Fault(503), TRACK, "It was sent.")
    result = chat_with(stack, graph.compile(InMemorySaver())).ask()
    assert (result.stage, len(shop.sms), shop.lookups) == ("no_tools", 1, 0)
    assert [call.name for call in model.requests[-1].calls] == ["track_order"]


def test_going_back_to_a_chosen_checkpoint_keeps_the_rest_of_the_thread(stack, model):
    agent, thread = stack.agent(checkpointer=InMemorySaver()), {"configurable": {"thread_id": "s"}}
    chat_with(stack, agent).ask("First.")
    latest, halfway, *_ = agent.get_state_history(thread)
    turn(lambda inp: agent.invoke(**apply(agent, inp, halfway.config)))(TurnInput("Second."))
    assert [message["content"] for message in model.requests[-1].body["messages"][1:]] == ["First.", "Second."]
    assert agent.get_state(latest.config).values == latest.values
