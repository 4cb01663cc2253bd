"""Keep an LLM agent answering when its tools and models fail, and never repeat a write."""

import importlib
from typing import TYPE_CHECKING

from degrade.circuits.checks import HealthCheck
from degrade.circuits.circuit import Circuit, health
from degrade.configuration import configure
from degrade.core.classify import REFUSED, classify, structured
from degrade.core.errors import (
    AlreadyDone,
    AttemptTimeout,
    CircuitOpen,
    Deferred,
    DegradeError,
    Escalated,
    InProgress,
    InvalidKey,
    LedgerError,
    OutcomeUnknown,
    RateLimitError,
    Rejected,
    ResultRefused,
    SupportsRetryAfter,
    SupportsShouldRetry,
    ToolExecutionError,
    ToolsDisabled,
    TurnFailed,
    WiringError,
    WriteConflict,
)
from degrade.core.events import Event, TurnObserver
from degrade.core.failure import Failure, Health, Kind
from degrade.core.frames import request_id, time_left
from degrade.core.messages import Messages
from degrade.decorators import (
    cached_fallback,
    compose,
    defaults_to,
    defers,
    degrades_to,
    escalates,
    fails_if,
    guarded,
    idempotent,
    irreversible,
    retryable,
    times_out,
)
from degrade.pipeline.offers import for_model, outcome
from degrade.pipeline.outcome import Outcome, Source

# These load on first use, so that a program pays only for what it imports.
_LAZY = {
    "Incident": "degrade.later.alerts",
    "explain": "degrade.pipeline.plan",
    "Toolbox": "degrade.toolbox",
    "TraceFile": "degrade.traces.file",
    "TurnExecutor": "degrade.turn_decorator",
    "run_agent_turn_with_fallback": "degrade.turn_decorator",
    "turn": "degrade.turn_decorator",
    "FallbackPolicy": "degrade.turns.inputs",
    "TurnInput": "degrade.turns.inputs",
    "current_turn": "degrade.turns.inputs",
    "Effect": "degrade.turns.result",
    "TurnResult": "degrade.turns.result",
    "MemoryState": "degrade.turns.state",
    "StateManager": "degrade.turns.state",
    "AsyncTurnStream": "degrade.turns.streaming",
    "TurnStream": "degrade.turns.streaming",
    "fallback_for": "degrade.wiring.fallback_for",
    "weave": "degrade.wiring.weave",
}

if TYPE_CHECKING:
    from degrade.later.alerts import Incident
    from degrade.pipeline.plan import explain
    from degrade.toolbox import Toolbox
    from degrade.traces.file import TraceFile
    from degrade.turn_decorator import TurnExecutor, run_agent_turn_with_fallback, turn
    from degrade.turns.inputs import FallbackPolicy, TurnInput, current_turn
    from degrade.turns.result import Effect, TurnResult
    from degrade.turns.state import MemoryState, StateManager
    from degrade.turns.streaming import AsyncTurnStream, TurnStream
    from degrade.wiring.fallback_for import fallback_for
    from degrade.wiring.weave import weave
else:

    def __getattr__(name):
        if name == "testing":
            return importlib.import_module("degrade.testing")
        if name not in _LAZY:
            raise AttributeError(f"module 'degrade' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_LAZY[name]), name))

    def __dir__():
        return __all__


__all__ = [
    "REFUSED",
    "AlreadyDone",
    "AsyncTurnStream",
    "AttemptTimeout",
    "Circuit",
    "CircuitOpen",
    "Deferred",
    "DegradeError",
    "Effect",
    "Escalated",
    "Event",
    "Failure",
    "FallbackPolicy",
    "Health",
    "HealthCheck",
    "InProgress",
    "Incident",
    "InvalidKey",
    "Kind",
    "LedgerError",
    "MemoryState",
    "Messages",
    "Outcome",
    "OutcomeUnknown",
    "RateLimitError",
    "Rejected",
    "ResultRefused",
    "Source",
    "StateManager",
    "SupportsRetryAfter",
    "SupportsShouldRetry",
    "ToolExecutionError",
    "Toolbox",
    "ToolsDisabled",
    "TraceFile",
    "TurnExecutor",
    "TurnFailed",
    "TurnInput",
    "TurnObserver",
    "TurnResult",
    "TurnStream",
    "WiringError",
    "WriteConflict",
    "cached_fallback",
    "classify",
    "compose",
    "configure",
    "current_turn",
    "defaults_to",
    "defers",
    "degrades_to",
    "escalates",
    "explain",
    "fails_if",
    "fallback_for",
    "for_model",
    "guarded",
    "health",
    "idempotent",
    "irreversible",
    "outcome",
    "request_id",
    "retryable",
    "run_agent_turn_with_fallback",
    "structured",
    "time_left",
    "times_out",
    "turn",
    "weave",
]
