"""An agent on the OpenAI Agents SDK. Run it with `python examples/with_openai_agents.py`; it needs no key."""

from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from small_shop import INSTRUCTIONS, QUESTION, SORRY, create_ticket, flaky_model, send_sms, track_order

from degrade import TurnInput, turn
from degrade.integrations.openai_agents import run_sync


@turn(template=SORRY)
def answer(inp: TurnInput, agent: Agent[None]) -> str:
    return str(run_sync(agent, inp).final_output)


if __name__ == "__main__":
    set_tracing_disabled(True)
    with flaky_model() as model:
        client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        clerk = Agent[None](
            "clerk",
            instructions=INSTRUCTIONS,
            model=OpenAIChatCompletionsModel("clerk", client),
            tools=[function_tool(track_order), function_tool(create_ticket), function_tool(send_sms)],
        )
        print(answer(QUESTION, clerk).text)
