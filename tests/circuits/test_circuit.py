import math
import threading

import pytest

import degrade
from degrade import Circuit, CircuitOpen, HealthCheck, RateLimitError, guarded, retryable
from examples.loopback import Services
from tests.support.modes import Call, Faults, Sleep, Wait, eventually


def behind(mode, circuit, *decorators):
    faults = Faults()
    return degrade.compose(guarded(circuit), *decorators)(mode.fn(lambda: faults())), faults


def call(mode, tool, times, between=lambda: None):
    """Plain calls, which may take the inline path. Gives each one's error type, or None."""

    def calls():
        seen = []
        for _ in range(times):
            between()
            try:
                seen.append((yield Call(tool)))
            except Exception as error:
                seen.append(type(error))
        return seen

    return mode.call(mode.fn(calls))


def test_it_opens_after_consecutive_failures_and_a_success_resets_the_count(mode, any_path):
    circuit = Circuit("shop", consecutive=3, min_calls=100)
    tool, faults = behind(mode, circuit)
    faults.script, faults.then = [None, TimeoutError(), TimeoutError(), None], TimeoutError()
    assert call(mode, tool, 8)[4:] == [TimeoutError] * 3 + [CircuitOpen]
    assert (faults.hits, circuit.status, degrade.health()["shop"]) == (7, "unhealthy", "unhealthy")
    assert mode.outcome(tool).error.retry_after == 30


@pytest.mark.parametrize(("idle", "status"), [(0, "degraded"), (62, "unhealthy")])
def test_it_opens_on_the_failure_rate_in_its_window(mode, any_path, idle, status):
    circuit = Circuit("shop")
    tool, faults = behind(mode, circuit)
    call(mode, tool, 20)
    assert circuit.status == "healthy"
    any_path.clock.advance(idle)
    faults.script = [None, TimeoutError(), TimeoutError()] * 4
    call(mode, tool, 12)
    assert circuit.status == status


@pytest.mark.parametrize("error", [degrade.Rejected("invalid"), ValueError()])
def test_validation_errors_are_no_strikes(mode, any_path, error):
    tool, faults = behind(mode, Circuit("shop"))
    faults.then = error
    assert call(mode, tool, 20) == [type(error)] * 20


def test_retries_stop_when_it_opens_and_the_tools_own_error_is_raised(mode, box):
    tool, faults = behind(mode, Circuit("shop", consecutive=2), retryable(max_attempts=9))
    faults.then = TimeoutError()
    assert (call(mode, tool, 1), faults.hits, len(box.clock.slept)) == ([TimeoutError], 2, 1)
    assert [event.stop for event in box.events if event.stop] == ["circuit"]


def test_an_open_circuit_sends_calls_straight_to_the_fallback(mode, any_path):
    circuit = Circuit("shop")
    tool, faults = behind(mode, circuit, degrade.degrades_to(mode.fn(lambda: "backup")))
    circuit.open(math.inf)
    assert call(mode, tool, 3, lambda: any_path.clock.advance(1000)) == ["backup"] * 3 and faults.hits == 0
    circuit.close()
    assert call(mode, tool, 2) == [None] * 2


def test_one_slow_probe_and_49_callers_degrade_at_once(mode, any_path):
    circuit, probes, degraded, done = Circuit("shop"), Faults(), [], threading.Event()

    def backup():
        degraded.append(1)
        if len(degraded) == 49:
            done.set()

    @guarded(circuit)
    @degrade.degrades_to(mode.fn(backup))
    @mode.fn
    def tool():
        probes()
        return (yield Wait(done))

    circuit.open()
    any_path.clock.advance(30)
    assert mode.together(*[Call(tool)] * 50).count(True) == probes.hits == 1


def test_no_lock_is_held_while_tools_run(mode, any_path):
    arrived, everyone = [], threading.Event()

    @guarded
    @mode.fn
    def tool():
        arrived.append(1)
        if len(arrived) == 10:
            everyone.set()
        return (yield Wait(everyone))

    assert mode.together(*[Call(tool)] * 10) == [True] * 10


