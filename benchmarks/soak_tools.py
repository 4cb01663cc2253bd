"""The unreliable shop that the soak calls, and its tools, sync and async. Its own memory does not grow."""

import asyncio
import functools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import attrs

import degrade
from degrade import TurnInput

LIMIT_SECONDS, HANG_SECONDS = 0.02, 0.04

EXPECTED = (
    ConnectionError,
    TimeoutError,
    degrade.Deferred,
    degrade.Escalated,
    degrade.OutcomeUnknown,
    degrade.ToolExecutionError,
)
"""Any other error ends the soak."""


class Tally:
    """A count for each call number, in memory that is taken up front."""

    def __init__(self, size: int) -> None:
        self.counts = bytearray(b"\0") * size

    def __len__(self) -> int:
        return len(self.counts) - self.counts.count(0)


class Shop:
    def start(self, calls: int, seed: int) -> None:
        self.chance = random.Random(seed).random
        self.reads = self.alerts = 0
        self.charges = {name: Tally(calls + 50) for name in ("sync", "async", "deferred", "ticket", "message")}
        self.finished, self.tries = Tally(calls), Tally(calls)

    def read(self, query: int) -> dict[str, Any]:
        """Has blips, and now and then an outage that opens the circuit."""
        self.reads += 1
        if self.reads % 5000 < 40 or self.chance() < 0.05:
            raise ConnectionError("down")
        return {"query": query, "items": [1, 2, 3]}

    def write(self, book: str, number: int, refused: float = 0.1, lost: float = 0.02) -> int:
        if self.chance() < refused:
            raise degrade.ToolExecutionError("busy", should_retry=True, maybe_applied=False)
        self.charges[book].counts[number] += 1
        if self.chance() < lost:
            raise ConnectionError("the response was lost")
        return number

    def refund(self, number: int) -> int:
        """Refuses up to twice, as more would take a job's backoff past the end of the soak."""
        self.tries.counts[number] += 1
        return self.write("deferred", number, refused=0.4 if self.tries.counts[number] <= 2 else 0, lost=0)

    def hang(self) -> float:
        return HANG_SECONDS if self.chance() < 0.004 else 0

    def applied_twice(self) -> int:
        return sum(count > 1 for book in self.charges.values() for count in book.counts)


SHOP = Shop()
RETRY = degrade.retryable(first_wait=0)


def _backup(query: int) -> dict[str, Any]:
    if SHOP.chance() < 0.5:
        raise ConnectionError("down too")
    return {"query": query}


def _alert(incident: degrade.Incident) -> None:
    SHOP.alerts += 1


def _finished(outcome: degrade.Outcome[int], number: int) -> None:
    SHOP.finished.counts[number] = outcome.ok


def _close_ticket(result: int, number: int) -> None:
    SHOP.charges["ticket"].counts[number] -= 1


EVERY_LAYER = degrade.compose(
    RETRY,
    degrade.guarded(degrade.Circuit("shop", cooldown=0.005, min_healthy=0, probe_share=0.2)),
    degrade.fails_if(lambda value: not value),
    degrade.degrades_to(_backup),
    degrade.cached_fallback(maxsize=200),
    degrade.defaults_to({}),
)
DEFERRED = degrade.compose(degrade.defers(notify=_finished), degrade.idempotent(key="number"))
POLICY = degrade.FallbackPolicy(first_wait=0)


# A worker has to import a deferred tool, so these two cannot be built by `_kit`.
@DEFERRED
def refund(number: int) -> int:
    return SHOP.refund(number)


@DEFERRED
async def arefund(number: int) -> int:
    return SHOP.refund(number)


def _slow(query: int) -> int:
    if seconds := SHOP.hang():
        time.sleep(seconds)
    return query


async def _aslow(query: int) -> int:
    return await asyncio.sleep(SHOP.hang(), query)


@RETRY
def _pages(query: int) -> Iterator[Any]:
    for _ in range(3):
        yield SHOP.read(query)


@RETRY
async def _apages(query: int) -> AsyncIterator[Any]:
    for _ in range(3):
        yield SHOP.read(query)


async def _adrain(query: int) -> list[Any]:
    return [page async for page in _apages(query)]


def _agent_steps(inp: TurnInput, search: Any, ticket: Any, message: Any) -> Iterator[Any]:
    """Yields each tool's result, for an async agent to await. The model fails after the writes, to force rollbacks."""
    number = int(inp.user_message)
    if not inp.skip_tool_calls:
        yield search(number)
        if number % 3 == 0:
            yield ticket(number)
        if number % 15 == 0:
            yield message(number)
    if SHOP.chance() < 0.3:
        raise ConnectionError("the model is down")


@attrs.frozen
class Kit:
    """One of each tool, all sync or all async."""

    bare_read: Callable[..., Any]
    retried: Callable[..., Any]
    layered: Callable[..., Any]
    call: Callable[..., Any]
    limited: Callable[..., Any]
    drain: Callable[..., Any]
    write: Callable[..., Any]
    deferred: Callable[..., Any]
    escalated: Callable[..., Any]
    answer: Callable[..., Any]


def _kit(mode: str) -> Kit:
    awaited = mode == "async"

    def in_mode(body: Callable[[int], Any]) -> Callable[..., Any]:
        async def on_loop(*args: Any, **kwargs: Any) -> Any:
            return body(*args, **kwargs)

        tool = functools.wraps(body)(on_loop) if awaited else body
        tool.__qualname__ += f"_{mode}"  # the ledger tells tools apart by this
        return tool

    @in_mode
    def search(query: int) -> dict[str, Any]:
        return SHOP.read(query)

    @RETRY
    @degrade.idempotent(key="number")
    @in_mode
    def charge(number: int) -> int:
        return SHOP.write(mode, number)

    @degrade.idempotent(key="number", within="session", undo=_close_ticket)
    @in_mode
    def ticket(number: int) -> int:
        return SHOP.write("ticket", number)

    @degrade.irreversible
    @in_mode
    def message(number: int) -> int:
        return SHOP.write("message", number)

    layered = EVERY_LAYER(search)
    box, offered = degrade.Toolbox([layered]), [degrade.for_model(tool) for tool in (layered, ticket, message)]

    def agent(inp: TurnInput) -> str:
        return f"{len(list(_agent_steps(inp, *offered)))} calls"

    async def aagent(inp: TurnInput) -> str:
        return f"{len([await step for step in _agent_steps(inp, *offered)])} calls"

    return Kit(
        bare_read=search,
        retried=RETRY(search),
        layered=layered,
        call=box.acall if awaited else box.call,
        limited=degrade.times_out(LIMIT_SECONDS)(_aslow if awaited else _slow),
        drain=_adrain if awaited else lambda query: list(_pages(query)),
        write=charge,
        deferred=arefund if awaited else refund,
        escalated=degrade.escalates(to=_alert)(search),
        answer=degrade.turn(POLICY, template="Sorry.")(aagent if awaited else agent),
    )


SYNC, ASYNC = _kit("sync"), _kit("async")
