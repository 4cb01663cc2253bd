"""What degrade adds across its whole surface, with small and large values, and what importing it costs.

Times are what a call takes beyond the same work with no degrade. Each case is checked before it is timed.
A case passes the same objects every time, so a long string is hashed only once.
Cases are chosen by prefix: `turn`, `cached/result`, `import`.
"""

import argparse
import asyncio
import functools
import itertools
import json
import logging
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

import attrs

import degrade
from benchmarks import timing
from benchmarks.timing import Call, Driver, duration, expect
from degrade import TurnInput

CASE_NS = 150e6
"""A slow case gets fewer rounds, so that a pass over it takes about this long."""
IMPORTS = ("import degrade", "from degrade import retryable, turn", "import pyresilience")


def records(count: int) -> list[dict[str, Any]]:
    """Each is about 100 bytes as JSON."""
    return [
        {"id": at, "status": "shipped", "total": at + 0.5, "items": [{"sku": f"sku-{at:06}", "tags": ["gift", "red"]}]}
        for at in range(count)
    ]


VALUES = {
    "100 B text": "0123456789" * 10,
    "1 MB text": "0123456789" * 100_000,
    "100 B records": records(1),
    "1 MB records": records(10_000),
}
SMALL = VALUES["100 B text"]


@attrs.frozen
class Case:
    call: Call
    bare: Call
    expected: Any
    shown: Callable[[Any], Any] = lambda result: result
    """The part of a result that has to equal `expected`."""


CASES: dict[str, Callable[[Driver], Case]] = {}


def case(name: str, **variants: dict[str, Any]) -> Callable[[Callable[..., Case]], Callable[..., Case]]:
    """Register a case once for each combination of its labelled arguments."""

    def register(build: Callable[..., Case]) -> Callable[..., Case]:
        for labels in itertools.product(*variants.values()):
            chosen = {key: variants[key][label] for key, label in zip(variants, labels, strict=True)}
            CASES["/".join([name, *labels])] = functools.partial(build, **chosen)
        return build

    return register


def tool_of(run: Driver, value: Any = SMALL, argument: Any = "q") -> Callable[..., Any]:
    """A tool that returns `value`, with hints that fit that value and this argument."""

    def search(query, limit: int = 10):
        """Search the catalogue."""
        return value

    async def asearch(query, limit: int = 10):
        """Search the catalogue."""
        return value

    tool = asearch if run.is_async else search
    tool.__name__ = "search"
    for name, example in (("query", argument), ("return", value)):
        tool.__annotations__[name] = str if isinstance(example, str) else list[dict[str, Any]]
    return tool


def protect(tool: Callable[..., Any]) -> Callable[..., Any]:
    return degrade.retryable(degrade.guarded(tool))


def as_text(value: Any) -> Callable[[str], Any]:
    return str if isinstance(value, str) else json.loads


@case("call/retry and circuit")
def _plain(run: Driver) -> Case:
    bare = tool_of(run)
    tool = protect(bare)
    return Case(lambda: tool("q"), lambda: bare("q"), SMALL)


@case(
    "call",
    layer={
        "fails_if": degrade.fails_if(lambda value: not value),
        "defaults_to": degrade.defaults_to(""),
        "escalates": degrade.escalates,
        "times_out with total": degrade.times_out(30, total=60),
        "irreversible": degrade.irreversible,
    },
)
def _layer(run: Driver, layer: Callable[..., Any]) -> Case:
    bare = tool_of(run)
    tool = layer(bare)
    return Case(lambda: tool("q"), lambda: bare("q"), SMALL)


@case("call/times_out, an async body that suspends")
def _suspending(run: Driver) -> Case:
    async def suspend(query: str) -> str:
        return await asyncio.sleep(0, SMALL)

    bare = suspend if run.is_async else tool_of(run)
    tool = degrade.times_out(30)(bare)
    return Case(lambda: tool("q"), lambda: bare("q"), SMALL)


@case("outcome", value={"100 B text": SMALL, "1 MB records": VALUES["1 MB records"]})
def _outcome(run: Driver, value: Any) -> Case:
    bare = tool_of(run, value)
    tool = protect(bare)
    return Case(lambda: degrade.outcome(tool, "q"), lambda: bare("q"), value, lambda outcome: outcome.value)


@case("for_model", value=VALUES)
def _for_model(run: Driver, value: Any) -> Case:
    bare = tool_of(run, value)
    tool = degrade.for_model(protect(bare))
    return Case(lambda: tool("q"), lambda: bare("q"), value, as_text(value))


