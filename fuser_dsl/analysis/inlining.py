"""The math as a kernel computes it, with inlined stages folded into their readers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.schedule import Schedule

Site = tuple[int, tuple[Expr, ...]]  # a stage that has loops, and indices in terms of its axes


def computed(schedule: Schedule) -> Math:
    """The stages that have loops, reading only each other. Analyses work on this graph."""
    inlined = frozenset(n for n, placement in schedule.placements.items() if placement.inlined)
    return fold(schedule.math, inlined)


def sites(math: Math, is_stored: Callable[[int, set[Site]], bool]) -> dict[int, set[Site]]:
    """Where each stage is read, consumers first, when all but the stored are inlined.

    `is_stored` is asked about each stage once it is known where that is read.
    """
    found: dict[int, set[Site]] = {number: set() for number in reversed(list(math.stages))}
    for number, places in found.items():
        stage = math.stages[number]
        for host, indices in [(number, stage.axes)] if is_stored(number, places) else places:
            moved = Rewriter(dict(zip(stage.axes, indices, strict=True)))
            for read in stage.reads:
                found[read.value.stage].add((host, moved.each(read.args[1:])))
    return found


@lru_cache(maxsize=32)
def fold(math: Math, inlined: frozenset[int]) -> Math:
    """`math` without the stages in `inlined`, which must not be reductions."""
    if not inlined:
        return math
    stages: dict[int, Stage] = {}

    def expand(node: Expr) -> Expr:
        if node.op != "read" or node.value.stage not in inlined:
            return node
        condition, *indices = node.args
        stage = stages[node.value.stage]
        value: Expr = stage.values[node.value.component]
        if condition is TRUE and tuple(indices) == stage.axes:
            return value

        # Splits and merges describe an axis of one extent. Of another, they are just arithmetic.
        given = dict(zip(stage.axes, indices, strict=True))
        resized = any(
            axes.is_axis(x) and axes.extent(x) is not axes.extent(r) for r, x in given.items()
        )

        def only_where_read(x: Expr) -> Expr:
            if x.op != "read":
                return axes.arithmetic(x) if resized else x
            return scalar.read(x.value, x.dtype, x.args[1:], index.all_of(x.args[0], condition))

        return Rewriter(given, only_where_read)(value)

    rewrite = Rewriter(rule=expand)
    for number, stage in math.stages.items():
        touched = not inlined.isdisjoint(stage.producers)
        stages[number] = replace(stage, values=rewrite.each(stage.values)) if touched else stage
    return replace(math, stages={n: stage for n, stage in stages.items() if n not in inlined})
