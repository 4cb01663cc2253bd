"""`configure`: the settings of the process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from string import Formatter
from typing import Any, TypeVar

import attrs

from degrade.core.errors import Duration, WiringError, to_seconds
from degrade.core.events import Observer
from degrade.core.failure import Kind
from degrade.core.messages import CHINESE, ENGLISH, Messages
from degrade.core.numbers import check_numbers
from degrade.core.policies import Alerter
from degrade.core.signatures import is_async
from degrade.core.world import Queue, runtime

T = TypeVar("T")

_KEEP: Any = object()
_LANGUAGES = {"en": ENGLISH, "zh": CHINESE}


def configure(
    *,
    ledger: str | os.PathLike[str] | None = _KEEP,
    observers: Iterable[Observer] = _KEEP,
    errors: Mapping[Any, Kind] = _KEEP,
    owner: Callable[[], object] | None = _KEEP,
    messages: Messages | Mapping[str, str] | str = _KEEP,
    alerter: Alerter | None = _KEEP,
    queue: Queue | None = _KEEP,
    lease: Duration = _KEEP,
    write_wait: Duration = _KEEP,
) -> None:
    """Change the settings that are given, and keep the others.

    Args:
        ledger: A SQLite file or a `postgresql://` URL. By default `DEGRADE_LEDGER`, or `.degrade/ledger.db`.
        observers: Callables that get each `Event`.
        errors: The `Kind` of your own exception classes, error codes or HTTP statuses.
        owner: Returns whose call this is, outside a turn.
        messages: `"en"`, `"zh"`, a `Messages`, or a dict of the sentences to replace.
        alerter: A callable that takes an `Incident`, or an Apprise URL. By default incidents are logged.
        queue: Hands deferred jobs to Procrastinate or Celery.
        lease: How long after its last sign of life a worker on another machine counts as dead. 20 s by default.
        write_wait: How long a repeat waits for the first call's result. 30 s by default.
    """
    given = {name: value for name, value in locals().items() if value is not _KEEP}
    world = runtime.world
    changes: dict[str, Any] = {
        name: None if value is None and name in _OPTIONAL else _READERS[name](value) for name, value in given.items()
    }
    check_numbers("configure", **{name: changes[name] for name in ("lease", "write_wait") if name in changes})
    world.update(settings=attrs.evolve(world.settings, **changes))


def _require(holds: object, value: T, advice: str) -> T:
    if not holds:
        raise WiringError(f"configure: {advice}")
    return value


def _ledger(value: Any) -> str:
    _require(isinstance(value, str | os.PathLike) and value, value, "ledger= takes a path or a postgresql:// URL.")
    return str(os.fspath(value))


def _observers(value: Any) -> tuple[Observer, ...]:
    each = tuple(value) if isinstance(value, Iterable) else (None,)
    fits = all(callable(observer) and not is_async(observer) for observer in each)
    return _require(fits, each, "observers= takes a list of callables, none of them async.")


def _errors(value: Any) -> dict[Any, Kind]:
    fits = isinstance(value, Mapping) and all(
        (isinstance(key, str | int) or (isinstance(key, type) and issubclass(key, BaseException)))
        and kind in list(Kind)
        for key, kind in value.items()
    )
    _require(fits, value, "errors= takes a dict from exception classes, codes or statuses to a Kind.")
    return {key: Kind(kind) for key, kind in value.items()}


def _messages(value: Any) -> Messages:
    known = attrs.asdict(ENGLISH)
    if isinstance(value, str):
        return _LANGUAGES[_require(value in _LANGUAGES, value, 'the languages are "en" and "zh".')]
    _require(isinstance(value, Messages | Mapping), value, "messages= takes a language, a Messages or a dict.")
    sentences = attrs.asdict(value) if isinstance(value, Messages) else dict(value)
    for name, sentence in sentences.items():
        _require(name in known, name, f"there is no message {name!r}. The messages are: {', '.join(known)}.")
        fields = {field: "" for _, field, _, _ in Formatter().parse(known[name]) if field}
        try:
            sentence.format(**fields)
        except (LookupError, ValueError, AttributeError):
            raise WiringError(
                f"configure: the message {name!r} must be text, with no fields but {list(fields)}."
            ) from None
    return attrs.evolve(runtime.world.settings.messages, **sentences)


def _alerter(value: Alerter) -> Alerter:
    if isinstance(value, str):
        from degrade.later.alerts import url_problem

        return _require((problem := url_problem(value)) is None, value, f"alerter= {problem}")
    return _require(callable(value), value, "alerter= takes a callable or an Apprise URL.")


_OPTIONAL = ("ledger", "owner", "alerter", "queue")
_READERS: dict[str, Callable[[Any], Any]] = {
    "ledger": _ledger,
    "observers": _observers,
    "errors": _errors,
    "owner": lambda value: _require(callable(value) and not is_async(value), value, "owner= takes a sync function."),
    "messages": _messages,
    "alerter": _alerter,
    "queue": lambda value: _require(hasattr(value, "send"), value, "queue= takes a Procrastinate or Celery adapter."),
    "lease": to_seconds,
    "write_wait": to_seconds,
}
