import contextvars
import dataclasses
import threading

import httpx
import pydantic
import pytest
from pydantic_ai import RunContext

import degrade
from degrade import TurnInput, cached_fallback, turn
from tests.support.modes import Call, Faults


@dataclasses.dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    x: int


class Query:
    def __init__(self, text):
        self.text = text


class Session(Point):
    def __init__(self, user):
        super().__init__(1)
        self.user = user


class Masked(str):
    def __str__(self):
        return "***"


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl


def cached(mode, value=lambda x: [x], **options):
    faults = Faults()

    @cached_fallback(**options)
    @mode.fn
    def get_price(x=1):
        faults()
        return value(x)

    mode.call(get_price, "warm-up")  # after which an unwatched call takes the inline path
    return get_price, faults


def test_a_stale_value_is_served_with_its_age_until_max_age(mode, any_path):
    tool, faults = cached(mode, max_age=60)
    mode.call(tool)
    faults.then = ConnectionError()
    any_path.clock.advance(30)
    outcome = mode.outcome(tool)
    assert (outcome.source, outcome.value, outcome.age) == ("cache", [1], 30)
    assert "30 seconds old" in outcome.notice and outcome.notice in outcome.text and "[1]" in outcome.text
    any_path.clock.advance(30)
    assert mode.call(tool) == [1]
    any_path.clock.advance(1)
    with pytest.raises(ConnectionError):
        mode.call(tool)


def test_a_rejection_drops_the_value(mode, any_path):
    tool, faults = cached(mode)
    mode.call(tool)
    faults.script = [PermissionError(), ConnectionError()]
    assert [mode.outcome(tool).source for _ in range(2)] == ["failed", "failed"]


def test_a_rejection_drops_the_value_while_somebodys_turn_is_running(mode, box):
    tool, faults = cached(mode)
    mode.call(tool)
    faults.script = [PermissionError(), ConnectionError()]
    turn(lambda inp: contextvars.Context().run(mode.outcome, tool))(TurnInput("hi"))
    assert faults.hits == 3 and not mode.outcome(tool).ok


def test_an_unrecognised_error_opens_the_cache_only_when_asked(mode, box):
    tool, faults = cached(mode, on=KeyError)
    mode.call(tool)
    faults.script = [KeyError(), ConnectionError()]
    assert [mode.outcome(tool).source for _ in range(2)] == ["cache", "failed"]


@pytest.mark.parametrize(
    ("kept", "asked", "same"),
    [
        (1, 1, True),
        (1, 1.0, False),
        (1, True, False),
        ((1,), (True,), False),
        ([1], (1,), False),
        ({"a": 1, "b": [2]}, {"b": [2], "a": 1}, True),
        ({1, 2}, {2, 1}, True),
        (float("nan"), float("nan"), True),
        (Point(1), Point(1), True),
        (Point(1), Point(2), False),
        (Model(x=1), Model(x=1), True),
        (Model(x=1), Point(1), False),
        (Query("a"), Query("a"), False),
        (Session("ann"), Session("ann"), True),
        (Session("ann"), Session("bob"), False),
        (Masked("ann"), Masked("bob"), False),
        (httpx.QueryParams("id=1&id=2"), httpx.QueryParams("id=1&id=3"), False),
        (Page(url="http://127.0.0.1/a"), Page(url="http://127.0.0.1/a"), True),
        (Page(url="http://127.0.0.1/a"), Page(url="http://127.0.0.1/b"), False),
        ([1] * 2000, [1] * 2000, True),
        ([1] * 2000, [1] * 1999 + [True], False),
    ],
)
def test_keys_come_from_bound_arguments(mode, any_path, kept, asked, same):
    tool, faults = cached(mode, lambda x: "value")
    mode.call(tool, kept)
    faults.then = ConnectionError()
    assert mode.outcome(tool, x=asked).ok is same


def test_an_object_that_was_changed_is_another_key(mode, box):
    (tool, faults), query = cached(mode, lambda x: x and "value"), Query("a")
    mode.call(tool, query)
    faults.then = ConnectionError()
    assert mode.outcome(tool, query).ok
    query.text = "b"
    assert not mode.outcome(tool, query).ok


class Row:
    """As an ORM's: equal by its id, which it lacks until it is saved."""

    id = None

    def __eq__(self, other):
        return self.id == other.id

    def __hash__(self):
        return self.id + 1


def test_an_argument_whose_hash_fails_or_changes_does_no_harm(mode, any_path):
    tool, _ = cached(mode, lambda x: "value", maxsize=2)
    row = Row()
    for row.id in (None, 1, 2, 3, 4):
        assert mode.call(tool, row) == "value"


