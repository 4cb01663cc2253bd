"""The things that can go wrong with one attempt of a tool, or with one step of a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import attrs

from degrade.core.errors import Duration, RateLimitError, WiringError, to_seconds

ErrorSource: TypeAlias = BaseException | Callable[..., BaseException]


def _check_error(fault: object, _: object, error: Any) -> None:
    wrong_class = isinstance(error, type) and not issubclass(error, BaseException)
    if wrong_class or not (error is None or isinstance(error, BaseException) or callable(error)):
        raise WiringError(f"{type(fault).__name__} takes an exception, its class or a function that makes one.")


def _seconds(duration: Duration) -> float:
    seconds = to_seconds(duration)
    if not (isinstance(seconds, int | float) and 0 <= seconds < float("inf")):
        raise WiringError(f"A fault's duration is a timedelta or a number of seconds from 0 up, not {duration!r}.")
    return seconds


def _build(error: ErrorSource, message: str) -> BaseException:
    if isinstance(error, BaseException):
        return error
    if not isinstance(error, type):
        return error()
    try:
        return error(message)  # type: ignore[no-any-return]
    except TypeError:
        raise WiringError(
            f"{error.__name__} cannot be made from a message alone. Give the fault a function that makes one."
        ) from None


class Fault:
    """The base of the faults below."""

    applied: bool = False
    """Whether the body runs before the caller gets the error."""
    phrase: ClassVar[str]

    def make(self) -> BaseException:
        """The error that the caller gets."""
        raise NotImplementedError


@attrs.frozen
class Fail(Fault):
    """The body does not run. The default error does not prove that, so a write's outcome is unknown."""

    error: ErrorSource = attrs.field(default=ConnectionError, validator=_check_error)
    phrase: ClassVar[str] = "fails"

    def make(self) -> BaseException:
        return _build(self.error, "An injected failure.")


@attrs.frozen
class Outage(Fault):
    """As `Fail`, for this attempt and all later ones. By default the connection is refused."""

    error: ErrorSource = attrs.field(default=ConnectionRefusedError, validator=_check_error)
    phrase: ClassVar[str] = "goes down"

    def make(self) -> BaseException:
        return _build(self.error, "An injected outage.")


@attrs.frozen
class LoseResponse(Fault):
    """The body runs, and the caller gets an error in place of its result.

    By default that is a `ConnectionResetError`. If the tool's `not_applied=` names a timeout or a connection
    error that can come after the effect, it is that one, so that the wrong claim shows.
    """

    error: ErrorSource | None = attrs.field(default=None, validator=_check_error)
    applied: bool = attrs.field(default=True, init=False, repr=False)
    phrase: ClassVar[str] = "takes effect, and its response is lost"

    def make(self) -> BaseException:
        return _build(self.error or ConnectionResetError, "The response was lost, by injection.")


@attrs.frozen
class Hang(Fault):
    """No answer comes before the nearest time limit or, failing that, the client's own timeout of `seconds`.

    In a sandbox the clock jumps there, so it takes no time. With `applied`, the body runs first.
    """

    seconds: float = attrs.field(default=600, converter=_seconds)
    applied: bool = attrs.field(default=False, kw_only=True)
    phrase: ClassVar[str] = "hangs"

    def make(self) -> BaseException:
        return TimeoutError("An injected hang ran into the client's timeout.")


@attrs.frozen
class RateLimit(Fault):
    """The body does not run, and the caller gets a `RateLimitError`, which says so."""

    retry_after: float = attrs.field(default=1, converter=_seconds)
    phrase: ClassVar[str] = "is rate-limited"

    def make(self) -> BaseException:
        return RateLimitError(self.retry_after)
