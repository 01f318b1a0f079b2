"""Primitives that change how reductions are carried out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis.inlining import computed, fold
from fuser_dsl.analysis.ordering import ties
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Math, Reduction, Stage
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
        Reduction(reduction.reducer, tuple(roots[d] for d in folded), guard, partial=True),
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


def online(schedule: Schedule, maximum: int, total: int) -> Schedule:
    """`total` keeps a running maximum beside its sum, and `maximum` becomes a copy of that."""
    math = schedule.math
    top, sum_ = math.stages[maximum], math.stages[total]
    element = online_element(math, maximum, total)
    if element is None:
        raise ScheduleError(
            f"{top.name} and {sum_.name} must be max(x) and sum(exp(x - {top.name})), over the "
            f"same axes of the same floating-point x, with neither rfactored yet."
        )
    involved = math.downstream([maximum]) & math.upstream([total])
    for tie in ties(computed(schedule), schedule):
        for number in involved.intersection(tie[:2]):
            raise ScheduleError(
                f"{schedule.name(number)} already shares loops. Call online before compute_at, "
                f"inlining and grouping."
            )
    assert sum_.reduction is not None
    both = replace(
        sum_,
        dtypes=(*sum_.dtypes, element.dtype),
        values=(scalar.const(1, element.dtype), element),
        reduction=replace(sum_.reduction, reducer="online"),
    )
    # Up to axes of extent 1, the two have the same shape.
    real = iter(axis for axis in top.axes if axes.extent(axis) is not index.ONE)
    indices = tuple(index.ZERO if size is index.ONE else next(real) for size in sum_.shape)
    value = scalar.cast(scalar.read(Ref(total, 1), element.dtype, indices), top.dtypes[0])
    loops = tuple(pair for pair in top.named_loops if pair[1] in top.axes)
    copy = replace(top, op="set", values=(value,), reduction=None, loops=loops)
    unscheduled = replace(Placement.initial(copy), memory=schedule.placements[maximum].memory)
    edits: dict[int, dict[int, Stage]] = {maximum: {total: both, maximum: copy}, total: {}}
    edited = with_stages(schedule, edits, {maximum: unscheduled})
    # The exponentials go too, unless something else needs them.
    stages = dict(edited.math.stages)
    for number in reversed(list(stages)):
        read = any(reader in stages for reader in edited.math.consumers[number])
        if number in involved - {maximum, total} - math.output_stages and not read:
            del stages[number]
    placements = {n: p for n, p in edited.placements.items() if n in stages}
    return replace(edited, math=replace(edited.math, stages=stages), placements=placements)


def online_element(math: Math, maximum: int, total: int) -> Expr | None:
    """x on the axes of `total`, if the two stages are max(x) and sum(exp(x - max(x)))."""
    top, sum_ = math.stages[maximum], math.stages[total]
    reducers = [
        s.reduction and not s.reduction.partial and s.reduction.reducer for s in (top, sum_)
    ]
    if reducers != ["max", "sum"] or not top.dtypes[0].is_float:
        return None
    if top.guard is not TRUE or sum_.guard is not TRUE:
        return None

    def real(roots: tuple[Expr, ...]) -> list[Expr]:
        return [root for root in roots if axes.extent(root) is not index.ONE]

    mine, theirs = real(top.axes) + real(top.reduced), real(sum_.axes) + real(sum_.reduced)
    if list(map(axes.extent, mine)) != list(map(axes.extent, theirs)):
        return None
    units = {root: index.ZERO for root in top.roots if root not in mine}
    translate = Rewriter(units | dict(zip(mine, theirs, strict=True)))
    flatten = Rewriter({root: index.ZERO for root in sum_.roots if root not in theirs})

    # Compare the two with all that is elementwise written out.
    elementwise = {n for n, s in math.stages.items() if s.is_elementwise} - math.bases.keys()
    whole = fold(math, frozenset(elementwise)).stages
    peak = scalar.read(Ref(maximum), top.dtypes[0], translate.each(top.axes))
    x = translate(whole[maximum].values[0])
    expected = scalar.apply("exp", scalar.apply("sub", x, scalar.cast(peak, x.dtype)))
    exact = x.dtype in (DataType.Float, DataType.Double)
    same = exact and len(real(top.axes)) == len(real(sum_.axes))
    return (
        translate(top.values[0]) if same and flatten(whole[total].values[0]) is expected else None
    )
