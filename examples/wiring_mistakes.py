"""Wiring that looks fine, passes a plain type check, and would go wrong in an outage.

With `plugins = ["degrade.mypy"]`, `mypy examples/wiring_mistakes.py` reports each mistake.
`python -m examples.wiring_mistakes` shows that run time refuses them too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from degrade import (
    TurnInput,
    WiringError,
    cached_fallback,
    defaults_to,
    defers,
    degrades_to,
    idempotent,
    irreversible,
    retryable,
    times_out,
    turn,
)


@dataclass
class Receipt:
    id: str


def by_carrier(reference: str) -> str:
    return f"{reference} is on its way"


def a_cache_on_a_payment() -> None:
    @cached_fallback
    @idempotent(key="order_id")
    def charge(order_id: str, cents: int) -> Receipt:
        return Receipt(order_id)


def a_retry_that_could_send_twice() -> None:
    @retryable
    @irreversible
    def send_sms(phone: str, text: str) -> None:
        print(phone, text)

    send_sms("555-0100", "Your order has shipped.")  # until a call, a decorator above could add the key


def an_alternative_with_other_parameters() -> None:
    @degrades_to(by_carrier)
    def track(order_id: str) -> str:
        return order_id


def a_key_that_names_no_parameter() -> None:
    @idempotent(key="order")
    def refund(order_id: str) -> Receipt:
        return Receipt(order_id)


def an_undo_for_another_result() -> None:
    @idempotent(key="order_id", undo=by_carrier)
    def reserve(order_id: str) -> Receipt:
        return Receipt(order_id)


def a_default_of_another_type() -> None:
    @defaults_to(None)
    def suggest(query: str) -> list[str]:
        return [query]


def a_job_that_no_worker_could_rebuild() -> None:
    class Desk:
        @defers
        def open_ticket(self, order_id: str) -> None:
            print(order_id)


def a_cached_generator() -> None:
    @cached_fallback
    def pages(query: str) -> Iterator[str]:
        yield query


def a_time_limit_on_the_wrong_layer() -> None:
    @turn
    @times_out(20)
    def answer(inp: TurnInput) -> str:
        return inp.user_message


MISTAKES: list[Callable[[], None]] = [
    a_cache_on_a_payment,
    a_retry_that_could_send_twice,
    an_alternative_with_other_parameters,
    a_key_that_names_no_parameter,
    an_undo_for_another_result,
    a_default_of_another_type,
    a_job_that_no_worker_could_rebuild,
    a_cached_generator,
    a_time_limit_on_the_wrong_layer,
]

if __name__ == "__main__":
    for mistake in MISTAKES:
        try:
            mistake()
        except WiringError as error:
            print(error)
