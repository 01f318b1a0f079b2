"""What the loops of a bulk copy or of a matrix instruction must be, whatever the sizes."""

from __future__ import annotations

from typing import NamedTuple

from fuser_dsl.analysis.ordering import Tree, nests
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.reducers import SUMS
from fuser_dsl.ir.schedule import BLOCK, INSTRUCTIONS, MemoryType, ParallelType, Schedule

DEPTH = 16  # of one matrix instruction, along the axis that it sums
MOST_SUMS = 128  # that one thread holds for it


class Factors(NamedTuple):
    """The two reads whose product a stage sums."""

    first: Expr
    second: Expr


def factors(stage: Stage) -> Factors | None:
    """Those of a sum of products of two tensors of one type, with nothing else done to them."""
    if not stage.reduction or stage.reduction.reducer not in SUMS or stage.values[0].op != "mul":
        return None
    a, b = (
        x.args[0] if x.op == "cast" and x.dtype is DataType.Float else x
        for x in stage.values[0].args
    )
    are_reads = all(x.op == "read" and x.args[0] is TRUE for x in (a, b))
    return Factors(a, b) if are_reads and a.dtype is b.dtype and a.dtype.is_float else None


def is_bulk_store(schedule: Schedule, stage: int) -> bool:
    """Any other bulk copy is a load."""
    is_bulk = schedule.placements[stage].binds(ParallelType.bulk)
    return is_bulk and stage in schedule.math.output_stages


def is_staging(schedule: Schedule, stage: int) -> bool:
    """Whether the stage waits in shared memory for a bulk store, and for nothing else."""
    readers = schedule.math.consumers[stage]
    return len(readers) == 1 and is_bulk_store(schedule, readers[0])


def check_loops(schedule: Schedule, stage: int) -> None:
    placement = schedule.placements[stage]
    if (depth := placement.depth_of(ParallelType.bulk)) is not None:
        _check_bulk(schedule, stage, depth)
    if (depth := placement.depth_of(ParallelType.mma)) is not None:
        _check_tensorized(schedule, stage, depth)


def check_unshared(schedule: Schedule, tree: Tree) -> None:
    for nest in (nest for nest in nests(tree) if len(nest.members) > 1):
        for stage in nest.members:
            if (loop := schedule.placements[stage].loops[nest.depth]).kind in INSTRUCTIONS:
                other = schedule.name(next(n for n in nest.members if n != stage))
                raise ScheduleError(
                    f"loop {loop.name!r} of {schedule.name(stage)} would be part of one "
                    f"instruction, so {other} cannot run inside it. They may share at most "
                    f"{nest.depth} loops."
                )


def _check_bulk(schedule: Schedule, stage: int, depth: int) -> None:
    name, placement = schedule.name(stage), schedule.placements[stage]
    described, math = schedule.math.stages[stage], schedule.math
    if not described.is_copy or described.dtypes[1:]:
        raise ScheduleError(
            f"{name} computes something, and only a plain copy of one tensor can be bulk. "
            f"cache_after() makes such a copy of an input, and cache_before() makes an output one."
        )
    for place, loop in enumerate(placement.loops):
        is_plain = loop.kind in (ParallelType.serial, ParallelType.bulk)
        if loop.kind in (*BLOCK, ParallelType.vectorize) or (place > depth and not is_plain):
            raise ScheduleError(
                f"one thread starts a bulk copy, and the copy engine runs its innermost loops, so "
                f"loop {loop.name!r} of {name} cannot be bound to {loop.kind.name}. Leave it "
                f"serial, and keep {name} outside the loops over threads."
            )
    stores = is_bulk_store(schedule, stage)
    if stores and math.consumers[stage]:
        raise ScheduleError(
            f"{name} is written by a bulk copy, which its readers in this kernel would not wait "
            f"for. Copy the tensor that cache_fork() gives instead."
        )
    near = described.producers[0] if stores else stage
    is_near = schedule.placements[near].memory in (None, MemoryType.shared)
    if not is_near or math.stages[near].is_input or near in math.output_stages:
        raise ScheduleError(
            f"a bulk copy goes from an input to shared memory, or from there to an output, so "
            f"{schedule.name(near)} must be in shared memory. Put a cache there, and copy that."
        )


def _check_tensorized(schedule: Schedule, stage: int, depth: int) -> None:
    name, reduction = schedule.name(stage), schedule.math.stages[stage].reduction
    if not reduction or reduction.reducer not in SUMS:
        raise ScheduleError(f"{name} is not a sum, and only a sum of products can be tensorized.")
    loops = schedule.placements[stage].loops[depth:]
    for loop in loops:
        if loop.kind is not ParallelType.mma:
            raise ScheduleError(
                f"loop {loop.name!r} of {name} lies inside a matrix instruction, so it cannot be "
                f"{loop.kind.name}. Move it outside {loops[0].name!r}, and then call tensorize."
            )
    steps, sums = (
        index.constant(
            index.mul(*(x.extent for x in loops if schedule.math.reduces(stage, x.axis) == wanted))
        )
        for wanted in (True, False)
    )
    if steps != DEPTH or sums not in range(4, MOST_SUMS + 1, 4):
        listed = ", ".join(repr(loop.name) for loop in loops)
        raise ScheduleError(
            f"in each thread, a matrix instruction takes {DEPTH} steps along the sum for a "
            f"multiple of 4 results, up to {MOST_SUMS}. The loops {listed} of {name} take "
            f"{steps or 'any number of'} steps for {sums or 'any number of'} results. "
            f"recipes.fragments makes loops that fit."
        )
