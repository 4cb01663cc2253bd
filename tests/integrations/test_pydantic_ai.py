import json
import threading

import pydantic_ai
import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, TextPart, ToolReturn
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import WebSearchTool
from pydantic_ai.toolsets import FunctionToolset

from degrade import Kind, MemoryState, TurnInput, cached_fallback, configure, for_model, idempotent, irreversible, turn
from degrade.integrations.pydantic_ai import apply
from examples.loopback import Fault, ToolCall, script
from tests.integrations.shop import TEMPLATE, TRACK, Chat, ticket
from tests.integrations.stacks import PydanticAI
from tests.support.modes import Mode


@pytest.fixture
def stack(model, box):
    return PydanticAI(model, Mode(True))


def chat_with(stack, agent, state=None, **options):
    return Chat(stack).using(stack.running(agent, **options), state=state)


def test_guardrail_in_a_tool_hook_is_not_taken_for_the_tools_failure(stack, model, shop):
    class Forbidden(Exception):
        pass

    class Guard(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            if call.tool_name == "track_order":
                raise Forbidden
            return args

    configure(errors={Forbidden: Kind.CONTROL})
    model.script = script(ticket(), TRACK, "Never said.")
    with pytest.raises(Forbidden):
        chat_with(stack, stack.agent(shop.tools), capabilities=[Guard()]).ask()
    assert (len(model.requests), shop.lookups, shop.open_tickets) == (2, 0, [])


def test_result_that_a_hook_redacted_stays_out_of_the_notes(stack, model, shop):
    class Redact(AbstractCapability):
        async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
            return "Withheld."

    model.script = script(TRACK, Fault(503), Fault(503), "I cannot say.")
    assert chat_with(stack, stack.agent(shop.tools, capabilities=[Redact()])).ask().stage == "no_tools"
    assert "Leipzig" not in model.requests[-1].system


def test_model_retry_and_tool_failed_keep_their_words(stack, model, shop):
    chat = chat_with(stack, stack.agent(shop.tools))
    for shop.fault in (pydantic_ai.ModelRetry("Use the long id."), ToolFailed("No such order.")):
        model.script = script(TRACK, "I see.")
        assert chat.ask().value == "I see."
        assert shop.fault.message in model.requests[-1].result("track_order")


def test_limit_on_model_retries_still_ends_the_run(stack, model, shop):
    shop.fault = pydantic_ai.ModelRetry("Again.")
    model.script = lambda request: TRACK if request.tools else Fault(503)
    assert (chat_with(stack, stack.agent(shop.tools)).ask().value, shop.lookups) == (TEMPLATE, 2)


def test_write_that_asks_for_approval_itself_runs_once_after_it(stack, model):
    paid = []

    @idempotent(key="order_id", shared=True)
    def refund(ctx: pydantic_ai.RunContext[None], order_id: str) -> str:
        if not ctx.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        paid.append(order_id)
        return "paid"

    chat = chat_with(stack, stack.agent([refund]), MemoryState())
    model.script = script(ToolCall("refund", {"order_id": "42"}), Fault(503), "Paid.")
    assert (chat.ask(turn_id="t").status, paid) == ("paused", [])
    stack.approved()
    assert (chat.ask(turn_id="t").value, paid) == ("Paid.", ["42"])


def test_tools_of_a_prefixed_toolset_are_hidden_and_get_their_notices(stack, model, shop, box):
    chat = chat_with(stack, stack.agent(toolsets=[FunctionToolset(shop.tools).prefixed("shop")]))
    call = ToolCall("shop_track_order", TRACK.arguments)
    model.script = script(call, "Fresh.", call, "Stale.")
    chat.ask()
    box.clock.advance(600)
    shop.fault = ConnectionError()
    shop.warehouse.open()
    chat.ask()
    assert "shop_check_stock" in model.requests[0].tools and "shop_check_stock" not in model.requests[-1].tools
    notice, value = json.loads(model.requests[-1].result(call.name))
    assert "10 minutes old" in notice and value == {"location": "Leipzig"}


def test_tool_return_keeps_its_metadata_beside_the_notice(stack, model, shop, box):
    @cached_fallback(max_age=900)
    def track_order(order_id: str) -> ToolReturn:
        if shop.fault:
            raise shop.fault
        return ToolReturn("Leipzig", metadata={"scan": 7})

    state = MemoryState()
    chat = chat_with(stack, stack.agent([track_order]), state)
    model.script = script(TRACK, "Fresh.", TRACK, "Stale.")
    chat.ask()
    box.clock.advance(600)
    shop.fault = ConnectionError()
    chat.ask()
    part = state.get_state("s")[-2].parts[0]
    assert part.metadata == {"scan": 7} and "10 minutes old" in part.content and part.content.endswith("\nLeipzig")


def test_notes_do_not_outlive_their_turn_in_an_agent_with_no_instructions(stack, model):
    chat = chat_with(stack, stack.agent(instructions=None), MemoryState())
    model.script = script(Fault(503), Fault(503), "Hello.")
    chat.ask()
    chat.ask()
    assert ["Tools are off" in request.system for request in model.requests[-2:]] == [True, False]


def test_native_tools_are_off_in_the_no_tools_step(box):
    offered = []

    def reply(messages, info):
        offered.append([tool.kind for tool in info.model_request_parameters.native_tools])
        if len(offered) < 3:
            raise ConnectionError
        return ModelResponse(parts=[TextPart("Hello.")])

    agent = pydantic_ai.Agent(FunctionModel(reply), capabilities=[pydantic_ai.capabilities.NativeTool(WebSearchTool())])
    assert turn(lambda inp: agent.run_sync(**apply(inp)).output)(TurnInput("Hi")).value == "Hello."
    assert offered == [["web_search"], ["web_search"], []]


@pytest.mark.parametrize("prepare", [lambda tool: tool, for_model], ids=["decorated", "for_model"])
def test_sms_that_runs_on_past_the_frameworks_time_limit_is_not_sent_again(stack, model, prepare):
    sent, release = [], threading.Event()

    @irreversible
    def send_sms(text: str) -> None:
        sent.append(text)
        release.wait(30)

    model.script = script(*(ToolCall("send_sms", {"text": text}) for text in ("first", "second")), "Done.")
    chat_with(stack, stack.agent([prepare(send_sms)], tool_timeout=2)).ask()
    release.set()
    assert sent == ["first"]
