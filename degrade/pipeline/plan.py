"""A tool's pipeline in words."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import attrs

from degrade.core.policies import MAX_HINT_SECONDS, NOTHING
from degrade.pipeline.tool import Tool, tool_under


@attrs.frozen
class Plan:
    """What a call goes through, in order. Print it."""

    tool: str
    kind: str
    """read, write, irreversible write or turn"""
    steps: tuple[str, ...]
    worst_case: float | None
    """The most seconds that attempts, their waits and alternatives can take, or None if a body has no limit."""

    def __str__(self) -> str:
        worst = "no limit" if self.worst_case is None else f"{self.worst_case:g} s"
        steps = "".join(f"\n  {at}. {step}" for at, step in enumerate(self.steps, 1))
        return f"{self.tool} ({self.kind}){steps}\n  worst case: {worst}"


def explain(tool: Callable[..., Any]) -> Plan:
    """The plan of a decorated function. It is the same however the decorators are stacked."""
    found = tool_under(tool) or Tool(tool)
    kind = (
        "turn" if found.turn else "irreversible write" if found.irreversible else "write" if found.is_write else "read"
    )
    return Plan(found.name, kind, tuple(_ladder(found) if found.turn else _steps(found)), _worst_case(found, ()))


def _name(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _attempts(tool: Tool, count: int, seconds: float | None, total: float | None) -> str:
    parts = [f"up to {count} attempts" if count > 1 else "one attempt"]
    parts += [f"behind the circuit {tool.circuit.name}"] if tool.circuit else []
    parts += [f"{seconds:g} s each"] if seconds else []
    parts += [f"{total:g} s in all"] if total else []
    parts += [f"failing if {_name(tool.fails_if.predicate)}"] if tool.fails_if else []
    return ", ".join(parts)


def _steps(tool: Tool) -> Iterator[str]:
    if (write := tool.idempotent) is not None:
        parts = [f"keyed on {', '.join(write.key) if isinstance(write.key, tuple) else _name(write.key)}"]
        parts += [f"within the {write.within}"] if write.within else []
        parts += [f"for {write.ttl:g} s"] if write.ttl else []
        parts += [f"confirmed by {_name(write.confirm)}"] if write.confirm else []
        parts += ["sent again when unknown"] if write.downstream_dedupes else []
        parts += [f"undone by {_name(write.undo)}"] if write.undo else []
        yield f"replay from the ledger, {', '.join(parts)}"
    elif tool.irreversible is not None:
        yield "replay from the ledger, for an identical call in the same turn"
    limits = (tool.timeout.seconds, tool.timeout.total) if tool.timeout else (None, None)
    attempts = _attempts(
        tool,
        tool.retry.max_attempts if tool.retry else 1,
        *limits,
    )
    yield attempts + (f", each running [{'; '.join(_steps(tool.inner))}]" if tool.inner else "")
    for policy in tool.alternatives:
        yield f"alternative {_name(policy.alt)}"
    if tool.cache is not None:
        yield f"cache, up to {tool.cache.max_age:g} s old, {'shared' if tool.cache.shared else 'per owner'}"
    if tool.defer is not None:
        yield f"defer, for up to {tool.defer.max_attempts} attempts in {tool.defer.give_up_after:g} s"
    if tool.escalate is not None:
        yield "escalate"
    yield "raise" if tool.default is None else "default"


def _ladder(tool: Tool) -> Iterator[str]:
    assert tool.turn is not None
    policy = tool.turn.policy
    yield _attempts(tool, policy.max_attempts, policy.timeout_per_attempt, policy.deadline)
    for alternative in tool.alternatives:
        yield f"alternative {_name(alternative.alt)}"
    if not policy.enable_graceful_degradation:
        yield "raise TurnFailed"
        return
    yield "one try with no tools"
    if tool.turn.partial is not None:
        yield f"partial answer by {_name(tool.turn.partial)}"
    yield ("template" if tool.turn.template is not NOTHING and policy.degrade_to_template else "a failed result")


def _worst_case(tool: Tool | None, seen: tuple[Tool, ...]) -> float | None:
    if tool is None or tool in seen:
        return None if tool is None else 0.0
    seen += (tool,)
    if tool.turn is not None:
        turn = tool.turn.policy
        if turn.deadline is not None or turn.timeout_per_attempt is None:
            return turn.deadline
        tries = turn.max_attempts + len(tool.alternatives) + turn.enable_graceful_degradation
        return tries * turn.timeout_per_attempt + (turn.max_attempts - 1) * max(turn.max_retry_wait, MAX_HINT_SECONDS)
    each = tool.timeout.seconds if tool.timeout else _worst_case(tool.inner, seen)
    others = [_worst_case(tool_under(policy.alt), seen) for policy in tool.alternatives]
    if each is None or None in others:
        return None
    count = tool.retry.max_attempts if tool.retry else 1
    wait = max(tool.retry.max_retry_wait, MAX_HINT_SECONDS) if tool.retry else 0.0
    own = count * each + (count - 1) * wait + (MAX_HINT_SECONDS if tool.guard else 0.0)
    if tool.timeout is not None and tool.timeout.total is not None:
        own = tool.timeout.total if tool.retry or tool.guard else min(own, tool.timeout.total)
    return own + sum(other or 0.0 for other in others)
