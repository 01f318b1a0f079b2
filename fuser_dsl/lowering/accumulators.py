"""The statements of a reduction: start its accumulators, add to them, and finish them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Reduction
from fuser_dsl.ir.problem import dense_strides
from fuser_dsl.ir.reducers import REDUCERS
from fuser_dsl.ir.schedule import BLOCK, MemoryType, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.indexing import Point
from fuser_dsl.lowering.nest import Allocate, Body, Buffer, Statement
from fuser_dsl.lowering.reductions import Partial, across_lanes, across_threads


class Accumulator:
    """One reduction's running values: a set for each element that is under way at once."""

    _buffers: tuple[Buffer, ...]

    def __init__(self, frame: Frame, stage: int, reduction: Reduction) -> None:
        self._frame, self._stage, self._reduction = frame, stage, reduction
        self._reducer, self._lanes = REDUCERS[reduction.reducer], frame.lanes(stage)
        context = self._context = frame.context
        loops = context.loops(stage)
        reducing = [depth for depth in range(len(loops)) if context.reduces(stage, depth)]
        self.depth = min(reducing, default=len(loops))  # it starts and finishes outside this loop
        self._covered = tuple(
            depth
            for depth in range(self.depth, len(loops))
            if loops[depth].kind not in (*context.hardware, ParallelType.vectorize)
            if depth not in reducing
        )
        extents = (context.extent(loops[depth].axis) for depth in self._covered)
        self._shape = [*extents, index.lift(self._lanes)]

    def start(self, outer: Values) -> Body:
        described = self._context.stages[self._stage]
        dtypes = tuple(value.dtype for value in described.values)
        name, size = f"{described.name}.running", index.mul(*self._shape)
        self._buffers = self._frame.storage.temporaries(name, dtypes, MemoryType.local, size)
        fill = self._partial(self._each_element(outer)).set(self._reducer.identity(dtypes))
        return (*map(Allocate, self._buffers), *self.over_elements(outer, (fill,)))

    def add(self, values: Values) -> Body:
        context, allocations = self._context, self._frame.storage.allocations
        point = Point(context, self._stage, values)
        terms = point.values(allocations)
        guard = index.all_of(
            point.guard(reduction=False),
            point.guard(reduction=True),
            point.at(self._reduction.guard),
            self._frame.owner(allocations[self._stage].memory, context.bound(self._stage)),
        )
        return (self._partial(values).absorb(terms, guard),)

    def finishing_steps(self, outer: Values) -> list[Body]:
        """For one element. Barriers may fall between the steps."""
        frame, context, stage = self._frame, self._context, self._stage
        values = self._each_element(outer)
        partial, kinds = self._partial(values), context.partitioned(stage)
        steps: list[Body] = []
        if frame.lanes(stage, reduction=True) > 1:
            folding, partial = across_lanes(partial)
            steps.append(folding)
        reduced = [kind in context.bound(stage) and kind not in kinds for kind in BLOCK]
        if any(reduced):
            wanted = frame.owner(frame.storage.allocations[stage].memory, kinds)
            steps += across_threads(partial, frame.threads, reduced, wanted, frame.storage)
        result = partial.values()
        result = result if self._reduction.partial else self._reducer.finish(result)
        return [*steps, frame.store(stage, Point(context, stage, values), result)]

    def elements(self, outer: Values) -> tuple[tuple[Expr, ParallelType], ...]:
        """The loops over the elements that are under way at once."""
        values, loops = self._each_element(outer), self._context.loops(self._stage)
        return tuple((values[depth], loops[depth].kind) for depth in self._covered)

    def over_elements(self, outer: Values, body: Body) -> Body:
        return self._frame.inside(self._stage, self._covered, self._each_element(outer), body)

    def _each_element(self, outer: Values) -> Values:
        """Values for all of the stage's loops, outside those that reduce."""
        inner = list(enumerate(self._context.loops(self._stage)))[len(outer) :]
        reduces, variable = self._context.reduces, self._frame.variable
        each = (index.ZERO if reduces(self._stage, d) else variable(x, d) for d, x in inner)
        return (*outer, *each)

    def _partial(self, values: Values) -> Partial:
        coordinates = [values[depth] for depth in self._covered]
        coordinates.append(nest.lane(self._lanes) if self._lanes > 1 else index.ZERO)
        offset = index.add(*map(index.mul, coordinates, dense_strides(self._shape)))
        return Partial(self._reducer, self._buffers, offset, self._lanes)


def finish(accumulators: Sequence[Accumulator], outer: Values) -> Body:
    """Reductions with the same loops finish step by step together, and so share barriers."""
    together: dict[object, list[Accumulator]] = {}
    for accumulator in accumulators:
        together.setdefault(accumulator.elements(outer), []).append(accumulator)
    statements: list[Statement] = []
    for group in together.values():
        rounds = zip_longest(*(each.finishing_steps(outer) for each in group), fillvalue=())
        body = tuple(statement for steps in rounds for step in steps for statement in step)
        statements += group[0].over_elements(outer, body)
    return tuple(statements)
