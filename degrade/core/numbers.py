"""The numbers that make sense for each option."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from degrade.core.errors import WiringError


class _Range(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]
    types: tuple[type, ...] = (int, float, timedelta)


_COUNT = _Range("a whole number from 1 up", lambda n: n >= 1, (int,))
_SHARE = _Range("a number above 0 and at most 1", lambda n: 0 < n <= 1, (int, float))
_WAIT = _Range("a finite number of seconds from 0 up", lambda n: 0 <= n < math.inf)
_LIMIT = _Range("a finite number of seconds above 0", lambda n: 0 < n < math.inf)
_AGE = _Range("a number of seconds above 0", lambda n: n > 0)

RANGES: dict[str, _Range] = {
    name: allowed
    for allowed, names in (
        (_COUNT, "max_attempts maxsize token_budget min_calls consecutive max_concurrency fail_threshold"),
        (_SHARE, "failure_rate probe_share"),
        (_WAIT, "first_wait max_retry_wait cooldown min_healthy settle write_wait"),
        (_LIMIT, "seconds total ttl timeout_per_attempt deadline window interval timeout lease"),
        (_AGE, "max_age give_up_after"),
    )
    for name in names.split()
}
_OPTIONAL = frozenset({"total", "ttl", "timeout_per_attempt", "deadline", "token_budget", "max_concurrency"})


def bad_number(name: str, value: object) -> str | None:
    """What is wrong with an option's value and how to mend it, or None."""
    allowed = RANGES[name]
    if isinstance(value, allowed.types) and not isinstance(value, bool):
        if allowed.holds(value.total_seconds() if isinstance(value, timedelta) else value):
            return None
    elif value is None and name in _OPTIONAL:
        return None
    return f"{name}={value!r} makes no sense. Give {allowed.wanted}{', or None' * (name in _OPTIONAL)}."


def check_numbers(owner: str, /, **values: object) -> None:
    """Raise `WiringError` for the first of `owner`'s options that is out of range."""
    for name, value in values.items():
        if mistake := bad_number(name, value):
            raise WiringError(f"{owner}: {mistake}")
