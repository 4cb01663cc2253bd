import asyncio
import contextlib
import functools
import threading

import pytest

import degrade
from degrade import FallbackPolicy, Toolbox, TurnInput, for_model, idempotent, retryable, times_out, turn
from degrade.testing import Fail, Hang, LoseResponse, Outage, RateLimit, inject, sandbox
from tests.support.modes import Call


def counting(mode, *decorators, name="lookup"):
    ran = []

    def body(key: str = "k") -> int:
        ran.append(key)
        return len(ran)

    body.__name__ = body.__qualname__ = name
    return degrade.compose(*decorators)(mode.fn(body)), ran


def test_a_script_fails_attempts_before_the_body_and_ends_with_the_block(mode, box):
    tool, ran = counting(mode, retryable)
    with inject(tool, Fail(), Fail(), None, Fail(KeyError)) as injection:
        assert mode.outcome(tool).attempts == 3
        assert len(ran) == 1
        with pytest.raises(KeyError):
            mode.call(tool)
    assert injection.history == [Fail(), Fail(), None, Fail(KeyError)]
    assert mode.call(tool) == 2


@pytest.mark.parametrize("error", [LookupError, LookupError("mine"), lambda: LookupError("mine")])
def test_an_error_is_a_class_an_instance_or_a_function(mode, box, error):
    tool, _ = counting(mode, retryable)
    with inject(tool, Fail(error)), pytest.raises(LookupError):
        mode.call(tool)


def test_a_lost_response_leaves_one_effect_and_an_unknown_outcome(mode, box):
    tool, ran = counting(mode, retryable, idempotent(key="key"))
    with inject(tool, LoseResponse()), pytest.raises(degrade.OutcomeUnknown) as caught:
        mode.call(tool)
    assert ran == ["k"] and isinstance(caught.value.__cause__, ConnectionResetError)


@pytest.mark.parametrize(("claim", "effects"), [(TimeoutError, 2), (OSError, 2), (ConnectionRefusedError, 1)])
def test_a_lost_response_raises_what_a_wrong_not_applied_would_believe(mode, box, claim, effects):
    tool, ran = counting(mode, retryable, idempotent(key="key", not_applied=claim))
    with inject(tool, LoseResponse()):
        mode.outcome(tool)
    assert len(ran) == effects


def test_a_rate_limit_is_waited_out_and_lets_a_write_be_sent_again(mode, box):
    tool, ran = counting(mode, retryable, idempotent(key="key"))
    with inject(tool, RateLimit(7)):
        assert mode.call(tool) == 1
    assert box.clock.slept == [7] and ran == ["k"]


def test_an_outage_lasts_until_the_block_ends(mode, box):
    tool, _ = counting(mode, retryable)
    with inject(tool, None, Outage()):
        assert [mode.outcome(tool).ok for _ in range(3)] == [True, False, False]
    assert mode.call(tool) == 2


@pytest.mark.parametrize(
    ("limits", "error", "seconds"), [([times_out(500)], degrade.AttemptTimeout, 500), ([], TimeoutError, 600)]
)
def test_a_hang_jumps_the_clock_to_the_limit(mode, box, limits, error, seconds):
    tool, ran = counting(mode, retryable(max_attempts=1), *limits)
    with inject(tool, Hang()):
        assert type(mode.outcome(tool).error) is error
    assert (box.clock.monotonic(), ran) == (seconds, [])


def test_a_hang_outside_a_sandbox_is_cut_off_by_the_real_limit(mode):
    tool, _ = counting(mode, times_out(0.05))
    with inject(tool, Hang()), pytest.raises(degrade.AttemptTimeout, match="no answer within"):
        mode.call(tool)


def test_a_hang_outside_a_sandbox_does_not_block_the_loop():
    @retryable(max_attempts=1)
    async def tool(): ...

    async def main():
        hanging = asyncio.create_task(tool())
        await asyncio.sleep(0)
        assert not hanging.done()
        with pytest.raises(TimeoutError):
            await hanging

    with inject(tool, Hang(0.02)):
        asyncio.run(main())


def test_a_hung_tool_uses_up_the_turns_limit_and_ends_its_attempt(mode, box):
    tool, _ = counting(mode, retryable)
    later, ran_later = counting(mode, retryable, name="later")

    @turn(FallbackPolicy(timeout_per_attempt=200))
    @mode.fn
    def answer(inp):
        yield Call(for_model(tool))
        yield Call(for_model(later))
        return f"attempt {inp.attempt}"

    with inject(tool, Hang()):
        result = mode.call(answer, TurnInput("hi"))
    assert (result.value, len(ran_later)) == ("attempt 2", 1)
    assert 200 < box.clock.monotonic() < 201


def test_chance_is_seeded(mode):
    tool, _ = counting(mode, retryable(max_attempts=1))

    def history(seed):
        with sandbox(), inject(tool, chance={Fail(): 0.3, RateLimit(): 0.1}, seed=seed) as injection:
            failed = sum(not mode.outcome(tool).ok for _ in range(200))
        assert failed == 200 - injection.history.count(None)
        return injection.history

    first = history(1)
    assert first == history(1) != history(2)
    assert 40 < first.count(Fail()) < 80 and 8 < first.count(RateLimit()) < 35


