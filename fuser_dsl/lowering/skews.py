"""Starts the vectors of each row at an aligned address, where the rows themselves do not.

The loops along a row then cover a window, which begins a few elements before the row does:

    for i in range(width + 7):
        column = i - start_of_row % 8

Stages that follow one another have the same window, so each thread still reads what it wrote. They
compute all of it, with no branch, from the ends of the rows on either side. Only a reduction along
the row and the store of an output leave those places out.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from fuser_dsl.analysis.axis_maps import refitted, same_loop
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.ordering import loop_tree, nests
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.problem import Problem, dense_strides, span
from fuser_dsl.ir.rewrite import Rewriter, substitute
from fuser_dsl.ir.schedule import ParallelType, Placement, Schedule


class Overhang(NamedTuple):
    """What a stage's window has more than its tensor."""

    real: Expr  # whether a place in the window is in the row
    indices: tuple[Expr, ...]  # and then, of the element that it is
    is_reduced: bool  # the window is along an axis that the stage reduces


class Skew(NamedTuple):
    root: Expr  # along the row
    lanes: int
    start: Expr  # the offset in memory of the row's first element, in terms of the other roots

    @property
    def shift(self) -> Expr:
        return index.mod(self.start, self.lanes)

    @property
    def window(self) -> Expr:
        """The root that takes the place of `root`."""
        vectors = index.ceildiv(index.add(axes.extent(self.root), self.lanes - 1), self.lanes)
        return axes.root(self.root.value, index.mul(vectors, self.lanes))

    @property
    def column(self) -> Expr:
        return index.sub(self.window, self.shift)

    @property
    def real(self) -> Expr:
        return index.within(self.column, axes.extent(self.root))


def skewed(schedule: Schedule, problem: Problem) -> tuple[Schedule, dict[int, Overhang]]:
    """The schedule with windows, and the stages that have them, unless that would part two stages.

    Nor is a kernel skewed that may write over an input, since it reads past a row's ends.
    """
    skewer = _Skewer(schedule, problem)
    if problem.overwrites or not skewer.skews:
        return schedule, {}
    math = skewer.math
    stages = {number: skewer.stage(number) for number in math.stages}
    placements = {number: skewer.placement(number) for number in math.stages}
    result = replace(schedule, math=replace(math, stages=stages), placements=placements)
    if not _stays_in_step(schedule, result):
        return schedule, {}
    return result, {number: skewer.overhang(number) for number in skewer.skews}


