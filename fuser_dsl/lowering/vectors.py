"""Decides which accesses of vectorized statements are wide. The rest go lane by lane."""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Target
from fuser_dsl.ir.rewrite import Rewriter, substitute
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import Body, Buffer, If, Statement, Store

ASYNCHRONOUS_BYTES = (4, 8, 16)


def widen(body: Body, target: Target) -> Body:
    def one(statement: Statement) -> Statement:
        if not isinstance(statement, Store):
            return nest.with_bodies(statement, lambda inner: widen(inner, target))
        if interior := _away_from_edges(statement):
            return If(interior[0], (either(interior[1]),), (either(statement),))
        return either(statement)

    def either(store: Store) -> Statement:
        ragged = not target.platform.has_vector_registers and nest.varies_by_lane(store.guard)
        return _whole_or_ragged(store, target) if ragged else _widened(store, target)

    return tuple(map(one, body))


def _away_from_edges(store: Store) -> tuple[Expr, Store] | None:
    """The condition that no lane's index is clamped, and the store without those clamps."""
    lane, conditions = nest.lane(store.lanes), []

    def unclamped(x: Expr) -> Expr:
        if x.op not in ("least", "greatest"):
            return x
        for moving, edge in (x.args, x.args[::-1]):
            base, step = nest.steady(moving, lane)
            if (
                base is not None
                and step == 1
                and not find("load", x)
                and nest.steady(edge, lane)[1] < 1
            ):
                small, large = (moving, edge) if x.op == "least" else (edge, moving)
                conditions.extend(_in_every_lane(index.less(small, index.add(large, 1)), lane))
                return moving
        return x

    values = Rewriter(rule=unclamped).each(store.values) if store.lanes > 1 else store.values
    return (index.all_of(*conditions), replace(store, values=values)) if conditions else None


def _whole_or_ragged(store: Store, target: Target) -> Statement:
    """Without masked accesses, a vector is wide only if all its lanes are."""
    lane = nest.lane(store.lanes)
    each = [c for part in index.conjuncts(store.guard) for c in _in_every_lane(part, lane)]
    wide = _widened(replace(store, guard=TRUE), target)
    narrow = replace(store, asynchronous=False, streaming=False)
    loads = find("load", *wide.values)
    if wide.width == 1 and all(load.value.width == 1 for load in loads):
        return narrow
    return If(index.all_of(*each), (wide,), (narrow,))


def _in_every_lane(condition: Expr, lane: Expr) -> list[Expr]:
    """Conditions that say that `condition` holds in all lanes. If it is linear, the ends decide."""
    count = lane.args[0].value
    linear = condition.op == "negative" and nest.steady(condition.args[0], lane)[0] is not None
    rising = linear and index.terms(condition.args[0]).get(lane, 0) > 0
    numbers = [count - 1 if rising else 0] if linear else range(count)
    return [substitute(condition, {lane: index.lift(number)}) for number in numbers]


def _can_stream(store: Store, width: int) -> bool:
    base, _ = nest.steady(store.offset, nest.lane(store.lanes))
    if base is None or store.guard is not TRUE or width & (width - 1):
        return False
    elements = gcd(width, index.alignment(base))
    starts = (gcd(elements * x.dtype.itemsize, x.alignment) for x in store.buffers)
    return all(start % MAX_ALIGNMENT == 0 for start in starts)


def _widened(store: Store, target: Target) -> Store:
    lane, platform = nest.lane(store.lanes), target.platform

    def width(buffer: Buffer, offset: Expr) -> int:
        base, step = nest.steady(offset, lane)
        if base is None or step != 1:
            return 1
        if platform.has_vector_registers:
            return store.lanes
        if buffer.memory is MemoryType.local and buffer.dtype.itemsize >= 4:
            return 1  # registers gain only by keeping narrow elements packed
        aligned = min(buffer.alignment, target.vector_bytes) // buffer.dtype.itemsize
        return gcd(store.lanes, max(1, aligned), index.alignment(base))

    def widened(x: Expr) -> Expr:
        if x.op != "load" or (not platform.has_vector_registers and nest.varies_by_lane(x.args[0])):
            return x
        condition, offset = x.args
        return nest.load(x.value.buffer, offset, condition, width(x.value.buffer, offset))

    values = Rewriter(rule=widened).each(store.values) if store.lanes > 1 else store.values
    own = min(width(buffer, store.offset) for buffer in store.buffers)
    streaming = store.streaming and platform.has_streaming_stores and _can_stream(store, own)
    store = replace(store, streaming=streaming)
    if not store.asynchronous:
        return replace(store, values=values, width=own)
    # An asynchronous copy reads and writes with one width, and only some widths exist.
    both = min(own, *(value.value.width for value in values))
    if any(both * buffer.dtype.itemsize not in ASYNCHRONOUS_BYTES for buffer in store.buffers):
        return replace(store, values=values, width=own, asynchronous=False)
    copies = tuple(nest.load(v.value.buffer, v.args[1], v.args[0], both) for v in values)
    return replace(store, values=copies, width=both)
