"""The command line: start the servers, play the scenes, and fail if a write was repeated."""

import argparse
import atexit
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import httpx
from loopback import Gateway, ModelServer, Services
from openai import DefaultHttpxClient, OpenAI

import degrade
from degrade import TurnInput, TurnResult
from degrade.testing import sandbox

from .clerk import clerk
from .narration import records, show
from .scenes import SIMULATED, lasting_outage
from .stage import Stage

Agent = Callable[[TurnInput, OpenAI, str], TurnResult[str]]


class Theatre:
    """Connects the agent to each scene's stage in turn."""

    stage: Stage

    def __init__(self, agent: Agent, shop: httpx.Client, base_url: str | None, model: str, stack: ExitStack) -> None:
        self.gateway = stack.enter_context(Gateway(Services()))
        shop.base_url = httpx.URL(self.gateway.url)
        http = DefaultHttpxClient(event_hooks={"request": [self._before_request]}, trust_env=base_url is not None)
        llm = OpenAI(
            base_url=base_url or stack.enter_context(ModelServer(clerk)).openai_url,
            api_key=(base_url and os.environ.get("OPENAI_API_KEY")) or "none",
            max_retries=0,  # the turn retries, and knows what was written meanwhile
            http_client=stack.enter_context(http),
        )
        self.answer: Callable[[TurnInput], TurnResult[str]] = lambda inp: agent(inp, llm, model)
        self.scenes = 0
        self.repeats: list[str] = []

    def _before_request(self, request: object) -> None:
        if self.stage.model_fails():
            raise ConnectionResetError("The scene has cut the model off.")

    def play(self, scene: Callable[..., None], *props: object) -> None:
        self.scenes += 1
        print(f"\n{self.scenes}. {scene.__doc__}")
        self.stage = Stage(self.answer)
        self.gateway.services = self.stage.services
        scene(self.stage, *props)
        show("recorded", records(self.stage.services))
        show("REPEATED", self.stage.repeats())
        self.repeats += self.stage.repeats()


def main(agent: Agent, shop: httpx.Client) -> int:
    parser = argparse.ArgumentParser(description="Play failures against a customer-support agent.")
    parser.add_argument("--base-url", help="an OpenAI-compatible server; its key is read from OPENAI_API_KEY")
    parser.add_argument("--model", help="the model to ask there")
    options = parser.parse_args()
    if bool(options.base_url) != bool(options.model):
        parser.error("--base-url and --model go together. Give both, or neither for the scripted model.")
    logging.getLogger("degrade").setLevel(logging.ERROR)  # the scenes print the same steps, from the events

    folder = tempfile.mkdtemp(prefix="support-agent-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # registered first, so it runs after the worker stops
    degrade.configure(ledger=os.path.join(folder, "ledger.db"))

    with ExitStack() as stack:
        theatre = Theatre(agent, shop, options.base_url, options.model or "scripted", stack)
        for scene in SIMULATED:
            with sandbox() as box:
                theatre.play(scene, box.clock)
            if theatre.scenes == 1 and (error := theatre.stage.results[0].error):
                print(f"\nThe model failed unprompted: {error}\nCheck the URL, model and key.", file=sys.stderr)
                return 2
        theatre.play(lasting_outage)

    print(f"\nWrites were repeated: {'; '.join(theatre.repeats)}." if theatre.repeats else "\nNo write was repeated.")
    return 1 if theatre.repeats else 0
