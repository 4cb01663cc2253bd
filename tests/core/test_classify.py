import asyncio
import errno
import gc
import os
import re
import sqlite3
import subprocess
import sys
import weakref
from contextlib import closing
from datetime import UTC, datetime, timedelta

import agents
import attrs
import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langgraph import errors as langgraph
from mcp.server.mcpserver import exceptions as mcp_server
from mcp.shared.exceptions import UrlElicitationRequiredError
from pydantic_ai import exceptions as pydantic_ai

from degrade.core import errors
from degrade.core.classify import REFUSED, chain, classify, is_evidence, matches, reason, structured
from degrade.core.errors import RateLimitError, Rejected, ToolExecutionError, WiringError
from degrade.core.failure import Failure, Health, Kind, Trait
from degrade.core.world import runtime


class Vendor(Exception):
    def __init__(self, **attributes):
        super().__init__("token sk-secret")
        vars(self).update(attributes)


def caused(error, cause):
    error.__cause__ = cause
    return error


def during(error, context):
    error.__context__ = context
    return error


def group(*members):
    return BaseExceptionGroup("several", members)


def verdict(error):
    failure = classify(error)
    return failure.kind, failure.trait


@pytest.fixture
def configure(monkeypatch):
    return lambda table: monkeypatch.setattr(
        runtime.world, "settings", attrs.evolve(runtime.world.settings, errors=table)
    )


TRANSIENT = Kind.TRANSIENT, None
UNRECOGNISED = Kind.BROKEN, Trait.UNRECOGNISED
FINAL = Kind.BROKEN, Trait.FINAL
STOP = Kind.CONTROL, None
PAUSE = Kind.CONTROL, Trait.PAUSE
REPROMPT = Kind.CONTROL, Trait.REPROMPT


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), TRANSIENT),
        (TimeoutError(), TRANSIENT),
        (OSError(errno.EHOSTUNREACH, "no route"), TRANSIENT),
        (PermissionError(), (Kind.REJECTED, None)),
        (FileNotFoundError(), UNRECOGNISED),
        (Vendor(should_retry=True), TRANSIENT),
        (Vendor(should_retry=False, retry_after=3), FINAL),
        (Vendor(should_retry=False, status_code=503), FINAL),
        (Vendor(should_retry=False, status_code=403), (Kind.REJECTED, Trait.FINAL)),
        (Vendor(should_retry="no"), UNRECOGNISED),
        (Vendor(should_retry=1), UNRECOGNISED),
        (Vendor(retry_after=3), TRANSIENT),
        (Vendor(retry_after=0), UNRECOGNISED),
        (Vendor(retry_after=3, status_code=403), (Kind.REJECTED, None)),
        (Vendor(code="UNAVAILABLE"), UNRECOGNISED),
        (type("APITimeoutError", (Exception,), {})(), UNRECOGNISED),
        (ToolExecutionError("down", should_retry=True), TRANSIENT),
        (caused(ToolExecutionError("no"), TimeoutError()), FINAL),
        (RateLimitError(), TRANSIENT),
        (Rejected("no"), (Kind.REJECTED, Trait.FINAL)),
        (errors.ToolsDisabled(), (Kind.REJECTED, Trait.FINAL)),
        (errors.CircuitOpen("open"), (Kind.UNAVAILABLE, Trait.FINAL)),
        (caused(errors.AttemptTimeout(), asyncio.CancelledError()), TRANSIENT),
        (errors.ResultRefused("bad"), TRANSIENT),
        (caused(errors.Escalated("told", "i"), TimeoutError()), (Kind.TRANSIENT, Trait.FINAL)),
        (errors.Escalated("told", "i"), FINAL),
        (caused(RuntimeError(), caused(Vendor(), TimeoutError())), TRANSIENT),
        (during(KeyError("bug"), ConnectionError()), UNRECOGNISED),
        (group(TimeoutError(), group(ConnectionError())), TRANSIENT),
        (group(TimeoutError(), KeyError()), UNRECOGNISED),
        (group(KeyError(), PermissionError()), (Kind.REJECTED, None)),
        (group(PermissionError(), errors.InProgress()), (Kind.REJECTED, Trait.FINAL)),
        (group(KeyError(), langgraph.GraphInterrupt()), PAUSE),
        (group(pydantic_ai.UsageLimitExceeded("x"), langgraph.GraphInterrupt()), STOP),
        (group(KeyError(), KeyboardInterrupt()), STOP),
        (caused(agents.UserError("tool failed"), pydantic_ai.ApprovalRequired()), PAUSE),
        (caused(TimeoutError(), KeyboardInterrupt()), STOP),
        (caused(RuntimeError(), asyncio.CancelledError()), STOP),
        (caused(pydantic_ai.UnexpectedModelBehavior("x"), pydantic_ai.ModelRetry("x")), (Kind.BROKEN, None)),
        (caused(mcp_server.UnexpectedToolError("crashed"), TimeoutError()), TRANSIENT),
    ],
    ids=repr,
)
def test_kind_and_trait(error, expected):
    assert verdict(error) == expected


