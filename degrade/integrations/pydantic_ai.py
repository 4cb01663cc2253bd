"""Applies a turn to a Pydantic AI run, through one capability."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypedDict

from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturn, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from degrade.integrations.agent_runs import HookedTool, banner, model_reads, running_attempt
from degrade.turns.inputs import TurnInput

__all__ = ["RunArguments", "apply"]


class RunArguments(TypedDict):
    user_prompt: str | None
    message_history: list[ModelMessage]
    deferred_tool_results: DeferredToolResults | None
    capabilities: list[AbstractCapability[Any]]


def apply(
    inp: TurnInput,
    *,
    resume: DeferredToolResults | None = None,
    capabilities: Sequence[AbstractCapability[Any]] = (),
) -> RunArguments:
    """The arguments that make a run an attempt at this turn: `agent.run(**apply(inp), deps=...)`.

    They fit each way to run an agent: sync, async or streamed.

    Args:
        resume: The approvals for a paused turn, whose messages are at the end of `inp.history`.
        capabilities: Your own, for this run.
    """
    resume = None if inp.skip_tool_calls else resume  # the calls that were waiting are not going to run
    return RunArguments(
        user_prompt=inp.user_message if resume is None else None,
        message_history=_without_dead_pauses(inp.history, resume is not None),
        deferred_tool_results=resume,
        capabilities=[*capabilities, _Turn(inp)],
    )


def _without_dead_pauses(history: list[ModelMessage], resuming: bool) -> list[ModelMessage]:
    """A paused run that never got to its end has calls with no results, and the session could not go on after it."""
    spared = {None, history[-1].run_id if resuming and history else None}
    while True:
        waiting: dict[str, str | None] = {}
        for message in history:
            for part in message.parts:
                if isinstance(part, ToolCallPart):
                    waiting[part.tool_call_id] = message.run_id
                else:
                    waiting.pop(getattr(part, "tool_call_id", ""), None)
        if not (dead := set(waiting.values()) - spared):
            return list(history)
        history = [message for message in history if message.run_id not in dead]


class _Turn(AbstractCapability[Any]):
    def __init__(self, inp: TurnInput) -> None:
        super().__init__()
        self.inp, self.attempt = inp, running_attempt("degrade.integrations.pydantic_ai.apply")

    def get_instructions(self) -> str | None:
        return "\n".join(self.inp.notes) or None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Tools(toolset)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parts = (part for message in request_context.messages for part in message.parts)
        results = {part.tool_call_id: part for part in parts if isinstance(part, ToolReturnPart)}
        model_reads(results, ToolReturnPart.model_response_str)
        parameters = request_context.model_request_parameters
        allowed = [tool for tool in parameters.native_tools if self.attempt.allows(tool.kind)]
        request_context.model_request_parameters = dataclasses.replace(parameters, native_tools=allowed)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        self.inp.spend(response.usage.total_tokens)
        return response

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        self.inp.history.extend(result.new_messages())
        self.attempt.paused = isinstance(result.output, DeferredToolRequests)
        return result


class _Tools(WrapperToolset[Any]):
    """Sits below the tool hooks, so that what a guardrail there raises is not taken for the tool's failure."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if running_attempt("A run that was given apply()").inp.skip_tool_calls:
            return {}  # without asking, as a remote toolset may be what is down
        tools = await super().get_tools(ctx)
        return {name: tool for name, tool in tools.items() if _hooked(name, tool).is_usable()}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        handler = functools.partial(super().call_tool, name, tool_args, ctx, tool)
        outcome = await _hooked(name, tool).acall(ctx.tool_call_id, handler)
        if outcome.error is not None:
            if isinstance(outcome.error, ToolFailed) and outcome.notice is None:
                raise outcome.error
            raise ToolFailed(outcome.text) from outcome.error
        if (notice := banner(outcome)) is None:
            return outcome.value
        if isinstance(outcome.value, ToolReturn):
            return dataclasses.replace(outcome.value, return_value=_led_by(notice, outcome.value.return_value))
        return _led_by(notice, outcome.value)


def _hooked(name: str, tool: Any) -> HookedTool:
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return HookedTool(name, getattr(schema, "function", None))


def _led_by(notice: str, value: Any) -> Any:
    """A list leaves images, aliases and serialisers to the framework."""
    if isinstance(value, str):
        return f"{notice}\n{value}"
    return [notice, *value] if isinstance(value, list) else [notice, value]
