"""Applies a turn to a run of the OpenAI Agents SDK. The agents and tools that you pass are copied, never changed."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import wrapt
from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ModelBehaviorError,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    Tool,
    ToolGuardrailFunctionOutput,
    ToolOutputFileContent,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
    ToolOutputImage,
    ToolOutputText,
    UserError,
    default_tool_error_function,
)
from agents.run_config import CallModelData, ModelInputData
from agents.tool import resolve_function_tool_failure_error_function, set_function_tool_failure_error_function

from degrade.core.classify import classify
from degrade.core.errors import WiringError
from degrade.core.failure import Kind
from degrade.integrations.agent_runs import HookedTool, banner, model_reads, running_attempt
from degrade.turns.inputs import TurnInput

__all__ = ["run", "run_streamed", "run_sync"]

_ORIGINAL = "_degrade_original"


async def run(agent: Agent[Any], inp: TurnInput, *, resume: RunState[Any] | None = None, **options: Any) -> RunResult:
    """`Runner.run`, as an attempt at this turn.

    Args:
        resume: The state of a paused turn, with its approvals. It is left as it is, for the next attempt.
        options: Passed to the runner: `context`, `max_turns`, `hooks`, `run_config` and so on.
    """
    applied = _Run(agent, inp, resume, options)
    with _signals_unwrapped():
        result = await Runner.run(applied.agent, await applied.input(), **applied.options)
    applied.finish(result)
    return result


def run_sync(agent: Agent[Any], inp: TurnInput, *, resume: RunState[Any] | None = None, **options: Any) -> RunResult:
    """As `run`, for `Runner.run_sync`."""
    applied = _Run(agent, inp, resume, options)
    # With a factory, the thread keeps its own loop, to which the SDK's clients are tied.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as aside:
        start = aside.run(applied.input())
    with _signals_unwrapped():
        result = Runner.run_sync(applied.agent, start, **applied.options)
    applied.finish(result)
    return result


@contextlib.asynccontextmanager
async def run_streamed(
    agent: Agent[Any], inp: TurnInput, *, resume: RunState[Any] | None = None, **options: Any
) -> AsyncGenerator[RunResultStreaming, None]:
    """As `run`, for `Runner.run_streamed`. Leaving the block stops the run, which would go on in the background."""
    applied = _Run(agent, inp, resume, options)
    result = Runner.run_streamed(applied.agent, await applied.input(), **applied.options)
    try:
        with _signals_unwrapped():
            yield result
        if result.is_complete and result.run_loop_exception is None:
            applied.finish(result)
    finally:
        if (task := result.run_loop_task) is not None and not task.done():
            result.cancel()
            await asyncio.wait([task])


@contextlib.contextmanager
def _signals_unwrapped() -> Iterator[None]:
    """The runner wraps what a tool raises, and the caller of a turn catches control flow by its own class."""
    try:
        yield
    except UserError as error:
        if (cause := error.__cause__) is not None and classify(cause).kind is Kind.CONTROL:
            raise cause from cause.__cause__
        raise


class _Run:
    def __init__(self, agent: Agent[Any], inp: TurnInput, resume: RunState[Any] | None, options: dict[str, Any]):
        self.inp, self.attempt = inp, running_attempt("degrade.integrations.openai_agents")
        for name in ("session", "conversation_id"):
            if options.get(name) is not None:
                raise WiringError(
                    f"`{name}=` would keep the messages of a failed attempt. Give the turn `state=` in its place."
                )
        self.resume = None if inp.skip_tool_calls else resume  # the calls that were waiting are not going to run
        self.copies: dict[int, Agent[Any]] = {}
        self.agent = self.copy_of(agent)
        self.message: Any = {"role": "user", "content": inp.user_message}
        config = options.get("run_config") or {}
        self.config = RunConfig(**config) if isinstance(config, dict) else config
        config = dataclasses.replace(
            self.config,
            call_model_input_filter=self.add_notes,
            tool_not_found_behavior="return_error_to_model",
            model_settings=self.without_forced_tools(self.config.model_settings),
        )
        self.hooks = _MeteredHooks(options.get("hooks") or RunHooks(), inp)
        self.options = {**options, "run_config": config, "hooks": self.hooks}

    async def input(self) -> Any:
        if self.resume is None:
            return [*self.inp.history, self.message]
        # A run changes its state, and a state names the agents to go on with, so each attempt needs its own.
        paused: Any = self.resume._context
        self.hooks.count_from(paused.usage.total_tokens)
        context = self.options.pop("context", paused.context)
        saved = self.resume.to_json(context_serializer=lambda _: {})
        return await RunState.from_json(self.agent, saved, context_override=RunContextWrapper(context))

    def finish(self, result: RunResult | RunResultStreaming) -> None:
        # A pause ends in calls that have no results yet. Its state keeps those until it is resumed.
        self.attempt.paused = bool(result.interruptions)
        if not result.interruptions:
            self.inp.history.extend([self.message, *result.to_input_list()[len(result.input) :]])

    async def add_notes(self, data: CallModelData[Any]) -> ModelInputData:
        theirs = self.config.call_model_input_filter
        request: ModelInputData = data.model_data if theirs is None else await _awaited(theirs(data))
        items: list[Any] = request.input
        model_reads({it["call_id"]: it["output"] for it in items if it.get("type") == "function_call_output"}, _text)
        instructions = "\n\n".join(filter(None, (request.instructions, "\n".join(self.inp.notes))))
        return dataclasses.replace(request, instructions=instructions or None)

    def without_forced_tools(self, settings: Any) -> Any:
        if settings is None or settings.tool_choice is None or not self.inp.skip_tool_calls:
            return settings
        return dataclasses.replace(settings, tool_choice=None)

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        original: Agent[Any] = vars(agent).get(_ORIGINAL, agent)  # `result.last_agent` is a copy
        if id(original) in self.copies:
            return self.copies[id(original)]
        copied = self.copies[id(original)] = copy.copy(original)

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            found = [(tool, _hooked(tool)) for tool in await type(copied).get_all_tools(copied, run_context)]
            return [_offered(tool, hooked) for tool, hooked in found if hooked.is_usable()]

        vars(copied).update({_ORIGINAL: original, "get_all_tools": get_all_tools})
        if self.inp.skip_tool_calls:
            copied.tools, copied.mcp_servers, copied.handoffs = [], [], []
            copied.model_settings = self.without_forced_tools(original.model_settings)
        else:
            copied.handoffs = [
                self.copy_of(to) if isinstance(to, Agent) else self.redirect(to) for to in original.handoffs
            ]
        return copied

    def redirect(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.copy_of(await handoff.on_invoke_handoff(context, arguments))

        copied = copy.copy(handoff)
        copied.on_invoke_handoff = invoke
        if isinstance(target := handoff._agent_ref and handoff._agent_ref(), Agent):  # how a state finds its agent
            copied._agent_ref = weakref.ref(self.copy_of(target))
        return copied


def _text(output: str | list[dict[str, Any]]) -> str:
    return output if isinstance(output, str) else "\n".join(part["text"] for part in output if "text" in part)


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class _MeteredHooks(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The user's hooks, with tokens counted. The run's total includes those of agents that were used as tools."""

    def __init__(self, hooks: Any, inp: TurnInput) -> None:
        super().__init__(hooks)
        self._self_inp, self._self_counted = inp, 0

    def count_from(self, total: int) -> None:
        self._self_counted = total

    def _count(self, context: RunContextWrapper[Any]) -> None:
        self._self_inp.spend(context.usage.total_tokens - self._self_counted)
        self.count_from(context.usage.total_tokens)

    async def on_tool_end(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object) -> None:
        self._count(context)
        await self.__wrapped__.on_tool_end(context, agent, tool, result)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        self._count(context)
        await self.__wrapped__.on_llm_end(context, agent, response)


