"""Spans and metrics for OpenTelemetry: `configure(observers=[OpenTelemetryObserver()])`.

Spans are only ever started and ended by hand. The SDK's context managers record an exception's text, which
may hold a secret.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version

import attrs

from degrade.core.events import Event, Step
from degrade.core.failure import Kind

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.util.types import AttributeValue
except ModuleNotFoundError:
    raise ModuleNotFoundError("OpenTelemetry is not installed. Install degrade with its `otel` extra.") from None

MAX_IN_FLIGHT = 100_000
"""Past this the oldest span is ended, so that streams which nobody finishes cannot fill the memory."""

# The SDK's own boundaries suit milliseconds. These are the GenAI conventions', from 10 ms to 82 s.
_BOUNDARIES = tuple(0.01 * 2**power for power in range(14))
_CIRCUIT_STATES = ("closed", "half-open", "open")


class _During(context.Context):
    """The context in which an attempt's span is current."""

    def __init__(self, span: trace.Span) -> None:
        self._before = context.get_current()
        super().__init__(trace.set_span_in_context(span))
        self._token = context.attach(self)

    def end(self) -> None:
        if context.get_current() is self:
            context.detach(self._token)
        else:
            # A stream's attempt ends at its first chunk, and its body may be paused inside a span of its own.
            # Leaving that span will bring this context back, in the consumer, so it becomes the caller's again.
            dict.clear(self)
            dict.update(self, self._before)


@attrs.define
class _Run:
    """A call or a turn in flight."""

    span: trace.Span
    outer: trace.Span
    """What was current when it began."""
    identity: dict[str, AttributeValue]
    attempt: trace.Span | None = None
    during: _During | None = None


