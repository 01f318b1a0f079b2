"""Primitives that add copies of a stage. The copy that each returns has the lowest number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.schedule import Placement, Schedule
from fuser_dsl.primitives.editing import (
    copy_of,
    fresh_name,
    handing_over,
    loops_of,
    next_number,
    plain_kind,
    require_computed,
    with_output_moved,
    with_stages,
)


def _readers(schedule: Schedule, stage: int, consumers: Sequence[int] | None) -> Sequence[int]:
    readers = schedule.math.consumers[stage]
    if not readers:
        raise ScheduleError(f"nothing reads {schedule.name(stage)}.")
    strangers = [schedule.name(number) for number in consumers or () if number not in readers]
    if strangers or (consumers is not None and not consumers):
        raise ScheduleError(
            f"{schedule.name(stage)} is read by {', '.join(map(schedule.name, readers))}. "
            f"Choose one or more of those{f', not {strangers[0]}' if strangers else ''}."
        )
    return readers if consumers is None else consumers


def _iteration_loops(schedule: Schedule, stage: int) -> Placement:
    """A placement for a copy of `stage`: its loops, less the reduction's, at its position."""
    placement, described = schedule.placements[stage], schedule.math.stages[stage]
    if described.update:
        return Placement.initial(copy_of(stage, described, ""))
    loops = (loop for loop in placement.loops if not schedule.math.reduces(stage, loop.axis))
    return Placement(tuple(replace(x, kind=plain_kind(x)) for x in loops), placement.position)


def cache_after(schedule: Schedule, stage: int, consumers: Sequence[int] | None) -> Schedule:
    """The consumers read a new copy of `stage`."""
    loops_of(schedule, stage)
    stages, number = schedule.math.stages, next_number(schedule)
    copy = copy_of(stage, stages[stage], fresh_name(schedule, f"{stages[stage].name}.cache"))
    readers = _readers(schedule, stage, consumers)
    edits = {n: {n: stages[n].redirected({stage: number})} for n in readers}
    edits[stage] = {stage: stages[stage], number: copy}
    placement = (
        Placement.initial(copy) if stages[stage].is_input else _iteration_loops(schedule, stage)
    )
    unjoined = replace(schedule.placements[stage], computed_with=0)
    return with_stages(schedule, edits, {number: placement, stage: unjoined})


def cache_before(schedule: Schedule, stage: int) -> Schedule:
    """A new stage does the work of `stage`, which becomes a copy of it."""
    require_computed(schedule, stage)
    loops_of(schedule, stage)
    old, placement, number = (
        schedule.math.stages[stage],
        schedule.placements[stage],
        next_number(schedule),
    )
    worker = replace(old, name=fresh_name(schedule, f"{old.name}.cache"), layout=None)
    copy = replace(copy_of(number, old, old.name), layout=old.layout)
    placements = {
        number: Placement(placement.loops, placement.position),
        stage: replace(placement, loops=_iteration_loops(schedule, stage).loops),
    }
    groups = tuple(tuple(number if n == stage else n for n in group) for group in schedule.groups)
    edited = with_stages(schedule, {stage: {number: worker, stage: copy}}, placements)
    return handing_over(replace(edited, groups=groups), stage, number)


def cache_fork(schedule: Schedule, stage: int) -> Schedule:
    """A new copy of `stage` becomes the output, so that `stage` itself need not be global."""
    math, old = schedule.math, schedule.math.stages[stage]
    if stage not in math.output_stages or not math.consumers[stage] or old.is_input:
        raise ScheduleError(
            f"cache_fork is for a computed output that other tensors read, and {old.name} is not "
            f"one. Use cache_before() or cache_after()."
        )
    number = next_number(schedule)
    copy = replace(copy_of(stage, old, fresh_name(schedule, f"{old.name}.fork")), layout=old.layout)
    placement = replace(_iteration_loops(schedule, stage), position=0)
    edited = with_stages(schedule, {stage: {stage: old, number: copy}}, {number: placement})
    return with_output_moved(edited.placed(stage, computed_with=0), stage, number)


def name_tensor(schedule: Schedule, stage: int, name: str) -> Schedule:
    """Renames a stage that a step made."""
    if not isinstance(name, str) or not name:
        raise ScheduleError(f"a name must be a string that is not empty, not {name!r}.")
    name = name if name == schedule.name(stage) else fresh_name(schedule, name)
    return with_stages(
        schedule, {stage: {stage: replace(schedule.math.stages[stage], name=name)}}, {}
    )


def recompute(schedule: Schedule, stage: int, consumers: Sequence[int]) -> Schedule:
    """The consumers get their own unscheduled copy of `stage` and of all that it is made from."""
    require_computed(schedule, stage)
    stages, readers = schedule.math.stages, _readers(schedule, stage, consumers)
    needed = schedule.math.upstream([stage])
    originals = [n for n, original in stages.items() if n in needed and not original.is_input]
    moves = {n: next_number(schedule) - place for place, n in enumerate(originals)}
    edits = {n: {n: stages[n].redirected({stage: moves[stage]})} for n in readers}
    placements = {}
    for n in originals:
        name = fresh_name(schedule, f"{stages[n].name}.copy")
        copy = replace(stages[n].redirected(moves), name=name, layout=None)
        edits[n] = {n: stages[n], moves[n]: copy}
        placements[moves[n]] = replace(
            Placement.initial(copy), inlined=schedule.placements[n].inlined
        )
    return with_stages(schedule, edits, placements)
