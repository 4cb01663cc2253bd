"""One attempt at a turn, as the tools that run inside it see it."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import attrs

from degrade.core.errors import Deferred, InProgress, ToolsDisabled, WriteConflict
from degrade.core.failure import Failure, Trait
from degrade.core.frames import Frame
from degrade.core.signatures import underlying
from degrade.core.values import holds_iterator
from degrade.pipeline.call import Call
from degrade.pipeline.outcome import FRESH, Outcome
from degrade.turns.inputs import TurnInput

if TYPE_CHECKING:
    from degrade.core.events import Observer
    from degrade.pipeline.write import WriteCall
    from degrade.turns.ladder import Ladder

tick: Callable[[], int] = itertools.count().__next__
"""Orders writes and points of no return, across threads."""


@attrs.define(eq=False)
class Entry:
    """A write that was called in a turn."""

    call: WriteCall
    started: int = attrs.field(factory=tick)
    ended: float = math.inf
    undo_failed: bool = False


@attrs.frozen(eq=False)
class Given:
    """A result that the executor, or through it the model, was given."""

    call: Call
    outcome: Outcome[Any]
    at: float
    attempt: Attempt


class Attempt:
    def __init__(self, ladder: Ladder, inp: TurnInput) -> None:
        self.ladder: Ladder = ladder
        self.inp: TurnInput = inp
        self.observers: tuple[Observer, ...] = ladder.observers
        self.outer: Attempt | None = ladder.parent.turn
        """The attempt of the turn that this turn runs inside."""
        self.history: list[Any] = list(inp.history)
        self.sealed = False
        self.paused: bool = False
        self.passes_on_a_template: bool = False
        """A turn inside it has answered without a model, and so may have left its writes unmentioned."""
        self.entries: list[Entry] = []
        self.keyless: list[WriteCall] = []
        self.floor: float = -1
        """Writes that started before this stay: the last point of no return."""

    def allows(self, name: str) -> bool:
        """Whether the model may use the tool with this name."""
        allowed = self.ladder.policy.allowed_tools
        return not self.inp.skip_tool_calls and (allowed is None or name in allowed)

    def refusal(self, call: Call) -> BaseException | None:
        name, enclosing = call.tool.name, call.parent.write
        if enclosing is not None and enclosing.in_flight() and enclosing.parent.turn is self:
            return None  # stopping a write halfway would only leave it unknown
        if self.sealed:
            return ToolsDisabled(f"{name} did not run: the attempt that called it has ended.")
        if (call.offered or call.tool.is_write) and not self.allows(name):
            stands_in = any(frame.tried is not None for frame in call.parent.lineage())
            if self.inp.skip_tool_calls or not stands_in:
                return ToolsDisabled(f"{name} did not run: it is not allowed in this step of the turn.")
        if self.outer is not None and (self.outer.sealed or self.outer.inp.skip_tool_calls):
            return self.outer.refusal(call)
        return None

    def note(self, failure: Failure) -> None:
        self.ladder.failures.setdefault(id(failure.error), failure)

    def record(self, call: Call, failure: Failure | None) -> None:
        """Hear that a call has ended."""
        ladder = self.ladder
        if call.tool.claims:
            for entry in reversed(self.entries):
                if entry.call is call:
                    entry.ended = tick()
                    break
        if failure is not None and failure.trait is Trait.PAUSE:
            self.paused = True
        elif call.source not in FRESH:
            ladder.troubled = True
            ladder.owed.update(dict.fromkeys(call.lasting))
            # A wrapper or a sub-agent has failed, and the model will ask again in other words.
            if call.writes not in ((), (call,)) and call.error is not None and not isinstance(call.error, Deferred):
                self.bar(call.writes)
        if self is not ladder.attempt and not self.sealed:  # `partial` or the template has made this call
            ladder.owed.update(dict.fromkeys(call.notices))
        # A call inside another reaches the executor through that one, unless it is a generator that has moved on.
        outer = call.parent.call
        if not self.sealed and (call.offered or outer is ladder.call or (isinstance(outer, Call) and outer.concluded)):
            ladder.given.append(Given(call, call.outcome(), call.world.clock.time(), self))

    def bar(self, writes: Collection[WriteCall] | None) -> None:
        """Hear that what made these writes, or with None all of the turn's, has failed or was cut off."""
        if self.ladder.journal is not None:
            self.ladder.journal.bar(writes)

    async def admit_write(self, call: WriteCall) -> None:
        """Enter a write before it may start. Raises if the turn forbids it."""
        entry, journal = Entry(call), self.ladder.open_journal()
        for attempt in self.lineage():
            attempt.entries.append(entry)
            attempt.ladder.entries.append(entry)
        call.writes = (call,)
        _tell_callers(call.parent, call)
        give_up = time.monotonic() + call.patience()
        while journal.record is None and not await call.port.io(journal.open):
            if time.monotonic() >= give_up:
                raise InProgress(f"{call.tool.name} did not run: another worker is running this turn.")
            await call.port.pause(0.05)
        if call.tool.idempotent is None:
            self._check_lookalike(call)
            self._admit_keyless(call)

    def lineage(self) -> list[Attempt]:
        """This attempt, and those of the turns that it is part of."""
        return [self, *(self.outer.lineage() if self.outer else ())]

    def _admit_keyless(self, call: WriteCall) -> None:
        journal, attempts = self.ladder.open_journal(), self.lineage()
        if self.sealed and journal.is_guest(call):
            journal.barred.add(journal.name_of(call))
        if journal.forbids(call):
            raise WriteConflict(
                f"{call.tool.name} was not carried out: it has already run in this turn, and cannot be taken "
                "back. To allow calls that are really different, give it a key with @idempotent."
            )
        if (host := attempts[-1].ladder.host) is not None:
            host.turn._admit_keyless(call)
            if not host.turn.ladder.ended:
                _tell_callers(host, call)
                for beneath in host.reports():
                    beneath.irreversible = call.tool.name
        if not (self.ladder.ended and journal.is_guest(call)):  # a task may go on to run other turns for ever
            journal.keyless.append(call)
            for attempt in attempts:
                attempt.keyless.append(call)

    def _check_lookalike(self, call: WriteCall) -> None:
        """What a key cannot see would make a different write pass for a repeat, and be lost in silence."""
        for entry in list(self.entries):
            other = entry.call
            same = other.claim.wanted.id == call.claim.wanted.id and other.took_it()
            if same and any(a is not b for a, b in zip(_unseen(call), _unseen(other), strict=False)):
                raise WriteConflict(
                    f"{call.tool.name} was not carried out: this turn made a call that differs only in its instance, "
                    'closure or open file. To tell them apart, give it a key: @idempotent(key=..., within="turn").'
                )


def _tell_callers(frame: Frame, write: WriteCall) -> None:
    for each in frame.lineage():
        if isinstance(each.call, Call):
            each.call.writes += (write,)


def _unseen(call: WriteCall) -> list[object]:
    parameters, named = call.tool.parameters, call.arguments
    streams = [named[name] for name in parameters.data if holds_iterator([named[name]])]
    return [underlying(call.tool.fn), named.get(parameters.receiver or "self"), *streams]
