"""Which thread or iteration computes which element of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, product
from math import prod

from fuser_dsl.display.markup import INK, View, fill, paragraph, pre, span
from fuser_dsl.errors import InputError, ScheduleError
from fuser_dsl.ir import axes
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import BLOCK, GRID, Loop, Schedule

MOST_ELEMENTS = 4096


def element_map(
    schedule: Schedule, number: int, problem: Problem, depths: Sequence[int] | None = None
) -> View:
    """For each point of the stage, reduction axes included, the index of the loops at `depths`.

    They default to the loops bound to the grid and the block, or if there are none, to all.
    """
    stage, loops = schedule.math.stages[number], schedule.placements[number].loops
    if depths is None:
        chosen = [loop for loop in loops if loop.kind in GRID + BLOCK] or list(loops)
    else:
        chosen = [loops[depth] for depth in depths]
    for loop in chosen:
        if not set(axes.leaves(loop.axis)) <= set(stage.roots):
            raise ScheduleError(
                f"loop {loop.name!r} belongs to a consumer, and several of its iterations may "
                f"compute one element. Choose other loops, or map the consumer."
            )
    extents = {root: problem.value(axes.extent(root)) for root in stage.roots}
    if not 0 < (count := prod(extents.values())) <= MOST_ELEMENTS:
        raise InputError(
            f"{stage.name} has {count:,} elements to draw for these inputs, and a map takes from 1 "
            f"to {MOST_ELEMENTS:,}. Give it small inputs; meta tensors will do."
        )
    points = [dict(zip(extents, at, strict=True)) for at in product(*map(range, extents.values()))]
    cells = [_iteration(chosen, point, problem) for point in points]
    # Where every element has its own number, colour shows the runs of the innermost loop.
    distinct = len(set(cells)) == count and len(chosen) > 1
    run = problem.value(chosen[-1].extent) if distinct else 1
    columns = next((n for n in reversed(extents.values()) if n > 1), 1)
    rows = [cells[start : start + columns] for start in range(0, count, columns)]
    width = len(str(max(cells)))

    def text(row: Sequence[int]) -> str:
        return "".join(f" {cell:>{width}} " for cell in row)

    def html(row: Sequence[int]) -> str:
        runs = groupby(row, lambda cell: fill(cell // run))
        return "".join(span(text([*x]), f"color:{INK};background-color:{c}") for c, x in runs)

    title = f"{stage.name}, by iteration of {', '.join(map(_described, chosen)) or 'no loop'}"
    plain = "\n".join([title, *(text(row).rstrip() for row in rows)])
    return View._of(plain, paragraph(title) + pre("\n".join(map(html, rows))))


def _iteration(loops: Sequence[Loop], point: dict[Expr, int], problem: Problem) -> int:
    def at(axis: Expr) -> int:
        if axis.op == "join":
            return at(axis.args[0]) * problem.value(axis.args[3]) + at(axis.args[1])
        if axis.op in axes.PARTS:
            parts = divmod(at(axis.args[0]), problem.value(axes.part_extents(axis)[1]))
            return parts[axes.PARTS.index(axis.op)]
        return point[axis]

    iteration = 0
    for loop in loops:
        iteration = iteration * problem.value(loop.extent) + at(loop.axis)
    return iteration


def _described(loop: Loop) -> str:
    return loop.name + (f" ({loop.kind.name})" if loop.kind in GRID + BLOCK else "")
