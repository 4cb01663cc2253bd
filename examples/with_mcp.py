"""An MCP server whose carrier goes down, and a client that calls it. Run it with `python examples/with_mcp.py`."""

import asyncio
import itertools
import sys

from mcp import Client, StdioServerParameters
from mcp.types import TextContent
from pydantic import BaseModel

from degrade import cached_fallback
from degrade.integrations.mcp import DegradeServer

server = DegradeServer[None]("shop")
calls = itertools.count(1)


class Tracking(BaseModel):
    location: str


@server.tool()
@cached_fallback(max_age=900)
def track_order(order_id: str) -> Tracking:
    """Say where an order is."""
    if next(calls) > 1:
        raise ConnectionError("The carrier is down.")
    return Tracking(location="Leipzig")


async def main() -> None:
    async with Client(StdioServerParameters(command=sys.executable, args=[__file__, "serve"])) as client:
        for tool in (await client.list_tools()).tools:
            print(tool.name, "is read-only:", tool.annotations and tool.annotations.read_only_hint)
        for _ in range(2):
            result = await client.call_tool("track_order", {"order_id": "42"})
            print(result.structured_content, *(b.text for b in result.content[1:] if isinstance(b, TextContent)))


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        server.run()
    else:
        asyncio.run(main())
