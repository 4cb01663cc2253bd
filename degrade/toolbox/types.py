"""One parameter's type, as a JSON Schema and as a check. msgspec does both, but for types that only pydantic knows."""

from __future__ import annotations

import importlib
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import msgspec

from degrade.core.values import is_pydantic

Schema: TypeAlias = dict[str, Any]

_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")
_MAX_PROBLEMS = 5


@attrs.frozen
class JsonType:
    schema: Schema
    definitions: dict[str, Schema]
    """What the schema refers to, to be put under `$defs` at the top."""
    decode: Callable[[bytes], Any]
    """Raises `ValueError` or msgspec's `DecodeError`, with what a model needs to mend the value."""


def json_type(hint: Any, references: str = "#/$defs/") -> JsonType:
    """Raises `TypeError` for a type that JSON cannot carry."""
    if _needs_pydantic(hint, set()):
        return _by_pydantic(hint, references)
    (schema,), definitions = msgspec.json.schema_components([hint], ref_template=references + "{name}")
    for note in getattr(hint, "__metadata__", ()):
        if isinstance(note, str):
            schema.setdefault("description", note)
    return JsonType(schema, definitions, msgspec.json.Decoder(hint).decode)


def is_pydantic_field(value: object) -> bool:
    return type(value).__name__ == "FieldInfo" and type(value).__module__.startswith("pydantic")


def _needs_pydantic(hint: Any, seen: set[type]) -> bool:
    """msgspec would refuse a pydantic model, and would ignore a pydantic constraint without a word."""
    cls = hint if isinstance(hint, type) else type(hint)
    if is_pydantic(cls) or cls.__module__.partition(".")[0] in _PYDANTIC or hasattr(cls, "__pydantic_validator__"):
        return True
    parts = list(typing.get_args(hint))
    if cls is hint and cls not in seen:
        seen.add(cls)
        try:
            parts += typing.get_type_hints(cls, include_extras=True).values()
        except NameError:  # msgspec reports it, if it is a field
            return False
    return any(_needs_pydantic(part, seen) for part in parts)


def _by_pydantic(hint: Any, references: str) -> JsonType:
    pydantic = importlib.import_module("pydantic")
    try:
        adapter = pydantic.TypeAdapter(hint)
        schema = adapter.json_schema(ref_template=references + "{model}")
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from error

    def decode(raw: bytes) -> Any:
        try:
            return adapter.validate_json(raw)
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:_MAX_PROBLEMS]
            raise ValueError("; ".join(map(_worded, problems))) from None

    return JsonType(schema, schema.pop("$defs", {}), decode)


def _worded(problem: dict[str, Any]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    return f"{problem['msg']} - at `${path}`" if path else str(problem["msg"])
