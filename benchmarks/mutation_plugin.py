"""The pytest side of mutation testing: learn which tests reach which lines, then run only those."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

import degrade


class Survey:
    """Writes each passing test's seconds, and the tests that reach each line."""

    def __init__(self, output: Path) -> None:
        import coverage

        self.output, self.seconds, self.failed = output, Counter[str](), set[str]()
        self.coverage = coverage.Coverage(data_file=None, config_file=False, include=["degrade/*"])
        self.coverage.set_option("run:core", "ctrace")  # sys.monitoring cannot tell tests apart
        self.coverage.start()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        self.coverage.switch_context(item.nodeid)
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.seconds[report.nodeid] += report.duration
        if report.failed:
            self.failed.add(report.nodeid)

    def pytest_sessionfinish(self) -> None:
        self.coverage.stop()
        data = self.coverage.get_data()
        reach = {os.path.relpath(path): data.contexts_by_lineno(path) for path in data.measured_files()}
        passing = {test: seconds for test, seconds in self.seconds.items() if test not in self.failed}
        self.output.write_text(json.dumps({"seconds": passing, "failed": sorted(self.failed), "reach": reach}))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--survey", type=Path, help="write which tests reach which lines to this file")
    parser.addoption("--only", type=Path, help="run just the tests in this JSON list, in its order")


def pytest_configure(config: pytest.Config) -> None:
    if not Path(degrade.__file__).is_relative_to(config.rootpath):
        raise pytest.UsageError(f"The tests would run against {degrade.__file__}, and not the copy with the mutants.")
    if config.option.survey:
        config.pluginmanager.register(Survey(config.option.survey))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.only:
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[test] for test in json.loads(config.option.only.read_text()) if test in by_id]
