"""The math as a kernel computes it, with inlined stages folded into their readers."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import lru_cache

from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.ir.rewrite import Rewriter, rebuild
from fuser_dsl.ir.schedule import Schedule

Site = tuple[int, tuple[Expr, ...]]  # a stage that has loops, and indices in terms of its axes


def computed(schedule: Schedule) -> Math:
    """The stages that have loops, reading only each other. Analyses work on this graph."""
    inlined = frozenset(n for n, placement in schedule.placements.items() if placement.inlined)
    return fold(schedule.math, inlined)


def written_out(math: Math, among: Container[int] | None = None) -> Math:
    """With all that is elementwise folded into its readers, or else all such `among` those."""
    chosen = (n for n, x in math.stages.items() if x.is_elementwise and n not in math.bases)
    return fold(math, frozenset(n for n in chosen if among is None or n in among))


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
    """`math` without the stages in `inlined`, which must be elementwise."""
    if not inlined:
        return math
    done: dict[Expr, Expr] = {}
    opened: dict[Expr, Expr] = {}

    def expand(value: Expr) -> Expr:
        """Goes from readers to producers, so that a stage is rewritten once for each place."""
        pending = [value]
        while pending:
            if (node := pending.pop()) in done:
                continue
            if node not in opened and node.op == "read" and node.value.stage in inlined:
                opened[node] = _element(math.stages[node.value.stage], node)
            parts = (opened[node],) if node in opened else node.args
            if waiting := [part for part in parts if part not in done]:
                pending += node, *waiting
            else:
                args = tuple(done[part] for part in parts)
                done[node] = args[0] if node in opened else rebuild(node, args)
        return done[value]

    stages = {n: stage for n, stage in math.stages.items() if n not in inlined}
    for number, stage in stages.items():
        if not inlined.isdisjoint(stage.producers):
            stages[number] = stage.evaluating(expand)
    return replace(math, stages=stages)


def _element(stage: Stage, read: Expr) -> Expr:
    """What `read` finds in `stage`, in terms of that stage's own producers."""
    condition, *indices = read.args
    value: Expr = stage.values[read.value.component]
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
