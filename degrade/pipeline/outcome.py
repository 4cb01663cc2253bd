"""What became of a call."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, Generic, TypeVar

import attrs

from degrade.core.classify import classify, reason
from degrade.core.errors import Conclusive, ToolsDisabled
from degrade.core.failure import Failure, Kind, type_only
from degrade.core.values import is_pydantic
from degrade.core.world import runtime

T_co = TypeVar("T_co", covariant=True)


class Source(StrEnum):
    """The layer that answered."""

    DIRECT = "direct"
    REPLAY = "replay"
    ALTERNATIVE = "alternative"
    CACHE = "cache"
    DEFERRED = "deferred"
    ESCALATED = "escalated"
    DEFAULT = "default"
    FAILED = "failed"


FRESH = frozenset({Source.DIRECT, Source.REPLAY})
"""The sources that are no fallback."""


@attrs.frozen(slots=False)
class Outcome(Generic[T_co]):
    """A call's value or error, marked as what it is."""

    tool: str
    source: Source
    value: T_co | None = None
    error: BaseException | None = attrs.field(default=None, repr=type_only)
    """What a plain call would have raised."""
    attempts: int = 0
    """How many times the body ran."""
    failures: tuple[Failure, ...] = ()
    age: float | None = None
    """In seconds, for a cached or replayed value, or one that was made from a cached value."""
    notice: str | None = None
    """A sentence for the user."""
    _write: bool = attrs.field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        """Whether there is a value."""
        return self.error is None

    @property
    def text(self) -> str:
        """The result or the failure for a model to read, with the notice."""
        messages = runtime.world.settings.messages
        if self.error is None:
            text = messages.done if self._write and self.value is None else render(self.value)
        elif isinstance(self.error, Conclusive):
            text = messages.do_not_repeat.format(tool=self.tool)
        elif isinstance(self.error, ToolsDisabled):
            text = messages.disabled.format(tool=self.tool)
        else:
            failure = classify((self.source is Source.ESCALATED and self.error.__cause__) or self.error)
            sentence = messages.rejected if failure.kind is Kind.REJECTED else messages.failed
            text = sentence.format(tool=self.tool, reason=reason(failure))
        # The notice goes first, where no cap on a long result can cut it off.
        return text if self.notice is None else f"{messages.notice.format(notice=self.notice)}\n{text}"


def render(value: Any) -> str:
    """Text as it is, and all else as JSON."""
    if isinstance(value, str):
        return value
    import msgspec

    try:
        return msgspec.json.encode(value, enc_hook=_jsonable).decode()
    except Exception:  # odd dict keys, or a cycle
        return str(value)


def _jsonable(value: Any) -> Any:
    return value.model_dump(mode="json") if is_pydantic(type(value)) else str(value)
