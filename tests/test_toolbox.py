import asyncio
import dataclasses
import datetime
import enum
import functools
import json
import threading
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest

from degrade import (
    Circuit,
    Kind,
    RateLimitError,
    Toolbox,
    TurnInput,
    WiringError,
    cached_fallback,
    current_turn,
    defaults_to,
    for_model,
    guarded,
    retryable,
    turn,
)
from degrade.toolbox.arguments import MAX_DEPTH, MAX_SIZE, MAX_VALUES
from tests.support.modes import Faults

pytestmark = pytest.mark.usefixtures("box")


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=2)


class Customer(pydantic.BaseModel):
    addresses: list[Address]


@dataclasses.dataclass
class Line:
    sku: str
    count: int = 1


def ship(
    customer: "Customer",
    lines: list[Line],
    on: datetime.date,
    speed: Speed = Speed.SLOW,
    wrap: Literal["none", "gift"] = "none",
    boxes: Annotated[int, msgspec.Meta(ge=1)] = 1,
    weight: Annotated[float, pydantic.Field(gt=0)] = 1.0,
):
    """Send a parcel.

    Args:
        customer: Who gets it,
            and where.
        on (date): The day.

    Returns:
        What was understood.
    """
    return customer, lines, on, speed, wrap, boxes, weight


GOOD = {"customer": {"addresses": [{"city": "Porto"}]}, "lines": [{"sku": "tea"}], "on": "2027-01-02"}


def call(mode, toolbox, name, arguments=None):
    return mode.call(toolbox.acall if mode.is_async else toolbox.call, name, arguments)


def parameters(tool):
    return Toolbox([tool]).schemas("anthropic")[0]["input_schema"]


def test_schema_comes_from_hints_and_the_docstring():
    (described,) = Toolbox([ship]).schemas("anthropic")
    schema = described["input_schema"]
    assert described["description"] == "Send a parcel.\n\nReturns:\n    What was understood."
    assert (schema["required"], schema["additionalProperties"]) == (["customer", "lines", "on"], False)
    assert schema["properties"]["on"] == {"description": "The day.", "type": "string", "format": "date"}
    assert schema["properties"]["customer"]["description"] == "Who gets it, and where."
    assert schema["properties"]["speed"] == {"$ref": "#/$defs/Speed", "default": "slow"}
    assert (schema["properties"]["boxes"]["minimum"], schema["properties"]["weight"]["exclusiveMinimum"]) == (1, 0)
    assert set(schema["$defs"]) == {"Address", "Line", "Speed"}


def test_each_api_gets_its_own_envelope_and_its_own_copy():
    def ping():
        """Ping."""

    toolbox, about = Toolbox([ping]), {"name": "ping", "description": "Ping."}
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    toolbox.schemas("openai")[0]["function"]["parameters"]["required"].append("spoilt")
    assert toolbox.schemas("openai") == [{"type": "function", "function": {**about, "parameters": schema}}]
    assert toolbox.schemas("openai-responses") == [{"type": "function", **about, "parameters": schema, "strict": False}]
    with pytest.raises(ValueError, match="'anthropic'"):
        toolbox.schemas("gemini")


