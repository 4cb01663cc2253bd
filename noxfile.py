"""`nox` lints, checks types and runs the tests. `nox --list` shows the longer checks."""

import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "types", "tests", "package"]

ROOT = Path(__file__).parent.resolve()
OLDEST_MYPY = "mypy==1.19.0"
PYTEST = ("pytest", "-q", "-n", "auto", "--maxprocesses=4", "--dist=worksteal")


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and that imports point one way."""
    session.install("ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": str(ROOT)})


@nox.session
def types(session: nox.Session) -> None:
    """mypy --strict on the package."""
    session.install("-e", ".[test]")
    session.run("mypy", "--strict", "degrade")


@nox.session
def tests(session: nox.Session) -> None:
    """The whole suite. Arguments after -- go to pytest."""
    session.install("-e", ".[test]")
    session.run(*PYTEST, *session.posargs)


@nox.session(venv_backend="virtualenv")
def package(session: nox.Session) -> None:
    """Run the example outside the checkout, installed from a built wheel and from the git URL."""
    session.install("build")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", folder, str(ROOT), silent=True)
        (wheel,) = Path(folder).glob("*.whl")
        for source in (wheel.as_uri(), f"git+{ROOT.as_uri()}"):
            session.install(f"degrade[demo] @ {source}")
            session.run("python", str(ROOT / "examples" / "support_agent.py"), silent=True)
            session.run("degrade", "--help", silent=True)
            session.run("python", "-m", "pip", "uninstall", "--yes", "degrade", silent=True)


@nox.session(python=["3.11", "3.12", "3.13"])
def pythons(session: nox.Session) -> None:
    """The suite on each supported Python."""
    tests(session)


@nox.session(python="3.11", venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """The suite on the lowest versions that pyproject.toml allows."""
    session.install("--resolution", "lowest-direct", "-e", ".[test]")
    session.run(*PYTEST, *session.posargs)


@nox.session
def oldest_mypy(session: nox.Session) -> None:
    """The plugin's cases on the oldest mypy that it supports."""
    session.install("-e", ".[test]", OLDEST_MYPY)
    session.run(*PYTEST, "tests/wiring/test_plugin.py")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """All benchmarks, or those named after --."""
    session.install("-e", ".[test]", "-r", "benchmarks/requirements.txt")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def mutation(session: nox.Session) -> None:
    """Mutation testing of the write, rollback and retry logic."""
    session.install("-e", ".[test]", "coverage")
    session.run("python", "-m", "benchmarks.mutation", *session.posargs)
