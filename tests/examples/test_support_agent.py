import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from examples.loopback import Fault, ModelServer, ToolCall, script
from tests.wiring import checkers

EXAMPLES = Path(__file__).parents[2] / "examples"


def play(folder, *arguments, examples=EXAMPLES, **environment):
    """Run the example with `folder` as its working directory and its place for temporary files."""
    folder.mkdir()
    command = [sys.executable, "-B", str(examples / "support_agent.py"), *arguments]
    environment = os.environ | {"TMPDIR": str(folder)} | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", check=False)


def scene(done, number):
    return " ".join(done.stdout.split("\n\n")[number - 1].split())


def another_model(request):
    """Unlike the scripted one, it makes one call at a time, and texts whenever it sees a number."""
    asked = request.user.lower()
    wanted = [
        ("where", ToolCall("track_order", {"order_id": 42})),
        ("ticket", ToolCall("create_ticket", {"order_id": 44, "phone": "+15550100", "reason": request.system[-30:]})),
        ("refund", ToolCall("refund", {"order_id": 44, "amount": 30})),
        ("+1555", ToolCall("send_sms", {"phone": "+15550100", "text": f"Hello {len(request.system)}"})),
    ]
    due = [call for word, call in wanted if word in asked and call.name in request.tools]
    return next((call for call in due if not request.called(call.name)), "Greetings from the other model.")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All at once, as most of a run is spent waiting for its circuit."""
    root = tmp_path_factory.mktemp("support")
    planted = root / "planted"
    shutil.copytree(EXAMPLES, planted, ignore=shutil.ignore_patterns("__pycache__"))
    source = (EXAMPLES / "support_agent.py").read_text()
    (planted / "support_agent.py").write_text(source.replace("@irreversible(not_applied=REFUSED)", "@retryable"))
    with ModelServer(another_model) as model, ThreadPoolExecutor(4) as pool:
        other = "--base-url", model.openai_url, "--model", "other-1"
        started = {
            "first": pool.submit(play, root / "first", OPENAI_API_KEY="not-for-the-scripted-model"),
            "second": pool.submit(play, root / "second"),
            "other": pool.submit(play, root / "other", *other, OPENAI_API_KEY="sk-test"),
            "unmarked": pool.submit(play, root / "unmarked", examples=planted),
        }
        return {name: future.result() for name, future in started.items()} | {"root": root, "model": model}


def test_runs_clean_from_any_folder_and_leaves_nothing(runs):
    done = runs["first"]
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("No write was repeated.\n")
    assert list((runs["root"] / "first").iterdir()) == []


def test_tells_the_same_story_twice(runs):
    assert runs["first"].stdout == runs["second"].stdout


@pytest.mark.parametrize(
    ("number", "story"),
    [
        (1, ["turn ended: success", "agent Your order is in transit (Leipzig).", "recorded no writes"]),
        (2, ["succeeded on attempt 3", "the backup answered", "Your order is delivered (Porto)."]),
        (3, ["served the last good result", "Your order is in transit", "is 12 minutes old"]),
        (4, ["did not send it again", "Refund R-1 is on its way.", "recorded refund R-1 of 30 euros"]),
        (5, ["the model: attempt 1 failed", "gave back the first result", "refused to run it", "ticket T-1", "SMS"]),
        (6, ["without tools", "Sorry, I can't answer right now.", "“refund” was done", "recorded refund R-1"]),
        (7, ["circuit is open", "queued it", "team has been alerted", "alert refund", "closed", "T-1 is now open"]),
    ],
)
def test_each_scene_plays_out(runs, number, story):
    rest = scene(runs["first"], number)
    for words in story:
        assert words in rest
        rest = rest.partition(words)[2]
    assert not any(second in scene(runs["first"], number) for second in ("T-2", "R-2", "REPEATED"))


def test_base_url_and_model_reach_another_server(runs):
    done, requests = runs["other"], runs["model"].requests
    assert done.returncode == 0, done.stdout + done.stderr
    assert {(each.model, each.headers["authorization"]) for each in requests} == {("other-1", "Bearer sk-test")}
    assert "Greetings from the other model." in scene(done, 1)
    assert "the model: attempt 1 failed" in scene(done, 5) and scene(done, 5).count("SMS to") == 1
    assert "Sorry, I can't answer right now." in scene(done, 6)
    assert "ticket T-1 is now open" in scene(done, 7)


def test_a_repeated_write_fails_the_run(runs):
    done = runs["unmarked"]
    assert done.returncode == 1, done.stderr
    assert "REPEATED 2 texts to +15550100" in scene(done, 5)


def test_a_model_that_cannot_be_used_is_not_passed_off_as_a_scene(tmp_path):
    with ModelServer(script(Fault(401, message="Wrong key."))) as model:
        done = play(tmp_path / "run", "--base-url", model.openai_url, "--model", "m", OPENAI_API_KEY="sk-test")
    assert done.returncode == 2
    assert "Wrong key." in done.stderr and "Check the URL, model and key." in done.stderr


def test_base_url_needs_a_model(tmp_path):
    done = play(tmp_path / "run", "--model", "m")
    assert done.returncode == 2 and "go together" in done.stderr


@pytest.mark.parametrize("plugin", [True, False])
def test_strict_mypy_finds_nothing(tmp_path, plugin):
    assert checkers.mypy(tmp_path, EXAMPLES / "support_agent.py", plugin=plugin) == []


def test_pyright_finds_nothing(tmp_path):
    shutil.copy(EXAMPLES / "support_agent.py", tmp_path)
    for package in "support_demo", "loopback":
        shutil.copytree(EXAMPLES / package, tmp_path / package)
    assert checkers.pyright(tmp_path) == []
