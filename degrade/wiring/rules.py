"""The one table of wiring rules, for run time, the mypy plugin and `degrade check`.

A rule looks at one use of a decorator in its stack, and yields each mistake followed by its fix.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from degrade.core.numbers import RANGES, bad_number
from degrade.wiring import callbacks
from degrade.wiring.facts import WRITES, Opaque, Options, Stack, Use

Rule: TypeAlias = Callable[[Stack, Options], Iterator[str]]

_ON_EXECUTORS = frozenset({"turn", "degrades_to", "guarded", "fails_if"})
_NOT_ON_ALTERNATIVE_EXECUTORS = WRITES | {"turn", "defers"}
_REPEATS_A_TURN = frozenset({"retryable", "times_out", "degrades_to"})
_REPEATS_A_WRITE = _REPEATS_A_TURN | {"cached_fallback", "defaults_to", "defers"}
_CALLBACKS = frozenset({"scope", "map_args", "confirm", "undo", "notify", "mark", "predicate", "partial"})
_INSTANCES = {
    "circuit": ("degrade.circuits.circuit.Circuit", "Circuit(name)"),
    "policy": ("degrade.turns.inputs.FallbackPolicy", "FallbackPolicy(...)"),
}
EXAMPLE_ARGUMENTS = {
    "idempotent": 'key="order_id"',
    "times_out": "10",
    "fails_if": "lambda result: not result",
    "degrades_to": "another_function",
    "defaults_to": "[]",
}
"""The decorators that cannot be written bare."""


def _is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__


def _options(stack: Stack, options: Options) -> Iterator[str]:
    """Each option on its own."""
    for name, value in options.items():
        if name in RANGES:
            if not isinstance(value, Opaque) and (mistake := bad_number(name, value)):
                yield mistake
        elif value is None and name not in ("alt", "predicate", "policy", "not_applied"):
            continue
        elif name in ("on", "not_applied"):
            yield from _matcher(stack, name, value)
        elif name == "to":
            yield from _alerter(stack, value)
        elif isinstance(value, Opaque):  # its declared type is checked without us
            if name in _CALLBACKS:
                yield from callbacks.callback(stack, name, value)
        elif name in _CALLBACKS or name in ("alt", "observer"):
            if not (callable(value) or isinstance(value, classmethod)):
                yield f"{name}= is {_kind(value)}, which cannot be called. Give a function."
            elif name in _CALLBACKS:
                yield from callbacks.callback(stack, name, value)
        elif name in _INSTANCES:
            if not stack.fits(stack.type_of(value), stack.known(_INSTANCES[name][0])):
                yield f"the {name} is {_kind(value)}. Give {_INSTANCES[name][1]}."
        elif name == "within" and value not in ("turn", "session"):
            yield f"within={value!r} is not known. Give 'turn', 'session' or None."
        elif name == "name" and not (isinstance(value, str) and value):
            yield f"name={value!r} cannot name a tool in the ledger. Give some text, or None."
        elif name in ("shared", "downstream_dedupes") and value not in (True, False):
            yield f"{name}={value!r} would count as true. Give True or False."


def _matcher(stack: Stack, name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Opaque) or (callable(value) and not isinstance(value, type)):
        yield from callbacks.callback(stack, name, value)
    elif wrong := [each for each in (value if isinstance(value, tuple) else (value,)) if not _is_error_class(each)]:
        yield f"{name}= got {_kind(wrong[0])}. Give an exception class, a tuple of them or a predicate."


def _alerter(stack: Stack, value: Any) -> Iterator[str]:
    if callable(value) or isinstance(value, Opaque):
        yield from callbacks.callback(stack, "to", value)
    elif not (isinstance(value, str) and "://" in value):  # a URL holds a secret, so it is never quoted
        yield "to= is neither a function nor a URL. Give a function of the Incident, or an Apprise URL."
    elif (problem := stack.url_problem(value)) is not None:
        yield f"to= {problem}"


def _copyable(stack: Stack, options: Options) -> Iterator[str]:
    value = options["value"]
    try:
        if not isinstance(value, Opaque):
            copy.deepcopy(value)
    except Exception:
        yield "the default cannot be copied for each caller. Return it from a @degrades_to function."


def _contexts(stack: Stack) -> list[str]:
    return [p.name for p in stack.body.params if stack.is_context(p.type)]


def _owner(stack: Stack, options: Options) -> Iterator[str]:
    scope, shared = options.get("scope"), options.get("shared", False)
    if scope is not None and shared is True and (stack.function(scope) is not None):
        yield "scope= keeps results apart, and shared=True shares them. Give only one."
    elif scope is None and not shared and (contexts := _contexts(stack)):
        yield (
            f"the framework context {contexts[0]!r} says whose call it is, and is left out of keys. "
            f"Give scope=lambda {contexts[0]}: ..., or shared=True for public data."
        )


def _rebuildable(stack: Stack, options: Options) -> Iterator[str]:
    if contexts := _contexts(stack):
        yield f"@defers cannot store the framework context {contexts[0]!r}. Defer a function without it."
    elif what := "a method" if callbacks.is_method(stack) else stack.obstacle_to_import():
        yield f"@defers is on {what}, which a worker cannot rebuild. Defer a function at the top of a module."


def _not_a_generator(what: str) -> Rule:
    def rule(stack: Stack, options: Options) -> Iterator[str]:
        if stack.is_generator():
            yield f"a generator cannot be {what}: its work happens after it returns. Return a list."

    return rule


def _not_a_write(what: str) -> Rule:
    def rule(stack: Stack, options: Options) -> Iterator[str]:
        if stack.write_markers():
            yield f"{what} would report a write that never happened. Use @defers or @escalates."

    return rule


def _needs_a_key(what: str) -> Rule:
    def rule(stack: Stack, options: Options) -> Iterator[str]:
        if stack.complete and stack.write_markers().keys() == {"irreversible"}:
            yield f"{what} could send an @irreversible write twice. Add @idempotent(key=...), or remove it."

    return rule


def _no_undo(stack: Stack, options: Options) -> Iterator[str]:
    undo = stack.write_markers().get("idempotent", {}).get("undo")
    if undo is not None and stack.function(undo) is not None:
        yield "an @irreversible write is never undone. Remove undo=, or @irreversible."


def _undo_below_irreversible(stack: Stack, options: Options) -> Iterator[str]:
    if not stack.has("irreversible") and "irreversible" in stack.write_markers():
        yield from _no_undo(stack, options)


def _like_for_like(stack: Stack, options: Options) -> Iterator[str]:
    marks = stack.decorators_on(options["alt"])
    if marks is None:
        return
    is_write = bool(stack.write_markers())
    if stack.has("turn"):
        wrong = sorted(marks & _NOT_ON_ALTERNATIVE_EXECUTORS)
        mistake = wrong and f"has @{wrong[0]}, and the turn runs it as a step of its own. Remove that."
    elif is_write and not marks & WRITES:
        mistake = "is not marked as a write, and this is one. Give it @idempotent or @irreversible."
    elif stack.complete and marks & WRITES and not is_write:
        mistake = "is a write, and this is a read. Mark this as a write too, or degrade to a read."
    else:
        return
    if mistake and (alt := stack.function(options["alt"])):
        yield f"the alternative {alt.name} {mistake}"


def _beside_turn(stack: Stack, options: Options) -> Iterator[str]:
    for name, _ in stack.uses:
        if name not in _ON_EXECUTORS:
            yield (
                f"@{name} does not stack with @turn. "
                "Set attempts and time limits in FallbackPolicy, and put the rest on the turn's tools."
            )


def _nothing_repeats_below(marker: str, repeats: frozenset[str]) -> Rule:
    def rule(stack: Stack, options: Options) -> Iterator[str]:
        names = [name for uses in stack.below for name, _ in uses]
        found = [name for name in names if name in repeats]
        if found and stack.is_split and not WRITES.intersection(names):
            yield (
                f"another decorator parts @{found[0]} from @{marker}, so it would treat writes as reads. "
                "Move that decorator above or below both."
            )

    return rule


def _deferred_with_its_key(stack: Stack, options: Options) -> Iterator[str]:
    if stack.is_split and stack.write_markers() and not any(map(stack.has, WRITES)):
        yield "another decorator parts @defers from the write's key. Move that decorator above or below both."


RULES: dict[str, tuple[Rule, ...]] = {
    "retryable": (_needs_a_key("@retryable"),),
    "times_out": (),
    "guarded": (),
    "fails_if": (),
    "degrades_to": (callbacks.alternative, _like_for_like),
    "cached_fallback": (_not_a_write("@cached_fallback"), _not_a_generator("cached"), _owner),
    "defers": (_not_a_generator("deferred"), _rebuildable, _needs_a_key("@defers"), _deferred_with_its_key),
    "escalates": (),
    "defaults_to": (_not_a_write("@defaults_to"), _copyable, callbacks.default),
    "idempotent": (
        _not_a_generator("a write"),
        callbacks.key,
        callbacks.ignore,
        _owner,
        _undo_below_irreversible,
        _nothing_repeats_below("idempotent", _REPEATS_A_WRITE),
    ),
    "irreversible": (
        _not_a_generator("a write"),
        _no_undo,
        _nothing_repeats_below("irreversible", _REPEATS_A_WRITE),
    ),
    "turn": (
        _beside_turn,
        callbacks.executor,
        callbacks.template,
        _nothing_repeats_below("turn", _REPEATS_A_TURN),
    ),
}


def mistakes(stack: Stack, uses: Sequence[Use]) -> Iterator[tuple[int, str]]:
    """What is wrong with `uses`, which are the stack's or some of them, with the place of each in `uses`."""
    for at, use in enumerate(uses):
        name, options = use
        if name != "degrades_to" and len(same := stack.options(name)) > 1 and same[0] is options:
            yield at, f"{stack.name}: @{name} is used twice, and only one would count. Merge them."
        for rule in (_options, *RULES[name]):
            for mistake in rule(stack, options):
                yield at, f"{stack.name}: {mistake}"


def bare(tool: str, decorator: str) -> str:
    example = f"@{decorator}({EXAMPLE_ARGUMENTS[decorator]})"
    return f"{tool}: @{decorator} needs an argument. Write it like {example}."


def reopened_by(uses: Sequence[Use]) -> Sequence[Use]:
    """The uses whose verdict the top one can change. The rest were checked when they were added."""
    if uses[0][0] in WRITES or uses[0][0] == "turn":
        return uses
    return [uses[0], *[use for use in uses if use[0] == "turn"]]
