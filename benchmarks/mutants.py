"""Small wrong edits to a source file, each of which the tests ought to notice."""

import ast
import copy
from collections.abc import Iterator

import attrs

_PAIRS = [(ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn), (ast.Lt, ast.LtE), (ast.Gt, ast.GtE)]
_PAIRS += [(ast.And, ast.Or), (ast.Add, ast.Sub), (ast.Mult, ast.Div)]
_OPERATORS = {old: new for pair in _PAIRS for old, new in (pair, pair[::-1])}
_NAMES = {"min": "max", "max": "min", "any": "all", "all": "any", "reversed": "list"}


@attrs.frozen
class Mutant:
    path: str
    line: int
    lines: range | None
    """The lines that a test has to reach to notice it. None if it takes effect on import."""
    span: tuple[int, int]
    """In bytes, as the parser counts."""
    text: str

    def applied(self, source: bytes) -> bytes:
        return source[: self.span[0]] + self.text.encode() + source[self.span[1] :]


def _with(node: ast.AST, **changes: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(changes)
    return changed


def _without_one(node: ast.AST, field: str) -> Iterator[ast.AST]:
    items = getattr(node, field)
    return (_with(node, **{field: items[:at] + items[at + 1 :]}) for at in range(len(items)))


def _edits(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Pairs of a node and its replacement."""
    match node:
        case ast.Compare(ops=ops):
            for at, op in enumerate(ops):
                yield node, _with(node, ops=[*ops[:at], _OPERATORS[type(op)](), *ops[at + 1 :]])
        case ast.BoolOp(op=op):
            yield node, _with(node, op=_OPERATORS[type(op)]())
            yield from ((node, shorter) for shorter in _without_one(node, "values"))
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            yield node, _with(node, op=_OPERATORS[type(op)]())
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield node, operand
        case ast.If(test=test) | ast.IfExp(test=test):
            yield test, ast.Constant(True)
            yield test, ast.Constant(False)
        case ast.Constant(value=bool(value)):
            yield node, ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield node, ast.Constant(value + 1)
        case ast.Set():
            yield from ((node, smaller) for smaller in _without_one(node, "elts"))
        case ast.Call(func=ast.Name(id=name)) if name in _NAMES:
            yield node.func, ast.Name(_NAMES[name])
        case ast.Call(func=ast.Name(id="move") | ast.Attribute(attr="move" | "evolve")):  # a field left as it was
            yield from ((node, fewer) for fewer in _without_one(node, "keywords"))
        case ast.Return(value=value) if value is not None and ast.unparse(value) != "None":
            yield value, ast.Constant(None)
        case (
            ast.Expr(value=ast.Call() | ast.Await())
            | ast.Assign(targets=[ast.Attribute() | ast.Subscript()])
            | ast.AugAssign()
            | ast.Raise()
            | ast.Return()
            | ast.Break()
            | ast.Continue()
        ):
            yield node, ast.Pass()


def _is_inert(node: ast.AST) -> bool:
    """Wording, logging and hints for the type checker decide nothing."""
    match node:
        case ast.JoinedStr() | ast.Assert() | ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return True
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="log")))):
            return True
    return False


def _walk(node: ast.AST, statement: ast.stmt | None, in_function: bool) -> Iterator[tuple[ast.AST, ast.stmt | None]]:
    """Each node, with its statement if that runs in a call and not on import."""
    if _is_inert(node):
        return
    if in_function and isinstance(node, ast.stmt):
        statement = node
    yield node, statement
    for field, value in ast.iter_fields(node):
        inside = in_function or (field == "body" and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from _walk(child, statement, inside)


def mutants_of(path: str, source: bytes) -> Iterator[Mutant]:
    starts = [0]
    for line in source.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    for node, statement in _walk(ast.parse(source), None, False):
        for old, new in _edits(node):
            bare = isinstance(new, ast.stmt | ast.Name | ast.Constant | ast.Call | ast.Set)
            span = starts[old.lineno - 1] + old.col_offset, starts[old.end_lineno - 1] + old.end_col_offset
            lines = statement and range(statement.lineno, old.end_lineno + 1)
            yield Mutant(path, old.lineno, lines, span, ast.unparse(new) if bare else f"({ast.unparse(new)})")
