"""What an exploration found, as values, as a message and as a test to paste."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

import attrs

from degrade.testing.audit import Problem
from degrade.testing.faults import Fault

MAX_SHOWN = 10


@attrs.frozen
class Finding:
    """A schedule under which something went wrong."""

    schedule: Mapping[tuple[str, int], Fault]
    problems: tuple[Problem, ...]
    story: tuple[str, ...]
    """Each fault of the schedule, in words."""

    def __str__(self) -> str:
        story = "; then ".join(self.story) or "there is no fault at all"
        return "\n".join([f"When {story}:", *(f"  {each.kind}: {each.message}" for each in self.problems)])


@attrs.frozen
class Exploration:
    """What `explore` tried, and what it found."""

    runs: int
    findings: tuple[Finding, ...]
    """The shortest first. A schedule that fails is not made longer."""
    test: str | None
    """The source of a test that replays the first finding."""

    def __str__(self) -> str:
        if not self.findings:
            return f"None of {self.runs} schedules went wrong."
        shortest: dict[tuple[Problem, ...], Finding] = {}
        for finding in self.findings:
            shortest.setdefault(finding.problems, finding)
        shown = list(shortest.values())[:MAX_SHOWN]
        parts = [f"{len(self.findings)} of {self.runs} schedules went wrong.", *map(str, shown)]
        if more := len(self.findings) - len(shown):
            parts.append(f"The other {more} are in this error's .exploration.findings.")
        return "\n\n".join([*parts, f"The shortest, as a test to paste beside the scenario:\n\n{self.test}"])


class FaultsFound(AssertionError):
    """`explore` or `replay` found a schedule under which something went wrong."""

    def __init__(self, message: str, exploration: Exploration) -> None:
        super().__init__(message)
        self.exploration: Exploration = exploration

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.exploration)


def as_test(scenario: object, finding: Finding) -> str:
    imports: set[str] = set()
    name = _reference(scenario, imports, "scenario")
    entries = [
        f"        ({json.dumps(point[0], ensure_ascii=False)}, {point[1]}): {_fault(fault, imports)},  # {words}"
        for (point, fault), words in zip(finding.schedule.items(), finding.story, strict=True)
    ]
    names = ", ".join(sorted({"replay", *(type(fault).__name__ for fault in finding.schedule.values())}))
    return "\n".join(
        [
            f"def test_{name.replace('.', '_')}_{finding.problems[0].kind}():",
            f"    from degrade.testing import {names}",
            *(f"    {line}" for line in sorted(imports)),
            "",
            "    schedule = {",
            *entries,
            "    }",
            f"    replay({name}, schedule)",
            "",
        ]
    )


def _fault(fault: Any, imports: set[str]) -> str:
    arguments = []
    for field in attrs.fields(type(fault)):
        if field.init and (value := getattr(fault, field.name)) != field.default:
            source = _reference(value, imports, "make_error") if callable(value) else repr(value)
            arguments.append(f"{field.name}={source}")
    return f"{type(fault).__name__}({', '.join(arguments)})"


def _reference(thing: object, imports: set[str], unnamed: str) -> str:
    """Source that names a function or a class, with its import if it has one."""
    name, module = getattr(thing, "__name__", ""), getattr(thing, "__module__", "")
    if module not in ("builtins", "__main__") and getattr(sys.modules.get(module), name, None) is thing:
        if all(part.isidentifier() for part in module.split(".")):
            imports.add(f"from {module} import {name}")
        return name
    return name if name.isidentifier() else unnamed
