"""Cuts loops down to the turns that count: of conditional reductions, windows and tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr, find, postorder
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.guards import guarded_writes
from fuser_dsl.lowering.nest import Allocate, Body, Buffer, For, If, Statement


def shortened(body: Body, threads: Sequence[Expr], sparse: Set[Buffer]) -> Body:
    """A turn is skipped if all that could outlast it is stores to `sparse`, each masked off."""

    def one(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.kind is ParallelType.serial:
            statement = _shortened(statement, threads, sparse)
        return nest.with_bodies(statement, lambda inner: tuple(map(one, inner)))

    return tuple(map(one, body)) if sparse else body


def without_idle_turns(body: Body, threads: Sequence[Expr]) -> Body:
    """Skips each turn of a loop over tiles in which the engines would work on no real element."""

    def one(statement: Statement) -> Statement:
        statement = nest.with_bodies(statement, lambda inner: tuple(map(one, inner)))
        is_serial = isinstance(statement, For) and statement.kind is ParallelType.serial
        if not (isinstance(statement, For) and is_serial and _loads_tiles_inside(statement)):
            return statement
        varies = _variation(statement, threads)
        needs = [
            {anywhere(condition, varies) for condition in found} for _, found in _lasting(statement)
        ]
        common = set.intersection(*needs) if needs else ()
        busy = index.all_of(*(x for x in common if not find("load", x)))
        known = Rewriter(dict.fromkeys(index.conjuncts(busy), TRUE))
        turn = If(busy, nest.rewritten(statement.body, known))
        return statement if busy is TRUE else replace(statement, body=(turn,))

    return tuple(map(one, body))


def _loads_tiles_inside(loop: For) -> bool:
    """Whether it lies around the loop of a ring, and is not that in which a tile's slots rotate."""
    stores = (s for s in nest.walk(loop.body) if isinstance(s, nest.BulkCopy) and s.stores)
    inner = (s for statement in loop.body for x in nest.bodies(statement) for s in nest.walk(x))
    rotates = any(loop.var in find("var", store.offset) for store in stores)
    return not rotates and any(isinstance(s, nest.Fill) for s in inner)


def anywhere(condition: Expr, varies: Callable[[Expr], bool]) -> Expr:
    """A condition that holds in a turn, if `condition` does at any point of it."""
    least = _least(condition.args[0], varies) if condition.op == "negative" else None
    return TRUE if least is None else index.negative(least)


def _lasting(loop: For) -> list[tuple[nest.Write, set[Expr]]]:
    """The writes that outlast a turn, each with its conditions."""
    own = {s.buffer for s in nest.walk(loop.body) if isinstance(s, Allocate)}
    return [(s, found) for s, found in guarded_writes(loop.body) if not own >= set(s.buffers)]


def _variation(loop: For, threads: Sequence[Expr]) -> Callable[[Expr], bool]:
    """Tells the nodes that may change within a turn, or between threads that must agree."""
    inside = list(nest.walk(loop.body))
    together = any(map(nest.is_collective, inside))
    moving = {s.var for s in inside if isinstance(s, For)}.union(threads if together else ())
    written = {buffer for write in nest.writes(loop.body) for buffer in write.buffers}

    def varies(node: Expr) -> bool:
        if node.op != "load":
            return node in moving or node.op == "lane"
        buffer = node.value.buffer
        return buffer in written or buffer.memory is not MemoryType.global_

    return varies


def _shortened(loop: For, threads: Sequence[Expr], sparse: Set[Buffer]) -> For:
    lasting, within_turn = _lasting(loop), _variation(loop, threads)
    if not lasting or not all(sparse >= set(write.buffers) for write, _ in lasting):
        return loop

    def varies(node: Expr) -> bool:
        return node is loop.var or within_turn(node)

    return within(loop, set.intersection(*(found for _, found in lasting)), varies)


def within(loop: For, conditions: Set[Expr], varies: Callable[[Expr], bool]) -> For:
    """The loop without the turns at either end in which some condition is sure to fail."""
    start, stop = loop.start, loop.stop
    for condition in index.conjuncts(index.all_of(*conditions)):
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
