"""Decides whether a failed write is known to have had no effect. Every doubt counts against it."""

from __future__ import annotations

from degrade.core import clients, reading
from degrade.core.clients import Role, profile
from degrade.core.errors import Conclusive, OutcomeUnknown, RateLimitError, Rejected
from degrade.core.failure import Failure, Kind
from degrade.core.reading import peek

_SIGNALS = (Role.PAUSE, Role.REPROMPT)


def says_not_applied(error: BaseException) -> bool:
    """Whether the error itself, or each member of a group, claims that nothing was done."""
    return all(peek(leaf, "maybe_applied") is False or profile(leaf).role in _SIGNALS for leaf in reading.leaves(error))


def is_evidence(failure: Failure, ambient: BaseException | None) -> bool:
    """Whether the failure shows that a write was not applied.

    `except TimeoutError: raise ModelRetry(...)` is a common way to word a failure for the model, so such a
    signal shows nothing. `ambient` is the exception that the tool's caller was already handling.
    """
    if failure.maybe_applied:
        return False
    try:
        if not any(map(_is_implicit, reading.leaves(failure.error))):
            return True
        return not any(map(_leaves_doubt, _history(failure.error, ambient)))
    except Exception:
        return False


def _is_implicit(error: BaseException) -> bool:
    return isinstance(error, Rejected | RateLimitError) or profile(error).role in _SIGNALS


def _history(error: BaseException, ambient: BaseException | None) -> list[BaseException]:
    """The error and all that was being handled when it was raised, even if `from None` hides it."""

    def links(link: BaseException) -> list[BaseException | None]:
        found = (*reading.members(link), link.__cause__, link.__context__)
        return [each for each in found if each is not ambient]

    history = list(reading.walk(error, links))
    if len(history) >= reading.MAX_LINKS:
        raise OverflowError("too many exceptions to rule out an effect")
    return history


def _leaves_doubt(error: BaseException) -> bool:
    if peek(error, "maybe_applied") is False:
        return False
    if isinstance(error, OutcomeUnknown):
        return True
    if (status := reading.status(error)) is not None:
        return status >= 500 or status == 408
    role = reading.role(error)
    if role is None:
        return peek(error, "should_retry") is True and peek(error, "maybe_applied") is True
    return role in (Role.TIMEOUT, Role.CONNECTION, Role.SERVER, Role.CANCEL)


def REFUSED(failure: Failure) -> bool:
    """For `not_applied=`, on a body that sends one writing request: the service refused it, or never got it.

    That is a 4xx other than 408 and 409, or a failed connect, with no sign of a redirect or a retry
    before it. A retry that leaves no trace cannot be seen, so turn off the client's own retries.
    """
    try:
        return failure.kind is not Kind.CONTROL and all(map(_was_refused, reading.leaves(failure.error)))
    except Exception:
        return False


def _was_refused(error: BaseException) -> bool:
    if any(isinstance(link, Conclusive) or peek(link, "in_stream") is True for link in reading.chain(error)):
        return False
    # The exceptions that report the refusal. Any other in its history belongs to an earlier request.
    own: list[BaseException] = []
    for link in reading.causes(error):
        own.append(link)
        if (status := reading.status(link)) is not None:
            # A timeout that blames a 429 is a retry loop's, whose last request may have been cut short.
            if not 400 <= status < 500 or status in (408, 409) or any(map(_leaves_doubt, own)):
                return False
            break
        if all(profile(leaf).unsent for leaf in reading.leaves(link)):  # one for each address of a host
            own += reading.chain(link)
            break
    else:
        return False
    # An async client ends a slow connect by cancelling it.
    cancels = (link.__context__ for link in own if isinstance(link, TimeoutError))
    own += [link for link in cancels if link is not None and profile(link).role is Role.CANCEL]
    reports = set(map(id, own))
    return not any(
        _was_repeated(link) or (id(link) not in reports and _leaves_doubt(link) and not profile(link).unsent)
        for link in _history(error, None)
    )


def _was_repeated(error: BaseException) -> bool:
    """Whether the client followed a redirect, or retried, before it raised this error."""
    sent = peek(error, "request", "headers")
    if (
        (sent is not None and sent.get("x-stainless-retry-count", "0") != "0")
        or peek(error, "history")
        or peek(error, "response", "history")
        or peek(error, "response", "raw", "retries", "history")
        or peek(error, "response", "ResponseMetadata", "RetryAttempts")
    ):
        return True
    link = error.__traceback__
    while link is not None:
        frame, link = link.tb_frame, link.tb_next
        place = (clients.package_of(frame.f_globals.get("__name__")), frame.f_code.co_name)
        if place in clients.REPEAT_FRAMES:
            variable, at_first = clients.REPEAT_FRAMES[place]
            # If a release renames the variable this reads None, which errs on the safe side.
            if variable is None or peek(dict(frame.f_locals), *variable.split(".")) != at_first:
                return True
    return False
