"""Where a call stands: a chain of frames, one for each attempt that encloses it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

import attrs

from degrade.core.errors import DegradeError, WiringError
from degrade.core.values import PLAIN, by_state, digest, shape
from degrade.core.world import OBSERVING, runtime

if TYPE_CHECKING:
    from degrade.core.threads import Running


@attrs.frozen(slots=False)
class Origin:
    """The turn that work was asked for in, as hashes. It outlives the turn, in undos and deferred jobs."""

    owner: str | None
    turn: str | None = None
    session: str | None = None
    turn_id: str | None = None


def user(identity: object) -> str | None:
    if identity is None:
        return None
    if type(identity) not in PLAIN and shape(identity, by_state) == (type(identity).__qualname__,):
        raise WiringError(
            f"A {type(identity).__qualname__} cannot be an owner: it has no state that tells one from another. Have "
            "scope= or configure(owner=) return the user's id."
        )
    return digest(("user", identity))


class Beneath:
    """What the calls made inside an attempt, at any depth, have left for it to know."""

    def __init__(self) -> None:
        self.unsettled: dict[Any, None] = {}
        """Writes that are in flight or unknown."""
        self.wrote: dict[str, Any] = {}
        """By tool, the last write that has happened, may have, or is going to."""
        self.irreversible: str | None = None
        """A tool with no key that has run, and would run again if the attempt were repeated."""
        self.degraded: dict[str, Any] = {}
        """By tool, the last call that gave something other than a fresh result."""
        self.retried: deque[BaseException] = deque(maxlen=64)
        """Errors that have had their retries."""
        self.raised: deque[tuple[Any, BaseException]] = deque(maxlen=64)
        """Inside a write: the errors that other tools raised, each with its tool."""


class Frame:
    """One attempt. Every field has a class default, so that the success path sets only `parent`."""

    parent: Frame | None = None
    busy = False
    """Whether calls made here need the whole pipeline, and not only its inline success path."""
    call: Any = None
    """The call that this is an attempt of. Not set on the inline path."""
    turn: Any = None
    """The attempt of the turn that encloses this."""
    origin: Origin | None = None
    write: Any = None
    """The nearest enclosing write."""
    request_id: str | None = None
    ticket: Any = None
    """What a circuit let this attempt in on, while it runs."""
    tried: dict[Any, Any] | None = None
    """On an alternative's frame: the tools that have failed on the way here, each with its call if it has one."""
    deadline: float | None = None
    ended = False
    """Set on a frame with a deadline, which then no longer binds tasks that the body left running."""
    failed = False
    abandoned = False
    straggler: Running | None = None
    """The body, if it was still running when its caller moved on."""
    context: Context | None = None
    """For a generator that is stepped on worker threads: its context variables between steps."""
    beneath: Beneath | None = None
    of_an_observer = False
    """The root of the calls that an observer makes."""
    shown: dict[str, str] | None = None
    """Around a framework's tool call, whose guardrails may change a result: by tool, what the model has read."""

    def lineage(self) -> Iterator[Frame]:
        """This frame and those around it, but for the root, which all calls share."""
        frame = self
        while frame.parent is not None:
            yield frame
            frame = frame.parent

    def reports(self) -> Iterator[Beneath]:
        """Where a call made here leaves word for the attempts around it."""
        for frame in self.lineage():
            if frame.beneath is None:  # through `setdefault`, as calls on two threads may both get here
                frame.beneath = vars(frame).setdefault("_beneath", Beneath())
            yield frame.beneath

    def child(self) -> Frame:
        frame = Frame()
        frame.parent = self
        if self.busy:
            frame.turn, frame.origin, frame.write = self.turn, self.origin, self.write
            frame.busy = self.origin is not None or self.write is not None
        return frame

    def time_left(self) -> float | None:
        nearest = None
        for frame in self.lineage():
            if frame.deadline is not None and not frame.ended and (nearest is None or frame.deadline < nearest):
                nearest = frame.deadline
        return None if nearest is None else max(0.0, nearest - runtime.world.clock.monotonic())

    def owner(self) -> str | None:
        """Whose call this is, for a tool with no `scope=`."""
        if self.origin is not None:
            return self.origin.owner
        find = runtime.world.settings.owner
        return None if find is None else user(find())


ROOT = Frame()
CURRENT: ContextVar[Frame] = ContextVar("degrade.frame", default=ROOT)


def detached(origin: Origin | None) -> Frame:
    """A frame outside every call and turn, for work done later on their behalf."""
    frame = ROOT.child()
    frame.origin, frame.busy = origin, True
    return frame


def calling_frame() -> Frame:
    """Where a new call stands. An observer's calls are no part of the call that it watches."""
    frame = CURRENT.get()
    if OBSERVING.get() and not any(each.of_an_observer for each in frame.lineage()):
        frame = detached(None)
        frame.of_an_observer = True
    return frame


def time_left() -> float | None:
    """The seconds to the nearest deadline, or None. Pass it on as a client's timeout."""
    return CURRENT.get().time_left()


def request_id() -> str:
    """The idempotency token to pass downstream, in a write's body, `confirm` or `undo`.

    It is the same across attempts and restarts, and changes once the write has been undone or has expired.
    """
    for frame in CURRENT.get().lineage():
        if frame.request_id is not None:
            return frame.request_id
    raise DegradeError(
        "request_id() was called outside a write. Call it in the body, confirm or undo of a tool "
        "that has @idempotent or @irreversible."
    )
