import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import aiohttp
import anthropic
import httpx
import openai
import pytest

from examples.loopback import (
    Drop,
    Fault,
    Hang,
    ModelServer,
    Reply,
    Services,
    StreamError,
    ToolCall,
    script,
)

SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}}
QUESTION = {"role": "user", "content": "Where are 42 and 43?"}
TICKET = {"order_id": "42", "reason": "late"}
REFUND = {"order_id": "42", "amount": 10}


def clerk(request):
    if not request.called("track"):
        return [ToolCall("track", {"order_id": "42"}), ToolCall("track", {"order_id": "43"})]
    return Reply(" and ".join(call.result for call in request.calls), input_tokens=7, output_tokens=3)


def connect(sdk, model, **options):
    if sdk is openai:
        return openai.OpenAI(base_url=model.openai_url, api_key="none", max_retries=0, **options)
    return anthropic.Anthropic(base_url=model.url, api_key="none", max_retries=0, **options)


def converse_openai(client, stream):
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    tools = [{"type": "function", "function": {"name": "track", "parameters": SCHEMA}}]
    while True:
        ask = {"model": "small", "messages": messages, "tools": tools}
        if stream:
            with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as events:
                answer = events.get_final_completion()
        else:
            answer = client.chat.completions.create(**ask)
        message = answer.choices[0].message
        if answer.choices[0].finish_reason == "stop":
            return message.content, answer.usage.prompt_tokens, answer.usage.completion_tokens
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            found = "found " + json.loads(call.function.arguments)["order_id"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})


def converse_anthropic(client, stream):
    messages, tools = [QUESTION], [{"name": "track", "input_schema": SCHEMA}]
    while True:
        ask = {"model": "small", "max_tokens": 9, "system": "Be brief.", "messages": messages, "tools": tools}
        if stream:
            with client.messages.stream(**ask) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(**ask)
        if answer.stop_reason == "end_turn":
            return answer.content[0].text, answer.usage.input_tokens, answer.usage.output_tokens
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": "found " + use.input["order_id"]}
            for use in answer.content
        ]
        messages += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]


CONVERSE = {openai: converse_openai, anthropic: converse_anthropic}
both_sdks = pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
both_modes = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streaming"])


@both_sdks
@both_modes
def test_one_script_holds_a_tool_conversation_with_either_sdk(sdk, stream):
    with ModelServer(clerk) as model, connect(sdk, model) as client:
        assert CONVERSE[sdk](client, stream) == ("found 42 and found 43", 7, 3)
    first, second = model.requests
    assert (first.api, first.model, first.stream, first.calls) == (sdk.__name__, "small", stream, ())
    assert (second.system, second.user, second.tools) == ("Be brief.", QUESTION["content"], ("track",))
    assert [call.arguments for call in second.calls] == [{"order_id": "42"}, {"order_id": "43"}]
    assert second.result("track") == "found 43"


@both_sdks
@both_modes
def test_faults_reach_the_sdk_as_its_own_errors(sdk, stream):
    answers = script(Fault(429, "over_limit", {"Retry-After": 3}), Drop(), Hang(), "Back.")
    with ModelServer(answers) as model, connect(sdk, model) as client:
        with pytest.raises(sdk.RateLimitError) as limited:
            CONVERSE[sdk](client, stream)
        assert limited.value.response.headers["retry-after"] == "3"
        assert (limited.value.code if sdk is openai else limited.value.error_code) == "over_limit"
        with pytest.raises(sdk.APIConnectionError):
            CONVERSE[sdk](client, stream)
        with pytest.raises(sdk.APITimeoutError):
            CONVERSE[sdk](client.with_options(timeout=0.2), stream)
        assert CONVERSE[sdk](client, stream)[0] == "Back."


@both_sdks
@pytest.mark.parametrize("fault", [StreamError, Drop, Hang])
def test_a_stream_breaks_after_its_first_words(sdk, fault):
    words, timeout = [], 1 if fault is Hang else 30
    with (
        ModelServer(script(fault(after="It is in"))) as model,
        connect(sdk, model, timeout=timeout) as client,
    ):
        create = client.chat.completions.create if sdk is openai else client.messages.create
        with pytest.raises(sdk.APIError):
            for event in create(model="small", max_tokens=9, messages=[QUESTION], stream=True):
                if sdk is openai:
                    words.append(event.choices[0].delta.content)
                elif event.type == "content_block_delta":
                    words.append(event.delta.text)
    assert "".join(words) == "It is in"


