"""The rules on whether an alternative, a callback or a value fits its tool. They agree with `Picker`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from degrade.core.policies import NOTHING
from degrade.core.signatures import RECEIVERS, VARIADIC
from degrade.wiring.facts import POSITIONAL, Function, Opaque, Options, Param, Stack, Type

TYPES = {
    "the Failure": "degrade.core.failure.Failure",
    "the Outcome": "degrade.pipeline.outcome.Outcome",
    "the Incident": "degrade.later.alerts.Incident",
    "the TurnInput": "degrade.turns.inputs.TurnInput",
    "the outcomes": "builtins.tuple",
    "the age": "builtins.float",
}


class Role(NamedTuple):
    """How one kind of callback is called."""

    leading: tuple[str, ...] = ()
    """What it is given first, by position."""
    picks: bool = False
    """Whether it may then name any of the tool's parameters."""
    awaited: str = "never"
    """When it may be async: "never", "always", or "like the tool"."""


ROLES: Mapping[str, Role] = {
    "key": Role(picks=True),
    "scope": Role(picks=True),
    "map_args": Role(picks=True),
    "confirm": Role(picks=True, awaited="like the tool"),
    "undo": Role(("the result",), picks=True, awaited="always"),
    "notify": Role(("the Outcome",), picks=True, awaited="always"),
    "mark": Role(("the result", "the age")),
    "predicate": Role(("the result",)),
    "on": Role(("the Failure",)),
    "not_applied": Role(("the Failure",)),
    "to": Role(("the Incident",), awaited="always"),
    "template": Role(("the TurnInput",), awaited="like the tool"),
    "partial": Role(("the TurnInput", "the outcomes"), awaited="like the tool"),
}


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def lacks(stack: Stack, name: str) -> bool:
    """Whether a call of the tool is certain to have no argument of this name."""
    return not any(p.name == name or p.kind is Parameter.VAR_KEYWORD for p in stack.body.params)


def choices(params: Sequence[Param]) -> str:
    names = [p.name for p in params]
    return f"Choose from {listed(names)}." if names else "It has no parameters."


def is_method(stack: Stack) -> bool:
    return bool(stack.body.params) and stack.body.params[0].name in RECEIVERS


def own_params(stack: Stack, function: Function) -> Sequence[Param]:
    """Without the `self` that the tool and its sibling methods share."""
    params = function.params
    return params[1:] if params and params[0].name in RECEIVERS and is_method(stack) else params


def callback(stack: Stack, option: str, value: Any) -> Iterator[str]:
    function, role = stack.function(value), ROLES[option]
    if function is None:
        return
    if function.is_async and role.awaited == "never":
        yield f"{option}= is async, and is never awaited. Make it a plain function."
    elif function.is_async and role.awaited != "always" and not stack.body.is_async:
        yield f"{option}= is async, and the tool is not. Make both sync, or the tool async."
    else:
        params = own_params(stack, function) if role.picks else function.params
        yield from _leading(stack, f"{option}=", params, role.leading)
        rest = params[len(role.leading) :]
        if role.picks:
            yield from _picked(stack, f"{option}=", rest, choices(stack.body.params))
        elif extra := _required(rest):
            given = " and ".join(role.leading)
            yield f"{option}= needs {listed(extra)}, and is given only {given}. Give that a default."
        if function.fault:
            yield f"{option}= would fail: {function.fault}. Correct the name."
        yield from _result(stack, option, function)


def _required(params: Sequence[Param]) -> list[str]:
    return [p.name for p in params if not p.optional and p.kind not in VARIADIC]


def _leading(stack: Stack, who: str, params: Sequence[Param], leading: Sequence[str]) -> Iterator[str]:
    for at, what in enumerate(leading):
        if at < len(params) and params[at].kind is Parameter.VAR_POSITIONAL:
            return
        if at >= len(params) or params[at].kind not in POSITIONAL:
            yield f"{who} does not take {what}. Make that its {('first', 'second')[at]} parameter."
            return
        yield from _takes(stack, who, params[at], leading_type(stack, what), what)


