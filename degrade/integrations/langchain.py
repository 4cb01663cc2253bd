"""Applies a turn to a LangChain agent or a LangGraph graph: a middleware for its steps, and `apply` for its run."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypedDict
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from degrade.core.errors import Rejected, ToolsDisabled
from degrade.core.frames import CURRENT
from degrade.core.world import new_id
from degrade.integrations.agent_runs import HookedTool, banner, model_reads, running_attempt
from degrade.pipeline.outcome import Outcome
from degrade.pipeline.ports import drive
from degrade.turns.inputs import TurnInput, current_turn

__all__ = ["DegradeMiddleware", "RunArguments", "aapply", "apply"]


class DegradeMiddleware(AgentMiddleware[Any, Any, Any]):
    """Gives the model the turn's notes and its tools' notices, and hides the tools that are off.

    Put it last in `middleware=`. No other can then overwrite the notes, and what a guardrail raises is not taken
    for a tool's failure.
    """

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        response = handler(_for_this_step(request))
        _stop_if_abandoned()
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        response = await handler(_for_this_step(request))
        _stop_if_abandoned()
        return response

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolMessage | Command[Any]]
    ) -> ToolMessage | Command[Any]:
        call = _ToolCall(request)
        return call.answer(call.tool.call(call.id, lambda: call.take(handler(request))))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]]
    ) -> ToolMessage | Command[Any]:
        call = _ToolCall(request)

        async def handle() -> Any:
            return call.take(await handler(request))

        return call.answer(await call.tool.acall(call.id, handle))


def _stop_if_abandoned() -> None:
    """A sync run goes on after its time limit, and its next checkpoint would become the thread's latest."""
    if (attempt := CURRENT.get().turn) is not None and attempt.sealed:
        raise ToolsDisabled("This run was stopped: the attempt that started it has ended.")


def _hooked(tool: BaseTool | Mapping[str, Any]) -> HookedTool:
    if isinstance(tool, BaseTool):
        return HookedTool(tool.name, getattr(tool, "func", None) or getattr(tool, "coroutine", None))
    return HookedTool(str(tool.get("function", tool).get("name") or tool.get("type")))


def _for_this_step(request: ModelRequest[Any]) -> ModelRequest[Any]:
    _stop_if_abandoned()
    model_reads({m.tool_call_id: m for m in request.messages if isinstance(m, ToolMessage)}, lambda m: str(m.text))
    tools = [tool for tool in request.tools if _hooked(tool).is_usable()]
    request = request.override(tools=tools, tool_choice=request.tool_choice if tools else None)
    if (inp := current_turn()) is None or not inp.notes:
        return request
    system = request.system_message or SystemMessage("")
    content = _joined(system.content, "\n".join(inp.notes), "\n\n")
    return request.override(system_message=system.model_copy(update={"content": content}))


def _joined(first: str | list[Any], second: str | list[Any], gap: str) -> str | list[Any]:
    """Content is text, or blocks that may hold an image or a cache mark."""
    parts = [part for part in (first, second) if part]
    if all(isinstance(part, str) for part in parts):
        return gap.join(map(str, parts))
    return [block for part in parts for block in ([{"type": "text", "text": part}] if isinstance(part, str) else part)]


class _ToolCall:
    def __init__(self, request: ToolCallRequest) -> None:
        self.name, self.id = request.tool_call["name"], request.tool_call["id"]
        self.tool = HookedTool(self.name) if request.tool is None else _hooked(request.tool)
        self.result: Any = None
        self.message: ToolMessage | None = None

    def take(self, result: Any) -> Any:
        """Keep the framework's result, and give the turn what the model will read of it."""
        self.result = result
        updates = [each.update if isinstance(each, Command) else each for each in _listed(result)]
        messages = [m for each in updates for m in _listed(each.get("messages") if isinstance(each, dict) else each)]
        self.message = next((m for m in messages if isinstance(m, ToolMessage) and m.tool_call_id == self.id), None)
        if self.message is not None and self.message.status == "error" and not self.tool.speaks_for_itself:
            raise Rejected(self.message.text)
        return None if self.message is None else str(self.message.text)

    def answer(self, outcome: Outcome[Any]) -> ToolMessage | Command[Any]:
        _stop_if_abandoned()
        if self.result is None:
            return ToolMessage(outcome.text, name=self.name, tool_call_id=self.id, status="error")
        if self.message is not None and (notice := banner(outcome)):
            self.message.content = _joined(notice, self.message.content, "\n")
        return self.result  # type: ignore[no-any-return]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class RunArguments(TypedDict):
    input: Any
    config: RunnableConfig


