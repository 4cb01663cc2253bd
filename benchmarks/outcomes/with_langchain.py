"""LangChain's agent, with its model retry, model fallback and tool retry middleware."""

import contextlib
import importlib
import json
from types import SimpleNamespace
from typing import Any
from unittest import mock

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
    wrap_tool_call,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langsmith import tracing_context

from benchmarks.outcomes import contenders
from benchmarks.outcomes.contenders import FAILURES, failure_text, is_transient, or_template, send, was_refused
from benchmarks.outcomes.shop import READ, WRITES


class ShopModel(BaseChatModel):
    shop: Any
    service: str

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        results = {each.tool_call_id: each.text for each in messages if isinstance(each, ToolMessage)}
        step = self.shop.think(self.service, int(messages[0].text), results)
        if isinstance(step, tuple):
            message = AIMessage("", tool_calls=[{"id": step[0], "name": step[0], "args": step[1]}])
        else:
            message = AIMessage(json.dumps(step))
        return ChatResult(generations=[ChatGeneration(message=message)])


class WriteRetryMiddleware(ToolRetryMiddleware):
    """An agent takes only one middleware of each class."""


def _tool(shop, name):
    def read(order_id: int) -> str:
        return shop.track(name, order_id)

    def write(order_id: int, text: str) -> str:
        return send(shop, name, order_id)

    return StructuredTool.from_function(write if name in WRITES else read, name=name, description=name)


@contextlib.contextmanager
def langchain_middleware(shop, cautious=False):
    def retries(on):
        def retry_on(error):
            # The middleware has no setting for Retry-After, so the predicate sits it out, before the backoff.
            shop.time.sleep(getattr(error, "retry_after", None) or 0)
            return on(error)

        # Its jitter is a quarter either way, so this gives the same mean wait as the others have.
        waits = {"initial_delay": 0.75 * contenders.FIRST_WAIT, "max_delay": contenders.MAX_WAIT}
        return {"max_retries": contenders.ATTEMPTS - 1, "retry_on": retry_on, "on_failure": "error", **waits}

    carrier = _tool(shop, "backup carrier")

    @wrap_tool_call
    def tool_fallback(request, handler):
        """LangChain ships no fallback for tools."""
        name = request.tool_call["name"]
        for each in [request, request.override(tool=carrier)] if name == READ else [request]:
            try:
                return handler(each)
            except FAILURES as error:
                text = failure_text(name, cautious, error)
        return ToolMessage(text, tool_call_id=request.tool_call["id"], status="error")

    middleware = [
        ModelFallbackMiddleware(ShopModel(shop=shop, service="backup model")),
        ModelRetryMiddleware(**retries(is_transient)),
        tool_fallback,
        ToolRetryMiddleware(tools=[READ, carrier], **retries(is_transient)),
        WriteRetryMiddleware(tools=list(WRITES), **retries(was_refused if cautious else is_transient)),
    ]
    agent = create_agent(
        ShopModel(shop=shop, service="model"), [_tool(shop, name) for name in (READ, *WRITES)], middleware=middleware
    )

    def answer(order_id):
        with tracing_context(enabled=False):
            return json.loads(agent.invoke({"messages": [("user", str(order_id))]})["messages"][-1].text)

    with contextlib.ExitStack() as stack:
        for name in "model_retry", "tool_retry":
            module = importlib.import_module(f"langchain.agents.middleware.{name}")
            stack.enter_context(mock.patch.object(module, "time", SimpleNamespace(sleep=shop.time.sleep)))
        yield or_template(answer)