def _hooked(tool: Tool) -> HookedTool:
    return HookedTool(tool.name, getattr(tool, "__wrapped__", None))


def _offered(tool: Tool, hooked: HookedTool) -> Tool:
    if not isinstance(tool, FunctionTool):
        return tool
    # With no error function the SDK swallows nothing, so a guardrail that trips inside the tool stops the run.
    copied = set_function_tool_failure_error_function(copy.copy(tool), None)
    calls = _Calls(tool, hooked, copied.on_invoke_tool)
    copied.on_invoke_tool = _Invoker(copied.on_invoke_tool, calls)
    # The notice is added last, so that the user's own guardrails see the value as the tool gave it.
    copied.tool_output_guardrails = [*(tool.tool_output_guardrails or ()), ToolOutputGuardrail(calls.add_notice)]
    return copied


class _Invoker(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy, because the SDK's approvals look at the invoker's class and attributes."""

    def __init__(self, invoker: Any, calls: _Calls) -> None:
        super().__init__(invoker)
        self._self_calls = calls

    async def __call__(self, context: Any, arguments: str) -> Any:
        return await self._self_calls.invoke(context, arguments)


class _Calls:
    def __init__(self, tool: FunctionTool, hooked: HookedTool, invoker: Any) -> None:
        self.tool, self.hooked, self.invoker = tool, hooked, invoker
        self.texts: dict[str, str] = {}
        """By call id, results with their notice, on their way through the guardrails."""

    async def invoke(self, context: Any, arguments: str) -> Any:
        call_id = getattr(context, "tool_call_id", None)  # a hand-built tool may ask for a context with none
        try:
            outcome = await self.hooked.acall(call_id, functools.partial(self.invoker, context, arguments))
        except ModelBehaviorError as error:  # bad arguments for a `for_model` tool
            return await self.word(context, error)
        notice, value = banner(outcome), outcome.value
        if isinstance(outcome.error, Exception):
            text = outcome.text
            is_theirs = resolve_function_tool_failure_error_function(self.tool) is not default_tool_error_function
            if is_theirs or isinstance(outcome.error, ModelBehaviorError):
                text = "\n".join(filter(None, (notice, await self.word(context, outcome.error))))
            if call_id is not None and self.tool.output_json_schema is not None:
                self.texts[call_id] = text  # only a guardrail's text is let past the schema
            return text
        if notice is None:
            return value
        parts = value if isinstance(value, list) and value else [value]
        if all(isinstance(part, ToolOutputText | ToolOutputImage | ToolOutputFileContent) for part in parts):
            return [ToolOutputText(text=notice), *parts]
        if call_id is None:
            return outcome.text
        self.texts[call_id] = outcome.text
        return value

    async def word(self, context: Any, error: Exception) -> Any:
        """What the SDK would have done with this error."""
        if (function := resolve_function_tool_failure_error_function(self.tool)) is None:
            raise error
        return await _awaited(function(context, error))

    def add_notice(self, data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
        text = self.texts.pop(data.context.tool_call_id, None)
        return ToolGuardrailFunctionOutput.allow() if text is None else ToolGuardrailFunctionOutput.reject_content(text)
