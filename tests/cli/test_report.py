"""`degrade report` on traces of real tools and turns."""

import functools
import json
import sys

import pytest

import degrade
from degrade import FallbackPolicy, TraceFile, TurnInput
from degrade.cli import main, report
from degrade.traces import reader
from degrade.traces.statistics import Cause
from tests.support.modes import Call, Faults

SECRET = "sk-live-51Hx"


@pytest.fixture
def path(box, tmp_path):
    with TraceFile(tmp_path / "trace.jsonl") as trace:
        yield trace.path


@pytest.fixture
def run(path, capsys):
    def run(*options, code=0):
        assert main(["report", str(path), *map(str, options)]) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def data(run):
    return lambda *options: json.loads(run("--json", *options).out)


@pytest.fixture
def ask(mode):
    """Runs a turn whose tool needs a retry, and whose model is down."""

    def ask(turn_id):
        service = Faults(degrade.RateLimitError(2))

        @degrade.retryable
        @mode.fn
        def track():
            service()

        @degrade.turn(FallbackPolicy(max_attempts=1), template="Sorry")
        @mode.fn
        def answer(inp: TurnInput):
            if not inp.skip_tool_calls:
                yield Call(track)
            raise ConnectionError

        mode.call(answer, TurnInput("hi", turn_id=turn_id))

    return ask


def test_the_figures_match_what_a_tool_really_did(mode, box, data, run):
    @degrade.retryable(first_wait=0)
    @degrade.defaults_to("unknown")
    @mode.fn
    def track(seconds, service):
        box.clock.advance(seconds)
        service()
        return "in transit"

    for n in range(1, 61):
        mode.call(track, n / 100, Faults())
    for _ in range(35):
        mode.call(track, 0.5, Faults(degrade.RateLimitError(2)))
    for _ in range(5):
        mode.call(track, 3, Faults(then=ConnectionError()))
    found = data()
    figures = found["tools"]["track"]
    assert (found["events"], found["unfinished"]) == (len(box.events), 0)
    assert figures["latency"] == {"count": 100, "p50": 0.5, "p95": 3, "p99": 9, "max": 9}
    assert figures["answered_by"] == {"direct": 95, "default": 5}
    assert figures["errors"] == {"RateLimitError": 35, "ConnectionError": 15}
    assert (figures["retried"], figures["retry_helped"], figures["added_load"]) == (40, 35, 0.45)
    assert [(each["code"], each["sample"]) for each in figures["advice"]] == [
        ("@times_out(1.68)", 95),
        ("@retryable(max_attempts=3)", 45),
        ("@retryable(first_wait=2, max_retry_wait=2)", 35),
    ]
    assert "@times_out(1.68)  (sample: 95)\n      Three times the P95" in run().out


class TooLong(Exception):
    status_code = 400
    code = "context_length_exceeded"


def test_real_failed_turns_are_sorted_by_cause(mode, data):
    @degrade.irreversible
    @mode.fn
    def send_sms(text: str):
        pass

    @degrade.retryable
    @mode.fn
    def model():
        raise ConnectionError

    @degrade.turn(template="Sorry")
    @mode.fn
    def answer(inp: TurnInput):
        case = inp.turn_id
        if case == "conflict" and not inp.skip_tool_calls:
            yield Call(send_sms, f"wording {inp.attempt}")
        if case == "spent below":
            yield Call(model)
        if case == "bug" or (case == "then a bug" and inp.attempt == 2):
            raise KeyError
        raise TooLong if case == "long" and inp.skip_tool_calls else ConnectionError

    for case in ("bug", "spent", "spent below", "then a bug", "long", "conflict"):
        mode.call(answer, TurnInput("hi", turn_id=case))
    assert {each["cause"]: each["examples"] for each in data()["failed_turns"]} == {
        Cause.NEVER_RETRIED: ["bug"],
        Cause.USED_UP: ["spent", "spent below"],
        Cause.CUT_SHORT: ["then a bug"],
        Cause.CONTEXT_TOO_LONG: ["long"],
        Cause.WRITE_CONFLICT: ["conflict"],
    }
    assert data()["tools"]["send_sms"]["refusals"] == {"WriteConflict": 1}


def test_a_stream_is_timed_to_its_last_chunk_and_can_break_off(mode, box, data):
    @degrade.turn(template="Sorry")
    @mode.gen
    def answer(inp: TurnInput):
        box.clock.advance(1)
        yield "first"
        box.clock.advance(9)
        if inp.turn_id == "broken":
            raise ConnectionError

    for turn_id in ("whole", "broken"):
        mode.drain(answer(TurnInput("hi", turn_id=turn_id)), [])
    found = data()
    figures, (failed,) = found["turns"]["answer"], found["failed_turns"]
    assert (figures["successful_attempts"]["count"], figures["successful_attempts"]["p95"]) == (1, 10)
    assert figures["failures"] == {"transient": 1}
    assert (failed["cause"], failed["errors"]) == (Cause.BROKE_OFF, {"ConnectionError": 1})


