"""The plugin is optional: what is valid checks under plain mypy and under pyright."""

import json
import os
import shutil
import sys

import pytest

from tests.wiring import cases
from tests.wiring.checkers import ROOT, mypy, pyright, run

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def project(tmp_path):
    cases.write(tmp_path, cases.VALID)
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_valid_cases_and_examples_pass_plain_mypy(project):
    assert mypy(project, ".", plugin=False) == []


def test_valid_cases_and_examples_pass_pyright_which_also_enforces_the_plain_types(project):
    refused = [case for case in cases.MISTAKES if case.name.startswith(("fallback_for", "structured"))]
    cases.write(project, refused)
    found = [each for each in pyright(project) if each["severity"] == "error"]

    names = {str(project / f"{case.name}.py") for case in refused}
    assert [each for each in found if each["file"] not in names] == []
    assert {each["file"] for each in found} == names


def test_the_public_interface_is_fully_typed(tmp_path):
    # This mode finds the package through the `python` on the path.
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    done = run(tmp_path, "pyright", "--outputjson", "--verifytypes", "degrade", "--ignoreexternal", PATH=path)
    report = json.loads(done.stdout)["typeCompleteness"]
    unknown = [each["name"] for each in report["symbols"] if each["isExported"] and not each["isTypeKnown"]]
    assert (unknown, report["completenessScore"]) == ([], 1)


@pytest.mark.parametrize("package", sorted(path.stem for path in (ROOT / "stubs").iterdir()))
def test_stubs_match_the_installed_package(tmp_path, package):
    pytest.importorskip(package)
    done = run(tmp_path, "mypy.stubtest", package, "--ignore-missing-stub", MYPYPATH=str(ROOT / "stubs"))
    assert done.returncode == 0, done.stdout + done.stderr
