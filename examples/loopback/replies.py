"""What a model script is given and what it returns, the same for either API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True)
class ToolUse:
    """A tool call earlier in the conversation, with its result if the client has sent one."""

    name: str
    arguments: dict[str, Any]
    id: str
    result: str | None = None


@dataclass(frozen=True)
class ModelRequest:
    api: Literal["openai", "anthropic"]
    model: str
    system: str
    """All system and developer text, joined by newlines."""
    user: str
    """The text of the last user message that has any."""
    tools: tuple[str, ...]
    """The names of the tools offered."""
    calls: tuple[ToolUse, ...]
    stream: bool
    body: dict[str, Any] = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    """With names in lower case."""

    def called(self, name: str) -> bool:
        return any(call.name == name for call in self.calls)

    def result(self, name: str) -> str | None:
        """What the latest call of that tool gave."""
        return next((call.result for call in reversed(self.calls) if call.name == name), None)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """Text, tool calls or both. Unless given, usage is one token for every four characters."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Fault:
    """An error status, with a body in the shape of the API that was called."""

    status: int = 500
    code: str | None = None
    headers: Mapping[str, object] = field(default_factory=dict)
    message: str = "A scripted fault."


@dataclass(frozen=True)
class Hang:
    """Silence until the client gives up. A stream sends the text `after` first."""

    after: str = ""


@dataclass(frozen=True)
class Drop:
    """The connection closes with no answer. A stream sends the text `after` first."""

    after: str = ""


@dataclass(frozen=True)
class StreamError:
    """A 200 and the text `after`, then an error event. A request that does not stream gets a 500."""

    after: str = ""
    code: str | None = None
    """By default `server_error` for OpenAI and `overloaded_error` for Anthropic."""


Answer: TypeAlias = str | ToolCall | Sequence[ToolCall] | Reply | Fault | Hang | Drop | StreamError
