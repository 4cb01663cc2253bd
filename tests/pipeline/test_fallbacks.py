import logging

import pytest

import degrade
from degrade import Rejected, cached_fallback, defaults_to, degrades_to, escalates, fails_if, retryable
from tests.support.modes import Call, Faults

SECRET = "sk-" + "live-4242"


class Quota(Exception):
    pass


def failing(mode, error, log=None, name="tool"):
    def tool(x, y=2):
        if log is not None:
            log.append(name)
        raise error

    tool.__name__ = name
    return mode.fn(tool)


def test_alternatives_go_top_to_bottom_each_once(mode, any_path):
    log = []
    second, third = failing(mode, ConnectionError(), log, "second"), mode.fn(lambda y, x: (x, y))
    tool = degrades_to(second)(retryable(degrades_to(third)(failing(mode, ConnectionError(), log, "first"))))
    assert mode.call(tool, 1) == (1, 2)
    outcome = mode.outcome(tool, 1)
    assert log == ["first", "first", "first", "second"] * 2
    assert (outcome.source, outcome.attempts, len(outcome.failures)) == ("alternative", 3, 4)
    assert "backup" in outcome.notice


def test_with_no_alternative_left_the_tools_own_error_is_raised(mode, any_path):
    tool = degrades_to(failing(mode, KeyError(), name="backup"))(failing(mode, TimeoutError()))
    with pytest.raises(TimeoutError) as caught:
        mode.call(tool, 1)
    assert "backup raised KeyError" in caught.value.__notes__[0]


def test_map_args_names_any_subset_with_defaults_applied(mode, box):
    backup = mode.fn(lambda reference, /: reference)
    tool = degrades_to(backup, map_args=lambda y: {"reference": y})(failing(mode, TimeoutError()))
    assert mode.call(tool, 1) == 2


def test_a_sync_alternative_serves_either_kind(mode, box):
    assert mode.call(degrades_to(lambda x, y: x + y)(failing(mode, TimeoutError())), 1) == 3


def test_star_arguments_reach_the_alternative(mode, box):
    @degrades_to(mode.fn(lambda first, *rest, flag, **more: (first, rest, flag, more)))
    @mode.fn
    def tool(first, *rest, flag=True, **more):
        raise TimeoutError

    assert mode.call(tool, 1, 2, 3, z=4) == (1, (2, 3), True, {"z": 4})


def test_a_method_degrades_to_a_sibling_with_the_same_self(mode, box):
    class Shop:
        @mode.fn
        def backup(self, x):
            return self, x

        @degrades_to(backup)
        @mode.fn
        def track(self, x):
            raise TimeoutError

        @degrades_to(mode.fn(lambda x: x))
        @mode.fn
        def other(self, x):
            raise TimeoutError

    shop = Shop()
    assert mode.call(shop.track, 1) == mode.outcome(shop.track, x=1).value == (shop, 1)
    assert mode.call(shop.other, 1) == 1


def test_a_cycle_tries_each_once(mode, any_path):
    log = []
    a = degrades_to(lambda x, y: b(x, y))(failing(mode, TimeoutError(), log, "a"))
    b = degrades_to(a)(failing(mode, ConnectionError(), log, "b"))
    for _ in range(2):
        with pytest.raises(TimeoutError):
            mode.call(a, 1)
    assert log == ["a", "b"] * 2


def test_a_strategy_may_call_the_tool_again_with_other_arguments(mode, box):
    seen = []

    @degrades_to(lambda size: search(size - 1))
    @mode.fn
    def search(size):
        seen.append(size)
        if size != 1:
            raise TimeoutError
        return "small"

    assert mode.call(search, 2) == "small"
    assert not mode.outcome(search, 9).ok and seen == [2, 1, 9, 8]


@pytest.mark.parametrize(
    ("error", "alternative", "cache", "escalation", "default"),
    [
        (TimeoutError(), True, True, True, True),
        (Quota(), True, True, True, True),
        (KeyError(), True, False, True, True),
        (Rejected("no"), False, False, False, False),
        (PermissionError(), False, False, False, False),
    ],
)
def test_each_kind_reaches_its_layers(mode, box, error, alternative, cache, escalation, default):
    degrade.configure(errors={Quota: degrade.Kind.UNAVAILABLE})

    def taken(decorator):
        faults = Faults(None, error)
        tool = decorator(mode.fn(lambda: faults()))
        mode.call(tool)
        return mode.outcome(tool).source != "failed"

    layers = degrades_to(lambda: 0), cached_fallback, escalates, defaults_to(0)
    assert [taken(layer) for layer in layers] == [alternative, cache, escalation, default]


def test_a_default_is_a_copy_and_comes_after_the_alert(mode, box):
    alerts = []
    tool = defaults_to({"items": []})(escalates(to=alerts.append)(failing(mode, TimeoutError())))
    mode.call(tool, 1)["items"].append("changed")
    outcome = mode.outcome(tool, 1)
    assert (outcome.ok, outcome.value, outcome.source, len(alerts)) == (True, {"items": []}, "default", 1)
    assert "default" in outcome.notice and "alerted" in outcome.notice


