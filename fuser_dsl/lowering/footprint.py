"""Which axes a stage's storage covers in each kind of memory, and in what order."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dsl.analysis import domains
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import BLOCK, MemoryType, ParallelType
from fuser_dsl.lowering.context import Context


def footprint(context: Context, stage: int, memory: MemoryType) -> tuple[Expr, ...]:
    """The axes of the storage, outermost first.

    Local storage covers the loops inside its position that one thread runs, and the lanes. Shared
    storage adds the threads, and global storage covers everything.
    """
    placement, position = context.schedule.placements[stage], context.position(stage)
    covered, lanes = [], []
    for depth, loop in enumerate(placement.loops):
        if context.reduces(stage, depth):
            continue
        if loop.kind is ParallelType.vectorize:
            lanes.append(loop.axis)
        elif memory is MemoryType.global_:
            covered.append(loop.axis)
        elif loop.kind in context.hardware:
            covered += [loop.axis] if memory is MemoryType.shared and loop.kind in BLOCK else []
        elif depth >= position:
            covered.append(loop.axis)
    if memory is MemoryType.local and not (placement.allocation or stage in context.slides):
        return (*covered, *lanes)  # laid out as it is written, so that registers can hold it
    reduction = context.stages[stage].reduction
    tile = domains.untransformed(covered + lanes, placement.allocation)
    if reduction and reduction.partial and not placement.allocation:
        # What the innermost loop runs over goes last.
        return tuple(sorted(tile, key=lambda axis: -_rank(axis, placement.axes[::-1])[0]))
    return tuple(sorted(tile, key=lambda axis: _rank(axis, placement.allocation)))


def elements(context: Context, covered: Sequence[Expr]) -> Expr:
    return index.mul(*map(context.extent, covered))


def _rank(axis: Expr, order: Sequence[Expr]) -> tuple[int, ...]:
    """Follows `order` where it speaks of the axis, and otherwise the tensor's own axes."""
    related = (
        n for n, x in enumerate(order) if axis in axes.lineage([x]) or x in axes.lineage([axis])
    )
    leaf = axes.leaves(axis)[0]
    return next(related, -1), leaf.op == "root", leaf.value, *domains.significance(axis)
