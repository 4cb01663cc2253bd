"""Where a file's decorators are. mypy tells a hook which one it applies, but not to which definition."""

from __future__ import annotations

from collections import Counter
from typing import Any

from mypy import nodes

from degrade.wiring.facts import Use

_CHILDREN = ("body", "else_body", "defs", "handlers", "finally_body", "bodies", "func", "impl")
_LEAVES = (nodes.ExpressionStmt, nodes.ReturnStmt, nodes.RaiseStmt, nodes.Expression)


class Source:
    def __init__(self, tree: nodes.MypyFile) -> None:
        self.defs: list[nodes.Statement] = tree.defs
        self.places: dict[tuple[int, int], tuple[nodes.Decorator, nodes.Expression, bool]] = {}
        """By line and column: a decorator's definition, its expression, and whether that is in a function."""
        self.uses: dict[nodes.Context, Use] = {}
        """The calls of our decorators that mypy has checked so far."""
        self._assigned: dict[nodes.Context, nodes.SymbolNode] = {}
        self._assignments: Counter[nodes.SymbolNode] = Counter()
        self._walk(tree.defs, nested=False)

    def variable_for(self, value: nodes.Context) -> nodes.SymbolNode | None:
        """The variable that is given this value, and never another."""
        variable = self._assigned.get(value)
        return variable if variable is not None and self._assignments[variable] == 1 else None

    def _walk(self, node: Any, nested: bool) -> None:
        if isinstance(node, list):
            for each in node:
                self._walk(each, nested)
        elif isinstance(node, nodes.AssignmentStmt):
            for target in node.lvalues:
                if isinstance(target, nodes.NameExpr) and target.node is not None:
                    self._assigned[node.rvalue] = target.node
                    self._assignments[target.node] += 1
        elif isinstance(node, nodes.Decorator):
            for each in node.decorators:
                self.places[each.line, each.column] = node, each, nested
            self._walk(node.func.body.body, nested=True)
        elif node is not None and not isinstance(node, _LEAVES):
            for name in _CHILDREN:
                self._walk(getattr(node, name, None), nested or isinstance(node, nodes.FuncDef))
