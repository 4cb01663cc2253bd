"""A hand-written async loop on the anthropic SDK. Run it with `python examples/anthropic_loop.py`; it needs no key."""

import asyncio

from anthropic import AsyncAnthropic
from small_shop import INSTRUCTIONS, QUESTION, SORRY, create_ticket, flaky_model, send_sms, track_order

from degrade import Toolbox, ToolExecutionError, TurnInput, turn

toolbox = Toolbox([track_order, create_ticket, send_sms])


@turn(template=SORRY)
async def answer(inp: TurnInput, client: AsyncAnthropic) -> str:
    inp.history.append({"role": "user", "content": inp.user_message})
    for _ in range(10):
        reply = await client.messages.create(
            model="clerk",
            max_tokens=1024,
            system="\n".join([INSTRUCTIONS, *inp.notes]),
            messages=inp.history,
            tools=toolbox.schemas("anthropic"),
        )
        inp.spend(reply.usage.input_tokens + reply.usage.output_tokens)
        inp.history.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in reply.content if block.type == "text")
        outcomes = await asyncio.gather(*(toolbox.acall(call.name, call.input) for call in calls))
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": outcome.text, "is_error": not outcome.ok}
            for call, outcome in zip(calls, outcomes, strict=True)
        ]
        inp.history.append({"role": "user", "content": results})
    raise ToolExecutionError("The model took too many steps.")


async def main() -> None:
    with flaky_model() as model:
        async with AsyncAnthropic(base_url=model.url, api_key="none", max_retries=0) as client:
            print((await answer(QUESTION, client)).text)


if __name__ == "__main__":
    asyncio.run(main())