def test_three_hundred_requests_are_in_flight_at_once():
    barrier = threading.Barrier(300, timeout=60)

    async def ask_all(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask():
                async with session.post(url, json={"model": "small", "messages": [QUESTION]}) as response:
                    return (await response.json())["choices"][0]["message"]["content"]

            return await asyncio.gather(*(ask() for _ in range(300)))

    with ModelServer(lambda request: str(barrier.wait())) as model:
        assert len(set(asyncio.run(ask_all(f"{model.openai_url}/chat/completions")))) == 300


def test_a_faulty_script_fails_the_block_and_a_faulty_request_does_not():
    with pytest.raises(TypeError, match="returned None"), ModelServer(lambda request: None) as model:
        url = f"{model.openai_url}/chat/completions"
        assert httpx.post(url, json={"model": "small"}).status_code == 400
        assert httpx.post(url, content="{").status_code == 400
        assert httpx.post(f"{model.openai_url}/responses", json={}).status_code == 404
        assert not model.errors
        assert httpx.post(url, json={"model": "small", "messages": []}).status_code == 500


def test_stopping_ends_hung_and_idle_connections(http):
    before = set(threading.enumerate())
    with Services() as shop:
        http.get(f"{shop.carrier.url}/shipments/42")
        shop.sms.hang(3600)
        with pytest.raises(httpx.ReadTimeout):
            http.post(f"{shop.sms.url}/messages", json={"phone": "1", "text": "Hi"}, timeout=0.1)
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "loopback"]
    assert shop.sms.records == []


def test_a_script_in_examples_imports_it_with_the_standard_library_alone():
    examples = Path(__file__).parents[2] / "examples"
    subprocess.run([sys.executable, "-S", "-c", "import loopback"], cwd=examples, check=True)


@pytest.fixture
def shop():
    with Services() as services:
        yield services


@pytest.fixture(scope="module")
def http():
    with httpx.Client() as client:
        yield client


def test_orders_are_found_at_both_carriers(shop, http):
    assert http.get(f"{shop.tracking.url}/orders/42").json()["location"] == "Leipzig"
    assert http.get(f"{shop.carrier.url}/shipments/42").json()["reference"] == "42"
    assert http.get(f"{shop.tracking.url}/orders/0").status_code == 404


def test_switches_act_in_order_until_used_up_or_cleared(shop, http):
    url = f"{shop.tracking.url}/orders/42"
    shop.tracking.fail(429, times=2, retry_after=7)
    shop.tracking.fail()
    responses = [http.get(url) for _ in range(4)]
    assert [response.status_code for response in responses] == [429, 429, 503, 503]
    assert responses[0].headers["retry-after"] == "7"
    shop.clear()
    assert http.get(url).status_code == 200
    assert shop.tracking.requests == 5


@pytest.mark.parametrize(("dedupes", "made"), [(True, 1), (False, 2)])
def test_a_repeated_key_makes_one_record_unless_switched_off(http, dedupes, made):
    with Services(dedupes=dedupes) as shop:
        for _ in range(2):
            key = {"Idempotency-Key": "k"}
            http.post(f"{shop.tickets.url}/tickets", json=TICKET, headers=key)
            http.post(f"{shop.refunds.url}/refunds", json=REFUND, headers=key)
            http.post(f"{shop.sms.url}/messages", json={"phone": "1", "text": "Hi"}, headers=key)
    assert [len(service.records) for service in (shop.tickets, shop.refunds, shop.sms)] == [made, made, 2]


def test_a_ticket_is_checked_made_and_closed(shop, http):
    url = f"{shop.tickets.url}/tickets"
    assert http.post(url, json={"order_id": "42"}).status_code == 422
    first, second = (http.post(url, json=TICKET).json() for _ in range(2))
    assert http.post(f"{url}/{first['id']}/close").json()["status"] == "closed"
    assert shop.tickets.open == [second]


def test_a_refund_whose_response_was_lost_can_be_looked_up(shop, http):
    url = f"{shop.refunds.url}/refunds"
    shop.refunds.lose_response(method="POST")
    assert http.get(f"{url}/k").status_code == 404
    with pytest.raises(httpx.RemoteProtocolError):
        http.post(url, json=REFUND, headers={"Idempotency-Key": "k"})
    assert [http.get(f"{url}/k").json()] == shop.refunds.records


def test_only_a_lost_or_late_response_has_an_effect(shop, http):
    url = f"{shop.refunds.url}/refunds"
    shop.refunds.fail(times=1)
    shop.refunds.hang(times=1)
    shop.refunds.lose_response(status=504)
    shop.refunds.hang(0.01)
    assert http.post(url, json=REFUND).status_code == 503
    with pytest.raises(httpx.ReadTimeout):
        http.post(url, json=REFUND, timeout=0.2)
    assert shop.refunds.records == []
    assert [http.post(url, json=REFUND).status_code for _ in range(2)] == [504, 201]
    assert len(shop.refunds.records) == 2
