"""Attempts at a body: the circuit, the time limit and the retries. Tools, writes and turns all run on this."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from logging import WARNING
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from degrade.core.classify import chain, classify, matches
from degrade.core.errors import AttemptTimeout, CircuitOpen, Conclusive, ResultRefused, WiringError
from degrade.core.events import Observer, Step, Stop
from degrade.core.failure import Failure, Kind, Trait
from degrade.core.frames import Beneath, Frame
from degrade.core.policies import MAX_HINT_SECONDS, FailsIf, Retry
from degrade.core.threads import Result
from degrade.core.values import holds_iterator
from degrade.core.world import log, runtime
from degrade.pipeline.ports import Port
from degrade.pipeline.streams import End, Opened, opener
from degrade.pipeline.tool import Live, Tool

if TYPE_CHECKING:
    from degrade.circuits.breaker import Refusal, Ticket
    from degrade.core.world import World

MAX_STRAGGLERS = 256
"""With this many of a tool's bodies hanging past their limit, it is not called until one ends."""

# Looking a member up on its enum costs more than a function call.
_CONTROL, _REJECTED, _TRANSIENT, _FINAL = Kind.CONTROL, Kind.REJECTED, Kind.TRANSIENT, Trait.FINAL


def backoff(policy: Retry, failures: int) -> float:
    """Between half and all of the capped exponential wait, so that callers who failed together part ways."""
    wait = policy.first_wait
    if not wait:
        return 0.0
    if policy.exponential:
        wait *= 2.0 ** min(failures - 1, 64)
    return min(wait, policy.max_retry_wait) * (0.5 + os.urandom(1)[0] / 510)


def refusal_of(policy: FailsIf | None, name: str, value: Any) -> BaseException | None:
    """The error that a returned value stands for, if any."""
    if type(value) is CoroutineType:
        value.close()
        raise WiringError(
            f"{name} returned a coroutine, so its failures would come after the call has ended. Make it an "
            "`async def` that awaits it, or put our decorators directly on the async function."
        )
    if policy is not None:
        value = value.first if type(value) is Opened else value
        try:
            if type(value) is not End and policy.predicate(value):
                return ResultRefused(f"{name} returned a value that @fails_if refuses.", value)
        except Exception as error:
            return error
    return None


