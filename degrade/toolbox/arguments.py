"""The arguments that a model may give one tool: their schema, and the check of what it sent."""

from __future__ import annotations

import functools
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from inspect import Parameter
from itertools import chain
from typing import Annotated, Any

import msgspec

from degrade.core.classify import classify, reason
from degrade.core.errors import Rejected, WiringError
from degrade.core.failure import Kind
from degrade.core.signatures import Arguments, Parameters
from degrade.core.world import log_fault
from degrade.toolbox.types import JsonType, Schema, is_pydantic_field, json_type

MAX_SIZE = 4_000_000
"""In characters. The longest reply that a model can write is several times shorter."""
MAX_VALUES = 200_000
MAX_DEPTH = 64

_TOO_LARGE = f"the arguments are too large: send at most {MAX_SIZE} characters and {MAX_VALUES} values"
_TOO_DEEP = f"the arguments are nested too deeply: use at most {MAX_DEPTH} levels"


class Form:
    """The parameters that a model fills in."""

    def __init__(self, fn: Callable[..., Any], name: str, described: Mapping[str, str]) -> None:
        self.name: str = name
        self.parameters: Parameters = Parameters(fn)
        self.types: dict[str, JsonType] = {}
        self.others: JsonType | None = None
        """The type of `**kwargs`, if the tool takes them."""
        self.fixed: set[str] = _bound_keywords(fn)
        """What a partial has settled, such as the user's id, which is not the model's to replace."""
        self.required: list[str] = []
        self.factories: dict[str, Callable[[], Any]] = {}
        """Defaults that are written as a pydantic `Field`."""
        self.definitions: dict[str, Schema] = {}
        properties: dict[str, Schema] = {}
        for parameter in self.parameters.signature.parameters.values():
            if parameter.kind is Parameter.VAR_KEYWORD:
                self.others = self._type_of(parameter)
            elif self._is_for_the_model(parameter):
                properties[parameter.name] = self._add(parameter, described.get(parameter.name))
        self.schema: Schema = {
            "type": "object",
            "properties": properties,
            "required": self.required,
            "additionalProperties": False if self.others is None else self.others.schema or True,
        } | ({"$defs": self.definitions} if self.definitions else {})

    def _is_for_the_model(self, parameter: Parameter) -> bool:
        if parameter.name in self.parameters.data:
            return parameter.kind is not Parameter.VAR_POSITIONAL and parameter.name not in self.fixed
        if parameter.default is Parameter.empty:
            raise WiringError(
                f"Toolbox: a model cannot supply `{parameter.name}` of {self.name}. Pass the method of an instance, "
                "or bind the argument with functools.partial."
            )
        self.fixed.add(parameter.name)
        return False

    def _add(self, parameter: Parameter, description: str | None) -> Schema:
        name, default = parameter.name, parameter.default
        self.types[name] = self._type_of(parameter)
        schema = ({"description": description} if description else {}) | self.types[name].schema
        if default is Parameter.empty or (is_pydantic_field(default) and default.is_required()):
            self.required.append(name)
        elif is_pydantic_field(default):
            self.factories[name] = functools.partial(default.get_default, call_default_factory=True)
        else:
            try:
                schema["default"] = msgspec.json.decode(msgspec.json.encode(default))
            except TypeError:  # a sentinel or a model: that the parameter is optional says enough
                return schema
        return schema

    def _type_of(self, parameter: Parameter) -> JsonType:
        hint = self.parameters.hints[parameter.name]
        try:
            if isinstance(hint, str):
                raise TypeError(f"{hint!r} cannot be found in its module at run time")
            if is_pydantic_field(parameter.default):
                hint = Annotated[hint, parameter.default]
            found, prefix = json_type(hint), ""
            if any(self.definitions.get(key, schema) != schema for key, schema in found.definitions.items()):
                prefix = f"{parameter.name}."  # two classes have one name
                found = json_type(hint, f"#/$defs/{prefix}")
        except (TypeError, NameError) as error:
            raise WiringError(
                f"Toolbox: `{parameter.name}` of {self.name} has no JSON Schema ({error}). Give it a type that JSON "
                "can carry, or bind it by keyword with functools.partial."
            ) from error
        self.definitions |= {prefix + key: schema for key, schema in found.definitions.items()}
        return found

    def read(self, arguments: str | bytes | Mapping[str, Any] | None) -> Arguments:
        """The tool's arguments, as new objects. Raises `Rejected`, with what the model has to mend."""
        given, values = _parse(arguments), {}
        problems = [f"`{name}` is missing" for name in self.required if name not in given]
        for name, value in given.items():
            taken = name in self.fixed or name in self.parameters.names
            if (expected := self.types.get(name, None if taken else self.others)) is None:
                problems.append(f"there is no argument {quoted(name)}, only: {', '.join(self.types) or 'none'}")
            else:
                try:
                    values[name] = expected.decode(msgspec.json.encode(value))
                except (ValueError, TypeError, msgspec.DecodeError) as error:
                    problems.append(f"{quoted(name)} is not valid: {error}")
                except Exception as error:  # from the user's validator, and its text may not be meant for a model
                    if (failure := classify(error)).kind is Kind.CONTROL:
                        raise
                    if failure.kind is not Kind.REJECTED:
                        log_fault(f"checking an argument of {self.name}", error)
                    problems.append(f"{quoted(name)} is not valid: {reason(failure)}")
            if len(problems) >= 10:
                break
        if problems:
            raise Rejected("; ".join(problems))
        values = {name: make() for name, make in self.factories.items() if name not in values} | values
        declared = self.parameters.signature.parameters.values()
        return tuple(values.pop(p.name, p.default) for p in declared if p.kind is p.POSITIONAL_ONLY), values


