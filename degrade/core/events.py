"""What observers are told. No event holds an argument, a result or the text of an exception."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from typing import TypeAlias

import attrs

from degrade.core.failure import Kind


class Step(StrEnum):
    """The name of an event. Comments list the fields that it sets besides `tool`, `turn` and the ids."""

    TURN_STARTED = "turn_started"
    STAGE_ENTERED = "stage_entered"  # source: each stage after the primary one
    TURN_ENDED = "turn_ended"  # duration, attempt: how many, source: stage, state: status, the last failure
    CALL_STARTED = "call_started"
    CALL_ENDED = "call_ended"  # duration, attempt: how many, source, the last failure unless direct or replay
    ATTEMPT_STARTED = "attempt_started"  # attempt; for a turn's executor, source: stage
    ATTEMPT_ENDED = "attempt_ended"  # attempt, duration, the failure if any; for an executor, source: stage
    RETRY_SCHEDULED = "retry_scheduled"  # attempt: the one that failed, duration: the wait, the failure
    RETRY_STOPPED = "retry_stopped"  # attempt, stop, the failure; also for a tool that never retries
    FELL_BACK = "fell_back"  # source, the failure
    WRITE_CHANGED = "write_changed"  # state, record
    JOB_CHANGED = "job_changed"  # state, record, attempt
    INCIDENT_CHANGED = "incident_changed"  # state, record
    CIRCUIT_CHANGED = "circuit_changed"  # tool: the circuit's name, state: closed, open or half-open


class Stop(StrEnum):
    """Why a failure was not retried."""

    FATAL = "fatal"  # not of a kind to retry, or not safe to
    EXHAUSTED = "exhausted"  # the attempts are used up, here or in a tool further down
    BUDGET = "budget"
    CIRCUIT = "circuit"
    DEADLINE = "deadline"  # the wait, or the server's `retry_after`, does not fit the time left


@attrs.frozen(slots=False)
class Event:
    """One step of a call or a turn."""

    name: Step
    time: float
    """Seconds since the epoch."""
    tool: str | None = None
    turn: str | None = None
    """The `turn_id` of the turn that this happened in."""
    attempt: int | None = None
    duration: float | None = None
    kind: Kind | None = None
    error_type: str | None = None
    stop: Stop | None = None
    retry_after: float | None = None
    overflow: bool = False
    """Whether the failure was a prompt too long for the model."""
    source: str | None = None
    state: str | None = None
    record: str | None = None
    """The id of the write, job or incident in the ledger."""
    call: str | None = None
    """Shared by all events of one call, or of one run of a turn and its executors."""
    parent: str | None = None
    """The `call` of the enclosing call or turn."""


Observer: TypeAlias = Callable[[Event], object]


class TurnObserver:
    """An observer that hears only of turns. Override the methods that you need."""

    def __call__(self, event: Event) -> None:
        if event.name is Step.TURN_STARTED:
            self.on_turn_start(event)
        elif event.name is Step.STAGE_ENTERED:
            self.on_graceful_degradation(event)
        elif event.name is Step.TURN_ENDED and event.state == "failed":
            self.on_turn_failure(event)
        elif event.name is Step.TURN_ENDED and event.state != "paused":
            self.on_turn_success(event)

    def on_turn_start(self, event: Event) -> None:
        """The turn began."""

    def on_turn_success(self, event: Event) -> None:
        """The turn has an answer. `event.source` is the stage that gave it."""

    def on_turn_failure(self, event: Event) -> None:
        """The turn ended with no answer."""

    def on_graceful_degradation(self, event: Event) -> None:
        """The turn moved down to the stage in `event.source`."""
