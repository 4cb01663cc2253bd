"""A streamed answer that fails before its first chunk, then one that fails after it. It needs no key.

Run it with `python examples/streaming_turn.py`.
"""

from collections.abc import Iterator

from loopback import Drop, ModelServer, StreamError, script
from openai import OpenAI

from degrade import TurnInput, turn


@turn(template="Sorry, I can't go on right now.")
def answer(inp: TurnInput, client: OpenAI) -> Iterator[str]:
    with client.chat.completions.stream(
        model="clerk",
        messages=[
            {"role": "system", "content": "\n".join(["You are a shop's support clerk.", *inp.notes])},
            {"role": "user", "content": inp.user_message},
        ],
    ) as events:
        for event in events:
            if event.type == "content.delta" and event.delta:  # an empty chunk would end the time for retries
                yield event.delta


if __name__ == "__main__":
    with ModelServer(script(StreamError(), "We are open from nine to five.", Drop("On Sundays we"))) as model:
        client = OpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        for question in ("When are you open?", "And on Sundays?"):
            with answer(TurnInput(question), client) as stream:
                for chunk in stream:
                    print(chunk, end="", flush=True)
            print(f"\n({stream.result.status}, attempts: {stream.result.attempt_count})")
