"""Reductions across the contiguous axis whose results are broadcast back, as in batch norm.

Each block takes a strip of columns through every pass, and the later passes find it in cache. A
cluster can hold a longer strip in its shared memory. If strips are too few or too long for either,
it declines, and the fusion becomes two kernels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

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

from .inner_persistent import row_bytes, why_not_persistent
from .reduction import Reduction, ReductionParams, schedule_reductions, sizes

LEAST_SHARE = 256  # rows of a strip, for each block of a cluster
STRIP_BYTES = 64, 32  # of one row of a strip that a cluster holds
SMALL_BYTES = 1 << 18  # below this a second launch costs more than idle processors do


@dataclass(frozen=True)
class StripParams(ReductionParams):
    keep: bool = False  # on a GPU, a strip waits in shared memory between passes


class OuterPersistent(Reduction):
    name, priority = "outer_persistent", 60

    def objection(self, structure: Structure) -> str | None:
        return why_not_persistent(structure)

    def why_not_for(self, problem: Problem) -> str | None:
        if sizes(problem)[3]:
            return "it reduces the contiguous axis"
        params = self.suggest(problem)
        return None if params.keep else _why_not_cached(problem, params)

    def suggest(self, problem: Problem) -> StripParams:
        cached = StripParams(**vars(self._cached(problem)))
        if _why_not_cached(problem, cached):
            return _in_clusters(problem) or cached
        if not problem.target.is_cuda or traffic(problem).itemsize > 2 or cached.rows == 1:
            return cached
        # Halves take too much arithmetic for their bytes to wait for the cache a second time.
        kept = replace(cached, vector=min(cached.vector, 2), keep=True)
        strip_bytes = kept.vector * kept.threads * sum(row_bytes(problem))
        return kept if 0 < strip_bytes <= problem.target.near_bytes // 3 else cached

    def _cached(self, problem: Problem) -> ReductionParams:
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
            space |= {"rows": sizing.powers(1, 512), "cluster": clusters, "keep": [False, True]}
        return space

    def schedule(self, problem: Problem, params: ReductionParams) -> FusionDefinition:
        structure = structure_of(problem.math).storing(statistics=True, costly=False)
        keep = isinstance(params, StripParams) and params.keep
        return schedule_reductions(structure, problem, params, keep)


def _why_not_cached(problem: Problem, params: ReductionParams) -> str | None:
    (kept, reduced, _, _), flow, target = sizes(problem), traffic(problem), problem.target
    if flow.bytes <= SMALL_BYTES:
        return None
    width = params.vector * params.threads
    strips = ceil_div(kept, width)
    if strips < target.processors * (0.75 if target.is_cuda else 1):
        return f"its {strips} strips of columns would leave processors idle"
    in_flight = min(strips, 2 * target.processors) if target.is_cuda else 1
    room = target.cache_bytes * (1 if target.is_cuda else 4)
    if in_flight * width * reduced * flow.itemsize > room:
        return "its strips of columns would not stay in cache between passes"
    return None


def _in_clusters(problem: Problem) -> StripParams | None:
    """With about a block for each multiprocessor. A second round of them is slower than a cut."""
    (kept, reduced, aligned, _), target = sizes(problem), problem.target
    itemsize, column_bytes = traffic(problem).itemsize, sum(row_bytes(problem))
    wide, narrow = (n // itemsize for n in STRIP_BYTES)
    width = wide if 2 * ceil_div(kept, wide) >= 0.75 * target.processors else narrow
    strips = ceil_div(kept, width)
    most = min(target.processors // strips, reduced // LEAST_SHARE)
    cluster = sizing.cluster_choices(problem, most)[-1]
    fits = 0 < width * column_bytes <= cluster * target.near_bytes // 2
    if not fits or cluster == 1 or strips * cluster < target.processors // 3:
        return None
    # The threads' results take long to combine, so each has few lanes and many rows.
    threads = width // (vector := min(aligned, 2))
    rows = min(512 // threads, floor_power(reduced // (16 * cluster)))
    return StripParams(vector, 8, threads, rows, 1, False, cluster, keep=True)
