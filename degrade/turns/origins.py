"""Whose turn it is, and whether it is part of another."""

from __future__ import annotations

from degrade.core.frames import CURRENT, ROOT, Frame, Origin, user
from degrade.core.values import digest
from degrade.turns.inputs import TurnInput


def parent_of(inp: TurnInput) -> Frame:
    """A task keeps the context that it was started in, so a turn may find itself in one that is not its own."""
    frame = CURRENT.get()
    if (outer := frame.turn) is None:
        return frame
    another_user = inp.user_id and outer.inp.user_id and inp.user_id != outer.inp.user_id
    return ROOT if not outer.sealed and (outer.ladder.ended or another_user) else frame


def origin_of(inp: TurnInput, parent: Frame) -> Origin:
    """A turn inside another is part of it: its writes belong to the outer turn, whose retry would repeat them."""
    owner = user(inp.user_id or None)
    turn = digest(("turn", inp.user_id, inp.session_id, inp.turn_id))
    session = digest(("session", inp.user_id, inp.session_id)) if inp.session_id or owner else turn
    if parent.turn is None or parent.origin is None:
        return Origin(owner or session, turn, session, inp.turn_id)
    if owner is None:
        owner = session if inp.session_id not in (None, parent.turn.inp.session_id) else parent.origin.owner
    return Origin(owner, parent.origin.turn, parent.origin.session, inp.turn_id)
