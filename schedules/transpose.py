"""Elementwise fusions whose inputs lie in another order than their output.

The work goes tile by tile. Those inputs are copied along their own order into a tile of shared
memory, and read back across it. On the CPU they are transposed on their way into a tile in cache.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from fuser_dsl import FusionDefinition, MemoryType, ParallelType, TensorView
from fuser_dsl.scheduling import (
    MAY_BE_ZERO,
    Expr,
    Problem,
    Scheduler,
    Space,
    Stream,
    Structure,
    recipes,
    sizing,
    structure_of,
    tensor,
    traffic,
)
from fuser_dsl.scheduling.sizing import powers

LEAST_SIDE = 16
LEAST_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class TransposeParams:
    tile_rows: int  # along the inputs' innermost axis
    tile_columns: int  # along the output's
    vector: int
    threads: int  # in a block; on the CPU, 1 keeps the work on the calling thread
    padding: int = field(metadata=MAY_BE_ZERO)
    stream: bool = False  # on the CPU, write large outputs past the caches
    # On the CPU, the side of the squares that are transposed in registers as a tile is filled.
    # With 0 a tile lies as its input does, and is read an element at a time.
    square: int = field(default=0, metadata=MAY_BE_ZERO)


def _crosswise(problem: Problem) -> tuple[Expr | None, list[Stream]]:
    """The dimension, not the output's innermost, along which major inputs are contiguous."""
    flow, cacheable = traffic(problem), structure_of(problem.math).cacheable_inputs()
    for dimension in reversed(flow.order[:-1]):
        streams = [
            stream
            for stream in flow.major
            if stream.tensor in cacheable and structure_of(problem.math).is_full(stream.tensor)
            if stream.strides[dimension] == 1 and stream.strides[flow.order[-1]] > 1
        ]
        if streams:
            return dimension, streams
    return None, []


class Transpose(Scheduler[TransposeParams]):
    name, priority = "transpose", 30

    def objection(self, structure: Structure) -> str | None:
        return "it has a reduction" if structure.reductions else None

    def why_not_for(self, problem: Problem) -> str | None:
        flow, (across, streams) = traffic(problem), _crosswise(problem)
        if across is None:
            return "no large input lies across the output"
        if min(flow.extents[across], flow.extents[flow.order[-1]]) < LEAST_SIDE:
            return f"a transposed axis is shorter than {LEAST_SIDE}"
        if len({stream.tensor for stream in streams}) > 6:
            return "too many inputs would need tiles"
        return (
            "it is too small to gain from tiles" if flow.size(flow.order) < LEAST_ELEMENTS else None
        )

    def suggest(self, problem: Problem) -> TransposeParams:
        flow = traffic(problem)
        if not problem.target.is_cuda:
            lanes, threads = 32, 1 + sizing.is_worth_threads(problem)
            square = min(16, problem.target.vector_bytes // flow.itemsize)  # a register for a row
            square = square if square >= 4 and flow.itemsize > 1 else 0
            stream = sizing.outgrows_cache(problem)
            return TransposeParams(128, 128, lanes, threads, 16, stream, square)
        side = 64 if flow.itemsize <= 4 and flow.size(flow.order) > 1 << 20 else 32
        return TransposeParams(side, side, 16 // flow.itemsize, 256, max(1, 4 // flow.itemsize))

    def space(self, problem: Problem) -> Space:
        cuda = problem.target.is_cuda
        return {
            "tile_rows": powers(16, 128 if cuda else 256),
            "tile_columns": powers(16, 128 if cuda else 512),
            "vector": powers(2, 16 // traffic(problem).itemsize) if cuda else powers(4, 32),
            "threads": powers(64, 512) if cuda else powers(1, min(2, problem.target.processors)),
            "padding": [0, 1, 2, 8] if cuda else [0, 8, 16],
            "square": [0] if cuda else [0, 4, 8, 16],
            "stream": sizing.stream_choices(problem),
        }

    def schedule(self, problem: Problem, params: TransposeParams) -> FusionDefinition:
        structure, flow, (across, streams) = (
            structure_of(problem.math),
            traffic(problem),
            _crosswise(problem),
        )
        assert across is not None
        fd, along = structure.definition(), flow.order[-1]
        reference, stages = (
            tensor(fd, structure.reference),
            recipes.tensors_of(fd, structure.stages),
        )
        tiles = [
            tv.cache_after() for tv in recipes.tensors_of(fd, sorted({s.tensor for s in streams}))
        ]

        recipes.merge_as(reference, "batch", [d for d in flow.order if d not in (across, along)])
        recipes.merge_as(reference, "rows", [across])
        recipes.merge_as(reference, "columns", [along])
        recipes.split_inner(reference, "rows", row=(params.tile_rows, ParallelType.serial))
        recipes.split_inner(reference, "columns", column=(params.tile_columns, ParallelType.serial))
        if params.threads > 1:
            grid = {"batch": ParallelType.grid_z, "rows": ParallelType.grid_y}
            recipes.bind(reference, **grid, columns=ParallelType.grid_x)
        outside = recipes.arrange(reference, "batch", "rows", "columns", "row", "column") - 2
        recipes.propagate(reference, outside + 2, stages + tiles)

        cuda = problem.target.is_cuda
        for tile in tiles:
            tile.reorder(["column", "row"]).set_memory_type(MemoryType.shared)
            if params.square and not cuda:
                _turn_in_registers(tile, params)
                continue
            tile.set_allocation_domain(["column", "row"], pad=params.padding)
            _sweep(tile, outside, params, flow.vector_width([across], streams), cuda)
        loops = _sweep(reference, outside, params, flow.vector_width([along]), cuda)
        recipes.propagate(reference, loops, stages)
        recipes.sweep_together(recipes.tensors_of(fd, structure.passes[0]), loops)
        recipes.inline(reference, outside, tiles)
        if params.stream:
            recipes.stream_outputs(fd, structure)
        return fd


def _turn_in_registers(tile: TensorView, params: TransposeParams) -> None:
    tile.set_allocation_domain(["row", "column"], pad=params.padding)
    recipes.split_inner(tile, "column", lane=(params.square, ParallelType.vectorize))
    recipes.split_inner(tile, "row", turn=(params.square, ParallelType.unroll))
    recipes.arrange(tile, "batch", "rows", "columns", "column", "row", "turn", "lane")


def _sweep(tv: TensorView, outside: int, params: TransposeParams, aligned: int, cuda: bool) -> int:
    """Schedules the two loops of a tile, and counts the loops that result."""
    before = len(tv.loop_names)
    if cuda:
        recipes.rename(tv.merge(outside), outside, "element")
        lanes = (min(params.vector, aligned), ParallelType.vectorize)
        recipes.split_inner(
            tv, "element", lane=lanes, thread=(params.threads, ParallelType.block_x)
        )
        recipes.bind(tv, element=ParallelType.unroll)
    else:
        recipes.split_inner(
            tv, tv.loop_names[outside + 1], lane=(params.vector, ParallelType.vectorize)
        )
    return outside + 2 + len(tv.loop_names) - before
