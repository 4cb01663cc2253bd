import dataclasses
import functools
import threading
import uuid

import pytest

import degrade
from degrade import InvalidKey, TurnInput, WriteConflict, idempotent, request_id, turn
from tests.support.modes import Call


@dataclasses.dataclass
class Order:
    id: int
    amount: int = 10


class SignedOrder(Order):
    def __init__(self, user):
        super().__init__(1)
        self.user = user


class Money:
    def __init__(self, cents):
        self._cents, self._lock = cents, threading.Lock()


def payer(mode, key="order", **options):
    made = []

    @idempotent(key=key, **options)
    @mode.fn
    def pay(order, amount=10, note=""):
        made.append(request_id())
        return len(made)

    return pay, made


def in_turn(mode, tool, *args, **ids):
    answer = turn(mode.fn(lambda inp: (yield Call(degrade.outcome, tool, *args))))
    return mode.call(answer, TurnInput("hi", **ids)).value


def test_a_repeat_replays_with_a_dated_notice(mode, box):
    pay, made = payer(mode)
    mode.call(pay, "1", 10)
    box.clock.advance(500)
    outcome = mode.outcome(pay, amount=10, order="1")
    assert (outcome.source, outcome.value, outcome.attempts, outcome.age, len(made)) == ("replay", 1, 0, 500, 1)
    assert "UTC" in outcome.notice and mode.call(pay, "2") == 2


def test_other_arguments_conflict_unless_ignored(mode, box):
    pay, made = payer(mode, ignore="note")
    mode.call(pay, "1", 10, "first wording")
    assert mode.call(pay, "1", note="other wording") == 1
    for call in (Call(pay, "1", 99), Call(pay, amount=99, order="1")):
        with pytest.raises(WriteConflict, match="different amount"):
            mode.call(call.start)
    assert len(made) == 1


def test_objects_are_compared_by_their_state(mode, box):
    pay, _ = payer(mode)
    assert mode.call(pay, "1", Money(5)) == mode.call(pay, "1", Money(5)) == 1
    assert isinstance(mode.outcome(pay, "1", Money(6)).error, WriteConflict)


def test_keys_are_separate_per_tool_and_shared_by_instances(mode, box):
    class A:
        @idempotent(key="key")
        @mode.fn
        def send(self, key):
            return "A"

    class B:
        @idempotent(key=("self.shop", "key"))
        @mode.fn
        def send(self, key):
            return self.shop

        def __init__(self, shop):
            self.shop = shop

    sources = [mode.outcome(each.send, "1").source for each in (A(), B("x"), B("y"), A(), B("x"))]
    assert sources == ["direct"] * 3 + ["replay"] * 2


def test_two_lambdas_are_two_tools_and_name_pins_one(mode, box):
    assert mode.call(idempotent(key="x")(mode.fn(lambda x: "one")), 1) == "one"
    assert mode.call(idempotent(key="x")(mode.fn(lambda x: "two")), 1) == "two"
    assert mode.call(idempotent(key="x", name="pinned")(mode.fn(lambda x: "old")), 1) == "old"
    assert mode.call(idempotent(key="x", name="pinned")(mode.fn(lambda x, added=0: "new")), 1) == "old"


def test_a_partials_fixed_arguments_count(mode, box):
    send = mode.fn(lambda channel, key: channel)
    sms, mail = (idempotent(key="key")(functools.partial(send, channel)) for channel in ("sms", "mail"))
    assert mode.call(sms, 1) == "sms" and isinstance(mode.outcome(mail, 1).error, WriteConflict)


@pytest.mark.parametrize("key", [None, "", object(), threading.Lock()], ids=lambda key: type(key).__name__)
def test_a_useless_key_is_an_error_before_the_body(mode, box, key):
    pay, made = payer(mode)
    with pytest.raises(InvalidKey):
        mode.call(pay, key)
    assert not made


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (0, 0, True),
        (42, "42", True),
        (uuid.UUID(int=1), str(uuid.UUID(int=1)), True),
        (1, True, False),
        ("a\0b", "a\0c", False),
        ("x" * 10**5 + "a", "x" * 10**5 + "b", False),
        (("a", "b"), ("ab",), False),
        ("\ud800", "\ud800", True),
    ],
    ids=range(8),
)
def test_which_keys_are_the_same(mode, box, first, second, same):
    pay, _ = payer(mode)
    assert (mode.call(pay, first) == mode.call(pay, second)) is same


