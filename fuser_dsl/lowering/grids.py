"""Rewrites what crosses blocks as stages that do not, which then run in separate phases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis.scans import scanning
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Scan, Stage
from fuser_dsl.ir.problem import Target
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import BLOCK, GRID, Loop, ParallelType, Placement, Schedule
from fuser_dsl.primitives.editing import fresh_name, handing_over, next_number, with_stages
from fuser_dsl.primitives.reductions import factor

UNROLLED_TURNS = 8


def cut_grid_reductions(schedule: Schedule, target: Target) -> Schedule:
    """Rfactors each reduction across blocks, so that blocks write partial results."""
    partials = {}
    for stage, placement in list(schedule.placements.items()):
        loops = placement.loops
        reducing = [d for d, loop in enumerate(loops) if schedule.math.reduces(stage, loop.axis)]
        within = [d for d in reducing if loops[d].kind not in GRID]
        if len(within) == len(reducing):
            continue
        partials[stage] = next_number(schedule)
        schedule = factor(schedule, stage, within)
        rest = list(schedule.placements[stage].loops)
        across = [d for d, loop in enumerate(rest) if schedule.math.reduces(stage, loop.axis)]
        for depth in across:
            rest[depth] = replace(rest[depth], kind=ParallelType.serial)
        threads = next((loops[d] for d in within if loops[d].kind in BLOCK), None)
        if target.platform.has_threads and threads:
            rest[across[-1] : across[-1] + 1] = _shared_out(rest[across[-1]], threads)
        schedule = schedule.placed(stage, loops=tuple(rest))
    groups = [tuple(map(partials.__getitem__, g)) for g in schedule.groups if g[0] in partials]
    return replace(schedule, groups=(*schedule.groups, *groups))


def _shared_out(loop: Loop, threads: Loop) -> tuple[Loop, Loop]:
    """The threads that worked within a block also take turns at the blocks' partial results."""
    turns = index.ceildiv(loop.extent, threads.extent)
    outer, inner = axes.split(loop.axis, turns, threads.extent)
    few = index.constant(turns) in range(UNROLLED_TURNS + 1)
    kind = ParallelType.unroll if few else ParallelType.serial
    return Loop(outer, loop.name, kind), replace(threads, axis=inner)


def cut_grid_scans(schedule: Schedule, target: Target) -> Schedule:
    """A scan across blocks becomes a scan within each, a scan of their totals, and a fix-up."""
    for stage in list(schedule.math.scans):
        along, loops = scanning(schedule, stage), schedule.placements[stage].loops
        if along and loops[along[0]].kind in GRID:
            schedule = _in_three(schedule, stage, along, target)
    return schedule


def _in_three(schedule: Schedule, stage: int, along: Sequence[int], target: Target) -> Schedule:
    old, scan = schedule.math.stages[stage], schedule.math.scans[stage]
    loops, dtypes = schedule.placements[stage].loops, tuple(x.dtype for x in old.values)
    within, across = next_number(schedule), next_number(schedule) - 1

    def read(number: int, indices: Sequence[Expr], condition: Expr = TRUE) -> tuple[Expr, ...]:
        each = enumerate(dtypes)
        return tuple(
            scalar.read(Ref(number, k), dtype, (*indices,), condition) for k, dtype in each
        )

    def scanning_stage(
        name: str, roots: Sequence[Expr], values: tuple[Expr, ...], own: Scan
    ) -> Stage:
        name = fresh_name(schedule, f"{old.name}.{name}")
        return Stage(name, old.op, (*others, *roots), dtypes, values, scan=own)

    # Each loop along the axis becomes an axis of its own, in the place of the one that it was.
    others = [axes.root(root.value, 1) if root in scan.axes else root for root in old.axes]
    indices = [index.ZERO if root in scan.axes else root for root in old.axes]
    roots = {d: axes.root(len(old.axes) + n, loops[d].extent) for n, d in enumerate(along)}
    block, *rest = roots.values()
    solved = axes.solve({loops[depth].axis: root for depth, root in roots.items()})
    values = Rewriter({root: solved[root] for root in scan.axes}).each(old.values)
    inner = replace(scan, axes=tuple(rest), guard=axes.overhang(solved.values()))
    local = scanning_stage("local", [block, *rest], values, inner)
    ends = [index.sub(axes.extent(root), 1) for root in rest]
    totals = scanning_stage(
        "totals", [block], read(within, [*indices, block, *ends]), replace(scan, axes=(block,))
    )

    pieces = [loops[depth].axis for depth in along]
    follows = index.less(0, pieces[0])
    earlier = read(across, [*indices, index.sub(pieces[0], 1)], follows)
    before = [scalar.where(follows, *pair) for pair in zip(earlier, scan.identity, strict=True)]
    fixed = scan.combine(before, read(within, [*indices, *pieces]))
    result = replace(old, values=fixed[: len(old.dtypes)], scan=None)

    turns: tuple[Loop, ...] = (Loop(block, loops[along[0]].name),)
    threads = next((loops[depth] for depth in along if loops[depth].kind in BLOCK), None)
    if threads and target.platform.has_threads:
        turns = _shared_out(turns[0], threads)
    placements = {
        within: Placement(
            tuple(replace(x, axis=roots.get(d, x.axis)) for d, x in enumerate(loops))
        ),
        across: Placement((*(x for d, x in enumerate(loops) if d not in along), *turns)),
    }
    edited = with_stages(
        schedule, {stage: {within: local, across: totals, stage: result}}, placements
    )
    return handing_over(edited, stage, within)
