"""Runs one contender on one mix, and keeps the accounts."""

import functools
import logging
import math
import random
from collections import Counter
from dataclasses import dataclass

from benchmarks.outcomes import contenders
from benchmarks.outcomes.shop import HEALTHY, MODEL_SECONDS, READ, REQUESTS, SERVICE_SECONDS, WRITES, Shop
from benchmarks.outcomes.simulation import Simulation
from benchmarks.outcomes.with_degrade import degrade_decorators
from benchmarks.outcomes.with_langchain import langchain_middleware
from degrade.testing import sandbox

CONTENDERS = {
    "no protection": contenders.no_protection,
    "tenacity around the turn": contenders.tenacity_around_the_turn,
    "tenacity around each call": contenders.tenacity_around_each_call,
    "tenacity around each call, cautious": functools.partial(contenders.tenacity_around_each_call, cautious=True),
    "LangChain middleware": langchain_middleware,
    "LangChain middleware, cautious": functools.partial(langchain_middleware, cautious=True),
    "degrade": degrade_decorators,
}


@dataclass(frozen=True)
class Score:
    """The columns, as the package's docstring defines them."""

    answered: int
    partly: int
    template: int
    queued: int
    repeated: int
    untold: int
    requests: float
    load: int
    p50: float
    p99: float

    @property
    def unanswered(self):
        return self.partly + self.template


def play(contender, asked, mix, dedupes, seed):
    random.seed(seed)  # the peers' jitter
    replies, seconds = {}, []
    log = logging.getLogger("degrade")
    was_disabled, log.disabled = log.disabled, True
    try:
        with sandbox() as box:
            time = Simulation(box.clock)
            shop = Shop(time, asked, mix, dedupes, seed)
            with CONTENDERS[contender](shop) as reply:

                def serve(order_id):
                    replies[order_id] = reply(order_id)
                    seconds.append(time.now() - order_id)

                for order_id in range(len(asked)):
                    time.start(order_id, functools.partial(serve, order_id))
                time.run()
    finally:
        log.disabled = was_disabled
    return score(shop, replies, seconds)


def score(shop, replies, seconds):
    turns, untold = Counter(), 0
    for order_id, reply in replies.items():
        claims = {tool: reply.claims.get(tool, "failed") for tool in shop.asked[order_id]}
        happened = {tool for tool in WRITES if shop.effects[order_id, tool]}
        served = all(claim in ("done", "queued") and tool in {READ, *happened} for tool, claim in claims.items())
        column = "template" if not reply.by_model else "answered" if served else "partly"
        turns[column] += 1
        turns["queued"] += column == "answered" and "queued" in claims.values()
        untold += sum(claims.get(tool, "failed") == "failed" for tool in happened)
    ranked = sorted(seconds)
    return Score(
        *(turns[column] for column in ("answered", "partly", "template", "queued")),
        repeated=sum(count - 1 for count in shop.effects.values()),
        untold=untold,
        requests=shop.requests.total() / len(replies),
        load=shop.load,
        p50=ranked[math.ceil(0.5 * len(ranked)) - 1],
        p99=ranked[math.ceil(0.99 * len(ranked)) - 1],
    )


def check_healthy(contender, dedupes):
    """With no faults, each kind of turn is answered with the fewest requests and in the least time."""
    for tools in REQUESTS:
        found = play(contender, [tools], HEALTHY, dedupes, 0)
        least = (len(tools) + 1) * MODEL_SECONDS + len(tools) * SERVICE_SECONDS
        expected = Score(1, 0, 0, 0, 0, 0, 2 * len(tools) + 1, 0, found.p50, found.p99)
        if found != expected or not math.isclose(found.p50, least):
            raise AssertionError(f"{contender} is set up wrong: a healthy turn with {tools} gave {found}.")
