"""`weave` on the real model clients."""

import pytest

from degrade import Circuit, CircuitOpen, degrades_to, guarded, retryable, times_out, weave
from examples.loopback import Fault, Hang, script
from tests.integrations.stacks import client_of

REQUEST = {"model": "m", "max_tokens": 10, "messages": [{"role": "user", "content": "Hi"}]}


class Sdk:
    def __init__(self, name, model, mode):
        self.name, self.model, self.mode = name, model, mode
        self.path = "chat.completions.create" if name == "openai" else "messages.create"

    def client(self):
        return client_of(self.name, self.model, self.mode.is_async)

    def resource(self, client):
        return client.chat.completions if self.name == "openai" else client.messages

    def ask(self, client):
        reply = self.mode.call(self.resource(client).create, **REQUEST)
        return reply.choices[0].message.content if self.name == "openai" else reply.content[0].text


@pytest.fixture(params=["openai", "anthropic"])
def sdk(request, model, mode, box):
    return Sdk(request.param, model, mode)


@pytest.mark.parametrize("on", ["instance", "class"])
def test_woven_call_retries_until_it_is_undone(sdk, model, box, on):
    client, other = sdk.client(), sdk.client()
    target = (client, sdk.path) if on == "instance" else (type(sdk.resource(client)), "create")
    with weave(*target, retryable):
        model.script = script(Fault(429, headers={"retry-after": 7}), Fault(529), "Hello.")
        assert (sdk.ask(client), len(model.requests), box.clock.slept[0]) == ("Hello.", 3, 7)
        model.script = script(Fault(503))
        with pytest.raises(Exception, match="503"):
            sdk.ask(other)
        assert len(model.requests) == 3 + (1 if on == "instance" else 3)
    model.requests.clear()
    with pytest.raises(Exception, match="503"):
        sdk.ask(client)
    assert len(model.requests) == 1


def test_woven_circuit_opens_on_timeouts_and_spares_the_server(sdk, model):
    client = sdk.client()
    sdk.ask(client)
    weave(client, sdk.path, times_out(0.05), guarded(Circuit("model", consecutive=2)))
    model.script = script(Hang())
    for expected in (TimeoutError, TimeoutError, CircuitOpen):
        with pytest.raises(expected):
            sdk.ask(client)
    assert len(model.requests) <= 3


def test_woven_call_degrades_to_another_model(sdk, model):
    client, backup = sdk.client(), sdk.resource(sdk.client())

    def smaller(**request):
        return backup.create(**{**request, "model": "small"})

    async def asmaller(**request):
        return await smaller(**request)

    weave(client, sdk.path, degrades_to(asmaller if sdk.mode.is_async else smaller))
    model.script = lambda request: Fault(429, "insufficient_quota") if request.model == "m" else "From the backup."
    assert (sdk.ask(client), [request.model for request in model.requests]) == ("From the backup.", ["m", "small"])
