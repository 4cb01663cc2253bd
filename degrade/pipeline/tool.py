"""A function and its policies, fused."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from degrade.circuits.budget import BATCH, RetryBudget
from degrade.circuits.circuit import Circuit, breaker_of
from degrade.core import policies, signatures
from degrade.core.policies import Policy
from degrade.core.signatures import Parameters, Picker
from degrade.core.values import digest
from degrade.core.world import World, runtime

if TYPE_CHECKING:
    from degrade.circuits.breaker import Breaker
    from degrade.pipeline.cache import CacheKey, LastGood
    from degrade.writes.keys import Keyer

P = TypeVar("P", bound=Policy)

MARK = "__degrade__"

DURABLE: weakref.WeakValueDictionary[str, Tool] = weakref.WeakValueDictionary()
"""By identity, the tools of this process that use the ledger."""
GUARDED: weakref.WeakSet[Tool] = weakref.WeakSet()


class Live:
    """What one tool has learnt in one world."""

    __slots__ = ("breaker", "budget", "cache", "loop", "resumed_in", "stragglers", "warned", "world")

    def __init__(self, world: object, breaker: Breaker | None = None, cache: LastGood | None = None) -> None:
        self.world: object = world
        self.breaker: Breaker | None = breaker
        self.cache: LastGood | None = cache
        self.budget: RetryBudget = RetryBudget()
        self.stragglers: set[object] = set()
        self.warned: bool = False
        self.loop: Any = None
        """The event loop that last called an async tool that defers."""
        self.resumed_in: int | None = None
        """The process that has looked for the jobs and alerts that an earlier run left."""

    def succeeded(self, ticket: Any, key: Hashable | None, value: Any) -> None:
        """Count a success. The inline path also has the circuit's `ticket` and the cache's `key` seen to."""
        budget = self.budget
        budget.undated += 1
        if budget.undated >= BATCH:
            budget.date(runtime.world.clock.monotonic())
        if ticket is not None:
            self.breaker.succeeded(ticket)  # type: ignore[union-attr]
        if key is not None:
            self.cache.keep(key, value)  # type: ignore[union-attr]


_UNPREPARED = Live(object())


class Tool:
    """A body, and the policies on it from the top decorator down."""

    __slots__ = ("__dict__", "__weakref__", "live")  # each call reads `live`, and a slot is quicker

    def __init__(
        self,
        fn: Callable[..., Any],
        stack: tuple[Policy, ...] = (),
        check: Callable[[Tool], None] | None = None,
        name: str | None = None,
    ) -> None:
        self.fn = fn
        self.policies: tuple[Policy, ...] = stack
        self._check = check
        """Applies the wiring rules that have to wait for the first call."""
        self.wrapper: Any = None
        self.live: Live = _UNPREPARED
        self.name: str = name or getattr(fn, "__name__", None) or _named(fn).__name__
        self.is_async: bool = signatures.is_async(fn)
        self.is_generator: bool = signatures.is_generator(fn)

        self.retry: policies.Retry | None = self._find(policies.Retry)
        self.timeout: policies.Timeout | None = self._find(policies.Timeout)
        self.guard: policies.Guard | None = self._find(policies.Guard)
        self.fails_if: policies.FailsIf | None = self._find(policies.FailsIf)
        self.alternatives: tuple[policies.Alternative, ...] = tuple(
            p for p in stack if isinstance(p, policies.Alternative)
        )
        self.cache: policies.Cache | None = self._find(policies.Cache)
        self.defer: policies.Defer | None = self._find(policies.Defer)
        self.escalate: policies.Escalate | None = self._find(policies.Escalate)
        self.default: policies.Default | None = self._find(policies.Default)
        self.idempotent: policies.Idempotent | None = self._find(policies.Idempotent)
        self.irreversible: policies.Irreversible | None = self._find(policies.Irreversible)
        self.turn: policies.Turn | None = self._find(policies.Turn)

        self.inner: Tool | None = tool_under(fn)
        """Our tool further down, when somebody else's decorator splits the stack."""
        self.claims: bool = self.idempotent is not None or self.irreversible is not None
        """Whether this pipeline keeps a write's record itself."""
        self.is_write: bool = self.claims or (self.inner is not None and self.inner.is_write)
        self._pickers: dict[tuple[int, int], Picker] = {}

    def _find(self, kind: type[P]) -> P | None:
        for policy in self.policies:
            if type(policy) is kind:
                return policy
        return None

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.fn)

    @functools.cached_property
    def identity(self) -> str:
        """The name that the ledger knows the tool by, in every process."""
        if self.idempotent is not None and self.idempotent.name is not None:
            return self.idempotent.name
        named = _named(self.fn)
        name = f"{importable(getattr(named, '__module__', None) or 'builtins')}.{named.__qualname__}"
        if named.__name__ == "<lambda>":  # all of a module's lambdas have one name, and must not share keys
            code = inspect.unwrap(named).__code__
            literals = [each for each in code.co_consts if isinstance(each, str | int | float)]
            name += digest((code.co_names, code.co_varnames, literals))[:8]
        return name

    @functools.cached_property
    def circuit(self) -> Circuit | None:
        if self.guard is None:
            return None
        return self.guard.circuit or Circuit(self.name)

    @functools.cached_property
    def keyer(self) -> Keyer:
        from degrade.writes.keys import Keyer

        return Keyer(self.identity, self.name, self.idempotent, self.parameters)

    @functools.cached_property
    def cache_key(self) -> CacheKey:
        from degrade.pipeline.cache import key_maker

        return key_maker(self)

    @functools.cached_property
    def first_alternative(self) -> Callable[..., Any] | None:
        """The first alternative, if it covers an open circuit and can be called just as the body would be."""
        if not self.alternatives or (policy := self.alternatives[0]).on is not None or policy.map_args is not None:
            return None
        picker = self.picker(policy.alt)
        return policy.alt if picker.takes_the_same and picker.is_async == self.is_async else None

    def picker(self, callback: Any, leading: int = 0) -> Picker:
        found = self._pickers.get((id(callback), leading))
        return found or self._pickers.setdefault((id(callback), leading), Picker(callback, self.parameters, leading))

    def register(self) -> None:
        outer = DURABLE.get(self.identity)
        while outer is not None and outer.inner is not self:  # in a split stack the top stands for all the parts
            outer = outer.inner
        if outer is None and (self.claims or self.defer or self.escalate):
            DURABLE[self.identity] = self
        if self.guard and not self.turn:
            GUARDED.add(self)

    def prepare(self, world: World) -> Live:
        """The tool's state in this world. The first time, its wiring is checked."""
        if self.live.world is not world:
            if self._check is not None:
                self._check(self)
                self._check = None
                self.register()  # again, in case a larger stack on the same function took its place
            live = self.live = world.state(self, functools.partial(self._start, world))
            return live
        return self.live

    def _start(self, world: World) -> Live:
        live = Live(world, breaker_of(self.circuit, world) if self.circuit else None)
        if self.cache is not None:
            from degrade.pipeline.cache import LastGood

            live.cache = LastGood(self.cache.maxsize, world.clock)
        return live

    def can_answer(self) -> bool:
        """False when its circuit would refuse a call now, and no fallback could take it."""
        if self.inner is not None and not self.inner.can_answer():
            return self._has_fallback()
        if self.circuit is None:
            return True
        breaker = breaker_of(self.circuit, runtime.world)
        held = breaker.held_until - breaker.now() > policies.MAX_HINT_SECONDS
        return not (held or breaker.refusing()) or self._has_fallback()

    def _has_fallback(self) -> bool:
        live: Live | None = runtime.world.states.get(self)
        if self.defer or self.default or (self.cache and live and live.cache and live.cache.any(self.cache.max_age)):
            return True
        alternatives = (tool_under(policy.alt) for policy in self.alternatives)
        return any(alt is None or alt.can_answer() for alt in alternatives)


