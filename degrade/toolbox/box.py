"""Describes tools to a model, and runs the calls that it makes."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import attrs
import msgspec

from degrade.core.classify import classify
from degrade.core.errors import Rejected, WiringError
from degrade.core.frames import CURRENT
from degrade.pipeline.limits import unwrap
from degrade.pipeline.offers import offerable, offered_tool, run, without_for_model
from degrade.pipeline.outcome import Outcome, Source
from degrade.pipeline.ports import AWAITING
from degrade.toolbox import docstrings
from degrade.toolbox.arguments import Form, quoted

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FORMATS: dict[str, Callable[[dict[str, str], dict[str, Any]], dict[str, Any]]] = {
    "openai": lambda about, schema: {"type": "function", "function": {**about, "parameters": schema}},
    # The Responses API is strict unless told otherwise, and would make every optional parameter required.
    "openai-responses": lambda about, schema: {"type": "function", **about, "parameters": schema, "strict": False},
    "anthropic": lambda about, schema: {**about, "input_schema": schema},
}


class _Entry:
    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise WiringError(f"Toolbox takes functions, and got a {type(fn).__name__}. Pass the function itself.")
        given, docstring = getattr(fn, "__name__", None), _docstring(fn)
        fn = without_for_model(fn)
        self.has_text = offered_tool(fn) is not None
        """Somebody's decorator is on top of `for_model`, so the value has its notice in it already."""
        self.tool, self.first = offerable(fn)
        name = given or self.tool.name
        if not _NAME.fullmatch(name):
            raise WiringError(
                f"Toolbox: the model APIs refuse the name {name!r}. Give the function a __name__ of up to 64 ASCII "
                "letters, digits, underscores and hyphens."
            )
        description, described = docstrings.split(docstring)
        self.about = {"name": name} | ({"description": description} if description else {})
        self.form = Form(fn, name, described)
        self.schema = msgspec.json.encode(self.form.schema)
        """Encoded, as decoding is the quickest way to give each request its own copy."""

    def is_usable(self) -> bool:
        turn = CURRENT.get().turn
        return (turn is None or turn.allows(self.tool.name)) and self.tool.can_answer()

    def finish(self, outcome: Outcome[Any]) -> Outcome[Any]:
        return attrs.evolve(outcome, notice=None) if self.has_text else outcome


def _docstring(fn: Any) -> str | None:
    """A partial has its class's docstring, which wrappers copy."""
    inner = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial))
    if fn.__doc__ == functools.partial.__doc__ and isinstance(inner, functools.partial):
        return _docstring(inner.func)
    return fn.__doc__  # type: ignore[no-any-return]


class Toolbox:
    """The tools of a hand-written agent loop: decorated or not, sync or async.

    Schemas come from type hints and docstrings. A tool that cannot be described raises `WiringError` here.
    """

    def __init__(self, tools: Iterable[Callable[..., Any]]) -> None:
        self._entries: dict[str, _Entry] = {}
        for entry in map(_Entry, tools):
            name = entry.about["name"]
            if self._entries.setdefault(name, entry) is not entry:
                raise WiringError(f"Toolbox: two tools are named {name}. Rename one, as a model calls them by name.")

    def schemas(self, api: Literal["openai", "openai-responses", "anthropic"]) -> list[Any]:
        """The `tools` of a request: those that can answer now, and that this step of the turn allows.

        Ask again before each request. The list may be empty, which some servers refuse: leave `tools` out then.
        """
        if api not in _FORMATS:
            raise ValueError(f"Toolbox.schemas takes one of {', '.join(map(repr, _FORMATS))}, and got {api!r}.")
        return [_FORMATS[api](entry.about, msgspec.json.decode(entry.schema)) for entry in self._usable()]

    def call(self, name: str, arguments: str | bytes | Mapping[str, Any] | None = None) -> Outcome[Any]:
        """Run a model's call of a sync tool. Send it the `.text` of the outcome. Only control flow is raised.

        An unknown name or a bad argument runs nothing, and gives a rejection that the model can read and mend.
        """
        try:
            entry, start = self._prepare(name, arguments)
        except Rejected as error:
            return self._rejection(name, error)
        if entry.tool.is_async:
            raise WiringError(f"Toolbox: {name} is async. Use `await toolbox.acall(...)`, which runs both kinds.")
        return entry.finish(start())

    async def acall(self, name: str, arguments: str | bytes | Mapping[str, Any] | None = None) -> Outcome[Any]:
        """As `call`, for both kinds of tool. A sync one runs on a worker thread, and does not block the loop."""
        try:
            entry, start = self._prepare(name, arguments)
        except Rejected as error:
            return self._rejection(name, error)
        if entry.tool.is_async:
            return entry.finish(await start())
        return entry.finish(unwrap(await AWAITING.callback(CURRENT.get().child(), start, (), {})))

    def _usable(self) -> list[_Entry]:
        return [entry for entry in self._entries.values() if entry.is_usable()]

    def _prepare(self, name: str, arguments: Any) -> tuple[_Entry, Callable[[], Any]]:
        if (entry := self._entries.get(name)) is None:
            names = ", ".join(each.about["name"] for each in self._usable()) or "none"
            raise Rejected(f"there is no such tool, only: {names}")
        args, kwargs = entry.form.read(arguments)
        return entry, functools.partial(run, entry.tool, entry.first + args, kwargs, offered=not entry.has_text)

    def _rejection(self, name: str, error: Rejected) -> Outcome[Any]:
        shown = name if _NAME.fullmatch(str(name)) else quoted(name)
        return Outcome(shown, Source.FAILED, error=error, failures=(classify(error, tool=shown),))
