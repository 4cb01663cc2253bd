import threading

import pytest

import degrade
from degrade import FallbackPolicy, TurnInput, turn
from tests.support.modes import Call, Faults, Wait
from tests.turns.desk import Desk, effects

HI = TurnInput("hi", user_id="u", session_id="s")


def test_before_the_first_chunk_the_whole_ladder_applies(mode, box):
    desk, state = Desk(mode), degrade.MemoryState()

    @mode.gen
    def backup(inp):
        inp.history.append("saved")
        yield from ("a", "b")

    @turn(state=state)
    @degrade.degrades_to(backup)
    @mode.gen
    def answer(inp):
        inp.history.append("dropped")
        yield Call(desk.ticket, "A")
        raise TimeoutError

    stream = answer(HI)
    with pytest.raises(degrade.DegradeError, match="Iterate"):
        _ = stream.result
    assert mode.drain(stream, []) == ["a", "b"] and desk.log == ["opened A", "closed A"] * 2
    assert (stream.result.value, stream.result.stage, state.get_state("s")) == ("ab", "alternative", ["saved"])


def test_a_template_is_one_chunk(mode, box):
    stream = turn(template="Sorry.")(mode.gen(lambda inp: (yield Call(Faults(KeyError())))))(HI)
    assert mode.drain(stream, []) == ["Sorry."] and stream.result.stage == "template"


@pytest.mark.parametrize("template", [{"template": "Sorry."}, {}])
def test_after_the_first_chunk_nothing_is_repeated(mode, box, template):
    desk = Desk(mode)

    @turn(**template)
    @mode.gen
    def answer(inp):
        yield "One. "
        yield (yield Call(desk.ticket, "A"))
        yield Call(desk.ticket, "B")
        raise TimeoutError

    stream = answer(HI)
    chunks = mode.drain(stream, [])
    cut = "" if template else "This answer broke off, and is not complete.\n"
    notice = f"\n\n{cut}“create ticket” was done, so there is no need to ask again."
    assert chunks == ["One. ", "T1", *["\n\nSorry."] * len(template), notice]
    assert desk.log == ["opened A", "opened B", "closed B"] and "".join(chunks) == stream.result.text
    assert (stream.result.status, stream.result.attempt_count) == ("degraded" if template else "failed", 1)


def test_the_turns_context_reaches_its_tools_and_not_its_consumer(mode, box):
    who, outside = degrade.retryable(mode.fn(lambda: degrade.current_turn().user_id)), []

    class Consumer(list):
        def append(self, chunk):
            outside.append(degrade.current_turn())
            super().append(chunk)

    @turn(FallbackPolicy(timeout_per_attempt=30))
    @mode.gen
    def answer(inp):
        yield 1
        yield (yield Call(who))

    stream = answer(HI)
    assert mode.drain(stream, Consumer()) == stream.result.value == [1, "u"] and outside == [None, None]


@pytest.mark.parametrize("limit", ["timeout_per_attempt", "deadline"])
def test_a_stream_that_stalls_is_cut_off(mode, box, limit):
    release = threading.Event()

    @turn(FallbackPolicy(**{limit: 0.5}), template="Sorry.")
    @mode.gen
    def answer(inp):
        yield "One."
        yield Wait(release)
        yield "Too late."

    assert mode.drain(answer(HI), []) == ["One.", "\n\nSorry."]
    release.set()


def test_a_consumer_that_stops_early_leaves_nothing_hanging(mode, box):
    desk, closed = Desk(mode), []

    @turn
    @mode.gen
    def answer(inp):
        try:
            yield (yield Call(desk.ticket, "A"))
            yield "more"
        finally:
            closed.append(True)

    stream = answer(HI)
    assert mode.drain(stream, [], limit=1) == ["T1"] and closed
    assert (stream.result.status, effects(stream.result)) == ("partial", ["create_ticket done"])
    degrade.configure(write_wait=0)
    assert mode.drain(answer(HI), []) == ["T1", "more"]  # the turn's record was let go


def test_control_flow_in_mid_stream_rolls_back_to_the_last_chunk(mode, box):
    desk = Desk(mode)

    @turn(template="Sorry.")
    @mode.gen
    def answer(inp):
        yield "One."
        yield Call(desk.ticket, "A")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mode.drain(answer(HI), [])
    assert desk.log == ["opened A", "closed A"]
