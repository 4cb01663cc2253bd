"""What the examples for each SDK and framework share: three tools, and a scripted model that breaks down halfway."""

import itertools
from collections.abc import Generator
from contextlib import contextmanager

from loopback import Fault, ModelRequest, ModelServer, ToolCall

from degrade import TurnInput, cached_fallback, idempotent, irreversible, retryable
from degrade.testing import sandbox

INSTRUCTIONS = "You are a shop's support clerk."
SORRY = "Sorry, I can't answer right now."
QUESTION = TurnInput("Order 42 has not arrived.", session_id="s1", user_id="ann")

tickets: list[str] = []
messages: list[str] = []


@retryable
@cached_fallback(max_age=900)
def track_order(order_id: str) -> str:
    """Say where an order is."""
    return "Last seen in Leipzig."


@idempotent(key="order_id", within="session", ignore="reason")
def create_ticket(order_id: str, reason: str) -> str:
    """Open a support ticket for an order."""
    tickets.append(reason)
    return f"T-{len(tickets)}"


@irreversible
def send_sms(text: str) -> None:
    """Text the customer."""
    messages.append(text)


@contextmanager
def flaky_model() -> Generator[ModelServer]:
    """It fails once, after both writes. On the retry it ignores its notes and asks for them again, in other words."""
    attempts = itertools.count(1)
    wording = 1

    def clerk(request: ModelRequest) -> ToolCall | Fault | str:
        nonlocal wording
        if not request.called("create_ticket"):
            wording = next(attempts)
            return ToolCall("create_ticket", {"order_id": "42", "reason": f"Not delivered (wording {wording})"})
        if not request.called("send_sms"):
            return ToolCall("send_sms", {"text": f"We have opened a ticket (wording {wording})."})
        return Fault(503) if wording == 1 else "I have opened a ticket and sent you a text."

    # The sandbox gives each run of an example an empty ledger. A real program has no need of it.
    with sandbox(), ModelServer(clerk) as model:
        yield model
    print(f"Tickets: {len(tickets)}. Text messages: {len(messages)}.")