@pytest.mark.parametrize(("gap", "calls", "probes"), [(0.01, 1000, 10), (20, 1, 1)])
def test_it_closes_after_min_healthy_seconds_of_good_probes(mode, any_path, gap, calls, probes):
    circuit = Circuit("shop")
    tool, faults = behind(mode, circuit)
    circuit.open()
    any_path.clock.advance(30)
    call(mode, tool, calls, lambda: any_path.clock.advance(gap))
    assert (circuit.status, faults.hits) == ("degraded", probes)
    call(mode, tool, 2, lambda: any_path.clock.advance(max(1, gap)))
    assert circuit.status == "healthy"


def test_under_2_percent_of_calls_reach_a_service_that_is_dead_for_ten_minutes(mode, box):
    degrade.core.world.runtime.world.update(listeners=())
    tool, faults = behind(mode, Circuit("shop"), retryable(first_wait=0))
    faults.then = ConnectionError()
    call(mode, tool, 60_000, lambda: box.clock.advance(0.01))
    assert faults.hits == 5 + 19  # the trip, then one probe each 30 s: 0.04%


def test_a_flapping_service_does_not_flap_the_circuit(mode, box):
    tool, faults = behind(mode, Circuit("shop"))

    def flap():  # down for 4 s, up for 7 s
        box.clock.advance(0.1)
        faults.then = ConnectionError() if box.clock.monotonic() % 11 < 4 else None

    call(mode, tool, 6000, flap)
    states = [event.state for event in box.events if event.name == "circuit_changed"]
    assert states[0] == "open" and "half-open" in states and "closed" not in states


def test_a_result_from_before_a_change_of_state_is_dropped(mode, any_path):
    circuit = Circuit("shop", consecutive=1)

    @guarded(circuit)
    @mode.fn
    def tool():
        circuit.open(), circuit.close()
        raise TimeoutError

    assert call(mode, tool, 2) == [TimeoutError] * 2 and circuit.status != "unhealthy"


@pytest.mark.parametrize(("hint", "slept", "seen"), [(5, [5], None), (3600, [], CircuitOpen)])
def test_a_retry_after_holds_for_all_its_tools(mode, any_path, hint, slept, seen):
    circuit = Circuit("shop")
    (one, faults), (other, _) = behind(mode, circuit), behind(mode, circuit)
    call(mode, other, 2)
    faults.then = RateLimitError(hint)
    call(mode, one, 1)
    assert (call(mode, other, 1), any_path.clock.slept) == ([seen], slept)


def test_another_circuits_refusal_is_no_strike(mode, box):
    down, own = Circuit("down"), Circuit("own", consecutive=1)
    inner, _ = behind(mode, down)
    down.open()
    assert call(mode, guarded(own)(mode.fn(lambda: (yield Call(inner)))), 1) == [CircuitOpen]
    assert own.status == "unknown"


def test_calls_beyond_max_concurrency_are_turned_away(mode, any_path):
    refused, full = [], threading.Event()

    def backup():
        refused.append(1)
        if len(refused) == 3:
            full.set()
        return "full"

    circuit = Circuit("shop", max_concurrency=2)
    tool = guarded(circuit)(degrade.degrades_to(mode.fn(backup))(mode.fn(lambda: (yield Wait(full)))))
    assert sorted(map(str, mode.together(*[Call(tool)] * 5))) == ["True"] * 2 + ["full"] * 3
    assert call(mode, tool, 3) == [True] * 3


def test_a_hung_body_keeps_its_place(box):
    release = threading.Event()
    tool = guarded(Circuit("shop", max_concurrency=1))(degrade.times_out(0.01)(lambda: release.wait(30)))
    assert [type(degrade.outcome(tool).error) for _ in range(2)] == [degrade.AttemptTimeout, CircuitOpen]
    release.set()
    eventually(lambda: degrade.outcome(tool).ok)


