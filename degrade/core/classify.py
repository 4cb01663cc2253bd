"""Turns any exception into a `Failure`, and matches failures against `on=`."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from types import FunctionType
from typing import NamedTuple, TypeVar

from degrade.core import errors, reading
from degrade.core.clients import Role, profile
from degrade.core.errors import SupportsRetryAfter, SupportsShouldRetry, WiringError
from degrade.core.evidence import REFUSED, is_evidence, says_not_applied
from degrade.core.failure import Failure, Health, Kind, On, Trait
from degrade.core.reading import chain, peek
from degrade.core.world import log_fault, runtime

__all__ = ["REFUSED", "chain", "classify", "is_evidence", "matches", "reason", "structured"]

E = TypeVar("E", bound=SupportsShouldRetry | SupportsRetryAfter)

_MAX_DEPTH = 100
_MAX_REASON = 1000


class _Verdict(NamedTuple):
    kind: Kind
    trait: Trait | None = None
    retry_after: float | None = None
    configured: bool = False


_TRANSIENT = _Verdict(Kind.TRANSIENT)
_UNRECOGNISED = _Verdict(Kind.BROKEN, Trait.UNRECOGNISED)
_BY_ROLE = {
    Role.TIMEOUT: _TRANSIENT,
    Role.CONNECTION: _TRANSIENT,
    Role.SERVER: _TRANSIENT,
    Role.BUSY: _TRANSIENT,
    Role.QUOTA: _Verdict(Kind.UNAVAILABLE),
    Role.OVERFLOW: _Verdict(Kind.REJECTED, Trait.OVERFLOW),
    Role.REJECTED: _Verdict(Kind.REJECTED),
    Role.WORDED: _Verdict(Kind.REJECTED),
    Role.BROKEN: _Verdict(Kind.BROKEN),
    Role.GAVE_UP: _Verdict(Kind.BROKEN),
    Role.CANCEL: _Verdict(Kind.CONTROL),
    Role.STOP: _Verdict(Kind.CONTROL),
    Role.PAUSE: _Verdict(Kind.CONTROL, Trait.PAUSE),
    Role.REPROMPT: _Verdict(Kind.CONTROL, Trait.REPROMPT),
}
_FINAL = (errors.Conclusive, errors.LedgerError, WiringError, errors.TurnFailed)
# A group takes the first of these that a member has: the one that lets the fewest layers act.
_KIND_ORDER = (Kind.CONTROL, Kind.REJECTED, Kind.BROKEN, Kind.UNAVAILABLE, Kind.TRANSIENT)
_TRAIT_ORDER = (Trait.FINAL, Trait.UNRECOGNISED, None, Trait.OVERFLOW, Trait.PAUSE, Trait.REPROMPT)
_ALIASES = {Role.TIMEOUT: TimeoutError, Role.CONNECTION: ConnectionError}

# The class alone decides for these, unless an instance has a cause or attributes.
_PLAIN: dict[type, tuple[Kind, Trait | None]] = {
    cls: (Kind.TRANSIENT, None)
    if issubclass(cls, TimeoutError | ConnectionError)
    else (Kind.BROKEN, Trait.UNRECOGNISED)
    for cls in vars(builtins).values()
    if isinstance(cls, type)
    and cls.__module__ == "builtins"
    and issubclass(cls, Exception)
    and cls not in (OSError, PermissionError, ExceptionGroup)
}


def classify(error: BaseException, *, tool: str | None = None, health: Health = Health.UNKNOWN) -> Failure:
    """Say what an exception means for retries and fallbacks. It never raises.

    It knows the errors of the common HTTP, model and database clients and of the agent frameworks, reads
    `should_retry` and `retry_after` on any other, and looks through causes and exception groups.
    `configure(errors=...)` adds your own classes and codes.
    """
    try:
        plain = _PLAIN.get(type(error))
        if plain and error.__cause__ is None and not error.__dict__ and not runtime.world.settings.errors:
            return Failure(error, plain[0], None, True, tool, health, plain[1])
        kind, trait, retry_after, _ = _judge(error, {}, 0)
        return Failure(error, kind, retry_after, not says_not_applied(error), tool, health, trait)
    except Exception as fault:
        log_fault("classifying an error", fault)
        kind, trait, _, _ = _UNRECOGNISED if isinstance(error, Exception) else _BY_ROLE[Role.STOP]
        return Failure(error, kind, None, True, tool, health, trait)


def _judge(error: BaseException, seen: dict[int, _Verdict], depth: int) -> _Verdict:
    if id(error) not in seen:
        if depth > _MAX_DEPTH or len(seen) >= reading.MAX_LINKS:
            return _UNRECOGNISED
        seen[id(error)] = _UNRECOGNISED  # what a cycle finds
        seen[id(error)] = _judge_new(error, seen, depth + 1)
    return seen[id(error)]


def _judge_new(error: BaseException, seen: dict[int, _Verdict], depth: int) -> _Verdict:
    ours = type(error).__module__ == errors.__name__  # then there is no response to search
    wait = reading.wait_for(peek(error, "retry_after")) if ours else reading.retry_after(error)
    if isinstance(error, _FINAL):
        return _Verdict(Kind.BROKEN, Trait.FINAL, wait)
    role = profile(error).role if ours else reading.role(error)
    if role is not None and _BY_ROLE[role].kind is Kind.CONTROL:
        return _BY_ROLE[role]

    cause = reading.cause(error)
    if members := reading.members(error):
        inner = _strictest([_judge(member, seen, depth) for member in members])
    else:
        inner = _UNRECOGNISED if cause is None else _judge(cause, seen, depth)
    if inner.kind is Kind.CONTROL:
        if not _ends_signal(role, cause):
            return inner
        inner = _UNRECOGNISED

    verdict = _configured(error) or _declared(error, role, inner)
    if verdict is None:
        verdict = inner if role is None or inner.configured else _obey_server(error, _BY_ROLE[role])
    if verdict.trait is Trait.UNRECOGNISED and wait:
        verdict = _TRANSIENT
    return _Verdict(verdict.kind, verdict.trait, inner.retry_after if wait is None else wait, verdict.configured)


def _ends_signal(role: Role | None, cause: BaseException | None) -> bool:
    """Whether an error used up the control flow that caused it, as a time limit does its own cancellation."""
    if role is Role.TIMEOUT and cause is not None:
        return all(profile(leaf).role is Role.CANCEL for leaf in reading.leaves(cause))
    return role is Role.GAVE_UP


def _strictest(verdicts: list[_Verdict]) -> _Verdict:
    worst = min(verdicts, key=lambda each: (_KIND_ORDER.index(each.kind), _TRAIT_ORDER.index(each.trait)))
    if worst.kind is Kind.CONTROL:
        return worst
    final = any(each.trait is Trait.FINAL for each in verdicts)
    wait = max((each.retry_after for each in verdicts if each.retry_after is not None), default=None)
    return worst._replace(trait=Trait.FINAL if final else worst.trait, retry_after=wait)


def _configured(error: BaseException) -> _Verdict | None:
    if table := runtime.world.settings.errors:
        keys: Iterable[object] = (*reading.codes(error), reading.status(error), *type(error).__mro__)
        for key in keys:
            if isinstance(key, str | int | type) and key in table:
                # An incident has been recorded, so no kind makes it worth another attempt.
                trait = Trait.FINAL if isinstance(error, errors.Escalated) else None
                return _Verdict(Kind(table[key]), trait, configured=True)
    return None


def _declared(error: BaseException, role: Role | None, inner: _Verdict) -> _Verdict | None:
    """The verdict of an error that speaks for itself through `should_retry`."""
    should_retry = peek(error, "should_retry")
    if should_retry is True:
        return _TRANSIENT
    if should_retry is not False:
        return None
    if isinstance(error, errors.Escalated):
        kind = inner.kind
    elif isinstance(error, errors.CircuitOpen):
        kind = Kind.UNAVAILABLE
    elif isinstance(error, errors.Rejected | errors.ToolsDisabled) or role is Role.REJECTED:
        kind = Kind.REJECTED
    else:
        kind = Kind.BROKEN
    return _Verdict(kind, Trait.FINAL)


def _obey_server(error: BaseException, verdict: _Verdict) -> _Verdict:
    """Follow `x-should-retry`, as the model SDKs do. It cannot turn a denial of access into an outage."""
    advice = reading.header(error, "x-should-retry")
    if advice == "false" and verdict is _TRANSIENT:
        return _Verdict(Kind.TRANSIENT, Trait.FINAL)
    if advice == "true" and verdict == _BY_ROLE[Role.REJECTED] and reading.status(error) != 403:
        return _TRANSIENT
    return verdict


def matches(on: On, failure: Failure, *, every: bool = False) -> bool:
    """Whether `on=` takes the failure. It never takes control flow.

    With `every`, a class has to match each member of a group, as `not_applied=` needs.
    """
    if failure.kind is Kind.CONTROL:
        return False
    try:
        if not isinstance(on, type | tuple):
            return bool(on(failure))
        classes = on if isinstance(on, tuple) else (on,)
        return isinstance(failure.error, classes) or _holds(failure.error, classes, every)
    except Exception as fault:
        log_fault("a predicate over a failure", fault)
        return False


def _holds(error: BaseException, classes: tuple[type[BaseException], ...], every: bool) -> bool:
    for link in reading.causes(error) if every else chain(error):
        role = reading.role(link)
        # A 408 is a response, not the client's own timeout.
        alias = _ALIASES.get(role) if role and reading.status(link) is None else None
        if isinstance(link, classes) or alias in classes:
            return True
        if every and reading.members(link):
            return all(not reading.members(leaf) and _holds(leaf, classes, True) for leaf in reading.leaves(link))
    return False


def reason(failure: Failure) -> str:
    """A few words on the failure that are safe to show: other people's exception text may hold a secret."""
    error = failure.error
    name = type(error).__name__
    try:
        if isinstance(error, errors.ToolExecutionError) or profile(error).role is Role.WORDED:
            message = peek(error, "message")
            text = message if isinstance(message, str) else str(error)
            return text[: _MAX_REASON - 1] + "…" if len(text) > _MAX_REASON else text or name
        status = next(filter(None, map(reading.status, chain(error))), None)
    except Exception:
        return name
    return name if status is None else f"{name} (HTTP {status})"


def structured(cls: type[E]) -> type[E]:
    """Have a type checker hold an exception class to `SupportsShouldRetry` or `SupportsRetryAfter`.

    The class comes back unchanged. Values set on the class are also checked here, since `classify` would
    ignore a `should_retry = "no"` in silence.
    """
    given: object = cls
    if not (isinstance(given, type) and issubclass(given, BaseException)):
        raise WiringError(f"@structured is for exception classes, and {cls!r} is not one. Subclass Exception.")
    for name, wanted, fits in (
        ("should_retry", "True or False", lambda value: isinstance(value, bool)),
        (
            "retry_after",
            "None, a timedelta or a number of seconds from 0 up",
            lambda value: value is None or reading.seconds(value) is not None,
        ),
    ):
        value = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), property())
        is_method = isinstance(value, FunctionType | classmethod | staticmethod)
        # A property or a slot has no value until there is an instance.
        if is_method or not (hasattr(value, "__get__") or fits(value)):  # type: ignore[no-untyped-call]
            found = "a method" if is_method else repr(value)
            raise WiringError(
                f"{cls.__qualname__}.{name} is {found}. Make it {wanted}, or a property that returns that."
            )
    return cls
