"""Running the type checkers of the current environment."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_CONFIG = """
[mypy-shop]
implicit_reexport = true

[mypy]
strict = true
"""
_ERROR = re.compile(r"^(.+?):(\d+): error: (.*?)  \[([\w-]+)\]$", re.MULTILINE)


class Error(NamedTuple):
    module: str
    line: int
    message: str
    code: str


def run(folder, *command, **environment):
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"} | environment
    command = [sys.executable, "-m", *map(str, command)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def mypy_output(folder, *arguments, plugin=True):
    """Run strict mypy, with its cache in `folder`. A fault in the plugin is raised, not passed over."""
    config = folder / "mypy.ini"
    config.write_text(_CONFIG + "plugins = degrade.mypy\n" * plugin)
    done = run(folder, "mypy", "--config-file", config, "--raise-exceptions", *arguments)
    assert done.returncode in (0, 1) and not done.stderr, (done.returncode, done.stdout, done.stderr)
    return done.stdout


def mypy(folder, *arguments, plugin=True):
    found = _ERROR.findall(mypy_output(folder, *arguments, plugin=plugin))
    return sorted(Error(Path(path).stem, int(line), message, code) for path, line, message, code in found)


def pyright(folder):
    done = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable, ".")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["generalDiagnostics"]