def test_a_note_does_not_change_how_a_builtin_is_classified():
    for cls in vars(sys.modules["builtins"]).values():
        if isinstance(cls, type) and issubclass(cls, BaseException) and "Group" not in cls.__name__:
            error = cls.__new__(cls)
            bare = classify(error, tool="track", health=Health.DEGRADED)
            error.add_note("tried twice")
            assert bare == classify(error, tool="track", health=Health.DEGRADED)
            assert (bare.tool, bare.health) == ("track", Health.DEGRADED)


@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        (asyncio.CancelledError(), STOP),
        (KeyboardInterrupt(), STOP),
        (SystemExit(), STOP),
        (GeneratorExit(), STOP),
        (pydantic_ai.ModelRetry("again"), REPROMPT),
        (pydantic_ai.ApprovalRequired(), PAUSE),
        (pydantic_ai.CallDeferred(), PAUSE),
        (pydantic_ai.SkipToolExecution(None), STOP),
        (pydantic_ai.RunTimedOut("too long"), STOP),
        (langgraph.GraphInterrupt(), PAUSE),
        (langgraph.ParentCommand(None), STOP),
        (langgraph.GraphRecursionError(), STOP),
        (ModelCallLimitExceededError(1, 1, 1, 1), STOP),
        (agents.MaxTurnsExceeded("enough"), STOP),
        (agents.InputGuardrailTripwireTriggered.__new__(agents.InputGuardrailTripwireTriggered), STOP),
        (UrlElicitationRequiredError([]), PAUSE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nothing_catches_control_flow(signal, expected, configure):
    configure({BaseException: Kind.TRANSIENT, type(signal): Kind.TRANSIENT})
    failure = classify(signal)
    assert (failure.kind, failure.trait) == expected
    assert failure.maybe_applied is (expected is STOP)
    assert not matches(lambda failure: True, failure) and not matches(BaseException, failure)
    wrapped = classify(caused(agents.UserError("tool failed"), signal))
    assert (wrapped.kind, wrapped.trait, wrapped.maybe_applied) == (*expected, True)


@pytest.mark.parametrize("cause", [TimeoutError(), asyncio.CancelledError()], ids=repr)
@pytest.mark.parametrize(
    "cls", [*errors.Conclusive.__subclasses__(), errors.LedgerError, WiringError, errors.TurnFailed]
)
def test_our_conclusive_errors_are_final_whatever_their_cause(cls, cause, configure):
    configure({Exception: Kind.TRANSIENT})
    error = caused(cls.__new__(cls), cause)
    error.retry_after = 30
    assert classify(error) == Failure(error, Kind.BROKEN, 30, trait=Trait.FINAL)


def test_asyncio_time_limits_are_transient():
    async def limited():
        async with asyncio.timeout(0):
            await asyncio.Event().wait()

    async def waited():
        await asyncio.wait_for(asyncio.Event().wait(), 0.001)

    for run in (limited, waited):
        with pytest.raises(TimeoutError) as caught:
            asyncio.run(run())
        assert isinstance(caught.value.__cause__, asyncio.CancelledError)
        assert verdict(caught.value) == verdict(caused(RuntimeError(), caught.value)) == TRANSIENT


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (Vendor(retry_after=timedelta(minutes=1)), 60),
        (Vendor(status_code=429, headers={"Retry-After": "3"}), 3),
        (RateLimitError("3"), 3),
        (Vendor(retry_after="Sat, 01 Jan 2000 00:00:00 GMT"), 0),
        (Vendor(retry_after=datetime(2000, 1, 1, tzinfo=UTC)), 0),
        (caused(Vendor(), RateLimitError(2)), 2),
        (group(RateLimitError(2), RateLimitError(9), TimeoutError()), 9),
        *((Vendor(retry_after=bad), None) for bad in (float("nan"), float("inf"), 10**400, -1, True, "soon", [])),
    ],
)
def test_retry_after(error, seconds):
    assert classify(error).retry_after == seconds


