import degrade
import degrade.testing

NAMES = """
retryable times_out guarded fails_if degrades_to cached_fallback defers escalates defaults_to idempotent irreversible
compose weave explain outcome for_model fallback_for Toolbox Outcome Source configure Messages request_id time_left
turn run_agent_turn_with_fallback current_turn FallbackPolicy TurnInput TurnResult TurnExecutor TurnStream
AsyncTurnStream Effect StateManager MemoryState Circuit HealthCheck Health health Incident Event TurnObserver TraceFile
classify structured Failure Kind REFUSED SupportsShouldRetry SupportsRetryAfter DegradeError ToolExecutionError
RateLimitError Rejected AttemptTimeout ResultRefused CircuitOpen ToolsDisabled Deferred Escalated OutcomeUnknown
InProgress AlreadyDone WriteConflict InvalidKey LedgerError WiringError TurnFailed
"""


def test_the_public_names_are_these():
    assert sorted(degrade.__all__) == sorted(NAMES.split())
    assert {"sandbox", "inject", "explore"} <= set(degrade.testing.__all__)


def test_each_name_resolves_and_is_documented():
    assert [name for name in degrade.__all__ if not getattr(degrade, name).__doc__] == []
