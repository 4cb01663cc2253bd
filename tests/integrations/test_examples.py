import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ONCE = ["I have opened a ticket and sent you a text.\n", "Tickets: 1. Text messages: 1."]
EXPECTED = {
    "openai_loop": ONCE,
    "anthropic_loop": ONCE,
    "with_openai_agents": ONCE,
    "with_pydantic_ai": ONCE,
    "with_langchain": ONCE,
    "with_mcp": ["is read-only: True", "{'location': 'Leipzig'}\n{'location': 'Leipzig'} [Notice for the user"],
    "streaming_turn": ["nine to five.\n(success, attempts: 2)", "On Sundays we\n\nSorry, I can't go on right now."],
    "weave_a_client": ["Hello! Requests so far: 2.", "failure. Requests so far: 5.", "is open. Requests so far: 5."],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example_runs_with_no_key(name, tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line for line in EXPECTED[name] if line not in done.stdout] == [], done.stdout
    assert list(tmp_path.iterdir()) == []
