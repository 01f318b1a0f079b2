"""Rescales an online sum once a tile, so that within the tile it is a plain sum."""

from __future__ import annotations

from math import inf

from fuser_dsl.analysis.scans import scanning
from fuser_dsl.ir import axes, scalar
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.reducers import REDUCERS, RESCALED
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.indexing import Point
from fuser_dsl.lowering.nest import Body
from fuser_dsl.lowering.registers import Registers


class Level:
    """What a sum is relative to so far: one for each row, however many sums that has."""

    def __init__(self, frame: Frame, stage: int, depth: int) -> None:
        self._frame, self._stage, context = frame, stage, frame.context
        total = context.stages[stage]
        rows = set(find("root", total.values[1])) - set(total.reduced)
        loops = list(enumerate(context.loops(stage)))[depth + 1 :]
        depths = [d for d, loop in loops if rows.intersection(axes.leaves(loop.axis))]
        kinds = (context.loops(stage)[d].kind for d in (*range(depth), *depths))
        is_by_lane = ParallelType.vectorize in kinds
        lanes = frame.lanes(stage) if is_by_lane else 1
        self._held, self._scale = (
            Registers(frame, stage, REDUCERS["max"], depths, lanes) for _ in range(2)
        )

    @staticmethod
    def of(frame: Frame, stage: int, depth: int) -> Level | None:
        """It needs a level that is made in the sum's outermost loop, and so only rises there."""
        context, described = frame.context, frame.context.stages[stage]
        if not described.reduction or described.reduction.reducer not in RESCALED:
            return None
        level = level_of(context, stage)
        if level is None or scanning(context.schedule, level) != [depth]:
            return None
        placement = context.schedule.placements[level]
        is_in_step = placement.position == depth + 1 and not placement.computed_with
        is_serial = placement.loops[depth].kind is ParallelType.serial
        return Level(frame, stage, depth) if is_in_step and is_serial else None

    def start(self, values: Values) -> Body:
        allocations = self._held.allocate("level", slice(1, 2))
        held = self._held.at(values)
        fill = held.set((scalar.const(-inf, held.buffers[0].dtype),))
        return (*allocations, *self._held.each(values, (fill,)))

    def rise(self, values: Values) -> Body:
        """Moves on to this tile's level, and notes by how much the sums must shrink."""
        allocations = self._scale.allocate("scale", slice(1, 2))
        point, (_, new), _ = self._frame.evaluate(self._stage, values)
        held, scale = self._held.at(values), self._scale.at(values)
        real = self._real(point)
        shrinking = scalar.apply("exp", scalar.apply("sub", *held.values(), new))
        unchanged = scale.set((scalar.const(1, new.dtype),))
        steps = scale.set((shrinking,), real), held.set((new,), real)
        return (*allocations, *self._held.each(values, (unchanged,) * (real is not TRUE) + steps))

    def scale(self, values: Values) -> Expr:
        return self._scale.at(values).values()[0]

    def value(self, values: Values) -> Expr:
        return self._held.at(values).values()[0]

    def _real(self, point: Point) -> Expr:
        """Whether the row and the tile exist, and so have a level."""
        context, stage = self._frame.context, self._stage
        read = context.stages[stage].values[1]
        loops = context.schedule.placements[read.value.stage].axes
        return Point(context, read.value.stage, tuple(map(point.through(read), loops))).guard(False)


def level_of(context: Context, stage: int) -> int | None:
    """The scan that a rescaled sum's terms are relative to, if it reads that as it is."""
    level = context.stages[stage].values[-1]
    is_scan = level.op == "read" and level.value.stage in context.math.scans
    return level.value.stage if is_scan and context.stages[stage].values[1:] else None
