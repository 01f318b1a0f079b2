"""PyTorch's symbolic sizes, which are SymPy expressions, as the sizes of a fusion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from functools import lru_cache, reduce
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy import functions

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language import ops
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.ops import core
from fuser_dsl.pytorch import nodes

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: ops.add,
    sympy.Mul: ops.mul,
    sympy.Pow: lambda base, power: reduce(ops.mul, [base] * power),
    sympy.Min: ops.minimum,
    sympy.Max: ops.maximum,
    sympy.Mod: ops.remainder,
    functions.Min: ops.minimum,
    functions.Max: ops.maximum,
    functions.FloorDiv: ops.floor_divide,
    functions.CleanDiv: ops.floor_divide,
    functions.Mod: ops.remainder,
    functions.PythonMod: ops.remainder,
}
_RELATIONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    sympy.Eq: index.equal,
    sympy.Ne: lambda a, b: index.less(0, index.maximum(index.sub(a, b), index.sub(b, a))),
    sympy.Lt: index.less,
    sympy.Gt: lambda a, b: index.less(b, a),
    sympy.Le: lambda a, b: index.less(a, index.add(b, 1)),
    sympy.Ge: lambda a, b: index.less(b, index.add(a, 1)),
}


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def plain(size: int | torch.SymInt) -> Any:
    """A symbol that turned out to have one value, as that value."""
    return nodes.example(size) if expression(size).is_Integer else size


@lru_cache(maxsize=4096)
def _is_arithmetic(x: sympy.Expr) -> bool:
    if x.is_Integer or (x.is_Symbol and x.is_integer):
        return True
    if x.is_Pow and not (x.exp.is_Integer and x.exp > 0):
        return False
    return type(x) in _OPERATORS and all(map(_is_arithmetic, x.args))


def is_index(number: Any, symbols: Set[sympy.Symbol] | None = None) -> bool:
    """Whether a fusion can work the number out by itself, from these symbols."""
    if not isinstance(number, torch.SymInt):
        return isinstance(number, int | float)
    x = expression(number)
    return _is_arithmetic(x) and (symbols is None or x.free_symbols <= symbols)


def unbound(inside: Iterable[Node], inputs: Iterable[Node]) -> list[sympy.Symbol]:
    """The symbols that some nodes need, and that their inputs do not give."""
    inputs = list(inputs)
    given = {expression(size) for x in inputs for size in _sizes_in(x)}
    needed: dict[sympy.Symbol, None] = {}
    for node in inside:
        numbers = [x for x in node.all_input_nodes if x not in inputs and not nodes.tensors(x)]
        for size in (size for x in (node, *numbers) for size in _sizes_in(x)):
            if (x := expression(size)) not in given:
                needed |= dict.fromkeys(s for s in sympy.preorder_traversal(x) if s.is_Symbol)
    return [symbol for symbol in needed if symbol not in given]


def _sizes_in(node: Node) -> list[torch.SymInt]:
    found = [nodes.value(node), *(size for x in nodes.tensors(node) for size in x.shape)]
    return [size for size in found if isinstance(size, torch.SymInt)]


class Sizes:
    """What each of PyTorch's sizes is in one fusion."""

    def __init__(self, fd: FusionDefinition, inputs: Iterable[tuple[Any, Any]]) -> None:
        """`inputs` pairs each traced tensor or number with ours."""
        self._fd = fd
        self._known: dict[sympy.Expr, Any] = {}
        pairs: list[tuple[sympy.Expr, Any]] = []
        for traced, ours in inputs:
            if isinstance(traced, torch.Tensor):
                pairs += zip(map(expression, traced.shape), ours.shape(), strict=True)
            elif isinstance(traced, torch.SymInt):
                pairs.append((expression(traced), ours))
        for theirs, ours in sorted(pairs, key=lambda pair: not pair[0].is_Atom):
            if not self._knows(theirs):
                self._known[theirs] = ours
            elif not theirs.is_Integer:
                both = self._index(self._of(theirs)), self._index(ours)
                fd._builder.sizes.unify(*both, "sizes {} and {} must be equal.")

    def __call__(self, size: Any) -> Any:
        return self._of(expression(size)) if isinstance(size, torch.SymInt) else size

    def require(self, guard: sympy.Expr, traced: Mapping[sympy.Symbol, int]) -> None:
        """Makes the fusion refuse sizes for which the traced function would do something else."""
        require = self._fd._builder.sizes.require
        advice = "Take the definition again with arguments of these sizes."
        if type(guard) in _RELATIONS and all(map(self._knows, guard.args)):
            sides = [self._index(self._of(side)) for side in guard.args]
            message = f"the function was traced on the condition {{}} {guard.rel_op} {{}}. {advice}"
            require(_RELATIONS[type(guard)](*sides), message, *sides)
            return
        for symbol in sorted(guard.free_symbols & self._known.keys() & traced.keys(), key=str):
            size = self._index(self._of(symbol))
            message = f"the function was traced for a size of {traced[symbol]}, not {{}}. {advice}"
            require(index.equal(size, traced[symbol]), message, size)

    def _knows(self, x: sympy.Expr) -> bool:
        return x in self._known or (_is_arithmetic(x) and x.free_symbols <= self._known.keys())

    def _of(self, x: sympy.Expr) -> Any:
        if x.is_Integer:
            return int(x)
        if x not in self._known:
            self._known[x] = reduce(_OPERATORS[type(x)], map(self._of, x.args))
        return self._known[x]

    def _index(self, size: Any) -> Expr:
        with core.declaring(self._fd, "a size"):
            return core.as_offset(size, signed=False)
