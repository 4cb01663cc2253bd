import contextvars
import json
import os
import subprocess
import sys
import threading

import attrs
import pytest

from degrade.core.clock import Clock
from degrade.core.events import Event, Step
from degrade.core.world import Settings, World, enter, runtime
from degrade.traces.file import TraceFile
from degrade.traces.format import Line
from degrade.traces.reader import Reader


@pytest.fixture
def world():
    before = runtime.world
    enter(World(Clock()))
    yield runtime.world
    enter(before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def stored(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def started(tool, attempt=None):
    return Event(Step.CALL_STARTED, 1.5, tool, attempt=attempt)


def test_a_line_has_the_version_and_only_the_fields_that_are_set(path):
    TraceFile(path)(started("查询\n"))
    assert stored(path) == [{"v": 1, "name": "call_started", "time": 1.5, "tool": "查询\n"}]


def test_every_field_of_an_event_has_a_place_in_the_format():
    assert set(Line.__struct_fields__) == {"v", *attrs.fields_dict(Event)}


def test_with_attaches_until_the_outermost_exit(world, path):
    world.emit(Step.CALL_STARTED, tool="before")
    with TraceFile(path) as trace:
        with trace:
            world.emit(Step.CALL_STARTED, tool="inner")
        world.emit(Step.CALL_STARTED, tool="outer")
    world.emit(Step.CALL_STARTED, tool="after")
    assert [line["tool"] for line in stored(path)] == ["inner", "outer"]
    assert runtime.unwatched is world


def test_attached_and_configured_writes_each_event_once(world, path):
    trace = TraceFile(path)

    def noisy(event):
        if event.tool == "both":
            contextvars.Context().run(world.emit, Step.CALL_STARTED, tool="nested")  # as another thread might

    world.update(settings=Settings(observers=(noisy, trace)))
    with trace:
        world.emit(Step.CALL_STARTED, tool="both")
    world.emit(Step.CALL_STARTED, tool="configured")
    assert [line["tool"] for line in stored(path)] == ["both", "nested", "configured"]
    assert not trace._heard


def test_a_bad_path_fails_at_once(tmp_path):
    with pytest.raises(OSError, match=tmp_path.name):
        TraceFile(tmp_path)


def test_it_survives_a_change_of_directory_and_rotation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace = TraceFile("logs/trace.jsonl")
    monkeypatch.chdir("logs")
    trace(started("old"))
    os.rename("trace.jsonl", "trace.1")
    trace(started("new"))
    assert [line["tool"] for line in stored(tmp_path / "logs/trace.jsonl")] == ["new"]


def test_a_line_cut_off_anywhere_does_not_swallow_the_next_event(path):
    trace = TraceFile(path)
    trace(started("死"))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        trace(started("next"))
        assert [line.tool for line in Reader([path])] == ["next"]


def test_threads_keep_their_lines_whole_and_in_order(path):
    trace = TraceFile(path)
    threads = [
        threading.Thread(target=lambda name=name: [trace(started(name, n)) for n in range(300)]) for name in "abcdefgh"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    lines = stored(path)
    for name in "abcdefgh":
        assert [line["attempt"] for line in lines if line["tool"] == name] == list(range(300))


WRITER = """
import os, sys
from degrade.core.events import Step
from degrade.core.world import runtime
from degrade.traces.file import TraceFile

with TraceFile(sys.argv[1]):
    runtime.world.emit(Step.TURN_STARTED)
    child = os.fork()
    for n in range(500):
        runtime.world.emit(Step.CALL_STARTED, tool=str(os.getpid()), attempt=n, turn="x" * 5000)
    if child:
        os.waitpid(child, 0)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_that_fork_and_are_killed_lose_and_double_nothing(path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [-9] * 3
    by_process = {}
    for line in stored(path):
        by_process.setdefault(line.get("tool"), []).append(line.get("attempt"))
    assert by_process.pop(None) == [None] * 3
    assert list(by_process.values()) == [list(range(500))] * 6
