"""One agent on each framework and plain SDK, behind one interface, talking to the loopback model server."""

import asyncio
import contextlib
import ssl

import agents
import anthropic
import httpx2
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from degrade import Kind, Toolbox, configure
from degrade.integrations import langchain as on_langchain
from degrade.integrations import openai_agents as on_agents
from degrade.integrations import pydantic_ai as on_pydantic
from tests.support.modes import Call

INSTRUCTIONS = "You are the shop's clerk."
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's certificates would take most of each test


def client_of(sdk, model, is_async, **options):
    """Connections are not kept, as tests use one client on several loops."""
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(verify=NO_TLS, timeout=60, trust_env=False)
    options = {"api_key": "none", "max_retries": 0, "default_headers": {"Connection": "close"}, **options}
    if sdk == "openai":
        return (openai.AsyncOpenAI if is_async else openai.OpenAI)(
            base_url=model.openai_url, http_client=http, **options
        )
    return (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(
        base_url=model.url, http_client=http, **options
    )


class Stack:
    """`executor` and `streamer` take the tools, and `approve`: those that need a person's approval.

    After `approved()`, the executor resumes the paused run. `limit` caps the model calls, by the stack's own means.
    """

    resume = None

    def __init__(self, model, mode):
        self.model, self.mode, self.is_async = model, mode, mode.is_async

    def pick(self, sync, asynchronous):
        return asynchronous if self.is_async else sync


class TooManySteps(Exception):
    pass


END = object()


class PlainSdk(Stack):
    stop = TooManySteps

    def signal(self):
        return TooManySteps()

    def executor(self, tools, limit=10):
        return self.mode.fn(self._loop(tools, limit, stream=False))

    def streamer(self, tools, limit=10):
        return self.mode.gen(self._loop(tools, limit, stream=True))

    def _loop(self, tools, limit, stream):
        configure(errors={TooManySteps: Kind.CONTROL})
        toolbox, client = Toolbox(tools), client_of(self.sdk, self.model, self.is_async)

        def answer(inp):
            inp.history.append({"role": "user", "content": inp.user_message})
            for _ in range(limit):
                request = self.request("\n".join((INSTRUCTIONS, *inp.notes)), inp.history, toolbox.schemas(self.sdk))
                if not stream:
                    reply = yield Call(self.resource(client).create, **request)
                else:
                    manager = self.resource(client).stream(**request, **self.stream_options)
                    events = yield Call(getattr(manager, self.pick("__enter__", "__aenter__")))
                    try:
                        while (event := (yield Call(self.pick(next, anext), events, END))) is not END:
                            if text := self.text_of(event):
                                yield text
                        reply = yield Call(getattr(events, self.final))
                    finally:
                        yield Call(events.close)
                text, calls = self.read(reply, inp)
                if not calls:
                    return text
                results = {}
                for call_id, name, arguments in calls:
                    results[call_id] = (yield Call(self.pick(toolbox.call, toolbox.acall), name, arguments)).text
                inp.history.extend(self.results(results))
            raise TooManySteps

        return answer


class OpenAISdk(PlainSdk):
    sdk, final = "openai", "get_final_completion"

    @property
    def stream_options(self):
        return {"stream_options": {"include_usage": True}}

    def resource(self, client):
        return client.chat.completions

    def request(self, system, messages, tools):
        return {
            "model": "m",
            "messages": [{"role": "system", "content": system}, *messages],
            "tools": tools or openai.omit,
        }

    def text_of(self, event):
        return event.type == "content.delta" and event.delta

    def read(self, reply, inp):
        message = reply.choices[0].message
        inp.spend(reply.usage.total_tokens)
        inp.history.append(message.to_dict())
        return message.content, [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]

    def results(self, results):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results.items()]


class AnthropicSdk(PlainSdk):
    sdk, final = "anthropic", "get_final_message"

    @property
    def stream_options(self):
        return {}

    def resource(self, client):
        return client.messages

    def request(self, system, messages, tools):
        return {"model": "m", "max_tokens": 100, "system": system, "messages": messages, "tools": tools}

    def text_of(self, event):
        return event.type == "text" and event.text

    def read(self, reply, inp):
        inp.spend(reply.usage.input_tokens + reply.usage.output_tokens)
        inp.history.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]

    def results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results.items()]
        return [{"role": "user", "content": blocks}]


class OpenAIAgents(Stack):
    stop = agents.MaxTurnsExceeded

    def signal(self):
        return agents.MaxTurnsExceeded("a sub-agent ran out of turns")

    def agent(self, tools=(), approve=(), name="clerk", **options):
        model = agents.OpenAIChatCompletionsModel("m", client_of("openai", self.model, True))
        tools = [agents.function_tool(t, needs_approval=t in approve) if callable(t) else t for t in tools]
        settings = agents.ModelSettings(include_usage=True)
        return agents.Agent(
            name,
            **{"instructions": INSTRUCTIONS, "model": model, "tools": tools, "model_settings": settings, **options},
        )

    def executor(self, tools, approve=(), limit=10):
        return self.running(self.agent(tools, approve), max_turns=limit)

    def running(self, agent, **options):
        def answer(inp):
            run = self.pick(on_agents.run_sync, on_agents.run)
            self.last = yield Call(run, agent, inp, resume=self.resume, **options)
            return self.last.final_output

        return self.mode.fn(answer)

    def streamer(self, tools, approve=(), limit=10):
        agent = self.agent(tools, approve)

        async def answer(inp):
            async with on_agents.run_streamed(agent, inp, resume=self.resume, max_turns=limit) as self.last:
                async for event in self.last.stream_events():
                    if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                        yield event.data.delta

        return answer

    def approved(self):
        self.resume = self.last.to_state()
        for call in self.last.interruptions:
            self.resume.approve(call)


