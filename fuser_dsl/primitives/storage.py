"""Primitives that say how a stage is stored."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dsl.analysis import domains
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.schedule import DISTRIBUTED, SWIZZLES, MemoryType, Pipeline, Schedule
from fuser_dsl.primitives.editing import loop_at, loops_of, require_computed

MAX_STAGES = 32
MAX_PADDING = 1024


def set_memory_type(schedule: Schedule, stage: int, memory: str) -> Schedule:
    loops_of(schedule, stage)
    wanted = MemoryType(memory)
    if wanted is not MemoryType.global_:
        require_computed(schedule, stage)
        if stage in schedule.math.output_stages:
            raise ScheduleError(
                f"{schedule.name(stage)} is an output, so it is in global memory. "
                f"cache_before() gives a tensor that can be {wanted.name}."
            )
    if schedule.placements[stage].swizzle and wanted is not MemoryType.shared:
        raise ScheduleError(f"{schedule.name(stage)} is swizzled, so it is in shared memory.")
    return schedule.placed(stage, memory=wanted)


def set_allocation_domain(
    schedule: Schedule, stage: int, loops: Sequence[int], pad: int, swizzle: int = 0
) -> Schedule:
    if swizzle:
        _check_swizzle(schedule, stage, swizzle, pad)
    if schedule.placements[stage].is_distributed:
        return _as_a_shard(schedule, stage, loops, pad)
    require_computed(schedule, stage)
    if schedule.math.stages[stage].update or stage in schedule.math.bases:
        raise ScheduleError("an update and its base are stored as the tensor that they make.")
    order = tuple(loop_at(schedule, stage, depth).axis for depth in loops)
    if len(set(order)) < len(order):
        raise ScheduleError("a loop can appear only once in the order of storage.")
    if type(pad) is not int or not 0 <= pad <= MAX_PADDING:
        raise ScheduleError(f"pad must be an integer from 0 to {MAX_PADDING}, not {pad!r}.")
    if stage in schedule.math.output_stages:
        own = schedule.math.stages[stage].axes
        units = tuple(x for x in own if axes.extent(x) is index.ONE and x not in order)
        order = units + order
        if pad or set(order) != set(own):
            raise ScheduleError(
                f"{schedule.name(stage)} is an output, so its storage is its own {len(own)} axes "
                f"in some order, without padding. Set it before splitting or merging them."
            )
    return schedule.placed(stage, allocation=order, padding=pad, swizzle=swizzle)


def _check_swizzle(schedule: Schedule, stage: int, swizzle: int, pad: int) -> None:
    if type(swizzle) is not int or swizzle not in SWIZZLES:
        raise ScheduleError(f"swizzle is a number of bytes, one of {SWIZZLES}, not {swizzle!r}.")
    if pad:
        raise ScheduleError("a swizzle does what padding would. Give only one of the two.")
    placement, name = schedule.placements[stage], schedule.name(stage)
    elsewhere = placement.memory not in (None, MemoryType.shared) or placement.is_distributed
    if elsewhere or stage in schedule.math.output_stages:
        raise ScheduleError(f"only shared memory is swizzled. Give {name} a cache there.")
    if schedule.math.stages[stage].dtypes[1:]:
        raise ScheduleError(f"{name} holds several tensors, and only one alone can be swizzled.")


def _as_a_shard(schedule: Schedule, stage: int, loops: Sequence[int], pad: int) -> Schedule:
    """nvFuser's scripts say that a shard is stored in the order of its axes, as ours always are."""
    given = (loop_at(schedule, stage, depth) for depth in loops)
    terms = [loop.axis for loop in given if loop.kind not in DISTRIBUTED]
    places = [(axes.leaves(term)[0].value, domains.significance(term)) for term in terms]
    if pad or places != sorted(places):
        raise ScheduleError(
            f"{schedule.name(stage)} is sharded or streamed, so its axes are stored in their own "
            f"order, without padding. ops.stride_order lays an output out otherwise."
        )
    return schedule


def bypass_cache(schedule: Schedule, stage: int) -> Schedule:
    require_computed(schedule, stage)
    if stage not in schedule.math.output_stages:
        raise ScheduleError(f"{schedule.name(stage)} is not an output, so it is read again soon.")
    return schedule.placed(stage, streaming=True)


def circular_buffer(schedule: Schedule, stage: int, stages: int, prefetch: int | None) -> Schedule:
    require_computed(schedule, stage)
    loops_of(schedule, stage)
    if type(stages) is not int or not 2 <= stages <= MAX_STAGES:
        raise ScheduleError(f"stages must be an integer from 2 to {MAX_STAGES}, not {stages!r}.")
    prefetch = -1 if prefetch is None else prefetch
    if type(prefetch) is not int or not -stages <= prefetch < stages:
        raise ScheduleError(
            f"with {stages} stages, prefetch must be an integer from 0 to {stages - 1}, "
            f"not {prefetch!r}."
        )
    if not schedule.placements[stage].position:
        raise ScheduleError(
            f"{schedule.name(stage)} is stored whole, so there is no loop to load it ahead in. "
            f"Put it inside a serial loop of its consumers with compute_at first."
        )
    return schedule.placed(stage, pipeline=Pipeline(stages, prefetch % stages))
