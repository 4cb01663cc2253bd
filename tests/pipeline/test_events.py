import asyncio

import attrs
import pytest

import degrade
from tests.support.modes import Faults


def test_each_step_is_an_event(mode, box, caplog):
    faults = Faults(degrade.RateLimitError(2), ConnectionError())

    @degrade.defaults_to(0)
    @degrade.retryable(max_attempts=2)
    @mode.fn
    def price():
        box.clock.advance(1)
        faults()

    mode.call(price)
    assert [(e.name, e.attempt, e.duration, e.error_type, e.stop, e.source) for e in box.events] == [
        ("call_started", None, None, None, None, None),
        ("attempt_started", 1, None, None, None, None),
        ("attempt_ended", 1, 1, "RateLimitError", None, None),
        ("retry_scheduled", 1, 2, "RateLimitError", None, None),
        ("attempt_started", 2, None, None, None, None),
        ("attempt_ended", 2, 1, "ConnectionError", None, None),
        ("retry_stopped", 2, None, "ConnectionError", "exhausted", None),
        ("fell_back", None, None, "ConnectionError", None, "default"),
        ("call_ended", 2, 4, "ConnectionError", None, "default"),
    ]
    assert {(e.tool, e.call) for e in box.events} == {("price", box.events[0].call)}
    assert [record.name for record in caplog.records] == ["degrade"] * 2
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        box.events[0].tool = "other"


def test_an_observer_hears_tools_that_were_already_running_inline_and_cannot_break_them(mode, any_path):
    tool, heard = degrade.retryable(mode.fn(lambda: 1)), []
    mode.call(tool), mode.call(tool)
    degrade.configure(observers=[lambda event: 1 / 0, heard.append])
    assert mode.call(tool) == 1 and len(heard) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"observers": print},
        {"ledger": 5},
        {"errors": {KeyError: "sometimes"}},
        {"messages": "fr"},
        {"messages": {"nope": "x"}},
        {"messages": {"stale": "{user}"}},
        {"alerter": "not a url"},
        {"owner": "alice"},
        {"owner": asyncio.sleep},
        {"observers": [asyncio.sleep]},
        {"queue": object()},
        {"lease": 0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_bad_settings_are_refused(box, settings):
    with pytest.raises(degrade.WiringError, match="configure"):
        degrade.configure(**settings)


def test_an_observer_does_not_hear_of_its_own_calls_and_cannot_cancel_one(mode, box):
    shipped = []
    ship = degrade.retryable(lambda event: shipped.append(event.tool))

    def cancelled(event):
        raise asyncio.CancelledError

    @degrade.retryable
    @mode.fn
    def price():
        return 1

    degrade.configure(observers=[ship, cancelled])
    assert mode.call(price) == 1 and shipped == ["price"] * 4
