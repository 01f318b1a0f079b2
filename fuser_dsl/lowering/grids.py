"""Rewrites what crosses blocks as stages that do not, which then run in separate phases."""

from __future__ import annotations

from dataclasses import replace

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.problem import Target
from fuser_dsl.ir.schedule import BLOCK, GRID, Loop, ParallelType, Schedule
from fuser_dsl.primitives.editing import next_number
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
    """The threads that reduced within a block also take turns at the blocks' partial results."""
    turns = index.ceildiv(loop.extent, threads.extent)
    outer, inner = axes.split(loop.axis, turns, threads.extent)
    few = index.constant(turns) in range(UNROLLED_TURNS + 1)
    kind = ParallelType.unroll if few else ParallelType.serial
    return Loop(outer, loop.name, kind), replace(threads, axis=inner)
