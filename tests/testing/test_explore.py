import asyncio
import itertools
import logging
import pickle
from collections import Counter

import pytest

import degrade
from degrade import FallbackPolicy, TurnInput, degrades_to, for_model, idempotent, irreversible, retryable, turn
from degrade.testing import Fail, FaultsFound, Hang, LoseResponse, Outage, explore, replay
from tests.support.modes import Call


def agent(mode, *steps, **options):
    """A scenario whose model calls each step's tool, with the attempt's number as its wording."""

    @turn(**{"template": "Sorry.", **options})
    @mode.fn
    def answer(inp):
        for tool in () if inp.skip_tool_calls else steps:
            yield Call(for_model(tool), f"wording {inp.attempt}")
        return "Done."

    @mode.fn
    def scenario():
        return (yield Call(answer, TurnInput("hi")))

    return scenario


def tool(mode, name, *decorators):
    def body(text: str) -> None: ...

    body.__name__ = body.__qualname__ = name
    return degrade.compose(*decorators)(mode.fn(body))


def findings(scenario, **options):
    with pytest.raises(FaultsFound) as caught:
        explore(scenario, **options)
    return caught.value.exploration.findings


def kinds(found):
    return {problem.kind for finding in found for problem in finding.problems}


def test_every_schedule_that_can_happen_is_run_once(mode):
    """A failed attempt adds a point, and the third failure adds the alternative's."""
    stories = Counter()
    backup = retryable(max_attempts=1)(mode.fn(lambda text: 1))
    lookup = retryable(degrades_to(backup)(mode.fn(lambda text: 1)))
    inner = agent(mode, lookup, lookup)

    @mode.fn
    def scenario(box):
        result = yield Call(inner)
        stories["".join("x" if e.kind else "." for e in box.events if e.name == "attempt_ended" and not e.source)] += 1
        return result

    runs = explore(scenario, faults=5, tool_faults=[Fail()], model_faults=[]).runs
    one_call = [".", "x.", "xx.", "xxx.", "xxxx"]
    expected = {a + b for a, b in itertools.product(one_call, repeat=2) if (a + b).count("x") <= 5}
    assert runs == len(expected)
    assert stories == Counter([*expected, ".."])  # the healthy run is made twice, to see that it is the same


def test_marked_writes_are_cleared(mode):
    sms = tool(mode, "sms", retryable, irreversible, idempotent(key=lambda: "k", ignore="text"))
    ticket = tool(mode, "ticket", retryable, idempotent(key=lambda: "k", ignore="text", undo=lambda _: None))
    assert explore(agent(mode, ticket, sms)).runs > 100


def test_findings_come_shortest_first_and_are_not_made_longer(mode):
    found = findings(agent(mode, tool(mode, "sms", idempotent(key="text"))), faults=3)
    schedules = [list(each.schedule.items()) for each in found]
    assert schedules[0] == [(("answer", 2), Fail())]
    assert found[0].story == ("the model of answer fails before it answers",)
    assert list(map(len, schedules)) == sorted(map(len, schedules)) and len(schedules[-1]) > 1
    assert not any(each[:at] in schedules for each in schedules for at in range(len(each)))


def test_a_fault_that_takes_three_is_not_found_with_two(mode):
    scenario = agent(mode, template=degrade.core.policies.NOTHING)
    explore(scenario, faults=2, model_faults=[Fail()])
    (found,) = findings(scenario, faults=3, model_faults=[Fail()])
    assert kinds([found]) == {"unanswered"}


def test_an_unmarked_write_under_a_template_is_unreported(mode):
    scenario = agent(mode, tool(mode, "sms"), policy=FallbackPolicy(max_attempts=1))
    assert kinds(findings(scenario, faults=1)) == {"unreported"}


def test_a_blanked_notice_is_unreported(mode):
    inner = agent(mode, tool(mode, "sms", irreversible))

    @mode.fn
    def scenario():
        degrade.configure(messages={"unknown": ""})
        return (yield Call(inner))

    assert kinds(findings(scenario, faults=1)) == {"unreported"}