def leading_type(stack: Stack, what: str) -> Type:
    if what in TYPES:
        return stack.known(TYPES[what])
    return stack.body.returns if stack.body.is_generator is False else stack.known("typing.Any")


def _takes(stack: Stack, who: str, param: Param, given: Type, what: str) -> Iterator[str]:
    if not stack.fits(given, param.type):
        yield (
            f"{who} takes {param.name!r} as {stack.show(param.type)}, and is given {what}. "
            f"Make it accept {stack.show(given)}."
        )


def _picked(stack: Stack, who: str, params: Sequence[Param], fix: str) -> Iterator[str]:
    if missing := [name for name in _required(params) if lacks(stack, name)]:
        yield f"{who} needs {listed(missing)}, which the tool does not have. {fix}"
    offered = {p.name: p.type for p in stack.body.params if p.kind not in VARIADIC}
    for p in params:
        if p.name in offered and p.kind not in VARIADIC:
            yield from _takes(stack, who, p, offered[p.name], f"the tool's {p.name!r}")


def _result(stack: Stack, option: str, function: Function) -> Iterator[str]:
    returns, who = function.returns, f"{option}= returns"
    if option in ("key", "scope") and stack.is_none(returns):
        what = "write" if option == "key" else "owner"
        yield f"{who} None. Return a value that tells one {what} from another."
    elif option == "map_args" and not stack.fits(returns, stack.known("typing.Mapping")):
        yield f"{who} {stack.show(returns)}. Return a dict of the alternative's arguments."
    elif option == "confirm" and stack.is_none(stack.body.returns):
        if not stack.fits(_settled(stack, returns), stack.known("builtins.bool"), stack.type_of(None)):
            yield f"{who} {stack.show(returns)}, and the tool returns None. Return True or False."
    elif option in ("confirm", "partial", "mark", "template"):
        yield from _answer(stack, who, _settled(stack, returns), stack.type_of(None))


def _settled(stack: Stack, returns: Type) -> Type:
    return stack.awaited(returns) if stack.body.is_async else returns


def _answer(stack: Stack, who: str, given: Type, *also: Type) -> Iterator[str]:
    """`given` stands for the tool's result, or for one chunk of its stream."""
    body = stack.body
    wanted = stack.item(body.returns) if body.is_generator else body.returns
    if body.is_generator is not None and wanted is not None and not stack.fits(given, wanted, *also):
        does = "yields" if body.is_generator else "returns"
        yield f"{who} {stack.show(given)}, and the tool {does} {stack.show(wanted)}. Make the two agree."


def _stand_in(stack: Stack, who: str, verb: str, given: Type) -> Iterator[str]:
    """`given` stands for the tool's result, or for its whole stream."""
    if not stack.body.is_generator:
        yield from _answer(stack, f"{who} {verb}", given)
    elif (item := stack.item(given)) is None:
        yield f"{who} {verb} {stack.show(given)}, and the tool is a generator. Give an iterable of its items."
    else:
        yield from _answer(stack, f"{who} yields", item)


def default(stack: Stack, options: Options) -> Iterator[str]:
    return _stand_in(stack, "the default", "is", stack.type_of(options["value"]))


def template(stack: Stack, options: Options) -> Iterator[str]:
    value = options.get("template", NOTHING)
    if stack.function(value) is not None:
        yield from callback(stack, "template", value)
    elif value is not NOTHING:
        yield from _answer(stack, "the template is", stack.type_of(value))


def executor(stack: Stack, options: Options) -> Iterator[str]:
    return _leading(stack, "the executor", own_params(stack, stack.body), ("the TurnInput",))


