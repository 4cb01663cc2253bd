import json
import subprocess
import sys
import textwrap

import pytest

SOUND = """
@times_out(2)
def backup(order_id): ...

@times_out(3)
@degrades_to(backup)
@cached_fallback(max_age=60)
def track(order_id): ...
"""


@pytest.fixture
def check(tmp_path):
    def check(*arguments, **modules):
        for name, source in modules.items():
            header = "from degrade import Circuit, FallbackPolicy, turn; from degrade.decorators import *"
            (tmp_path / f"{name}.py").write_text(header + "\n" + textwrap.dedent(source).lstrip("\n"))
        command = [sys.executable, "-m", "degrade", "check", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return check


def findings(done):
    return [(each["level"], each["where"], each["message"]) for each in json.loads(done.stdout)["findings"]]


@pytest.mark.parametrize("name", ["app", "app.py"])
def test_sound_wiring_prints_each_plan_once_and_touches_no_ledger(check, tmp_path, name):
    done = check(name, app=SOUND + "@defers\n@idempotent('order_id')\ndef ship(order_id): ...")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("track (read)") == 1
    assert "alternative backup" in done.stdout and "worst case: 5 s" in done.stdout
    assert done.stdout.endswith("3 tools, 0 errors, 0 warnings\n")
    assert not (tmp_path / ".degrade").exists()


def test_json_is_not_spoilt_by_what_the_module_prints(check):
    report = json.loads(check("app", "--json", app=SOUND + "print('starting')").stdout)
    assert [(each["name"], each["where"], each["worst_case"]) for each in report["tools"]] == [
        ("backup", "app.py:2", 2),
        ("track", "app.py:5", 5),
    ]
    assert "alternative backup" in report["tools"][1]["steps"]


def test_every_mistake_is_reported_once_whether_it_is_due_at_decoration_or_at_the_first_call(check):
    source = """
    @guarded
    @times_out("soon")
    @irreversible
    def send(phone): ...

    @degrades_to(send)
    def track(phone): ...

    @retryable
    @irreversible
    @degrades_to(send)
    def pay(phone): ...

    @degrades_to(track)
    def leans_on_them(phone): ...
    """
    done = check("app", "--json", app=source)
    assert done.returncode == 1
    assert [(where, message.split(". ")[0]) for _, where, message in findings(done)] == [
        ("app.py:2", "send: seconds='soon' makes no sense"),
        ("app.py:7", "track: the alternative send is a write, and this is a read"),
        ("app.py:10", "pay: @retryable could send an @irreversible write twice"),
    ]
    assert json.loads(done.stdout)["tools"] == []


def test_tools_are_found_in_imported_modules_in_classes_and_behind_a_framework(check):
    tools = """
    from langchain_core.tools import tool

    @tool
    @retryable
    def hidden(order_id: str):
        "Track an order."

    class Shop:
        @retryable
        def method(self): ...
    """
    report = json.loads(check("app", "--json", app="import tools", tools=tools).stdout)
    assert [each["name"] for each in report["tools"]] == ["hidden", "method"]


def test_two_tools_with_one_name_in_the_ledger_are_an_error(check):
    source = "@idempotent('order_id', name='pay')\ndef {}(order_id): ..."
    done = check("one", "two", "--json", one=source.format("charge"), two=source.format("refund"))
    [(level, where, message)] = findings(done)
    assert (done.returncode, level, where) == (1, "error", "two.py:2")
    assert "the tool at one.py:2 as 'pay'" in message


def test_a_turn_with_no_limit_and_namesake_circuits_are_warnings(check):
    source = """
    @turn
    def unlimited(inp): ...

    @turn(FallbackPolicy(deadline=30))
    def limited(inp): ...

    BILLING = Circuit("billing")
    one, two = guarded(BILLING)(lambda: 1), guarded(BILLING)(lambda: 2)

    @guarded(Circuit("billing"))
    def apart(): ...
    """
    done = check("app", app=source)
    assert done.returncode == 0
    warnings = [line for line in done.stdout.splitlines() if ": warning: " in line]
    assert len(warnings) == 2
    assert warnings[0].startswith("app.py:11: warning: apart: its circuit and that of <lambda>")
    assert warnings[1].startswith("app.py:2: warning: unlimited: the turn has no time limit")


@pytest.mark.parametrize(
    ("source", "code", "said"),
    [
        ("x = 1", 1, "no decorated tool was found"),
        ("Circuit('billing', consecutive=0)", 1, "app: error: Circuit billing: consecutive=0"),
        ("retryable(max_attempts=0)(lambda: 1)\nraise KeyError", 1, "max_attempts=0 makes no sense"),
        ("raise KeyError('API_KEY')", 1, "KeyError: 'API_KEY'"),
        (None, 2, "There is no module app"),
    ],
)
def test_a_module_that_cannot_be_checked_does_not_pass(check, source, code, said):
    done = check("app", **({} if source is None else {"app": source}))
    assert done.returncode == code
    assert said in done.stdout + done.stderr


def test_a_folder_is_not_a_module(check):
    done = check(".")
    assert done.returncode == 2 and "Give a module's name" in done.stderr
