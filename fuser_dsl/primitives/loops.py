"""Primitives that change one stage's loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.legality import bound
from fuser_dsl.analysis.ordering import loop_tree, nests
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.schedule import Loop, ParallelType, Schedule
from fuser_dsl.primitives.editing import joined_name, loop_at, loops_of, require_unshared

MAX_FACTOR = 2**31 - 1
MAX_LOOPS = 64


def _free_loop(schedule: Schedule, stage: int, axis: int) -> Loop:
    """A loop that may be split or merged."""
    loop = loop_at(schedule, stage, axis)
    require_unshared(schedule, stage, axis)
    if loop.kind is not ParallelType.serial:
        raise ScheduleError(
            f"loop {loop.name!r} (axis {axis}) of {schedule.name(stage)} is bound to "
            f"{loop.kind.name}. Split and merge first, and bind the results."
        )
    return loop


def split(schedule: Schedule, stage: int, axis: int, factor: int, inner_split: bool) -> Schedule:
    loop, loops = _free_loop(schedule, stage, axis), loops_of(schedule, stage)
    if type(factor) is not int or not 1 <= factor <= MAX_FACTOR:
        raise ScheduleError(
            f"the factor must be an integer from 1 to {MAX_FACTOR}, not {factor!r}."
        )
    if len(loops) >= MAX_LOOPS:
        raise ScheduleError(f"a tensor may have at most {MAX_LOOPS} loops.")
    given, other = index.lift(factor), index.ceildiv(loop.extent, factor)
    outer, inner = axes.split(loop.axis, *((other, given) if inner_split else (given, other)))
    halves = Loop(outer, f"{loop.name}.outer"), Loop(inner, f"{loop.name}.inner")
    return schedule.placed(stage, loops=(*loops[:axis], *halves, *loops[axis + 1 :]))


def merge(schedule: Schedule, stage: int, outer: int, inner: int) -> Schedule:
    first, second = _free_loop(schedule, stage, outer), _free_loop(schedule, stage, inner)
    if outer == inner:
        raise ScheduleError(f"loop {first.name!r} cannot be merged with itself.")
    if schedule.math.reduces(stage, first.axis) != schedule.math.reduces(stage, second.axis):
        raise ScheduleError(
            f"of loops {first.name!r} and {second.name!r} of {schedule.name(stage)}, one is a "
            f"reduction and the other is not. Only loops of one kind can be merged."
        )
    loops = list(loops_of(schedule, stage))
    loops[min(outer, inner)] = Loop(
        axes.merge(first.axis, second.axis), joined_name(first.name, second.name)
    )
    del loops[max(outer, inner)]
    assert domains.disjoint([loop.axis for loop in loops])
    return schedule.placed(stage, loops=tuple(loops))


def reorder(schedule: Schedule, stage: int, order: Sequence[int]) -> Schedule:
    loops = loops_of(schedule, stage)
    if sorted(order) != list(range(len(loops))):
        raise ScheduleError(
            f"the new order must hold each of the {len(loops)} loops of {schedule.name(stage)} "
            f"once, and it is {list(order)}."
        )
    moved = [new for new, old in enumerate(order) if new != old]
    if moved:
        require_unshared(schedule, stage, moved[0])
    return schedule.placed(stage, loops=tuple(loops[old] for old in order))


def tile(schedule: Schedule, stage: int, tiles: Sequence[Sequence[int]]) -> Schedule:
    """Splits each (axis, factor), and puts the inner parts after the last of the outer parts."""
    chosen = [axis for axis, _ in tiles]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ScheduleError("tile needs one or more loops, each named once.")
    for axis, factor in sorted(map(tuple, tiles), reverse=True):
        schedule = split(schedule, stage, axis, factor, inner_split=True)
    inner = [axis + sum(other < axis for other in chosen) + 1 for axis in chosen]
    count = len(loops_of(schedule, stage))
    before = [axis for axis in range(max(inner)) if axis not in inner]
    return reorder(schedule, stage, [*before, *inner, *range(max(inner) + 1, count)])


def parallelize(schedule: Schedule, stage: int, axis: int, kind: str) -> Schedule:
    loop_at(schedule, stage, axis)
    if kind == ParallelType.mesh_z.value:
        raise ScheduleError("a mesh has one dimension or two: mesh_x, and then mesh_y.")
    return bound(schedule, sharers(schedule)[stage, axis], axis, ParallelType(kind))


def tensorize(schedule: Schedule, stage: int, axis: int) -> Schedule:
    loop_at(schedule, stage, axis)
    require_unshared(schedule, stage, axis)
    for depth, loop in list(enumerate(loops_of(schedule, stage)))[axis:]:
        if loop.kind in (ParallelType.serial, ParallelType.unroll, ParallelType.vectorize):
            schedule = bound(schedule, (stage,), depth, ParallelType.mma)
    if schedule.placements[stage].loops[axis].kind is not ParallelType.mma:
        raise ScheduleError(
            f"loop {loop_at(schedule, stage, axis).name!r} is bound to hardware. The instruction "
            f"begins inside the loops over threads."
        )
    return schedule


def align_vectors(schedule: Schedule) -> Schedule:
    return replace(schedule, aligns_vectors=True)


def sharers(schedule: Schedule) -> dict[tuple[int, int], tuple[int, ...]]:
    """For each stage and axis, the stages that run in that loop."""
    alone: dict[tuple[int, int], tuple[int, ...]] = {
        (number, depth): (number,)
        for number, placement in schedule.placements.items()
        for depth in range(len(placement.loops))
    }
    shared = (nest for nest in nests(loop_tree(schedule)) if len(nest.members) > 1)
    return alone | {(m, nest.depth): nest.members for nest in shared for m in nest.members}


def name_axis(schedule: Schedule, stage: int, axis: int, name: str) -> Schedule:
    loop, loops = loop_at(schedule, stage, axis), loops_of(schedule, stage)
    if not isinstance(name, str) or not name:
        raise ScheduleError(f"a name must be a string that is not empty, not {name!r}.")
    if any(other.name == name and other is not loop for other in loops):
        raise ScheduleError(f"{schedule.name(stage)} already has a loop named {name!r}.")
    renamed = replace(loop, name=name)
    return schedule.placed(stage, loops=(*loops[:axis], renamed, *loops[axis + 1 :]))
