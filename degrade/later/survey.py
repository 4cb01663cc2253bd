"""Reading the ledger as an operator does: what is in it, and what needs a person."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, TypeAlias

import attrs

from degrade.core.errors import DegradeError
from degrade.ledger import codec
from degrade.ledger.holders import is_alive
from degrade.ledger.records import (
    IncidentRecord,
    IncidentState,
    JobRecord,
    JobState,
    TurnRecord,
    TurnState,
    WriteRecord,
    WriteState,
)
from degrade.ledger.store import Ledger
from degrade.writes import states

AnyRecord: TypeAlias = WriteRecord | JobRecord | TurnRecord | IncidentRecord

ABANDONED = "abandoned"
KINDS: dict[str, type[AnyRecord]] = {
    "write": WriteRecord,
    "job": JobRecord,
    "turn": TurnRecord,
    "incident": IncidentRecord,
}
STATES: dict[str, list[str]] = {
    "write": [*map(str, WriteState)],
    "job": [*map(str, JobState)],
    "turn": [*map(str, TurnState), ABANDONED],
    "incident": [*map(str, IncidentState)],
}
NEEDS_A_PERSON = frozenset({"unknown", "undo_failed", "dead", ABANDONED, "open"})

_IF_HOLDER_DIED = {
    ("write", "running"): {"unknown", "delegated"},
    ("write", "undoing"): {"undo_failed"},
    ("turn", "running"): {ABANDONED},
}


class Refused(DegradeError):
    """An operator asked for something that is unclear or unsafe. The message says what to do instead."""


@attrs.frozen
class Item:
    """A record, and what it means now."""

    kind: str
    state: str
    record: AnyRecord

    @property
    def summary(self) -> str:
        match record := self.record:
            case WriteRecord():
                parts = [record.key and f"key {record.key}", record.error_type]
            case JobRecord():
                parts = [f"{record.attempts} attempt(s)", record.error_type]
                parts.append(record.irreversible and f"started {record.irreversible}")
            case TurnRecord():
                parts = [f"turn {record.turn_id}"]
            case IncidentRecord():
                parts = [f"{record.count} failure(s)", record.reason]
        return ", ".join(filter(None, parts))

    def fields(self, values: bool = False) -> dict[str, Any]:
        """All that can be put as JSON. Users' arguments and results are in it only with `values`."""
        found = attrs.asdict(self.record, recurse=False)
        if isinstance(self.record, IncidentRecord):
            found["failure_kind"] = found.pop("kind")
        del found["stamp"], found["state"]
        found = {"id": found["id"], "kind": self.kind, "state": self.state, **found}
        arguments, result = found.pop("arguments", None), found.pop("result", None)
        if values and arguments is not None:
            found["arguments"] = codec.arguments_to_json(arguments)
        if values and result is not None:
            found["result"] = codec.to_json(result)
        return found


def item(record: AnyRecord, now: float) -> Item:
    state: str = record.state
    if isinstance(record, WriteRecord):
        state = states.standing(record, 0, is_alive(record.holder, record.lease_until, now))
    elif isinstance(record, TurnRecord) and state == "running" and not is_alive(record.holder, record.lease_until, now):
        state = ABANDONED
    return Item(next(kind for kind, cls in KINDS.items() if isinstance(record, cls)), str(state), record)


def listing(
    ledger: Ledger,
    wanted: Collection[str] = NEEDS_A_PERSON,
    kinds: Collection[str] = KINDS,
    tool: str | None = None,
    limit: int | None = None,
) -> list[Item]:
    """The records in the `wanted` states, newest first. Each query follows an index, so size does not slow it."""
    now, found = ledger.now(), []
    for kind in kinds:
        for stored in STATES[kind]:
            also = _IF_HOLDER_DIED.get((kind, stored), set())
            if stored == ABANDONED or not (stored in wanted or also.intersection(wanted)):
                continue
            where, params = "state = ?", list[Any]([stored])
            if tool is not None:  # its whole name, or the end of it
                where += " AND (tool = ? OR substr(tool, length(tool) - ?) = ?)"
                params += [tool, len(tool), f".{tool}"]
            where += " ORDER BY updated_at DESC"
            if limit is not None and not also:
                where += " LIMIT ?"
                params.append(limit)
            found += [item(record, now) for record in ledger.select(KINDS[kind], where, *params)]
    found = [each for each in found if each.state in wanted]
    return sorted(found, key=lambda each: each.record.updated_at, reverse=True)[:limit]


def find(ledger: Ledger, prefix: str) -> Item:
    """The one record whose id starts so."""
    if not re.fullmatch("[0-9a-f]{1,32}", prefix):
        raise Refused(f"{prefix[:40]!r} is not an id. Copy one, or its start, from `degrade ledger list`.")
    where, bounds = "id >= ? AND id <= ? ORDER BY id LIMIT 2", (prefix.ljust(32, "0"), prefix.ljust(32, "f"))
    found = [each for cls in KINDS.values() for each in ledger.select(cls, where, *bounds)]
    found = [each for each in found if each.id.startswith(prefix)]
    if not found:
        raise Refused(f"The ledger {ledger.name} has no record {prefix}.")
    if len(found) > 1:
        raise Refused(f"More than one id starts with {prefix}, such as {found[0].id} and {found[1].id}. Give more.")
    return item(found[0], ledger.now())


def related(ledger: Ledger, record: AnyRecord) -> list[Item]:
    """A write's job and alternative, a job's write, a turn's writes, and what a job or an incident is about."""
    found: list[AnyRecord | None]
    match record:
        case WriteRecord():
            found = [ledger.get(JobRecord, record.job or ""), ledger.get(WriteRecord, record.via or "")]
        case JobRecord():
            found = [ledger.get(WriteRecord, record.write_id or ""), *_subject(ledger, record.subject)]
        case TurnRecord():
            found = [*ledger.select(WriteRecord, "turn = ? ORDER BY created_at", record.id)]
        case IncidentRecord():
            found = _subject(ledger, record.subject)
    return [item(each, ledger.now()) for each in dict.fromkeys(found) if each is not None]


def _subject(ledger: Ledger, id: str | None) -> list[AnyRecord | None]:
    return [ledger.get(WriteRecord, id or ""), ledger.get(JobRecord, id or "")]
