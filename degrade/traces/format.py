"""One line of a trace file.

Every later release has to open version 1. A field or an event name may be added without a new version,
because readers pass over what they do not know. Anything else needs a new version and a reader for the old.
"""

from __future__ import annotations

from typing import Annotated

import msgspec

from degrade.core.events import Event

VERSION = 1

# The bounds keep a damaged number from breaking dates and plots. A duration is negative after a clock change.
Seconds = Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]
Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Line(msgspec.Struct, omit_defaults=True, gc=False):
    """An `Event` as it is stored. It is spelled out so that a change to `Event` cannot change the format."""

    v: int
    name: str
    time: Moment
    tool: str | None = None
    turn: str | None = None
    attempt: int | None = None
    duration: Seconds | None = None
    kind: str | None = None
    error_type: str | None = None
    stop: str | None = None
    retry_after: float | None = None
    overflow: bool = False
    source: str | None = None
    state: str | None = None
    record: str | None = None
    call: str | None = None
    parent: str | None = None


_FIELDS = Line.__struct_fields__[1:]


def encode(event: Event) -> bytes:
    return msgspec.json.encode(Line(VERSION, *[getattr(event, field) for field in _FIELDS])) + b"\n"
