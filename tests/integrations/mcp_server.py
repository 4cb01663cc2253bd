"""A decorated MCP server. As a script it serves stdio."""

from typing import TypedDict

from mcp.server.mcpserver.exceptions import ToolError

from degrade import cached_fallback, defers, idempotent, irreversible, retryable
from degrade.integrations.mcp import DegradeServer


class Tracking(TypedDict):
    location: str


WORLD = {"down": False, "tickets": 0}


def set_down(down: bool) -> int:
    """Start or end an outage, and count the tickets."""
    WORLD["down"] = down
    return WORLD["tickets"]


@retryable(first_wait=0)
@cached_fallback
async def track_order(order_id: str) -> Tracking:
    if WORLD["down"]:
        raise ConnectionError("token=hunter2")
    if order_id == "0":
        raise ToolError("No such order.")
    return {"location": "Leipzig"}


@idempotent(key="order_id", undo=lambda result: None, not_applied=ConnectionRefusedError)
@defers
def create_ticket(order_id: str) -> int:
    if WORLD["down"]:
        raise ConnectionRefusedError
    WORLD["tickets"] += 1
    return WORLD["tickets"]


@irreversible
def send_sms(text: str) -> None:
    raise TimeoutError


def build():
    WORLD.update(down=False, tickets=0)
    server = DegradeServer("shop")
    for tool in (set_down, track_order, create_ticket, send_sms):
        server.tool()(tool)
    return server


if __name__ == "__main__":
    build().run()
