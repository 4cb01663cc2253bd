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


def used(ladder: Ladder) -> list[Given]:
    if ladder.stage in (Stage.NO_TOOLS, Stage.PARTIAL):
        return results(ladder)
    if ladder.stage in (Stage.PRIMARY, Stage.ALTERNATIVE) or ladder.streamed:
        return [given for given in results(ladder) if given.attempt is ladder.attempt]
    return []


def effects(ladder: Ladder) -> tuple[Effect, ...]:
    if ladder.journal is None or not (ladder.entries or ladder.journal.earlier):
        return ()
    from degrade.turns import rollback  # which loads the ledger

    return rollback.effects(ladder.entries, ladder.journal)
