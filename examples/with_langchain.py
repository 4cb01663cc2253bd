"""A LangChain agent with a checkpointer. Run it with `python examples/with_langchain.py`; it needs no key."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import SecretStr
from small_shop import INSTRUCTIONS, QUESTION, SORRY, create_ticket, flaky_model, send_sms, track_order

from degrade import TurnInput, turn
from degrade.integrations.langchain import DegradeMiddleware, apply


def main() -> None:
    with flaky_model() as model:
        agent = create_agent(
            ChatOpenAI(model="clerk", base_url=model.openai_url, api_key=SecretStr("none"), max_retries=0),
            [track_order, create_ticket, send_sms],
            system_prompt=INSTRUCTIONS,
            middleware=[DegradeMiddleware()],
            checkpointer=InMemorySaver(),
        )

        @turn(template=SORRY)
        def answer(inp: TurnInput) -> str:
            state = agent.invoke(**apply(agent, inp, {"configurable": {"thread_id": inp.session_id}}))
            return str(state["messages"][-1].text)

        print(answer(QUESTION).text)


if __name__ == "__main__":
    main()