class _Skewer:
    def __init__(self, schedule: Schedule, problem: Problem) -> None:
        self.math, self._placements = computed(schedule), schedule.placements
        self._problem = problem
        self.skews: dict[int, Skew] = {}
        for number in self.math.stages:
            if skew := self._skew(number):
                self.skews[number] = skew

    def stage(self, number: int) -> Stage:
        stage, skew = self.math.stages[number], self.skews.get(number)
        moved = {skew.root: skew.column} if skew else {}
        stage = stage.evaluating(Rewriter(moved, partial(self._read, skew)))
        return stage.over(Rewriter({skew.root: skew.window})) if skew else stage

    def _read(self, skew: Skew | None, x: Expr) -> Expr:
        """A read by a stage with this skew. Past the ends of a row, it is in range or not made."""
        if x.op != "read":
            return x
        number, (condition, *indices) = x.value.stage, x.args
        if (theirs := self.skews.get(number)) and theirs.root in self.math.stages[number].axes:
            place = theirs.root.value
            indices[place] = index.add(indices[place], self._seen(x, theirs.shift))
        if skew and (moving := [i for i in indices if skew.window in find("root", i)]):
            if moving == [skew.column] and (room := self._room(skew, x)):
                indices[indices.index(skew.column)] = index.minimum(skew.column, room)
            elif moving != [skew.window] or not self._stores(
                number, indices.index(skew.window), skew
            ):
                condition = index.all_of(condition, skew.real)
        return Expr("read", x.dtype, (condition, *indices), x.value)

    def _stores(self, number: int, place: int, skew: Skew) -> bool:
        """Whether a stage stores a whole window like this one, along its axis at `place`."""
        theirs = self.skews.get(number)
        if not theirs or theirs.root.value != place or number in self.math.output_stages:
            return False
        return axes.extent(theirs.window) is axes.extent(skew.window)

    def _room(self, skew: Skew, read: Expr) -> Expr | None:
        """The last column that is in memory, if `read` takes aligned vectors of an input."""
        source = self.math.stages[read.value.stage]
        if not source.is_input or read.args[0] is not TRUE:
            return None
        start = index.sub(self._address(read), self._plain(skew.column))
        if index.mod(start, skew.lanes) is not skew.shift or skew.window in find("root", start):
            return None
        size = span(source.shape, self._problem.compiled_strides(read.value.stage))
        return index.sub(size, index.add(start, 1))

    def placement(self, number: int) -> Placement:
        placement = self._placements[number]
        if not (skew := self.skews.get(number)):
            return placement
        loops = (replace(x, axis=refitted(x.axis, skew.root, skew.window)) for x in placement.loops)
        allocation = (refitted(axis, skew.root, skew.window) for axis in placement.allocation)
        return replace(placement, loops=tuple(loops), allocation=tuple(allocation))

    def overhang(self, number: int) -> Overhang:
        stage, skew = self.math.stages[number], self.skews[number]
        width = axes.extent(skew.root)
        column = axes.join(index.ZERO, skew.column, index.ONE, width, width)  # it has an extent
        indices = tuple(column if root is skew.root else root for root in stage.axes)
        return Overhang(skew.real, indices, skew.root in stage.reduced)

    def _skew(self, number: int) -> Skew | None:
        """For a stage with vectors along a root, what aligns the access that has most rows."""
        stage, loops = self.math.stages[number], self._placements[number].loops
        vector = next((x for x in loops if x.kind is ParallelType.vectorize), None)
        if not vector or vector.axis.op != "inner" or not (stage.is_elementwise or stage.reduction):
            return None
        root, lanes = vector.axis.args[0], index.constant(vector.extent)
        if root not in stage.roots or not lanes or not self._problem.value(axes.extent(root)):
            return None
        starts = (index.sub(offset, root) for offset in self._offsets(number))
        rows = (x for x in starts if root not in find("root", x) and not find("read", x))
        skew = Skew(root, lanes, max(rows, key=lambda x: len(find("root", x)), default=index.ZERO))
        # An element that is being summed cannot move to another place in the window.
        steady = stage.roots if root in stage.reduced else stage.axes
        is_steady = set(find("root", skew.shift)) <= set(steady)
        return skew if is_steady and skew.shift is not index.ZERO else None

    def _offsets(self, number: int) -> Iterator[Expr]:
        """The addresses of what a stage reads through skewed stages, reads itself, and writes."""
        stage = self.math.stages[number]
        for read in stage.reads:
            skew = self.skews.get(read.value.stage)
            if skew and skew.root in self.math.stages[read.value.stage].axes:
                yield self._seen(read, index.add(skew.start, skew.root))
        for read in stage.reads:
            if self.math.stages[read.value.stage].is_input:
                yield self._address(read)
        if number in self.math.output_stages:
            strides = dense_strides(stage.shape, stage.layout)
            yield self._plain(index.add(*map(index.mul, stage.axes, strides)))

    def _address(self, read: Expr) -> Expr:
        strides = self._problem.compiled_strides(read.value.stage)
        return self._plain(index.add(*map(index.mul, read.args[1:], strides)))

    def _is_one(self, root: Expr) -> bool:
        return substitute(axes.extent(root), self._problem.compiled_sizes) is index.ONE

    def _seen(self, read: Expr, x: Expr) -> Expr:
        """An index over the producer's axes, at the element that `read` means."""
        given = zip(self.math.stages[read.value.stage].axes, read.args[1:], strict=True)
        return self._plain(substitute(x, dict(given)))

    def _plain(self, x: Expr) -> Expr:
        """As arithmetic on the roots, with the sizes that the kernel is compiled for."""
        roots = {root: index.ZERO if self._is_one(root) else root for root in find("root", x)}
        return Rewriter({**self._problem.compiled_sizes, **roots}, axes.arithmetic)(x)


def _stays_in_step(before: Schedule, after: Schedule) -> bool:
    """Whether shared loops still have one extent, and readers still follow their producers."""
    for nest in nests(loop_tree(before)):
        if len({after.placements[member].loops[nest.depth].extent for member in nest.members}) > 1:
            return False
    return set(_followed(before)) <= set(_followed(after))


def _followed(schedule: Schedule) -> Iterator[tuple[int, int, int, int]]:
    """Each producer and loop, with each consumer and loop that reads just what that one makes."""
    math = computed(schedule)
    for producer, stage in math.stages.items():
        for consumer in () if stage.is_input else math.consumers[producer]:
            mine, theirs = (schedule.placements[n].axes for n in (producer, consumer))
            for a, b in product(range(len(mine)), range(len(theirs))):
                if same_loop(math, producer, mine, a, consumer, theirs, b):
                    yield producer, a, consumer, b
