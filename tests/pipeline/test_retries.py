import asyncio
import io
import traceback
from datetime import timedelta

import pytest

import degrade
from degrade import Kind, RateLimitError, Rejected, ToolExecutionError, WiringError, degrades_to, retryable, times_out
from degrade.core.policies import Retry
from degrade.pipeline.attempts import backoff
from tests.support.modes import Call, Faults


def flaky(mode, faults, *decorators):
    def tool(x=1):
        faults()
        return x

    return degrade.compose(*decorators)(mode.fn(tool))


def stops(box):
    return [event.stop for event in box.events if event.name == "retry_stopped"]


def test_transient_failures_are_retried_with_growing_waits(mode, any_path):
    faults = Faults(ConnectionError(), TimeoutError(), ConnectionError())
    assert mode.call(flaky(mode, faults, retryable(max_attempts=4, first_wait=timedelta(seconds=1))), 7) == 7
    assert [low <= wait <= 2 * low for wait, low in zip(any_path.clock.slept, (0.5, 1, 2), strict=True)] == [True] * 3


def test_the_tools_own_error_comes_out_with_its_line_and_one_note(mode, any_path):
    faults = Faults(then=ConnectionError("down"))
    tool = flaky(mode, faults, retryable, degrade.cached_fallback)
    for _ in range(2):
        with pytest.raises(ConnectionError) as caught:
            mode.call(tool)
    assert (faults.hits, len(any_path.clock.slept)) == (6, 4)
    assert "faults()" in "".join(traceback.format_exception(caught.value))
    (note,) = caught.value.__notes__
    assert "3 attempt(s)" in note and "exhausted" in note and "No cache" in note
    assert caught.value.__context__ is None


@pytest.mark.parametrize("failures", [1025, 1_000_000])
def test_backoff_stays_under_its_cap(failures):
    assert 2.5 <= backoff(Retry(3, None, 0.5, 5), failures) <= 5


def test_backoff_is_jittered():
    assert len({backoff(Retry(3, None, 1, 5), 1) for _ in range(50)}) > 10


@pytest.mark.parametrize("error", [ValueError(), PermissionError(), Rejected("no"), ToolExecutionError("broken")])
def test_other_failures_are_not_retried(mode, box, error):
    faults = Faults(then=error)
    with pytest.raises(type(error)):
        mode.call(flaky(mode, faults, retryable))
    assert (faults.hits, stops(box)) == (1, ["fatal"])


def test_on_replaces_the_kinds_but_cannot_overrule_should_retry(mode, any_path):
    faults = Faults(KeyError(), ConnectionError())
    with pytest.raises(ConnectionError):
        mode.call(flaky(mode, faults, retryable(on=KeyError)))
    assert faults.hits == 2
    faults = Faults(then=ToolExecutionError("no", should_retry=False))
    assert mode.outcome(flaky(mode, faults, retryable(on=lambda failure: True))).attempts == 1


def test_a_predicate_sees_the_failure(mode, box):
    seen = []
    mode.outcome(flaky(mode, Faults(RateLimitError(2)), retryable(on=seen.append), degrade.guarded))
    (failure,) = seen
    assert (failure.kind, failure.retry_after, failure.maybe_applied) == (Kind.TRANSIENT, 2, False)
    assert (failure.tool, failure.health) == ("tool", "unknown")


@pytest.mark.parametrize("signal", [asyncio.CancelledError(), KeyboardInterrupt(), SystemExit()], ids=repr)
@pytest.mark.parametrize("extra", [(), (times_out(30),), (degrade.escalates(on=lambda f: True),)])
def test_control_flow_passes_through_everything(mode, any_path, signal, extra):
    faults, backup, alerts = Faults(then=signal), Faults(), []
    degrade.configure(alerter=alerts.append)
    circuit, always = degrade.Circuit("c", consecutive=1), {"on": lambda failure: True}
    layers = retryable(**always), degrades_to(flaky(mode, backup), **always), degrade.defaults_to(0, **always)
    tool = flaky(mode, faults, *layers, degrade.guarded(circuit), *extra)
    for _ in range(2):
        with pytest.raises(type(signal)) as caught:
            mode.call(tool)
        assert caught.value is signal
    assert (faults.hits, backup.hits, alerts, circuit.status) == (2, 0, [], "unknown")


def test_stop_iteration_survives(any_path):
    tool = retryable(lambda: next(iter(())))
    for _ in range(2):
        with pytest.raises(StopIteration):
            tool()
    assert isinstance(degrade.outcome(tool).error, StopIteration)


def test_a_hint_is_a_floor_for_the_wait(mode, any_path):
    mode.call(flaky(mode, Faults(RateLimitError(30)), retryable))
    assert any_path.clock.slept == [30]


