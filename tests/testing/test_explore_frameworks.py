"""A model's fault has to get past each framework's own handling of tool errors."""

import pytest

from degrade import TurnInput, for_model, idempotent, irreversible, turn
from degrade.testing import Fail, FaultsFound, LoseResponse, explore, inject
from examples.loopback import ModelServer, ToolCall


def clerk(request):
    wanted = "sms" in request.tools and not request.called("sms")
    return ToolCall("sms", {"text": request.user}) if wanted else "Done."


def with_langchain(url, tool, hooked=False):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from degrade.integrations.langchain import DegradeMiddleware

    model = ChatOpenAI(model="m", base_url=url, api_key="none", max_retries=0)
    agent = create_agent(model, [tool if hooked else for_model(tool)], middleware=[DegradeMiddleware()] * hooked)

    def answer(inp):
        return agent.invoke({"messages": [("user", f"wording {inp.attempt}")]})["messages"][-1].text

    return answer


def with_langchain_middleware(url, tool):
    return with_langchain(url, tool, hooked=True)


def with_openai_agents(url, tool):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    async def answer(inp):
        async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            model = OpenAIChatCompletionsModel("m", client)
            agent = Agent("clerk", model=model, tools=[function_tool(for_model(tool))])
            return (await Runner.run(agent, f"wording {inp.attempt}")).final_output

    return answer


def with_pydantic_ai(url, tool):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def answer(inp):
        async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
            return (await Agent(model, tools=[for_model(tool)]).run(f"wording {inp.attempt}")).output

    return answer


@pytest.mark.parametrize("framework", [with_langchain, with_langchain_middleware, with_openai_agents, with_pydantic_ai])
def test_a_reworded_key_is_found_and_a_marker_is_cleared(framework):
    def sms(text: str) -> None:
        """Send a text."""

    def scenario(marker):
        answer = turn(template="Sorry.")(framework(model.openai_url, marker(sms)))
        return lambda: answer(TurnInput("hi"))

    options = {"faults": 1, "tool_faults": [LoseResponse()], "model_faults": [Fail()]}
    with ModelServer(clerk) as model:
        assert explore(scenario(irreversible), **options).runs == 4
        with pytest.raises(FaultsFound) as caught:
            explore(scenario(idempotent(key="text")), **options)
    assert [each.schedule for each in caught.value.exploration.findings] == [{("answer", 2): Fail()}]


def test_a_plain_function_behind_a_frameworks_hook_can_be_injected(box):
    def sms(text: str) -> None:
        """Send a text."""

    with ModelServer(clerk) as model, inject(sms, Fail()):
        turn(with_langchain_middleware(model.openai_url, sms))(TurnInput("hi"))
    assert model.requests[-1].result("sms") == "sms failed (ConnectionError)."
