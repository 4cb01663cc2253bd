"""What a tool's parameters are, and how its arguments reach the callbacks that name them."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import MethodType, SimpleNamespace
from typing import Any, TypeAlias

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

RECEIVERS = ("self", "cls")
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

_LANGCHAIN = frozenset(
    {
        "ToolRuntime",
        "RunnableConfig",
        "InjectedToolArg",
        "InjectedToolCallId",
        "InjectedState",
        "InjectedStore",
    }
    | {"CallbackManagerForToolRun", "AsyncCallbackManagerForToolRun", "BaseCallbackManager"}
)
CONTEXT_TYPES: Mapping[str, frozenset[str]] = {
    "agents": frozenset({"RunContextWrapper", "ToolContext"}),
    "pydantic_ai": frozenset({"RunContext"}),
    "langchain": _LANGCHAIN,
    "langchain_core": _LANGCHAIN,
    "langgraph": _LANGCHAIN,
    "mcp": frozenset({"Context", "Resolve"}),
}
"""By top-level package, the types that mark a parameter as filled in by a framework and not by the model."""

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # a builtin that does not say
        return _ANYTHING


def underlying(fn: Any) -> Any:
    """The function whose code runs when a partial, a method or a callable object is called."""
    while True:
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif isinstance(fn, MethodType | staticmethod | classmethod):
            fn = fn.__func__
        elif not inspect.isroutine(fn) and callable(fn) and inspect.isfunction(type(fn).__call__):
            return fn if inspect.iscoroutinefunction(fn) else type(fn).__call__
        else:
            return fn


def is_async(fn: Any) -> bool:
    """Whether calling it gives a coroutine or an async generator."""
    code = underlying(fn)
    return inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code)


def is_generator(fn: Any) -> bool:
    code = underlying(fn)
    return inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)


def resolve_hint(annotation: Any, fn: Any) -> Any:
    """Evaluate one annotation in its function's module. One that cannot be evaluated comes back as it is."""
    if annotation is Parameter.empty:
        return Any
    source = inspect.unwrap(underlying(inspect.unwrap(fn)))
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, getattr(source, "__globals__", {}), include_extras=True)["it"]
    except Exception:
        return annotation


def is_context(hint: Any) -> bool:
    if isinstance(hint, str):  # imported for type checkers only: go by name, among the frameworks in use
        words = set(re.findall(r"\w+", hint))
        return any(words & names for package, names in CONTEXT_TYPES.items() if package in sys.modules)
    origin = typing.get_origin(hint) or hint
    for cls in (origin if isinstance(origin, type) else type(origin)).__mro__:
        if cls.__name__ in CONTEXT_TYPES.get(cls.__module__.partition(".")[0], ()):
            return True
    return any(is_context(part) for part in typing.get_args(hint) if not isinstance(part, str))