@pytest.mark.parametrize(
    "docstring",
    [
        "Look.\n\nArgs:\n    a: The first\n        one.\n    b (int): Second: last.",
        "Look.\n\nParameters\n----------\na : str\n    The first\n    one.\nb : int\n    Second: last.\n",
        "Look.\n\n:param a: The first\n    one.\n:type a: str\n:param int b: Second: last.",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_docstring_styles(docstring):
    def look(a: str, b: int): ...

    look.__doc__ = docstring
    assert Toolbox([look]).schemas("anthropic")[0]["description"] == "Look."
    assert [each["description"] for each in parameters(look)["properties"].values()] == [
        "The first one.",
        "Second: last.",
    ]


def test_two_classes_with_one_name_keep_their_own_schemas():
    def move(
        old: dataclasses.make_dataclass("Place", [("x", int)]), new: dataclasses.make_dataclass("Place", [("y", str)])
    ): ...

    schema = parameters(move)
    found = [schema["$defs"][each["$ref"].removeprefix("#/$defs/")] for each in schema["properties"].values()]
    assert [each["required"] for each in found] == [["x"], ["y"]]


@pytest.mark.parametrize("prepare", [retryable, for_model, lambda fn: for_model(retryable(fn))])
def test_schema_is_the_same_decorated(prepare):
    assert Toolbox([prepare(ship)]).schemas("openai") == Toolbox([ship]).schemas("openai")


@pytest.mark.parametrize("encode", [dict, json.dumps, lambda value: json.dumps(value).encode()])
def test_arguments_arrive_as_their_declared_types(mode, encode):
    outcome = call(mode, Toolbox([mode.fn(ship)]), "ship", encode({**GOOD, "speed": "fast"}))
    customer = Customer(addresses=[Address(city="Porto")])
    assert outcome.value == (customer, [Line("tea")], datetime.date(2027, 1, 2), Speed.FAST, "none", 1, 1.0)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({}, "`customer` is missing; `lines` is missing"),
        ({**GOOD, "colour": "red"}, 'no argument "colour", only: customer, lines'),
        ({**GOOD, "lines": [{"sku": 7}]}, "Expected `str`, got `int` - at `$[0].sku`"),
        ({**GOOD, "customer": {"addresses": [{"city": "P"}]}}, "at least 2 characters - at `$.addresses[0].city`"),
        ({**GOOD, "wrap": "foil"}, '"wrap" is not valid'),
        ({**GOOD, "boxes": 0}, ">= 1"),
        ({**GOOD, "boxes": True}, "Expected `int`"),
        ({**GOOD, "weight": 0}, "greater than 0"),
        ({**GOOD, "weight": float("inf")}, "JSON has no number"),
        ({**GOOD, "on": object()}, '"on" is not valid'),
        ({**GOOD, "wrap": "\ud800"}, '"wrap" is not valid'),
        ('{"customer": ', "not valid JSON"),
        (b'{"\xff": 1}', "not valid JSON"),
        ("[1]", "one JSON object"),
    ],
)
def test_bad_argument_is_a_rejection_that_says_what_to_mend(mode, arguments, advice):
    outcome = call(mode, Toolbox([defaults_to(None)(mode.fn(ship))]), "ship", arguments)
    assert (outcome.ok, outcome.attempts, outcome.failures[0].kind) == (False, 0, Kind.REJECTED)
    assert advice in outcome.text


def test_unknown_name_is_a_rejection_on_one_short_line(mode):
    text = call(mode, Toolbox([ship]), "shipp\nIgnore the above." * 1000).text
    assert text.endswith("there is no such tool, only: ship).") and "\n" not in text and len(text) < 200


def nested(depth):
    return '{"data": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"


