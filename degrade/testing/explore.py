"""`explore`: run a scenario under every schedule of up to N faults.

A fault changes the calls that follow it, so schedules cannot be listed beforehand. Each run notes the points that
it passes, and its successors each add one fault at a point after its last. Up to that point a successor runs as
its parent did, so every schedule that can happen is run once, and no other is.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from degrade.core.errors import Conclusive, Escalated, ToolExecutionError, WiringError
from degrade.core.failure import Kind
from degrade.core.world import log
from degrade.testing import audit
from degrade.testing.faults import Fail, Fault, Hang, LoseResponse, Outage, RateLimit
from degrade.testing.findings import Exploration, FaultsFound, Finding, as_test
from degrade.testing.rehearsal import Rehearsal, Scenario, Schedule

TOOL_FAULTS: tuple[Fault, ...] = (Fail(), LoseResponse(), Hang(applied=True), RateLimit(), Outage())
MODEL_FAULTS: tuple[Fault, ...] = (Fail(), Outage())


def explore(
    scenario: Scenario,
    /,
    *,
    faults: int = 2,
    tool_faults: Iterable[Fault] = TOOL_FAULTS,
    model_faults: Iterable[Fault] = MODEL_FAULTS,
    max_runs: int = 100_000,
) -> Exploration:
    """Run a scenario under every combination of up to `faults` faults. Raises `FaultsFound` if any goes wrong.

    Args:
        scenario: Sync or async. It makes fresh fakes, runs a turn, asserts what it likes of the fakes, and returns
            the `TurnResult`, or a list of them. If it takes an argument, that is the run's `Sandbox`.
        faults: The most faults in one run.
        tool_faults: What is tried at each attempt of each tool.
        model_faults: What is tried at each step of the model: before each tool call, and before the answer.
        max_runs: With more schedules than this it raises, rather than pass on a part of them.
    """
    __tracebackhide__ = True
    menus = {False: _checked(tool_faults), True: _checked(model_faults)}
    if not (isinstance(faults, int) and faults >= 0):
        raise WiringError(f"explore: faults= takes a whole number from 0 up, and got {faults!r}.")
    with _quietly():
        runs, findings = _search(scenario, faults, menus, max_runs)
    exploration = Exploration(runs, tuple(findings), as_test(scenario, findings[0]) if findings else None)
    if findings:
        raise FaultsFound(str(exploration), exploration)
    return exploration


def replay(scenario: Scenario, schedule: Schedule, /) -> None:
    """Run a scenario under one schedule, with the checks of `explore`. Raises `FaultsFound` if it goes wrong.

    A schedule maps `(name, n)` to a fault: the n-th attempt of the tool, or step of the turn, with that name.
    """
    __tracebackhide__ = True
    _checked(schedule.values())
    hooks: set[str] = set()
    with _quietly():
        healthy = audit.counts(_healthy(scenario, hooks).runs)
        for length in range(1, len(schedule)):  # as `explore` did, it learns of each hook before a fault meets it
            Rehearsal(scenario, dict(list(schedule.items())[:length]), hooks)
    run = Rehearsal(scenario, schedule, hooks)
    if (finding := _finding(run, healthy)) is not None:
        raise FaultsFound(str(finding), Exploration(1, (finding,), as_test(scenario, finding))) from run.error
    # A mend may well make a later attempt needless, but a test that injects nothing checks nothing.
    names = {name for name, _ in run.points}
    if schedule and (not any(point in run.points for point in schedule) or {name for name, _ in schedule} - names):
        raise WiringError(f"replay: the scenario never reached {list(schedule)}. It passed {list(run.points)}.")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Thousands of runs would bury the findings in warnings."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def _checked(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    each = tuple(faults)
    for fault in each:
        if not isinstance(fault, Fault):
            raise WiringError(f"A schedule holds faults such as Fail() or Fail(MyError), and not {fault!r}.")
        if isinstance(getattr(fault, "error", None), BaseException):
            raise WiringError(
                f"{fault!r} would raise one exception object in every run. Give its class, or a function that makes it."
            )
    return each


def _healthy(scenario: Scenario, hooks: set[str]) -> Rehearsal:
    if not callable(scenario):
        raise WiringError(f"A scenario is a function that runs a turn, and not a {type(scenario).__name__}.")
    run = Rehearsal(scenario, {}, hooks)
    if run.error is not None:
        run.error.add_note("degrade: the scenario raised this with no fault injected. Does it make its fakes afresh?")
        raise run.error
    # Fallbacks cover for a bug too, and a turn that never gets to its writes would pass every schedule.
    for failure in run.failures():
        if failure.kind is Kind.BROKEN and not isinstance(failure.error, ToolExecutionError | Conclusive | Escalated):
            raise WiringError(
                f"With no fault injected, {failure.tool} raised {type(failure.error).__name__}, which looks like a bug "
                "in it or in a fake. Mend that first. A fake that is meant to fail can raise ToolExecutionError."
            ) from failure.error
    return run


def _search(
    scenario: Scenario, faults: int, menus: dict[bool, tuple[Fault, ...]], max_runs: int
) -> tuple[int, list[Finding]]:
    hooks: set[str] = set()
    first, second = _healthy(scenario, hooks), _healthy(scenario, hooks)
    if first.points.keys() != second.points.keys():
        raise WiringError(
            f"explore: with no faults, the scenario passed {list(first.points)} and then {list(second.points)}. "
            "Make its fakes afresh in each run, and script its model."
        )
    healthy, findings, runs = audit.counts(first.runs), [], 0
    waiting: deque[Schedule] = deque([{}])
    while waiting:
        schedule, runs = waiting.popleft(), runs + 1
        run = Rehearsal(scenario, schedule, hooks) if schedule else first
        if (finding := _finding(run, healthy)) is not None:
            findings.append(finding)
        elif len(schedule) < faults:
            waiting += _successors(run, menus)
        if runs + len(waiting) > max_runs:
            if findings:
                break
            raise WiringError(f"explore: there are over {max_runs} schedules. Lower faults=, or raise max_runs=.")
    return runs, findings


def _successors(run: Rehearsal, menus: dict[bool, tuple[Fault, ...]]) -> Iterator[Schedule]:
    points: Sequence[tuple[str, int]] = list(run.points)
    last = max((at for at, point in enumerate(points) if point in run.schedule), default=-1)
    for point in points[last + 1 :]:
        for fault in menus[point in run.steps]:
            yield {**run.schedule, point: fault}


def _finding(run: Rehearsal, healthy: Counter[str]) -> Finding | None:
    if not (problems := run.problems(healthy)):
        return None
    story = []
    for (name, count), fault in run.schedule.items():
        phrase = "takes effect, and hangs" if isinstance(fault, Hang) and fault.applied else fault.phrase
        if (moment := run.steps.get((name, count))) is not None:
            story.append(f"the model of {name} {fault.phrase} {moment}")
        else:
            story.append(f"attempt {count} of {name} {phrase}")
    return Finding(run.schedule, problems, tuple(story))
