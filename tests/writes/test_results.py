import dataclasses
import datetime
import decimal
import enum
import threading
import typing
import uuid
import zoneinfo

import attrs
import pydantic
import pytest

from degrade import AlreadyDone, idempotent
from degrade.ledger import codec


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Ticket:
    id: uuid.UUID
    price: decimal.Decimal
    colour: Colour


@dataclasses.dataclass
class Urgent(Ticket):
    level: int = 1


@attrs.frozen
class Receipt:
    lines: tuple[str, ...]


class Refund(pydantic.BaseModel):
    refund_id: str = pydantic.Field(alias="id")
    at: datetime.datetime


class Secret(pydantic.BaseModel):
    token: pydantic.SecretStr


TICKET = Ticket(uuid.UUID(int=1), decimal.Decimal("1.10"), Colour.RED)
NOW = datetime.datetime(2027, 1, 2, 3, 4, tzinfo=datetime.UTC)


def returning(mode, value, hint):
    runs = []

    def write(key):
        runs.append(key)
        return value

    write.__annotations__ = {} if hint is typing.Any else {"return": hint}
    return idempotent(key="key")(mode.fn(write)), runs


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (None, None),
        (b"\0", typing.Any),
        (1, float),
        (float("inf"), float),
        ({1: [2.0, True]}, typing.Any),
        ((1, "a"), typing.Any),
        ({1, 2}, set[int]),
        (NOW, datetime.datetime),
        (TICKET, Ticket),
        (TICKET, typing.Any),
        ([TICKET], list[Ticket] | None),
        (Urgent(*vars(TICKET).values()), Ticket),
        (Receipt(("a",)), Ticket | Receipt),
        (Refund(id="r", at=NOW), Refund),
        ({"r": Refund(id="r", at=NOW)}, dict[str, Refund]),
        (TICKET, "NotImported"),
    ],
    ids=range(16),
)
def test_a_replay_is_equal_in_value_and_type(mode, box, value, hint):
    write, runs = returning(mode, value, hint)
    mode.call(write, 1)
    replayed = mode.call(write, 1)
    assert (replayed, type(replayed), runs) == (value, type(value), [1])


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (threading.Lock(), typing.Any),
        ({"pair": (1, 2)}, dict),
        (Secret(token="hidden"), Secret),
        (NOW.astimezone(zoneinfo.ZoneInfo("UTC")), datetime.datetime),
        ("x" * (codec.MAX_BYTES + 1), str),
    ],
    ids=range(5),
)
def test_a_result_that_would_change_is_returned_once_and_never_replayed(mode, box, caplog, value, hint):
    write, runs = returning(mode, value, hint)
    assert mode.call(write, 1) is value and "AlreadyDone" in caplog.text
    with pytest.raises(AlreadyDone):
        mode.call(write, 1)
    assert runs == [1]


def test_a_result_that_no_longer_fits_its_type_is_not_replayed(mode, box):
    mode.call(returning(mode, [TICKET], list[Ticket])[0], 1)
    write, runs = returning(mode, [], list[Receipt])
    assert isinstance(mode.outcome(write, 1).error, AlreadyDone) and not runs