def test_an_http_date_is_counted_from_the_worlds_clock(monkeypatch):
    monkeypatch.setattr(runtime.world.clock, "time", lambda: 40.0)
    for date in ("Thu, 01 Jan 1970 00:01:40 GMT", "Thu Jan  1 00:01:40 1970"):
        assert classify(Vendor(headers={"retry-after": date})).retry_after == 60


def test_the_configured_table_comes_first(configure):
    configure({ConnectionError: Kind.BROKEN, Vendor: Kind.TRANSIENT, "E7": Kind.REJECTED, 503: Kind.UNAVAILABLE})
    assert verdict(ConnectionResetError()) == (Kind.BROKEN, None)
    assert verdict(Vendor(should_retry=False)) == TRANSIENT
    assert verdict(Vendor(code="E7", status_code=503)) == (Kind.REJECTED, None)
    assert verdict(caused(TimeoutError(), Vendor(status_code=503))) == (Kind.UNAVAILABLE, None)
    assert classify(caused(Rejected("no"), Vendor())).kind is Kind.REJECTED
    assert verdict(TimeoutError()) == TRANSIENT


def test_a_locked_sqlite_database_is_transient_and_a_missing_table_is_not(tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / "db")) as one,
        closing(sqlite3.connect(tmp_path / "db", timeout=0)) as two,
    ):
        with pytest.raises(sqlite3.OperationalError) as missing:
            two.execute("select * from nowhere")
        one.execute("begin exclusive")
        with pytest.raises(sqlite3.OperationalError) as locked:
            two.execute("begin exclusive")
    assert (verdict(locked.value), verdict(missing.value)) == (TRANSIENT, UNRECOGNISED)


def test_postgresql_errors_go_by_sqlstate():
    for state in ("40001", "40P01", "55P03", "57P01", "57P03", "53300", "40003", "08007"):
        assert verdict(psycopg.errors.lookup(state)()) == TRANSIENT
    for state in ("28P01", "23505", "42P01"):
        assert verdict(psycopg.errors.lookup(state)()) == UNRECOGNISED
    assert verdict(psycopg.OperationalError("connection failed: Connection refused")) == TRANSIENT
    assert verdict(psycopg.OperationalError("FATAL: password authentication failed")) == UNRECOGNISED
    assert not is_evidence(classify(during(Rejected("no"), psycopg.errors.lookup("08007")())), None)


class Odd(Exception):
    def __getattr__(self, name):
        raise RuntimeError(name)

    def __str__(self):
        raise RuntimeError

    def __eq__(self, other):
        raise RuntimeError


def test_raising_properties_do_not_hide_what_is_known():
    assert verdict(Odd()) == UNRECOGNISED
    assert verdict(caused(Odd(), TimeoutError())) == TRANSIENT
    assert reason(classify(Odd())) == "Odd"
    assert verdict(Vendor(response=Odd(), headers=Odd(), status_code=400)) == (Kind.REJECTED, None)