class PydanticAI(Stack):
    stop = pydantic_ai.UsageLimitExceeded

    def signal(self):
        return pydantic_ai.UsageLimitExceeded("a sub-agent ran out of requests")

    def agent(self, tools=(), approve=(), **options):
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client_of("openai", self.model, True)))
        tools = [pydantic_ai.Tool(tool, requires_approval=tool in approve) for tool in tools]
        output = [str, pydantic_ai.DeferredToolRequests]
        return pydantic_ai.Agent(
            model, **{"instructions": INSTRUCTIONS, "tools": tools, "output_type": output, **options}
        )

    def executor(self, tools, approve=(), limit=10):
        return self.running(self.agent(tools, approve), usage_limits=pydantic_ai.UsageLimits(request_limit=limit))

    def running(self, agent, capabilities=(), **options):
        def answer(inp):
            arguments = on_pydantic.apply(inp, resume=self.resume, capabilities=capabilities)
            self.last = (yield Call(self.pick(agent.run_sync, agent.run), **arguments, **options)).output
            return self.last

        return self.mode.fn(answer)

    def streamer(self, tools, approve=(), limit=10):
        agent, limits = self.agent(tools, approve), pydantic_ai.UsageLimits(request_limit=limit)

        def answer(inp):
            with agent.run_stream_sync(**on_pydantic.apply(inp, resume=self.resume), usage_limits=limits) as run:
                if not run.response.tool_calls:
                    yield from run.stream_text(delta=True, debounce_by=None)
                self.last = run.get_output()

        async def aanswer(inp):
            async with agent.run_stream(**on_pydantic.apply(inp, resume=self.resume), usage_limits=limits) as run:
                if not run.response.tool_calls:
                    async with contextlib.aclosing(run.stream_text(delta=True, debounce_by=None)) as texts:
                        async for text in texts:
                            yield text
                self.last = await run.get_output()

        return self.pick(answer, aanswer)

    def approved(self):
        self.resume = pydantic_ai.DeferredToolResults(approvals={c.tool_call_id: True for c in self.last.approvals})


class LangChain(Stack):
    stop = ModelCallLimitExceededError
    keeps_a_thread = False

    def signal(self):
        return ModelCallLimitExceededError(1, 1, 1, 1)

    def chat(self):
        return ChatOpenAI(
            model="m",
            base_url=self.model.openai_url,
            api_key="none",
            max_retries=0,
            stream_usage=True,
            stream_chunk_timeout=None,  # its `wait_for` can lose a cancellation on Python 3.11
            default_headers={"Connection": "close"},
            http_client=httpx2.Client(verify=NO_TLS, trust_env=False),
            http_async_client=httpx2.AsyncClient(verify=NO_TLS, trust_env=False),
        )

    def agent(self, tools=(), approve=(), limit=None, middleware=(), **options):
        middleware = [*middleware]
        if limit:
            middleware.append(ModelCallLimitMiddleware(run_limit=limit, exit_behavior="error"))
        if approve:
            middleware.append(HumanInTheLoopMiddleware({tool.__name__: True for tool in approve}))
        if approve or self.keeps_a_thread:
            options["checkpointer"] = InMemorySaver()
        options.setdefault("system_prompt", INSTRUCTIONS)
        return create_agent(self.chat(), tools, middleware=[*middleware, on_langchain.DegradeMiddleware()], **options)

    def arguments(self, agent, inp):
        config = {"configurable": {"thread_id": inp.session_id or inp.turn_id}}
        return self.pick(on_langchain.apply, on_langchain.aapply)(agent, inp, config, resume=self.resume)

    def executor(self, tools, approve=(), limit=None):
        return self.running(self.agent(tools, approve, limit))

    def running(self, agent):
        def answer(inp):
            arguments = yield Call(self.arguments, agent, inp)
            self.last = yield Call(self.pick(agent.invoke, agent.ainvoke), **arguments)
            return self.last["messages"][-1].text

        return self.mode.fn(answer)

    def streamer(self, tools, approve=(), limit=None):
        agent = self.agent(tools, approve, limit)

        def answer(inp):
            arguments = yield Call(self.arguments, agent, inp)
            stream = self.pick(agent.stream, agent.astream)(**arguments, stream_mode="messages")
            try:
                while (item := (yield Call(self.pick(next, anext), stream, END))) is not END:
                    if isinstance(item[0], AIMessageChunk) and item[0].text:
                        yield str(item[0].text)
            finally:
                yield Call(getattr(stream, self.pick("close", "aclose")))

        return self.mode.gen(answer)

    def approved(self):
        self.resume = Command(resume={"decisions": [{"type": "approve"}]})


class LangGraphThread(LangChain):
    keeps_a_thread = True


FRAMEWORKS = [OpenAIAgents, PydanticAI, LangChain]
STACKS = [OpenAISdk, AnthropicSdk, *FRAMEWORKS]


def consume(stream):
    """A streaming turn's chunks, for either kind."""

    async def gather():
        return [chunk async for chunk in stream]

    return asyncio.run(gather()) if hasattr(stream, "__anext__") else list(stream)
