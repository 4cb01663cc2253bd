"""`explore` on the example as it is, and on copies with a fault planted in each."""

import importlib
import importlib.util
import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest

from degrade import TurnInput
from degrade.testing import FaultsFound, explore, replay

EXAMPLES = Path(__file__).parents[2] / "examples"


class Rig:
    """The example's agent on its own services and scripted model, with no sockets in between."""

    message = "Where is order 44? Open a ticket, refund my 30 euros and text me at +15550100."

    def __init__(self, agent):
        self.agent, self.loopback = agent, importlib.import_module("loopback")
        self.clerk = importlib.import_module("support_demo.clerk").clerk
        self.parse = importlib.import_module("loopback.formats").parse
        self.gateway = self.loopback.Gateway(None)
        self.llm = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=self.complete)))
        agent.shop = SimpleNamespace(get=partial(self.serve, "GET"), post=partial(self.serve, "POST"))

    def serve(self, method, path, json=None, headers=None):
        exchange = SimpleNamespace(body=json or {}, headers=headers or {})
        status, body = self.gateway.service_for(path).route([method, *path.split("/")[1:]], exchange) or (404, {})
        if status >= 400:
            return httpx.Response(status, json=body, request=httpx.Request(method, path))
        response = SimpleNamespace(status_code=status, json=lambda: body)  # a real one takes a third of a run's time
        return SimpleNamespace(**vars(response), raise_for_status=lambda: response)

    def complete(self, tools, **body):
        answer = self.clerk(self.parse("openai", {**body, "tools": tools or None}, {}))
        text, wanted = (answer, []) if isinstance(answer, str) else (None, answer)
        calls = [
            {
                "id": call.name,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in wanted
        ]
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        reply = openai.types.chat.ChatCompletionMessage.model_validate(message)
        return SimpleNamespace(choices=[SimpleNamespace(message=reply)])

    def unchecked(self, box):
        shop = self.gateway.services = self.loopback.Services()
        shop.refunds.dedupes = False
        result = self.agent.answer(TurnInput(self.message, session_id="s", user_id="ada"), self.llm, "scripted")
        self.texts = len(shop.sms.records)
        box.clock.advance(60)
        box.run_deferred()
        return result

    def checked(self, box):
        result, shop = self.unchecked(box), self.gateway.services
        assert len(shop.tickets.open) <= 1, "two open tickets"
        assert len(shop.refunds.records) <= 1, "two refunds"
        assert self.texts <= 1, "two texts"
        assert len(shop.sms.records) <= self.texts + 1, "two announcements"
        for refund in shop.refunds.records:
            assert refund["id"] in result.text or "“refund”" in result.text, "a refund that nobody was told of"
        return result


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def load(*edits):
        source = (EXAMPLES / "support_agent.py").read_text()
        for old, new in edits:
            assert source.count(old) == 1
            source = source.replace(old, new)
        path = tmp_path / "copied_agent.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("copied_agent", path)
        agent = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "copied_agent", agent)
        spec.loader.exec_module(agent)
        return Rig(agent)

    return load


@pytest.mark.parametrize(
    ("message", "at_least"),
    [("Where is order 44?", 100), ("Order 44: open a ticket, refund my 30 euros and text me at +15550100.", 1000)],
    ids=["the read", "the writes"],
)
def test_the_example_is_cleared_at_three_faults(rig, message, at_least):
    """Apart, since one turn with all four tools has over twice the schedules."""
    example = rig()
    example.message = message
    assert explore(example.checked, faults=3).runs > at_least


def test_the_example_is_cleared_over_real_http_with_the_real_client(rig):
    real = rig()
    with (
        real.gateway,
        real.loopback.ModelServer(real.clerk) as model,
        httpx.Client(base_url=real.gateway.url, trust_env=False) as real.agent.shop,
        openai.OpenAI(base_url=model.openai_url, api_key="none", max_retries=0) as real.llm,
    ):
        assert explore(real.checked, faults=1).runs == 1 + 4 * 5 + 5 * 2  # four tools, and five steps of the model


SMS = "@irreversible(not_applied=REFUSED)"
TICKET = 'key="order_id", within="session", ignore="reason"'
REFUND = "settle=10, not_applied=REFUSED"
LOOKUP = 'return None if response.status_code == 404 else str(response.raise_for_status().json()["id"])'
PLANTED = {
    "no marker": ((SMS, "@retryable"), "repeated", "send_sms took effect 2 times. It returns nothing"),
    "no decorator at all": ((SMS, ""), "repeated", "send_sms took effect 2 times. It returns nothing"),
    "a key on reworded text": ((TICKET, 'key="reason"'), "repeated", "create_ticket took effect 2 times. Its key"),
    "a key on the text of an SMS": ((SMS, '@idempotent(key="text")'), "repeated", "send_sms took effect 2 times"),
    "a wrong not_applied": ((REFUND, "not_applied=httpx.TransportError"), "repeated", "refund took effect 2 times"),
    "a wrong not_applied, with no retry": ((SMS, "@irreversible(not_applied=TimeoutError)"), "orphaned", "send_sms"),
    "a confirm that never finds": (("/refunds/{request_id()}", "/refunds/44"), "repeated", "refund took effect 2"),
    "a confirm that always finds": ((LOOKUP, 'return str(response.json().get("id"))'), "lost", "refund never ran"),
    "no template": ((''', template="Sorry, I can't answer right now."''', ""), "unanswered", "template="),
}


@pytest.mark.parametrize(("edit", "kind", "words"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_found_with_no_checks_of_the_users(rig, edit, kind, words):
    scenario = rig(edit).unchecked
    with pytest.raises(FaultsFound) as caught:
        explore(scenario, faults=1)
    findings = caught.value.exploration.findings
    found = next(each for each in findings if any(p.kind == kind and words in p.message for p in each.problems))
    with pytest.raises(FaultsFound, match=words):
        replay(scenario, found.schedule)
    replay(rig().checked, found.schedule)


ONLY_ON_THE_FAKES = {
    "no marker on a tool with a result": (f'@idempotent(key="order_id", confirm=find_refund, {REFUND})', "", "refunds"),
    "an undo that does nothing": ('post(f"/tickets/{ticket_id}/close")', "pass", "open tickets"),
    "a key that is not sent": ('{"Idempotency-Key": request_id()}', "{}", "open tickets"),
}


@pytest.mark.parametrize(("old", "new", "what"), ONLY_ON_THE_FAKES.values(), ids=ONLY_ON_THE_FAKES)
def test_the_users_checks_find_what_only_the_fakes_know(rig, old, new, what):
    edits = [(old, new)]
    if not new:  # with no marker, there is no request id to send
        edits.append(('post("/refunds", ', 'str(shop.post("/refunds", json=dict('))
        edits.append(("amount=amount)", 'amount=amount)).json()["id"])'))
    with pytest.raises(FaultsFound, match=f"check failed: two {what}"):
        explore(rig(*edits).checked, faults=1)
