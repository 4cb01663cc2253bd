"""A hand-written agent loop on the openai SDK. Run it with `python examples/openai_loop.py`; it needs no key."""

from openai import OpenAI, omit
from small_shop import INSTRUCTIONS, QUESTION, SORRY, create_ticket, flaky_model, send_sms, track_order

from degrade import Toolbox, ToolExecutionError, TurnInput, turn

toolbox = Toolbox([track_order, create_ticket, send_sms])


@turn(template=SORRY)
def answer(inp: TurnInput, client: OpenAI) -> str:
    inp.history.append({"role": "user", "content": inp.user_message})
    for _ in range(10):
        reply = client.chat.completions.create(
            model="clerk",
            messages=[{"role": "system", "content": "\n".join([INSTRUCTIONS, *inp.notes])}, *inp.history],
            tools=toolbox.schemas("openai") or omit,
        )
        inp.spend(reply.usage.total_tokens if reply.usage else 0)
        message = reply.choices[0].message
        inp.history.append(message.to_dict())
        if not message.tool_calls:
            return message.content or ""
        for call in message.tool_calls:
            if call.type == "function":
                outcome = toolbox.call(call.function.name, call.function.arguments)
                inp.history.append({"role": "tool", "tool_call_id": call.id, "content": outcome.text})
    raise ToolExecutionError("The model took too many steps.")


if __name__ == "__main__":
    with flaky_model() as model:
        print(answer(QUESTION, OpenAI(base_url=model.openai_url, api_key="none", max_retries=0)).text)
