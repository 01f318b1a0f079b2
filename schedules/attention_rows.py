"""Attention for few rows, as in decoding. It is bound by reading the keys and values once.

The threads along a key's features take it together. Each such strand keeps a softmax of its own,
so none waits for another until the end. Keys may lie anywhere, as behind a page table.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl import FusionDefinition, ParallelType
from fuser_dsl.scheduling import WARP, Chain, Problem, Space, Tiling, chain_of, recipes, tensor
from fuser_dsl.scheduling.sizing import ceil_div, ceil_power, floor_power

MOST_ROWS = 8
MOST_FEATURES = 512
THREADS = 128
UNROLL = ParallelType.unroll


@dataclass(frozen=True)
class DecodingParams:
    keys: int  # that a strand takes at once
    strands: int
    pieces: int  # blocks that share a row's keys


def why_not(problem: Problem, chain: Chain) -> str | None:
    if chain.size(problem, "m") > MOST_ROWS or _widest(problem, chain) > MOST_FEATURES:
        return "it has more than a few short rows"
    if chain.total is None or chain.inner[1:] or chain.outer[1:]:
        return "it is not one softmax between two products"
    return None


def why_slower(problem: Problem, chain: Chain) -> str | None:
    return None


def _widest(problem: Problem, chain: Chain) -> int:
    return max(chain.size(problem, "d", n) for n in (*chain.inner, *chain.outer))


def _along_features(problem: Problem, chain: Chain) -> tuple[int, int]:
    """The lanes of a thread, and the threads."""
    lanes = 16 // max(chain.skeleton.stages[tile].dtypes[0].itemsize for tile in chain.tiles)
    return lanes, min(WARP, ceil_power(ceil_div(_widest(problem, chain), lanes)))


def suggest(problem: Problem, chain: Chain) -> DecodingParams:
    batch, n = (chain.size(problem, part) for part in ("batch", "n"))
    keys, strands = 4, THREADS // _along_features(problem, chain)[1]
    wanted = 8 * problem.target.processors // max(1, batch)
    return DecodingParams(
        keys, strands, max(1, min(wanted, floor_power(n // (2 * keys * strands)), 32))
    )


def space(problem: Problem, chain: Chain) -> Space:
    suggested = suggest(problem, chain)
    return {
        "keys": [2, 4, 8, 16],
        "strands": [suggested.strands * n for n in (1, 2, 4)],
        "pieces": sorted({max(1, suggested.pieces * n // 2) for n in (1, 2, 4, 8)}),
    }


def schedule(problem: Problem, params: DecodingParams) -> FusionDefinition:
    chain = chain_of(problem.math, Tiling(params.keys, params.pieces, params.strands))
    fd, (lanes, threads) = chain.definition(), _along_features(problem, chain)
    inner, outer = (tensor(fd, numbers[0]) for numbers in (chain.inner, chain.outer))
    for tile in recipes.tensors_of(fd, chain.tiles):
        tile.compute_inline()
    for tv in (inner, outer):
        chain.name_loops(tv)
        recipes.split_inner(
            tv, "d", lane=(lanes, ParallelType.vectorize), thread=(threads, ParallelType.block_x)
        )
        recipes.bind(
            tv, batch=ParallelType.grid_x, piece=ParallelType.grid_y, strand=ParallelType.block_y
        )
        recipes.bind(tv, columns=UNROLL, m=UNROLL, d=UNROLL)
        recipes.arrange(tv, "batch", "piece", "strand", "n", "columns", "m", "d", "thread", "lane")
    recipes.propagate(inner, -1, recipes.tensors_of(fd, chain.middle))
    recipes.propagate(outer, -1, recipes.tensors_of(fd, chain.epilogue))

    totals, outside = recipes.tensors_of(fd, chain.along_keys), recipes.count(outer, "batch")
    is_shared = recipes.count(outer, "piece", "strand") > 0
    sums = [tv.rfactor(["n", "columns"]) for tv in totals] if is_shared else totals
    tiles = recipes.count(inner, "batch", "piece", "strand", "n")
    recipes.sweep_together(sums, tiles)
    recipes.sweep_together(recipes.tensors_of(fd, chain.epilogue), outside)
    recipes.inline(inner, tiles, [inner, *recipes.tensors_of(fd, chain.between)])
    recipes.inline(outer, outside, [*totals, *sums])
    return fd
