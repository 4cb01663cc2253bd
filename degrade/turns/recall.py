"""What one run of a turn learns from the ledger at its start, and leaves there for the next."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from degrade.core.errors import LedgerError
from degrade.core.world import log
from degrade.turns import notes, standing

if TYPE_CHECKING:
    from degrade.turns.ladder import Ladder

JOURNAL_SECONDS = 2.0
"""How long a turn waits to learn of earlier writes. If it cannot, its first write finds out."""


async def begin(ladder: Ladder) -> None:
    """Whichever tools there are now, as the executor may define or import its own."""
    if ladder.parent.turn is not None:
        return
    from degrade.ledger.opening import ledger_of

    deadline = ladder.policy.deadline
    limit = JOURNAL_SECONDS if deadline is None else min(JOURNAL_SECONDS, deadline / 4)
    try:
        if ledger_of(ladder.world).exists():
            journal = ladder.open_journal()
            await ladder.port.peek(journal.load, limit)
            ladder.owed.update(dict.fromkeys(journal.notices))
            ladder.troubled = bool(journal.notices)
    except LedgerError as error:
        log.warning("%s starts without knowing of earlier writes. %s", ladder.tool.name, error)


async def end(ladder: Ladder, paused: bool) -> None:
    # The answer will rest on results that the run after the pause never sees.
    notices = notes.notices_for(ladder, [*standing.marks(ladder), *ladder.owed], (), True) if paused else ()
    if ladder.parent.turn is not None:
        ladder.parent.turn.ladder.owed.update(dict.fromkeys(notices))
        return
    if notices:
        try:
            await ladder.port.io(functools.partial(ladder.open_journal().keep, notices))
        except LedgerError as error:
            log.error("%s: the notices of its paused turn could not be recorded. %s", ladder.tool.name, error)
    if ladder.journal is not None and not ladder.journal.close_unused():
        await ladder.port.io(functools.partial(ladder.journal.close, paused))
