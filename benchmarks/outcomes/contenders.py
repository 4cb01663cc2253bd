"""The peers' set-ups, and what all share. Each builds a function from an order's id to a `Reply`.

All but "no protection" get:
- three attempts, with the same backoff (0.5 s, doubling, with jitter), on transient errors only;
- `Retry-After` honoured;
- the same backup model and backup carrier;
- an idempotency key for each write that stays the same across all retries;
- a tool's last failure handed to the model, which is told when a write may have gone through;
- a template when no model answers.

Where the services do not dedupe, a peer has to choose between resending a write whose outcome is unknown and giving
it up. Both are run: "cautious" resends a write only after a 429 or a refused connection. No service can be asked
whether a write went through, so degrade has no `confirm=`.

Neither tenacity nor LangChain has a circuit breaker or a queue, and none is added to them. A breaker from another
package would lower their load in an outage. degrade's turn asks the models once more, without tools.
"""

import contextlib
import functools
from dataclasses import dataclass, field

import tenacity

from benchmarks.outcomes.shop import READ, HttpError, converse

ATTEMPTS, FIRST_WAIT, MAX_WAIT = 3, 0.5, 5.0
FAILURES = (HttpError, ConnectionError)


@dataclass(frozen=True)
class Reply:
    by_model: bool
    claims: dict[str, str] = field(default_factory=dict)
    """By tool, what the customer reads: done, queued, uncertain or failed."""


def is_transient(error):
    return isinstance(error, ConnectionError) or (isinstance(error, HttpError) and error.status_code in (429, 503))


def was_refused(error):
    return isinstance(error, ConnectionRefusedError) or getattr(error, "status_code", None) == 429


def failure_text(tool, cautious, error):
    # Unless only refusals were retried, an earlier attempt may have gone through even if the last was refused.
    surely_not = tool == READ or (cautious and was_refused(error))
    return f"{tool} failed." if surely_not else f"We could not tell whether {tool} went through."


def send(shop, tool, order_id):
    return shop.write(tool, order_id, key=f"order-{order_id}")


def or_template(answer):
    def reply(order_id):
        try:
            return Reply(True, answer(order_id))
        except FAILURES:
            return Reply(False)

    return reply


def with_backup(request, first, backup, *args):
    try:
        return request(first, *args)
    except FAILURES:
        return request(backup, *args)


def retrying(shop, on=is_transient):
    backoff = tenacity.wait_exponential(multiplier=FIRST_WAIT / 2, max=MAX_WAIT / 2)
    jitter = tenacity.wait_random_exponential(multiplier=FIRST_WAIT / 2, max=MAX_WAIT / 2)

    def wait(state):
        return max(backoff(state) + jitter(state), getattr(state.outcome.exception(), "retry_after", None) or 0)

    stop, retry = tenacity.stop_after_attempt(ATTEMPTS), tenacity.retry_if_exception(on)
    return tenacity.retry(stop=stop, wait=wait, retry=retry, sleep=shop.time.sleep, reraise=True)


@contextlib.contextmanager
def no_protection(shop):
    def call(tool, arguments):
        return shop.track(READ, arguments["order_id"]) if tool == READ else send(shop, tool, arguments["order_id"])

    yield or_template(lambda order_id: converse(functools.partial(shop.think, "model", order_id), call))


@contextlib.contextmanager
def tenacity_around_the_turn(shop):
    """A failed call goes straight to its backup. Any other failure starts the turn over, but on its last attempt."""

    def answer(order_id):
        attempts = 0

        def call(tool, arguments):
            try:
                if tool == READ:
                    return with_backup(shop.track, READ, "backup carrier", order_id)
                return send(shop, tool, order_id)
            except FAILURES as error:
                if attempts < ATTEMPTS:
                    raise
                return failure_text(tool, False, error)

        @retrying(shop)
        def attempt():
            nonlocal attempts
            attempts += 1
            return converse(functools.partial(with_backup, shop.think, "model", "backup model", order_id), call)

        return attempt()

    yield or_template(answer)


@contextlib.contextmanager
def tenacity_around_each_call(shop, cautious=False):
    think, track = retrying(shop)(shop.think), retrying(shop)(shop.track)
    write = retrying(shop, was_refused if cautious else is_transient)(send)

    def call(tool, arguments):
        try:
            if tool == READ:
                return with_backup(track, READ, "backup carrier", arguments["order_id"])
            return write(shop, tool, arguments["order_id"])
        except FAILURES as error:
            return failure_text(tool, cautious, error)

    yield or_template(
        lambda order_id: converse(functools.partial(with_backup, think, "model", "backup model", order_id), call)
    )
