"""Tools for a hand-written agent loop."""

from degrade.toolbox.box import Toolbox

__all__ = ["Toolbox"]
