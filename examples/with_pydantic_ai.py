"""An agent on Pydantic AI. Run it with `python examples/with_pydantic_ai.py`; it needs no key."""

import os

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from small_shop import INSTRUCTIONS, QUESTION, SORRY, create_ticket, flaky_model, send_sms, track_order

from degrade import TurnInput, turn
from degrade.integrations.pydantic_ai import apply


@turn(template=SORRY)
def answer(inp: TurnInput, agent: Agent[object, str]) -> str:
    return agent.run_sync(**apply(inp)).output


if __name__ == "__main__":
    os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", PYDANTIC_AI_NO_BANNER="1")
    with flaky_model() as model:
        client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        clerk = Agent(
            OpenAIChatModel("clerk", provider=OpenAIProvider(openai_client=client)),
            instructions=INSTRUCTIONS,
            tools=[track_order, create_ticket, send_sms],
        )
        print(answer(QUESTION, clerk).text)
