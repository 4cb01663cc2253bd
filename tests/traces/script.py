"""Writes the events of calls and turns whose truth is known, with no pipeline involved."""

import itertools
from contextlib import contextmanager

from degrade.core.events import Event, Step, Stop
from degrade.core.failure import Kind
from degrade.traces.format import encode
from degrade.traces.reader import Reader
from degrade.traces.report import Report

DOWN = {"kind": Kind.TRANSIENT, "error_type": "ConnectionError"}
BUG = {"kind": Kind.BROKEN, "error_type": "KeyError"}
TOO_LONG = {"kind": Kind.BROKEN, "error_type": "BadRequestError", "overflow": True}
CONFLICT = {"kind": Kind.REJECTED, "error_type": "WriteConflict"}
CANCELLED = {"kind": Kind.CONTROL, "error_type": "CancelledError"}


def limited(retry_after):
    return {"kind": Kind.TRANSIENT, "error_type": "RateLimitError", "retry_after": retry_after}


class Script:
    def __init__(self, observer=None):
        self.events = []
        self.observer = observer or self.events.append
        self.now = 1_800_000_000.0
        self._ids = itertools.count()
        self._open = [{}]

    def emit(self, name, **fields):
        self.observer(Event(name, self.now, **self._open[-1] | fields))

    @contextmanager
    def run(self, started, tool, **fields):
        outer = self._open[-1]
        ids = {"call": f"{next(self._ids):032x}", "parent": outer.get("call"), "turn": outer.get("turn")}
        self._open.append({"tool": tool} | ids | fields)
        self.emit(started)
        yield self.now
        self._open.pop()

    def attempt(self, number, failure, took, body=None, **fields):
        start = self.now
        self.emit(Step.ATTEMPT_STARTED, attempt=number, **fields)
        if body:
            body(number)
        self.now += took
        took = self.now - start if body else took
        self.emit(Step.ATTEMPT_ENDED, attempt=number, duration=took, **failure or {}, **fields)

    def attempts(self, failures, took, stop, body=None, **fields):
        """One attempt for each item: a failure, or None for a success."""
        for number, failure in enumerate(failures, 1):
            self.attempt(number, failure, took, body, **fields)
            if number < len(failures):
                self.emit(Step.RETRY_SCHEDULED, attempt=number, duration=0.5, **failure, **fields)
                self.now += 0.5
            elif failure:
                self.emit(Step.RETRY_STOPPED, attempt=number, stop=stop, **failure, **fields)

    def call(self, tool, failures=(None,), *, took=0.25, fallback=None, stop=Stop.EXHAUSTED):
        with self.run(Step.CALL_STARTED, tool) as start:
            self.attempts(failures, took, stop)
            last = failures[-1] or {}
            if last and fallback:
                self.emit(Step.FELL_BACK, source=fallback, **last)
            source = (fallback or "failed") if last else "direct"
            self.emit(Step.CALL_ENDED, duration=self.now - start, attempt=len(failures), source=source, **last)

    def turn(self, id, failures=(None,), *, body=None, stop=Stop.EXHAUSTED, no_tools=DOWN, template=True, took=1):
        with self.run(Step.TURN_STARTED, "answer", turn=id) as start:
            self.attempts(failures, took, stop, body, source="primary")
            last, count, ending = failures[-1], len(failures), {"source": "primary", "state": "success"}
            if last:
                last, count, ending = no_tools, count + 1, {"source": "no_tools", "state": "degraded"}
                self.emit(Step.STAGE_ENTERED, source="no_tools")
                self.attempt(count, no_tools, took, source="no_tools")
            if last and template:
                ending["source"] = "template"
                self.emit(Step.STAGE_ENTERED, source="template")
            elif last:
                ending["state"] = "failed"
            self.emit(Step.TURN_ENDED, duration=self.now - start, attempt=count, **ending, **last or {})

    def save(self, path):
        path.write_bytes(b"".join(map(encode, self.events)))
        return path

    def report(self, folder, turn=None):
        return Report.read(Reader([self.save(folder / "trace.jsonl")]), turn)
