"""`degrade check`: every wiring rule on a program's tools, and the plan of each."""

from __future__ import annotations

import argparse
import contextlib
import gc
import inspect
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs

from degrade import explain
from degrade.cli import output
from degrade.core.errors import WiringError
from degrade.core.signatures import underlying
from degrade.pipeline.tool import Tool, tool_under
from degrade.wiring.runtime import ON_MISTAKE, mistakes_of


@attrs.frozen
class Finding:
    level: Literal["error", "warning"]
    where: str
    message: str


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="check the wiring of a program's tools, and print their plans",
        description="Import the modules, and check every tool that this defines. Exits with 1 on an error.",
    )
    parser.add_argument("modules", nargs="+", metavar="MODULE", help="a module's name, or a file's path")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    findings: list[Finding] = []
    tools = _load(args.modules, findings)
    mistakes = {tool: mistakes_of(tool) for tool in tools}
    findings += [Finding("error", _where(tool), each) for tool in tools for each in mistakes[tool]]
    sound = [tool for tool in tools if not any(map(mistakes.get, _reached_from(tool)))]
    plans = [(tool, explain(tool.wrapper)) for tool in sound]  # a plan made of wrong parts would mislead
    findings += [*_shared_identities(sound), *_namesake_circuits(sound), *_unlimited_turns(sound)]
    if not tools and not findings:
        message = "no decorated tool was found. Name a module that defines or imports them."
        findings.append(Finding("error", ", ".join(args.modules), message))
    findings = sorted(dict.fromkeys(findings), key=lambda each: each.level)
    errors = sum(each.level == "error" for each in findings)

    if args.json:
        described = [
            {"name": tool.name, "where": _where(tool), "steps": [*map(str, plan.steps)], "worst_case": plan.worst_case}
            for tool, plan in plans
        ]
        print(json.dumps({"tools": described, "findings": [*map(attrs.asdict, findings)]}, indent=2))
    else:
        for _, plan in plans:
            print(plan, end="\n\n")
        for each in findings:
            print(f"{each.where}: {each.level}: {each.message}")
        counts = {"tool": len(tools), "error": errors, "warning": len(findings) - errors}
        print(", ".join(f"{count} {what}{'s' * (count != 1)}" for what, count in counts.items()))
    return 1 if errors else 0


def _load(names: Sequence[str], findings: list[Finding]) -> list[Tool]:
    """The tools that the imports make, wherever they are: a framework's decorator hides its function."""
    before, modules = set(_living()), []
    token = ON_MISTAKE.set(lambda tool, mistake: findings.append(Finding("error", _where(tool), mistake)))
    try:
        for name in names:
            try:
                with contextlib.redirect_stdout(sys.stderr):  # what a module prints must not spoil the JSON
                    modules.append(output.load_module(name))
            except WiringError as error:
                findings.append(Finding("error", name, str(error)))
            except Exception as error:
                if not findings:
                    raise
                message = f"the import stopped with {type(error).__name__}, perhaps because of the above."
                findings.append(Finding("error", name, message))
    finally:
        ON_MISTAKE.reset(token)
    named = {module.__name__ for module in modules}
    tools = [tool for tool in _living() if tool not in before or getattr(tool.fn, "__module__", None) in named]
    return sorted(tools, key=_place)


def _living() -> list[Tool]:
    gc.collect()  # each decorator of a stack leaves the stack below it behind
    return [each for each in gc.get_objects() if type(each) is Tool and each.wrapper is not None]


def _reached_from(tool: Tool) -> list[Tool]:
    reached = [tool]
    for each in reached:
        steps = (each.inner, *(tool_under(policy.alt) for policy in each.alternatives))
        reached += [step for step in steps if step is not None and step not in reached]
    return reached


def _place(tool: Tool) -> tuple[str, int]:
    code = getattr(inspect.unwrap(underlying(tool.fn)), "__code__", None)
    return (tool.name, 0) if code is None else (code.co_filename, code.co_firstlineno)


def _where(tool: Tool) -> str:
    file, line = _place(tool)
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def _shared_identities(tools: Sequence[Tool]) -> Iterator[Finding]:
    first: dict[str, Tool] = {}
    for tool in tools:
        if tool.claims or tool.defer:
            other = first.setdefault(tool.identity, tool)
            if _place(other) != _place(tool):
                yield Finding(
                    "error",
                    _where(tool),
                    f"{tool.name}: the ledger knows both it and the tool at {_where(other)} as "
                    f"{tool.identity!r}, so one could answer for the other. Give each its own name.",
                )


def _namesake_circuits(tools: Sequence[Tool]) -> Iterator[Finding]:
    first: dict[str, Tool] = {}
    for tool in tools:
        if tool.guard and (circuit := tool.guard.circuit):
            other = first.setdefault(circuit.name, tool)
            if other.circuit is not circuit:
                yield Finding(
                    "warning",
                    _where(tool),
                    f"{tool.name}: its circuit and that of {other.name} are both called {circuit.name!r}, "
                    "but open apart. Give both tools the same Circuit object.",
                )


def _unlimited_turns(tools: Sequence[Tool]) -> Iterator[Finding]:
    for tool in tools:
        if tool.turn and tool.turn.policy.timeout_per_attempt is None and tool.turn.policy.deadline is None:
            yield Finding(
                "warning",
                _where(tool),
                f"{tool.name}: the turn has no time limit, so a model that hangs keeps the user waiting. "
                "Give FallbackPolicy a timeout_per_attempt or a deadline.",
            )
