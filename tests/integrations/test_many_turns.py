"""Many users' turns at once, with faults."""

import asyncio
import collections
import re

import pytest

from degrade import (
    Toolbox,
    TurnInput,
    cached_fallback,
    current_turn,
    idempotent,
    irreversible,
    turn,
)
from examples.loopback import Fault, ToolCall
from tests.integrations.stacks import FRAMEWORKS, AnthropicSdk, OpenAISdk
from tests.support.modes import Mode


class Bank:
    """Every user passes the same arguments, so only the turn tells whose a value is."""

    def __init__(self):
        self.down, self.tickets, self.sms = False, [], []

        @cached_fallback(max_age=10**6)
        def balance(account: str) -> str:
            """Look."""
            if self.down:
                raise ConnectionError
            return f"balance of {current_turn().user_id}"

        @idempotent(key="topic", within="turn")
        async def create_ticket(topic: str) -> str:
            """Open."""
            self.tickets.append(current_turn().turn_id)
            return f"ticket of {current_turn().turn_id}"

        @irreversible
        def send_sms(text: str) -> str:
            """Text."""
            self.sms.append(current_turn().turn_id)
            return f"sms of {current_turn().turn_id}"

        self.tools = [balance, create_ticket, send_sms]


def calls(wording):
    return [("balance", {"account": "main"}), ("create_ticket", {"topic": "card"}), ("send_sms", {"text": wording})]


def failures_of(turn_id):
    """None, one, or enough to reach the step with no tools."""
    return int(turn_id.rpartition("turn")[2]) % 3


def run_at_once(answer, bank, users, each):
    async def rounds():
        await asyncio.gather(
            *(answer(TurnInput(f"user{n}turn0", user_id=f"user{n}", turn_id=f"user{n}turn0")) for n in range(users))
        )
        bank.down = True
        ids = [(f"user{n}", f"user{n}turn{m}") for m in range(1, each + 1) for n in range(users)]
        results = await asyncio.gather(*(answer(TurnInput(id, user_id=user, turn_id=id)) for user, id in ids))
        return zip(ids, results, strict=True)

    for (user, turn_id), result in asyncio.run(rounds()):
        assert set(re.findall(r"user\d+(?:turn\d+)?", result.value)) == {user, turn_id}
        assert all(
            f"{what} of {whose}" in result.value
            for what, whose in [("balance", user), ("ticket", turn_id), ("sms", turn_id)]
        )
        assert result.attempt_count == failures_of(turn_id) + 1 and "cannot be refreshed" in result.notices[0]
    assert bank.tickets and collections.Counter(bank.tickets) == collections.Counter(bank.sms)
    assert len(set(bank.sms)) == len(bank.sms) == users * (each + 1)


@pytest.fixture(autouse=True)
def no_retry_budget(monkeypatch, box):
    """Half of these attempts fail, and the budget would cut some turns short, depending on their order."""
    monkeypatch.setattr("degrade.circuits.budget.RetryBudget.allows_retry", lambda self: True)


def test_a_thousand_turns_of_a_hundred_users_keep_apart():
    bank = Bank()
    toolbox = Toolbox(bank.tools)

    @turn
    async def answer(inp: TurnInput) -> str:
        outcomes = await asyncio.gather(*(toolbox.acall(*call) for call in calls(f"take {inp.attempt}")))
        if inp.attempt <= failures_of(inp.turn_id):
            raise ConnectionError
        return "\n".join([*inp.notes, *(outcome.text for outcome in outcomes)])

    run_at_once(answer, bank, users=100, each=10)


@pytest.mark.parametrize("stack", [OpenAISdk, AnthropicSdk, *FRAMEWORKS])
def test_turns_that_share_one_agent_keep_apart(stack, model):
    bank, tries = Bank(), collections.Counter()

    def clerk(request):
        if request.tools and not request.calls:
            return [ToolCall(*call) for call in calls(f"take {tries[request.user]}")]
        tries[request.user] += 1
        if tries[request.user] <= failures_of(request.user):
            return Fault(503)
        return "\n".join([request.system, *(call.result for call in request.calls)])

    model.script = clerk
    run_at_once(turn(stack(model, Mode(True)).executor(bank.tools)), bank, users=5, each=3)
