"""A ledger that version 1 wrote. Never regenerate `version1.sql`: if this fails, users' keys would be forgotten."""

import contextlib
import sqlite3
from pathlib import Path

from degrade.ledger.records import JobRecord

SHOP = """
    import dataclasses, datetime, decimal, enum, uuid

    class Speed(enum.Enum):
        FAST = "fast"

    @dataclasses.dataclass
    class Receipt:
        number: int
        amount: decimal.Decimal
        on: datetime.date

    @idempotent(key=("shop", "order"), scope=lambda shop: shop)
    def pay(shop: str, order: int, details: dict) -> Receipt:
        note("pay")
        return Receipt(7, decimal.Decimal("9.90"), datetime.date(2027, 1, 2))

    @idempotent(key="order")
    def refund(order: uuid.UUID) -> None:
        note("refund")
        raise TimeoutError

    @idempotent(key="order")
    @defers(give_up_after=1e10)
    def open_ticket(order: str, due: datetime.date) -> str:
        service()
        note("ticket", order, due.year)
        return "T-1"

    @irreversible
    def send_sms(text: str) -> None:
        note("sms")

    @turn
    def answer(inp: TurnInput) -> str:
        return outcome(send_sms, "hello").source

    if __name__ == "__main__":
        details = {"b": [1, 1.5, True, None], "a": {"订单", b"x"}}
        details[3] = Speed.FAST, Receipt(1, decimal.Decimal(2), None)
        paid = outcome(pay, "north", 42, details)
        print(paid.source, paid.value)
        print(type(outcome(refund, uuid.UUID(int=5)).error).__name__)
        print(outcome(open_ticket, "o-1", datetime.date(2027, 3, 4)).source)
        print(answer(TurnInput("hi", session_id="s", user_id="u", turn_id="t")).value)
"""


def load(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("version1.sql").read_text("utf-8"))


def test_stored_writes_replay_and_a_stored_job_runs(programs):
    load(programs.folder / "old.db")
    programs.use(str(programs.folder / "old.db"))
    programs.write(SHOP, "shop.py")
    programs.run("-m", "degrade", "ledger", "retry", programs.records(JobRecord)[0].id)
    programs.run("-m", "degrade", "worker", "shop", "--drain")
    assert programs.run("shop.py").stdout.splitlines() == [
        "replay Receipt(number=7, amount=Decimal('9.90'), on=datetime.date(2027, 1, 2))",
        "OutcomeUnknown",
        "replay",
        "replay",
    ]
    assert programs.lines() == ["ticket o-1 2027"]
