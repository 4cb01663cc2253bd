"""In processes of their own, so that the plugin is found as a user's pytest finds it."""

SUITE = """
import pytest
import degrade

ran = []

@degrade.idempotent(key="key")
def write(key: str) -> str:
    ran.append(key)
    return key

@pytest.mark.parametrize("again", range(2))
def test_a_write_from_another_test_does_not_replay(again):
    assert [degrade.outcome(write, "k").source for _ in range(2)] == ["direct", "replay"]

@pytest.mark.parametrize("again", range(2))
def test_the_fixture_is_a_sandbox(degrade_sandbox, again):
    assert degrade.outcome(write, "k").source == "direct"
    assert degrade_sandbox.events

def test_the_environment_is_obeyed(monkeypatch):
    monkeypatch.setenv("DEGRADE_LEDGER", "named.db")
    write("k")

def test_a_configured_ledger_is_used():
    degrade.configure(ledger="configured.db")
    assert degrade.outcome(write, "k").source == "direct"

def test_and_kept():
    assert degrade.outcome(write, "k").source == "replay"
"""


def test_each_test_gets_a_temporary_ledger_unless_one_is_set(pytester):
    pytester.makepyfile(SUITE)
    pytester.runpytest_subprocess("--disable-plugin-autoload", "-p", "degrade").assert_outcomes(passed=7)
    assert {path.name for path in pytester.path.glob("*.db")} == {"named.db", "configured.db"}
    assert not (pytester.path / ".degrade").exists()


def test_it_loads_by_itself_and_makes_no_ledger_for_a_test_with_no_writes(pytester):
    pytester.makepyfile("def test_nothing(request): assert '_degrade_ledger' in request.fixturenames")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert not list(pytester.path.rglob("ledger.db"))