@case("toolbox/call with JSON argument", argument=VALUES)
def _toolbox(run: Driver, argument: Any) -> Case:
    bare, text = tool_of(run, argument=argument), json.dumps({"query": argument, "limit": 5})
    box = degrade.Toolbox([protect(bare)])
    call = box.acall if run.is_async else box.call
    return Case(lambda: call("search", text), lambda: bare(argument), SMALL, lambda outcome: outcome.text)


def in_mode(run: Driver, work: Call) -> Call:
    """For work that is never awaited itself."""

    async def awaited() -> Any:
        return work()

    return awaited if run.is_async else work


@case("toolbox/schemas of 20 tools")
def _schemas(run: Driver) -> Case:
    tools = [protect(tool_of(run)) for _ in range(20)]
    for at, tool in enumerate(tools):
        tool.__name__ = f"search_{at}"
    box = degrade.Toolbox(tools)
    return Case(in_mode(run, lambda: box.schemas("openai")), in_mode(run, list), 20, len)


@case("method", layer={"retry and circuit": protect, "cached": degrade.cached_fallback})
def _method(run: Driver, layer: Callable[..., Any]) -> Case:
    def search(self: Any, query: str) -> str:
        return SMALL

    async def asearch(self: Any, query: str) -> str:
        return SMALL

    method = asearch if run.is_async else search
    shop = type("Shop", (), {"bare": method, "search": layer(method)})()
    return Case(lambda: shop.search("q"), lambda: shop.bare("q"), SMALL)


def _cached(run: Driver, value: Any = SMALL, argument: Any = "q", down: bool = False) -> Case:
    bare, outage = tool_of(run, value, argument), []

    def search(query: Any) -> Any:
        if outage:
            raise ConnectionError
        return value

    async def asearch(query: Any) -> Any:
        return search(query)

    tool = degrade.cached_fallback(asearch if run.is_async else search)
    run.once(lambda: tool(argument))
    outage.append(True)
    expect(run.once(lambda: tool(argument)), value, "the last good value")
    if not down:
        outage.clear()
    return Case(lambda: tool(argument), lambda: bare(argument), value)


case("cached/result", value=VALUES)(_cached)
case("cached/argument", argument=VALUES)(_cached)
case("cached/served in an outage", value=VALUES)(functools.partial(_cached, down=True))


def _write(run: Driver, value: Any = SMALL, argument: Any = "q", replay: bool = False) -> Case:
    bare = tool_of(run, value, argument)
    tool = degrade.idempotent(key="limit")(bare)
    sources = [run.once(lambda: degrade.outcome(tool, argument, 0)).source for _ in range(2)]
    expect(sources, ["direct", "replay"], "a write and its repeat")
    keys = itertools.repeat(0) if replay else itertools.count(1)
    return Case(lambda: tool(argument, next(keys)), lambda: bare(argument, next(keys)), value)


case("write/result", value=VALUES)(_write)
case("write/argument", argument=VALUES)(_write)
case("replay/result", value=VALUES)(functools.partial(_write, replay=True))
case("replay/argument", argument=VALUES)(functools.partial(_write, replay=True))


class FixedHistory:
    """A session that stays the same length, however often it is timed."""

    def __init__(self, length: int) -> None:
        self.messages = [{"role": "user", "content": f"{at} {SMALL}"} for at in range(length)]
        self.saved: list[Any] = []

    def get_state(self, session_id: str) -> list[Any]:
        return self.messages

    def append(self, session_id: str, messages: list[Any]) -> None:
        self.saved = messages


def agent_of(tool: Callable[..., Any], calls: int) -> Callable[[TurnInput], Any]:
    def agent(inp: TurnInput) -> str:
        inp.history.append({"role": "assistant", "content": "Done."})
        return f"{len([tool(str(at)) for at in range(calls)])} results"

    async def aagent(inp: TurnInput) -> str:
        inp.history.append({"role": "assistant", "content": "Done."})
        return f"{len([await tool(str(at)) for at in range(calls)])} results"

    return aagent if iscoroutinefunction(tool) else agent


CALLS = {"1 call": 1, "200 calls": 200}


