"""Reads the status, codes, hints and links off other people's exceptions, without raising or doing I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from degrade.core import clients
from degrade.core.clients import Role, profile
from degrade.core.world import runtime

MAX_LINKS = 10_000
_MAX_BODY = 65_536
_CODE_FIELDS = ("code", "error_code", "provider_error_code", "type", "provider_error_type")


def peek(value: Any, *path: str) -> Any:
    """Follow attributes and dict keys. None if one is missing, or is a property that raises."""
    try:
        for name in path:
            if value is None:
                break
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    except Exception:
        return None
    return value


def _attempt(function: Any, *args: object) -> Any:
    try:
        return None if function is None else function(*args)
    except Exception:
        return None


def members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def cause(error: BaseException) -> BaseException | None:
    """The error that this one reports. A context counts only if a client built this error from it."""
    if error.__cause__ is not None:
        return error.__cause__
    context = error.__context__
    if context is not None and profile(error).packages & clients.CONTEXT_LINKERS:
        given = (*error.args, peek(error, "kwargs", "error"))
        if any(argument is context for argument in given):
            return context
    return None


def walk(
    error: BaseException, links: Callable[[BaseException], Iterable[BaseException | None]]
) -> Iterator[BaseException]:
    """The error and all that `links` leads to, nearest first, each once and at most `MAX_LINKS` of them."""
    queue, seen = [error], {id(error)}
    for current in queue:
        yield current
        for link in _attempt(links, current) or ():
            if link is not None and id(link) not in seen and len(queue) < MAX_LINKS:
                seen.add(id(link))
                queue.append(link)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, its cause, and so on."""
    return walk(error, lambda link: (cause(link),))


def chain(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes and the members of its groups."""
    return walk(error, lambda link: (*members(link), cause(link)))


def leaves(error: BaseException) -> list[BaseException]:
    """The error itself, or what its nested groups hold. Past `MAX_LINKS`, the group stands for the rest."""
    if not members(error):
        return [error]
    found = list(walk(error, members))
    return [link for link in found if not members(link) or len(found) >= MAX_LINKS]


def status(error: BaseException) -> int | None:
    """The HTTP status, if it is one of failure. An error in a stream comes with a 200."""
    response = peek(error, "response")
    for value in (
        peek(error, "status_code"),
        peek(response, "status_code"),
        peek(error, "status"),
        peek(response, "ResponseMetadata", "HTTPStatusCode"),
        peek(error, "code") if "google" in profile(error).packages else None,
    ):
        if isinstance(value, int) and 300 <= value < 600:
            return int(value)
    return None


def codes(error: BaseException) -> list[str | int]:
    """The error codes, most specific first."""
    packages = profile(error).packages
    if "aiohttp" in packages:  # it has none, and reading `.code` gives a warning
        return []
    if "grpc" in packages:
        found = [peek(_attempt(peek(error, "code")), "name")]
    elif "sqlite3" in packages:
        name = peek(error, "sqlite_errorname")
        found = [name, "_".join(str(name).split("_")[:2])]  # SQLITE_BUSY_SNAPSHOT is a SQLITE_BUSY
    else:
        found = [peek(error, field) for field in (*_CODE_FIELDS, "sqlstate", "status")]
        found.append(peek(error, "response", "Error", "Code"))
        detail = _json_error(error)
        found += [peek(detail, "code"), peek(detail, "type")]
    return [code for code in found if isinstance(code, str | int) and not isinstance(code, bool)]


def _json_error(error: BaseException) -> object:
    """The `error` object of a JSON body that httpx or requests has already read."""
    body = peek(error, "response", "_content")
    if not isinstance(body, bytes) or len(body) > _MAX_BODY:
        return None
    import json

    return peek(_attempt(json.loads, body), "error")


def header(error: BaseException, name: str) -> object:
    """A response header, by its name in lower case."""
    for headers in (
        peek(error, "response", "headers"),
        peek(error, "headers"),
        peek(error, "response", "ResponseMetadata", "HTTPHeaders"),
    ):
        if isinstance(headers, dict):  # the clients' own classes ignore case already
            headers = {str(key).lower(): value for key, value in headers.items()}
            value = headers.get(name)
        else:
            value = _attempt(peek(headers, "get"), name)
        if value is not None:
            return value
    return None


def seconds(value: object) -> float | None:
    """A usable wait, from a number or a timedelta."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        number: float | None = _attempt(float, value)
        if number is not None and 0 <= number < math.inf:
            return number
    return None


def wait_for(value: object) -> float | None:
    """As `seconds`, and also from a moment or from what a `Retry-After` header holds."""
    if isinstance(value, str | bytes | datetime):
        number = _attempt(float, value)
        value = _attempt(_until, value) if number is None else number
    return seconds(value)


def retry_after(error: BaseException) -> float | None:
    """How long the error or its response asks us to wait."""
    if (wait := wait_for(peek(error, "retry_after"))) is not None:
        return wait
    for name in ("retry-after-ms", "x-amz-retry-after"):
        if (wait := seconds(_attempt(float, header(error, name) or ""))) is not None:
            return wait / 1000
    if (value := header(error, "retry-after")) is not None:
        return wait_for(value)
    details = peek(error, "details", "error", "details")  # Google's RetryInfo
    for detail in details if isinstance(details, list) else ():
        if isinstance(delay := peek(detail, "retryDelay"), str):
            return seconds(_attempt(float, delay.removesuffix("s")))
    return None


def _until(when: str | datetime) -> float:
    from email.utils import parsedate_to_datetime

    moment = when.astimezone() if isinstance(when, datetime) else parsedate_to_datetime(when)
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - runtime.world.clock.time())


def role(error: BaseException) -> Role | None:
    """What this one error reports, going by its code, its status and its class, in that order."""
    known = profile(error)
    if known.role in (*clients.CONTROL_ROLES, Role.WORDED, Role.QUOTA, Role.OVERFLOW):
        return known.role
    names = [code for code in codes(error) if isinstance(code, str)]
    for table in (clients.CODES, *(clients.PACKAGE_CODES.get(package, {}) for package in known.packages)):
        for name in names:
            if name in table:
                return table[name]
    if "psycopg" in known.packages and (names or "authentication failed" in _text(error)):
        return None  # `OperationalError` stands for a lost connection only when the server said nothing
    if (code := status(error)) is not None:
        by_range = Role.SERVER if code >= 500 else Role.REJECTED if code >= 400 else Role.BROKEN
        found: Role | None = clients.STATUSES.get(code, by_range)
    else:
        found = known.role or next(filter(None, map(clients.STREAM_CODES.get, names)), None)
    if found is Role.REJECTED and code in (None, 400, 413) and not isinstance(error, PermissionError):
        text = _text(error)
        return next((meant for phrase, meant in clients.PHRASES.items() if phrase in text), found)
    if found is None and isinstance(error, OSError) and peek(error, "errno") in clients.NETWORK_ERRNOS:
        return Role.CONNECTION
    return found


def _text(error: BaseException) -> str:
    parts = (_attempt(str, error), peek(_json_error(error), "message"))
    return " ".join(part[:_MAX_BODY] for part in parts if isinstance(part, str)).lower()
