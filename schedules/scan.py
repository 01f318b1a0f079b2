"""Scans along one dimension, with the elementwise work before and after them.

A row goes by in chunks, which carry its prefix along. If rows are too few to fill the machine, each
is cut into pieces, whose totals a second phase scans.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl import FusionDefinition, ParallelType, TensorView
from fuser_dsl.scheduling import (
    WARP,
    Expr,
    Problem,
    Scheduler,
    Space,
    Structure,
    recipes,
    sizing,
    structure_of,
    tensor,
    traffic,
)
from fuser_dsl.scheduling.sizing import ceil_div, ceil_power, floor_power, powers

THREADS_IN_FLIGHT = 1024  # that a multiprocessor needs to keep memory busy
CPU_RUN = 1 << 16  # the longest piece of a row, which bounds the rounding error


@dataclass(frozen=True)
class ScanParams:
    vector: int
    unroll: int
    threads: int  # along the contiguous axis; on the CPU, vectors in a tile of an outer scan
    rows: int  # threads along the other axis; on the CPU, 1 keeps the work on the calling thread
    pieces: int  # how many blocks share each row


def _scanned(structure: Structure) -> set[Expr]:
    """The dimensions along which the scans run."""
    return {
        dimension
        for number, scan in structure.skeleton.scans.items()
        for dimension, term in structure.terms[number].items()
        if scan.runs_along(term)
    }


def _sizes(problem: Problem) -> tuple[int, int, int, bool]:
    """The rows, their length, the widest aligned vector, and whether rows are contiguous."""
    flow, along = traffic(problem), _scanned(structure_of(problem.math))
    (kept, scanned), inner = flow.separate(along), flow.is_innermost(along)
    return flow.size(kept), flow.size(scanned), flow.vector_width(scanned if inner else kept), inner


class Scan(Scheduler[ScanParams]):
    name, priority = "scan", 80
    takes_scans = True

    def objection(self, structure: Structure) -> str | None:
        if not structure.scans or structure.reductions:
            return "it has a reduction" if structure.scans else "it has no scan"
        if len(_scanned(structure)) > 1:
            return "its scans are along different axes"
        if not all(map(structure.is_full, structure.stages)):
            return "not all that it stores has the shape of its scans"
        return None

    def suggest(self, problem: Problem) -> ScanParams:
        (rows, length, vector, inner), target = _sizes(problem), problem.target
        divisible = len(structure_of(problem.math).scans) == 1
        if not target.is_cuda:
            threaded = sizing.is_worth_threads(problem)
            extent, registers = (length, 4) if inner else (rows, 2)
            vector = sizing.cpu_lanes(problem, extent, registers)
            tile = 1 if inner else max(1, min(32, floor_power(rows // vector // target.processors)))
            idle = threaded and inner and rows * 4 <= target.processors
            pieces = max(ceil_div(length, CPU_RUN), target.processors if idle else 1)
            return ScanParams(vector, 1, tile, 1 + threaded, pieces if divisible else 1)
        wanted = THREADS_IN_FLIGHT * target.processors
        if inner:
            vector = min(vector, floor_power(length))
            vectors = max(1, ceil_div(length, vector))
            threads = min(
                ceil_power(vectors), max(WARP, min(512, floor_power(wanted // max(1, rows))))
            )
            together, along = max(1, min(128 // threads, ceil_power(rows))), threads
            unroll = min(4 if vector < 4 else 2, floor_power(vectors // threads))
            busy, steps = rows * threads, ceil_div(vectors, threads)
        else:
            vector = min(vector, 4)
            columns = max(1, ceil_div(rows, vector))
            along = max(1, min(floor_power(wanted // columns), 32, floor_power(length // 8)))
            threads = min(ceil_power(columns), max(8, 128 // along))
            together, unroll = along, min(8, floor_power(length // along))
            busy, steps = columns * along, ceil_div(length, along * unroll)
        # Pieces cost two more passes over memory, so they are for a machine that is nearly idle.
        pays = divisible and busy * 8 < wanted and steps > 32
        pieces = min(wanted // max(1, busy), steps // 2) if pays else 1
        return ScanParams(vector, unroll, threads, together, pieces)

    def space(self, problem: Problem) -> Space:
        (_, _, aligned, inner), given = _sizes(problem), self.suggest(problem)
        cuda = problem.target.is_cuda
        vectors = powers(max(1, aligned // 2), 2 * aligned) if cuda else powers(4, 64)
        threads = powers(8, 1024) if cuda else [1] if inner else powers(1, 256)
        return {
            "vector": sorted({*vectors, given.vector}),
            "unroll": [1, 2, 4, 8],
            "threads": sorted({*threads, given.threads}),
            "rows": sorted({*powers(1, 32 if cuda else 2), given.rows}),
            "pieces": sorted({1, *(max(1, given.pieces * n // 2) for n in (1, 2, 4, 8))}),
        }

    def schedule(self, problem: Problem, params: ScanParams) -> FusionDefinition:
        structure, flow = structure_of(problem.math), traffic(problem)
        fd, along = structure.definition(), _scanned(structure)
        reference, (kept, scanned) = tensor(fd, structure.reference), flow.separate(along)
        inner, cuda = flow.is_innermost(along), problem.target.is_cuda
        if not (cuda or inner):  # merging axes with a gap between them would cost the vectors
            slabs = kept[: len(kept) - len(flow.contiguous_suffix(kept))]
            recipes.merge_as(reference, "slab", slabs)
            del kept[: len(slabs)]
        recipes.merge_as(reference, "kept", kept)
        recipes.merge_as(reference, "scanned", scanned)
        shared, loops = (_for_gpu if cuda else _for_cpu)(reference, params, inner)
        recipes.propagate(reference, loops, recipes.tensors_of(fd, structure.stages))
        outputs = (n for n in structure.stages if n not in structure.scans)
        recipes.sweep_together(recipes.tensors_of(fd, outputs), loops)
        recipes.inline(reference, shared, recipes.tensors_of(fd, structure.scans))
        return fd


def _for_gpu(tv: TensorView, params: ScanParams, inner: bool) -> tuple[int, int]:
    """Counts the loops that readers can share, and all of them."""
    lanes, turns = (params.vector, ParallelType.vectorize), (params.unroll, ParallelType.unroll)
    threads, rows = (params.threads, ParallelType.block_x), (params.rows, ParallelType.block_y)
    if inner:
        recipes.split_inner(tv, "kept", row=rows)
        recipes.split_inner(tv, "scanned", lane=lanes, thread=threads, turn=turns)
        outside, inside = ["kept", "row", "piece", "scanned", "turn", "thread"], ["lane"]
    else:
        recipes.split_inner(tv, "kept", lane=lanes, thread=threads)
        recipes.split_inner(tv, "scanned", turn=turns, row=rows)
        outside, inside = ["kept", "thread", "piece", "scanned", "row"], ["turn", "lane"]
    recipes.split_outer(tv, "scanned", "piece", params.pieces, ParallelType.grid_y)
    recipes.bind(tv, kept=ParallelType.grid_x)
    return recipes.count(tv, *outside), recipes.arrange(tv, *outside, *inside)


def _for_cpu(tv: TensorView, params: ScanParams, inner: bool) -> tuple[int, int]:
    lanes, turns = (params.vector, ParallelType.vectorize), (params.unroll, ParallelType.unroll)
    if inner:
        recipes.split_inner(tv, "scanned", lane=lanes, turn=turns)
    else:
        recipes.split_inner(tv, "kept", lane=lanes, step=(params.threads, ParallelType.serial))
        recipes.split_inner(tv, "scanned", turn=turns)
    recipes.split_outer(tv, "scanned", "piece", params.pieces, ParallelType.grid_y)
    if params.rows > 1:
        recipes.bind(tv, slab=ParallelType.grid_z, kept=ParallelType.grid_x)
    loops = recipes.arrange(tv, "slab", "kept", "piece", "scanned", "turn", "step", "lane")
    return loops, loops
