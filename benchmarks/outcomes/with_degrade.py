"""degrade, with its defaults: the peers' attempts and backups, a circuit for each service, and a queue for writes."""

import contextlib

from benchmarks.outcomes.contenders import ATTEMPTS, Reply
from benchmarks.outcomes.shop import READ, WRITES, converse
from degrade import (
    REFUSED,
    Messages,
    Toolbox,
    TurnInput,
    compose,
    defers,
    degrades_to,
    guarded,
    idempotent,
    irreversible,
    request_id,
    retryable,
    turn,
)
from degrade.core.messages import for_user
from degrade.core.world import runtime
from degrade.pipeline.jobs import worker_of

_NOTICES = {"done": Messages().stands, "queued": Messages().queued, "uncertain": Messages().unknown}
DRAIN_SECONDS = 3 * 3600

shop = None  # a deferred tool has to be at a module's top level, so it finds the run's shop here


def create_ticket(order_id: int, text: str) -> str:
    return shop.write("create_ticket", order_id, request_id())


def refund(order_id: int, text: str) -> str:
    return shop.write("refund", order_id, request_id())


def send_sms(order_id: int, text: str) -> str:
    return shop.write("send_sms", order_id, request_id())


@contextlib.contextmanager
def degrade_decorators(this_shop):
    global shop
    shop = this_shop
    retried = retryable(max_attempts=ATTEMPTS)

    @retried
    def ask_carrier(order_id: int) -> str:
        return shop.track("backup carrier", order_id)

    @retried
    @guarded
    @degrades_to(ask_carrier)
    def track_order(order_id: int) -> str:
        return shop.track(READ, order_id)

    @retried
    def ask_backup(order_id, results, may_call):
        return shop.think("backup model", order_id, results, may_call)

    @retried
    @guarded
    @degrades_to(ask_backup)
    def ask_model(order_id, results, may_call):
        return shop.think("model", order_id, results, may_call)

    once = idempotent(key="order_id", ignore="text", downstream_dedupes=shop.dedupes, not_applied=REFUSED)
    write = compose(retried, guarded, defers, once)
    tools = Toolbox([track_order, write(create_ticket), write(refund), irreversible(write(send_sms))])

    @turn(template={})
    def answer(inp: TurnInput):
        order_id = int(inp.user_message)
        if inp.skip_tool_calls:
            noted = {tool: " ".join(note for note in inp.notes if tool in note) for tool in (READ, *WRITES)}
            return ask_model(order_id, noted, False)
        return converse(lambda results: ask_model(order_id, results, True), lambda *call: tools.call(*call).text)

    def reply(order_id):
        result = answer(TurnInput(str(order_id), user_id=f"customer {order_id}"))
        noticed = {
            tool: claim
            for tool in WRITES
            for claim, words in _NOTICES.items()
            if for_user(words, tool) in result.notices
        }
        return Reply(result.stage != "template", result.value | noticed)

    shop.time.start(0, _work)
    yield reply


def _work():
    """The background worker's loop, in simulated time: each second, run the jobs that are due."""
    worker, clock, last_turn = worker_of(runtime.world), runtime.world.clock, len(shop.asked) + 120
    while (jobs := worker.upcoming()) or shop.time.now() < last_turn:
        if shop.time.now() > last_turn + DRAIN_SECONDS:
            raise RuntimeError("The queue did not empty.")
        for job in jobs:
            if job.due_at <= clock.time():
                worker.run(job)
        shop.time.sleep(1)