def test_two_instances_differ(mode, any_path):
    class Shop:
        down = False

        @cached_fallback
        @mode.fn
        def stock(self):
            if self.down:
                raise ConnectionError
            return 5

    one, other = Shop(), Shop()
    mode.call(one.stock)
    one.down = other.down = True
    assert (mode.outcome(one.stock).ok, mode.outcome(other.stock).ok) == (True, False)


def test_values_are_snapshots_also_of_local_classes(mode, any_path):
    @dataclasses.dataclass
    class Local:
        items: list

    for build in (lambda x: Point([1]), lambda x: Local([1])):
        tool, faults = cached(mode, build)
        next(iter(vars(mode.call(tool)).values())).append("live")
        faults.then = ConnectionError()
        next(iter(vars(mode.call(tool)).values())).append("served")
        assert mode.call(tool) == build(1)


def test_what_cannot_be_keyed_or_copied_is_not_cached_and_still_returned(mode, any_path):
    lock, values, loop = threading.Lock(), ["old"] * 2, []
    loop.append(loop)
    tool, faults = cached(mode, lambda x: values.pop() if values else lock)
    assert (mode.call(tool), mode.call(tool), mode.call(tool, loop)) == ("old", lock, lock)
    faults.then = ConnectionError()
    assert not mode.outcome(tool).ok and not mode.outcome(tool, loop).ok


def test_mark_writes_the_age_into_the_value(mode, box):
    tool, faults = cached(mode, mark=lambda value, age: [*value, age])
    mode.call(tool)
    faults.then = ConnectionError()
    box.clock.advance(9)
    assert mode.call(tool) == mode.call(tool) == [1, 9]


def test_the_least_recently_used_value_goes_first(mode, box):
    tool, faults = cached(mode, maxsize=2)
    for x in (1, 2, 3):
        mode.call(tool, x)
    faults.then = ConnectionError()
    assert [mode.outcome(tool, x).ok for x in (1, 2, 3)] == [False, True, True]


@pytest.mark.parametrize(
    ("first", "second", "shared", "served"),
    [
        ({"user_id": "alice"}, {"user_id": "bob"}, False, False),
        ({"user_id": "alice"}, {"user_id": "bob"}, True, True),
        ({"user_id": "alice", "session_id": "1"}, {"user_id": "alice", "session_id": "2"}, False, True),
        ({"user_id": "alice", "session_id": "1"}, {"user_id": "bob", "session_id": "1"}, False, False),
        ({"session_id": "1"}, {"session_id": "1"}, False, True),
        ({"user_id": "1"}, {"session_id": "1"}, False, False),
        ({}, {}, False, False),
    ],
)
def test_a_value_goes_only_to_its_owner(mode, box, first, second, shared, served):
    tool, faults = cached(mode, shared=shared)
    answer = turn(mode.fn(lambda inp: (yield Call(degrade.outcome, tool)).ok))
    mode.call(answer, TurnInput("hi", **first))
    faults.then = ConnectionError()
    assert mode.call(answer, TurnInput("hi", **second)).value is served
    assert mode.outcome(tool).ok is shared


def test_outside_a_turn_the_configured_owner_counts(mode, any_path):
    (tool, faults), who = cached(mode), ["alice"]
    degrade.configure(owner=lambda: who[0])
    mode.call(tool)
    faults.then = ConnectionError()
    assert mode.outcome(tool).ok
    who[0] = "bob"
    assert not mode.outcome(tool).ok


def test_scope_names_the_owner_behind_a_framework_context(mode, any_path):
    faults = Faults(None, None, then=ConnectionError())

    @cached_fallback(scope=lambda ctx: ctx.text)
    @mode.fn
    def my_orders(ctx: RunContext[str]):
        faults()
        return ctx.text

    mode.call(my_orders, Query("alice")), mode.call(my_orders, Query(None))
    assert [mode.outcome(my_orders, Query(who)).ok for who in ("alice", "bob", None)] == [True, False, False]


def test_a_result_made_from_stale_data_is_marked_and_not_kept_as_fresh(mode, any_path):
    inner, faults = cached(mode, max_age=60)
    outer = cached_fallback(max_age=60)(mode.fn(lambda: {"price": (yield Call(inner))}))
    mode.call(outer)
    faults.then = ConnectionError()
    any_path.clock.advance(50)
    mode.call(outer)
    outcome = mode.outcome(outer)
    assert (outcome.source, outcome.age) == ("direct", 50) and "get price" in outcome.notice
    any_path.clock.advance(20)
    assert not mode.outcome(outer).ok


def test_owners_that_cannot_be_told_apart_share_nothing(mode, box):
    tool, faults = cached(mode, scope=lambda: threading.Lock())
    mode.call(tool)
    faults.then = ConnectionError()
    assert not mode.outcome(tool).ok
