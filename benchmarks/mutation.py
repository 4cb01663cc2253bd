"""Mutation testing of the write, rollback and retry logic. It needs the test extra and coverage.

Mutants are made in copies of the tree. Each meets only the tests that reach its line, the quickest first, until one
fails. Lines that tests reach only in another process count as not reached.
"""

import argparse
import contextlib
import difflib
import json
import os
import queue
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.mutants import Mutant, mutants_of

ROOT = Path(__file__).parent.parent
TARGETS = (
    "degrade/writes/states.py",
    "degrade/writes/claims.py",
    "degrade/pipeline/write.py",
    "degrade/pipeline/doubt.py",
    "degrade/pipeline/attempts.py",
    "degrade/turns/rollback.py",
    "degrade/turns/attempt.py",
    "degrade/turns/journal.py",
)
TESTS = ("tests/writes", "tests/pipeline", "tests/turns", "tests/circuits", "tests/later/test_writes_in_jobs.py")
COPIED = ("degrade", "tests", "examples", "benchmarks")
PLUGINS = ("benchmarks.mutation_plugin", "degrade.testing.plugin", "pytest_timeout")
SURVEY_SECONDS = 900
KILLED, TIMED_OUT, SURVIVED, NOT_REACHED = "killed", "timed out", "survived", "not reached"


def run_pytest(tree: Path, arguments: list[str], limit: float) -> int | None:
    """The exit status, or None if the time ran out. The output is left in the tree's pytest.log."""
    env = os.environ | {
        "PYTHONPATH": str(tree),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONHASHSEED": "0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", f"--basetemp={tree / 'tmp'}"]
    command += [word for plugin in PLUGINS for word in ("-p", plugin)] + arguments
    with open(tree / "pytest.log", "w") as log:
        process = subprocess.Popen(command, cwd=tree, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:  # the whole group, as a test that was cut off may have children
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def take_survey(tree: Path, tests: list[str]) -> dict[str, Any]:
    if run_pytest(tree, ["--survey=survey.json", *tests], SURVEY_SECONDS) not in (0, 1):
        sys.exit(f"The tests do not run even with no mutant:\n{(tree / 'pytest.log').read_text()[-3000:]}")
    survey = json.loads((tree / "survey.json").read_text())
    if survey["failed"]:
        print("These fail with no mutant, and are left out:", *survey["failed"], sep="\n  ")
    return survey


def tests_for(mutant: Mutant, survey: dict[str, Any]) -> list[str]:
    by_line, seconds = survey["reach"].get(mutant.path, {}), survey["seconds"]
    lines = by_line if mutant.lines is None else map(str, mutant.lines)
    reaching = {test for line in lines for test in by_line.get(line, ()) if test in seconds}
    return sorted(reaching, key=lambda test: (seconds[test], test))


def judge(mutant: Mutant, tree: Path, survey: dict[str, Any], slack: float) -> str:
    if not (tests := tests_for(mutant, survey)):
        return NOT_REACHED
    path = tree / mutant.path
    source = path.read_bytes()
    (tree / "only.json").write_text(json.dumps(tests))
    files = sorted({test.partition("::")[0] for test in tests})
    _replace(path, mutant.applied(source))
    try:
        limit = slack + 2 * sum(survey["seconds"][test] for test in tests)
        status = run_pytest(tree, ["-x", "--only=only.json", *files], limit)
    finally:
        _replace(path, source)
    if status == 5:
        raise RuntimeError(f"pytest did not find {tests[0]} again. Test ids have to be the same in every run.")
    return TIMED_OUT if status is None else KILLED if status else SURVIVED


def _replace(path: Path, source: bytes) -> None:
    path.write_bytes(source)
    for stale in path.parent.glob(f"__pycache__/{path.stem}.*"):  # bytecode is dated only to the second
        stale.unlink()


def diff(mutant: Mutant, source: bytes) -> str:
    before, after = (text.decode().splitlines() for text in (source, mutant.applied(source)))
    changed = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
    return "\n".join(f"  {line[0]} {line[1:].strip()}" for line in changed if line[0] != "@")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="parts of paths, each with a line if wanted: rollback states.py:40")
    parser.add_argument("--sample", type=int, metavar="N", help="try only this many, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--slack", type=float, default=15, help="seconds for a mutant, on top of twice its tests' time")
    parser.add_argument("--tests", nargs="+", default=list(TESTS))
    args = parser.parse_args()
    filters = [each.partition(":") for each in args.files or [""]]

    with tempfile.TemporaryDirectory(prefix="degrade-mutants-") as folder:
        first = Path(folder, "0").resolve()
        for name in COPIED:
            shutil.copytree(ROOT / name, first / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        shutil.copy(ROOT / "pyproject.toml", first)
        sources = {path: (first / path).read_bytes() for path in TARGETS}
        found = [
            mutant
            for path, source in sources.items()
            for mutant in mutants_of(path, source)
            if any(part in path and line in ("", str(mutant.line)) for part, _, line in filters)
        ]
        if not found:
            parser.error(f"no mutant matches. The files are: {', '.join(TARGETS)}")
        size = min(args.sample or len(found), len(found))
        chosen = [found[at] for at in sorted(random.Random(args.seed).sample(range(len(found)), size))]

        survey = take_survey(first, args.tests)
        print(f"Trying {size} of {len(found)} mutants against {len(survey['seconds'])} tests.", flush=True)
        trees: queue.SimpleQueue[Path] = queue.SimpleQueue()
        for at in range(1, args.jobs):
            trees.put(shutil.copytree(first, first.with_name(str(at)), ignore=shutil.ignore_patterns("tmp")))
        trees.put(first)

        def attempt(mutant: Mutant) -> str:
            tree = trees.get()
            try:
                return judge(mutant, tree, survey, args.slack)
            finally:
                trees.put(tree)

        tally: Counter[str] = Counter()
        with ThreadPoolExecutor(args.jobs) as pool:
            for mutant, verdict in zip(chosen, pool.map(attempt, chosen), strict=True):
                tally[verdict] += 1
                if verdict != KILLED:
                    print(f"{mutant.path}:{mutant.line} {verdict}\n{diff(mutant, sources[mutant.path])}", flush=True)

    caught = tally[KILLED] + tally[TIMED_OUT]
    counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in (KILLED, TIMED_OUT, SURVIVED, NOT_REACHED))
    print(f"Score: {caught} of {size} caught, {caught / size:.0%} ({counts}).")


if __name__ == "__main__":
    main()
