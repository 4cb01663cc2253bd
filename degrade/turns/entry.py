"""The function that a turn's caller calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from degrade.pipeline.ports import drive
from degrade.pipeline.tool import Tool
from degrade.turns.ladder import Ladder
from degrade.turns.streaming import AsyncTurnStream, TurnStream


def turn_entry(tool: Tool) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        return drive(Ladder(tool, args, kwargs).run())

    async def aanswer(*args: Any, **kwargs: Any) -> Any:
        return await Ladder(tool, args, kwargs).run()

    def stream(*args: Any, **kwargs: Any) -> Any:
        return (AsyncTurnStream if tool.is_async else TurnStream)(Ladder(tool, args, kwargs))

    return stream if tool.is_generator else aanswer if tool.is_async else answer