@pytest.mark.parametrize("key", ["order.id", lambda order: order.id])
def test_a_key_inside_an_argument_leaves_the_rest_to_be_compared(mode, box, key):
    pay, _ = payer(mode, key)
    assert mode.call(pay, Order(1)) == mode.call(pay, Order(1)) == 1
    assert isinstance(mode.outcome(pay, Order(1, 99)).error, WriteConflict)


def test_attributes_that_a_dataclass_does_not_declare_are_compared(mode, box):
    pay = idempotent(key="order.id")(mode.fn(lambda order: None))
    results = [mode.outcome(pay, SignedOrder(user)) for user in ("ann", "ann", "bob")]
    assert results[1].source == "replay" and type(results[2].error) is WriteConflict


def test_attributes_that_are_only_derived_are_not_compared(mode, box):
    @dataclasses.dataclass
    class Stamped:
        id: int

        def __post_init__(self):
            self.nonce = uuid.uuid4()

    pay = idempotent(key="order")(mode.fn(lambda order: None))
    assert [mode.outcome(pay, Stamped(1)).source for _ in range(2)] == ["direct", "replay"]


def test_a_callback_may_normalise_the_key(mode, box):
    pay, _ = payer(mode, lambda order: order.lower())
    assert mode.call(pay, "A1") == mode.call(pay, "a1")


def test_a_body_that_changes_its_argument_still_replays(mode, box):
    @idempotent(key="order.id")
    @mode.fn
    def pay(order):
        return order.pop("id")

    assert [mode.outcome(pay, {"id": 7}).source for _ in range(2)] == ["direct", "replay"]
    with pytest.raises(InvalidKey, match=r"order\.id"):
        mode.call(pay, {})


def test_arguments_nested_too_deeply_are_refused(mode, box):
    pay, made = payer(mode)
    deep, endless = functools.reduce(lambda inner, _: (inner,), range(5000), ()), []
    endless.append(endless)
    for argument in (deep, endless):
        with pytest.raises(InvalidKey, match="100 levels"):
            mode.call(pay, "1", argument)
    assert not made


def test_ttl_frees_the_key_with_a_new_request_id(mode, box):
    pay, made = payer(mode, ttl=60)
    mode.call(pay, "1")
    box.clock.advance(59)
    assert mode.call(pay, "1") == 1
    box.clock.advance(1)
    assert mode.call(pay, "1", 99) == 2 and made[0] != made[1]


@pytest.mark.parametrize(
    ("within", "second", "source"),
    [
        ("turn", {"session_id": "s", "turn_id": "1"}, "replay"),
        ("turn", {"session_id": "s", "turn_id": "2"}, "direct"),
        ("turn", {"session_id": "other", "turn_id": "1"}, "direct"),
        ("session", {"session_id": "s", "turn_id": "2"}, "replay"),
        ("session", {"session_id": "other"}, "direct"),
        (None, {"session_id": "other"}, "replay"),
    ],
)
def test_within_narrows_the_key(mode, box, within, second, source):
    pay, _ = payer(mode, within=within)
    in_turn(mode, pay, "1", user_id="u", session_id="s", turn_id="1")
    outcome = in_turn(mode, pay, "1", user_id="u", **second)
    assert outcome.source == source
    assert (outcome.notice is not None) is (source == "replay" and within != "turn")


def test_within_outside_a_turn_is_an_error(mode, box):
    pay, made = payer(mode, within="session")
    with pytest.raises(degrade.WiringError, match="outside"):
        mode.call(pay, "1")
    assert not made


@pytest.mark.parametrize(("options", "replayed"), [({}, False), ({"shared": True}, True), ({"scope": lambda: 1}, True)])
def test_a_result_goes_only_to_its_owner(mode, box, options, replayed):
    pay, made = payer(mode, **options)
    in_turn(mode, pay, "1", user_id="alice")
    outcome = in_turn(mode, pay, "1", user_id="bob")
    assert (outcome.ok, isinstance(outcome.error, WriteConflict), len(made)) == (replayed, not replayed, 1)


def test_request_id_outside_a_write_is_an_error():
    with pytest.raises(degrade.DegradeError, match="outside a write"):
        request_id()
