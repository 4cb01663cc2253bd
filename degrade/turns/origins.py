"""Whose turn it is, and whether it is part of another."""

from __future__ import annotations

import attrs

from degrade.core.frames import CURRENT, ROOT, Frame, Origin, user
from degrade.core.values import digest
from degrade.turns.inputs import TurnInput


def place_of(inp: TurnInput) -> tuple[TurnInput, Frame, Frame | None]:
    """The turn's input, the frame that it is part of, and its host: the frame of another user's turn that ran it.

    A task keeps the context that it was started in, so a turn may find itself in one that is not its own. It shares
    no data with a host, which only keeps its keyless writes from being repeated.
    """
    frame = CURRENT.get()
    if (outer := frame.turn) is None:
        return inp, frame, None
    if outer.ladder.ended and not outer.sealed:
        return inp, ROOT, None
    if inp.user_id and outer.inp.user_id and inp.user_id != outer.inp.user_id:
        return inp, ROOT, frame
    if not inp.user_id and inp.session_id in (None, outer.inp.session_id):
        inp = attrs.evolve(inp, user_id=outer.inp.user_id)
    return inp, frame, None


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