class OpenTelemetryObserver:
    """Makes a span of each turn, tool call and attempt, and records metrics.

    It uses the global providers unless given others. They may be set up later.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        release = version("degrade")
        self._tracer = trace.get_tracer("degrade", release, tracer_provider)
        self._runs: OrderedDict[str | None, _Run] = OrderedDict()
        self._circuits: dict[str, str | None] = {}
        meter = metrics.get_meter("degrade", release, meter_provider)
        self._attempts = meter.create_counter("degrade.attempts", "{attempt}", "Attempts, first or repeated")
        self._fallbacks = meter.create_counter("degrade.fallbacks", "{fallback}", "Moves to a lower layer")
        self._stops = meter.create_counter("degrade.retries.stopped", "{failure}", "Failures not retried")
        self._attempt_time, self._call_time, self._turn_time = (
            meter.create_histogram(
                f"degrade.{what}.duration",
                "s",
                f"How long each {what} took",
                explicit_bucket_boundaries_advisory=_BOUNDARIES,
            )
            for what in ("attempt", "call", "turn")
        )
        # Observed at each collection: a gauge that is only set on a change would vanish from a quiet series.
        meter.create_observable_gauge(
            "degrade.circuit.state",
            [self._circuit_states],
            "1",
            "1 for the state that a circuit is in, else 0",
        )

    def __call__(self, event: Event) -> None:
        if event.name in (Step.TURN_STARTED, Step.CALL_STARTED):
            self._start(event)
        elif event.name is Step.CIRCUIT_CHANGED:
            self._circuits[event.tool or ""] = event.state
        elif run := self._runs.get(event.call):
            _STEPS.get(event.name, OpenTelemetryObserver._note)(self, run, event)
        elif event.name is Step.WRITE_CHANGED and (run := self._runs.get(event.parent)):
            self._note(run, event)  # an undo comes after the write's own call has ended

    def _start(self, event: Event) -> None:
        is_turn = event.name is Step.TURN_STARTED
        operation = "invoke_agent" if is_turn else "execute_tool"
        identity = _present(
            {"gen_ai.operation.name": operation, f"gen_ai.{'agent' if is_turn else 'tool'}.name": event.tool}
        )
        outer = parent = trace.get_current_span()
        # The enclosing run's span is not current between its attempts, nor after a stream's first chunk.
        enclosing = self._runs.get(event.parent)
        if enclosing and (outer is enclosing.outer or not outer.get_span_context().is_valid):
            parent = enclosing.attempt or enclosing.span
        details = {"gen_ai.tool.type": None if is_turn else "function", "degrade.turn.id": event.turn}
        span = self._open(f"{operation} {event.tool}", parent, identity | _present(details), event)
        self._runs[event.call] = _Run(span, outer, identity)
        if len(self._runs) > MAX_IN_FLIGHT:
            _, oldest = self._runs.popitem(last=False)
            for unfinished in filter(None, (oldest.attempt, oldest.span)):
                unfinished.end(_nanoseconds(event))

    def _open(self, name: str, parent: trace.Span, attributes: dict[str, AttributeValue], event: Event) -> trace.Span:
        under = trace.set_span_in_context(parent)
        return self._tracer.start_span(name, under, attributes=attributes, start_time=_nanoseconds(event))

    def _attempt_started(self, run: _Run, event: Event) -> None:
        # No GenAI attributes here: a backend that counts tool calls by them would count each attempt too.
        attributes = _present({"degrade.attempt": event.attempt, "degrade.stage": event.source})
        run.attempt = self._open(f"attempt {event.tool}", run.span, attributes, event)
        run.during = _During(run.attempt)

    def _attempt_ended(self, run: _Run, event: Event) -> None:
        span, during, run.attempt, run.during = run.attempt, run.during, None, None
        if during:
            during.end()
        if span:
            _close(span, event, _present({"degrade.retry_after": event.retry_after}), _is_error(event))
        labels = run.identity | _failure(event, _is_error(event))
        labels |= _present({"degrade.stage": event.source})
        self._attempts.add(1, labels | {"degrade.retry": (event.attempt or 1) > 1})
        self._attempt_time.record(max(event.duration or 0, 0), labels)

    def _end(self, run: _Run, event: Event) -> None:
        self._runs.pop(event.call, None)
        if run.attempt:  # control flow cut in before the attempt could be judged
            self._attempt_ended(run, event)
        if event.name is Step.TURN_ENDED:
            histogram, failed = self._turn_time, event.state == "failed"
            ending = _present({"degrade.stage": event.source, "degrade.status": event.state})
        else:
            histogram, failed = self._call_time, event.source in ("failed", "escalated")
            ending = _present({"degrade.source": event.source})
        failed = failed and _is_error(event)
        _close(run.span, event, ending | _present({"degrade.attempts": event.attempt}), failed)
        histogram.record(max(event.duration or 0, 0), run.identity | ending | _failure(event, failed))

    def _note(self, run: _Run, event: Event) -> None:
        fields = {
            "degrade.attempt": event.attempt,
            "degrade.wait": event.duration,
            "degrade.stop": event.stop,
            "degrade.source": event.source,
            "degrade.state": event.state,
            "degrade.record": event.record,
            "degrade.name": event.tool,
        }
        run.span.add_event(f"degrade.{event.name}", _present(fields) | _failure(event, True), _nanoseconds(event))
        if event.name in (Step.FELL_BACK, Step.STAGE_ENTERED):
            self._fallbacks.add(1, run.identity | _present({"degrade.source": event.source}))
        elif event.name is Step.RETRY_STOPPED:
            self._stops.add(1, run.identity | _present({"degrade.stop": event.stop}))

    def _circuit_states(self, options: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for name, current in self._circuits.copy().items():
            for state in _CIRCUIT_STATES:
                labels = {"degrade.circuit.name": name, "degrade.circuit.state": state}
                yield metrics.Observation(int(state == current), labels)


_STEPS: dict[Step, Callable[[OpenTelemetryObserver, _Run, Event], None]] = {
    Step.ATTEMPT_STARTED: OpenTelemetryObserver._attempt_started,
    Step.ATTEMPT_ENDED: OpenTelemetryObserver._attempt_ended,
    Step.CALL_ENDED: OpenTelemetryObserver._end,
    Step.TURN_ENDED: OpenTelemetryObserver._end,
}


def _is_error(event: Event) -> bool:
    return event.kind not in (None, Kind.CONTROL)


def _failure(event: Event, is_error: bool) -> dict[str, AttributeValue]:
    """The conventions keep `error.type` for operations that failed, so not for a pause or a fallback."""
    return _present({"degrade.kind": event.kind, "error.type": event.error_type if is_error else None})


def _close(span: trace.Span, event: Event, attributes: dict[str, AttributeValue], failed: bool) -> None:
    span.set_attributes(attributes | _failure(event, failed))
    if failed:
        span.set_status(trace.StatusCode.ERROR, event.error_type)
    span.end(_nanoseconds(event))


def _present(values: Mapping[str, str | float | None]) -> dict[str, AttributeValue]:
    """Without the missing ones, and with enums as plain strings, which every exporter takes."""
    return {key: str(value) if isinstance(value, str) else value for key, value in values.items() if value is not None}


def _nanoseconds(event: Event) -> int:
    return int(event.time * 1e9)