class Attempts:
    """Fields have class defaults, as one of these is built on every failure."""

    live: Live
    attempts: int = 0
    failures: tuple[Failure, ...] = ()
    failure: Failure | None = None
    """The tool's own last failure."""
    value: Any = None
    beneath: Beneath | None = None
    """What the calls inside the last attempt left."""
    wrote: tuple[Any, ...] = ()
    """The writes made inside its failed attempts."""
    deadline: float | None = None
    """For all attempts together."""
    stop: Stop | None = None
    refused: bool = False
    """The last attempt was not let in."""
    unsafe: str | None = None
    """Why this call may be neither repeated nor replaced."""
    conclusive: BaseException | None = None
    """An error from further down that ends this pipeline too."""
    apart = False
    observers: tuple[Observer, ...] | None = None
    """None while nobody listens. Else the turn's own observers."""
    id: str | None = None
    stage: str | None = None

    def __init__(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any], port: Port, parent: Frame) -> None:
        self.tool: Tool = tool
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs
        self.port: Port = port
        self.parent: Frame = parent
        self.world: World = runtime.world
        self.policy: Retry | None = tool.retry

    async def attempt(self) -> Failure | None:
        """Run the body once, if it is let in. None means that `value` is set."""
        live, ticket = self.live, None
        if live.breaker is not None or self.deadline is not None or live.stragglers:
            admitted = await self._admit()
            if isinstance(admitted, BaseException):
                return self.turn_away(admitted)
            ticket = admitted
        frame, started = self.parent.child(), 0.0
        frame.call, frame.ticket = self, ticket
        try:
            body = self.enter(frame)
        except BaseException:
            self._tell_circuit(frame, ticket, None, ran=False)
            raise
        if self.observers is not None:
            self.emit(Step.ATTEMPT_STARTED, attempt=self.attempts + 1, source=self.stage)
            started = self.world.clock.monotonic()
        result = await self.port.run(frame, body, self.args, self.kwargs, self.limit(), self.apart)
        return self.judge(frame, ticket, result, started)

    async def _admit(self) -> Ticket | BaseException | None:
        live, waited = self.live, 0.0
        if self.deadline is not None and self.world.clock.monotonic() >= self.deadline:
            return AttemptTimeout("No time was left for an attempt.")
        if len(live.stragglers) >= MAX_STRAGGLERS:
            return CircuitOpen(f"{self.tool.name} was not called: {MAX_STRAGGLERS} earlier calls still hang.")
        if live.breaker is None:
            return None
        if live.breaker.free_pass is None and any(live.breaker.honours(each.ticket) for each in self.parent.lineage()):
            return None  # part of a call that this circuit has let in: turning it away would fail every probe
        while True:
            answer: Any = live.breaker.free_pass or live.breaker.admit()
            if not hasattr(answer, "why"):
                return answer  # type: ignore[no-any-return]
            if not (answer.held and self.fits(answer.retry_after, waited + answer.retry_after)):
                return self.circuit_open(answer)
            waited += answer.retry_after
            await self.port.sleep(answer.retry_after)

    def circuit_open(self, refusal: Refusal) -> CircuitOpen:
        assert self.tool.circuit is not None
        message = f"{self.tool.name} was not called: the circuit {self.tool.circuit.name} {refusal.why}."
        return CircuitOpen(message, refusal.retry_after)

    def turn_away(self, error: BaseException) -> Failure:
        """An attempt was not let in. If an earlier one has failed, that is still the call's failure."""
        self.refused = True
        failure = self.note(self.classify(error))
        self.failure = self.failure or failure
        return self.failure

    def classify(self, error: BaseException) -> Failure:
        if self.live.breaker is None:
            return classify(error, tool=self.tool.name)
        return classify(error, tool=self.tool.name, health=self.live.breaker.status())

    def enter(self, frame: Frame) -> Callable[..., Any]:
        """Set up an attempt's frame, and return its body."""
        body = self.tool.fn
        for interceptor in self.world.interceptors:
            body = interceptor.wrap_body(self, body)
        return opener(body, self.tool.is_async) if self.tool.is_generator else body

    def limit(self) -> float | None:
        seconds = self.tool.timeout.seconds if self.tool.timeout else None
        if self.deadline is None:
            return seconds
        return max(0.0, min(self.deadline - self.world.clock.monotonic(), seconds or math.inf))

    def judge(self, frame: Frame, ticket: Ticket | None, result: Result, started: float = 0.0) -> Failure | None:
        """Account for an attempt that has run, here or on the inline path. Control flow is raised."""
        self.attempts += 1
        self.beneath = frame.beneath
        value, error = result
        try:
            if error is None and (self.tool.fails_if is not None or type(value) is CoroutineType):
                error = refusal_of(self.tool.fails_if, self.tool.name, value)
        except BaseException:
            self._tell_circuit(frame, ticket, None, ran=False)
            raise
        failure = None if error is None else self.classify(error)
        if ticket is not None or frame.straggler is not None:
            self._tell_circuit(frame, ticket, failure)
        if self.observers is not None:
            duration = self.world.clock.monotonic() - started
            self.emit(Step.ATTEMPT_ENDED, failure, attempt=self.attempts, duration=duration, source=self.stage)
        if failure is None:
            self.live.succeeded(None, None, value)
            self.value = value
            return None
        frame.failed = True
        failure = self.assess(frame, failure)
        if failure.kind is _CONTROL:
            raise failure.error
        if self.policy is not None and failure.kind is not _REJECTED:
            self.live.budget.failed(self.world.clock.monotonic(), self.attempts == 1)
        self.failure = self.note(failure)
        return failure

    def _tell_circuit(self, frame: Frame, ticket: Ticket | None, failure: Failure | None, ran: bool = True) -> None:
        frame.ticket = None
        breaker, straggler, stragglers = self.live.breaker, frame.straggler, self.live.stragglers
        if straggler is not None:
            stragglers.add(straggler)
            straggler.then(lambda _: stragglers.discard(straggler))
        if breaker is None or ticket is None:
            return
        if straggler is None:
            breaker.leave()
        else:
            straggler.then(lambda _: breaker.leave())
        if failure is None and ran:
            breaker.succeeded(ticket)
        elif failure is None or failure.kind not in (Kind.TRANSIENT, Kind.UNAVAILABLE):
            breaker.failed(ticket, False, None)
        else:  # another circuit's refusal is no news about this service
            strike = not any(isinstance(link, CircuitOpen) for link in chain(failure.error))
            breaker.failed(ticket, strike, failure.retry_after)

    def assess(self, frame: Frame, failure: Failure) -> Failure:
        """Learn from a failed attempt, or alternative, what may still be done."""
        if failure.trait is _FINAL or frame.beneath is not None:
            if any(isinstance(link, Conclusive) for link in chain(failure.error)):
                self.conclusive = failure.error
            if (beneath := frame.beneath) is not None:
                self.wrote += tuple(beneath.wrote.values())
                if self.conclusive is None and (unsettled := list(beneath.unsettled)):
                    self.conclusive = unsettled[0].unknown(failure.error)
                if beneath.irreversible is not None:
                    self.unsafe = f"it has run {beneath.irreversible}, which cannot be taken back"
                elif beneath.wrote and self.tool.is_write and not self.tool.claims:
                    self.unsafe = "its write has been carried out"
        return failure

    def note(self, failure: Failure) -> Failure:
        self.failures += (failure,)
        if self.parent.turn is not None:
            self.parent.turn.note(failure)
        return failure

    async def retry(self, failure: Failure | None) -> Failure | None:
        """Go on from an attempt until one succeeds or no more may be made."""
        while failure is not None:
            wait = self.next_wait(failure)
            if type(wait) is Stop:
                self.stop = wait
                if self.observers is not None:
                    self.emit(Step.RETRY_STOPPED, failure, attempt=self.attempts, stop=wait)
                if self.attempts > 1 or wait is Stop.BUDGET:
                    for beneath in self.parent.reports():
                        beneath.retried.append(failure.error)
                break
            await self.wait(failure, wait)  # type: ignore[arg-type]
            failure = await self.attempt()
        return failure

    def wait(self, failure: Failure, seconds: float) -> Any:
        if self.observers is not None:
            self.emit(Step.RETRY_SCHEDULED, failure, attempt=self.attempts, duration=seconds)
        if log.isEnabledFor(WARNING):
            kind = type(failure.error).__name__
            log.warning("%s: attempt %d raised %s; next in %.2f s", self.tool.name, self.attempts, kind, seconds)
        return self.port.sleep(seconds)

    def next_wait(self, failure: Failure) -> float | Stop:
        if (stop := self.reason_to_stop(failure)) is not None:
            return stop
        assert self.policy is not None
        hint = failure.retry_after or 0.0
        wait = backoff(self.policy, self.attempts)
        wait = hint if hint > wait else wait
        if (hint or self.deadline or self.parent.parent) and not self.fits(wait, hint):
            return Stop.DEADLINE
        return wait if self.live.budget.allows_retry() else Stop.BUDGET

    def reason_to_stop(self, failure: Failure) -> Stop | None:
        policy = self.policy
        if self.refused:
            return Stop.DEADLINE if isinstance(self.failures[-1].error, AttemptTimeout) else Stop.CIRCUIT
        if failure.trait is _FINAL or self.conclusive or self.unsafe or not self.wants_retry(failure):
            return Stop.FATAL
        if policy is None or self.attempts >= policy.max_attempts:
            return Stop.EXHAUSTED
        beneath = self.beneath
        if beneath is not None and (retried := {id(error) for error in tuple(beneath.retried)}):  # noqa: SIM102
            if any(id(link) in retried or id(link.__context__) in retried for link in chain(failure.error)):
                return Stop.EXHAUSTED
        if self.live.breaker is not None and self.live.breaker.refusing():
            return Stop.CIRCUIT
        return Stop.FATAL if self.spent_an_argument() else None

    def wants_retry(self, failure: Failure) -> bool:
        on = self.policy.on if self.policy else None
        return failure.kind is _TRANSIENT if on is None else matches(on, failure)

    def spent_an_argument(self) -> bool:
        if not self.attempts or not holds_iterator([*self.args, *self.kwargs.values()]):
            return False
        try:  # `self`, or a framework's context, may be an iterator that the call does not use up
            named = self.tool.parameters.named(self.args, self.kwargs)
        except TypeError:
            return True
        return holds_iterator(named[name] for name in self.tool.parameters.data)

    def fits(self, wait: float, hinted: float) -> bool:
        """Whether there is time to wait, and then to try."""
        left = self.parent.time_left()
        if self.deadline is not None:
            own = self.deadline - self.world.clock.monotonic()
            left = own if left is None else min(left, own)
        return hinted <= MAX_HINT_SECONDS if left is None else wait < left

    def emit(self, name: Step, failure: Failure | None = None, **fields: Any) -> None:
        if self.observers is None:
            return
        if failure is not None:
            fields.update(kind=failure.kind, error_type=type(failure.error).__name__)
            fields.update(retry_after=failure.retry_after, overflow=failure.trait is Trait.OVERFLOW)
        origin, outer = self.parent.origin, self.parent.call
        fields.setdefault("turn", origin and origin.turn_id)
        fields.setdefault("tool", self.tool.name)
        self.world.emit(name, self.observers, call=self.id, parent=outer and outer.id, **fields)