def test_an_alternative_that_runs_as_well_is_a_repeat(mode):
    email = tool(mode, "email", irreversible)
    sms = tool(mode, "sms", degrades_to(email), irreversible(not_applied=ConnectionError))
    assert any("alternative ran as well" in str(each) for each in findings(agent(mode, sms), faults=1))
    explore(agent(mode, tool(mode, "sms", degrades_to(email), irreversible)))


def test_a_further_write_that_the_model_chooses_is_no_repeat(mode):
    lookup, note = retryable(max_attempts=1)(mode.fn(lambda: "ok")), tool(mode, "note", irreversible)

    @turn(template="Sorry.")
    @mode.fn
    def answer(inp):
        yield Call(for_model(note), "looking")
        if (yield Call(for_model(lookup))) != "ok":
            yield Call(for_model(note), "could not look")
        return "Done."

    explore(lambda: answer(TurnInput("hi")))


def test_a_fault_in_a_decorated_undo_is_explored(mode):
    states = set()
    close = retryable(max_attempts=1)(mode.fn(lambda result: "closed"))
    inner = agent(mode, tool(mode, "ticket", idempotent(key=lambda: "k", ignore="text", undo=close)))

    @mode.fn
    def scenario():
        result = yield Call(inner)
        states.update(effect.state for effect in result.effects)
        return result

    explore(scenario)
    assert "undo_failed" in states


def test_set_up_outside_the_turn_gets_no_faults_and_several_turns_do(mode):
    lookup = retryable(max_attempts=1)(mode.fn(lambda text: "ok"))
    inner = agent(mode, lookup)

    @mode.fn
    def scenario():
        yield Call(lookup, "warm up")
        return [(yield Call(inner)), (yield Call(inner))]

    assert explore(scenario, faults=1, tool_faults=[Fail()], model_faults=[]).runs == 3


def test_a_streaming_turn_is_explored(mode):
    sms = tool(mode, "sms", irreversible)

    def scenario_with(**options):
        @turn(**options)
        @mode.gen
        def answer(inp):
            yield Call(for_model(sms), f"wording {inp.attempt}")
            yield "Sent."

        def scenario():
            mode.drain(stream := answer(TurnInput("hi")), [])
            return stream.result

        return scenario

    explore(scenario_with(template="Sorry."))
    assert kinds(findings(scenario_with())) == {"unanswered"}


def test_an_error_out_of_the_scenario_is_no_answer(mode):
    scenario = agent(mode, policy=FallbackPolicy(enable_graceful_degradation=False))
    assert "unanswered: The scenario raised TurnFailed" in str(findings(scenario)[0])


def test_it_is_quiet_and_leaves_no_trace(mode, box, caplog):
    caplog.set_level(logging.DEBUG, "degrade")
    scenario = agent(mode, tool(mode, "sms", irreversible))
    explore(scenario, faults=1)
    assert box.events == [] and not [each for each in caplog.records if each.name == "degrade"]
    replay(scenario, {("answer", 1): Outage()})
    assert "moves down" in caplog.text


def test_the_error_pickles(mode):
    with pytest.raises(FaultsFound) as caught:
        explore(agent(mode, tool(mode, "sms")), faults=1)
    assert pickle.loads(pickle.dumps(caught.value)).exploration == caught.value.exploration


SUITE = """
import httpx
from degrade import *
from degrade.testing import LoseResponse, explore

sent = []

{marker}
{kind}def sms(text: str) -> str:
    sent.append(text)
    return "sent"

@turn(template="Sorry.")
{kind}def answer(inp: TurnInput) -> str:
    return {wait}for_model(sms)("hello")

{kind}def scenario():
    sent.clear()
    result = {wait}answer(TurnInput("hi"))
    assert len(sent) <= 1
    return result

def test_exploring():
    explore(scenario, tool_faults=[LoseResponse(httpx.ReadTimeout)], model_faults=[])
"""


