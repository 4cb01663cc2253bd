"""`inject`: faults for one tool or turn, by script or by seeded chance."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from degrade.core.errors import WiringError
from degrade.pipeline.attempts import Attempts
from degrade.pipeline.offers import offered_tool
from degrade.pipeline.tool import Tool, tool_under
from degrade.testing.faults import Fault, Outage
from degrade.testing.injector import Injector


class Injection:
    """What `inject` gives."""

    def __init__(self) -> None:
        self.history: list[Fault | None] = []
        """What each attempt of the tool, or step of the turn, has met so far. None is no fault."""


class _Scripted(Injector):
    def __init__(
        self, tool: Tool, script: tuple[Fault | None, ...], chance: Mapping[Fault, float], seed: int | str
    ) -> None:
        super().__init__()
        self.body, self.name = tool.fn, None if tool.policies else tool.name
        self.script, self.chance = script, chance
        self.random = random.Random(seed)
        self.injection = Injection()

    def next_fault(self, call: Attempts, upcoming: Tool | None = None) -> Fault | None:
        tool = call.tool
        # A framework's hook knows a plain function only by its name.
        by_name = self.name == tool.name and not tool.policies and tool.inner is None
        if not (by_name or self.body in (tool.fn, getattr(tool.fn, "__func__", tool.fn))):
            return None
        history = self.injection.history
        if history and isinstance(history[-1], Outage):
            history.append(history[-1])
        else:
            history.append(self.script[len(history)] if len(history) < len(self.script) else self._draw())
        return history[-1]

    def _draw(self) -> Fault | None:
        draw = self.random.random()
        for fault, share in self.chance.items():
            if (draw := draw - share) < 0:
                return fault
        return None


@contextlib.contextmanager
def inject(
    tool: Callable[..., Any], /, *script: Fault | None, chance: Mapping[Fault, float] | None = None, seed: int | str = 0
) -> Iterator[Injection]:
    """Make a tool fail for the length of a `with` block, on every thread, beneath all its decorators.

    Args:
        tool: A decorated tool, or a plain function that is called through `for_model`, `outcome` or a `Toolbox`.
            Give a turn to have its model fail: before each tool call, and before the answer, it takes one step.
        script: What the attempts or steps meet, in order. None lets one pass.
        chance: Once the script is used up, the probability of each fault.
        seed: The same seed gives the same faults.
    """
    shares = dict(chance or {})
    if not callable(tool):
        raise WiringError(f"inject takes the tool itself, and got a {type(tool).__name__}.")
    if not (script or shares):
        raise WiringError("inject was given no faults. Give it some, as in inject(tool, Fail()), or chance=.")
    for fault in (*(each for each in script if each is not None), *shares):
        if not isinstance(fault, Fault):
            raise WiringError(f"inject takes faults such as Fail() or Fail(MyError), and got {fault!r}.")
    if not (all(share >= 0 for share in shares.values()) and sum(shares.values()) <= 1 + 1e-9):
        raise WiringError("inject: chance= takes probabilities from 0 up, which add up to 1 at most.")

    found: Tool = tool_under(tool) or offered_tool(tool) or Tool(tool)
    while found.inner is not None and found.turn is None:
        found = found.inner
    injector = _Scripted(found, script, shares, seed)
    with injector.installed():
        yield injector.injection
    if not (injector.injection.history or found.policies):
        raise WiringError(
            f"inject saw no call of {found.name}, which has none of degrade's decorators. "
            "Give it one, or call it through for_model, outcome or a Toolbox."
        )
