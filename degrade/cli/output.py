"""What the commands share: tables, and loading the user's module."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from degrade.core.errors import DegradeError
from degrade.traces import words

if TYPE_CHECKING:
    from rich.console import Console


def console() -> Console:
    """Prints text as it is: ledgers and traces hold users' words, which are not markup."""
    try:
        from rich.console import Console
    except ImportError:
        raise DegradeError("Tables need degrade's `cli` extra. Install it, or pass --json.") from None
    # A pipe has no width, and an id that is folded over two lines cannot be copied.
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def printable(value: object) -> str:
    return "\n".join(map(words.printable, str(value).split("\n")))


def table(title: str | None, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    out = console()
    from rich import box
    from rich.table import Table

    grid = Table(title=title and printable(title), title_justify="left", box=box.SIMPLE_HEAD)
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*("" if cell is None else printable(cell) for cell in row))
    out.print(grid)


def load_module(name_or_path: str) -> ModuleType:
    """Import a module by its name, or a file under the name that it has when run as a script."""
    name, folder = name_or_path, os.getcwd()
    if name_or_path.endswith(".py") or os.sep in name_or_path or name_or_path[:1] in ("", "."):
        if not os.path.isfile(name_or_path):
            raise DegradeError(f"There is no file {name_or_path}. Give a module's name, or the path of a .py file.")
        from degrade.pipeline.tool import module_at

        folder, name = module_at(name_or_path)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and (name + ".").startswith(error.name + "."):
            raise DegradeError(
                f"There is no module {name}. Run this from your project's folder, or give the file's path."
            ) from None
        raise
