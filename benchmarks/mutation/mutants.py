"""A mutant is one small change inside a function. It is made in memory, and no file is edited."""

import ast
import gc
import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

import attrs

import phases

PACKAGE = Path(phases.__file__).parent
PATTERNS = ("scheduler.py", "scheduling/*.py", "kv/*.py", "planner.py", "budgets.py", "decision.py")
FILES = sorted(str(path) for pattern in PATTERNS for path in PACKAGE.glob(pattern))

_PAIRS: list[tuple[type, type]] = [
    (ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn),
    (ast.Add, ast.Sub), (ast.Mult, ast.FloorDiv), (ast.And, ast.Or),
]  # fmt: skip
_OPERATORS: dict[type, type] = (
    dict(_PAIRS) | {b: a for a, b in _PAIRS} | {ast.Div: ast.Mult, ast.Pow: ast.Mult}
)
_FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any", "reversed": "iter"}


@attrs.frozen
class Mutant:
    name: str  # It has no line number, so it outlasts edits elsewhere in the file.
    file: str
    lines: range  # A run that executes none of these cannot notice the change.
    _module: ast.Module
    _node: ast.AST
    _replacement: ast.AST

    def plant(self) -> None:
        """Give the live function the changed code. This is never undone, so call it in a forked process."""
        node, replacement = self._node, ast.copy_location(self._replacement, self._node)

        class Replace(ast.NodeTransformer):
            def visit(self, each: ast.AST) -> ast.AST:
                return replacement if each is node else self.generic_visit(each)

        Replace().visit(self._module)
        module = compile(ast.fix_missing_locations(self._module), self.file, "exec")
        codes = {code.co_qualname: code for code in _nested(module) if "<" not in code.co_qualname}
        for function in _LIVE:
            if function.__code__.co_filename == self.file:
                function.__code__ = codes.get(function.__code__.co_qualname, function.__code__)


# Importing `phases` has loaded every one of the files.
_LIVE = [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename in FILES]


def sample(count: int, seed: int) -> list[Mutant]:
    """Places are ranked by a hash, so an edit to one function leaves the rest of the sample as it was."""
    every = (mutant for file in FILES for mutant in _mutants(file))
    return sorted(every, key=lambda mutant: hashlib.sha256(f"{seed} {mutant.name}".encode()).digest())[:count]


def _mutants(file: str) -> Iterator[Mutant]:
    module, seen = ast.parse(Path(file).read_text()), Counter[str]()
    members = (each for top in module.body for each in (top.body if isinstance(top, ast.ClassDef) else [top]))
    for function in (member for member in members if isinstance(member, ast.FunctionDef)):
        for node, parent, statement in _places(function, function):
            if (replacement := _changed(node, parent)) is None:
                continue
            change = f"{ast.unparse(node)} -> {ast.unparse(replacement)}"
            if isinstance(node, ast.Constant | ast.Name):
                change += f" in {ast.unparse(parent).splitlines()[0]}"
            name = f"{Path(file).relative_to(PACKAGE)} {function.name}: {change}"
            seen[name] += 1
            name += f" (#{seen[name]})" * (seen[name] > 1)
            lines = range(statement.lineno, (node.end_lineno or node.lineno) + 1)
            yield Mutant(name, file, lines, module, node, replacement)


def _places(parent: ast.AST, statement: ast.stmt) -> Iterator[tuple[ast.expr | ast.stmt, ast.AST, ast.stmt]]:
    """Yield each node with its parent and its statement. Signatures and assertions are left alone."""
    children = parent.body if isinstance(parent, ast.FunctionDef) else ast.iter_child_nodes(parent)
    for node in children:
        if isinstance(node, ast.Assert) or node is getattr(parent, "annotation", None):
            continue
        own = node if isinstance(node, ast.stmt) else statement
        if isinstance(node, ast.expr | ast.stmt):
            yield node, parent, own
        yield from _places(node, own)


def _changed(node: ast.AST, parent: ast.AST) -> ast.AST | None:
    match node:
        case ast.Compare(left, [operator], right) if type(operator) in _OPERATORS:
            return ast.Compare(left, [_OPERATORS[type(operator)]()], right)
        case ast.BinOp(left, arithmetic, operand) if type(arithmetic) in _OPERATORS:
            return ast.BinOp(left, _OPERATORS[type(arithmetic)](), operand)
        case ast.BoolOp(logic, values):
            return ast.BoolOp(_OPERATORS[type(logic)](), values)
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            return operand
        case ast.Constant(bool(truth)):
            return ast.Constant(not truth)
        case ast.Constant(int(number) | float(number)):
            return ast.Constant(number + 1)
        case ast.Name(name) if name in _FUNCTIONS:
            return ast.Name(_FUNCTIONS[name], ast.Load())
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Delete() | ast.Break() | ast.Raise():
            return ast.Pass()
        case ast.Assign([ast.Attribute() | ast.Subscript() | ast.Tuple([ast.Attribute(), *_]), *_]):
            return ast.Pass()
        case ast.expr() if node is getattr(parent, "test", None) or node in getattr(parent, "ifs", ()):
            return ast.UnaryOp(ast.Not(), node)
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
