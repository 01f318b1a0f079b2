"""Attention on the CPU. A task keeps one tile of scores, with the rows along its vectors' lanes.

So a softmax reduces from one vector to the next, and keys and values are read where they lie, a
number at a time. Only the task's own rows are packed.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl import DataType, FusionDefinition, ParallelType
from fuser_dsl.scheduling import Chain, Problem, Space, Tiling, chain_of, recipes, tensor
from fuser_dsl.scheduling.sizing import ceil_div

SERIAL, UNROLL = ParallelType.serial, ParallelType.unroll


@dataclass(frozen=True)
class AttentionPanelParams:
    vectors: int  # of rows, in a task
    keys: int  # in a tile
    breadth: int  # keys or features in a tile of registers


def why_not(problem: Problem, chain: Chain) -> str | None:
    return None


def why_slower(problem: Problem, chain: Chain) -> str | None:
    if any(chain.skeleton.stages[tile].dtypes[0] is not DataType.Float for tile in chain.tiles):
        return "on the CPU, the library has better instructions for that type"
    m, n = (chain.size(problem, part) for part in ("m", "n"))
    if m < _lanes(problem) or 4 * chain.size(problem, "batch") * m * n < problem.target.cache_bytes:
        return "its rows are few, or its scores fit in the cache"
    return None


def _lanes(problem: Problem) -> int:
    return problem.target.vector_bytes // 4


def suggest(problem: Problem, chain: Chain) -> AttentionPanelParams:
    most = 4 if problem.target.vector_bytes == 64 else 3
    vectors = min(most, ceil_div(chain.size(problem, "m"), _lanes(problem)))
    return AttentionPanelParams(max(1, vectors), 64, 4)


def space(problem: Problem, chain: Chain) -> Space:
    return {"vectors": [1, 2, 3, 4], "keys": [32, 64, 128, 256], "breadth": [2, 4, 8]}


def schedule(problem: Problem, params: AttentionPanelParams) -> FusionDefinition:
    chain = chain_of(problem.math, Tiling(params.keys))
    fd = chain.definition()
    inner, outer = (recipes.tensors_of(fd, x) for x in (chain.inner, chain.outer))
    middle = recipes.tensors_of(fd, chain.middle)
    packed = {tile: n for tile, n in chain.tiles.items() if "m" in chain.tile_axes(tile)}
    for tile in chain.tiles.keys() - packed:
        tensor(fd, tile).compute_inline()

    for number in (*chain.inner, *chain.outer):
        chain.name_loops(tv := tensor(fd, number))
        lane = (_lanes(problem), ParallelType.vectorize)
        recipes.split_inner(tv, "m", lane=lane, vector=(params.vectors, UNROLL))
        recipes.bind(tv, batch=ParallelType.grid_y, m=ParallelType.grid_x)
        order = ("columns", "d") if number in chain.inner else ("d", "columns")
        recipes.arrange(tv, "batch", "m", "n", *order, "vector", "lane")
        recipes.propagate(tv, -1, [tensor(fd, x) for x, n in packed.items() if n == number])
    recipes.propagate(inner[0], -1, middle)
    for number in chain.epilogue:
        source = chain.source(number)
        recipes.propagate(tensor(fd, source), -1, [tensor(fd, number)])

    outside, sums = recipes.count(outer[0], "batch", "m"), recipes.tensors_of(fd, chain.along_keys)
    recipes.sweep_together(sums, outside + 1)
    recipes.sweep_together(recipes.tensors_of(fd, chain.epilogue), outside)
    recipes.inline(inner[0], outside + 1, [*inner, *recipes.tensors_of(fd, chain.between)])
    recipes.inline(outer[0], outside, sums)
    for tv, kept, summed in (
        *((x, "columns", "d") for x in inner),
        *((x, "d", "columns") for x in outer),
    ):
        recipes.split_inner(tv, kept, breadth=(params.breadth, UNROLL))
        tv.reorder([kept, summed, "breadth"])
    for tile, number in packed.items():
        tv = tensor(fd, tile).compute_at(tensor(fd, number), outside)
        tv.set_allocation_domain(range(outside, len(tv.loop_names)))
    return fd
