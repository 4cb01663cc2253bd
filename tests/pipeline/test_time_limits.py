import asyncio
import contextvars
import subprocess
import sys
import threading

import pytest

import degrade
from degrade import AttemptTimeout, retryable, time_left, times_out
from degrade.pipeline import attempts
from tests.support.modes import Call, Faults, Wait, eventually


@pytest.fixture
def hang():
    event = threading.Event()
    yield event
    event.set()


def test_a_hung_attempt_is_cut_off_and_retried(mode, any_path, hang):
    hits = Faults()

    @retryable
    @times_out(0.2)
    @mode.fn
    def tool(hang_until):
        hits()
        if hits.hits < hang_until:
            yield Wait(hang)
        return "late" if hang.is_set() else "ok"

    assert mode.call(tool, 0) == "ok"
    assert mode.call(tool, 3) == "ok"
    with pytest.raises(TimeoutError) as caught:
        mode.call(tool, 99)
    assert isinstance(caught.value, AttemptTimeout) and hits.hits == 6


def test_total_limits_all_attempts_together(mode, box, hang):
    tool = retryable(max_attempts=9, first_wait=0)(times_out(0.04, total=0.1)(mode.fn(lambda: (yield Wait(hang)))))
    outcome = mode.outcome(tool)
    assert outcome.attempts == 3 and isinstance(outcome.error, AttemptTimeout)
    assert box.clock.monotonic() == pytest.approx(0.1)


def test_time_left_is_the_nearest_deadline(mode, any_path):
    inner = times_out(60)(mode.fn(lambda: time_left()))

    @times_out(10)
    @mode.fn
    def outer():
        any_path.clock.advance(4)
        return (yield Call(inner))

    assert [mode.call(tool) for tool in (inner, inner, outer, outer)] == [60, 60, 6, 6]
    assert time_left() is None and mode.call(retryable(mode.fn(time_left))) is None


def test_sync_code_moves_to_a_worker_only_under_a_limit(any_path):
    who = contextvars.ContextVar("who")
    who.set("alice")

    def where():
        return threading.current_thread(), who.get()

    assert retryable(where)() == (threading.current_thread(), "alice")
    thread, name = times_out(30)(where)()
    assert thread.daemon and thread is not threading.current_thread() and name == "alice"


def test_hung_workers_do_not_starve_another_tool_or_pile_up(box, hang, monkeypatch):
    monkeypatch.setattr(attempts, "MAX_STRAGGLERS", 40)
    hung, healthy = times_out(0.001)(lambda: hang.wait(30)), times_out(30)(lambda: "ok")
    errors = [type(degrade.outcome(hung).error) for _ in range(42)]
    assert errors == [AttemptTimeout] * 40 + [degrade.CircuitOpen] * 2
    assert healthy() == "ok"
    hang.set()
    eventually(lambda: degrade.outcome(hung).ok)


def test_a_hung_worker_does_not_block_exit():
    code = "import degrade, time; print(degrade.outcome(degrade.times_out(0.01)(lambda: time.sleep(600))).source)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "failed\n"


def test_cancelling_the_caller_is_not_taken_for_a_timeout(any_path):
    tool = retryable(times_out(30)(asyncio.sleep))

    async def scenario():
        await tool(0)
        task = asyncio.create_task(tool(30))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(scenario()) and not any_path.clock.slept


def test_a_timeout_leaves_the_task_uncancelled(box):
    async def scenario():
        await degrade.outcome(times_out(0.01)(asyncio.sleep), 30)
        return asyncio.current_task().cancelling()

    assert asyncio.run(scenario()) == 0


def test_a_wait_has_to_fit_the_callers_time_as_well_as_the_tools_own(mode, box):
    service = Faults(degrade.RateLimitError(50))
    inner = degrade.retryable(degrade.times_out(100, total=100)(mode.fn(lambda: service())))
    outer = degrade.times_out(20)(mode.fn(lambda: (yield Call(degrade.outcome, inner))))
    assert not mode.call(outer).ok and box.clock.slept == []


def test_a_backoff_has_to_fit_the_callers_time(mode, box):
    service = Faults(ConnectionError())
    inner = degrade.retryable(first_wait=100, max_retry_wait=100)(mode.fn(lambda: service()))
    outer = degrade.times_out(20)(mode.fn(lambda: (yield Call(degrade.outcome, inner))))
    assert not mode.call(outer).ok and box.clock.slept == []
