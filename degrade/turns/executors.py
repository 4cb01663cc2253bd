"""An executor's attempts: the tools' retry code, with a fresh input before each and a rollback after a failure."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from degrade.core.errors import CircuitOpen
from degrade.core.events import Step, Stop
from degrade.core.failure import Failure, Kind, Trait
from degrade.core.frames import Frame
from degrade.core.policies import Retry
from degrade.core.threads import Result
from degrade.pipeline.attempts import Attempts, refusal_of
from degrade.pipeline.streams import opener
from degrade.pipeline.tool import Tool
from degrade.turns.inputs import TurnInput
from degrade.turns.result import Stage, Status

if TYPE_CHECKING:
    from degrade.core.events import Observer
    from degrade.pipeline.tool import Live
    from degrade.turns.ladder import Ladder


class Executor(Attempts):
    stage: Stage
    failures: tuple[Failure, ...]
    not_before: float = 0.0
    """Until then, the `retry_after` of its last failure holds."""

    def __init__(self, ladder: Ladder, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(tool, args, kwargs, ladder.port, ladder.parent)
        self.ladder: Ladder = ladder
        self.live: Live = tool.prepare(self.world)
        self.id: str | None = ladder.id
        self.observers: tuple[Observer, ...] | None = ladder.observers if ladder.id else None
        # A generator has to stay in one task, as clients tie their cancel scopes to it.
        self.apart: bool = not ladder.tool.is_generator
        self._shrunk = False

    async def climb(self, stage: Stage, policy: Retry | None, deadline: float | None) -> Failure | None:
        self.stage = stage
        self.policy: Retry | None = policy
        self.deadline: float | None = deadline
        self.attempts: int = 0
        self.refused: bool = False
        self.ladder.call = self
        return await self.retry(await self.attempt())

    async def attempt(self) -> Failure | None:
        failure = await super().attempt()
        if failure is not None:
            self.ladder.last_failure = failure
            if not self.refused:
                # A circuit further down keeps its own service safe, and that tool's fallbacks may answer next time.
                hint = None if isinstance(failure.error, CircuitOpen) else failure.retry_after
                self.not_before = self.world.clock.monotonic() + (hint or 0.0)
                self.ladder.shrink_context |= failure.trait is Trait.OVERFLOW
                await self.ladder.abandon_attempt()
        return failure

    def broke_off(self, failure: Failure) -> Failure:
        """Hear that a stream failed after its first chunk, when the attempt had counted as a success."""
        if failure.kind is not Kind.CONTROL:
            self.ladder.last_failure = self.note(failure)
        if (breaker := self.live.breaker) is not None and failure.kind is Kind.TRANSIENT:
            breaker.failed(breaker.ticket, True, failure.retry_after)
        return failure

    def enter(self, frame: Frame) -> Callable[..., Any]:
        attempt = self.ladder.begin_attempt(self.stage is Stage.NO_TOOLS)
        frame.turn, frame.origin, frame.busy = attempt, self.ladder.origin, True
        self.args: tuple[Any, ...] = tuple(attempt.inp if isinstance(each, TurnInput) else each for each in self.args)
        self.kwargs: dict[str, Any] = {
            key: attempt.inp if isinstance(it, TurnInput) else it for key, it in self.kwargs.items()
        }
        body = super().enter(frame)
        streams = self.ladder.tool.is_generator and not self.tool.is_generator  # an alternative that returns a list
        return opener(body, self.ladder.tool.is_async) if streams else body

    def limit(self) -> float | None:
        limits = (super().limit(), self.ladder.policy.timeout_per_attempt)
        return min((each for each in limits if each is not None), default=None)

    def judge(self, frame: Frame, ticket: Any, result: Result, started: float = 0.0) -> Failure | None:
        if (
            result[1] is None and self is not self.ladder.primary
        ):  # an alternative is held to the turn's `@fails_if` too
            result = result[0], refusal_of(self.ladder.tool.fails_if, self.tool.name, result[0])
        return super().judge(frame, ticket, result, started)

    def assess(self, frame: Frame, failure: Failure) -> Failure:
        return failure  # a turn goes on past what would end a tool

    def note(self, failure: Failure) -> Failure:
        self.failures += (failure,)
        self.ladder.failures.setdefault(id(failure.error), failure)
        return failure

    def wants_retry(self, failure: Failure) -> bool:
        if failure.trait is Trait.OVERFLOW:
            first, self._shrunk = not self._shrunk, True
            return first
        return super().wants_retry(failure)

    def reason_to_stop(self, failure: Failure) -> Stop | None:
        return super().reason_to_stop(failure) or (None if self.ladder.has_tokens() else Stop.BUDGET)

    def fits(self, wait: float, hinted: float) -> bool:
        return self.stage is not Stage.NO_TOOLS and super().fits(wait, hinted)

    def wait(self, failure: Failure, seconds: float) -> Any:
        self.ladder.move(Status.WAITING)
        return super().wait(failure, seconds)

    def emit(self, name: Step, failure: Failure | None = None, **fields: Any) -> None:
        if name in (Step.ATTEMPT_STARTED, Step.ATTEMPT_ENDED, Step.RETRY_SCHEDULED, Step.RETRY_STOPPED):
            fields.update(attempt=self.ladder.attempts, source=self.stage)
        super().emit(name, failure, tool=self.ladder.tool.name, turn=self.ladder.inp.turn_id, **fields)
