"""The mypy plugin, which applies the wiring rules before the program runs: `plugins = ["degrade.mypy"]`.

It only adds errors. Code that checks with it also checks without it.
"""

from degrade.mypy.hooks import WiringPlugin

__all__ = ["plugin"]


def plugin(version: str) -> type[WiringPlugin]:
    return WiringPlugin
