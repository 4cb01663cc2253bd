import pytest

from degrade.core.events import Step
from tests.traces.script import DOWN, Script, limited


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def advice(script, tmp_path):
    def advice(topic):
        data = script.report(tmp_path).data()
        (figures,) = (data["tools"] | data["turns"]).values()
        return next(each for each in figures["advice"] if each["topic"] == topic)

    return advice


def test_the_timeout_is_three_times_the_p95_of_successes(script, advice):
    for n in range(1, 100):
        script.call("track", took=n / 100)
    script.call("track", took=5)
    script.call("track", [DOWN], took=60)
    found = advice("timeout")
    assert (found["code"], found["sample"]) == ("@times_out(2.85)", 100)
    assert found["reason"].endswith("(950 ms). It would have cut off 1 of them.")


def test_a_turn_gets_a_policy(script, advice):
    for n in range(60):
        script.turn(str(n), [DOWN, None], took=6)
    assert advice("timeout")["code"] == "FallbackPolicy(timeout_per_attempt=18)"
    assert advice("attempts")["code"] == "FallbackPolicy(max_attempts=2)"


def test_a_timeout_names_its_traps(script, advice):
    script.emit(Step.WRITE_CHANGED, tool="pay", state="done")
    for _ in range(60):
        script.call("pay", [DOWN | {"error_type": "AttemptTimeout"}, None], took=0.001)
    found = advice("timeout")
    assert found["code"] == "@times_out(0.1)"
    for words in ("raised to 100 ms", "60 more timed out", "unknown outcome"):
        assert words in found["reason"]


@pytest.mark.parametrize(
    ("succeeded_at", "ran_out", "allowed", "expected"),
    [
        ({2: 100, 3: 2}, 98, 3, 2),
        ({2: 3}, 97, 2, 1),
        ({2: 50, 3: 25}, 5, 3, 3),
        ({2: 50, 3: 50}, 40, 3, 4),
        ({2: 1, 3: 1, 4: 90}, 8, 4, 4),
        ({2: 60, 3: 1}, 4, 5, 5),
    ],
    ids=["third is wasted", "none helps", "just right", "one more", "outlasts an outage", "rare ones stay"],
)
def test_attempts_follow_how_often_each_one_succeeded(script, advice, succeeded_at, ran_out, allowed, expected):
    calls = [[DOWN] * (at - 1) + [None] for at, count in succeeded_at.items() for _ in range(count)]
    calls += [[DOWN] * allowed] * ran_out
    for failures in calls:
        script.call("track", failures)
    found = advice("attempts")
    assert found["code"] == f"@retryable(max_attempts={expected})"
    assert found["sample"] == sum(len(failures) - 1 for failures in calls)
    assert f"Attempt 2 succeeded in {succeeded_at[2]} of {len(calls)}" in found["reason"]


def test_waits_follow_the_servers_hints_and_not_our_own(script, advice):
    for hint in [1] * 5 + [2] * 10 + [8] * 5:
        script.call("track", [limited(hint), None])
        script.call("track", [limited(30) | {"error_type": "CircuitOpen"}])
    found = advice("waits")
    assert (found["code"], found["sample"]) == ("@retryable(first_wait=2, max_retry_wait=8)", 20)


def test_hints_too_long_to_wait_for_point_to_deferral(script, advice):
    for _ in range(10):
        script.call("track", [limited(3600)])
    assert advice("waits")["code"] is None
    assert "10 asked for over 30 s, too long to wait: use @defers" in advice("waits")["reason"]
    assert "No retry followed 10 transient failures" in advice("attempts")["reason"]


@pytest.mark.parametrize(("topic", "needed"), [("timeout", 60), ("attempts", 30), ("waits", 10)])
def test_a_small_sample_gets_no_setting(script, advice, topic, needed):
    for _ in range(needed - 1):
        script.call("track", [limited(1), None])
    assert (advice(topic)["code"], advice(topic)["sample"]) == (None, needed - 1)
    assert f"{needed} are needed" in advice(topic)["reason"]
    script.call("track", [limited(1), None])
    assert advice(topic)["code"]
