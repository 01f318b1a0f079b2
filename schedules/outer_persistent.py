"""Reductions across the contiguous axis whose results are broadcast back, as in batch norm.

Each block takes a strip of columns through every pass, and the later passes find it in cache. If
strips are too few or too long for that, it declines, and the fusion becomes two kernels.
"""

from __future__ import annotations

from dataclasses import replace

from fuser_dsl import FusionDefinition
from fuser_dsl.scheduling import (
    CPU_CACHE_LINE,
    WARP,
    Problem,
    Space,
    Structure,
    sizing,
    structure_of,
    traffic,
)
from fuser_dsl.scheduling.sizing import ceil_div, floor_power

from .inner_persistent import why_not_persistent
from .reduction import Reduction, ReductionParams, schedule_reductions, sizes

LEAST_SHARE = 256  # rows of a strip, for each block of a cluster
SMALL_BYTES = 1 << 18  # below this a second launch costs more than idle processors do


class OuterPersistent(Reduction):
    name, priority = "outer_persistent", 60

    def objection(self, structure: Structure) -> str | None:
        return why_not_persistent(structure)

    def why_not_for(self, problem: Problem) -> str | None:
        (kept, reduced, _, inner), flow, target = sizes(problem), traffic(problem), problem.target
        if inner:
            return "it reduces the contiguous axis"
        if flow.bytes <= SMALL_BYTES:
            return None
        params = self.suggest(problem)
        width = params.vector * params.threads
        strips = ceil_div(kept, width)
        if strips < target.processors * (0.75 if target.is_cuda else 1):
            return f"its {strips} strips of columns would leave processors idle"
        in_flight = min(strips, 2 * target.processors) if target.is_cuda else 1
        if in_flight * width * reduced * flow.itemsize > target.cache_bytes * (
            1 if target.is_cuda else 4
        ):
            return "its strips of columns would not stay in cache between passes"
        return None

    def suggest(self, problem: Problem) -> ReductionParams:
        (kept, reduced, _, _), flow, target = sizes(problem), traffic(problem), problem.target
        params = replace(super().suggest(problem), pieces=1)
        each = params.vector * flow.itemsize
        if not target.is_cuda:
            fitting = target.cache_bytes // 2 // max(1, reduced * each)
            shared_out = ceil_div(kept, params.vector * target.processors)
            tile = max(
                min(params.threads, floor_power(min(fitting, shared_out))),
                CPU_CACHE_LINE // each,
                1,
            )
            return replace(params, threads=tile)
        if params.rows == 1 and reduced >= 16:  # or all strips at once would overflow the cache
            rows = max(4, floor_power(reduced // 8))
            return replace(params, threads=WARP, rows=rows, unroll=floor_power(reduced // rows))
        if params.rows == 1:
            return params
        shared_out = floor_power(kept // (params.vector * target.processors))
        threads = min(params.threads, max(shared_out, CPU_CACHE_LINE // each, 1))
        rows = max(1, min(floor_power(512 // threads), floor_power(reduced // params.unroll)))
        return replace(params, threads=threads, rows=rows)

    def space(self, problem: Problem) -> Space:
        space = {**super().space(problem), "pieces": [1]}
        if problem.target.is_cuda:
            clusters = sizing.cluster_choices(problem, sizes(problem)[1] // LEAST_SHARE)
            space |= {"rows": sizing.powers(1, 512), "cluster": clusters}
        return space

    def schedule(self, problem: Problem, params: ReductionParams) -> FusionDefinition:
        structure = structure_of(problem.math).storing(statistics=True, costly=False)
        return schedule_reductions(structure, problem, params)
