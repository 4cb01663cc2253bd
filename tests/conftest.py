import os

import pytest

from degrade.core.world import runtime
from tests.support.modes import Mode

pytest_plugins = ["pytester"]

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    LANGSMITH_TRACING="false",
    PYRIGHT_PYTHON_IGNORE_WARNINGS="1",
)
os.environ.pop("DEGRADE_LEDGER", None)


@pytest.fixture(params=["sync", "async"])
def mode(request):
    return Mode(request.param == "async")


@pytest.fixture
def box(degrade_sandbox):
    return degrade_sandbox


@pytest.fixture(params=["watched", "inline"])
def any_path(request, box):
    """The sandbox, once as it is and once with nobody listening, so that reads take the inline path."""
    if request.param == "inline":
        runtime.world.update(listeners=())
    return box


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _never_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _never_skip_in_ci((yield))


def _never_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