def test_the_printed_test_fails_when_pasted_and_passes_once_mended(mode, pytester):
    import httpx  # noqa: F401  (loaded here, so that the inner runs do not each load and drop it)

    words = {"kind": "async " * mode.is_async, "wait": "await " * mode.is_async}
    broken, mended = (SUITE.format(marker=marker, **words) for marker in ("@retryable", "@irreversible"))
    plugins = "-p", "degrade.testing.plugin", "--disable-plugin-autoload"
    pytester.makepyfile(test_agent=broken)
    (failure,) = pytester.inline_run(*plugins).getfailures()
    printed = failure.longrepr.reprcrash.message.partition("beside the scenario:\n\n")[2]
    assert "LoseResponse(error=ReadTimeout)" in printed

    pytester.makepyfile(test_agent=f"{broken}\n{printed}")
    (failure,) = pytester.inline_run(*plugins, "-k", "test_scenario_check").getfailures()
    assert "FaultsFound: When attempt 1 of sms takes effect" in failure.longrepr.reprcrash.message

    pytester.makepyfile(test_agent=f"{mended}\n{printed}")
    pytester.inline_run(*plugins).assertoutcome(passed=2)


def test_a_scenario_that_fails_with_no_fault_raises_its_own_error(mode):
    sent = []
    inner = agent(mode)

    @mode.fn
    def scenario():
        sent.append(1)
        assert len(sent) == 1
        return (yield Call(inner))

    with pytest.raises(AssertionError, match="fakes afresh") as caught:
        explore(scenario)
    assert not isinstance(caught.value, FaultsFound)


def test_a_bug_that_the_turn_would_cover_for_is_refused(mode):
    with pytest.raises(degrade.WiringError, match="raised KeyError, which looks like a bug") as caught:
        explore(agent(mode, mode.fn(lambda text: {}[text])))
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_assertion_inside_a_fake_is_not_swallowed(mode):
    @mode.fn
    def sms(text):
        assert text == "wording 1", "sent again"

    assert "check failed: sent again" in str(findings(agent(mode, sms), faults=1)[0])


def test_a_scenario_that_differs_from_run_to_run_is_refused(mode):
    scenarios = itertools.cycle([agent(mode), agent(mode, tool(mode, "sms", irreversible))])
    with pytest.raises(degrade.WiringError, match="script its model"):
        explore(lambda: next(scenarios)())


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda scenario: explore(None), "is a function"),
        (lambda scenario: explore(lambda: None), "must return the TurnResult"),
        (lambda scenario: explore(scenario, faults=-1), "from 0 up"),
        (lambda scenario: explore(scenario, tool_faults=[Fail]), "such as Fail"),
        (lambda scenario: explore(scenario, tool_faults=[Fail(OSError())]), "Give its class"),
        (lambda scenario: explore(scenario, max_runs=5), "over 5 schedules"),
        (lambda scenario: replay(scenario, {("smss", 1): Fail()}), "never reached"),
        (lambda scenario: replay(scenario, {("sms", 9): Hang()}), "never reached"),
    ],
)
def test_bad_input_names_the_fix(mode, start, words):
    with pytest.raises(degrade.WiringError, match=words):
        start(agent(mode, tool(mode, "sms", irreversible)))


def test_an_async_scenario_inside_a_running_loop_is_refused():
    async def scenario(): ...

    async def main():
        explore(scenario)

    with pytest.raises(degrade.WiringError, match="plain def"):
        asyncio.run(main())


def test_a_lost_response_can_be_any_error(mode):
    class Gateway(Exception):
        status_code = 502

    scenario = agent(mode, tool(mode, "pay", retryable, idempotent(key=lambda: 1, ignore="text", not_applied=Gateway)))
    explore(scenario, faults=1)
    assert kinds(findings(scenario, faults=1, tool_faults=[LoseResponse(Gateway)])) == {"repeated"}
