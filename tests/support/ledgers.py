"""For tests of the ledger: records, the command, and programs that run in processes of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import degrade
from degrade.cli import main
from degrade.core.clock import Clock
from degrade.core.world import new_id, runtime
from degrade.ledger.opening import ledger_of, open_ledger
from degrade.ledger.records import WriteRecord

PRELUDE = """\
import asyncio, os, signal, sys, threading, time
import degrade
from degrade import *

def note(*words, to="effects"):
    with open(to, "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.005)

def service():
    if os.path.exists("down"):
        raise RateLimitError(None)

"""


def a_write(**fields):
    defaults = {"id": new_id(), "tool": "shop.pay", "state": "done", "created_at": 1.0, "updated_at": 1.0}
    return WriteRecord(**defaults | {"key": "'k'", "owner": None, "fingerprint": "", "request_id": new_id()} | fields)


def top_level(fn):
    """`@defers` refuses a nested function, which another process could not find. These jobs run in this one."""
    fn.__qualname__ = fn.__name__
    return fn


def everything(ledger, cls):
    return ledger.select(cls, "TRUE ORDER BY created_at")


@pytest.fixture
def ledger(box, location):
    """The sandbox's ledger, on each database."""
    degrade.configure(ledger=location)
    return ledger_of(runtime.world)


@pytest.fixture
def command(ledger, location, capsys):
    """`degrade ledger ... --json` on that ledger. Gives the JSON, or the message of a refusal."""

    def run(*words):
        capsys.readouterr()
        status = main(["ledger", *words, "--ledger", location, "--json"])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


class Programs:
    """Runs Python in a temporary folder. Each program is a process group, which is ended with the test."""

    def __init__(self, folder):
        self.folder, self.started, self.python = folder, [], sys.executable
        self.env = os.environ | {"PYTHONPATH": str(Path(degrade.__file__).parent.parent)}

    def use(self, location):
        self.env["DEGRADE_LEDGER"] = location

    def write(self, source, name="app.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [self.python, *map(str, arguments)]
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=self.env, process_group=0, **options))
        return self.started[-1]

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=90)
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def run(self, *arguments, status=0):
        return self.finish(self.start(*arguments), status)

    def kill(self, process):
        if process.returncode is None:  # else its id may be somebody else's by now
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def lines(self, name="effects"):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def flag(self, name, up=True):
        (self.folder / name).touch() if up else (self.folder / name).unlink()

    def records(self, cls):
        location = self.env.get("DEGRADE_LEDGER") or str(self.folder / ".degrade/ledger.db")
        with contextlib.closing(open_ledger(location, Clock())) as opened:
            return everything(opened, cls)


@pytest.fixture
def programs(tmp_path):
    running = Programs(tmp_path)
    yield running
    for process in running.started:
        running.kill(process)
