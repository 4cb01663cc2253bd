"""A customer-support agent that keeps answering when its services or its model fail, and never repeats a write.

    python examples/support_agent.py                               # a scripted model: no key, no network
    python examples/support_agent.py --base-url URL --model NAME   # any OpenAI-compatible server

This file is the whole agent. `support_demo/` starts the shop's services, breaks them and prints what happened.
"""

import sys
from dataclasses import dataclass
from typing import Any

import httpx
from openai import OpenAI, omit

from degrade import (
    REFUSED,
    Circuit,
    FallbackPolicy,
    Outcome,
    Toolbox,
    TurnInput,
    cached_fallback,
    defers,
    degrades_to,
    escalates,
    guarded,
    idempotent,
    irreversible,
    request_id,
    retryable,
    turn,
)

shop = httpx.Client(timeout=5, trust_env=False)  # the demo sets its base_url

# Tickets and refunds live in one system, so they share a circuit. It is quick here to keep the demo short.
BACK_OFFICE = Circuit("back office", consecutive=3, cooldown=2, min_healthy=0)


def get(path: str) -> Any:
    return shop.get(path).raise_for_status().json()


def post(path: str, **body: object) -> str:
    response = shop.post(path, json=body, headers={"Idempotency-Key": request_id()})
    return str(response.raise_for_status().json()["id"])


# A read: retry, then ask the carrier, then serve the last good answer with its age, then alert people.


@dataclass
class Parcel:
    status: str
    location: str


def ask_carrier(reference: int) -> Parcel:
    found = get(f"/shipments/{reference}")
    return Parcel(found["status"], found["location"])


@retryable(max_attempts=3)
@degrades_to(ask_carrier, map_args=lambda order_id: {"reference": order_id})
@cached_fallback(max_age=900)
@escalates
def track_order(order_id: int) -> Parcel:
    """Find out where an order is."""
    found = get(f"/orders/{order_id}")
    return Parcel(found["status"], found["location"])


# A write that cannot be taken back: a retried turn does not send it again, however the model rewords it.


@irreversible(not_applied=REFUSED)
def send_sms(phone: str, text: str) -> None:
    """Send the customer a text message."""
    shop.post("/messages", json={"phone": phone, "text": text}).raise_for_status()


# A write whose service drops duplicates: it is safe to send again, now or from the queue, and it can be undone.


def close_ticket(ticket_id: str) -> None:
    post(f"/tickets/{ticket_id}/close")


def announce_ticket(ticket: Outcome[str], order_id: int, phone: str) -> None:
    news = f"ticket {ticket.value} is now open" if ticket.ok else "we could not open your ticket, so please call us"
    send_sms(phone, f"Order {order_id}: {news}.")


@retryable
@guarded(BACK_OFFICE)
@idempotent(key="order_id", within="session", ignore="reason", downstream_dedupes=True, undo=close_ticket)
@defers(notify=announce_ticket)
def create_ticket(order_id: int, phone: str, reason: str) -> str:
    """Ask the support team to look into an order. Returns the ticket's id."""
    return post("/tickets", order_id=order_id, phone=phone, reason=reason)


# A write whose service would pay twice: after a lost response, look for it before sending anything again.


def find_refund() -> str | None:
    response = shop.get(f"/refunds/{request_id()}")
    return None if response.status_code == 404 else str(response.raise_for_status().json()["id"])


@retryable
@guarded(BACK_OFFICE)
@idempotent(key="order_id", confirm=find_refund, settle=10, not_applied=REFUSED)
@escalates
def refund(order_id: int, amount: float) -> str:
    """Pay back an order, in euros. Returns the refund's id."""
    return post("/refunds", order_id=order_id, amount=amount)


# The turn: retry it, then answer without tools, then fall back on the template.

TOOLS = Toolbox([track_order, create_ticket, refund, send_sms])
INSTRUCTIONS = "You are a shop's support agent. Use the tools to do what the customer asks, and answer briefly."


@turn(FallbackPolicy(max_attempts=2, timeout_per_attempt=60), template="Sorry, I can't answer right now.")
def answer(inp: TurnInput, llm: OpenAI, model: str) -> str:
    messages: list[Any] = [
        {"role": "system", "content": "\n".join([INSTRUCTIONS, *inp.notes])},  # the notes say what already happened
        {"role": "user", "content": inp.user_message},
    ]
    for _ in range(8):
        tools = TOOLS.schemas("openai") or omit  # only those that can answer now
        reply = llm.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return reply.content or ""
        messages.append(reply.to_dict())
        for call in reply.tool_calls:
            if call.type == "function":
                result = TOOLS.call(call.function.name, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result.text})
    raise RuntimeError("The model keeps calling tools.")


if __name__ == "__main__":
    from support_demo import main

    sys.exit(main(answer, shop))
