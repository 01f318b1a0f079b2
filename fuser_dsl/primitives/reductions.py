"""Primitives that change how reductions are carried out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis import masks
from fuser_dsl.analysis.inlining import written_out
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import find
from fuser_dsl.ir.math import Reduction, Stage
from fuser_dsl.ir.reducers import RESCALED, SUMS
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Placement, Schedule
from fuser_dsl.primitives.editing import (
    fresh_name,
    handing_over,
    loop_at,
    loops_of,
    next_number,
    plain_kind,
    with_stages,
)


def _reduction(schedule: Schedule, stage: int) -> Reduction:
    reduction = schedule.math.stages[stage].reduction
    if reduction is None:
        found = [other.name for other in schedule.math.stages.values() if other.reduction]
        raise ScheduleError(
            f"{schedule.name(stage)} is not a reduction. "
            + (f"The reductions are {', '.join(found)}." if found else "This fusion has none.")
        )
    return reduction


def rfactor(schedule: Schedule, stage: int, loops: Sequence[int]) -> Schedule:
    """A new producer reduces `loops`, and keeps the other reduction loops as axes of its own."""
    _reduction(schedule, stage)
    current = loops_of(schedule, stage)
    reducing = [d for d, loop in enumerate(current) if schedule.math.reduces(stage, loop.axis)]
    choices = ", ".join(f"{d} ({current[d].name!r})" for d in reducing)
    for depth in loops:
        if not schedule.math.reduces(stage, (loop := loop_at(schedule, stage, depth)).axis):
            raise ScheduleError(f"loop {loop.name!r} is not a reduction. Choose from {choices}.")
    if not set() < set(loops) < set(reducing):
        raise ScheduleError(
            f"rfactor takes some of the reduction loops, {choices}, and leaves at least one. "
            f"Split a loop first if there is only one."
        )
    group = next((group for group in schedule.groups if stage in group), (stage,))
    partials = []
    for member in sorted(group, key=lambda member: member == stage):
        partials.append(next_number(schedule))
        schedule = factor(schedule, member, loops)
    return replace(schedule, groups=(*schedule.groups, tuple(partials))) if group[1:] else schedule


def factor(schedule: Schedule, stage: int, chosen: Sequence[int]) -> Schedule:
    """Splits a reduction in two. The first, which is new, reduces the loops in `chosen`."""
    old, placement = schedule.math.stages[stage], schedule.placements[stage]
    reduction, number, loops = _reduction(schedule, stage), next_number(schedule), placement.loops
    reducing = [d for d, loop in enumerate(loops) if schedule.math.reduces(stage, loop.axis)]
    kept, folded = [d for d in reducing if d not in chosen], [d for d in reducing if d in chosen]

    # Each reduction loop becomes a root, from which the old reduction axes are put together.
    roots = {d: axes.root(len(old.axes) + n, loops[d].extent) for n, d in enumerate(kept + folded)}
    solved = axes.solve({loops[d].axis: root for d, root in roots.items()})
    rewrite = Rewriter({root: solved.get(root, index.ZERO) for root in reduction.axes})
    guard = index.all_of(rewrite(reduction.guard), axes.overhang(solved.values()))
    new_loops = [replace(loop, axis=roots.get(d, loop.axis)) for d, loop in enumerate(loops)]
    outer = [pair for pair in old.named_loops if pair[1] in old.axes]
    kept_roots = tuple(roots[d] for d in kept)

    partial = Stage(
        fresh_name(schedule, f"{old.name}.partial"),
        old.op,
        old.axes + kept_roots,
        tuple(value.dtype for value in old.values),
        rewrite.each(old.values),
        Reduction(
            reduction.reducer,
            tuple(roots[d] for d in folded),
            guard,
            True,
            rewrite(reduction.support),
        ),
        loops=(*outer, *((loops[d].name, roots[d]) for d in reducing)),
    )
    final = replace(
        old,
        values=tuple(
            scalar.read(Ref(number, component), dtype, partial.axes)
            for component, dtype in enumerate(partial.dtypes)
        ),
        reduction=Reduction(reduction.reducer, kept_roots, partial=reduction.partial),
        loops=(*outer, *((loops[d].name, roots[d]) for d in kept)),
    )
    remaining = tuple(
        replace(x, kind=plain_kind(x)) for d, x in enumerate(new_loops) if d not in folded
    )
    placements = {
        number: Placement(tuple(new_loops), max(placement.position, placement.computed_with)),
        stage: replace(placement, loops=remaining),
    }
    edited = with_stages(schedule, {stage: {number: partial, stage: final}}, placements)
    return handing_over(edited, stage, number)


def group_reductions(schedule: Schedule, stages: Sequence[int]) -> Schedule:
    if len(set(stages)) < max(2, len(stages)):
        raise ScheduleError("a group needs two or more reductions, each given once.")
    touching = [group for group in schedule.groups if set(group) & set(stages)]
    members = tuple(dict.fromkeys([*stages, *(n for group in touching for n in group)]))
    for stage in members:
        _reduction(schedule, stage)
        if needed := schedule.math.upstream([stage]) & set(members) - {stage}:
            raise ScheduleError(
                f"{schedule.name(stage)} depends on {schedule.name(min(needed))}, and only "
                f"independent reductions can be grouped."
            )
    others = (group for group in schedule.groups if group not in touching)
    return replace(schedule, groups=(*others, members))


def skip_masked(schedule: Schedule, stages: Sequence[int]) -> Schedule:
    """Notes in each sum where a mask of indices makes its terms zero."""
    math, edits = schedule.math, {}
    whole = written_out(math).stages
    for number in stages:
        reduction, stage = _reduction(schedule, number), math.stages[number]
        if reduction.reducer not in SUMS:
            raise ScheduleError(f"{stage.name} is not a sum. Call online on a maximum first.")
        term = whole[number].values[0]
        if reduction.reducer in RESCALED:  # where only the term is zero, the level may still rise
            levels = set(find("read", whole[number].values[1]))
            raised = [x for x in find("exp", term) if levels.intersection(find("read", x))]
            if not raised:
                raise ScheduleError(f"{stage.name} adds up partial sums. Skip their terms instead.")
            term = raised[0]
        masked = replace(reduction, support=masks.support(term))
        edits[number] = {number: replace(stage, reduction=masked)}
    return with_stages(schedule, edits, {})
