"""How `degrade report` grows with its input: time and peak memory at 100,000 and 1,000,000 events.

Run `python benchmarks/report_scale.py`. Each report runs in a process of its own and also writes the page.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from degrade.core.events import Event, Step, Stop
from degrade.core.failure import Kind
from degrade.traces.file import TraceFile

SIZES = (100_000, 1_000_000)
TOOLS = 40
REPEATS = 3
DOWN = {"kind": Kind.TRANSIENT, "error_type": "ConnectionError"}


def call(rng, now, turn, parent):
    ids = {
        "tool": f"tool_{rng.randrange(TOOLS)}",
        "turn": turn,
        "call": rng.randbytes(16).hex(),
        "parent": parent,
    }
    total = 0.0
    yield Event(Step.CALL_STARTED, now, **ids)
    for attempt in (1, 2, 3):
        took, failure = rng.lognormvariate(-2, 1.5), DOWN if rng.random() < 0.2 else {}
        total += took
        yield Event(Step.ATTEMPT_STARTED, now, attempt=attempt, **ids)
        yield Event(Step.ATTEMPT_ENDED, now, attempt=attempt, duration=took, **ids, **failure)
        if not failure:
            break
        if attempt < 3:
            yield Event(Step.RETRY_SCHEDULED, now, attempt=attempt, duration=0.5, **ids, **failure)
        else:
            yield Event(Step.RETRY_STOPPED, now, attempt=attempt, stop=Stop.EXHAUSTED, **ids, **failure)
    source = "failed" if failure else "direct"
    yield Event(Step.CALL_ENDED, now, attempt=attempt, duration=total, source=source, **ids, **failure)


def events():
    """Turns of three calls each, without end. One turn in a hundred is cut off, as by a killed process."""
    rng, now = random.Random(0), 1_800_000_000.0
    while True:
        now += rng.expovariate(1)
        ids = {"tool": "answer", "turn": rng.randbytes(16).hex(), "call": rng.randbytes(16).hex()}
        yield Event(Step.TURN_STARTED, now, **ids)
        yield Event(Step.ATTEMPT_STARTED, now, attempt=1, source="primary", **ids)
        for _ in range(3):
            yield from call(rng, now, ids["turn"], ids["call"])
        if rng.random() > 0.01:
            ended = {"attempt": 1, "duration": rng.lognormvariate(1, 0.5), "source": "primary", **ids}
            yield Event(Step.ATTEMPT_ENDED, now, **ended)
            yield Event(Step.TURN_ENDED, now, state="success", **ended)


def report(path):
    """The seconds, the processor seconds, the peak megabytes and the number of events read."""
    main = "import sys; from degrade.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", main, "report", path, "--json", "--html", path.with_suffix(".html")]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        read = json.load(process.stdout)["events"]
        usage = os.wait4(process.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, read


def main():
    costs = {}
    print(f"{'events':>10} {'file MB':>8} {'seconds':>8} {'CPU s':>6} {'peak MB':>8} {'write µs/event':>15}")
    with tempfile.TemporaryDirectory() as folder:
        for size in (0, *SIZES):
            trace, writing = TraceFile(Path(folder, f"{size}.jsonl")), 0.0
            for _, event in zip(range(size), events(), strict=False):
                start = time.perf_counter()
                trace(event)
                writing += time.perf_counter() - start
            seconds, cpu, peak, read = min(report(trace.path) for _ in range(REPEATS))
            assert read == size
            costs[size], each = cpu, writing / max(size, 1) * 1e6
            megabytes = trace.path.stat().st_size / 1e6
            print(f"{size:>10,} {megabytes:>8.0f} {seconds:>8.2f} {cpu:>6.2f} {peak:>8.0f} {each:>15.1f}")
    small, large = (costs[size] for size in SIZES)
    net = (large - costs[0]) / (small - costs[0])
    print(f"Ten times the events take {large / small:.1f} times the CPU time, or {net:.1f} without start-up.")


if __name__ == "__main__":
    main()
