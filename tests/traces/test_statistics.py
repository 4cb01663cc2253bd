import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from degrade.core.events import Step, Stop
from degrade.traces import statistics
from degrade.traces.reader import Reader, TraceError
from degrade.traces.report import Report
from degrade.traces.series import Activity, Durations
from degrade.traces.statistics import Cause
from tests.traces.script import BUG, CANCELLED, CONFLICT, DOWN, TOO_LONG, Script


@pytest.fixture
def script():
    return Script()


def test_a_tools_figures_match_the_known_truth(script, tmp_path):
    for n in range(1, 71):
        script.call("track", took=n / 100)
    for _ in range(20):
        script.call("track", [DOWN, None], took=0.25)
    for _ in range(4):
        script.call("track", [DOWN, DOWN, None], took=1)
    for _ in range(5):
        script.call("track", [DOWN] * 3, took=2, fallback="cache")
    script.call("track", [BUG], took=9, stop=Stop.FATAL)
    figures = script.report(tmp_path).data()["tools"]["track"]
    assert figures["latency"] == {"count": 100, "p50": 0.5, "p95": 7, "p99": 7, "max": 9}
    assert figures["answered_by"] == {"direct": 94, "cache": 5, "failed": 1}
    assert figures["failures"] == {"transient": 43, "broken": 1}
    assert figures["errors"] == {"ConnectionError": 43, "KeyError": 1}
    assert figures["stops"] == {"exhausted": 5, "fatal": 1}
    assert [(each["tried"], each["succeeded"]) for each in figures["attempts"]] == [
        (100, 70),
        (29, 20),
        (9, 4),
    ]
    assert (figures["retried"], figures["retry_helped"], figures["added_load"]) == (29, 24, 0.38)


def test_a_lower_stage_is_no_retry_of_the_turn(script, tmp_path):
    script.turn("a")
    script.turn("b", [DOWN, None])
    script.turn("c", [BUG], stop=Stop.FATAL, no_tools=None)
    script.turn("d", [DOWN, DOWN], template=False)
    script.call("answer")
    data = script.report(tmp_path).data()
    figures = data["turns"]["answer"]
    assert figures["answered_by"] == {"primary": 2, "no_tools": 1, "failed": 1}
    assert figures["statuses"] == {"success": 2, "degraded": 1, "failed": 1}
    assert (figures["retried"], figures["retry_helped"], figures["added_load"]) == (2, 1, 0.5)
    assert figures["failures"] == {"transient": 4, "broken": 1}
    assert data["tools"]["answer"]["runs"] == 1


def test_control_flow_is_no_failure(script, tmp_path):
    script.call("track", [CANCELLED], stop=Stop.FATAL)
    with script.run(Step.TURN_STARTED, "answer"):
        script.emit(Step.TURN_ENDED, state="failed", duration=1, **CANCELLED)
    data = script.report(tmp_path).data()
    for figures in (data["tools"]["track"], data["turns"]["answer"]):
        assert figures["answered_by"] == {"interrupted": 1}
        assert not (figures["failures"] or figures["stops"] or figures["latency"] or data["failed_turns"])


def test_failed_turns_are_sorted_by_cause(script, tmp_path):
    def clash(on):
        return lambda attempt: script.call("sms", [CONFLICT if attempt == on else None])

    script.turn("fine", [DOWN, None])
    script.turn("fatal", [BUG], stop=Stop.FATAL)
    script.turn("one attempt", [DOWN], template=False)
    script.turn("early conflict", [CONFLICT], stop=Stop.FATAL, body=clash(1))
    script.turn("spent", [DOWN, DOWN])
    script.turn("spent below", [DOWN], body=lambda attempt: script.call("model", [DOWN] * 3))
    script.turn("late", [DOWN, DOWN], stop=Stop.DEADLINE)
    script.turn("long", [DOWN, DOWN], no_tools=TOO_LONG)
    script.turn("conflict", [DOWN, CONFLICT], stop=Stop.FATAL, body=clash(2))
    causes = {each["cause"]: each for each in script.report(tmp_path).data()["failed_turns"]}
    assert {cause: each["examples"] for cause, each in causes.items()} == {
        Cause.NEVER_RETRIED: ["fatal", "one attempt", "early conflict"],
        Cause.USED_UP: ["spent", "spent below"],
        Cause.CUT_SHORT: ["late"],
        Cause.CONTEXT_TOO_LONG: ["long"],
        Cause.WRITE_CONFLICT: ["conflict"],
    }
    assert causes[Cause.NEVER_RETRIED]["endings"] == {"template": 2, "failed": 1}
    assert causes[Cause.NEVER_RETRIED]["errors"] == {"KeyError": 1, "ConnectionError": 1, "WriteConflict": 1}


def test_interleaving_and_rotation_change_nothing(script, tmp_path):
    script.turn("a", [DOWN, CONFLICT], body=lambda n: script.call("sms", [CONFLICT if n == 2 else None]))
    split = len(script.events)
    script.turn("b", [DOWN, DOWN], body=lambda n: script.call("track", [DOWN, None]))
    expected = script.report(tmp_path).data()
    order = sorted(range(len(script.events)), key=lambda n: n if n < split else n - split)
    mixed, paths = [script.events[n] for n in order], []
    for name, script.events in (("old", mixed[:15]), ("new", mixed[15:])):
        paths.append(script.save(tmp_path / name))
    assert Report.read(Reader(paths)).data() == expected


def test_a_turn_whose_start_was_rotated_away_gets_no_invented_cause(script, tmp_path):
    script.turn("a", [DOWN, DOWN])
    del script.events[:3]
    data = script.report(tmp_path).data()
    assert [each["cause"] for each in data["failed_turns"]] == [Cause.UNKNOWN]
    assert not data["tools"]


def test_runs_that_never_end_are_counted_and_not_all_kept(script, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_IN_FLIGHT", 10)
    for n in range(50):
        script.emit(Step.CALL_STARTED, tool="track", call=str(n))
    found = script.report(tmp_path).statistics
    assert (found.unfinished, len(found._runs)) == (50, 10)


def test_endless_names_are_refused(script, tmp_path):
    for n in range(statistics.MAX_NAMES + 1):
        script.emit(Step.CALL_ENDED, tool=f"order {n}")
    with pytest.raises(TraceError, match="more than 5,000 tools"):
        script.report(tmp_path)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(1e-6, 1e5), min_size=1), st.integers(1, 100))
def test_percentiles_are_within_half_a_percent(values, percent):
    durations = Durations()
    for value in values:
        durations.add(value)
    exact = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    assert durations.percentile(percent) == pytest.approx(exact, rel=0.005)


def test_series_stay_small_and_lose_no_count():
    durations, activity = Durations(), Activity()
    for n in range(20_000):
        durations.add(1 + n / 20_000)
        activity.add(n * 7.3, "failed" if n % 10 == 0 else "answered")
    assert (len(durations), len(durations.counts)) == (20_000, 101)
    assert len(activity.slots) <= 1000
    columns = activity.columns(96)
    assert 20 <= len(columns) <= 96
    assert sum((counts for _, counts in columns), Counter()) == {"answered": 18_000, "failed": 2_000}