@case("turn", calls=CALLS, history={"4 messages": 4, "1,000 messages": 1000})
def _turn(run: Driver, calls: int, history: int = 4, value: Any = SMALL, **options: Any) -> Case:
    bare, state = tool_of(run, value), FixedHistory(history)
    answer = degrade.turn(state=state, **options)(agent_of(degrade.for_model(protect(bare)), calls))
    plain, inp = agent_of(bare, calls), TurnInput("Hello")

    def unprotected() -> Any:
        inp.history.clear()
        return plain(inp)

    return Case(
        lambda: answer(TurnInput("Hello", session_id="s", user_id="u")),
        unprotected,
        ("success", f"{calls} results", 1),
        lambda result: (result.status, result.text, len(state.saved)),
    )


case("turn/1 call", value={name: value for name, value in VALUES.items() if "MB" in name})(
    functools.partial(_turn, calls=1)
)
case("turn/time limit", calls=CALLS)(functools.partial(_turn, policy=degrade.FallbackPolicy(timeout_per_attempt=30)))


@case("turn/with a ledger to read/1 call")
def _turn_with_a_ledger(run: Driver) -> Case:
    degrade.irreversible(lambda: None)()
    return _turn(run, 1)


@case("observer", watched={"call": _plain, "turn of 200 calls": functools.partial(_turn, calls=200)})
def _observed(run: Driver, watched: Callable[[Driver], Case]) -> Case:
    heard: deque[degrade.Event] = deque(maxlen=1)
    degrade.configure(observers=[heard.append])
    found = watched(run)
    return Case(found.call, found.bare, (found.expected, 1), lambda result: (found.shown(result), len(heard)))


@case("decorate", layers={"1 decorator": 1, "5 decorators": 5}, called={"alone": False, "with first call": True})
def _decorate(run: Driver, layers: int, called: bool) -> Case:
    stack = [degrade.retryable, degrade.guarded, degrade.degrades_to(tool_of(run))]
    stack += [degrade.cached_fallback, degrade.defaults_to("")]
    decorate = degrade.compose(*stack[:layers])
    if called:
        return Case(lambda: decorate(tool_of(run))("q"), lambda: tool_of(run)("q"), SMALL)
    return Case(
        in_mode(run, lambda: decorate(tool_of(run))),
        in_mode(run, lambda: tool_of(run)),
        True,
        lambda tool: "3 attempts" in str(degrade.explain(tool)),
    )


def measure(name: str, mode: str, rounds: int) -> float:
    with timing.scratch_ledger(), timing.driver(mode) as run:
        found = CASES[name](run)
        expect(found.shown(run.once(found.call)), found.expected, name)
        rounds = max(2, min(rounds, int(CASE_NS / run.batch(found.call, 1))))
        overhead = run.overheads({name: found.call}, found.bare, rounds)[name]
        expect(found.shown(run.once(found.call)), found.expected, f"{name}, after timing")
        degrade.configure(observers=[])
        return overhead


def import_times(rounds: int) -> dict[str, float]:
    """Each statement's best time in a fresh interpreter, with its bytecode left on disk by the first run."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    best = dict.fromkeys(IMPORTS, float("inf"))
    for _, statement in itertools.product(range(max(3, rounds // 3)), IMPORTS):
        script = f"from time import perf_counter_ns as now; start = now(); {statement}; print(now() - start)"
        best[statement] = min(best[statement], int(subprocess.check_output([sys.executable, "-c", script], env=env)))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help=", ".join([*{name.split("/")[0]: 0 for name in CASES}, "import"]))
    parser.add_argument("-r", "--rounds", type=int, default=50)
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)

    names = [name for name in CASES if timing.selected(name, args.prefixes)]
    imports = timing.selected("import", args.prefixes)
    if not names and not imports:
        parser.error(f"no case starts with {' or '.join(args.prefixes)}")
    if names:
        timing.print_header("Case", "Sync", "Async")
    # Cases change the settings, so they cannot take turns. Two passes, far apart, get past a slow spell instead.
    first = {(name, mode): measure(name, mode, args.rounds) for name in names for mode in timing.MODES}
    for name in names:
        best = [min(first[name, mode], measure(name, mode, args.rounds)) for mode in timing.MODES]
        timing.print_row([name, *map(duration, best)])
    if imports:
        print()
        timing.print_header("In a fresh process", "Time", "Of pyresilience's")
        times = import_times(args.rounds)
        for statement, ns in times.items():
            timing.print_row([f"`{statement}`", duration(ns), f"{ns / times[IMPORTS[-1]]:.2f}x"])


if __name__ == "__main__":
    main()
