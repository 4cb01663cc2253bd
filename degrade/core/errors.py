"""The exceptions that tools raise to us, and those that we raise to callers."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    from degrade.core.failure import Failure

Duration: TypeAlias = float | timedelta


def to_seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


@runtime_checkable
class SupportsShouldRetry(Protocol):
    """An exception that says whether another attempt could succeed."""

    @property
    def should_retry(self) -> bool: ...


@runtime_checkable
class SupportsRetryAfter(Protocol):
    """An exception that says how long to wait before another attempt."""

    @property
    def retry_after(self) -> Duration | None: ...


class DegradeError(Exception):
    """The base of every exception that this library defines."""

    should_retry: bool = False
    retry_after: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than `args`, so unpickling must not call their constructors.
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(cls: type[DegradeError], args: tuple[Any, ...]) -> DegradeError:
    error = cls.__new__(cls)
    error.args = args
    return error


class ToolExecutionError(DegradeError):
    """A failure that a tool describes itself. The message is shown to the model.

    Pass `maybe_applied=False` only when you know that a write had no effect: it lets the write be sent again.
    """

    def __init__(
        self,
        message: str,
        tool_name: str | None = None,
        should_retry: bool = False,
        *,
        retry_after: Duration | None = None,
        maybe_applied: bool = True,
    ) -> None:
        super().__init__(message)
        self.message: str = message
        self.tool_name: str | None = tool_name
        self.should_retry = should_retry
        self.retry_after: float | None = None if retry_after is None else to_seconds(retry_after)
        self.maybe_applied: bool = maybe_applied


class RateLimitError(ToolExecutionError):
    """The service turned the request away for now, without acting on it."""

    def __init__(self, retry_after: Duration | None = None) -> None:
        super().__init__(
            "The service's rate limit was reached.", None, True, retry_after=retry_after, maybe_applied=False
        )


class Rejected(ToolExecutionError):
    """The request itself is wrong or not allowed. Nothing was done, and no fallback answers in its place."""

    def __init__(self, message: str) -> None:
        super().__init__(message, maybe_applied=False)


class InvalidKey(Rejected, ValueError):
    """A write's arguments give no usable key, so it did not run."""


class WiringError(DegradeError, TypeError):
    """Decorators are combined in a way that is unsafe or cannot work."""


class LedgerError(DegradeError):
    """The ledger could not be read or written."""


class AttemptTimeout(DegradeError, TimeoutError):
    """An attempt ran past its time limit."""

    should_retry: bool = True


class ResultRefused(DegradeError):
    """`@fails_if` refused the value that a tool returned."""

    should_retry: bool = True

    def __init__(self, message: str, value: Any = None) -> None:
        super().__init__(message)
        self.value: Any = value


class CircuitOpen(DegradeError):
    """The tool was not called, because its circuit is open, full or waiting out a `retry_after`."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ToolsDisabled(DegradeError):
    """The tool was not called, because this step of the turn does not allow it."""


class Escalated(DegradeError):
    """The call failed, and an incident was recorded."""

    def __init__(self, message: str, incident_id: str) -> None:
        super().__init__(message)
        self.incident_id: str = incident_id


class Conclusive(DegradeError):
    """Ends every enclosing tool's pipeline: a retry or a stand-in could repeat the work or hide its state."""


class OutcomeUnknown(Conclusive):
    """A write may or may not have happened. It is not sent again until that is settled."""

    def __init__(self, message: str, write_id: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.write_id: str = write_id
        self.retry_after = retry_after


class Deferred(Conclusive):
    """The call is queued in the ledger, and will run later."""

    def __init__(self, message: str, job_id: str) -> None:
        super().__init__(message)
        self.job_id: str = job_id


class InProgress(Conclusive):
    """Another caller is still carrying out the same write."""


class AlreadyDone(Conclusive):
    """The write was carried out before, but its result cannot be replayed."""


class WriteConflict(Conclusive):
    """This call was not carried out, because it clashes with an earlier write."""


class TurnFailed(DegradeError):
    """No step of the turn gave an answer. The user is still owed the `notices`."""

    def __init__(self, message: str, notices: tuple[str, ...] = (), failures: tuple[Failure, ...] = ()) -> None:
        super().__init__(message)
        self.notices: tuple[str, ...] = notices
        self.failures: tuple[Failure, ...] = failures

    def __reduce__(self) -> tuple[Any, ...]:
        # Many clients' errors do not survive pickling, so the failures stay behind, as a cause does.
        return type(self), (str(self), self.notices)
