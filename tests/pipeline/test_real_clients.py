"""The pipeline on what real clients raise."""

import httpx
import openai
import pytest
from langgraph.errors import GraphInterrupt
from pydantic_ai import ApprovalRequired

import degrade
from examples.loopback import Fault, ModelServer, Services, script
from tests.support.modes import Call, Faults


def asking(mode, server, *decorators):
    @degrade.compose(*decorators)
    @mode.fn
    def ask():
        client = (openai.AsyncOpenAI if mode.is_async else openai.OpenAI)(
            base_url=server.openai_url, api_key="none", max_retries=0
        )
        try:
            reply = yield Call(client.chat.completions.create, model="m", messages=[{"role": "user", "content": "hi"}])
        finally:
            yield Call(client.close)
        return reply.choices[0].message.content

    return ask


@pytest.mark.parametrize(("code", "answer", "requests"), [("insufficient_quota", "backup", 1), (None, "hello", 2)])
def test_a_spent_quota_is_a_strike_and_is_not_retried_but_a_plain_429_is(mode, box, code, answer, requests):
    circuit = degrade.Circuit("model", consecutive=1 if code else 5)
    with ModelServer(script(Fault(429, code=code), "hello")) as server:
        layers = degrade.retryable, degrade.guarded(circuit), degrade.degrades_to(lambda: "backup")
        assert (mode.call(asking(mode, server, *layers)), len(server.requests)) == (answer, requests)
    assert (circuit.status == "unhealthy") is bool(code)


@pytest.mark.parametrize(("header", "slept"), [({"retry-after": "1.5"}, [1.5]), ({"retry-after-ms": "2000"}, [2])])
def test_a_servers_hint_is_the_wait(mode, box, header, slept):
    with ModelServer(script(Fault(429, headers=header), "hello")) as server:
        assert (mode.call(asking(mode, server, degrade.retryable)), box.clock.slept) == ("hello", slept)


@pytest.mark.parametrize(("status", "source"), [(503, "cache"), (403, "failed")])
def test_the_cache_covers_an_outage_and_not_a_403(mode, box, status, source):
    with Services() as services:

        @degrade.cached_fallback
        @mode.fn
        def track():
            client = httpx.AsyncClient() if mode.is_async else httpx.Client()
            response = yield Call(client.get, f"{services.tracking.url}/orders/42")
            yield Call(client.aclose if mode.is_async else client.close)
            return response.raise_for_status().json()

        mode.call(track)
        services.tracking.fail(status)
        assert mode.outcome(track).source == source


PAUSES = Faults()
ALWAYS = {"on": lambda failure: True}
EVERYTHING = degrade.compose(
    degrade.retryable(**ALWAYS),
    degrade.times_out(30),
    degrade.guarded,
    degrade.fails_if(bool),
    degrade.degrades_to(lambda: "backup", **ALWAYS),
    degrade.cached_fallback(**ALWAYS),
    degrade.defers(**ALWAYS),
    degrade.escalates(**ALWAYS),
    degrade.defaults_to("default", **ALWAYS),
)


@EVERYTHING
def read():
    return PAUSES()


@EVERYTHING
async def aread():
    return PAUSES()


@pytest.mark.parametrize("signal", [GraphInterrupt(), ApprovalRequired()], ids=repr)
def test_a_frameworks_pause_passes_through_every_decorator(mode, box, signal):
    PAUSES.script, PAUSES.hits = [None, signal], 0
    tool = aread if mode.is_async else read
    mode.call(tool)
    with pytest.raises(type(signal)):
        mode.outcome(tool)
    assert PAUSES.hits == 2 and not any(event.name == "fell_back" for event in box.events)
