"""Which of a turn's results are still true, and which of them its answer may rest on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from degrade.turns.attempt import Given
from degrade.turns.result import Effect, Stage

if TYPE_CHECKING:
    from degrade.turns.ladder import Ladder


def results(ladder: Ladder) -> list[Given]:
    """Those that were not undone, and not since read again."""
    # By request, so that a replay is void along with the write that it replayed.
    undone = {each.call.claim.record.request_id for each in list(ladder.entries) if each.call.claim.state == "undone"}
    latest: dict[object, Given] = {}
    for given in list(ladder.given):
        call = given.call
        if not any(write.claim.record.request_id in undone for write in call.writes):
            same = given.outcome.ok and (call.writes[0].claim.record.id if call.tool.claims else call.cache_key)
            latest[(call.tool, call.offered, same) if same else given] = given
    return list(latest.values())


def is_shown(given: Given, no_tools: bool) -> bool:
    """Whether notes quote it. Only what the model has seen: with tools on it can read again, but not write again."""
    return given.call.offered and given.outcome.ok and (no_tools or bool(given.call.writes))


def used(ladder: Ladder) -> list[Given]:
    # A chunk that was delivered stays, though what it rests on has been read again since.
    found = [given for given in list(ladder.given) if given.attempt is ladder.attempt] if ladder.streamed else []
    if ladder.stage in (Stage.NO_TOOLS, Stage.PARTIAL):
        return found + results(ladder)
    if ladder.stage in (Stage.PRIMARY, Stage.ALTERNATIVE) or ladder.streamed:
        return found + _of_the_last_attempt(ladder)
    return []


def _of_the_last_attempt(ladder: Ladder) -> list[Given]:
    return [given for given in results(ladder) if given.attempt is ladder.attempt or is_shown(given, False)]


def marks(ladder: Ladder) -> list[str]:
    """The notices of the values that the last attempt has to go on."""
    return [notice for given in _of_the_last_attempt(ladder) if given.outcome.ok for notice in given.call.notices]


def effects(ladder: Ladder) -> tuple[Effect, ...]:
    if ladder.journal is None or not (ladder.entries or ladder.journal.earlier):
        return ()
    from degrade.turns import rollback  # which loads the ledger

    return rollback.effects(ladder.entries, ladder.journal)
