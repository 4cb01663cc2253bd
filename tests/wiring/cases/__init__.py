"""The one list of cases, which run time, mypy and pyright are all held to."""

import re
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
_MARK = re.compile(r"  # (both|mypy|run|types): (.*?)(?=  # |$)")


class Case(NamedTuple):
    name: str
    source: str

    def marks(self, *kinds):
        lines = enumerate(self.source.splitlines(), 1)
        return [(at, text) for at, line in lines for kind, text in _MARK.findall(line) if kind in kinds]


def _read(file):
    _, *parts = re.split(r"^\[(\w+)\]\n", (HERE / file).read_text(), flags=re.MULTILINE)
    return [Case(name, f"from shop import *\n{body}") for name, body in zip(parts[::2], parts[1::2], strict=True)]


MISTAKES = _read("mistakes.txt")
VALID = _read("valid.txt")


def write(folder, cases):
    """Make a module of each case, beside the one that they share."""
    (folder / "shop.py").write_text((HERE / "shop.txt").read_text())
    for case in cases:
        (folder / f"{case.name}.py").write_text(case.source)
