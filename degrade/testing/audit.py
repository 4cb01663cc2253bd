"""Compares what really ran in a rehearsal with what the turn believes, and with what it told the user."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs

from degrade.core.messages import Messages, for_user
from degrade.ledger.records import WriteState
from degrade.pipeline.call import Call
from degrade.pipeline.write import WriteCall
from degrade.turns.result import EffectState, Stage, Status, TurnResult

_BY_MODEL = (Stage.PRIMARY, Stage.ALTERNATIVE, Stage.NO_TOOLS)
_STANDING = (EffectState.DONE, EffectState.UNDO_FAILED)
_OWED = {
    EffectState.DONE: "stands",
    EffectState.UNDO_FAILED: "undo_failed",
    EffectState.UNKNOWN: "unknown",
    EffectState.QUEUED: "queued",
}


@attrs.frozen
class Problem:
    """One thing that went wrong under a schedule."""

    kind: Literal["repeated", "orphaned", "lost", "unreported", "unanswered", "check"]
    message: str


@attrs.frozen
class Ran:
    """One run of a write's body."""

    call: Call
    request_id: str | None
    """None for a tool with no marker."""
    returned: bool
    heard: bool

    @property
    def record_id(self) -> str | None:
        return self.call.claim.wanted.id if isinstance(self.call, WriteCall) else None

    @property
    def name(self) -> str:
        """An alternative stands in for the write that it covers."""
        call = self.call
        while isinstance(call, WriteCall) and call.covering is not None:
            call = call.covering
        return call.tool.name

    @property
    def asked_for(self) -> bool:
        """By a turn, and not by the scenario's set-up or by an `undo`, `confirm` or `notify`."""
        return self.call.parent.turn is not None or self.call.job is not None


def standing(runs: Sequence[Ran]) -> list[Ran]:
    """The effects that are left, if every `undo` and `downstream_dedupes=True` is as good as its word."""
    claims = [run.call.claim for run in runs if isinstance(run.call, WriteCall)]
    void = {claim.record.request_id for claim in claims if claim.state is WriteState.UNDONE}
    effects: dict[object, Ran] = {}
    for run in reversed(runs):
        if run.returned:
            deduped = isinstance(run.call, WriteCall) and run.call.resends
            effects.setdefault(run.request_id if deduped else id(run), run)
    left = []
    for run in effects.values():
        if run.request_id in void:
            void.remove(run.request_id)  # an undo takes back one effect, however many there were
        else:
            left.append(run)
    return left[::-1]


def counts(runs: Sequence[Ran]) -> Counter[str]:
    return Counter(run.name for run in standing(runs) if run.asked_for)


def repeats(runs: Sequence[Ran], healthy: Counter[str]) -> Iterator[Problem]:
    by_tool: defaultdict[str, list[Ran]] = defaultdict(list)
    for run in standing(runs):
        if run.asked_for:
            by_tool[run.name].append(run)
    for name, effects in by_tool.items():
        keys = Counter(run.record_id for run in effects if run.record_id)
        # A model may react to a failure with a further write. It is a repeat only if the first was hidden from it.
        hidden = not all(run.heard for run in effects[:-1]) or len({id(run.call.parent.turn) for run in effects}) > 1
        too_many = hidden and len(effects) > max(1, healthy[name])
        if any(count > 1 for count in keys.values()):
            why = "It ran again under the same key: check its not_applied=, confirm= and ttl=."
        elif too_many and not keys:
            why = "It returns nothing, so it is taken for a write: mark it @idempotent or @irreversible."
        elif too_many and len({run.call.tool for run in effects}) > 1:
            why = "Its alternative ran as well: check their keys, and its not_applied= and confirm=."
        elif too_many:
            why = "Its key changed on the way: key it on an id, and name what the model rewords in ignore=."
        else:
            continue
        yield Problem("repeated", f"{name} took effect {len(effects)} times. {why}")


def accounts(runs: Sequence[Ran], results: Sequence[TurnResult[Any]], messages: Messages) -> Iterator[Problem]:
    """Whether each turn answered, knows what it wrote, and said so."""
    known = {effect.id for result in results for effect in result.effects if effect.state is not EffectState.UNDONE}
    for run in standing(runs):
        name = run.call.tool.name
        if run.asked_for and run.record_id is not None and run.record_id not in known:
            why = "Check its not_applied= and confirm=."
            yield Problem("orphaned", f"{name} took effect, and the turn believes that it did not. {why}")
        elif run.asked_for and run.record_id is None and not any(result.stage in _BY_MODEL for result in results):
            why = "Mark it @idempotent or @irreversible."
            yield Problem("unreported", f"{name} took effect, and neither a model nor a notice says so. {why}")

    tried = {run.record_id for run in runs}
    for result in results:
        if result.status is Status.FAILED:
            yield Problem("unanswered", "The turn ended with no answer. Give @turn a template=.")
        for effect in result.effects:
            if effect.state in _STANDING and effect.id not in tried:
                why = "Check its confirm=."
                yield Problem("lost", f"{effect.tool} never ran, and the turn believes that it did. {why}")
            if effect.state is EffectState.UNDONE or (effect.state is EffectState.DONE and result.stage in _BY_MODEL):
                continue
            owed = for_user(getattr(messages, _OWED[effect.state]), effect.tool)
            if not owed.strip() or owed not in result.notices:
                yield Problem("unreported", f"{effect.tool} is {effect.state}, and no notice says so.")
