"""Peels the first and the last turn off a loop whose vectors meet a tensor's edge only there.

    for i in range(n):  x[max(0, 32 * i + 2 * lane - 1)]

No turn then has a clamp or a mask that depends on the loop. So the lanes of each read lie in a
fixed pattern, and need not be loaded one by one.
"""

from __future__ import annotations

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr, find, postorder
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.guards import part
from fuser_dsl.lowering.nest import Body, For, If, Statement

_BENDS = ("least", "greatest", "negative")


def peeled(body: Body) -> Body:
    parts = (each for statement in body for each in _parts(statement))
    return tuple(nest.with_bodies(each, peeled) for each in parts)


def _parts(loop: Statement) -> Body:
    if not isinstance(loop, For) or loop.start is not index.ZERO:
        return (loop,)
    if (count := index.constant(loop.stop) or 0) < 2 or loop.var not in _moving_edges(loop.body):
        return (loop,)
    ends = (index.ZERO, index.lift(count - 1))
    first, last = (If(TRUE, nest.rewritten(loop.body, Rewriter({loop.var: x}))) for x in ends)
    middle = part(loop, index.ONE, ends[1], loop.body)
    if count > 2:
        return (loop,) if _moving_edges(middle.body) else (first, middle, last)
    return (loop,) if _moving_edges(first.body) else (first, last)


def _moving_edges(body: Body) -> set[Expr]:
    """The variables that decide which lanes of an irregular read are clamped or masked."""
    found: set[Expr] = set()
    for store in nest.stores(body):
        lane = nest.lane(store.lanes)
        for load in find("load", *store.values):
            base, step = nest.steady(load.args[1], lane)
            if base is None or step not in (0, 1):
                bends = (x for x in postorder(load.args) if x.op in _BENDS)
                found.update(find("var", *filter(nest.varies_by_lane, bends)))
    return found