def test_a_long_hint_moves_the_call_on_without_sleeping(mode, box):
    faults = Faults(then=RateLimitError(3600))
    assert mode.call(flaky(mode, faults, retryable, degrade.defaults_to(0))) == 0
    assert (faults.hits, box.clock.slept, stops(box)) == (1, [], ["deadline"])


@pytest.mark.parametrize(("total", "slept"), [(100, [60]), (50, [])])
def test_a_hint_is_waited_for_if_it_fits_the_deadline(mode, box, total, slept):
    mode.outcome(flaky(mode, Faults(RateLimitError(60)), retryable, times_out(10, total=total)))
    assert box.clock.slept == slept


def test_an_enclosing_deadline_binds_the_waits(mode, any_path):
    inner = flaky(mode, Faults(RateLimitError(20)), retryable)

    @times_out(10)
    @mode.fn
    def outer():
        yield Call(inner)

    with pytest.raises(RateLimitError):
        mode.call(outer)
    assert any_path.clock.slept == []


@pytest.mark.parametrize("rewrap", [False, True])
def test_nested_retries_do_not_multiply(mode, any_path, rewrap):
    faults = Faults(then=ConnectionError())

    def layer(inner):
        def tool():
            try:
                return (yield Call(inner))
            except ConnectionError as error:
                if rewrap:
                    raise ConnectionError from error
                raise

        return retryable(mode.fn(tool))

    top = layer(layer(flaky(mode, faults, retryable)))
    for round in (1, 2):
        with pytest.raises(ConnectionError):
            mode.call(top)
        assert faults.hits == 3 * round


def test_an_outer_layer_retries_what_no_inner_one_did(mode, any_path):
    faults = Faults(ConnectionError(), ConnectionError())
    inner = flaky(mode, faults, degrade.guarded)
    assert mode.call(retryable(mode.fn(lambda: (yield Call(inner))))) == 1


def test_the_budget_caps_the_load_that_retries_add(mode, box):
    faults = Faults(then=ConnectionError())
    tool = flaky(mode, faults, retryable(first_wait=0))
    mode.together(*[Call(degrade.outcome, tool)] * 20)
    assert faults.hits == 60
    mode.call(mode.fn(lambda: [(yield from ask(tool, 980))]))
    assert 1100 < faults.hits <= 1000 + 100 + 100
    assert stops(box)[-1] in ("budget", "exhausted") and "budget" in stops(box)
    box.clock.advance(120)
    faults.then = None
    mode.call(mode.fn(lambda: [(yield from ask(tool, 50))]))
    faults.script = [ConnectionError()] * 2
    assert mode.outcome(tool).attempts == 3


def ask(tool, times):
    for _ in range(times):
        yield Call(degrade.outcome, tool)


def test_each_call_counts_its_own_attempts(mode, box):
    seen = {}

    @retryable
    @mode.fn
    def tool(name, recurse=False):
        seen[name] = seen.get(name, 0) + 1
        if seen[name] < 3:
            raise ConnectionError
        return (yield Call(degrade.outcome, tool, f"inner {name}")).attempts if recurse else 3

    outcomes = mode.together(
        *(Call(degrade.outcome, tool, n, recurse=n == 0) for n in range(20 if mode.is_async else 8))
    )
    assert {(each.attempts, each.value) for each in outcomes} == {(3, 3)}


@pytest.mark.parametrize("argument", [lambda: iter([1, 2]), lambda: {"files": [io.StringIO("x")]}])
def test_a_spent_iterator_is_neither_retried_nor_handed_on(mode, any_path, argument):
    faults, backup = Faults(ConnectionError()), Faults()
    with pytest.raises(ConnectionError) as caught:
        mode.call(flaky(mode, faults, retryable, degrades_to(flaky(mode, backup))), argument())
    assert (faults.hits, backup.hits) == (1, 0)
    assert "iterator" in caught.value.__notes__[0]


def test_an_iterator_as_self_is_no_reason_to_stop(mode, any_path):
    faults = Faults(ConnectionError())

    class Cursor:
        def __next__(self): ...

        @retryable
        @mode.fn
        def fetch(self):
            faults()

    mode.call(Cursor().fetch)
    assert faults.hits == 2


def test_a_sync_wrapper_that_returns_a_coroutine_is_refused(any_path):
    async def real():
        return 1

    for decorator in (degrade.cached_fallback, degrade.idempotent(key="x"), degrade.defaults_to(0)):
        tool = decorator(lambda x: real())
        for _ in range(3):
            with pytest.raises(WiringError, match="returned a coroutine"):
                tool(1)
