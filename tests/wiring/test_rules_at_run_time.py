"""The same cases as mypy checks, run."""

import contextlib
import functools
import sys
import types
from datetime import timedelta

import pytest

import degrade
from degrade import WiringError, degrades_to, escalates, fallback_for, idempotent, irreversible, retryable
from degrade.core.numbers import RANGES, check_numbers
from degrade.pipeline.tool import tool_under
from degrade.wiring.runtime import mistakes_of
from tests.wiring import cases

pytestmark = pytest.mark.usefixtures("degrade_sandbox")

AT_THE_FIRST_CALL = {
    "retry_above_irreversible",
    "retry_below_irreversible",
    "retry_on_irreversible_past_another_decorator",
    "retry_on_irreversible_under_a_framework",
    "deferred_irreversible",
    "read_degrades_to_a_write",
    "alternative_named_for_a_turn_that_never_comes",
}
"""An outer decorator could still mend these."""


@pytest.fixture
def load(monkeypatch):
    """Imports a case, and gives the tools that it made."""

    def module(name, source):
        made = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, made)
        exec(compile(source, f"{name}.py", "exec"), vars(made))
        return made

    def load(case):
        # A framework's decorator hides the function, so the case hands it over on the way up.
        tools = []
        shop = module("shop", (cases.HERE / "shop.txt").read_text())
        shop.seen = lambda fn: tools.append(fn) or fn
        source = case.source
        for top in ("@function_tool\n", "@agent.tool\n", "@tool\n", "@server.tool()\n"):
            source = source.replace(top, f"{top}@seen\n")
        found = [value for name, value in vars(module(case.name, source)).items() if name not in vars(shop)]
        found += [member for each in found if isinstance(each, type) for member in vars(each).values()]
        return [tool for tool in map(tool_under, tools + found) if tool is not None]

    return load


def first_call(tool):
    result = tool.wrapper("1", *["a reason"] * (tool.name == "refund"))
    raise AssertionError(f"it ran, and returned {result!r}")


@pytest.mark.parametrize(
    "case", [case for case in cases.MISTAKES if case.marks("both", "run")], ids=lambda case: case.name
)
def test_mistake_raises_as_early_as_it_is_certain(case, load):
    [(_, message)] = case.marks("both", "run")
    late = case.name in AT_THE_FIRST_CALL
    tools = load(case) if late else None
    with pytest.raises(WiringError) as raised:
        first_call(tools[-1]) if late else load(case)
    assert str(raised.value) == message


@pytest.mark.parametrize("case", cases.VALID, ids=lambda case: case.name)
def test_valid_wiring_is_accepted(case, load):
    assert [mistake for tool in load(case) for mistake in mistakes_of(tool)] == []


def test_a_late_mistake_is_raised_at_every_call_and_the_body_never_runs():
    sent = []
    send = retryable(irreversible(lambda: sent.append(1)))
    for _ in range(2):
        with pytest.raises(WiringError, match="twice"):
            send()
    assert sent == []


def test_an_annotation_that_is_defined_later_is_compared_at_the_first_call(monkeypatch):
    def backup() -> int:
        return 0

    @degrades_to(backup)
    def find() -> "Parcel":  # noqa: F821
        pass

    monkeypatch.setitem(globals(), "Parcel", type("Parcel", (), {}))
    with pytest.raises(WiringError, match="backup returns int, and the tool returns Parcel"):
        find()


def test_an_alternative_whose_wrapper_changes_its_result_is_not_held_to_its_annotation():
    @contextlib.contextmanager
    def spare() -> int:
        yield 1

    @degrades_to(spare)
    def connect() -> str:
        raise ConnectionError

    with connect() as value:
        assert value == 1


def test_a_class_that_was_imported_twice_is_one_type():
    first, second = type("Parcel", (), {}), type("Parcel", (), {})

    def backup() -> first:
        return first()

    @degrades_to(backup)
    def find() -> second:
        raise ConnectionError

    assert isinstance(find(), first)


def test_a_key_function_defined_just_above_is_not_taken_for_a_bare_decorator():
    @functools.cache
    def key(order_id):
        return order_id

    sent = []
    ship = idempotent(key)(lambda order_id: sent.append(order_id))
    ship("1"), ship("1")
    assert sent == ["1"]


def test_an_alert_url_that_apprise_does_not_know_is_refused_at_once():
    with pytest.raises(WiringError, match="Apprise knows") as raised:
        degrade.escalates(to="nonsense://token")(lambda: None)
    assert "nonsense" not in str(raised.value)


def test_an_alert_url_needs_apprise_and_is_never_quoted(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(WiringError, match="`apprise` extra") as raised:
        escalates(to="slack://secret")(lambda: None)
    assert "secret" not in str(raised.value)


def test_fallback_for_returns_the_alternative_itself():
    def backup(order_id):
        pass

    assert fallback_for(retryable(lambda order_id: None))(backup) is backup
    with pytest.raises(WiringError, match="takes functions, and got 'str'"):
        fallback_for(backup)("backup")


@pytest.mark.parametrize("name", RANGES)
def test_no_number_may_be_negative_nan_a_bool_or_text(name):
    check_numbers("owner", **{name: 1})
    for value in (-1, float("nan"), True, "1", timedelta(seconds=-1)):
        with pytest.raises(WiringError, match=f"^owner: {name}=.* makes no sense. Give "):
            check_numbers("owner", **{name: value})


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (0, "first_wait max_retry_wait cooldown min_healthy settle write_wait"),
        (None, "total ttl timeout_per_attempt deadline token_budget max_concurrency"),
        (float("inf"), "max_age give_up_after"),
    ],
)
def test_edge_values_pass_only_where_they_mean_something(value, names):
    passed = set()
    for name in RANGES:
        with contextlib.suppress(WiringError):
            check_numbers("owner", **{name: value})
            passed.add(name)
    assert passed == set(names.split())
