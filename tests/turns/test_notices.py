"""What the user is owed, by whichever way a result or a write has reached the answer."""

import pytest
from langgraph.errors import GraphInterrupt

import degrade
from degrade import RateLimitError, Rejected, TurnInput, for_model, outcome, turn
from tests.support.ledgers import programs, top_level
from tests.support.modes import Call, Faults
from tests.turns.desk import Desk

__all__ = ["programs"]

HI = TurnInput("hi", user_id="u", session_id="s")
STALE = "10 minutes old"


@pytest.fixture
def carrier():
    return Faults(None, then=ConnectionError())


@pytest.fixture
def track(mode, box, carrier):
    """A tool that has only a stale result."""
    tool = degrade.cached_fallback(max_age=900, shared=True)(mode.fn(lambda: carrier() or "Paris"))
    mode.call(tool)
    box.clock.advance(600)
    return tool


@pytest.mark.parametrize("step", ["partial", "template"])
def test_stale_data_that_is_read_without_a_model(mode, track, step):
    answer = turn(**{step: mode.fn(lambda *given: (yield Call(track)))})(mode.fn(lambda inp: 1 / 0))
    result = mode.call(answer, HI)
    assert result.value == "Paris" and STALE in result.text


def test_stale_data_that_a_note_has_quoted(mode, track):
    desk = Desk(mode)

    @mode.fn
    def text_the_status():
        yield Call(desk.sms, status := (yield Call(track)))
        return status

    def body(inp):
        if inp.attempt == 1:
            yield Call(for_model(text_the_status))
            raise TimeoutError
        return inp.notes[-1]

    result = mode.call(turn(mode.fn(body)), HI)
    assert "Paris" in result.value and STALE in result.notices[0]


def test_stale_data_that_was_streamed_and_then_read_again(mode, track, carrier):
    def body(inp):
        yield (yield Call(track))
        carrier.then = None
        yield Call(track)

    assert STALE in mode.drain(turn(mode.gen(body))(HI), [])[-1]


@pytest.mark.parametrize("nested", [False, True])
def test_stale_data_from_before_a_pause(mode, track, nested):
    steps = [Call(track), Call(Faults(GraphInterrupt()))]

    def body(inp):
        while steps:
            yield steps.pop(0)
        return "It is in Paris."

    answer = inner = turn(mode.fn(body))
    if nested:
        answer = turn(mode.fn(lambda inp: (yield Call(inner, TurnInput("ask"))).value))
    with pytest.raises(GraphInterrupt):
        mode.call(answer, HI)
    resumed, delivered_again = mode.call(answer, HI), mode.call(answer, HI)
    assert resumed.status == "partial" and STALE in resumed.text and not delivered_again.notices


@pytest.mark.parametrize(("fault", "said"), [(None, "was done"), (Rejected("card closed"), "is not available")])
def test_queued_write_whose_job_ends_before_the_turn_does(mode, box, fault, said):
    bank = Faults(RateLimitError(None), fault)

    @degrade.idempotent(key="order")
    @degrade.defers
    @mode.fn
    @top_level
    def refund(order: str) -> None:
        bank()

    def body(inp):
        yield Call(outcome, refund, "A")
        box.run_deferred()

    (notice,) = mode.call(turn(mode.fn(body)), HI).notices
    assert said in notice


def test_next_attempt_hears_of_a_queued_read(mode, box):
    @degrade.defers
    @mode.fn
    @top_level
    def report() -> None:
        raise ConnectionError

    def body(inp):
        if inp.attempt == 1:
            yield Call(outcome, report)
            raise TimeoutError
        return inp.notes

    assert "report is queued" in mode.call(turn(mode.fn(body)), HI).value[-1]


def test_write_that_the_executor_defines_is_known_after_a_crash(programs):
    programs.write("""
    @turn(template="Sorry.")
    def answer(inp):
        @irreversible
        def charge(): note("charged")

        if not os.path.exists("effects"):
            charge()
            die()
        raise ValueError

    print(answer(TurnInput("pay", user_id="u", turn_id="t")).text)
    """)
    programs.run("app.py", status=-9)
    assert "charge” was done" in programs.run("app.py").stdout
