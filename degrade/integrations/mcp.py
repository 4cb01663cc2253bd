"""An MCP server whose results carry their notices, and whose tools carry their hints."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from mcp import MCPError
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.tools import Tool as McpTool
from mcp.types import CallToolResult, Icon, TextContent, ToolAnnotations

from degrade.core.frames import CURRENT, Frame, Origin, detached, user
from degrade.core.world import runtime
from degrade.integrations.agent_runs import banner, inside
from degrade.pipeline.offers import offerable, offered_tool, run
from degrade.pipeline.outcome import Outcome
from degrade.pipeline.tool import tool_under

__all__ = ["DegradeServer", "hints"]

T = TypeVar("T")


def hints(fn: Callable[..., Any]) -> ToolAnnotations | None:
    """What a function's decorators say of it. None without any, since such a function may well write."""
    layers, tool = [], tool_under(fn)
    while tool is not None:
        layers.append(tool)
        tool = tool.inner
    if not layers or not layers[0].is_write:
        return ToolAnnotations(read_only_hint=True) if layers else None
    keys = [layer.idempotent for layer in layers if layer.idempotent is not None]
    undoable = any(key.undo is not None for key in keys)
    return ToolAnnotations(
        read_only_hint=False,
        idempotent_hint=any(key.ttl is None and key.within is None for key in keys),
        destructive_hint=any(layer.irreversible is not None for layer in layers) or not undoable,
    )


def _as_the_caller(handle: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(handle)
    async def handle_as_the_caller(*args: Any, **kwargs: Any) -> Any:
        with inside(_callers_frame()):
            return await handle(*args, **kwargs)

    return handle_as_the_caller


async def _go_on(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
    return await call_next(ctx)


class DegradeServer(MCPServer[T]):
    """An `MCPServer` for decorated tools. Annotations that you give win over those from decorators."""

    if not TYPE_CHECKING:  # checkers keep the parent's signature

        @functools.wraps(MCPServer.__init__)
        def __init__(self, *args: Any, middleware: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, middleware=[_as_the_caller(_go_on), *(middleware or ())], **kwargs)

        # Again here: the program may call these itself, or sign its users in with middleware of its own.
        call_tool = _as_the_caller(MCPServer.call_tool)
        read_resource = _as_the_caller(MCPServer.read_resource)
        get_prompt = _as_the_caller(MCPServer.get_prompt)

    def add_tool(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        annotations: ToolAnnotations | None = None,
        icons: list[Icon] | None = None,
        meta: dict[str, Any] | None = None,
        structured_output: bool | None = None,
    ) -> None:
        if (derived := hints(fn)) is not None:
            annotations = derived.model_copy(update=annotations.model_dump(exclude_none=True) if annotations else {})
        if offered_tool(fn) is None:  # also with no decorator of its own, as it may call tools that have some
            described = McpTool.from_function(fn, name=name, structured_output=structured_output)
            fn = _served(
                fn, described.fn_metadata.convert_result, Exception if derived is None else (ToolError, MCPError)
            )
        super().add_tool(fn, name, title, description, annotations, icons, meta, structured_output)


def _callers_frame() -> Frame:
    """A server has no turns to tell its users apart, so a call belongs to whoever has signed in."""
    frame, token = CURRENT.get(), get_access_token()
    if token is None or frame.origin is not None or runtime.world.settings.owner is not None:
        return frame
    # Many users may share a client, so with no subject only the token itself tells them apart.
    return detached(Origin(user(((token.claims or {}).get("iss"), token.subject or token.token))))


def _served(fn: Callable[..., Any], convert: Callable[[Any], Any], passed: Any) -> Callable[..., Any]:
    """`passed` are the errors that the server reports in its own way, unless they come with a notice."""
    tool, first = offerable(fn)

    def serve(*args: Any, **kwargs: Any) -> Any:
        return _result(run(tool, first + args, kwargs, offered=True), convert, passed)

    async def aserve(*args: Any, **kwargs: Any) -> Any:
        return _result(await run(tool, first + args, kwargs, offered=True), convert, passed)

    return functools.wraps(fn)(aserve if tool.is_async else serve)


def _result(outcome: Outcome[Any], convert: Callable[[Any], Any], passed: Any) -> Any:
    notice = banner(outcome)
    if outcome.error is not None:
        if notice is None and isinstance(outcome.error, passed):
            raise outcome.error
        return CallToolResult(content=[TextContent(type="text", text=outcome.text)], is_error=True)
    if notice is None or not isinstance(result := convert(outcome.value), CallToolResult):
        return outcome.value
    # Last, as many clients parse the first block as the result.
    return result.model_copy(update={"content": [*result.content, TextContent(type="text", text=notice)]})
