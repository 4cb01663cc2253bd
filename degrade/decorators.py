"""The public decorators. Each only records a policy: however they are stacked, one pipeline runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from degrade.core import policies
from degrade.core.errors import Duration, to_seconds
from degrade.core.failure import On
from degrade.core.policies import Alerter, Callback
from degrade.wiring.runtime import refuse_bare
from degrade.wiring.wrap import Decorator, decorate

if TYPE_CHECKING:
    from degrade.circuits.circuit import Circuit

F = TypeVar("F", bound=Callable[..., Any])


def _optional(duration: Duration | None) -> float | None:
    return None if duration is None else to_seconds(duration)


@overload
def retryable(fn: F, /) -> F: ...
@overload
def retryable(
    *, max_attempts: int = 3, on: On | None = None, first_wait: Duration = 0.5, max_retry_wait: Duration = 5
) -> Decorator: ...
def retryable(
    fn: Any = None,
    /,
    *,
    max_attempts: int = 3,
    on: On | None = None,
    first_wait: Duration = 0.5,
    max_retry_wait: Duration = 5,
) -> Any:
    """Retry transient failures, with capped exponential backoff and jitter.

    Args:
        max_attempts: How many times the body may run, the first included.
        on: The failures to retry, in place of the transient ones.
        first_wait: The longest first wait. Each later one doubles.
        max_retry_wait: The cap on a wait. A server's `retry_after` may be longer, and is obeyed.

    Mark a tool that changes something with `@idempotent` or `@irreversible`, or it is retried as a read.
    """
    return decorate(policies.Retry(max_attempts, on, to_seconds(first_wait), to_seconds(max_retry_wait)), fn)


def times_out(seconds: Duration, *, total: Duration | None = None) -> Decorator:
    """Limit each attempt to `seconds`, and all of them with their waits to `total`.

    An async body is cancelled. A sync body moves to a worker thread and is left to finish there, so it cannot
    use what is tied to the caller's thread, such as a database transaction.
    """
    refuse_bare("times_out", seconds)
    return Decorator(policies.Timeout(to_seconds(seconds), _optional(total)))


@overload
def guarded(circuit: Circuit | None = None, /) -> Decorator: ...
@overload
def guarded(fn: F, /) -> F: ...
def guarded(target: Any = None, /) -> Any:
    """Put the tool behind a circuit: its own, or one that it shares with other tools of the same service."""
    if callable(target):
        return decorate(policies.Guard(None), target)
    return Decorator(policies.Guard(target))


def fails_if(predicate: Callable[[Any], object]) -> Decorator:
    """Count a returned value as a transient failure when `predicate(value)` is true."""
    refuse_bare("fails_if", predicate)
    return Decorator(policies.FailsIf(predicate))


def degrades_to(alt: Callback, *, map_args: Callback | None = None, on: On | None = None) -> Decorator:
    """Call `alt` when the attempts have failed. Repeat it for more alternatives, which go from top to bottom.

    Args:
        alt: Takes the tool's arguments by name. A write's alternative must be marked as a write too.
        map_args: Takes any of the tool's arguments by name, and returns a dict of arguments for `alt`.
        on: The failures to cover, in place of all but rejections.
    """
    refuse_bare("degrades_to", alt)
    return Decorator(policies.Alternative(alt, map_args, on))


@overload
def cached_fallback(fn: F, /) -> F: ...
@overload
def cached_fallback(
    *,
    max_age: Duration = 300,
    maxsize: int = 1024,
    scope: Callback | None = None,
    shared: bool = False,
    mark: Callable[[Any, float], Any] | None = None,
    on: On | None = None,
) -> Decorator: ...
def cached_fallback(
    fn: Any = None,
    /,
    *,
    max_age: Duration = 300,
    maxsize: int = 1024,
    scope: Callback | None = None,
    shared: bool = False,
    mark: Callable[[Any, float], Any] | None = None,
    on: On | None = None,
) -> Any:
    """In an outage, serve the last good result for the same arguments and owner, with its age.

    Args:
        max_age: The oldest result that may be served.
        maxsize: How many results to keep.
        scope: Takes any of the tool's arguments by name, and returns whose call it is.
        shared: Serve one owner's result to any other. For public data only.
        mark: `mark(value, age)` returns the value with its age written in, for callers who see no notice.
        on: The failures to cover, in place of the transient and unavailable ones.
    """
    return decorate(policies.Cache(to_seconds(max_age), maxsize, scope, shared, mark, on), fn)


@overload
def defers(fn: F, /) -> F: ...
@overload
def defers(
    *,
    max_attempts: int = 10,
    give_up_after: Duration = 86400,
    notify: Callback | None = None,
    scope: Callback | None = None,
    on: On | None = None,
) -> Decorator: ...
def defers(
    fn: Any = None,
    /,
    *,
    max_attempts: int = 10,
    give_up_after: Duration = 86400,
    notify: Callback | None = None,
    scope: Callback | None = None,
    on: On | None = None,
) -> Any:
    """In an outage, store the call in the ledger to run later, and raise `Deferred`.

    Args:
        max_attempts: How many times the job may run the body.
        give_up_after: How long the job may wait. One that gives up is escalated.
        notify: Takes the final `Outcome`, then any of the tool's arguments by name. It may be called twice.
        scope: Takes any of the tool's arguments by name, and returns whose call it is.
        on: The failures to defer, in place of the transient and unavailable ones.
    """
    return decorate(policies.Defer(max_attempts, to_seconds(give_up_after), notify, scope, on), fn)


@overload
def escalates(fn: F, /) -> F: ...
@overload
def escalates(*, to: Alerter | None = None, on: On | None = None) -> Decorator: ...
def escalates(fn: Any = None, /, *, to: Alerter | None = None, on: On | None = None) -> Any:
    """When nothing else could answer, record an incident, alert people and raise `Escalated`.

    Args:
        to: A callable that takes an `Incident`, or an Apprise URL, in place of the configured alerter.
        on: The failures to escalate, in place of all but rejections.
    """
    return decorate(policies.Escalate(to, on), fn)


def defaults_to(value: object, *, on: On | None = None) -> Decorator:
    """Return a copy of `value` in place of raising, after any deferral or alert."""
    refuse_bare("defaults_to", value)
    return Decorator(policies.Default(value, on))


def idempotent(
    key: str | tuple[str, ...] | Callback,
    *,
    within: Literal["turn", "session"] | None = None,
    ttl: Duration | None = None,
    ignore: str | Iterable[str] = (),
    undo: Callback | None = None,
    confirm: Callback | None = None,
    settle: Duration = 30,
    downstream_dedupes: bool = False,
    not_applied: On = (),
    scope: Callback | None = None,
    shared: bool = False,
    name: str | None = None,
) -> Decorator:
    """Run a write at most once per key, across threads, processes and restarts. A repeat gets the first result.

    Args:
        key: A parameter name, a dotted path, a tuple of those, or a callback. Never key on text that a model
            writes: it rewords on a retry.
        within: Hold the key for one turn or session only.
        ttl: Hold the key this long after the write, and not for ever.
        ignore: Arguments that may differ on a repeat. Any other difference raises `WriteConflict`.
        undo: Takes the result, then any arguments by name. Called when the turn's attempt fails.
        confirm: Takes any arguments by name. Returns the result if the write happened, else None.
        settle: How long the server may go on working. Only after that does a None from `confirm` count.
        downstream_dedupes: The service drops a second request with the same `request_id()`, so a write whose
            outcome is unknown may be sent again.
        not_applied: Errors that prove that the write had no effect. A wrong claim here repeats writes.
        scope: Takes any of the tool's arguments by name, and returns whose call it is.
        shared: Replay one owner's result to any other.
        name: The tool's name in the ledger, so that its keys survive a rename.
    """
    refuse_bare("idempotent", key)
    return Decorator(
        policies.Idempotent(
            key=(key,) if isinstance(key, str) else key,
            within=within,
            ttl=_optional(ttl),
            ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
            undo=undo,
            confirm=confirm,
            settle=to_seconds(settle),
            downstream_dedupes=downstream_dedupes,
            not_applied=not_applied,
            scope=scope,
            shared=shared,
            name=name,
        )
    )


@overload
def irreversible(fn: F, /) -> F: ...
@overload
def irreversible(*, not_applied: On = ()) -> Decorator: ...
def irreversible(fn: Any = None, /, *, not_applied: On = ()) -> Any:
    """Mark a write that cannot be taken back. No retry of an enclosing tool or turn sends it again.

    Args:
        not_applied: Errors that prove that the write had no effect.
    """
    return decorate(policies.Irreversible(not_applied), fn)


def compose(*decorators: Callable[[Any], Any]) -> Decorator:
    """Make one decorator of several, given from top to bottom."""
    return Decorator(*decorators)
