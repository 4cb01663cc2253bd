import asyncio
import contextlib
import socket
import sys
from pathlib import Path

import httpx2
import pytest
import uvicorn
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.middleware.auth_context import auth_context_var, get_access_token
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.exceptions import UrlElicitationRequiredError
from mcp.types import ElicitRequestURLParams, InputRequiredResult, ToolAnnotations

from degrade import cached_fallback, defaults_to, for_model, idempotent, irreversible, retryable
from degrade.integrations.mcp import DegradeServer, hints
from tests.integrations import mcp_server
from tests.support.modes import Faults


@contextlib.asynccontextmanager
async def over_stdio(folder):
    root = str(Path(__file__).parents[2])
    arguments = ["-m", "tests.integrations.mcp_server"]
    yield StdioServerParameters(command=sys.executable, args=arguments, cwd=folder, env={"PYTHONPATH": root})


@contextlib.asynccontextmanager
async def over_http(folder, served=None):
    server = uvicorn.Server(uvicorn.Config((served or mcp_server.build()).streamable_http_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            await serving


def texts(result):
    return [block.text for block in result.content]


@pytest.mark.parametrize("transport", [over_stdio, over_http])
def test_client_gets_notices_beside_unchanged_results(transport, tmp_path, box):
    async def talk():
        async with transport(tmp_path) as address, Client(address) as client:
            listed = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
            assert listed == {
                "set_down": None,
                "track_order": ToolAnnotations(read_only_hint=True),
                "create_ticket": ToolAnnotations(read_only_hint=False, idempotent_hint=True, destructive_hint=False),
                "send_sms": ToolAnnotations(read_only_hint=False, idempotent_hint=False, destructive_hint=True),
            }
            fresh = await client.call_tool("track_order", {"order_id": "42"})
            assert "No such order." in texts(await client.call_tool("track_order", {"order_id": "0"}))[0]
            first, again = [await client.call_tool("create_ticket", {"order_id": "42"}) for _ in range(2)]
            assert first.structured_content == again.structured_content == {"result": 1}
            assert texts(await client.call_tool("set_down", {"down": True})) == ["1"]

            stale = await client.call_tool("track_order", {"order_id": "42"})
            assert stale.structured_content == fresh.structured_content == {"location": "Leipzig"}
            assert texts(stale)[:-1] == texts(fresh) and "cannot be refreshed" in texts(stale)[-1]
            assert not stale.is_error

            failed = await client.call_tool("track_order", {"order_id": "43"})
            assert failed.is_error and texts(failed) == ["track_order failed (ConnectionError)."]
            queued = await client.call_tool("create_ticket", {"order_id": "43"})
            assert queued.is_error and "It is queued" in texts(queued)[0]
            unknown = await client.call_tool("send_sms", {"text": "Hi"})
            assert unknown.is_error and "Do not call send_sms again" in texts(unknown)[0]

    asyncio.run(talk())


@pytest.mark.parametrize("way", ["tool", "for_model", "resource", "prompt"])
def test_signed_in_users_never_get_each_others_cached_results(tmp_path, box, way):
    class Verifier:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id="one app", scopes=[], subject=token.partition("-")[0])

    auth = AuthSettings(issuer_url="http://127.0.0.1/", resource_server_url=None)
    server, service = DegradeServer("shop", token_verifier=Verifier(), auth=auth), Faults(None, then=ConnectionError())

    @cached_fallback
    def my_orders() -> str:
        return service() or f"orders of {get_access_token().subject}"

    server.add_tool(for_model(my_orders) if way == "for_model" else my_orders)
    server.resource("shop://orders")(my_orders)
    server.prompt()(my_orders)

    async def ask(address, token):
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http,
            Client(streamable_http_client(address, http_client=http)) as client,
        ):
            with contextlib.suppress(MCPError):
                if way == "resource":
                    return str(await client.read_resource("shop://orders"))
                return str(await (client.get_prompt if way == "prompt" else client.call_tool)("my_orders", {}))
            return ""

    async def talk():
        async with over_http(tmp_path, server) as address:
            return ["orders of ann" in await ask(address, token) for token in ("ann-1", "bob-1", "ann-2")]

    assert asyncio.run(talk()) == [True, False, True]


