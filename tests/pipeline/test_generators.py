import asyncio

import pytest

import degrade
from degrade import defaults_to, degrades_to, retryable, times_out
from tests.support.modes import Faults, Sleep


def test_a_generator_is_retried_only_before_its_first_item(mode, box):
    early, seen = Faults(ConnectionError()), []

    @retryable
    @degrades_to(lambda: [9])
    @mode.gen
    def numbers():
        early()
        yield 1
        yield 2
        raise ConnectionError

    with pytest.raises(ConnectionError):
        mode.drain(numbers(), seen)
    assert (seen, early.hits) == ([1, 2], 2)


@pytest.mark.parametrize("layer", ["generator", "list", "default"])
def test_a_fallback_supplies_the_items(mode, box, layer):
    def backup():
        yield from (8, 9)

    layers = {"generator": degrades_to(mode.gen(backup)), "list": degrades_to(lambda: [8, 9])}

    @layers.get(layer, defaults_to([8, 9]))
    @times_out(0.02)
    @mode.gen
    def numbers():
        yield Sleep(0.5)
        yield 1

    assert mode.drain(numbers(), []) == [8, 9]
    outcome = mode.outcome(numbers)
    assert outcome.notice and mode.drain(outcome.value, [], limit=1) == [8]


def test_nothing_runs_until_it_is_iterated_and_closing_reaches_it(mode, box):
    log = []

    @retryable
    @mode.gen
    def numbers():
        log.append("started")
        try:
            yield from (1, 2, 3)
        finally:
            log.append("closed")

    items = numbers()
    assert log == []
    assert (mode.drain(items, [], limit=2), log) == ([1, 2], ["started", "closed"])


def test_send_throw_and_return_are_passed_on(box):
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        return "done"

    async def aecho():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"

    items = retryable(echo)()
    assert (next(items), items.send("hi"), items.throw(KeyError())) == ("ready", "hi", "caught")
    with pytest.raises(StopIteration, match="done"):
        next(items)

    async def scenario():
        items = retryable(aecho)()
        return await anext(items), await items.asend("hi"), await items.athrow(KeyError()), [x async for x in items]

    assert asyncio.run(scenario()) == ("ready", "hi", "caught", [])


def test_a_model_gets_the_items_as_a_list(mode, box):
    tool = retryable(mode.gen(lambda: (yield from (1, 2))))
    assert mode.call(degrade.for_model(tool)) == "[1,2]"
