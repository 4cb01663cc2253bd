"""The `degrade` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from degrade.core.errors import DegradeError


def main(argv: Sequence[str] | None = None) -> int:
    from degrade.cli import check, ledger, report, worker

    parser = argparse.ArgumentParser(prog="degrade", description="Check, run and look into degrade's tools.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (check, worker, ledger, report):
        command.register(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (DegradeError, OSError) as error:
        print(f"degrade: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
