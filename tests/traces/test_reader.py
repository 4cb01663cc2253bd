import gzip
from pathlib import Path

import pytest

from degrade.traces.reader import MAX_LINE, Reader, TraceError

# Written by the first release. Never regenerate it: every later release has to read it.
VERSION_1 = Path(__file__).with_name("version1.jsonl")
SAMPLE = VERSION_1.read_bytes()
EVENTS = SAMPLE.count(b"\n")


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "trace.jsonl").write_bytes(content)
        reader = Reader([tmp_path / "trace.jsonl"])
        return list(reader), [(each.first_line, each.lines) for each in reader.skipped]

    return read


def test_version_1_opens():
    lines = list(Reader([VERSION_1]))
    assert len(lines) == EVENTS
    failed = next(line for line in lines if line.kind)
    assert (failed.name, failed.tool, failed.turn) == ("attempt_ended", "track_order", "t-1")
    assert (failed.attempt, failed.duration, failed.retry_after) == (1, 0.25, 2)
    assert (failed.kind, failed.error_type, failed.parent) == ("transient", "RateLimitError", lines[0].call)
    assert (lines[-1].time, lines[-1].source, lines[-1].state) == (1_800_000_004.25, "template", "degraded")
    assert {line.stop for line in lines} == {None, "exhausted", "fatal"}
    assert [line.record for line in lines if line.record] == ["w-1"]
    assert any(line.overflow for line in lines)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.replace(b"\n", b"\r\n"),
        b"\n" + SAMPLE.replace(b"\n", b"\n\n \t\n"),
        b"\xef\xbb\xbf" + SAMPLE,
        SAMPLE.rstrip(),
        SAMPLE.replace(b'"v":1,', b'"added_later": {"a": [1]}, "v": 1, '),
    ],
    ids=["crlf", "blank lines", "byte order mark", "no last newline", "unknown field"],
)
def test_the_same_trace_saved_another_way_reads_the_same(read, content):
    assert read(content) == read(SAMPLE)


def test_a_cut_off_last_line_is_skipped_and_counted(read):
    assert read(SAMPLE[:-20]) == (read(SAMPLE)[0][:-1], [(EVENTS, 1)])
    assert read(SAMPLE[:20]) == ([], [(1, 1)])


@pytest.mark.parametrize(
    "damage",
    [
        b"\0\0\xff\xfe",
        b"[1]",
        b'{"v":1,"name":"call_ended","time":"noon"}',
        b'{"v":1,"name":"call_ended","time":1e300}',
        b'{"x":' + b"[" * 100_000,
    ],
    ids=range(5),
)
def test_damage_in_the_middle_costs_only_its_line(read, damage):
    assert read(SAMPLE + damage + b"\n" + SAMPLE) == (read(SAMPLE)[0] * 2, [(EVENTS + 1, 1)])


@pytest.mark.parametrize("line", [b'{"v":2,"name":"call_started","time":1}', b'{"v":2,"time":"another shape"}'])
def test_a_newer_version_asks_for_an_upgrade(read, line):
    with pytest.raises(TraceError, match=rf"line {EVENTS + 1}, is in trace format 2.*Upgrade degrade"):
        read(SAMPLE + line)


@pytest.mark.parametrize(
    "content",
    [b"a,b\n1,2\n", gzip.compress(SAMPLE), SAMPLE.decode().encode("utf-16")],
    ids=["csv", "gzip", "utf-16"],
)
def test_a_file_that_is_no_trace_is_refused(read, content):
    with pytest.raises(TraceError, match=r"trace\.jsonl holds no trace events.*uncompressed UTF-8"):
        read(content)


def test_an_endless_line_is_refused(read):
    with pytest.raises(TraceError, match="line 1, is longer than"):
        read(b"x" * 2 * MAX_LINE)


def test_a_file_named_twice_is_read_once():
    assert len(list(Reader([VERSION_1, VERSION_1.parent / ".." / "traces" / VERSION_1.name]))) == EVENTS
