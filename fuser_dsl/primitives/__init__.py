"""The primitives: the only code that makes a new schedule.

Each is a pure function from a schedule to a schedule, whose other arguments are JSON: stages by
number and loops by position. `apply` runs one, checks the result and records the step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

from fuser_dsl.analysis.legality import checked
from fuser_dsl.analysis.siblings import families
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.schedule import Schedule, Step
from fuser_dsl.primitives import (
    caching,
    decomposition,
    inlining,
    loops,
    meshes,
    online,
    positions,
    propagation,
    reductions,
    storage,
)


def side_by_side(schedule: Schedule, steps: Sequence[Sequence[Sequence[Any]]]) -> Schedule:
    """Each family of siblings takes its own steps, and each sibling a range of blocks."""
    if schedule.steps:
        raise ScheduleError("it schedules the whole fusion, so it must be the only step.")
    if len(found := families(schedule.math)) != len(steps):
        raise ScheduleError(f"the fusion has {len(found)} families of siblings, not {len(steps)}.")
    each = (replay(x.math, starmap(Step, own)) for x, own in zip(found, steps, strict=True))
    return replace(schedule, families=tuple(each))


# Stored schedules use these names and the names of the functions' arguments.
PRIMITIVES: dict[str, Callable[..., Schedule]] = {
    function.__name__: function
    for function in (
        loops.split,
        loops.merge,
        loops.reorder,
        loops.tile,
        loops.parallelize,
        loops.tensorize,
        loops.align_vectors,
        loops.name_axis,
        positions.compute_at,
        positions.store_at,
        positions.compute_root,
        positions.compute_with,
        positions.compute_inline,
        positions.share_loops,
        inlining.inline_at,
        inlining.inline_most,
        propagation.transform_like,
        propagation.parallelize_like,
        propagation.bounded_transform,
        caching.cache_after,
        caching.cache_before,
        caching.cache_fork,
        caching.recompute,
        caching.name_tensor,
        decomposition.decompose,
        reductions.rfactor,
        reductions.group_reductions,
        reductions.skip_masked,
        online.online,
        storage.set_memory_type,
        storage.set_allocation_domain,
        storage.circular_buffer,
        storage.bypass_cache,
        meshes.set_device_mesh,
        side_by_side,
    )
}


def apply(schedule: Schedule, step: Step) -> Schedule:
    if schedule.families:
        raise ScheduleError("the fusion runs side by side, so schedule its siblings instead.")
    result = checked(PRIMITIVES[step.primitive](schedule, **step.arguments))
    new = result.placements.keys() - schedule.placements.keys()
    added = {number: (len(schedule.steps), result.name(number)) for number in new}
    return replace(result, steps=(*schedule.steps, step), origins={**schedule.origins, **added})


def replay(math: Math, steps: Iterable[Step]) -> Schedule:
    """The schedule that `steps` make of `math`. They may come from a file, so each is checked."""
    schedule = Schedule.initial(math)
    for step in steps:
        try:
            schedule = apply(schedule, step)
        except (ScheduleError, LookupError, TypeError, ValueError) as error:
            cause = error if isinstance(error, ScheduleError) else f"it is malformed ({error!r})."
            raise ScheduleError(
                f"Step {len(schedule.steps) + 1} of the schedule, {step.primitive}, "
                f"does not apply to this math: {cause}"
            ) from error
    return schedule
