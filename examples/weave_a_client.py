"""Retries and a circuit on a client's own method. Run it with `python examples/weave_a_client.py`; it needs no key."""

from loopback import Fault, ModelServer, script
from openai import OpenAI

from degrade import Circuit, CircuitOpen, classify, guarded, retryable, weave


def ask(client: OpenAI) -> str | None:
    """Code that knows nothing of degrade."""
    reply = client.chat.completions.create(model="clerk", messages=[{"role": "user", "content": "Hello?"}])
    return reply.choices[0].message.content


if __name__ == "__main__":
    with ModelServer(script(Fault(503), "Hello!", Fault(503))) as model:
        client = OpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        weave(client, "chat.completions.create", retryable(first_wait=0.05), guarded(Circuit("model", consecutive=3)))
        for _ in range(3):
            try:
                print(ask(client), end="")
            except CircuitOpen:
                print("The circuit is open.", end="")
            except Exception as error:
                print(f"A {classify(error).kind} failure.", end="")
            print(f" Requests so far: {len(model.requests)}.")
