"""Streaming turns on the real SDKs and frameworks."""

import asyncio
import threading

import pytest

from degrade import MemoryState, TurnInput
from examples.loopback import Drop, Hang, StreamError, script
from tests.integrations.shop import TEMPLATE, Chat, sms, ticket
from tests.integrations.stacks import STACKS, LangChain, OpenAIAgents
from tests.support.modes import Mode, eventually


@pytest.fixture(
    params=[
        (stack, is_async) for stack in STACKS for is_async in (False, True) if is_async or stack is not OpenAIAgents
    ],
    ids=lambda case: f"{case[0].__name__}-{'async' if case[1] else 'sync'}",
)
def chat(request, model, box):
    stack, is_async = request.param
    return Chat(stack(model, Mode(is_async)), streams=True)


def test_error_event_before_the_first_chunk_is_retried_unseen(chat, model, shop):
    model.script = script(StreamError(), "Here it is.")
    result = chat.start(shop.tools).ask()
    assert ("".join(chat.chunks), result.stage, result.attempt_count) == ("Here it is.", "primary", 2)
    assert len(chat.chunks) > 1


@pytest.mark.parametrize("fault", [Drop, StreamError])
def test_nothing_is_repeated_after_the_first_chunk(chat, model, shop, fault):
    state = MemoryState()
    model.script = script(ticket(), sms(), fault("Your ticket is"), "Never said.")
    result = chat.start(shop.tools, state=state).ask()
    text = "".join(chat.chunks)
    assert text.startswith(f"Your ticket is\n\n{TEMPLATE}\n\n“create ticket” was done") and text == result.text
    assert (len(model.requests), len(shop.open_tickets), len(shop.sms), state.get_state("s")) == (3, 1, 1, [])


def test_consumer_that_stops_early_leaves_nothing_hanging(chat, model, shop):
    # LangGraph's sync stream waits for the step that is running, so there the model has to end it.
    waits = isinstance(chat.stack, LangChain) and not chat.is_async
    model.script = script(ticket(), "One moment please" if waits else Hang("One moment please"))
    stream = chat.start(shop.tools).answer(TurnInput("Order 42 is lost.", session_id="s"))

    def connections():
        return sum(thread.name == "loopback" for thread in threading.enumerate()) - 1

    async def leave():
        async with stream:
            first = await anext(stream)
        await asyncio.to_thread(eventually, lambda: not connections(), 5)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return first

    if chat.is_async:
        first = asyncio.run(leave())
    else:
        with stream:
            first = next(stream)
        eventually(lambda: not connections(), 5)
    assert first.startswith("One") and stream.result.value == first
    assert (stream.result.status, len(shop.open_tickets)) == ("partial", 1)
