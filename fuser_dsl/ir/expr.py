"""The one expression node. Sizes, indices, axes and scalar values are all made of it.

Nodes are interned: equal structure means the same object, so `is`, `==` and `hash` are constant
time and common subexpressions are shared by construction. Make nodes with the constructors in
`index`, `axes` and `scalar`, which keep them in canonical form.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from fuser_dsl import locks
from fuser_dsl.ir.dtypes import DataType

_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()
_interning = locks.fork_safe()


class Expr:
    """`op` applied to `args`, with `value` holding whatever else tells two nodes apart."""

    __slots__ = ("__weakref__", "args", "bounds", "dtype", "op", "rank", "value")

    op: str
    dtype: DataType
    args: tuple[Expr, ...]
    value: Any
    rank: int  # orders operands canonically, the same way in every process
    bounds: tuple[float, float] | None  # filled in by `index.bounds`

    def __new__(
        cls, op: str, dtype: DataType, args: tuple[Expr, ...] = (), value: Any = None
    ) -> Expr:
        # Floats are told apart by their bits: 0.0 is not -0.0, and NaN is itself.
        key = (op, dtype, args, value.hex() if isinstance(value, float) else value)
        if (node := _interned.get(key)) is not None:
            return node
        node = object.__new__(cls)
        node.op, node.dtype, node.args, node.value, node.bounds = op, dtype, args, value, None
        node.rank = hash((zlib.crc32(f"{op}{value}".encode()), *(arg.rank for arg in args)))
        with _interning:
            return _interned.setdefault(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.dtype, self.args, self.value)

    def __repr__(self) -> str:
        parts = [*([] if self.value is None else [self.value]), *self.args]
        return f"{self.op}({', '.join(map(repr, parts))})"


def postorder(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node under `roots` once, operands first. Nodes that `stop` accepts count as leaves.

    It does not recurse, since an inlined chain of ops may be thousands deep.
    """
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or not node.args or (stop is not None and stop(node)):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args) if arg not in done)
    return list(done)


def find(op: str, *roots: Expr) -> list[Expr]:
    """The nodes under `roots` whose op is `op`."""
    # No extent holds one of these, and the extents of a chain of slices are as deep as it is long.
    stop = _is_root if op in ("read", "clamped", "root", "phantom") else None
    return [node for node in postorder(roots, stop) if node.op == op]


def _is_root(node: Expr) -> bool:
    return node.op == "root"


def spell(roots: Iterable[Expr]) -> str:
    """An exact, unambiguous text of `roots`, for digests."""
    roots = list(roots)
    numbers = {node: number for number, node in enumerate(postorder(roots))}
    nodes = [(n.op, n.dtype.value, n.value, [numbers[arg] for arg in n.args]) for n in numbers]
    return repr((nodes, [numbers[root] for root in roots]))


TRUE = Expr("const", DataType.Bool, value=True)
FALSE = Expr("const", DataType.Bool, value=False)
