"""One run of a scenario under one schedule of faults, in a sandbox of its own."""

from __future__ import annotations

import asyncio
import inspect
import sqlite3
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from degrade.core.clock import Clock
from degrade.core.errors import LedgerError, WiringError
from degrade.core.events import Event, Step
from degrade.core.failure import Failure
from degrade.core.frames import CURRENT
from degrade.core.world import runtime
from degrade.ledger.opening import Ledgers
from degrade.ledger.sqlite import SqliteLedger
from degrade.ledger.store import Execute, Ledger
from degrade.pipeline.attempts import Attempts
from degrade.pipeline.call import Call
from degrade.pipeline.tool import Tool
from degrade.testing import audit
from degrade.testing.audit import Problem, Ran
from degrade.testing.box import sandbox
from degrade.testing.faults import Fault, Outage
from degrade.testing.injector import Injector
from degrade.turns.executors import Executor
from degrade.turns.result import TurnResult

T = TypeVar("T")

Point: TypeAlias = tuple[str, int]
"""A tool's name and which of its attempts in the scenario, or a turn's name and which of its steps. From 1."""
Schedule: TypeAlias = Mapping[Point, Fault]
Scenario: TypeAlias = Callable[..., object]


class _MemoryLedger(Ledger):
    """The same SQL with no disk, whose syncs would take most of an exploration's time."""

    begin, has_schema = SqliteLedger.begin, SqliteLedger.has_schema

    def __init__(self, clock: Clock) -> None:
        super().__init__("memory", "memory", create=True)
        self.clock = clock
        self.connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.migrate(self.connection.execute)

    def run(self, work: Callable[[Execute], T]) -> T:
        with self.lock:
            if self.closed:
                raise LedgerError("The rehearsal has ended, and its ledger with it.")
            return work(self.connection.execute)

    def now(self) -> float:
        return self.clock.time()

    def exists(self) -> bool:
        return True

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.connection.close()


class Rehearsal(Injector):
    def __init__(self, scenario: Scenario, schedule: Schedule, hooks: set[str]) -> None:
        """`hooks` is shared by the runs of one scenario: the tools that were seen to run inside a framework's hook."""
        super().__init__()
        self._hooks = hooks
        self.schedule: Schedule = schedule
        self.points: dict[Point, None] = {}
        """Where a fault could have come, in order."""
        self.steps: dict[Point, str] = {}
        """The points that are a model's steps, and where each is in words."""
        self.runs: list[Ran] = []
        self.results: list[TurnResult[Any]] = []
        self.error: Exception | None = None
        self._seen: Counter[str] = Counter()
        self._down: dict[str, Fault] = {}
        self._latest: dict[Attempts, Point] = {}
        self._turns = 0
        self._play(scenario)

    def _play(self, scenario: Scenario) -> None:
        with sandbox() as box, self.installed():
            world = runtime.world
            world.service(Ledgers).opened[None] = _MemoryLedger(box.clock)
            world.update(listeners=(box.events.append, self._hear))  # and not those of a sandbox around this
            try:
                returned = scenario(box) if _takes_the_box(scenario) else scenario()
                if inspect.iscoroutine(returned):
                    returned = _run(returned)
            except Exception as error:
                self.error = error
                return
            finally:
                self._messages = world.settings.messages
        turns = self._turns
        results: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not (turns and len(results) == turns and all(isinstance(each, TurnResult) for each in results)):
            raise WiringError(
                f"The scenario ran {turns} turn(s), and must return the TurnResult of each: one, or a list. "
                "For a streaming turn, iterate it and return its .result."
            )
        self.results = results

    def _hear(self, event: Event) -> None:
        if event.name is Step.TURN_ENDED and event.parent is None:
            self._turns += 1
            self._down.clear()  # an outage ends with its turn, so that the scenario can see deferred jobs through

    def next_fault(self, call: Attempts, upcoming: Tool | None = None) -> Fault | None:
        name = call.tool.name
        if not isinstance(call, Executor):
            self._see_through(call)
            is_wrapper = call.tool.inner is not None or (name in self._hooks and not call.tool.policies)
            if is_wrapper or call.parent.origin is None:  # outside a turn, it is the scenario's set-up
                return None
        if name in self._down:
            return self._down[name]
        self._seen[name] += 1
        point = self._latest[call] = name, self._seen[name]
        self.points[point] = None
        if isinstance(call, Executor):
            self.steps[point] = "before it answers" if upcoming is None else f"before it calls {upcoming.name}"
        if isinstance(fault := self.schedule.get(point), Outage):
            self._down[name] = fault
        return fault

    def _see_through(self, call: Attempts) -> None:
        """A framework's hook runs a tool inside a call of the same name, which has no service of its own to fail."""
        outer = next((frame.call for frame in call.parent.lineage() if frame.call is not None), None)
        if isinstance(outer, Call) and not outer.tool.policies and outer.tool.name == call.tool.name:
            self._hooks.add(call.tool.name)
            if (point := self._latest.pop(outer, None)) is not None:
                self.points.pop(point, None)
                self._seen[call.tool.name] -= 1

    def ran(self, call: Attempts, returned: bool, heard: bool) -> None:
        tool, frame = call.tool, CURRENT.get()
        # A tool that is declared to return nothing can only be there for its effect.
        unmarked = not (tool.is_write or frame.beneath) and tool.parameters.hints["return"] is type(None)
        if isinstance(call, Call) and (tool.claims or (unmarked and tool.inner is None)):
            self.runs.append(Ran(call, frame.request_id if tool.claims else None, returned, heard))

    def problems(self, healthy: Counter[str]) -> tuple[Problem, ...]:
        found = list(audit.repeats(self.runs, healthy))
        if self.error is None:
            found += audit.accounts(self.runs, self.results, self._messages)
        # A fake may assert inside a tool, where the turn takes it for a failure like any other.
        for error in (self.error, *(failure.error for failure in self.failures())):
            if isinstance(error, AssertionError):
                found.append(Problem("check", f"The scenario's check failed: {_detail(error)}"))
            elif error is self.error and error is not None:
                found.append(Problem("unanswered", f"The scenario raised {type(error).__name__}: {_detail(error)}"))
        return tuple(dict.fromkeys(found))

    def failures(self) -> list[Failure]:
        return [failure for result in self.results for failure in result.reported_failures]


def _takes_the_box(scenario: Scenario) -> bool:
    parameters = inspect.signature(scenario).parameters.values()
    return any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def _run(coroutine: Any) -> object:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        coroutine.close()
        raise WiringError("Each run of an async scenario gets an event loop of its own. Call this from a plain def.")
    return asyncio.run(coroutine)


def _detail(error: BaseException) -> str:
    """The message's first line or, for a bare `assert` outside pytest, the source line."""
    return str(error).strip().partition("\n")[0] or traceback.extract_tb(error.__traceback__)[-1].line or ""
