"""`degrade report`: what traces say, and which settings they support."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from degrade.cli.output import console, table
from degrade.traces.advice import advise
from degrade.traces.page import render
from degrade.traces.reader import Reader, TraceError
from degrade.traces.report import Report, Table, label
from degrade.traces.words import printable

PROGRESS_EVERY = 1.0
"""Seconds. A run that is shorter shows none."""


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "show latency, failures and retries from trace files, and recommend settings"
    parser = subparsers.add_parser("report", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("traces", nargs="+", metavar="TRACE", help="files that TraceFile wrote, oldest first")
    parser.add_argument("--html", metavar="PAGE", type=Path, help="also write one offline page with plots")
    parser.add_argument("--turn", metavar="ID", help="show the timeline of the turn with this turn_id")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    page: Path | None = arguments.html
    if page:
        _check_page(page, arguments.traces)
    with _progress(arguments.traces) as progress:
        report = Report.read(Reader(arguments.traces, progress), arguments.turn)
    for warning in report.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    if page:
        page.write_text(render(report), encoding="utf-8")
    if arguments.json:
        print(json.dumps(report.data(), indent=2))
    else:
        _print(report)
    if page:
        print(f"Wrote {printable(str(page))}", file=sys.stderr)
    return 0


def _print(report: Report) -> None:
    """Ids and settings stand outside the tables, where no column folds them and they can be copied."""
    out = console()
    out.print(report.headline(), end="\n\n")
    if report.turn is not None:
        _show(report.steps())
        return
    _show(report.latency(), report.retries(), report.refusals(), report.changes(), report.failed_turns())
    for name, cause, turns in report.causes():
        for turn in turns.examples[:1]:
            out.print(printable(f"  --turn {shlex.quote(turn)}  # {name}: {cause}"), soft_wrap=True)
    for subject in report.statistics.ranked():
        for number, advice in enumerate(advise(subject)):
            if number == 0:
                out.print(f"\nRecommended for {printable(label(subject))}", style="italic")
            code = advice.code(subject)
            out.print(f"  {code or f'No advice on {advice.topic}'}", style="bold" if code else "dim", end="")
            out.print(f"  (sample: {advice.sample:,})")
            out.print(textwrap.indent(textwrap.fill(advice.reason, max(out.width - 6, 20)), " " * 6))


def _show(*tables: Table) -> None:
    for each in tables:
        if each.rows:
            table(each.title, each.columns, each.rows)


def _check_page(page: Path, traces: Sequence[str]) -> None:
    # `--html *.jsonl` makes the first trace the page, and it is then not among `traces`.
    if page.suffix == ".jsonl" or (page.exists() and any(map(page.samefile, traces))):
        raise TraceError(f"--html would write over the trace {page}. Name the page: --html report.html")
    page.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def _progress(paths: Sequence[str]) -> Iterator[Callable[[int], None]]:
    """One line that is rewritten on a terminal; a line now and then in a log."""
    total = sum(map(os.path.getsize, paths))
    live = sys.stderr.isatty()
    due = time.monotonic() + PROGRESS_EVERY

    def show(read: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + PROGRESS_EVERY * (0.2 if live else 5)
            # A pipe has no size, and a file may still be growing.
            whole = f" of {total / 1e6:,.0f} MB ({read / total:.0%})" if read <= total else " MB"
            print(f"Read {read / 1e6:,.0f}{whole}", end="\r" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if live:
            print(" " * 40, end="\r", file=sys.stderr)
