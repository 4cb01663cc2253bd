"""The settings, the clock and the state of the process, which the sandbox swaps as one."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import attrs

from degrade.core.clock import Clock
from degrade.core.events import Event, Observer, Step
from degrade.core.failure import Kind
from degrade.core.messages import ENGLISH, Messages

if TYPE_CHECKING:
    from degrade.core.policies import Alerter

T = TypeVar("T")

log: logging.Logger = logging.getLogger("degrade")
OBSERVING: ContextVar[bool] = ContextVar("degrade.observing", default=False)


class Queue(Protocol):
    """An engine that runs deferred jobs on other machines."""

    def send(self, job_id: str, delay: float) -> None:
        """Have a worker run the job after `delay` seconds. A lost or doubled message does no harm."""


@attrs.frozen
class Settings:
    """What `configure` sets."""

    ledger: str | None = None
    observers: tuple[Observer, ...] = ()
    errors: Mapping[type[BaseException] | str | int, Kind] = attrs.Factory(dict)
    owner: Callable[[], object] | None = None
    messages: Messages = ENGLISH
    alerter: Alerter | None = None
    queue: Queue | None = None
    lease: float = 20.0
    write_wait: float = 30.0


class Interceptor(Protocol):
    """Lets a test put faults into calls."""

    def before_call(self, call: Any) -> None:
        """Runs before a tool's pipeline starts. What it raises goes straight to the caller."""

    def wrap_body(self, call: Any, body: Callable[..., Any]) -> Callable[..., Any]:
        """Returns what one attempt runs in place of the body, of the same sync or async kind."""


class World:
    """Everything that changes while a program runs."""

    def __init__(self, clock: Clock, *, background: bool = True) -> None:
        self.clock = clock
        self.background = background
        """Whether threads of ours run jobs, alerts and health checks. In a sandbox the test does."""
        self.settings: Settings = Settings()
        self.listeners: tuple[Observer, ...] = ()
        """Observers that are not part of the settings: the sandbox's, and open trace files."""
        self.observers: tuple[Observer, ...] = ()
        self.interceptors: tuple[Interceptor, ...] = ()
        self.default_ledger: Callable[[], str] | None = None
        self.turns: set[int] = set()
        """The turns that are running."""
        self.services: dict[Callable[[World], Any], Any] = {}
        self.states: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def service(self, build: Callable[[World], T]) -> T:
        """This world's one instance of something that a higher layer defines."""
        found: T | None = self.services.get(build)
        return self.services.setdefault(build, build(self)) if found is None else found

    def state(self, holder: object, build: Callable[[], T]) -> T:
        """This world's state for a tool or a circuit. It must not refer to its holder, or both would leak."""
        found: T | None = self.states.get(holder)
        return self.states.setdefault(holder, build()) if found is None else found

    def update(self, **changes: Any) -> None:
        """Change `settings`, `listeners` or `interceptors`."""
        vars(self).update(changes)
        self.observers = self.listeners + self.settings.observers
        enter(runtime.world)

    def emit(self, name: Step, extra: tuple[Observer, ...] = (), /, **fields: Any) -> None:
        # An observer may call a decorated function. Were it to hear of that call too, it would never finish.
        if (observers := self.observers + extra) and not OBSERVING.get():
            event, token = Event(name, self.clock.time(), **fields), OBSERVING.set(True)
            try:
                for observer in observers:
                    try:
                        observer(event)
                    except (KeyboardInterrupt, SystemExit):
                        raise
                    except BaseException as error:
                        log_fault("an observer", error)
            finally:
                OBSERVING.reset(token)


class Runtime:
    """Points at the current world."""

    __slots__ = ("unwatched", "world")
    world: World
    unwatched: World | None
    """The current world, unless something watches its calls: one comparison admits a call to the inline path."""


runtime: Runtime = Runtime()


def enter(world: World) -> None:
    runtime.world = world
    runtime.unwatched = None if world.observers or world.interceptors else world


def log_fault(what: str, error: BaseException) -> None:
    """Log an exception's type and frames. Its text and source lines may hold a secret, so they stay out."""
    if log.isEnabledFor(logging.ERROR):
        frames, link = [], error.__traceback__
        while link is not None:
            code = link.tb_frame.f_code
            frames.append(f'\n  File "{code.co_filename}", line {link.tb_lineno}, in {code.co_name}')
            link = link.tb_next
        log.error("%s raised %s%s", what, type(error).__name__, "".join(frames))


def after_fork(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def new_id() -> str:
    return os.urandom(16).hex()


enter(World(Clock()))