class Parameters:
    """A tool's parameters. The costly parts are worked out on first use."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.signature: inspect.Signature = signature_of(fn)
        self.names: tuple[str, ...] = tuple(self.signature.parameters)
        self.receiver = self.names[0] if self.names and self.names[0] in RECEIVERS else None
        """The name of the first parameter, when the tool is a method that is not bound yet."""
        self.implied: dict[str, Any] = {}
        """The `self` of a bound method or a callable object, which callbacks may name too."""
        if self.receiver is None and isinstance(fn, MethodType):
            self.implied["self"] = fn.__self__
        elif self.receiver is None and not isinstance(fn, functools.partial) and underlying(fn) is not fn:
            self.implied["self"] = fn

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        """The type of each parameter, and of the result under "return"."""
        hints = {name: resolve_hint(p.annotation, self.fn) for name, p in self.signature.parameters.items()}
        return hints | {"return": resolve_hint(self.signature.return_annotation, self.fn)}

    @functools.cached_property
    def contexts(self) -> frozenset[str]:
        return frozenset(name for name in self.names if is_context(self.hints[name]))

    @functools.cached_property
    def data(self) -> tuple[str, ...]:
        """The parameters that say what to do: all but `self` and framework contexts."""
        return tuple(name for name in self.names if name != self.receiver and name not in self.contexts)

    @functools.cached_property
    def bind(self) -> Callable[..., tuple[Any, ...]]:
        """Gives a call's value for each of `names`. Compiled, because `Signature.bind` costs 20 times as much."""
        declared = self.signature.parameters.values()
        bare = inspect.Signature([Parameter(p.name, p.kind) for p in declared])
        namespace: dict[str, Any] = {}
        exec(f"def bind{bare}: return ({''.join(name + ',' for name in self.names)})", namespace)
        optional = [p for p in declared if p.default is not p.empty]
        bind = namespace["bind"]
        bind.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
        bind.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
        bind.__qualname__ = getattr(self.fn, "__qualname__", "tool")  # for the TypeError of a bad call
        return typing.cast("Callable[..., tuple[Any, ...]]", bind)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with defaults applied."""
        return dict(zip(self.names, self.bind(*args, **kwargs), strict=True), **self.implied)

    def spread(self, named: Mapping[str, Any]) -> Arguments:
        """The reverse of `named`. What is missing takes its default."""
        bound = inspect.BoundArguments(self.signature, typing.cast("Any", dict(named)))
        bound.apply_defaults()
        return bound.args, bound.kwargs


class Picker:
    """Hands a callback those of a tool's arguments that it names, after `leading` positional ones."""

    def __init__(self, callback: Any, tool: Parameters, leading: int = 0) -> None:
        self.callback = callback
        self.tool = tool
        wanted = list(signature_of(getattr(callback, "__func__", callback)).parameters.values())
        if isinstance(callback, MethodType | classmethod) and wanted[0].kind not in VARIADIC:
            del wanted[0]
        self.receiver: str | None = tool.receiver or next(iter(tool.implied), None)
        self.is_method: bool = bool(self.receiver and wanted and wanted[0].name in RECEIVERS)
        """A sibling method, named in the class body: it gets the tool's own `self` first."""
        del wanted[: self.is_method]
        self.wanted: list[Parameter] = [p for at, p in enumerate(wanted) if at >= leading or p.kind in VARIADIC]
        self.takes_all: bool = any(p.kind is p.VAR_KEYWORD for p in self.wanted)
        self.is_async: bool = is_async(callback)

    @functools.cached_property
    def takes_the_same(self) -> bool:
        """Whether a call's arguments can be handed over just as they came."""
        tool = self.tool
        if tool.receiver or tool.contexts or isinstance(self.callback, staticmethod | classmethod):
            return False
        if [p.kind for p in self.wanted] == list(VARIADIC):
            return True
        theirs = tool.signature.parameters.values()
        return len(theirs) == len(self.wanted) and all(
            (a.name, a.kind) == (b.name, b.kind) and a.default is b.default
            for a, b in zip(theirs, self.wanted, strict=True)
        )

    def place(self, mapped: Mapping[str, Any]) -> Arguments:
        """Arguments given by name, with those that the callback takes only by position moved there."""
        kwargs = dict(mapped)
        args = [kwargs.pop(p.name) for p in self.wanted if p.kind is p.POSITIONAL_ONLY and p.name in kwargs]
        return tuple(args), kwargs

    def bound(self, named: Mapping[str, Any]) -> Callable[..., Any]:
        callback: Callable[..., Any] = self.callback
        if isinstance(self.callback, staticmethod):
            return self.callback.__func__
        if self.receiver and isinstance(self.callback, classmethod):
            instance = named[self.receiver]
            return MethodType(self.callback.__func__, instance if isinstance(instance, type) else type(instance))
        return MethodType(callback, named[self.receiver]) if self.receiver and self.is_method else callback

    def arguments(self, named: Mapping[str, Any], *leading: Any) -> Arguments:
        declared = self.tool.signature.parameters
        offered, extra = {}, ()
        for name, value in named.items():
            kind = declared[name].kind if name in declared else None
            if kind is Parameter.VAR_KEYWORD:
                offered.update(value)
            elif kind is Parameter.VAR_POSITIONAL:
                extra = value
            elif name in self.tool.data:
                offered[name] = value
        args, kwargs = list(leading), {}
        for p in self.wanted:
            if p.kind is p.VAR_POSITIONAL:
                args += extra
            elif p.kind is not p.VAR_KEYWORD and (p.name in named or p.name in offered):
                value = offered.pop(p.name) if p.name in offered else named[p.name]
                if p.kind is p.POSITIONAL_ONLY or (extra and p.kind is not p.KEYWORD_ONLY):
                    args.append(value)
                else:
                    kwargs[p.name] = value
        return tuple(args), offered | kwargs if self.takes_all else kwargs

    def __call__(self, named: Mapping[str, Any], *leading: Any) -> Any:
        args, kwargs = self.arguments(named, *leading)
        return self.bound(named)(*args, **kwargs)
