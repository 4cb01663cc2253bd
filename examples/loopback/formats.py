"""The wire formats of OpenAI Chat Completions and Anthropic Messages."""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from .replies import Fault, ModelRequest, Reply, ToolUse

Json = dict[str, Any]


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(content: Any) -> str:
    return "\n".join(block["text"] for block in _blocks(content) if block["type"] == "text")


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def _halves(text: str) -> tuple[str, str]:
    """Providers split a call's arguments over several events, and clients have to join them."""
    return text[: len(text) // 2], text[len(text) // 2 :]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def parse(api: Any, body: Json, headers: dict[str, str]) -> ModelRequest:
    """Normalise a request. The two formats use different keys, so one pass reads both."""
    system, user = [_text(body.get("system"))], ""
    calls: list[tuple[str, Json, str]] = []
    results: dict[str, str] = {}
    for message in body["messages"]:
        role, content = message["role"], message.get("content")
        if role in ("system", "developer"):
            system.append(_text(content))
        elif role == "user":
            user = _text(content) or user
        elif role == "tool":
            results[message["tool_call_id"]] = _text(content)
        for call in message.get("tool_calls") or ():
            calls.append((call["function"]["name"], json.loads(call["function"]["arguments"]), call["id"]))
        for block in _blocks(content):
            if block["type"] == "tool_use":
                calls.append((block["name"], block["input"], block["id"]))
            elif block["type"] == "tool_result":
                results[block["tool_use_id"]] = _text(block.get("content"))
    return ModelRequest(
        api=api,
        model=body["model"],
        system="\n".join(filter(None, system)),
        user=user,
        tools=tuple(tool.get("function", tool)["name"] for tool in body.get("tools") or ()),
        calls=tuple(ToolUse(*call, results.get(call[2])) for call in calls),
        stream=bool(body.get("stream")),
        body=body,
        headers=headers,
    )


def _usage(request: ModelRequest, reply: Reply) -> tuple[int, int]:
    written = reply.text + "".join(call.name + json.dumps(dict(call.arguments)) for call in reply.calls)
    return (
        len(json.dumps(request.body)) // 4 + 1 if reply.input_tokens is None else reply.input_tokens,
        len(written) // 4 + 1 if reply.output_tokens is None else reply.output_tokens,
    )


class OpenAI:
    name = "openai"

    def whole(self, request: ModelRequest, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        if reply.calls:
            message["tool_calls"] = [
                {
                    "id": _new_id("call"),
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(dict(call.arguments))},
                }
                for call in reply.calls
            ]
        read, written = _usage(request, reply)
        return {
            "id": _new_id("chatcmpl"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def events(self, request: ModelRequest, reply: Reply, *, finish: bool) -> Iterator[str]:
        whole = self.whole(request, reply)
        choice, usage = whole.pop("choices")[0], whole.pop("usage")
        head = {**whole, "object": "chat.completion.chunk"}

        def chunk(delta: Json, reason: str | None = None) -> str:
            return self.event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

        yield chunk({"role": "assistant", "content": ""})
        for word in _words(reply.text):
            yield chunk({"content": word})
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            first, rest = _halves(call["function"]["arguments"])
            opening = {**call, "index": index, "function": {**call["function"], "arguments": first}}
            yield chunk({"tool_calls": [opening]})
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
        if finish:
            yield chunk({}, choice["finish_reason"])
            if (request.body.get("stream_options") or {}).get("include_usage"):
                yield self.event({**head, "choices": [], "usage": usage})
            yield "data: [DONE]\n\n"

    def event(self, data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"

    def error(self, fault: Fault) -> Json:
        kind = "server_error" if fault.status >= 500 else "invalid_request_error"
        return {"error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}}

    def stream_error(self, code: str | None) -> str:
        error = self.error(Fault(500, code))
        error["error"]["type"] = code or "server_error"
        return self.event(error)


class Anthropic:
    name = "anthropic"
    error_types: ClassVar[dict[int, str]] = {
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        429: "rate_limit_error",
        529: "overloaded_error",
    }

    def whole(self, request: ModelRequest, reply: Reply) -> Json:
        content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
        for call in reply.calls:
            content.append(
                {"type": "tool_use", "id": _new_id("toolu"), "name": call.name, "input": dict(call.arguments)}
            )
        read, written = _usage(request, reply)
        return {
            "id": _new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": content,
            "stop_reason": "tool_use" if reply.calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": read, "output_tokens": written},
        }

    def events(self, request: ModelRequest, reply: Reply, *, finish: bool) -> Iterator[str]:
        whole = self.whole(request, reply)
        opening: Json = {
            **whole,
            "content": [],
            "stop_reason": None,
            "usage": {**whole["usage"], "output_tokens": 0},
        }
        yield self.event({"type": "message_start", "message": opening})
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty = {**block, "text": ""}
                deltas = [{"type": "text_delta", "text": word} for word in _words(block["text"])]
            else:
                empty = {**block, "input": {}}
                parts = _halves(json.dumps(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
            yield self.event({"type": "content_block_start", "index": index, "content_block": empty})
            for delta in deltas:
                yield self.event({"type": "content_block_delta", "index": index, "delta": delta})
            if finish:
                yield self.event({"type": "content_block_stop", "index": index})
        if finish:
            ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
            yield self.event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
            yield self.event({"type": "message_stop"})

    def event(self, data: Json) -> str:
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"

    def error(self, fault: Fault) -> Json:
        other = "api_error" if fault.status >= 500 else "invalid_request_error"
        error: Json = {"type": self.error_types.get(fault.status, other), "message": fault.message}
        if fault.code:
            error["details"] = {"error_code": fault.code}
        return {"type": "error", "error": error}

    def stream_error(self, code: str | None) -> str:
        error = self.error(Fault(529))
        error["error"]["type"] = code or "overloaded_error"
        return self.event(error)
