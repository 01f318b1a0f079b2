"""A kernel's TIR as the manual shows it: the loops, storage and accesses, without the ceremony."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

_CEREMONY = re.compile(
    r"T\.(func_)?attr\("
    r"|\w+ = T\.decl_buffer\(.*tvm_struct_get"  # an argument
    r"|.* = T\.Cast\(.*\.data\)\)$"  # the address of the scratch memory
    r"|\w+ = T\.launch_thread\(.*, 1\)$"
)
_ONE_BLOCK = re.compile(r"with T\.launch_thread\(.*, 1\) as")
_KEYWORDS = {"align", "annotations", "data", "layout", "return_type", "source_code"}
_SHORTER = {
    r"T\.cuda\.func_call\('(\w+)',? ?": r"\1(",
    r"T\.call_pure_extern\('\w+', '(\w+)', ": r"\1(",
    r"T\.float32\((-?[\d.]+)\)": r"\1",
}
_LONGEST_IN_PLACE = 60  # characters


def abridged(script: str) -> str:
    """`script` is what `PrimFunc.script()` gives."""
    (function,) = ast.parse(script).body
    assert isinstance(function, ast.FunctionDef)
    text = ast.unparse(ast.Module(list(_block(function.body)), []))
    for pattern, replacement in _SHORTER.items():
        text = re.sub(pattern, replacement, text)
    return text


def _block(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for place, statement in enumerate(statements):
        text = ast.unparse(statement)
        if _CEREMONY.match(text):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Call):
                node.keywords = [x for x in node.keywords if x.arg not in _KEYWORDS]
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name) as target, value=ast.expr() as value):
                if not _substituted(name, value, statements[place + 1 :]):
                    yield ast.Assign([target], value, lineno=0)
            case ast.With(body=body) if _ONE_BLOCK.match(text):
                yield from _block(body)
            case ast.For() | ast.If() | ast.With():
                statement.body = list(_block(statement.body))
                if not isinstance(statement, ast.With):
                    statement.orelse = list(_block(statement.orelse))
                yield statement
            case _:
                yield statement


def _substituted(name: str, value: ast.expr, rest: list[ast.stmt]) -> bool:
    """Writes a temporary's value where it is used, if that is once, and before any store."""
    uses = sum(isinstance(x, ast.Name) and x.id == name for s in rest for x in ast.walk(s))
    if uses != 1 or len(ast.unparse(value)) > _LONGEST_IN_PLACE:
        return False

    class Substitution(ast.NodeTransformer):
        done = False

        def visit_Name(self, node: ast.Name) -> ast.expr:
            self.done |= node.id == name
            return value if node.id == name else node

    substitution = Substitution()
    for statement in rest:
        if isinstance(statement, ast.AnnAssign | ast.Assign | ast.Expr):
            substitution.visit(statement)
        if not isinstance(statement, ast.AnnAssign):
            break
    return substitution.done