def test_a_tool_seen_through_a_wrapper_counts_once(mode, data):
    @degrade.retryable(max_attempts=2)
    @mode.fn
    def track(service):
        service()

    @mode.fn
    @functools.wraps(track, assigned=["__name__"], updated=())
    def wrapper(service):
        yield Call(track, service)

    for service in (Faults(), Faults(ConnectionError()), Faults(then=ConnectionError())):
        mode.outcome(wrapper, service)
    found = data()["tools"]["track"]
    assert (found["answered_by"], found["stops"]) == ({"direct": 2, "failed": 1}, {"exhausted": 1})
    assert [(each["tried"], each["succeeded"]) for each in found["attempts"]] == [(3, 1), (2, 1)]


def test_tables_show_figures_causes_and_reasons(ask, run):
    ask("t-1")
    words = " ".join(run().out.split())
    assert "track 1 2 s 2 s 2 s direct 1" in words
    assert "track transient 1 1 of 1 (100%) 100%" in words
    assert "answer never retried template 1 ConnectionError 1 --turn t-1 # answer: never retried" in words
    assert "for track No advice on timeout (sample: 1) Too few to judge: 1 successful attempt" in words


def test_a_timeline_shows_one_turn_only(ask, run, data):
    for turn_id in ("t-1", "t-10", "t-2"):
        ask(turn_id)
    rows = [" ".join(row.split()) for row in run("--turn", "t-1").out.splitlines() if ".000" in row]
    assert rows[3:7] == [
        "0.000 · track attempt 1 started",
        "0.000 · track attempt 1 raised RateLimitError (transient) after 0 s, retry_after 2 s",
        "0.000 · track waits 2 s to retry",
        "2.000 · track attempt 2 started",
    ]
    assert rows[-1] == "2.000 answer turn ended after 2 s: degraded, at stage template, ConnectionError (transient)"
    assert [each["turn"] for each in data("--turn", "t-1")["timeline"]] == ["t-1"] * len(rows)
    assert "No event belongs to turn 't-3'" in run("--turn", "t-3", code=2).err


def test_a_turn_id_cannot_drive_the_terminal(ask, run):
    turn_id = "[red]\x1b[2J"
    ask(turn_id)
    for out in (run().out, run("--turn", turn_id).out):
        assert "\x1b" not in out and r"[red]\x1b[2J" in out


def test_a_secret_is_in_no_trace_or_report(mode, path, run, tmp_path):
    @degrade.retryable
    @degrade.escalates
    @mode.fn
    def track(token):
        raise ConnectionError(f"https://user:{token}@shop.example")

    @degrade.idempotent(key="token")
    @degrade.escalates
    @mode.fn
    def book(token: str):
        raise degrade.ToolExecutionError(token, should_retry=True, maybe_applied=False)

    @degrade.idempotent(key="token")
    @mode.fn
    def pay(token: str):
        return token

    @degrade.turn(template=SECRET)
    @mode.fn
    def answer(inp: TurnInput):
        for tool in (track, book, pay):
            yield Call(degrade.outcome, tool, inp.user_message)
        raise ValueError(inp.user_message)

    inp = TurnInput(SECRET, turn_id="t", user_id=SECRET, session_id=SECRET, metadata={"key": SECRET})
    assert SECRET in str(mode.call(answer, inp).error)
    page, shown = tmp_path / "page.html", [path.read_text()]
    for options in ([], ["--json"], ["--turn", "t"], ["--turn", "t", "--json"]):
        shown += ["".join(run("--html", page, *options)), page.read_text(encoding="utf-8")]
    for text in shown:
        assert "ValueError" in text and SECRET not in text


def test_a_cut_off_last_line_is_a_warning(ask, path, run):
    ask("t-1")
    path.write_bytes(path.read_bytes()[:-30])
    out, err = run("--json")
    assert (json.loads(out)["skipped_lines"], json.loads(out)["unfinished"]) == (1, 1)
    assert "trace.jsonl: skipped 1 damaged line" in err


def test_an_empty_trace_says_so(run, data, tmp_path):
    assert run("--html", tmp_path / "out" / "page.html").out.strip() == "The trace has no events yet."
    assert data()["events"] == 0


def test_a_missing_file_is_one_line(run):
    err = run("absent.jsonl", code=2).err
    assert err.count("\n") == 1 and "absent.jsonl" in err


def test_the_page_never_replaces_a_trace(path, run, tmp_path):
    (tmp_path / "link").symlink_to(path)
    for page in (path, tmp_path / "link", tmp_path / "first of a glob.jsonl"):
        assert "would write over the trace" in run("--html", page, code=2).err
    assert path.read_bytes() == b""


def test_only_a_long_run_shows_progress(ask, run, monkeypatch):
    ask("t-1")
    monkeypatch.setattr(reader, "_PROGRESS_LINES", 1)
    monkeypatch.setattr(report, "PROGRESS_EVERY", 3600)
    assert run("--json").err == ""
    monkeypatch.setattr(report, "PROGRESS_EVERY", 0)
    out, err = run("--json")
    assert json.loads(out)["events"] == err.count("Read ") and err.endswith("(100%)\n")


def test_json_and_the_page_need_no_rich(ask, run, data, monkeypatch, tmp_path):
    ask("t-1")
    monkeypatch.setitem(sys.modules, "rich.console", None)
    assert data("--html", tmp_path / "page.html")["turns"]["answer"]["runs"] == 1
    assert "`cli` extra" in run(code=2).err
