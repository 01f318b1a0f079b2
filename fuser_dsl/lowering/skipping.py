"""Bounds a loop of sums by their supports, if nothing else outlasts its turns."""

from __future__ import annotations

from dataclasses import replace

from fuser_dsl.analysis.ordering import Nest
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.lowering import bounds, nest
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.levels import level_of
from fuser_dsl.lowering.nest import Body, For, If


def skipping(frame: Frame, item: Nest, outer: Values, made: Body) -> Body:
    """`made` is that loop. A serial one loses turns at either end, and an unrolled one any."""
    context, depth = frame.context, item.depth
    loop = context.loops(item.members[0])[depth]
    variable = frame.variable(loop, depth)
    sums = [n for n in item.members if context.reduces(n, depth)]
    levels = {level_of(context, n) for n in sums}
    others = (n for n in item.members if n not in sums)
    is_loop = loop.kind in (ParallelType.serial, ParallelType.unroll) and variable is not index.ZERO
    if not (
        is_loop and sums and all(_ends_with_turn(context, n, depth, n in levels) for n in others)
    ):
        return made
    (statement,) = made
    assert isinstance(statement, For)
    needs, is_together = [], any(map(nest.is_collective, nest.walk(made)))
    for stage in sums:
        inner = [frame.variable(x, d) for d, x in enumerate(context.loops(stage)) if d > depth]
        point, _, _ = frame.evaluate(stage, (*outer, variable, *inner))
        moving = {*inner, *(frame.together if is_together else ())}

        def varies(node: Expr, moving: set[Expr] = moving) -> bool:
            return node in moving or (
                node.op == "load" and node.value.buffer not in frame.storage.inputs
            )

        support = index.conjuncts(point.at(context.stages[stage].support))
        needs.append({bounds.anywhere(condition, varies) for condition in support})
    common = set.intersection(*needs)
    if loop.kind is ParallelType.serial:
        return (bounds.within(statement, common, lambda node: node is variable),)
    if (
        is_together
        or len(sums) < len(item.members)
        or not any(find("load", condition) for condition in common)
    ):
        return made  # a mask of positions costs less than the branch would
    return (replace(statement, body=(If(index.all_of(*common), statement.body),)),)


def _ends_with_turn(context: Context, stage: int, depth: int, is_level: bool) -> bool:
    """A level does not, but stays as it is over a tile that is wholly masked."""
    is_inside = context.schedule.placements[stage].storage_position > depth
    is_carried = stage in context.math.scans and not is_level
    return is_inside and not is_carried and stage not in context.math.output_stages