def apply(
    graph: Pregel[Any, Any, Any, Any],
    inp: TurnInput,
    config: RunnableConfig | None = None,
    *,
    resume: Command[Any] | None = None,
    state: Mapping[str, Any] | None = None,
) -> RunArguments:
    """The arguments that make a run an attempt at this turn: `agent.invoke(**apply(agent, inp))`, or `stream`.

    Args:
        config: Your own. With a checkpointer, the run starts from before any failed attempt in its thread.
        resume: The answer to the interrupt of a paused turn.
        state: The graph's input, apart from `messages`.
    """

    async def ask(owner: Any, method: str, argument: Any) -> Any:
        return getattr(owner, method)(argument)

    return drive(_arguments(ask, graph, inp, config or {}, resume, state or {}))


async def aapply(
    graph: Pregel[Any, Any, Any, Any],
    inp: TurnInput,
    config: RunnableConfig | None = None,
    *,
    resume: Command[Any] | None = None,
    state: Mapping[str, Any] | None = None,
) -> RunArguments:
    """As `apply`, for `ainvoke` and `astream`. It reads the checkpointer without blocking."""

    async def ask(owner: Any, method: str, argument: Any) -> Any:
        return await getattr(owner, f"a{method}")(argument)

    return await _arguments(ask, graph, inp, config or {}, resume, state or {})


_RUN_IDS: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
"""For each run of a turn. A `turn_id` will not do, as a paused run and its resumption share one."""


async def _arguments(
    ask: Callable[[Any, str, Any], Awaitable[Any]],
    graph: Pregel[Any, Any, Any, Any],
    inp: TurnInput,
    config: RunnableConfig,
    resume: Command[Any] | None,
    state: Mapping[str, Any],
) -> RunArguments:
    listener = _Listener(inp)
    resume = None if inp.skip_tool_calls else resume  # the calls that were waiting are not going to run
    ours: RunnableConfig = {"callbacks": [listener]}
    if isinstance(graph.checkpointer, BaseCheckpointSaver):
        # Each checkpoint records its attempt and where that began, so a later one can branch off there, also
        # in another process.
        marks = {"degrade_run": _RUN_IDS.setdefault(listener.attempt.ladder, new_id()), "degrade_attempt": inp.attempt}
        snapshot: StateSnapshot = await ask(graph, "get_state", config)
        start = _setting(snapshot.config, "checkpoint_id") if snapshot.metadata else ""
        chosen = _setting(config, "checkpoint_id")  # the user is going back in time, to a step of their choice
        while start and not chosen and _is_dead_end(snapshot, marks, resume is not None):
            if start := _marks_of(snapshot)["degrade_start"]:
                ours["configurable"] = {"checkpoint_id": start}
                snapshot = await ask(graph, "get_state", merge_configs(config, ours))
            else:  # the thread holds nothing but failed attempts, and no run can branch off before its first step
                ours["configurable"] = {}
                await ask(graph.checkpointer, "delete_thread", _setting(snapshot.config, "thread_id"))
        ours["metadata"] = {**marks, "degrade_start": start, "degrade_resumed": resume is not None}
    messages = [*inp.history, HumanMessage(inp.user_message, id=inp.turn_id)]
    return RunArguments(input=resume or {**state, "messages": messages}, config=merge_configs(config, ours))


def _setting(config: RunnableConfig, name: str) -> Any:
    return config.get("configurable", {}).get(name)


def _marks_of(snapshot: StateSnapshot) -> dict[str, Any]:
    return dict(snapshot.metadata or {})


def _is_dead_end(snapshot: StateSnapshot, marks: Mapping[str, Any], resuming: bool) -> bool:
    """Whether it is from an attempt that failed, or from a pause that is being left behind."""
    theirs = _marks_of(snapshot)
    if "degrade_start" not in theirs or theirs["source"] == "update":
        return False
    if theirs["degrade_run"] == marks["degrade_run"]:
        return bool(theirs["degrade_attempt"] != marks["degrade_attempt"])
    return bool(snapshot.tasks and (not resuming or (theirs["degrade_resumed"] and not snapshot.interrupts)))


class _Listener(GraphCallbackHandler):
    """Tells the turn of the run's tokens, its pause and its messages."""

    run_inline = True

    def __init__(self, inp: TurnInput) -> None:
        self.inp, self.attempt = inp, running_attempt("degrade.integrations.langchain.apply")
        self.root: UUID | None = None

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        for choices in response.generations:
            if choices and (usage := getattr(getattr(choices[0], "message", None), "usage_metadata", None)):
                self.inp.spend(usage["total_tokens"])

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        self.attempt.paused = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self.root = self.root or run_id

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        # A pause ends in calls that have no results yet. The checkpointer keeps those until it is resumed.
        if run_id == self.root and not self.attempt.paused and isinstance(outputs, Mapping):
            messages = outputs.get("messages", [])
            ids = [getattr(message, "id", None) for message in messages]
            start = ids.index(self.inp.turn_id) if self.inp.turn_id in ids else 0  # else it has been summarised
            known = {getattr(message, "id", None) for message in self.inp.history} - {None}
            self.inp.history.extend(m for m, id in zip(messages[start:], ids[start:], strict=True) if id not in known)