def quoted(name: object) -> str:
    """A name that a model made up, kept short and on one line."""
    return json.dumps(str(name)[:80])


def _bound_keywords(fn: Any) -> set[str]:
    inner = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial))
    return {*inner.keywords, *_bound_keywords(inner.func)} if isinstance(inner, functools.partial) else set()


def _parse(arguments: object) -> Mapping[str, Any]:
    # Text this short, with this few brackets, cannot pass a limit, so its values need no walk.
    small = type(arguments) is str and len(arguments) <= MAX_VALUES and sum(map(arguments.count, "[{")) <= MAX_DEPTH
    if isinstance(arguments, str | bytes):
        if len(arguments) > MAX_SIZE:
            raise Rejected(_TOO_LARGE)
        try:  # some servers send an empty string for a tool with no parameters
            arguments = msgspec.json.decode(arguments) if arguments.strip() else None
        except RecursionError:
            raise Rejected(_TOO_DEEP) from None
        except (ValueError, msgspec.DecodeError) as error:
            raise Rejected(f"the arguments are not valid JSON: {error}") from None
    if arguments is None:
        return {}
    if not isinstance(arguments, Mapping):
        raise Rejected("the arguments must be one JSON object, with a key for each")
    if not small:
        _measure(arguments)
    return arguments


def _measure(arguments: Mapping[str, Any]) -> None:
    """Level by level, so that neither depth nor a dict that holds itself costs more than the limits."""
    level: list[Any] = [arguments]
    size = count = 0
    for _ in range(MAX_DEPTH + 1):
        by_type: defaultdict[type, list[Any]] = defaultdict(list)
        for value in level:
            by_type[type(value)].append(value)
        level = []
        for cls, values in by_type.items():
            if issubclass(cls, str | bytes):
                size += sum(map(len, values))
            elif issubclass(cls, list | tuple | Mapping):
                if (count := count + sum(map(len, values))) > MAX_VALUES:
                    raise Rejected(_TOO_LARGE)
                level += chain.from_iterable(values)
                if issubclass(cls, Mapping):
                    level += chain.from_iterable(map(cls.values, values))
            elif cls is float and not all(map(math.isfinite, values)):  # they would be encoded as null
                raise Rejected("the arguments hold an infinity or NaN, which JSON has no number for")
        if size > MAX_SIZE:
            raise Rejected(_TOO_LARGE)
        if not level:
            return
    raise Rejected(_TOO_DEEP)
