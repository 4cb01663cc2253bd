"""Random stacks under random faults."""

import collections

from hypothesis import given, settings
from hypothesis import strategies as st

import degrade
from degrade.core.world import runtime
from degrade.testing import sandbox
from tests.support.modes import Call, Mode

ERRORS = {
    "refused": ConnectionError,
    "bug": KeyError,
    "limited": lambda: degrade.RateLimitError(2),
    "throttled": lambda: degrade.RateLimitError(3600),
    "rejected": lambda: degrade.Rejected("no"),
}
FAULTS = st.lists(st.sampled_from([None, "lost", "bad value", *ERRORS]), max_size=12)
COMMON = ["retry", "guard", "timeout", "fails_if", "alternative", "escalate", "defer"]
WAYS_OUT = ["none", "dedupes", "confirm"]


@st.composite
def stacks(draw):
    way_out = draw(st.sampled_from([None, *WAYS_OUT]))
    names = draw(st.lists(st.sampled_from(COMMON + ([] if way_out else ["cache", "default"])), unique=True))
    names += ["write"] if way_out else []
    return way_out, names, draw(st.permutations(names))


def play(mode, way_out, names, faults, keys, inline=False):
    """Call the tool once for each key. Returns all that a caller and the services could see."""
    script, effects, requests = list(faults), collections.Counter(), {}

    def service(name):
        def body(key: int) -> str:
            fault = script.pop(0) if script else None
            if fault in ERRORS:
                raise ERRORS[fault]()
            request = way_out and degrade.request_id()
            if not (way_out == "dedupes" and request in requests):
                effects[key] += 1
            requests[request] = name
            if fault == "lost":
                raise TimeoutError
            return "bad" if fault == "bad value" else name

        body.__name__ = body.__qualname__ = name
        return mode.fn(body)

    confirm = (lambda: requests.get(degrade.request_id())) if way_out == "confirm" else None
    write = degrade.idempotent(key="key", downstream_dedupes=way_out == "dedupes", confirm=confirm, settle=5)
    layers = {
        "retry": degrade.retryable(first_wait=0),
        "guard": degrade.guarded(degrade.Circuit("service", consecutive=3)),
        "timeout": degrade.times_out(60),
        "fails_if": degrade.fails_if(lambda value: value == "bad"),
        "alternative": degrade.degrades_to(write(service("backup")) if way_out else service("backup")),
        "cache": degrade.cached_fallback,
        "defer": degrade.defers,
        "escalate": degrade.escalates(to=lambda incident: None),
        "default": degrade.defaults_to("default"),
        "write": write,
    }
    tool = degrade.compose(*(layers[name] for name in names))(service("primary"))
    seen = []
    with sandbox() as box:
        if inline:
            runtime.world.update(listeners=())
        for key in keys:
            before = effects[key]
            outcome = (
                mode.outcome(mode.fn(lambda key=key: (yield Call(tool, key)))) if inline else mode.outcome(tool, key)
            )
            fresh = outcome.value in ("primary", "bad") and (effects[key] > before or way_out)
            assert not outcome.ok or fresh or outcome.notice, "a degraded answer is not marked"
            assert inline or not outcome.ok or (outcome.source == "direct") is (outcome.notice is None)
            assert not (way_out and outcome.ok) or effects[key] == 1, "a write was reported and not made"
            assert not (way_out and effects[key] > before) or outcome.ok or outcome.notice, "a write was not told of"
            seen.append((outcome.value, type(outcome.error)))
            box.clock.advance(3)
        for _ in range(2):
            box.clock.advance(3600)
            box.run_deferred()
    assert not way_out or max(effects.values(), default=0) <= 1, "a write was repeated"
    return seen, effects, script


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(stacks(), FAULTS, st.lists(st.integers(0, 2), min_size=1, max_size=6))
def test_no_write_twice_every_answer_marked_and_neither_order_nor_mode_matters(stack, faults, keys):
    way_out, names, shuffled = stack
    expected = play(Mode(False), way_out, names, faults, keys)
    assert play(Mode(True), way_out, shuffled, faults, keys) == expected
    assert play(Mode(len(faults) % 2 == 0), way_out, shuffled, faults, keys, inline=True) == expected
