"""Real tools and turns, watched through the real SDK."""

import asyncio
import logging
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import degrade
from degrade import FallbackPolicy, TurnInput
from degrade.core.events import Event, Step
from degrade.integrations import otel
from tests.support.modes import Call, Faults, Sleep, Wait

SECRET = "sk-live-51Hx"
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "track"}


class Sdk:
    def __init__(self):
        self.exporter, self.reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = tracers.get_tracer("app").start_as_current_span
        meters = MeterProvider([self.reader])
        self.observer = otel.OpenTelemetryObserver(tracer_provider=tracers, meter_provider=meters)

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def tree(self, parent=None):
        """The finished spans as nested (name, *children), in the order in which they ended."""
        return [
            (span.name, *self.tree(span.context.span_id))
            for span in self.exporter.get_finished_spans()
            if (span.parent and span.parent.span_id) == parent
        ]

    def points(self, name):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric for metric in scope.metrics if metric.name == name).data.data_points

    def values(self, name, *labels):
        return {tuple(map(point.attributes.get, labels)): point.value for point in self.points(name)}


@pytest.fixture
def sdk(box, caplog):
    sdk = Sdk()
    degrade.configure(observers=[sdk.observer])
    yield sdk
    assert not sdk.observer._runs
    assert trace.get_current_span() is trace.INVALID_SPAN
    for record in caplog.get_records("call"):
        assert not (record.name.startswith("opentelemetry") and record.levelno >= logging.WARNING)
        assert "an observer raised" not in record.getMessage()


@pytest.mark.parametrize("limit", [None, 30], ids=["in place", "on a worker"])
def test_spans_nest_from_the_caller_down_to_the_client(sdk, mode, limit):
    service = Faults(ConnectionError())

    @degrade.retryable
    @mode.fn
    def track():
        with sdk.span("GET"):
            service()

    @degrade.turn(FallbackPolicy(timeout_per_attempt=limit))
    @mode.fn
    def answer(inp: TurnInput):
        with sdk.span("agent"):
            yield Call(track)
        return "ok"

    with sdk.span("request"):
        mode.call(answer, TurnInput("hi", turn_id="t-1"))
    call = ("execute_tool track", ("attempt track", ("GET",)), ("attempt track", ("GET",)))
    assert sdk.tree() == [("request", ("invoke_agent answer", ("attempt answer", ("agent", call))))]
    assert dict(sdk.named("invoke_agent answer")[0].attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "answer",
        "degrade.turn.id": "t-1",
        "degrade.stage": "primary",
        "degrade.status": "success",
        "degrade.attempts": 1,
    }
    assert dict(sdk.named("execute_tool track")[0].attributes) == TOOL | {
        "gen_ai.tool.type": "function",
        "degrade.turn.id": "t-1",
        "degrade.source": "direct",
        "degrade.attempts": 2,
    }


def test_a_fallback_shows_in_spans_and_metrics(sdk, mode, box):
    @degrade.retryable
    @mode.fn
    def backup():
        return "in transit"

    @degrade.retryable(max_attempts=2)
    @degrade.degrades_to(backup)
    @mode.fn
    def track():
        box.clock.advance(0.25)
        raise degrade.RateLimitError(2)

    mode.call(track)
    alternative = ("execute_tool backup", ("attempt backup",))
    assert sdk.tree() == [("execute_tool track", ("attempt track",), ("attempt track",), alternative)]
    (call,), (first, _) = sdk.named("execute_tool track"), sdk.named("attempt track")
    assert call.status.status_code is StatusCode.UNSET and "error.type" not in call.attributes
    assert [each.name for each in call.events] == [
        "degrade.retry_scheduled",
        "degrade.retry_stopped",
        "degrade.fell_back",
    ]
    assert (call.end_time - call.start_time) / 1e9 == pytest.approx(2.5)
    assert (first.status.status_code, first.attributes["error.type"]) == (StatusCode.ERROR, "RateLimitError")
    assert first.attributes["degrade.retry_after"] == 2
    assert sdk.values("degrade.attempts", "gen_ai.tool.name", "degrade.retry", "degrade.kind") == {
        ("track", False, "transient"): 1,
        ("track", True, "transient"): 1,
        ("backup", False, None): 1,
    }
    assert sdk.values("degrade.fallbacks", "gen_ai.tool.name", "degrade.source") == {("track", "alternative"): 1}
    assert sdk.values("degrade.retries.stopped", "degrade.stop") == {("exhausted",): 1}
    for metric, expected in (("degrade.attempt.duration", (2, 0.5)), ("degrade.call.duration", (1, 2.5))):
        (point,) = (point for point in sdk.points(metric) if point.attributes["gen_ai.tool.name"] == "track")
        assert (point.count, point.sum, point.explicit_bounds[0]) == (*expected, 0.01)