def tool_of(fn: Any) -> Tool | None:
    """The tool that this very function runs. `functools.wraps` copies our mark onto other people's wrappers."""
    tool = getattr(fn, MARK, None)
    return tool if isinstance(tool, Tool) and tool.wrapper is fn else None


def tool_under(fn: Any) -> Tool | None:
    """The outermost tool in `fn`, looking through methods, partials and other people's decorators."""
    for _ in range(64):
        if fn is None or (tool := tool_of(fn)) is not None:
            return None if fn is None else tool
        if isinstance(fn, MethodType | staticmethod | classmethod):
            fn = fn.__func__
        elif isinstance(fn, functools.partial):
            fn = fn.func
        else:
            fn = getattr(fn, "__wrapped__", None) or _enclosed(fn)
    return None


def _enclosed(fn: Any) -> Any:
    """What a `(*args, **kwargs)` wrapper written without `functools.wraps`, or a callable object, runs."""
    if not inspect.isfunction(fn):
        return None if (code := signatures.underlying(fn)) is fn else code
    if fn.__code__.co_argcount == 0 and fn.__code__.co_flags & inspect.CO_VARARGS:
        for cell in fn.__closure__ or ():
            try:
                if tool_of(cell.cell_contents) and cell.cell_contents is not fn:
                    return cell.cell_contents
            except ValueError:  # a variable that is not bound yet
                continue
    return None


def _named(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn if isinstance(getattr(fn, "__qualname__", None), str) else type(fn)


def importable(module: str) -> str:
    """The name under which a worker would import a module, which for a script is not `__main__`."""
    if module not in ("__main__", "__mp_main__"):
        return module
    main = sys.modules[module]
    if (spec := getattr(main, "__spec__", None)) is not None:
        return str(spec.name)
    if not (path := getattr(main, "__file__", None)):
        return "__main__"
    return module_at(path)[1]


def module_at(path: str) -> tuple[str, str]:
    """The folder to import a file from, and its module's name there."""
    folder, file = os.path.split(os.path.realpath(path))
    parts = [os.path.splitext(file)[0]]
    while os.path.exists(os.path.join(folder, "__init__.py")) and folder != os.path.dirname(folder):
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return folder, ".".join(parts)
