"""Removing the records that nothing can need again."""

from __future__ import annotations

from degrade.later.survey import KINDS
from degrade.ledger.records import WriteRecord
from degrade.ledger.store import Ledger
from degrade.writes import states
from degrade.writes.claims import look

BATCH = 500


def _is_spent(write: str) -> str:
    """Its key holds no more."""
    expired = f"{write}.state = 'done' AND COALESCE({write}.expires_at <= ?, FALSE)"
    return f"({write}.state IN ('free', 'undone') OR ({expired}))"


# Each `?` is the present time. Jobs and writes go before the turns that they keep.
_UNNEEDED = {
    "job": "state IN ('done', 'dropped') AND due_at IS NULL",
    "write": f"""(state = 'delegated' OR {_is_spent("degrade_writes")})
        AND NOT EXISTS (SELECT 1 FROM degrade_writes AS other WHERE other.via = degrade_writes.id)
        AND NOT EXISTS (SELECT 1 FROM degrade_jobs AS job WHERE job.id = degrade_writes.job
            AND (job.state = 'dead' OR job.due_at IS NOT NULL))
        AND NOT EXISTS (SELECT 1 FROM degrade_turns AS run WHERE run.id = degrade_writes.turn AND run.state <> 'ended')
        AND NOT EXISTS (SELECT 1 FROM degrade_writes AS other WHERE other.turn = degrade_writes.turn
            AND other.state <> 'delegated' AND NOT {_is_spent("other")})""",
    "turn": "state = 'ended' AND NOT EXISTS (SELECT 1 FROM degrade_writes WHERE turn = degrade_turns.id)",
    "incident": "state = 'resolved' AND due_at IS NULL",
}


def prune(ledger: Ledger, older_than: float) -> dict[str, int]:
    """Remove what is unneeded and has not changed for `older_than` seconds. Returns the count of each kind.

    Each batch is a short transaction of its own, so programs go on writing meanwhile.
    """
    now, counts = ledger.now(), dict.fromkeys(KINDS, 0)
    for kind, unneeded in _UNNEEDED.items():
        where = f"{unneeded} AND updated_at <= ? AND id > ? ORDER BY id LIMIT ?"
        times, after, freed_a_link = [now] * unneeded.count("?") + [now - older_than], "", False
        while True:
            batch = ledger.select(KINDS[kind], where, *times, after, BATCH)
            if not batch and not freed_a_link:
                break
            if not batch:  # once more, for the alternatives that the removed writes pointed at
                after, freed_a_link = "", False
                continue
            after = batch[-1].id
            gone = [r for r in batch if not isinstance(r, WriteRecord) or look(ledger, r)[0] in states.TAKEABLE]
            counts[kind] += ledger.delete(gone)
            freed_a_link = freed_a_link or any(getattr(record, "via", None) for record in gone)
    return counts
