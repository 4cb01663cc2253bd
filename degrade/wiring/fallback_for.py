"""The check of an alternative that any type checker can make, with no plugin."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from degrade.core.errors import WiringError
from degrade.pipeline.tool import Tool, tool_of
from degrade.wiring import callbacks
from degrade.wiring.runtime import LiveStack

P = ParamSpec("P")
R = TypeVar("R")


def fallback_for(primary: Callable[P, R], /) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`fallback_for(primary)(alt)` is a type error unless `alt` can be called in place of `primary`.

    It returns `alt` unchanged, and wires nothing: that is the job of `@degrades_to`. At run time it raises
    `WiringError` for a mismatch that is certain.
    """

    def check(alt: Callable[P, R], /) -> Callable[P, R]:
        for function in (primary, alt):
            if not callable(function):
                raise WiringError(f"fallback_for takes functions, and got {type(function).__name__!r}.")
        stack = LiveStack(tool_of(primary) or Tool(primary), complete=True)
        for mistake in callbacks.alternative(stack, {"alt": alt}):
            raise WiringError(f"{stack.name}: {mistake}")
        return alt

    return check
