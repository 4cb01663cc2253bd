"""Values in the ledger: MessagePack, never pickle, and only what comes back exactly as it went in."""

from __future__ import annotations

import functools
import sys
import typing
from typing import Any

import msgspec

from degrade.core.values import PLAIN, TooDeep, identical, is_pydantic

MAX_BYTES = 16 * 2**20


class Unstorable(Exception):
    """Its message says why, and never quotes the value."""


def _dump(value: Any) -> Any:
    if is_pydantic(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)
    raise NotImplementedError


def _load(cls: Any, data: Any) -> Any:
    if is_pydantic(cls):
        return cls.model_validate_json(msgspec.json.encode(data))
    raise NotImplementedError


_encode = msgspec.msgpack.Encoder(enc_hook=_dump).encode
_open = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw]).decode


def _bounded(payload: bytes) -> bytes:
    if len(payload) > MAX_BYTES:
        raise Unstorable(f"it is larger than {MAX_BYTES >> 20} MB")
    return payload


def encode(value: Any, hint: Any) -> bytes:
    """Store a value as its declared type or, where that would change it, as the class that it really has."""
    cls = type(value)
    try:
        payload = _encode(value)
    except Exception as error:
        raise Unstorable(f"a {cls.__qualname__} cannot be encoded ({type(error).__name__})") from None
    for name in ["any"] if cls in PLAIN else ["", "any", f"{cls.__module__}:{cls.__qualname__}"]:
        stored = _encode((name, msgspec.Raw(_bounded(payload))))
        try:
            if cls in PLAIN or identical(decode(stored, hint), value):
                return stored
        except (Unstorable, TooDeep):
            continue
    raise Unstorable(f"a {cls.__qualname__} would not come back the same; give it a precise type annotation")


def decode(stored: bytes, hint: Any) -> Any:
    try:
        name, payload = _open(stored)
        if name == "any":
            return msgspec.msgpack.decode(payload)
        return msgspec.msgpack.decode(payload, type=_find(name, hint) if name else hint, dec_hook=_load)
    except Exception as error:
        raise Unstorable(f"it does not fit the type that is declared now ({type(error).__name__})") from None


def _find(name: str, hint: Any) -> Any:
    """A class of a module that is already loaded. Nothing is imported because a ledger says so."""
    module, _, qualname = name.partition(":")
    for declared in (hint, *typing.get_args(hint)):  # also finds a class of `__main__` from a worker
        if getattr(declared, "__qualname__", None) == qualname:
            return declared
    return functools.reduce(getattr, qualname.split("."), sys.modules[module])


def encode_arguments(named: dict[str, Any], hints: dict[str, Any]) -> bytes:
    stored = {}
    for name, value in named.items():
        try:
            stored[name] = encode(value, hints[name])
        except Unstorable as error:
            raise Unstorable(f"argument {name!r} cannot be stored: {error}") from None
    return _encode(stored)


def decode_arguments(stored: bytes, hints: dict[str, Any]) -> dict[str, Any]:
    named = msgspec.msgpack.decode(stored)
    if gone := named.keys() - hints.keys():
        raise Unstorable(f"the tool no longer takes {', '.join(sorted(gone))}")
    return {name: decode(value, hints[name]) for name, value in named.items()}


def from_json(text: str) -> bytes:
    """A person's JSON as a stored value, which is read back as whichever type the tool declares."""
    try:
        payload = _encode(msgspec.json.decode(text))
    except (msgspec.MsgspecError, OverflowError, RecursionError, UnicodeError) as error:
        raise Unstorable(f"this cannot be read: {error}") from None
    return _encode(("", msgspec.Raw(_bounded(payload))))


def to_json(stored: bytes) -> Any:
    """A stored value as JSON's types, for a command that has not imported its class."""
    return _plain(msgspec.msgpack.decode(_open(stored)[1]))


def arguments_to_json(stored: bytes) -> dict[str, Any]:
    return {name: to_json(value) for name, value in msgspec.msgpack.decode(stored).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else msgspec.json.decode(msgspec.json.encode(value))
