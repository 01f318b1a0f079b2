"""One stage at one point of its loops: its indices, its guards, and the loads that it makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from fuser_dsl.analysis.axis_maps import index_map
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.storage import Allocation


class Point:
    """The stage's axes, given a value for each of its loops."""

    def __init__(self, context: Context, stage: int, values: Sequence[Expr]) -> None:
        self._context, self._stage = context, stage
        self._loops = context.schedule.placements[stage].axes
        sizes = context.problem.compiled_sizes
        arithmetic = Rewriter(sizes, axes.arithmetic)
        down = axes.solve(dict(zip(self._loops, values, strict=True)))
        known = dict.fromkeys(context.stages[stage].roots, index.ZERO)
        known |= {axis: arithmetic(value) for axis, value in down.items()}
        self.at = Rewriter({**sizes, **known}, axes.arithmetic)  # evaluates any term of the stage

    def guard(self, reduction: bool) -> Expr:
        """Whether the point is a real one, along either the reduction axes or the others.

        Each loop and each axis that was split has its own bound. That of an outer part is implied
        by that of its whole.
        """
        context = self._context
        loops = [x for x in self._loops if context.math.reduces(self._stage, x) == reduction]
        split = [axis.args[0] for axis in axes.lineage(loops) if axis.op == "outer"]
        bounded = (axis for axis in (*loops, *split) if axis.op != "outer")
        inside = TRUE if reduction else self.at(context.wanted.get(self._stage, TRUE))
        return index.all_of(inside, *(index.less(self.at(x), context.extent(x)) for x in bounded))

    def is_in_row(self, reduction: bool) -> Expr:
        """Whether it is outside the overhang of a skewed axis, if that is of the kind asked for."""
        overhang = self._context.overhangs.get(self._stage)
        return self.at(overhang.real) if overhang and overhang.is_reduced == reduction else TRUE

    def is_first_copy(self) -> Expr:
        """Whether every phantom index is zero."""
        return index.all_of(
            *(index.less(self.at(x), 1) for x in self._context.phantoms(self._stage))
        )

    def load(self, allocations: Mapping[int, Allocation], taking_part: Expr = TRUE) -> None:
        """Has `at` turn each of the stage's reads into a load from its producer's storage.

        A read in the stage's own guard has nothing around it to keep it in range, so it is masked,
        and gives zero where it is.
        """
        stage = self._context.stages[self._stage]
        unguarded = set(find("read", stage.guard, stage.support))
        for read in stage.reads:  # a read that indexes another comes before it
            if stage.update and read is stage.update.base:
                continue
            allocation = allocations[read.value.stage]
            offset = allocation.offset(self.through(read))
            buffer, condition = allocation.buffers[read.value.component], self.at(read.args[0])
            if read in unguarded:
                condition = index.all_of(condition, self._can_read(read, taking_part))
            value = nest.load(buffer, offset, condition)
            if read in unguarded:
                value = scalar.where(condition, value, scalar.const(0, value.dtype))
            self.at.define(read, value)

    def through(self, read: Expr) -> Callable[[Expr], Expr]:
        """Evaluates any term of the producer, at the element that `read` means."""
        context, producer = self._context, read.value.stage
        loops = context.schedule.placements[producer].axes if producer in context.stages else ()
        seen = index_map(context.math.stages[producer].axes, loops, read, self._loops)
        return lambda axis: self.at(seen(axis))

    def _can_read(self, read: Expr, taking_part: Expr) -> Expr:
        """An input may be read wherever it has elements, which says least about the loops."""
        source = self._context.math.stages[read.value.stage]
        if not source.is_input:
            return index.all_of(taking_part, self.guard(False), self.guard(True))
        places = zip(
            self.at.each(read.args[1:]), self._context.size.each(source.shape), strict=True
        )
        return index.all_of(*(index.within(*place) for place in places))
