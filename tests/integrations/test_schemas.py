from __future__ import annotations

import asyncio
import subprocess
import sys
from typing import Literal

import agents
import pydantic
import pydantic_ai
import pytest
from langchain.tools import ToolRuntime
from langchain_core.tools import tool as langchain_tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from mcp.server.mcpserver import Context, MCPServer

from degrade import cached_fallback, compose, escalates, for_model, guarded, idempotent, retryable, times_out
from degrade.integrations.mcp import DegradeServer


class Address(pydantic.BaseModel):
    city: str


def quote(to: Address, speed: Literal["slow", "fast"] = "slow") -> Address:
    """Price a parcel.

    Args:
        to: Where it goes.
    """


async def aquote(to: Address, speed: Literal["slow", "fast"] = "slow") -> Address:
    """Price a parcel."""


def with_agents(ctx: agents.RunContextWrapper[None], to: Address) -> int:
    """Price it."""


def with_pydantic_ai(ctx: pydantic_ai.RunContext[None], to: Address) -> int:
    """Price it."""


def with_langchain(to: Address, runtime: ToolRuntime) -> int:
    """Price it."""


def with_mcp(to: Address, ctx: Context) -> int:
    """Price it."""


class Desk:
    def quote(self, to: Address) -> int:
        """Price it."""


def in_agents(fn):
    tool = agents.function_tool(fn)
    return tool.name, tool.description, tool.params_json_schema


def in_pydantic_ai(fn):
    tool = pydantic_ai.Tool(fn).tool_def
    return tool.name, tool.description, tool.parameters_json_schema


def in_langchain(fn):
    return convert_to_openai_tool(langchain_tool(fn))


def listed(fn, server):
    server.add_tool(fn)
    return asyncio.run(server.list_tools())[0]


def in_mcp(fn):
    tool = listed(fn, MCPServer())
    return tool.name, tool.description, tool.input_schema


READ = compose(retryable, times_out(5), guarded, cached_fallback(shared=True), escalates)
WRITE = compose(retryable, idempotent(key="to.city", shared=True))


@pytest.mark.parametrize("decorate", [READ, WRITE, lambda fn: for_model(READ(fn))], ids=["read", "write", "for_model"])
@pytest.mark.parametrize(
    ("describe", "with_context"),
    [(in_agents, with_agents), (in_pydantic_ai, with_pydantic_ai), (in_langchain, with_langchain), (in_mcp, with_mcp)],
)
def test_schema_is_the_same_decorated_and_plain(describe, with_context, decorate):
    for fn in (quote, aquote, Desk().quote, with_context):
        assert describe(decorate(fn)) == describe(fn)
        assert "city" in str(describe(fn))


@pytest.mark.parametrize("fn", [quote, aquote, Desk().quote, with_mcp])
def test_our_server_lists_what_a_plain_one_does_but_for_the_hints(fn):
    ours, plain = listed(READ(fn), DegradeServer()), listed(fn, MCPServer())
    assert ours.model_copy(update={"annotations": None}) == plain and plain.output_schema is not None


def test_importing_degrade_and_using_a_toolbox_loads_no_framework():
    program = """
import sys
from degrade import *

def ping(times: int = 1): ...

assert turn(lambda inp: Toolbox([retryable(ping)]).call("ping").ok)(TurnInput("Hi")).value
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = set(
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    )
    frameworks = {
        "agents",
        "anthropic",
        "langchain",
        "langchain_core",
        "langgraph",
        "mcp",
        "openai",
        "pydantic",
        "pydantic_ai",
    }
    assert "degrade" in loaded and not loaded & frameworks
