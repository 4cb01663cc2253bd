"""The wrapper for partials, bound methods and callable objects, whose attributes a closure would hide."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wrapt

from degrade.core.policies import Policy
from degrade.pipeline.tool import Tool

if TYPE_CHECKING:
    _Base = wrapt.CallableObjectProxy[Any]
else:  # generic only in wrapt's stubs
    _Base = wrapt.CallableObjectProxy


class CallableProxy(_Base):
    def __init__(self, tool: Tool, entry: Callable[..., Any]) -> None:
        super().__init__(tool.fn)
        self._self_tool, self._self_entry = tool, entry

    @property
    def __degrade__(self) -> Tool:
        return self._self_tool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_entry(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rewrap, (self._self_tool.fn, self._self_tool.policies)

    # Like a function, it is its own copy: a second one would start with an empty cache and a closed circuit.
    def __copy__(self) -> CallableProxy:
        return self

    def __deepcopy__(self, memo: Any) -> CallableProxy:
        return self


def _rewrap(fn: Any, stack: tuple[Policy, ...]) -> Any:
    from degrade.wiring.wrap import Decorator

    return Decorator(*stack)(fn)