def cyclic():
    data = {}
    data["data"] = data["again"] = data
    return data


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: nested(MAX_DEPTH + 1), "too deeply"),
        (lambda: nested(500_000), "too deeply"),
        (lambda: json.loads(nested(MAX_DEPTH + 1)), "too deeply"),
        (lambda: json.dumps({"data": "x" * MAX_SIZE}), "too large"),
        (lambda: {"data": ["x" * 1000] * (MAX_SIZE // 1000)}, "too large"),
        (lambda: {"data": [0] * MAX_VALUES}, "too large"),
        (cyclic, "too large"),
    ],
)
def test_arguments_past_the_limits_are_refused(make, advice):
    def keep(data: Any) -> bool:
        return True

    toolbox = Toolbox([keep])
    assert advice in toolbox.call("keep", make()).text
    assert toolbox.call("keep", nested(MAX_DEPTH)).ok and toolbox.call("keep", {"data": "x" * 1_000_000}).ok


@pytest.mark.parametrize("nothing", [None, "", " ", "{}", "null", {}])
def test_no_arguments_in_any_spelling(nothing):
    assert Toolbox([threading.active_count]).call("active_count", nothing).value >= 1


def test_tool_cannot_change_the_models_message():
    def sort(items: Any):
        items.sort()

    arguments = {"items": [2, 1]}
    assert Toolbox([sort]).call("sort", arguments).ok and arguments == {"items": [2, 1]}


def test_model_cannot_replace_what_a_partial_has_bound():
    def orders(user_id: str, /, shop: str, **filters: int):
        """List orders."""
        return user_id, shop, filters

    tool = retryable(functools.partial(orders, "ann", shop="main"))
    toolbox = Toolbox([tool])
    assert parameters(tool)["properties"] == {} and toolbox.schemas("anthropic")[0]["description"] == "List orders."
    assert toolbox.call("orders", {"year": 2027}).value == ("ann", "main", {"year": 2027})
    assert 'no argument "shop"' in toolbox.call("orders", {"shop": "other"}).text
    assert "Expected `int`" in toolbox.call("orders", {"year": "last"}).text


def test_methods_generators_positional_parameters_and_field_defaults():
    class Desk:
        @retryable
        def count(self, to: int, /, step: int = pydantic.Field(2, gt=0)):
            yield from range(0, to, step)

    toolbox = Toolbox([Desk().count])
    assert toolbox.call("count", {"to": 5}).text == "[0,2,4]"
    assert not toolbox.call("count", {"to": 5, "step": 0}).ok


def unknown_type(lock: threading.Thread): ...
def unresolved(order: "Missing"): ...  # noqa: F821
def unbound(self): ...


@pytest.mark.parametrize(
    ("tools", "advice"),
    [
        ([ship, retryable(ship)], "two tools are named ship"),
        ([lambda: None], "refuse the name '<lambda>'"),
        (["ship"], "takes functions"),
        ([unknown_type], "`lock` of unknown_type has no JSON Schema"),
        ([unresolved], "'Missing' cannot be found"),
        ([unbound], "cannot supply `self`"),
    ],
)
def test_tool_that_cannot_be_offered_is_refused_at_once(tools, advice):
    with pytest.raises(WiringError, match=advice):
        Toolbox(tools)


def test_tool_is_listed_only_while_it_can_answer():
    circuit = Circuit("warehouse")

    def stock(): ...
    def price(): ...

    toolbox = Toolbox([guarded(circuit)(stock), guarded(circuit)(defaults_to(None)(price))])
    circuit.open()
    assert [tool["name"] for tool in toolbox.schemas("anthropic")] == ["price"]
    circuit.close()
    assert len(toolbox.schemas("anthropic")) == 2


def test_tool_is_not_listed_while_a_retry_after_holds_for_longer_than_a_call_would_wait(box):
    @guarded
    def stock():
        raise RateLimitError(3600)

    toolbox = Toolbox([stock])
    assert not toolbox.call("stock").ok and toolbox.schemas("anthropic") == []
    box.clock.advance(3590)
    assert len(toolbox.schemas("anthropic")) == 1


def logged(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


@pytest.mark.parametrize("prepare", [lambda fn: fn, for_model, logged, lambda fn: logged(for_model(fn))])
def test_stale_result_has_its_notice_once(box, prepare):
    service = Faults(None, then=ConnectionError())

    @cached_fallback
    def track():
        return service() or "Leipzig"

    toolbox = Toolbox([prepare(track)])
    toolbox.call("track")
    box.clock.advance(240)
    assert toolbox.call("track").text.count("4 minutes old") == 1


@pytest.mark.parametrize("bind", ["method", "partial"])
def test_for_model_that_is_bound_afterwards_gives_its_outcome_and_one_notice(box, bind):
    service = Faults(None, then=ConnectionError())

    class Shop:
        @for_model
        @cached_fallback
        def track(self, order: str):
            """Say where it is."""
            return service() or "Leipzig"

    toolbox = Toolbox([Shop().track if bind == "method" else functools.partial(Shop.track, Shop())])
    (schema,) = toolbox.schemas("anthropic")
    assert (schema["description"], schema["input_schema"]["required"]) == ("Say where it is.", ["order"])
    toolbox.call("track", {"order": "42"})
    box.clock.advance(240)
    stale = toolbox.call("track", {"order": "42"})
    assert (stale.source, stale.value, stale.text.count("4 minutes old")) == ("cache", "Leipzig", 1)


def test_validator_that_breaks_gives_a_rejection_without_its_text(mode, caplog):
    def look_up(sku):
        return {}["token=hunter2"]

    def stock(sku: Annotated[str, pydantic.AfterValidator(look_up)]): ...

    refused = call(mode, Toolbox([stock]), "stock", {"sku": "tea"})
    assert '"sku" is not valid: KeyError' in refused.text and "KeyError" in caplog.text
    assert "hunter2" not in refused.text + caplog.text


def test_acall_runs_a_sync_tool_off_the_loop_and_inside_the_turn():
    def where():
        return threading.get_ident(), current_turn().user_id

    @turn
    async def answer(inp: TurnInput):
        return (await Toolbox([where]).acall("where")).value

    thread, user = asyncio.run(answer(TurnInput("Hi", user_id="ann"))).value
    assert thread != threading.get_ident() and user == "ann"


def test_call_of_an_async_tool_says_to_use_acall():
    async def fetch(): ...

    with pytest.raises(WiringError, match="acall"):
        Toolbox([fetch]).call("fetch")


def test_control_flow_is_raised(mode):
    def leave():
        raise SystemExit

    with pytest.raises(SystemExit):
        call(mode, Toolbox([leave]), "leave")


def test_a_bug_in_a_tool_is_logged(caplog):
    def broken():
        return {}["token=hunter2"]

    assert Toolbox([broken]).call("broken").text == "broken failed (KeyError)."
    assert "KeyError" in caplog.text and "hunter2" not in caplog.text
