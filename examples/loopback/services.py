"""The HTTP services behind a shop's support agent, each with switches that make it fail.

| Service | Requests |
|---|---|
| `tracking` | `GET /orders/ID` |
| `carrier` | `GET /shipments/ID` |
| `tickets` | `POST /tickets` with `order_id` and `reason`; `POST /tickets/ID/close` |
| `refunds` | `POST /refunds` with `order_id` and `amount`; `GET /refunds/REQUEST_ID` |
| `sms` | `POST /messages` with `phone` and `text` |
"""

from __future__ import annotations

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, Self
from urllib.parse import unquote, urlsplit

from .server import Exchange, Server

Json = dict[str, Any]
Response = tuple[int, Json]

ORDERS = {
    "42": {"status": "in transit", "location": "Leipzig", "eta": "Thursday"},
    "43": {"status": "delivered", "location": "Porto", "eta": "delivered on Monday"},
    "44": {"status": "lost", "location": "unknown", "eta": "unknown"},
}


def _error(status: int, message: str) -> Response:
    return status, {"error": {"message": message}}


@dataclass
class _Switch:
    action: Literal["fail", "lose", "hang"]
    times: int | None
    method: str | None
    status: int | None = None
    retry_after: float | str | None = None
    seconds: float | None = None


class Service(Server):
    """Switches act in the order set, each on the next `times` requests or, with None, until `clear`.

    `method="POST"` limits one to the writes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.requests = 0
        """How many arrived, the failed ones too."""
        self.records: list[Json] = []
        """What was really done, whatever the caller was told."""
        self._switches: list[_Switch] = []
        self._lock = threading.Lock()

    def fail(
        self,
        status: int = 503,
        *,
        times: int | None = None,
        retry_after: float | str | None = None,
        method: str | None = None,
    ) -> None:
        """Answer with an error, and do nothing."""
        self._add(_Switch("fail", times, method, status, retry_after))

    def lose_response(self, *, times: int | None = 1, status: int | None = None, method: str | None = None) -> None:
        """Do the work, then drop the connection or, as a gateway would, answer with `status`."""
        self._add(_Switch("lose", times, method, status))

    def hang(self, seconds: float | None = None, *, times: int | None = None, method: str | None = None) -> None:
        """Never answer and do nothing or, given `seconds`, do the work that much later."""
        self._add(_Switch("hang", times, method, seconds=seconds))

    def clear(self) -> None:
        """Turn every switch off."""
        with self._lock:
            self._switches.clear()

    def _add(self, switch: _Switch) -> None:
        with self._lock:
            self._switches.append(switch)

    def _next_switch(self, method: str) -> _Switch | None:
        with self._lock:
            self.requests += 1
            for switch in self._switches:
                if switch.method in (None, method) and (switch.times is None or switch.times > 0):
                    if switch.times is not None:
                        switch.times -= 1
                    return switch
        return None

    def handle(self, exchange: Exchange) -> None:
        switch = self._next_switch(exchange.command)
        if switch and switch.action == "hang":
            exchange.hang(switch.seconds)
            if switch.seconds is None:
                return
        if not switch or switch.action != "fail":
            path = [unquote(part) for part in urlsplit(exchange.path).path.strip("/").split("/")]
            with self._lock:
                response = self.route([exchange.command, *path], exchange)
            if not switch or switch.action == "hang":
                return exchange.reply(*(response or _error(404, "Not found.")))
        if switch.status is None:
            return exchange.drop()
        hint = {} if switch.retry_after is None else {"Retry-After": switch.retry_after}
        exchange.reply(*_error(switch.status, "A scripted fault."), hint)

    def route(self, request: list[str], exchange: Exchange) -> Response | None:
        """Answer the method and path segments in `request`. None is a 404."""
        raise NotImplementedError


class _Lookup(Service):
    collection: str
    id_field: str

    def __init__(self) -> None:
        super().__init__()
        self.orders = {order_id: dict(order) for order_id, order in ORDERS.items()}

    def route(self, request: list[str], exchange: Exchange) -> Response | None:
        match request:
            case ["GET", self.collection, order_id] if order_id in self.orders:
                return 200, {self.id_field: order_id, **self.orders[order_id]}
        return None


class Tracking(_Lookup):
    """Gives `order_id`, `status`, `location` and `eta` for the orders in `orders`."""

    collection, id_field = "orders", "order_id"


class Carrier(_Lookup):
    """The backup for `Tracking`. It calls the order's id `reference`."""

    collection, id_field = "shipments", "reference"


class _Store(Service):
    """Makes a record of each POST, with an `id` and the `Idempotency-Key` header as its `request_id`."""

    collection: str
    prefix: str
    fields: tuple[str, ...]
    first_status: str
    dedupes = True
    """Whether a repeated `Idempotency-Key` gets the first record back, in place of a new one."""

    def find(self, field: str, value: str | None) -> Json | None:
        return next((record for record in self.records if value and record[field] == value), None)

    def route(self, request: list[str], exchange: Exchange) -> Response | None:
        if request != ["POST", self.collection]:
            return None
        if missing := [name for name in self.fields if name not in exchange.body]:
            return _error(422, f"Missing: {', '.join(missing)}.")
        key = exchange.headers.get("Idempotency-Key")
        if self.dedupes and (first := self.find("request_id", key)):
            return 200, dict(first)
        record = {
            **exchange.body,
            "id": f"{self.prefix}-{len(self.records) + 1}",
            "request_id": key,
            "status": self.first_status,
        }
        self.records.append(record)
        return 201, dict(record)


class Tickets(_Store):
    collection, prefix, fields, first_status = "tickets", "T", ("order_id", "reason"), "open"

    @property
    def open(self) -> list[Json]:
        return [ticket for ticket in self.records if ticket["status"] == "open"]

    def route(self, request: list[str], exchange: Exchange) -> Response | None:
        match request:
            case ["POST", "tickets", ticket_id, "close"] if ticket := self.find("id", ticket_id):
                ticket["status"] = "closed"
                return 200, dict(ticket)
        return super().route(request, exchange)


class Refunds(_Store):
    collection, prefix, fields, first_status = "refunds", "R", ("order_id", "amount"), "paid"

    def route(self, request: list[str], exchange: Exchange) -> Response | None:
        match request:
            case ["GET", "refunds", request_id] if refund := self.find("request_id", request_id):
                return 200, dict(refund)
        return super().route(request, exchange)


class Sms(_Store):
    """Sends every message that it is given, as SMS gateways do."""

    collection, prefix, fields, first_status = "messages", "M", ("phone", "text"), "sent"
    dedupes = False


class Services:
    """All five, each on its own port, for the length of a `with` block."""

    def __init__(self, *, dedupes: bool = True) -> None:
        self.tracking = Tracking()
        self.carrier = Carrier()
        self.tickets = Tickets()
        self.refunds = Refunds()
        self.sms = Sms()
        self.tickets.dedupes = self.refunds.dedupes = dedupes
        self.all: tuple[Service, ...] = (self.tracking, self.carrier, self.tickets, self.refunds, self.sms)

    def clear(self) -> None:
        """Turn every service's switches off."""
        for service in self.all:
            service.clear()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for service in self.all:
                stack.enter_context(service)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *details: Any) -> None:
        self._running.__exit__(*details)