def test_a_failing_check_holds_it_open_and_a_passing_one_starts_the_probes(mode, box):
    checks = Faults()
    circuit = Circuit("shop", min_healthy=0, check=HealthCheck(mode.fn(lambda: checks()), fail_threshold=2))
    tool, _ = behind(mode, circuit)

    def status():
        box.run_health_checks()
        return circuit.status

    assert (circuit.status, status()) == ("unknown", "healthy")
    checks.then = ConnectionError()
    assert (status(), status()) == ("healthy", "unhealthy")
    box.clock.advance(1000)
    assert call(mode, tool, 1) == [CircuitOpen]
    checks.then = None
    status()
    assert (call(mode, tool, 1), circuit.status) == ([None], "healthy")


def test_a_check_that_hangs_or_says_false_fails(mode, box):
    for probe in (lambda: False, lambda: (yield Sleep(0.3))):
        circuit = Circuit("shop", check=HealthCheck(mode.fn(probe), timeout=0.02, fail_threshold=1))
        box.run_health_checks()
        assert circuit.status == "unhealthy"


def test_a_url_is_checked_in_the_background_from_first_use_until_the_circuit_is_gone():
    import gc

    def checkers():
        gc.collect()
        return sum(thread.name == "degrade-health" for thread in threading.enumerate())

    with Services() as services:
        circuit = Circuit("web", check=HealthCheck(services.tracking.url + "/orders/42", 0.01, fail_threshold=2))
        assert checkers() == 0
        eventually(lambda circuit=circuit: circuit.status == "healthy")
        services.tracking.fail()
        eventually(lambda circuit=circuit: circuit.status == "unhealthy")
        del circuit
        eventually(lambda: checkers() == 0)


def test_an_open_circuits_first_alternative_runs_once_and_the_rest_still_follows(mode, any_path):
    circuit, first = Circuit("shop"), Faults()
    layers = degrade.degrades_to(mode.fn(lambda: first())), degrade.cached_fallback, degrade.defaults_to("default")
    tool, faults = behind(mode, circuit, *layers)
    call(mode, tool, 2)
    circuit.open(math.inf)
    first.script = [None, TimeoutError(), TimeoutError()]
    assert call(mode, tool, 2) == [None, None]
    any_path.clock.advance(1000)
    assert (call(mode, tool, 1), first.hits, faults.hits) == (["default"], 3, 2)


def test_a_cycle_behind_an_open_circuit_ends(mode, any_path):
    circuit, backup = Circuit("shop"), Faults(then=TimeoutError())
    other = degrade.degrades_to(lambda: tool())(mode.fn(lambda: backup()))
    tool, _ = behind(mode, circuit, degrade.degrades_to(other))
    call(mode, tool, 1)
    circuit.open()
    assert (call(mode, tool, 1), backup.hits) == ([CircuitOpen], 1)


def test_it_opens_with_guarded_above_or_below_other_decorators(mode, box):
    for layers in ((guarded, retryable(first_wait=0)), (retryable(first_wait=0), guarded)):
        tool = degrade.compose(*layers)(mode.fn(lambda: Faults(TimeoutError())()))
        assert call(mode, tool, 3)[-1] is CircuitOpen


def test_a_tool_that_calls_another_of_its_circuit_can_probe_and_has_a_place(mode, any_path):
    circuit = Circuit("shop", min_healthy=0, max_concurrency=1)
    token, _ = behind(mode, circuit)
    order = guarded(circuit)(mode.fn(lambda: (yield Call(token))))
    circuit.open(0)
    assert (call(mode, order, 2), circuit.status) == ([None] * 2, "healthy")


def test_callers_who_hear_of_one_rate_limit_together_make_one_strike(mode, box):
    circuit, arrived, everyone = Circuit("shop"), [], threading.Event()

    @guarded(circuit)
    @mode.fn
    def tool():
        arrived.append(1)
        if len(arrived) == 12:
            everyone.set()
        yield Wait(everyone)
        raise RateLimitError(4)

    mode.together(*[Call(tool)] * 12)
    assert circuit.status == "degraded"
