"""The customers, the fake services and models, and the mixes of faults."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

READ = "track_order"
WRITES = ("create_ticket", "refund", "send_sms")
MODELS = ("model", "backup model")
SERVICES = (READ, "backup carrier", *WRITES, *MODELS)
REQUESTS = {(READ,): 4, (READ, "create_ticket"): 2, ("refund", "send_sms"): 3, (READ, *WRITES): 1}
"""What a customer asks for, and its weight."""
MODEL_SECONDS, SERVICE_SECONDS = 0.8, 0.1


class HttpError(Exception):
    def __init__(self, status_code, retry_after=None):
        super().__init__(f"HTTP {status_code}")
        self.status_code, self.retry_after = status_code, retry_after


@dataclass(frozen=True)
class Mix:
    about: str
    blips: dict[str, float] = field(default_factory=dict)
    """By service, the share of requests that fail with no effect: half with a 503, half with a refused connection."""
    lost: float = 0.0
    down: tuple[tuple[str, float, float], ...] = ()
    """A service, and from when to when it answers 503, as shares of the run."""
    rate_limits: bool = False


HEALTHY = Mix("Nothing fails.")
MIXES = {
    "blips": Mix(
        "10% of the requests to every service and model fail with no effect: half 503, half connection refused.",
        blips=dict.fromkeys(SERVICES, 0.1),
    ),
    "lost responses": Mix(
        "10% of the requests to every service and model are carried out, and then the connection drops.", lost=0.1
    ),
    "rate limits": Mix(
        "About once a minute each service and model answers 429 for 2 to 8 s, with a true Retry-After.",
        rate_limits=True,
    ),
    "one tool down": Mix(
        "Tracking, which has a backup, answers 503 for a quarter of the run; tickets, which has none, for another.",
        down=((READ, 0.2, 0.45), ("create_ticket", 0.55, 0.8)),
    ),
    "model down": Mix(
        "The model answers 503 for half of the run, and 10% of the requests to the backup model fail.",
        blips={"backup model": 0.1},
        down=(("model", 0.25, 0.75),),
    ),
    "both models down": Mix(
        "Ten times, for 1% of the run each, the model and its backup both answer 503.",
        down=tuple((model, at / 10 + 0.05, at / 10 + 0.06) for at in range(10) for model in MODELS),
    ),
}


def customers(turns, seed):
    """What each turn asks for. A turn's number is also its order's id, and the second at which it arrives."""
    return random.Random(seed).choices(list(REQUESTS), list(REQUESTS.values()), k=turns)


class Shop:
    def __init__(self, time, asked, mix, dedupes, seed):
        self.time, self.asked, self.mix, self.dedupes, self.seed = time, asked, mix, dedupes, seed
        self.requests = Counter()
        self.load = 0
        self.effects = Counter()
        """By order and write."""
        self._keys = set()
        self._periods = {service: [] for service in SERVICES}
        for service, start, end in mix.down:
            self._periods[service].append((start * len(asked), end * len(asked), 503))
        for service in SERVICES if mix.rate_limits else ():
            rng, end = random.Random(f"{seed} {service}"), 0.0
            while end < len(asked):
                start = end + rng.expovariate(1 / 55)
                end = start + rng.uniform(2, 8)
                self._periods[service].append((start, end, 429))

    def _request(self, service, order_id, work):
        self.requests[order_id, service] += 1
        arrived = self.time.now()
        draw = random.Random(f"{self.seed} {order_id} {service} {self.requests[order_id, service]}").random()
        self.time.sleep(MODEL_SECONDS if service in MODELS else SERVICE_SECONDS)
        for start, end, status in self._periods[service]:
            if start <= arrived < end:
                self.load += 1
                raise HttpError(status, max(1, math.ceil(end - self.time.now())) if status == 429 else None)
        if draw < (blips := self.mix.blips.get(service, 0.0)):
            raise HttpError(503) if draw < blips / 2 else ConnectionRefusedError()
        result = work()
        if draw < blips + self.mix.lost:
            raise ConnectionResetError
        return result

    def track(self, service, order_id):
        return self._request(service, order_id, lambda: "OK: in transit")

    def write(self, service, order_id, key):
        """A service that dedupes goes by the key alone, whatever the wording."""

        def work():
            if not (self.dedupes and (service, key) in self._keys):
                self._keys.add((service, key))
                self.effects[order_id, service] += 1
            return "OK: done"

        return self._request(service, order_id, work)

    def think(self, model, order_id, results, may_call=True):
        """Given the tools' results so far: the next tool and its arguments, or the reply as a claim about each."""

        def work():
            for tool in self.asked[order_id] if may_call else ():
                if tool not in results:
                    wording = f"wording {self.requests[order_id, model]} of {model}"
                    return tool, {"order_id": order_id} | ({} if tool == READ else {"text": wording})
            return {tool: _claim(results.get(tool, "")) for tool in self.asked[order_id]}

        return self._request(model, order_id, work)


def _claim(result):
    words = {"OK:": "done", "queued": "queued", "could not tell": "uncertain"}
    return next((claim for phrase, claim in words.items() if phrase in result), "failed")


def converse(think, call):
    """The agent loop of every contender but LangChain."""
    results = {}
    while isinstance(step := think(results), tuple):
        results[step[0]] = call(*step)
    return step