def alternative(stack: Stack, options: Options) -> Iterator[str]:
    alt = stack.function(options["alt"])
    if alt is None:
        return
    who, params, mapper = f"the alternative {alt.name}", own_params(stack, alt), options.get("map_args")
    if alt.is_async and not stack.body.is_async:
        yield f"{who} is async, and the tool is not. Make both sync, or the tool async."
        return
    if mapper is not None:
        yield from _mapped(stack, who, params, stack.entries(mapper))
    elif stack.has("turn"):
        yield from _as_executor(stack, who, params)
    elif mistakes := list(_by_name(stack, who, params, own := own_params(stack, stack.body))):
        # A `@turn` above would hand over the first argument by position.
        if stack.complete or any(executor(stack, options)):
            yield from mistakes
        elif as_executor := list(_as_executor(stack, who, params)):
            takes_anything = stack.fits(stack.type_of(None), own[0].type)
            yield from mistakes if takes_anything else as_executor
    yield from _stand_in(stack, who, "returns", _settled(stack, alt.returns))


def _as_executor(stack: Stack, who: str, params: Sequence[Param]) -> Iterator[str]:
    yield from _leading(stack, who, params, ("the TurnInput",))
    rest = params[1:] if params and params[0].kind in POSITIONAL else params
    yield from _by_name(stack, who, rest, own_params(stack, stack.body)[1:])


def _by_name(stack: Stack, who: str, params: Sequence[Param], given: Sequence[Param]) -> Iterator[str]:
    fix = "Use the same names, or give map_args=."
    kinds, names = {p.kind for p in params}, {p.name for p in params if p.kind not in VARIADIC}
    refused = []
    if Parameter.VAR_KEYWORD not in kinds:
        unnamed = [p for p in given if p.kind not in VARIADIC and p.name not in names]
        refused = [p.name for p in unnamed if stack.is_context(p.type) is False]
    # A tool that takes anything is a wrapper, whose real arguments cannot be seen.
    if Parameter.VAR_POSITIONAL not in kinds and not stack.body.has(Parameter.VAR_KEYWORD):
        refused += [f"*{p.name}" for p in given if p.kind is Parameter.VAR_POSITIONAL]
    if refused:
        yield f"{who} does not take {listed(refused)}. {fix}"
    else:
        yield from _picked(stack, who, params, fix)


def _mapped(stack: Stack, who: str, params: Sequence[Param], entries: Mapping[str, Type] | None) -> Iterator[str]:
    if entries is None:
        return
    named = {p.name: p for p in params if p.kind not in VARIADIC}
    unknown = [name for name in entries if name not in named]
    missing = [n for n in _required(params) if n not in entries]
    if unknown and not any(p.kind is Parameter.VAR_KEYWORD for p in params):
        yield f"map_args= gives {listed(unknown)}, which {who} does not take. {choices(params)}"
    elif missing:
        yield f"map_args= leaves out {listed(missing)}, which {who} needs. Add it to the dict."
    for name, given in entries.items():
        if name in named:
            yield from _takes(stack, who, named[name], given, "another type by map_args=")


def key(stack: Stack, options: Options) -> Iterator[str]:
    value = options["key"]
    if callable(value) or isinstance(value, Opaque | classmethod):
        yield from callback(stack, "key", value)
    elif not (isinstance(value, tuple) and value and all(isinstance(path, str) and path for path in value)):
        shown = value[0] if value == ("",) else value
        yield f"key={shown!r} names nothing. Give a parameter's name or path, a tuple of those or a function."
    else:
        for path in value:
            yield from _path(stack, path)


def _path(stack: Stack, path: str) -> Iterator[str]:
    first, *steps = path.split(".")
    if lacks(stack, first):
        yield f"key= names {first!r}, which the tool does not have. {choices(stack.body.params)}"
    elif "" in steps:
        yield f"key={path!r} has an empty step. Write it like 'order.id'."
    for hint in [p.type for p in stack.body.params if p.name == first and p.kind not in VARIADIC]:
        for step in filter(None, steps):
            if (found := stack.attribute(hint, step)) is None:
                yield f"key={path!r} reads {step!r}, which {stack.show(hint)} lacks. Correct the path."
                return
            hint = found


def ignore(stack: Stack, options: Options) -> Iterator[str]:
    names = options.get("ignore", ())
    if isinstance(names, tuple) and (missing := [name for name in names if lacks(stack, name)]):
        yield f"ignore= names {listed(missing)}, which the tool does not have. {choices(stack.body.params)}"
