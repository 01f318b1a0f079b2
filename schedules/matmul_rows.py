"""Products of few rows, as in decoding. They are bound by reading the other factor once.

A warp takes each column's sum, for all rows at once. Every block makes the few rows for itself, in
shared memory, so that a norm before the product needs no kernel of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl import FusionDefinition, ParallelType, TensorView
from fuser_dsl.scheduling import WARP, ProductProblem, Space, recipes, tensor
from fuser_dsl.scheduling.sizing import ceil_div, floor_power

MOST_ROWS = 4
MOST_ROW_BYTES = 48 * 1024  # of all rows, in shared memory
LEAST_BYTES = 8 * 2**20  # of weights. Beside fewer, what the blocks repeat is not small.


@dataclass(frozen=True)
class RowParams:
    warps: int
    columns: int  # that a warp sums at once
    unroll: int
    vector: int


def why_not(product: ProductProblem) -> str | None:
    structure, (batch, rows, columns, depth) = product.structure, product.geometry
    row_bytes = product.m * product.k * structure.dtype(product.left).itemsize
    if batch or not columns or product.m > MOST_ROWS or row_bytes > MOST_ROW_BYTES:
        return "it has more than a few rows"
    if structure.folds:
        return "its result is reduced"
    for tile in _weights(product):
        if (
            columns[-1] not in structure.terms[tile]
            or product.contiguous_part(tile, columns, depth) != depth
        ):
            return "its weights are not contiguous along the sum"
    for number in structure.prologue:
        is_along_rows = structure.reduced(number) == set(depth)
        if set(structure.terms[number]) != {*rows, *depth} or not is_along_rows:
            return "its rows come from more than reductions along them"
    return None


def why_slower(product: ProductProblem) -> str | None:
    weights = product.n * product.k * product.structure.dtype(product.right).itemsize
    if not product.structure.prologue or product.m > 1 or weights < LEAST_BYTES:
        return "with few rows, only a norm of one row before large weights is worth fusing"
    return None


def _weights(product: ProductProblem) -> list[int]:
    return [tile for tile in product.structure.tiles if tile != product.left]


def suggest(product: ProductProblem) -> RowParams:
    vector = 16 // product.structure.dtype(product.right).itemsize
    # So that the rows are made only a few times over in each multiprocessor.
    columns = min(ceil_div(product.n, 48 * product.problem.target.processors), 4)
    loads = 8 // (columns * len(product.structure.sums))
    turns = ceil_div(product.k, WARP * vector)
    unroll = min(floor_power(loads), floor_power(product.k // (WARP * vector)))
    if turns % unroll and turns < 2 * loads:  # the rest would wait for a second round of loads
        unroll *= 2
    return RowParams(8, columns, unroll, vector)


def space(product: ProductProblem) -> Space:
    return {"warps": [2, 4, 8, 16, 32], "columns": [1, 2, 3, 4, 6, 8], "unroll": [1, 2, 4, 8, 16]}


def schedule(product: ProductProblem, params: RowParams) -> FusionDefinition:
    structure, fd = product.structure, product.structure.definition()
    sums, after = (recipes.tensors_of(fd, x) for x in (structure.sums, structure.epilogue))
    first, rows = sums[0], tensor(fd, product.left)
    prologue = recipes.tensors_of(fd, structure.prologue)
    for weights in recipes.tensors_of(fd, _weights(product)):
        weights.compute_inline()
    for number, tv in zip((product.left, *structure.prologue), (rows, *prologue), strict=True):
        product.name_loops(tv, number)
        _across_block(tv, params)

    for number, tv in zip(structure.sums, sums, strict=True):
        product.name_loops(tv, number)
        loops = _by_warps(tv, params)
    recipes.propagate(first, loops, after)
    recipes.sweep_together(sums, loops)
    recipes.inline(first, recipes.count(first, "n", "warp"), [*sums, *after])
    rows.compute_at(first, 1).set_memory_type("shared")
    for tv in reversed(prologue):
        tv.compute_at(rows, 1)
    return fd


def _by_warps(tv: TensorView, params: RowParams) -> int:
    unroll, warps = ParallelType.unroll, (params.warps, ParallelType.block_y)
    recipes.split_inner(tv, "n", column=(params.columns, unroll), warp=warps)
    _along_sum(tv, params.vector, turn=(params.unroll, unroll))
    recipes.bind(tv, n=ParallelType.grid_x, m=unroll)
    return recipes.arrange(tv, "n", "warp", "k", "turn", "column", "m", "thread", "lane")


def _along_sum(tv: TensorView, vector: int, **outer: tuple[int, ParallelType]) -> None:
    lane, thread = (vector, ParallelType.vectorize), (WARP, ParallelType.block_x)
    recipes.split_inner(tv, "k", lane=lane, thread=thread, **outer)


def _across_block(tv: TensorView, params: RowParams) -> None:
    _along_sum(tv, params.vector, warp=(params.warps, ParallelType.block_y))
    recipes.bind(tv, k=ParallelType.unroll, m=ParallelType.unroll)