def test_programs_own_call_for_a_signed_in_user_belongs_to_that_user(box):
    server, service = DegradeServer("shop"), Faults(None, then=ConnectionError())

    @server.tool()
    @cached_fallback
    def my_orders() -> str:
        return service() or "orders"

    async def ask(user):
        auth_context_var.set(AuthenticatedUser(AccessToken(token=user, client_id="app", scopes=[], subject=user)))
        return (await server.call_tool("my_orders", {})).is_error

    assert [asyncio.run(ask(user)) for user in ("ann", "bob", "ann")] == [False, True, False]


def call(server, name, arguments):
    async def talk():
        async with Client(server) as client:
            try:
                return await client.call_tool(name, arguments)
            except MCPError as error:
                return error

    return asyncio.run(talk())


def test_for_model_tool_has_its_hints_and_one_notice(shop, box):
    server = DegradeServer("shop")
    server.add_tool(for_model(shop.track_order), annotations=ToolAnnotations(open_world_hint=True))
    call(server, "track_order", {"order_id": "42"})
    box.clock.advance(600)
    shop.fault = ConnectionError()
    assert "".join(texts(call(server, "track_order", {"order_id": "42"}))).count("10 minutes old") == 1
    assert asyncio.run(server.list_tools())[0].annotations == ToolAnnotations(read_only_hint=True, open_world_hint=True)


def test_undecorated_tool_passes_on_the_notices_of_the_tools_that_it_calls(shop, box):
    server = DegradeServer("shop")

    @server.tool()
    def summary(order_id: str) -> str:
        return f"Found: {shop.track_order(order_id)}"

    fresh = call(server, "summary", {"order_id": "42"})
    box.clock.advance(600)
    shop.fault = ConnectionError()
    stale = call(server, "summary", {"order_id": "42"})
    assert stale.structured_content == fresh.structured_content and "10 minutes old" in texts(stale)[-1]


def test_undecorated_tool_fails_as_on_a_plain_server(box):
    def broken() -> str:
        raise ValueError("no")

    servers = DegradeServer("shop"), MCPServer("shop")
    for server in servers:
        server.add_tool(broken)
    ours, plain = (call(server, "broken", {}) for server in servers)
    assert ours == plain and ours.is_error


def test_context_reaches_the_tool_and_its_scope(box):
    server, scopes = DegradeServer("shop"), []

    @server.tool()
    @cached_fallback(scope=lambda ctx: scopes.append(ctx) or "ann")
    def whoami(ctx: Context) -> bool:
        return isinstance(ctx, Context)

    assert call(server, "whoami", {}).structured_content == {"result": True}
    assert isinstance(scopes[0], Context)


def test_request_to_sign_in_passes_every_fallback(box):
    server = DegradeServer("shop")

    @server.tool()
    @retryable
    @defaults_to("nothing")
    def orders() -> str:
        raise UrlElicitationRequiredError(
            [ElicitRequestURLParams(mode="url", message="Sign in.", url="http://127.0.0.1/", elicitation_id="1")]
        )

    assert call(server, "orders", {}).code == -32042


def test_a_write_that_asks_for_input_runs_when_it_gets_it(box):
    server, paid = DegradeServer("shop"), []

    @server.tool()
    @idempotent(key="order_id", shared=True)
    def refund(order_id: str, ctx: Context) -> str | InputRequiredResult:
        if ctx.request_state is None:
            return InputRequiredResult(request_state="asked")
        paid.append(order_id)
        return "paid"

    results = [call(server, "refund", {"order_id": "42"}) for _ in range(2)]
    assert ([texts(result)[0] for result in results], paid) == (["paid", "paid"], ["42"])


def test_key_that_expires_is_not_called_idempotent():
    def pay(order_id: str) -> None: ...

    assert hints(idempotent(key="order_id", ttl=60)(pay)).idempotent_hint is False
    both = hints(idempotent(key="order_id")(irreversible(pay)))
    assert (both.idempotent_hint, both.destructive_hint) == (True, True)
