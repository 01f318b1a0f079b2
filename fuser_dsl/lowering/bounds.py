"""Shortens the loops of conditional reductions and sliding windows to the turns that count."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.guards import guarded_stores
from fuser_dsl.lowering.nest import Allocate, Body, Buffer, For, Statement


def shortened(body: Body, threads: Sequence[Expr], sparse: Set[Buffer]) -> Body:
    """A turn is skipped if all that could outlast it is stores to `sparse`, each masked off."""

    def one(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.kind is ParallelType.serial:
            statement = _shortened(statement, threads, sparse)
        return nest.with_bodies(statement, lambda inner: tuple(map(one, inner)))

    return tuple(map(one, body)) if sparse else body


def _shortened(loop: For, threads: Sequence[Expr], sparse: Set[Buffer]) -> For:
    inside = list(nest.walk([loop]))
    own = {statement.buffer for statement in inside if isinstance(statement, Allocate)}
    lasting = [(s, found) for s, found in guarded_stores(loop.body) if not own >= set(s.buffers)]
    if not lasting or not all(sparse >= set(store.buffers) for store, _ in lasting):
        return loop
    together = any(map(nest.is_collective, inside))  # then every thread needs the same bounds
    moving = {s.var for s in inside if isinstance(s, For)}.union(threads if together else ())
    written = {buffer for store in nest.stores(loop.body) for buffer in store.buffers}

    def varies(node: Expr) -> bool:
        if node.op != "load":
            return node in moving or node.op == "lane"
        buffer = node.value.buffer
        return buffer in written or buffer.memory is not MemoryType.global_

    start, stop = loop.start, loop.stop
    common = set.intersection(*(found for _, found in lasting))
    for condition in index.conjuncts(index.all_of(*common)):
        step = index.terms(condition.args[0]).get(loop.var, 0) if condition.op == "negative" else 0
        if step and (
            rest := _least(index.sub(condition.args[0], index.mul(loop.var, step)), varies)
        ):
            # The condition is step * var + rest < 0.
            if step > 0:
                stop = index.minimum(
                    stop, index.ceildiv(index.maximum(index.mul(rest, -1), 0), step)
                )
            else:
                start = index.maximum(
                    start, index.ceildiv(index.maximum(index.add(rest, 1), 0), -step)
                )
    return replace(loop, start=start, stop=stop)


def _least(x: Expr, varies: Callable[[Expr], bool]) -> Expr | None:
    """A lower bound of `x` that holds all through the loop, and can be computed before it."""
    parts: list[index.Index] = []
    for atom, coefficient in index.terms(x).items():
        term = index.mul(atom, coefficient)
        if not any(map(varies, postorder([atom]))):
            parts.append(term)
        elif abs(low := index.bounds(term)[0]) != float("inf"):
            parts.append(int(low))
        else:
            return None
    return index.add(*parts)
