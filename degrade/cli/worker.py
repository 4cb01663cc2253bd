"""`degrade worker`: run the deferred jobs and send the owed alerts of a program's tools."""

from __future__ import annotations

import argparse
import logging
import signal
import sys
import time
from typing import Any

from degrade.cli import output
from degrade.cli.ledger import positive
from degrade.configuration import configure
from degrade.core.errors import DegradeError, LedgerError
from degrade.core.world import World, runtime
from degrade.later.worker import POLL_SECONDS, Worker
from degrade.ledger.opening import ledger_of, with_secrets
from degrade.pipeline.jobs import served_tools, watch_alerts, worker_of

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "worker",
        help="run deferred jobs and send owed alerts",
        description="Import the modules and serve their tools. SIGTERM or Ctrl-C lets running jobs finish first.",
    )
    parser.add_argument("modules", nargs="+", metavar="MODULE", help="a module's name, or a file's path")
    parser.add_argument("--ledger", metavar="PATH_OR_URL", help="default: the one that the program would use")
    parser.add_argument(
        "--concurrency", type=positive, default=4, metavar="N", help="jobs at once per tool; default: 4"
    )
    parser.add_argument("--grace", type=positive, default=30, metavar="SECONDS", help="for jobs at a stop; default: 30")
    parser.add_argument("--drain", action="store_true", help="exit when no job is left")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    world = _load(args)
    ledger, worker = ledger_of(world), worker_of(world)
    ledger.create = not args.drain  # a server may start before the program's first write
    for tool in worker.strangers():
        _say(f"Jobs of {tool} are waiting, and no module here defines it.")
    worker.concurrency = args.concurrency

    signals: list[int] = []
    before = [signal.signal(each, lambda number, _: signals.append(number)) for each in _SIGNALS]
    try:
        worker.serve()
        _say(f"Serving {', '.join(tool.name for tool in served_tools())} from {ledger.name}.")
        while not signals:
            watch_alerts(world)
            if args.drain and _is_drained(worker):
                break
            for _ in range(5 if args.drain else 20):
                time.sleep(0 if signals else POLL_SECONDS / 20)
        if signals and worker.running:
            _say(f"Stopping after {len(worker.running)} running job(s). A second signal stops at once.")
        worker.stop(args.grace, hurry=lambda: len(signals) > 1)
    finally:
        for each, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(each, handler)
    if worker.running:
        _say(f"Left {len(worker.running)} job(s) unfinished. See: degrade ledger list{ledger.option}")
    return 1 if worker.running else 0


def _load(args: argparse.Namespace) -> World:
    settings: dict[str, Any] = {"ledger": with_secrets(args.ledger)} if args.ledger else {}
    for name in args.modules:
        configure(**settings)  # for what the import itself does
        output.load_module(name)
    configure(**settings)  # over the program's own choice
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")  # unless the program has set it up
    if not served_tools():
        raise DegradeError(
            f"No tool in {', '.join(args.modules)} has @defers or @escalates. Name a module that defines one."
        )
    for tool in served_tools():
        tool.prepare(runtime.world)  # a wiring mistake stops the worker now, before it can cost a job
    return runtime.world


def _is_drained(worker: Worker) -> bool:
    try:
        return not (worker.upcoming(1) or worker.running)
    except LedgerError:  # the worker has logged it, and goes on trying
        return False


def _say(sentence: str) -> None:
    print(f"degrade: {output.printable(sentence)}", file=sys.stderr, flush=True)