FIELDS = "should_retry retry_after maybe_applied status_code status code type response headers details error"
NAMES = st.sampled_from(FIELDS.split())
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(NAMES, ANYTHING))
def test_no_attribute_hides_a_pause_in_the_cause(attributes):
    failure = classify(caused(Vendor(**attributes), langgraph.GraphInterrupt()))
    assert (failure.kind, failure.trait) == PAUSE


def test_cycles_and_endless_chains_end():
    first, second = Vendor(), Vendor()
    caused(first, caused(second, first))
    assert list(chain(first)) == [first, second]
    assert verdict(first) == UNRECOGNISED
    long = wide = TimeoutError()
    for _ in range(20_000):
        long = caused(Vendor(), long)
    assert verdict(long) == UNRECOGNISED and len(list(chain(long))) == 10_000
    assert not is_evidence(classify(during(Rejected("no"), long)), None)
    for _ in range(60):
        wide = group(wide, wide)
    assert verdict(wide) == TRANSIENT
    assert classify(group(*(Rejected("no") for _ in range(10_001)), TimeoutError())).maybe_applied


def test_classes_made_on_the_fly_are_let_go():
    error = type("Passing", (Exception,), {})()
    classify(error)
    cls = weakref.ref(type(error))
    del error
    for _ in range(600):
        classify(type("Passing", (Exception,), {})())
    gc.collect()
    assert cls() is None


def test_no_client_is_imported():
    code = "import sys, degrade.core.classify as c; c.classify(OSError()); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"email.utils", "openai", "httpx", "requests", "psycopg"} & set(loaded.split())


@pytest.mark.parametrize(
    ("error", "maybe_applied", "evidence"),
    [
        (Rejected("no"), False, True),
        (Vendor(maybe_applied=0), True, False),
        (errors.CircuitOpen("open"), True, False),
        (errors.ToolsDisabled(), True, False),
        (pydantic_ai.ToolFailed("no"), True, False),
        (caused(Vendor(), Rejected("no")), True, False),
        (group(Rejected("no"), group(RateLimitError())), False, True),
        (group(Rejected("no"), TimeoutError()), True, False),
        (group(Rejected("no"), during(RateLimitError(), TimeoutError())), False, False),
        (during(pydantic_ai.ModelRetry("again"), KeyError()), False, True),
        (during(pydantic_ai.ModelRetry("again"), during(KeyError(), TimeoutError())), False, False),
        (caused(langgraph.GraphInterrupt(), errors.OutcomeUnknown("?", "w")), False, False),
        (during(Rejected("no"), ToolExecutionError("down", should_retry=True)), False, False),
        (during(Rejected("no"), RateLimitError()), False, True),
        (caused(ToolExecutionError("not sent", maybe_applied=False), TimeoutError()), False, True),
    ],
    ids=repr,
)
def test_evidence_that_nothing_was_done(error, maybe_applied, evidence):
    failure = classify(error)
    assert (failure.maybe_applied, is_evidence(failure, None)) == (maybe_applied, evidence)


def test_from_none_does_not_hide_a_timeout():
    with pytest.raises(Rejected) as caught:
        try:
            raise TimeoutError
        except TimeoutError:
            raise Rejected("Try again.") from None
    assert not is_evidence(classify(caught.value), None)
    assert is_evidence(classify(caught.value), caught.value.__context__)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (caused(Vendor(), Vendor(status_code=422)), True),
        (caused(OSError("all failed"), group(ConnectionRefusedError(), ConnectionRefusedError())), True),
        (caused(OSError("all failed"), group(ConnectionRefusedError(), TimeoutError())), False),
        (during(caused(OSError("all failed"), group(ConnectionRefusedError())), TimeoutError()), False),
        (group(Vendor(status_code=422), TimeoutError()), False),
        (caused(Vendor(status_code=404), TimeoutError()), False),
        (caused(TimeoutError(), Vendor(status_code=429)), False),
        (caused(errors.OutcomeUnknown("?", "w"), Vendor(status_code=422)), False),
        (pydantic_ai.ModelHTTPError(429, "small", in_stream=True), False),
        (during(KeyError(), Vendor(status_code=422)), False),
    ],
    ids=repr,
)
def test_refusal_through_wrappers_and_groups(error, expected):
    assert REFUSED(classify(error)) is expected


