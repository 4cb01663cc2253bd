"""One run of a turn, down the ladder until something answers."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any

import attrs

from degrade.core.classify import classify, matches
from degrade.core.errors import WiringError
from degrade.core.events import Step
from degrade.core.failure import Failure, Kind, Trait
from degrade.core.frames import Origin, detached
from degrade.core.policies import NOTHING, Alternative, Retry
from degrade.core.threads import LEDGER_IO
from degrade.core.values import copy_containers
from degrade.core.world import log, log_fault, new_id, runtime
from degrade.pipeline.ports import AWAITING, BLOCKING
from degrade.pipeline.tool import Tool
from degrade.turns import notes, recall, standing
from degrade.turns.alternatives import route
from degrade.turns.attempt import Attempt, Entry, Given
from degrade.turns.executors import Executor
from degrade.turns.inputs import TurnInput
from degrade.turns.origins import origin_of, place_of
from degrade.turns.result import Stage, Status, TurnResult, moved
from degrade.turns.state import History

if TYPE_CHECKING:
    from degrade.core.events import Observer
    from degrade.core.frames import Frame
    from degrade.core.policies import Turn
    from degrade.core.world import World
    from degrade.pipeline.ports import Port
    from degrade.turns.inputs import FallbackPolicy
    from degrade.turns.journal import Journal

RESERVE = 0.25
"""The share of a deadline that is kept back for the step with no tools."""


class Ladder:
    def __init__(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert tool.turn is not None
        inp = next((each for each in (*args, *kwargs.values()) if isinstance(each, TurnInput)), None)
        if inp is None:
            raise WiringError(f"{tool.name} is a turn, and was given no TurnInput. Call it with TurnInput(message).")
        self.tool: Tool = tool
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs
        inp, parent, host = place_of(inp)
        self.inp: TurnInput = inp
        self.options: Turn = tool.turn
        self.policy: FallbackPolicy = tool.turn.policy
        self.world: World = runtime.world
        self.parent: Frame = parent
        self.host: Frame | None = host
        self.port: Port = AWAITING if tool.is_async else BLOCKING
        outer = self.parent.turn
        self.origin: Origin = origin_of(inp, self.parent)
        self.observers: tuple[Observer, ...] = (outer.observers if outer else ()) + (
            (tool.turn.observer,) if tool.turn.observer else ()
        )
        self.id: str | None = new_id()[:16] if self.observers or self.world.observers else None
        self.started: float = self.world.clock.monotonic()
        self.deadline: float | None = None if self.policy.deadline is None else self.started + self.policy.deadline

        self.trace: tuple[Status, ...] = (Status.PENDING,)
        self.stage: Stage | None = None
        self.value: Any = None
        self.attempt: Attempt | None = None
        self.attempts: int = 0
        self.spent: list[int] = []
        self.failures: dict[int, Failure] = {}
        self.last_failure: Failure | None = None
        self.shrink_context = False
        self.troubled: bool = False
        self.ended: bool = False
        self.streamed: bool = False
        """The user has seen part of the last attempt's answer."""
        self.owed: dict[str, None] = {}
        self.given: list[Given] = []
        self.entries: list[Entry] = []
        self.journal: Journal | None = outer.ladder.journal if outer else None
        self.history: History = History(inp.history)
        self.executors: list[Tool] = [tool]
        self.primary: Executor
        self.call: Executor
        self.primary = self.call = Executor(self, tool, args, kwargs)

    async def run(self) -> TurnResult[Any]:
        await self.descend()
        return await self.finish()

    async def descend(self) -> None:
        """Sets `stage` and `value`, if any step answers. Only control flow is raised, after its rollback."""
        self.primary.emit(Step.TURN_STARTED)
        self.world.turns.add(id(self))
        try:
            await self._load()
            if not await self._ask_models() and self.policy.enable_graceful_degradation:
                await self.answer_without_model()
        except BaseException as error:
            await self.interrupted(error)
            raise

    async def _load(self) -> None:
        await recall.begin(self)
        if self.options.state is not None and self.inp.session_id is not None:
            found = await self._call_back("get_state", self.options.state.get_state, self.inp.session_id)
            self.history = History([*(found or ()), *self.inp.history])

    def open_journal(self) -> Journal:
        if self.parent.turn is not None:
            self.journal = self.parent.turn.ladder.open_journal()
        elif self.journal is None:
            from degrade.turns.journal import Journal

            fresh = Journal(self.world, self.origin, self.tool.identity)
            self.journal = vars(self).setdefault("_journal", fresh)  # tools on two threads may both get here
        assert self.journal is not None
        return self.journal

    async def _ask_models(self) -> bool:
        policy, deadline = self.policy, self.deadline
        if policy.deadline is not None and deadline is not None and policy.enable_graceful_degradation:
            deadline -= min(RESERVE * policy.deadline, policy.timeout_per_attempt or policy.deadline)
        retry = Retry(
            policy.max_attempts,
            policy.retryable_errors,
            policy.first_wait,
            policy.max_retry_wait,
            policy.use_exponential_backoff,
        )
        if (failure := await self._try(self.primary, Stage.PRIMARY, retry, deadline)) is None:
            return True
        tried = [self.primary]
        for alternative in self.tool.alternatives:
            if self._may_start(deadline) and (alternative.on is None or matches(alternative.on, failure)):
                if (executor := self._executor(alternative)) is None:
                    continue
                tried.append(executor)
                if await self._try(executor, Stage.ALTERNATIVE, executor.tool.retry, deadline) is None:
                    return True
        if policy.enable_graceful_degradation:
            # A model whose quota is gone would fail again, so it comes last.
            for executor in sorted(
                tried, key=lambda each: bool(each.failure and each.failure.kind is Kind.UNAVAILABLE)
            ):
                breaker = executor.live.breaker
                held = self.world.clock.monotonic() < executor.not_before or (breaker and breaker.refusing())
                if self._may_start(self.deadline) and not held:
                    if await self._try(executor, Stage.NO_TOOLS, None, self.deadline) is None:
                        return True
                    if not executor.refused:
                        break
        return False

    def _executor(self, alternative: Alternative) -> Executor | None:
        try:
            tool, args, kwargs = route(self.tool, alternative, self.args, self.kwargs)
        except Exception as error:
            self.report("map_args", error)
            return None
        self.executors.append(tool)
        return Executor(self, tool, args, kwargs)

    async def _try(
        self, executor: Executor, stage: Stage, retry: Retry | None, deadline: float | None
    ) -> Failure | None:
        self._enter(stage)
        failure = await executor.climb(stage, retry, deadline)
        if failure is None:
            self.stage, self.value = stage, executor.value
        elif failure.trait is Trait.UNRECOGNISED:
            log_fault(executor.tool.name, failure.error)
        return failure

    def _enter(self, stage: Stage) -> None:
        if stage is not Stage.PRIMARY:
            self.move(Status.DEGRADED)
            log.warning("%s moves down to the %s stage", self.tool.name, stage)
            self.primary.emit(Step.STAGE_ENTERED, self.last_failure, source=stage)

    def _may_start(self, deadline: float | None) -> bool:
        return self.has_tokens() and (deadline is None or self.world.clock.monotonic() < deadline)

    def has_tokens(self) -> bool:
        return self.policy.token_budget is None or sum(self.spent) < self.policy.token_budget

    async def answer_without_model(self, partial: bool = True) -> None:
        if partial and self.options.partial is not None:
            self._enter(Stage.PARTIAL)
            outcomes = tuple(given.outcome for given in standing.results(self) if given.outcome.ok)
            if (
                value := await self._call_back("partial", self.options.partial, self._input(True), outcomes)
            ) is not None:
                self.stage, self.value = Stage.PARTIAL, value
                return
        template = self.options.template
        if template is not NOTHING and self.policy.degrade_to_template:
            self._enter(Stage.TEMPLATE)
            if not callable(template):
                self.stage, self.value = Stage.TEMPLATE, copy.deepcopy(template)
            elif (value := await self._call_back("template", template, self._input(True))) is not None:
                self.stage, self.value = Stage.TEMPLATE, value

    async def _call_back(self, what: str, fn: Any, *args: Any) -> Any:
        """Run the user's code outside any attempt, with writes off. Its failure is reported, and gives None."""
        share = None if self.policy.deadline is None else RESERVE * self.policy.deadline
        limit = min((max(1.0, each) for each in (share, self.policy.timeout_per_attempt) if each), default=None)
        frame = detached(self.origin)
        frame.turn = Attempt(self, attrs.evolve(self.inp, skip_tool_calls=True))
        value, error = await self.port.callback(frame, fn, args, {}, limit)
        if error is not None:
            self.report(what, error)
        return value

    def report(self, what: str, error: BaseException) -> None:
        """Hear of an error in the user's code around the executors. Control flow is raised."""
        failure = classify(error, tool=what)
        if failure.kind is Kind.CONTROL:
            raise error
        log_fault(f"the {what} of {self.tool.name}", error)
        self.failures[id(error)], self.troubled = failure, True

    def _input(self, no_tools: bool) -> TurnInput:
        return attrs.evolve(
            self.inp,
            attempt=max(1, self.attempts),
            metadata=copy_containers(self.inp.metadata),
            notes=(*self.inp.notes, *notes.notes_for(self, no_tools)),
            history=self.history.copy(),
            skip_tool_calls=no_tools or self.inp.skip_tool_calls,
            prefer_cache_info=no_tools or self.inp.prefer_cache_info,
            shrink_context=self.shrink_context or self.inp.shrink_context,
            meter=self.spent.append,
        )

    def begin_attempt(self, no_tools: bool) -> Attempt:
        self.attempts += 1
        self.move(Status.RUNNING)
        self.attempt = Attempt(self, self._input(no_tools))
        return self.attempt

    async def abandon_attempt(self) -> None:
        attempt = self.attempt
        if attempt is None or attempt.sealed:
            return
        attempt.sealed = True
        try:
            if attempt.entries:
                from degrade.turns.rollback import roll_back

                left = None if self.deadline is None else max(0.0, self.deadline - self.world.clock.monotonic())
                await self.port.shield(roll_back(attempt, self.port, left))
        finally:
            attempt.bar(None if attempt.outer is None else attempt.keyless)

    async def interrupted(self, error: BaseException) -> None:
        """Control flow is passing through. A pause keeps its writes; anything else takes them back."""
        failure = classify(error, tool=self.tool.name)
        paused = failure.trait is Trait.PAUSE
        self.stage = None

        async def clean_up() -> None:
            if not paused:
                await self.abandon_attempt()
            await self._close(paused)

        if isinstance(error, GeneratorExit):  # the task is being destroyed, and may await nothing more
            self.world.turns.discard(id(self))
            if self.journal is not None and self.parent.turn is None:
                LEDGER_IO.submit(functools.partial(self.journal.close, False))
            return
        try:
            await self.port.shield(clean_up())
        finally:
            self._announce(Status.PAUSED if paused else Status.FAILED, failure)

    async def _close(self, paused: bool) -> None:
        self.ended = True
        self.world.turns.discard(id(self))
        await recall.end(self, paused)

    async def finish(self, save: bool = True) -> TurnResult[Any]:
        by_model = self.stage in (Stage.PRIMARY, Stage.ALTERNATIVE, Stage.NO_TOOLS)
        attempt = self.attempt if by_model else None
        paused = attempt is not None and attempt.paused
        try:
            if save and attempt and self.options.state is not None and self.inp.session_id is not None:  # noqa: SIM102
                if added := self.history.added(attempt.history, attempt.inp.history):
                    await self._call_back("append", self.options.state.append, self.inp.session_id, added)
            if self.entries:
                from degrade.turns.rollback import refresh

                await refresh(self.entries, self.port)
        finally:
            await self._close(paused)
        if self.stage is None or paused:
            status = Status.PAUSED if paused else Status.FAILED
        elif self.stage is Stage.PRIMARY:
            status = Status.PARTIAL if self.troubled else Status.SUCCESS
        else:
            status = Status.DEGRADED
        self.move(status)
        failure = None if self.stage is Stage.PRIMARY else self.last_failure
        self._announce(status, failure)
        effects = standing.effects(self)
        owed = [notice for given in standing.used(self) for notice in given.call.notices] + list(self.owed)
        worded = attempt is not None and not attempt.passes_on_a_template
        if (outer := self.parent.turn) is not None:  # its executor may pass on the value alone
            outer.passes_on_a_template |= not worded
            outer.ladder.owed.update(dict.fromkeys(owed))
            outer.ladder.failures.update(self.failures)
            outer.ladder.troubled |= status is not Status.SUCCESS
        result: TurnResult[Any] = TurnResult(
            value=self.value,
            stage=self.stage,
            notices=notes.notices_for(self, owed, effects, worded),
            error=failure.error if failure else None,
            attempt_count=self.attempts,
            reported_failures=tuple(self.failures.values()),
            effects=effects,
            trace=self.trace,
        )
        if status is Status.FAILED and not self.policy.enable_graceful_degradation:
            raise result.failure() from result.error
        return result

    def move(self, to: Status) -> None:
        self.trace = moved(self.trace, to)

    def _announce(self, status: Status, failure: Failure | None) -> None:
        duration = self.world.clock.monotonic() - self.started
        self.primary.emit(
            Step.TURN_ENDED,
            failure,
            attempt=self.attempts,
            duration=duration,
            source=self.stage,
            state=status,
        )