def test_a_failed_turn_shows_its_stages_and_its_undo_but_no_secret(sdk, mode):
    @degrade.idempotent(key="token", undo=lambda result: None)
    @mode.fn
    def book(token: str):
        return token

    @degrade.retryable
    @mode.fn
    def track(token):
        raise KeyError(token)

    @degrade.turn
    @mode.fn
    def answer(inp: TurnInput):
        if not inp.skip_tool_calls:
            yield Call(book, inp.user_message)
        yield Call(track, inp.user_message)

    result = mode.call(answer, TurnInput(SECRET, user_id=SECRET, session_id=SECRET))
    assert SECRET in str(result.error)
    (turn,) = sdk.named("invoke_agent answer")
    for span in (turn, *sdk.named("execute_tool track")):
        assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "KeyError")
    assert [span.attributes["degrade.stage"] for span in sdk.named("attempt answer")] == ["primary", "no_tools"]
    assert ("book", "undone") in [
        tuple(map(each.attributes.get, ("degrade.name", "degrade.state"))) for each in turn.events
    ]
    assert sdk.values("degrade.fallbacks", "gen_ai.agent.name", "degrade.source") == {("answer", "no_tools"): 1}
    (point,) = sdk.points("degrade.turn.duration")
    assert point.attributes["degrade.status"] == "failed" and "degrade.turn.id" not in point.attributes
    exported = [span.to_json() for span in sdk.exporter.get_finished_spans()]
    assert SECRET not in "".join([*exported, sdk.reader.get_metrics_data().to_json()])


def test_cancellation_ends_every_span_and_is_no_error(sdk, mode):
    @degrade.retryable
    @mode.fn
    def track():
        raise asyncio.CancelledError

    @degrade.turn
    @mode.fn
    def answer(inp: TurnInput):
        yield Call(track)

    with pytest.raises(asyncio.CancelledError):
        mode.call(answer, TurnInput("hi"))
    spans = sdk.exporter.get_finished_spans()
    assert [(span.status.status_code, span.attributes["degrade.kind"]) for span in spans] == [
        (StatusCode.UNSET, "control")
    ] * 4


def test_a_hung_attempt_ends_at_its_time_limit(sdk, mode):
    release = threading.Event()

    @degrade.times_out(0.02)
    @mode.fn
    def track():
        yield Wait(release)

    mode.outcome(track)
    release.set()
    assert sdk.named("attempt track")[0].attributes["error.type"] == "AttemptTimeout"


def test_concurrent_calls_keep_their_own_parents(sdk, mode):
    @degrade.retryable
    @mode.fn
    def track(n):
        yield Sleep(0.005)
        with sdk.span(f"GET {n}"):
            yield Sleep(0.005)

    @mode.fn
    def request(n):
        with sdk.span(f"request {n}"):
            yield Call(track, n)

    mode.together(*(Call(request, n) for n in range(8)))
    assert sorted(sdk.tree()) == [
        (f"request {n}", ("execute_tool track", ("attempt track", (f"GET {n}",)))) for n in range(8)
    ]


def consume(mode, start):
    """The name of the consumer's current span at each chunk, and after the last."""
    seen = []

    def look():
        seen.append(trace.get_current_span().name)

    async def aconsume():
        async for _ in start():
            look()
        look()

    if mode.is_async:
        asyncio.run(aconsume())
    else:
        for _ in start():
            look()
        look()
    return seen


def test_a_stream_does_not_leak_spans_into_its_consumer(sdk, mode):
    @degrade.retryable
    @mode.fn
    def track():
        return "in transit"

    @degrade.turn
    @mode.gen
    def answer(inp: TurnInput):
        with sdk.span("chat"):
            pass
        yield "Looking. "
        yield (yield Call(track))

    with sdk.span("request"):
        assert consume(mode, lambda: answer(TurnInput("hi"))) == ["request"] * 3
    later = ("execute_tool track", ("attempt track",))
    assert sdk.tree() == [("request", ("invoke_agent answer", ("attempt answer", ("chat",)), later))]


@pytest.mark.parametrize("decorator", [degrade.turn, degrade.retryable], ids=["turn", "tool"])
def test_a_span_held_across_chunks_gives_the_consumer_its_own_back(sdk, mode, decorator):
    @mode.gen
    def answer(inp: TurnInput):
        with sdk.span("chat"):
            yield "a"
        yield "b"

    with sdk.span("request"):
        plain, decorated = (consume(mode, lambda fn=fn: fn(TurnInput("hi"))) for fn in (answer, decorator(answer)))
    assert plain == decorated == ["chat", "request", "request"]


def test_the_gauge_follows_a_circuit_and_stays_while_it_is_quiet(sdk, mode):
    circuit = degrade.Circuit("logistics", consecutive=2)
    track = degrade.guarded(circuit)(mode.fn(lambda: Faults(ConnectionError())()))

    def state():
        values = sdk.values("degrade.circuit.state", "degrade.circuit.name", "degrade.circuit.state")
        return [labels for labels, value in values.items() if value]

    for _ in range(2):
        mode.outcome(track)
    assert state() == state() == [("logistics", "open")]
    circuit.close()
    assert state() == [("logistics", "closed")]


def test_runs_that_never_end_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(otel, "MAX_IN_FLIGHT", 3)
    sdk = Sdk()
    for n in range(5):
        sdk.observer(Event(Step.TURN_STARTED, 1.0, f"t{n}", call=str(n)))
    assert sdk.tree() == [("invoke_agent t0",), ("invoke_agent t1",)]


def test_without_an_sdk_calls_run_as_usual(box, mode, caplog):
    degrade.configure(observers=[otel.OpenTelemetryObserver()])
    assert mode.call(degrade.retryable(mode.fn(lambda: 7))) == 7
    assert not caplog.records
