"""Transposes in the CPU's registers.

In an unrolled loop with as many turns as its statement has lanes, a load may step by one element
from turn to turn, and by a stride from lane to lane. That square is loaded as whole rows and turned
by shuffles, in place of one scalar load for each element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from fuser_dsl.codegen.expressions import Tir
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.rewrite import substitute
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import For, Store

_SIDES = (4, 8, 16)


def squares(loop: For) -> dict[Expr, list[Expr]]:
    """Each such load in the loop, with the wide loads of its rows: one for each lane."""
    side = index.constant(loop.stop)
    if loop.kind is not ParallelType.unroll or loop.start is not index.ZERO or side not in _SIDES:
        return {}
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], Store):
        return {}
    if store.lanes != side or store.guard is not TRUE:
        return {}
    lane, found = nest.lane(side), {}
    for load in find("load", *store.values):
        (condition, offset), buffer = load.args, load.value.buffer
        corner, stride = nest.steady(offset, lane)
        if corner is None or stride < 2 or condition is not TRUE or buffer in store.buffers:
            continue
        first = substitute(corner, {loop.var: index.ZERO})
        is_plain = buffer.dtype is not DataType.Bool and not find("load", first)
        if is_plain and index.sub(corner, first) is loop.var:
            rows = (index.add(first, stride * row, lane) for row in range(side))
            found[load] = [nest.load(buffer, row, width=side) for row in rows]
    return found


def transposed(rows: Sequence[Tir], named: Callable[[Tir], Tir]) -> list[Tir]:
    """Swaps the two corners off the diagonal: of the square, and then of ever smaller ones."""
    rows, side, step = list(rows), len(rows), len(rows) // 2
    while step:
        upper = [side + k - step if k & step else k for k in range(side)]
        lower = [k + step for k in upper]
        for top in (n for n in range(side) if not n & step):
            pair = [rows[top], rows[top + step]]
            rows[top], rows[top + step] = (named(tirx.Shuffle(pair, x)) for x in (upper, lower))
        step //= 2
    return rows
