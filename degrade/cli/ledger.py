"""`degrade ledger`: find what needs a person, and settle it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from degrade.cli import output
from degrade.core.world import runtime
from degrade.later import operations, pruning, survey
from degrade.later.survey import Item
from degrade.ledger.opening import open_named
from degrade.ledger.store import Ledger

ROWS = 100
_STATES = sorted({state for states in survey.STATES.values() for state in states})
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIMES = ("_at", "_until", "not_before")
_NEXT = {
    "unknown": "Check with the service, then: {resolve} --applied [--result JSON], or --not-applied",
    "undo_failed": "If you have undone it by hand: {resolve} --not-applied\nIf it is to stand: {resolve} --applied",
    "dead": "To run it again: {retry}\nTo drop it: {resolve}",
    "abandoned": "Look at its writes, then: {resolve}",
    "open": "When it is over: {resolve}",
}


def register(subparsers: Any) -> None:
    about = "find and settle unknown writes, failed undos, dead jobs, abandoned turns and incidents"
    commands = subparsers.add_parser("ledger", help=about).add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[[Ledger, argparse.Namespace], None], about: str, by_id: bool = True) -> Any:
        parser = commands.add_parser(name, help=about, description=about[0].upper() + about[1:] + ".")
        if by_id:
            parser.add_argument("id", metavar="ID", help="a record's id, or a unique start of it")
        parser.add_argument("--ledger", metavar="PATH_OR_URL", help="default: DEGRADE_LEDGER, then .degrade/ledger.db")
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.set_defaults(run=functools.partial(_on_ledger, run))
        return parser

    parser = add("list", _list, "list what needs a person, newest first", by_id=False)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--all", action="store_true", help="records in any state")
    which.add_argument("--state", action="append", choices=_STATES, metavar="STATE", help=", ".join(_STATES))
    parser.add_argument("--kind", action="append", choices=list(survey.KINDS))
    parser.add_argument("--tool", type=output.printable, help="a tool's name, with or without its module")
    parser.add_argument("--limit", type=positive, metavar="N", help=f"default: {ROWS} in a table, and all in JSON")

    add("show", _show, "show a record, with its stored values and the records that belong to it")

    parser = add("resolve", _resolve, "settle a write; with no option, close a turn or an incident, or drop a job")
    found = parser.add_mutually_exclusive_group()
    found.add_argument("--applied", action="store_const", const=True, help="the write took effect, and stands")
    found.add_argument(
        "--not-applied", dest="applied", action="store_const", const=False, help="it did not, or is undone"
    )
    parser.add_argument("--result", metavar="JSON", help="what repeats of an applied write are to return")
    parser.add_argument("--force", action="store_true", help="even though its body may still be running")

    add("retry", _retry, "make a dead or waiting job due now")

    parser = add("prune", _prune, "remove old records that nothing needs", by_id=False)
    parser.add_argument("--older-than", type=_duration, default="30d", metavar="AGE", help="such as 12h; default: 30d")


def positive(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999999")
    return int(text)


def _duration(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?[smhd]", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number followed by s, m, h or d")
    return float(text[:-1]) * _UNITS[text[-1]]


def _on_ledger(run: Callable[[Ledger, argparse.Namespace], None], args: argparse.Namespace) -> int:
    with contextlib.closing(open_named(args.ledger, runtime.world.clock)) as ledger:
        run(ledger, args)
    return 0


def _list(ledger: Ledger, args: argparse.Namespace) -> None:
    wanted = _STATES if args.all else args.state or survey.NEEDS_A_PERSON
    limit = args.limit or (None if args.json else ROWS)
    items = survey.listing(ledger, wanted, dict.fromkeys(args.kind or survey.KINDS), args.tool, limit and limit + 1)
    if args.json:
        _print_json([each.fields() for each in items[:limit]])
    elif items:
        _table(None, items[:limit])
    else:
        print("No record matches." if args.all or args.state or args.kind or args.tool else "Nothing needs a person.")
    if limit and len(items) > limit:
        print(f"These are the newest {limit}. For more, raise --limit.", file=sys.stderr)


def _show(ledger: Ledger, args: argparse.Namespace) -> None:
    found = survey.find(ledger, args.id)
    fields, related = found.fields(values=True), survey.related(ledger, found.record)
    if args.json:
        return _print_json(fields | {"related": [each.fields() for each in related]})
    rows = [(name, _cell(name, value)) for name, value in fields.items() if value not in (None, "")]
    output.table(None, ["field", "value"], rows)
    if related:
        _table("Related", related)
    _advise(ledger, [found, *related])


def _resolve(ledger: Ledger, args: argparse.Namespace) -> None:
    result = None if args.result is None else operations.stored_result(args.result)
    _say_changed(ledger, operations.resolve(ledger, args.id, args.applied, result, args.force), args.json)


def _retry(ledger: Ledger, args: argparse.Namespace) -> None:
    _say_changed(ledger, operations.retry(ledger, args.id), args.json)


def _prune(ledger: Ledger, args: argparse.Namespace) -> None:
    counts = pruning.prune(ledger, args.older_than)
    if args.json:
        return _print_json(counts)
    print(f"Removed {', '.join(f'{count} {kind}(s)' for kind, count in counts.items())}.")


def _say_changed(ledger: Ledger, items: Sequence[Item], as_json: bool) -> None:
    if as_json:
        return _print_json([each.fields() for each in items])
    for each in items:
        print(f"The {each.kind} {each.record.id} is {each.state}.")
    _advise(ledger, items)


def _advise(ledger: Ledger, items: Sequence[Item]) -> None:
    """One next step. A write in doubt comes first, as its job cannot move before it."""
    for state, advice in _NEXT.items():
        for each in items:
            if each.state == state:
                commands = {
                    verb: f"degrade ledger {verb} {each.record.id}{ledger.option}" for verb in ("resolve", "retry")
                }
                return print(output.printable(advice.format(**commands)))


def _table(title: str | None, items: Sequence[Item]) -> None:
    # Twelve digits fit a terminal's line, and are enough for the other commands.
    rows = [
        (each.record.id[:12], each.kind, each.state, each.record.tool, _time(each.record.updated_at), each.summary)
        for each in items
    ]
    output.table(title, ["id", "kind", "state", "tool", "changed (UTC)", "about"], rows)


def _cell(name: str, value: Any) -> object:
    if name in ("arguments", "result"):
        return json.dumps(value, ensure_ascii=False)
    return f"{_time(value)} UTC" if name.endswith(_TIMES) and value else value


def _time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, ValueError):  # a ttl of thousands of years
        return "never"


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