def swallowing(tool):
    def call():
        with contextlib.suppress(BaseException):
            yield Call(tool)

    return call


@pytest.mark.parametrize("route", ["directly", "for_model", "toolbox", "swallowed"])
@pytest.mark.parametrize("calls_made", [0, 1, 2])
def test_a_turns_fault_reaches_the_executor_after_so_many_calls(mode, box, route, calls_made):
    tool, ran = counting(mode, retryable)
    toolbox = Toolbox([tool])
    call = {
        "directly": tool,
        "for_model": for_model(tool),
        "toolbox": functools.partial(toolbox.acall if mode.is_async else toolbox.call, "lookup"),
        "swallowed": mode.fn(swallowing(tool)),
    }[route]

    @turn(FallbackPolicy(max_attempts=1, enable_graceful_degradation=False))
    @mode.fn
    def answer(inp):
        yield Call(call)
        yield Call(call)
        return "done"

    with inject(answer, *[None] * calls_made, Fail()), pytest.raises(degrade.TurnFailed) as caught:
        mode.call(answer, TurnInput("hi"))
    assert len(ran) == calls_made
    assert [(each.tool, type(each.error)) for each in caught.value.failures] == [("answer", ConnectionError)]


def test_a_turns_fault_reaches_it_past_a_sync_tool_on_a_worker_thread(box):
    ran = []
    toolbox = Toolbox([retryable(_named(lambda: ran.append(1), "lookup"))])

    @turn
    async def answer(inp):
        await toolbox.acall("lookup")
        return f"attempt {inp.attempt}"

    with inject(answer, Fail()):
        assert asyncio.run(answer(TurnInput("hi"))).value == "attempt 2"
    assert ran == [1]


def _named(fn, name):
    fn.__name__ = name
    return fn


def test_a_streaming_turn_breaks_off_at_its_step(mode, box):
    tool, ran = counting(mode, retryable)

    @turn(template="Sorry.")
    @mode.gen
    def answer(inp):
        yield "One moment."
        yield Call(tool)
        yield "Never seen."

    with inject(answer, Fail()):
        assert mode.drain(answer(TurnInput("hi")), []) == ["One moment.", "\n\nSorry."]
    assert ran == []


def test_a_generator_fails_before_its_first_item(mode, box):
    @retryable
    @mode.gen
    def pages():
        yield from (1, 2)

    with inject(pages, Fail(), Hang()) as injection:
        assert mode.drain(pages(), []) == [1, 2]
    assert len(injection.history) == 3


def test_only_the_named_tool_is_hit_on_any_thread_and_injections_nest(box):
    one, two, three = (retryable(max_attempts=1)(lambda: "ok") for _ in range(3))
    seen = []
    with inject(one, Outage()), inject(two, Fail(KeyError)):
        thread = threading.Thread(target=lambda: seen.extend(degrade.outcome(each).error for each in (one, two, three)))
        thread.start()
        thread.join()
    assert [type(each) for each in seen] == [ConnectionRefusedError, KeyError, type(None)]


def test_methods_split_stacks_and_offered_tools_are_hit_at_their_body(box):
    def foreign(fn):
        return functools.wraps(fn)(lambda *args: fn(*args))

    class Desk:
        @degrade.defaults_to("default")
        @foreign
        @retryable(max_attempts=2)
        def ask(self):
            return "ok"

    for target in Desk.ask, Desk().ask, for_model(Desk().ask):
        with inject(target, Fail()) as injection:
            assert Desk().ask() == "ok"
        assert injection.history == [Fail(), None]


def test_a_plain_function_is_hit_when_offered_and_refused_when_it_cannot_be(mode, box):
    plain, _ = counting(mode)
    with inject(plain, Fail()):
        assert "failed" in mode.call(for_model(plain))
    with pytest.raises(degrade.WiringError, match="saw no call of lookup"), inject(plain, Fail()):
        mode.call(plain)


def test_stop_iteration_from_a_tool_survives(box):
    tool = retryable(lambda: next(iter(())))
    with inject(tool, None, Fail()), pytest.raises(StopIteration):
        tool()


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda tool: inject("tool", Fail()), "the tool itself"),
        (lambda tool: inject(tool), "no faults"),
        (lambda tool: inject(tool, Fail), "such as Fail"),
        (lambda tool: inject(tool, ValueError()), "such as Fail"),
        (lambda tool: inject(tool, chance={Fail(): 0.7, Hang(): 0.7}), "add up to 1"),
        (lambda tool: inject(tool, chance={Fail(): -1}), "from 0 up"),
        (lambda tool: inject(tool, Fail("boom")), "takes an exception"),
        (lambda tool: inject(tool, Hang(-1)), "from 0 up"),
        (lambda tool: inject(tool, Fail(UnicodeDecodeError)), "function that makes one"),
    ],
)
def test_bad_input_names_the_fix(box, start, words):
    tool = retryable(lambda: None)
    with pytest.raises(degrade.WiringError, match=words), start(tool):
        tool()