def test_the_user_hears_of_an_alert_only_if_there_is_an_alerter(mode, box, caplog):
    outcome = mode.outcome(escalates(failing(mode, TimeoutError())), 1)
    assert outcome.source == "escalated" and outcome.error.incident_id and "alerted" not in outcome.notice
    assert isinstance(outcome.error.__cause__, TimeoutError)
    assert [record.levelno for record in caplog.records].count(logging.CRITICAL) == 1


def test_a_refused_value_is_a_failure_and_is_not_kept(mode, box):
    values = [{"isError": True}] * 4 + [{"ok": 1}, {"isError": True}, {"isError": True}]
    body = mode.fn(lambda: values.pop(0))
    tool = cached_fallback(retryable(max_attempts=2)(fails_if(lambda value: value.get("isError"))(body)))
    with pytest.raises(degrade.ResultRefused) as caught:
        mode.call(tool)
    assert caught.value.value == {"isError": True}
    assert [(o.source, o.value) for o in (mode.outcome(tool) for _ in range(3))] == [
        ("failed", None),
        ("direct", {"ok": 1}),
        ("cache", {"ok": 1}),
    ]


def test_an_alternatives_value_is_held_to_fails_if_too(mode, box):
    tool = degrades_to(lambda: "")(degrades_to(lambda: "good")(fails_if(lambda text: not text)(mode.fn(lambda: ""))))
    assert mode.call(tool) == "good"


def test_a_bug_that_a_fallback_covers_is_logged_with_its_frames(mode, box, caplog):
    mode.call(defaults_to(0)(failing(mode, KeyError(SECRET))), 1)
    (record,) = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert "KeyError" in record.message and "test_fallbacks.py" in record.message and SECRET not in caplog.text


@pytest.mark.parametrize("error", [ConnectionError(SECRET), ValueError(SECRET)])
def test_secrets_stay_out_of_everything(mode, box, caplog, error):
    caplog.set_level(logging.DEBUG)
    alerts, notes = [], []
    degrade.configure(alerter=alerts.append)
    read = escalates(retryable(degrades_to(failing(mode, error))(failing(mode, error))))
    write = escalates(degrade.idempotent(key="y")(failing(mode, error, name="write")))

    @degrade.turn(template="Sorry")
    @mode.fn
    def answer(inp):
        notes.append(inp.notes)
        for tool in (read, write):
            notes.append((yield Call(degrade.for_model(tool), SECRET)))
        raise error

    result = mode.call(answer, degrade.TurnInput("hi"))
    assert alerts and "write" in result.text
    assert SECRET not in repr([caplog.text, box.events, alerts, notes, result, result.text])
    assert not any(SECRET.encode() in open(box.ledger + end, "rb").read() for end in ("", "-wal"))  # noqa: SIM115


def test_our_own_messages_are_shown_to_the_model(mode, box):
    text = mode.call(degrade.for_model(failing(mode, Rejected("There is no order 9."))), 1)
    assert text == "tool refused this request (There is no order 9.)."


def test_sentences_can_be_replaced(mode, box):
    tool = defaults_to(0)(failing(mode, TimeoutError(), name="get_price"))
    degrade.configure(messages="zh")
    assert mode.outcome(tool, 1).text == "[请告知用户：“get price”暂时不可用，已使用默认值。]\n0"
    degrade.configure(messages={"default": "No {tool}!"})
    assert mode.outcome(tool, 1).notice == "No get price!"


def test_a_tool_called_again_and_again_by_an_alternative_keeps_its_own_fallback(mode, box):
    one = degrades_to(mode.fn(lambda x, y: x))(failing(mode, TimeoutError()))
    by_item = mode.fn(lambda x, y: [(yield Call(one, 1)), (yield Call(one, 2)), (yield Call(one, 2))])
    assert mode.call(degrades_to(by_item)(failing(mode, TimeoutError())), 0) == [1, 2, 2]


def test_a_tool_that_two_alternatives_lead_to_is_tried_once(mode, box):
    log = []
    last = degrades_to(lambda x, y: 1 / 0)(failing(mode, TimeoutError(), log))
    middle = degrades_to(last)(failing(mode, TimeoutError()))
    assert not mode.outcome(degrades_to(middle)(degrades_to(last)(failing(mode, TimeoutError()))), 1).ok
    assert log == ["tool"]


def test_an_iterator_goes_to_the_alternative_if_the_body_never_ran(mode, box):
    circuit = degrade.Circuit("upload")
    circuit.open()
    backup = mode.fn(lambda rows: list(rows))
    upload = degrade.guarded(circuit)(degrade.degrades_to(backup)(mode.fn(lambda rows: None)))
    assert mode.call(upload, iter([1, 2])) == [1, 2]
