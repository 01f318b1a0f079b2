"""Primitives that say where a stage is computed, relative to its consumers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import Terms, counterparts, refitted, to_producer
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.legality import checked
from fuser_dsl.analysis.ordering import loop_tree, nests, shares
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import Loop, ParallelType, Placement, Schedule
from fuser_dsl.primitives.editing import completed, loops_of, require_computed, require_position

DEEPEST = -1


def compute_at(schedule: Schedule, stage: int, consumer: int, position: int) -> Schedule:
    require_computed(schedule, stage)
    depth = len(loops_of(schedule, consumer))
    if stage == consumer or stage not in schedule.math.upstream([consumer]):
        raise ScheduleError(f"{schedule.name(consumer)} does not depend on {schedule.name(stage)}.")
    if position != DEEPEST:
        require_position(schedule, consumer, position)
        return _compute_at(schedule, stage, consumer, position)
    for position in range(depth, 0, -1):
        attempt = try_compute_at(schedule, stage, consumer, position)
        if attempt and _repeated_reductions(attempt) <= _repeated_reductions(schedule):
            return attempt
    return _compute_at(schedule, stage, consumer, 0)


def store_at(schedule: Schedule, stage: int, consumer: int, position: int) -> Schedule:
    require_computed(schedule, stage)
    require_position(schedule, consumer, position)
    name, placement = schedule.name(stage), schedule.placements[stage]
    around = [nest for nest in nests(loop_tree(schedule)) if {stage, consumer} <= set(nest.members)]
    if stage == consumer or position >= min(placement.position, len(around)):
        raise ScheduleError(
            f"{name} must be computed inside more than {position} of the loops of "
            f"{schedule.name(consumer)}, to be stored outside the rest. Use compute_at first."
        )
    if placement.pipeline:
        raise ScheduleError(f"{name} is a circular buffer, which has slots of its own.")
    return schedule.placed(stage, stored_at=position)


def try_compute_at(schedule: Schedule, stage: int, consumer: int, position: int) -> Schedule | None:
    try:
        return checked(_compute_at(schedule, stage, consumer, position))
    except ScheduleError:
        return None


def _repeated_reductions(schedule: Schedule) -> set[Expr]:
    """The phantom loops that would run a whole reduction again and again."""
    reductions = [n for n, stage in schedule.math.stages.items() if stage.reduction or stage.scan]
    terms = [axis for number in reductions for axis in schedule.placements[number].axes]
    return {x for x in axes.leaves(*terms) if x.op == "phantom" and x.args[0] is not index.ONE}


def _compute_at(before: Schedule, stage: int, consumer: int, position: int) -> Schedule:
    schedule = before.placed(stage, inlined=False, stored_at=None)
    math = computed(schedule)
    path = math.downstream([stage]) & math.upstream([consumer])
    moved = [number for number in reversed(list(math.stages)) if number in path - {consumer}]
    for number in moved:
        depth, readers = schedule.placements[number].position, math.consumers[number]
        fits = (
            shares(math, schedule.placements, number, r, d) for r in readers for d in range(depth)
        )
        if number != stage and depth >= position and all(fits):
            continue  # it is in those loops already, and deeper
        guide = next(reader for reader in readers if reader in path)
        schedule = _following(schedule, number, guide, position)
        schedule = schedule.placed(number, position=position, computed_with=0)

    # Whoever else reads a moved stage must now run in the same loops.
    shared = schedule.placements[consumer].loops[:position]
    elsewhere = counterparts(math, consumer, [loop.axis for loop in shared])
    for number in moved:
        for reader in math.consumers[number]:
            agrees = (shares(math, schedule.placements, number, reader, d) for d in range(position))
            if reader not in path and not all(agrees):
                schedule = _with_prefix(schedule, reader, shared, elsewhere[reader])
    return _dragging_producers(before, schedule, moved)


def _following(schedule: Schedule, stage: int, guide: int, position: int) -> Schedule:
    """`schedule` with the first `position` loops of `stage` made those of its consumer `guide`."""
    math, placement = computed(schedule), schedule.placements[stage]
    shared = schedule.placements[guide].loops[:position]
    if all(shares(math, schedule.placements, stage, guide, depth) for depth in range(position)):
        spare = [loop for loop in placement.loops[position:] if not domains.is_phantom(loop.axis)]
        return schedule.placed(stage, loops=(*placement.loops[:position], *spare))
    terms = to_producer(math, stage, guide, tuple(loop.axis for loop in shared))
    return _with_prefix(schedule, stage, shared, terms)


def _with_prefix(schedule: Schedule, stage: int, shared: Sequence[Loop], terms: Terms) -> Schedule:
    """`stage` gets `shared` as its first loops: over `terms`, or phantoms where it has none."""
    old = schedule.placements[stage].loops
    prefix: list[Loop] = []
    for loop, term in zip(shared, terms, strict=True):
        taken = [earlier.axis for earlier in prefix]
        if (
            term is None
            or axes.extent(term) is not loop.extent
            or not domains.disjoint([*taken, term])
        ):
            term = domains.fresh_phantom(loop.extent, [*taken, *filter(None, terms)])
        prefix.append(replace(loop, axis=term))
    loops = list(completed(schedule.math.stages[stage], prefix, old))
    if not schedule.placements[stage].position:
        loops = _with_own_bindings(loops, len(prefix), old)
    return schedule.placed(stage, loops=tuple(loops))


def _with_own_bindings(loops: list[Loop], shared: int, old: Sequence[Loop]) -> list[Loop]:
    """Where an axis was split and bound before, what is left of it is treated the same way."""
    result = loops[:shared]
    for loop in loops[shared:]:
        leaves = axes.leaves(loop.axis)
        before = [x for x in old if axes.leaves(x.axis) == leaves[:1]]
        whole = len(leaves) == 1 and leaves[0] in axes.solve({x.axis: x.axis for x in before})
        kinds = {x.kind for x in before} - {ParallelType.serial}
        lost = kinds and kinds.isdisjoint(x.kind for x in loops + result)
        if whole and lost and [axes.leaves(x.axis) for x in loops[shared:]].count(leaves) == 1:
            result += (replace(x, axis=refitted(x.axis, leaves[0], loop.axis)) for x in before)
        else:
            result.append(loop)
    return result if domains.disjoint([loop.axis for loop in result]) else loops


def _dragging_producers(before: Schedule, schedule: Schedule, settled: Sequence[int]) -> Schedule:
    """Keeps producers inside the consumers whose loops have changed since `before`."""
    math = computed(schedule)
    for number in reversed(list(math.stages)):
        position = schedule.placements[number].position
        if not position or number in settled:
            continue
        for reader in math.consumers[number]:
            old, new = before.placements[reader].axes, schedule.placements[reader].axes
            if old[:position] != new[:position]:
                position = _same_place(old[:position], new, schedule.placements[reader].position)
                schedule = _following(schedule, number, reader, position)
                schedule = schedule.placed(number, position=position, computed_with=0)
                break
    return schedule


def _same_place(outside: Sequence[Expr], loops: Sequence[Expr], least: int) -> int:
    """How many of `loops` fix all that the loops `outside` did, or else `least`."""
    real = [axis for axis in outside if not domains.is_phantom(axis)]
    for position in range(least, len(loops) + 1):
        fixed = axes.solve({axis: axis for axis in loops[:position]})
        if all(axis in fixed for axis in real):
            return position
    return least


def compute_root(schedule: Schedule, stage: int) -> Schedule:
    require_computed(schedule, stage)
    loops = completed(schedule.math.stages[stage], (), schedule.placements[stage].loops)
    rooted = schedule.placed(
        stage, loops=loops, position=0, computed_with=0, inlined=False, pipeline=None
    )
    if schedule.placements[stage].inlined:
        return _releasing_producers(rooted, stage)
    return _dragging_producers(schedule, rooted, [stage])


def _releasing_producers(schedule: Schedule, stage: int) -> Schedule:
    """What `stage` reads can no longer be computed inside the consumers that it was inlined in."""
    for producer in computed(schedule).stages[stage].producers:
        if schedule.placements[producer].position:
            schedule = compute_root(schedule, producer)
    return schedule


def compute_with(schedule: Schedule, stage: int, position: int) -> Schedule:
    require_computed(schedule, stage)
    placement, math = schedule.placements[stage], computed(schedule)
    loops_of(schedule, stage)
    if not math.consumers[stage]:
        raise ScheduleError(f"{schedule.name(stage)} has no consumer to be computed with.")
    first = math.consumers[stage][0]
    if position == DEEPEST:
        position = 0
        while shares(math, schedule.placements, stage, first, position):
            position += 1
    require_position(schedule, first, position)
    if position < placement.position:
        raise ScheduleError(
            f"{schedule.name(stage)} is stored at position {placement.position}, so it cannot be "
            f"computed further out, at {position}."
        )
    moved = _following(schedule, stage, first, position).placed(stage, computed_with=position)
    return _dragging_producers(schedule, moved, [stage])


def share_loops(schedule: Schedule, stages: Sequence[int], position: int) -> Schedule:
    if len(set(stages)) < max(2, len(stages)):
        raise ScheduleError("it takes two or more tensors, each given once.")
    for stage in stages:
        require_computed(schedule, stage)
        require_position(schedule, stage, position)
    return replace(schedule, sharing=(*schedule.sharing, (tuple(stages), position)))


def compute_inline(schedule: Schedule, stages: Sequence[int]) -> Schedule:
    math = schedule.math
    for number in stages:
        require_computed(schedule, number)
        stage = math.stages[number]
        if not stage.is_elementwise:
            raise ScheduleError(
                f"{stage.name} is a {stage.op}, which needs loops of its own and cannot be "
                f"inlined. compute_at puts it inside a consumer."
            )
        if any(math.stages[reader].library for reader in math.consumers[number]):
            raise ScheduleError(f"a library call reads {stage.name}, so it must be stored.")
        if number in math.output_stages:
            raise ScheduleError(
                f"{stage.name} is an output, so it must be stored. recompute(consumers) gives "
                f"its consumers a copy that can be inlined."
            )
    inlined = {n: replace(Placement.initial(math.stages[n]), inlined=True) for n in stages}
    return schedule.updated(inlined)