def test_classes_match_through_causes_and_groups():
    failure = classify(group(KeyError(), caused(Vendor(), TimeoutError())))
    assert matches(LookupError, failure) and matches((ValueError, TimeoutError), failure)
    assert not matches((), failure) and not matches(ValueError, failure)
    assert not matches(KeyError, failure, every=True) and matches((KeyError, Vendor), failure, every=True)
    assert not matches(TimeoutError, classify(during(KeyError(), TimeoutError())))


def test_a_predicate_that_raises_is_logged_and_does_not_match(caplog):
    failure = classify(Vendor())
    assert matches(lambda failure: failure.kind is Kind.BROKEN, failure)
    assert not matches(lambda failure: failure.error.missing, failure)
    assert "AttributeError" in caplog.text


def test_only_messages_written_to_be_shown_are_shown():
    for cls in (Rejected, ToolExecutionError, pydantic_ai.ToolFailed, mcp_server.ToolError):
        assert reason(classify(cls("No such order."))) == "No such order."
    assert classify(pydantic_ai.ToolFailed("x")).kind is classify(mcp_server.ToolError("x")).kind is Kind.REJECTED
    assert reason(classify(mcp_server.UnexpectedToolError("sk-secret"))) == "UnexpectedToolError"
    assert reason(classify(caused(Vendor(), Vendor(status_code=503)))) == "Vendor (HTTP 503)"
    assert len(reason(classify(Rejected("long " * 1000)))) == 1000


@pytest.mark.parametrize(
    "body",
    [{"should_retry": "no"}, {"should_retry": lambda self: True}, {"retry_after": "3"}, {"retry_after": -1}],
)
def test_structured_refuses_wrong_values(body):
    with pytest.raises(WiringError, match=rf"Busy\.{next(iter(body))} is"):
        structured(type("Busy", (Exception,), body))


def test_structured_returns_an_exception_class_and_refuses_others():
    for body in ({"should_retry": True, "retry_after": timedelta(1)}, {"retry_after": property()}, {}):
        cls = type("Busy", (Exception,), body)
        assert structured(cls) is cls
    with pytest.raises(WiringError, match="exception classes"):
        structured(type("Busy", (), {"should_retry": True}))


TYPED = """\
from datetime import timedelta
from degrade.core.classify import structured
@structured
class Busy(Exception):
    should_retry = True
    queue: int = 0
@structured
class Later(Exception):
    @property
    def retry_after(self) -> timedelta: return timedelta(1)
@structured  # refused
class Worded(Exception):
    should_retry = "no"
@structured  # refused
class Silent(Exception): ...
length: int = structured(Busy)().queue
name: str = Busy().queue  # refused
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_enforce_structured(checker, tmp_path, request):
    (tmp_path / "case.py").write_text(TYPED)
    options = {"mypy": ["--follow-imports=silent"], "pyright": ["--pythonpath", sys.executable]}[checker]
    environment = {
        **os.environ,
        "PYTHONPATH": str(request.config.rootpath),
        "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1",
    }
    command = [sys.executable, "-m", checker, *options, "case.py"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"case\.py:(\d+)\S* (?:- )?error", output)}
    # An older mypy blames the class, and a newer one its decorator.
    found = {number - TYPED.splitlines()[number - 1].startswith("class") for number in found}
    assert found == {number for number, line in enumerate(TYPED.splitlines(), 1) if "refused" in line}, output
