"""Bounds a loop of sums by their supports, if nothing else outlasts its turns."""

from __future__ import annotations

from fuser_dsl.analysis.ordering import Nest
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.lowering import bounds
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.levels import level_of
from fuser_dsl.lowering.nest import Body, For


def skipping(frame: Frame, item: Nest, outer: Values, made: Body) -> Body:
    """`made` is that loop. Turns are left out at either end, and by the whole block."""
    context, depth = frame.context, item.depth
    loop = context.loops(item.members[0])[depth]
    variable = frame.variable(loop, depth)
    sums = [n for n in item.members if context.reduces(n, depth)]
    levels = {level_of(context, n) for n in sums}
    others = (n for n in item.members if n not in sums)
    is_loop = loop.kind is ParallelType.serial and variable is not index.ZERO
    if not (
        is_loop and sums and all(_ends_with_turn(context, n, depth, n in levels) for n in others)
    ):
        return made
    (statement,) = made
    assert isinstance(statement, For)
    needs = []
    for stage in sums:
        inner = [frame.variable(x, d) for d, x in enumerate(context.loops(stage)) if d > depth]
        point, _, _ = frame.evaluate(stage, (*outer, variable, *inner))
        moving = {*inner, *frame.threads}

        def varies(node: Expr, moving: set[Expr] = moving) -> bool:
            return node in moving or (
                node.op == "load" and node.value.buffer not in frame.storage.inputs
            )

        support = index.conjuncts(point.at(context.stages[stage].support))
        needs.append({bounds.anywhere(condition, varies) for condition in support})
    return (bounds.within(statement, set.intersection(*needs), lambda node: node is variable),)


def _ends_with_turn(context: Context, stage: int, depth: int, is_level: bool) -> bool:
    """A level does not, but stays as it is over a tile that is wholly masked."""
    is_inside = context.schedule.placements[stage].storage_position > depth
    is_carried = stage in context.math.scans and not is_level
    return is_inside and not is_carried and stage not in context.math.output_stages
