"""What the model is told before an attempt, and what the user is owed after the turn."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from degrade.core.classify import classify, reason
from degrade.core.errors import Conclusive, Deferred, ToolsDisabled
from degrade.core.messages import date, for_user
from degrade.pipeline.tool import GUARDED
from degrade.turns import standing
from degrade.turns.attempt import Given
from degrade.turns.result import Effect, EffectState

if TYPE_CHECKING:
    from degrade.turns.ladder import Ladder

RESULT_LENGTH = 2000
RESULTS_LENGTH = 16000
SHRUNK = 8
"""After a context overflow, results get this many times less room."""
REASON_LENGTH = 200

_NOTES = {
    EffectState.DONE: "note_stands",
    EffectState.UNDONE: "note_undone",
    EffectState.UNDO_FAILED: "note_undo_failed",
    EffectState.UNKNOWN: "note_unknown",
    EffectState.QUEUED: "note_queued",
}
_NOTICES = {
    EffectState.UNDO_FAILED: "undo_failed",
    EffectState.UNKNOWN: "unknown",
    EffectState.QUEUED: "queued",
}
_SETTLED = {"done": "stands", "free": "unavailable"}


def quoted(text: str, length: int) -> str:
    """One JSON string, which the data inside cannot close, continue on a new line or turn into a tag."""
    text = text if len(text) <= length else text[:length] + "…"
    escapes = {"<": "\\u003c", "\u2028": "\\u2028", "\u2029": "\\u2029", "\x85": "\\u0085"}
    return json.dumps(text, ensure_ascii=False).translate(str.maketrans(escapes))


def notes_for(ladder: Ladder, no_tools: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_notes(ladder, no_tools)))


def _notes(ladder: Ladder, no_tools: bool) -> Iterator[str]:
    messages, allowed = ladder.world.settings.messages, ladder.policy.allowed_tools
    if ladder.journal is not None and ladder.journal.session and ladder.journal.origin.owner == ladder.origin.owner:
        from degrade.turns.rollback import tool_name

        for state, record in ladder.journal.session:
            sentence = messages.note_earlier if state == "done" else messages.note_earlier_unknown
            yield sentence.format(tool=tool_name(record.tool), date=date(record.created_at))
    if ladder.last_failure is not None and ladder.attempt is not None:
        yield messages.note_failed.format(reason=quoted(reason(ladder.last_failure), REASON_LENGTH))
    latest = {given.call.tool.name: given.outcome for given in ladder.given}
    for name, outcome in latest.items():
        if outcome.error is not None and not isinstance(outcome.error, Conclusive | ToolsDisabled):
            why = quoted(reason(classify(outcome.error)), REASON_LENGTH)
            yield messages.note_tool_failed.format(tool=name, reason=why)
    for given in ladder.given:
        if isinstance(given.outcome.error, Deferred) and not given.call.tool.is_write:
            yield messages.note_queued.format(tool=given.call.tool.name)
    yield from _effects(ladder)
    yield from _results(ladder, [given for given in standing.results(ladder) if standing.is_shown(given, no_tools)])
    if no_tools:
        yield messages.note_no_tools
    elif GUARDED:
        down = {tool.name for tool in list(GUARDED) if not tool.can_answer() and tool not in ladder.executors}
        if down := down if allowed is None else down & allowed:
            yield messages.note_unavailable.format(tools=", ".join(sorted(down)))


def _effects(ladder: Ladder) -> Iterator[str]:
    """Arguments stay out of notes, so one tool's writes that ended differently are told apart by their order."""
    messages = ladder.world.settings.messages
    by_tool: dict[str, dict[str, EffectState]] = {}
    for effect in standing.effects(ladder):
        by_tool.setdefault(effect.tool, {})[effect.id] = effect.state
    for tool, states in by_tool.items():
        for number, state in enumerate(states.values(), 1):
            name = messages.numbered.format(tool=tool, number=number) if len(set(states.values())) > 1 else tool
            yield getattr(messages, _NOTES[state]).format(tool=name)


def _as_read(given: Given) -> str | None:
    """A note must not bring back what a guardrail kept from the model."""
    screens = [frame.shown for frame in given.call.parent.lineage() if frame.shown is not None]
    return screens[-1].get(given.outcome.tool) if screens else given.outcome.text


def _results(ladder: Ladder, shown: list[Given]) -> list[str]:
    messages, now = ladder.world.settings.messages, ladder.world.clock.time()
    divisor = SHRUNK if ladder.shrink_context else 1
    room, notes, seen = RESULTS_LENGTH // divisor, [], set()
    for given in reversed(shown):  # the newest get the room
        if (text := _as_read(given)) is None:
            continue
        data = quoted(text, RESULT_LENGTH // divisor)
        if (given.outcome.tool, data) in seen:
            continue
        if (room := room - len(data)) < 0:
            break
        seen.add((given.outcome.tool, data))
        age = messages.age(now - given.at + (given.outcome.age or 0.0))
        notes.append(messages.note_result.format(tool=given.outcome.tool, age=age, data=data))
    return notes[::-1]


def notices_for(ladder: Ladder, owed: list[str], effects: tuple[Effect, ...], by_model: bool) -> tuple[str, ...]:
    messages = ladder.world.settings.messages
    # A job may end before its turn does, so what is said of a queued write goes by how it stands now.
    queued = [entry.call for entry in list(ladder.entries) if isinstance(entry.call.error, Deferred)]
    outdated = {call.say("queued") for call in queued}
    notices = [notice for notice in owed if notice not in outdated]
    notices += [call.say(_SETTLED[call.claim.state]) for call in queued if call.claim.state in _SETTLED]
    for effect in effects:
        if effect.state in _NOTICES:
            notices.append(for_user(getattr(messages, _NOTICES[effect.state]), effect.tool))
        elif effect.state is EffectState.DONE and not by_model:
            notices.append(for_user(messages.stands, effect.tool))
    return tuple(dict.fromkeys(notices))
