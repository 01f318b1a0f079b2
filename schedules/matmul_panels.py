"""Products on the CPU.

A task packs some columns of the right factor into panels, which stay in its L2 cache. For a few
rows at a time it then sums one panel after another, with the whole tile in vector registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl import FusionDefinition, ParallelType, TensorView
from fuser_dsl.scheduling import ProductProblem, Space, recipes, sizing, tensor
from fuser_dsl.scheduling.sizing import ceil_div, floor_power

LEAST_EXTENT = 16  # in a sum that the user spelled out. A smaller one is any other reduction.


@dataclass(frozen=True)
class PanelParams:
    rows: int  # of the tile in registers
    vectors: int  # across it
    panels: int  # that a task packs
    pieces: int  # tasks that share the rows
    unroll: int


def why_not(product: ProductProblem) -> str | None:
    structure = product.structure
    if structure.prologue:
        return "a factor comes from a reduction"
    is_spelled_out = not any(stage.library for stage in structure.math.stages.values())
    if is_spelled_out and min(product.m, product.n, product.k) < LEAST_EXTENT:
        return "the product is small"
    return "its result is reduced" if structure.folds else None


def why_slower(product: ProductProblem) -> str | None:
    return "on the CPU, ours are used only when asked for"


def _lanes(product: ProductProblem) -> int:
    return product.problem.target.vector_bytes // max(
        4, product.structure.dtype(product.right).itemsize
    )


def suggest(product: ProductProblem) -> PanelParams:
    target, count = product.problem.target, len(product.structure.sums)
    # Three quarters of the registers hold sums: of 32 with 64 bytes each, and otherwise of 16.
    vectors = max(
        1, min((4 if target.vector_bytes == 64 else 2) // count, product.n // _lanes(product))
    )
    across = ceil_div(product.n, vectors * _lanes(product))
    panel_bytes = count * product.k * vectors * target.vector_bytes
    panels = min(
        floor_power(target.cache_bytes // 2 // panel_bytes), ceil_div(across, target.processors)
    )
    tasks = max(1, product.batch * ceil_div(across, panels))
    pieces = min(ceil_div(target.processors, tasks), ceil_div(product.m, 24))
    return PanelParams(max(1, min(6, product.m)), vectors, max(1, panels), max(1, pieces), 4)


def space(product: ProductProblem) -> Space:
    suggested, across = suggest(product), ceil_div(product.n, _lanes(product))
    return {
        "rows": sorted({*(n for n in (2, 3, 4, 6, 8, 12) if n <= product.m), suggested.rows}),
        "vectors": [1, 2, 3, 4],
        "panels": sorted({*sizing.powers(1, min(64, across)), suggested.panels}),
        "pieces": sorted({*sizing.powers(1, product.problem.target.processors), suggested.pieces}),
        "unroll": [1, 2, 4, 8],
    }


def schedule(product: ProductProblem, params: PanelParams) -> FusionDefinition:
    structure, fd = product.structure, product.structure.definition()
    sums, after = (recipes.tensors_of(fd, x) for x in (structure.sums, structure.epilogue))
    columns = product.geometry.columns[-1:]
    packed = [n for n in structure.tiles if columns and columns[0] in structure.terms[n]]
    for number in structure.tiles:
        if number not in packed:
            tensor(fd, number).compute_inline()
    for number, tv in zip(structure.sums, sums, strict=True):
        product.name_loops(tv, number)
        _arrange(tv, params, _lanes(product))
        recipes.propagate(
            tv, -1, recipes.tensors_of(fd, set(structure.tiles_of(number)) & set(packed))
        )
    first = sums[0]
    recipes.propagate(first, -1, after)
    tasks = recipes.count(first, "batch", "n", "piece")
    outside = tasks + recipes.count(first, "m", "panel")
    for tv in sums:
        recipes.split_inner(tv, "k", turn=(params.unroll, ParallelType.unroll))
    recipes.sweep_together(sums, len(first.loop_names))
    recipes.sweep_together(after, outside)
    recipes.inline(first, outside, sums)
    for number in packed:
        tv, reader = tensor(fd, number), tensor(fd, structure.skeleton.consumers[number][0])
        tv.compute_at(reader, tasks)
        tv.set_allocation_domain(range(tasks, len(tv.loop_names)))
    return fd


def _arrange(tv: TensorView, params: PanelParams, lanes: int) -> None:
    unroll = ParallelType.unroll
    across = {"lane": (lanes, ParallelType.vectorize), "vector": (params.vectors, unroll)}
    recipes.split_inner(tv, "n", **across, panel=(params.panels, ParallelType.serial))
    recipes.split_inner(tv, "m", row=(params.rows, unroll))
    recipes.split_outer(tv, "m", "piece", params.pieces, ParallelType.grid_y)
    recipes.bind(tv, batch=ParallelType.grid_z, n=ParallelType.grid_x)
    recipes.arrange(tv, "batch", "n", "piece", "m", "panel", "k", "row", "vector", "lane")
