"""A shop's tools over lists, and turns that use them on a stack."""

import itertools

import degrade
from degrade import Circuit, FallbackPolicy, TurnInput, cached_fallback, guarded, idempotent, irreversible, turn
from examples.loopback import ToolCall
from tests.integrations.stacks import OpenAIAgents, consume

TEMPLATE = "Sorry, I can't answer right now."


class Shop:
    def __init__(self):
        self.tickets, self.sms, self.lookups = [], [], 0
        self.fault = None
        self.before_ticket = lambda: None
        self.warehouse = Circuit("warehouse")

        @cached_fallback(max_age=3600)
        def track_order(order_id: str) -> dict[str, str]:
            """Find a parcel."""
            self.lookups += 1
            if self.fault is not None:
                raise self.fault
            return {"location": "Leipzig"}

        def close_ticket(ticket):
            self.tickets[int(ticket[2:]) - 1]["open"] = False

        @idempotent(key="order_id", within="session", ignore="reason", undo=close_ticket)
        def create_ticket(order_id: str, reason: str) -> str:
            """Open a ticket."""
            self.before_ticket()
            self.tickets.append({"reason": reason, "open": True})
            return f"T-{len(self.tickets)}"

        @irreversible
        def send_sms(phone: str, text: str) -> None:
            """Text the customer."""
            self.sms.append(text)

        @guarded(self.warehouse)
        def check_stock(item: str) -> int:
            """Count what is left."""
            return 3

        def opening_hours() -> str:
            """Say when the shop is open."""
            self.lookups += 1
            if self.fault is not None:
                raise self.fault
            return "nine to five"

        self.send_sms, self.track_order, self.create_ticket = send_sms, track_order, create_ticket
        self.tools = [track_order, create_ticket, send_sms, check_stock, opening_hours]

    @property
    def open_tickets(self):
        return [ticket["reason"] for ticket in self.tickets if ticket["open"]]


_wordings = itertools.count()


def ticket():
    """A call that is worded differently each time."""
    return ToolCall("create_ticket", {"order_id": "42", "reason": f"lost, take {next(_wordings)}"})


def sms():
    return ToolCall("send_sms", {"phone": "555", "text": f"We are on it, take {next(_wordings)}"})


TRACK = ToolCall("track_order", {"order_id": "42"})


class Chat:
    """Runs turns on a stack, whole or streamed, and gives their results."""

    def __init__(self, stack, streams=False):
        self.stack, self.streams = stack, streams
        # That SDK streams only from async code.
        self.is_async = stack.is_async or (streams and isinstance(stack, OpenAIAgents))

    def start(self, tools, policy=None, state=None, **options):
        executor = (self.stack.streamer if self.streams else self.stack.executor)(tools, **options)
        return self.using(executor, policy, state)

    def using(self, executor, policy=None, state=None):
        self.answer = turn(policy or FallbackPolicy(), template=TEMPLATE, state=state)(executor)
        return self

    def ask(self, message="Order 42 is lost.", **fields):
        inp = TurnInput(message, **{"session_id": "s", "user_id": "u", **fields})
        if not self.streams:
            return self.stack.mode.call(self.answer, inp)
        stream = self.answer(inp)
        self.chunks = consume(stream)
        return stream.result


def offered(tools):
    return [degrade.for_model(tool) for tool in tools]
