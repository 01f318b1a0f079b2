"""Primitives that propagate one stage's loops and bindings to others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import counterparts
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.legality import bound
from fuser_dsl.ir.expr import find
from fuser_dsl.ir.schedule import Loop, ParallelType, Schedule
from fuser_dsl.primitives.editing import completed, loops_of, plain_kind, require_position
from fuser_dsl.primitives.loops import sharers


def transform_like(
    schedule: Schedule, reference: int, position: int, stages: Sequence[int] | None
) -> Schedule:
    require_position(schedule, reference, position)
    math, model = computed(schedule), loops_of(schedule, reference)[:position]
    chosen = set(math.stages if stages is None else stages) - {reference}
    shared = {key for key, members in sharers(schedule).items() if len(members) > 1}
    changed = {}
    for number, terms in counterparts(math, reference, [loop.axis for loop in model]).items():
        if number not in chosen:
            continue
        stage, placement = math.stages[number], schedule.placements[number]
        existing = {domains.anonymous(loop.axis): loop for loop in placement.loops}
        wanted = [loop for depth, loop in enumerate(placement.loops) if (number, depth) in shared]
        fixed = [loop.axis for loop in wanted]
        for loop, term in zip(model, terms, strict=True):
            # A phantom would repeat a whole reduction, and might be confused with a shared one.
            if term and not (
                find("phantom", term)
                and (stage.reduction or stage.scan or stage.update or find("phantom", *fixed))
            ):
                known = existing.get(domains.anonymous(term))
                wanted.append(replace(known, axis=term) if known else Loop(term, loop.name))
        changed[number] = replace(placement, loops=completed(stage, wanted, placement.loops))
    return schedule.updated(changed)


def parallelize_like(
    schedule: Schedule,
    reference: int,
    position: int,
    stages: Sequence[int] | None,
    kinds: Sequence[str] | None,
) -> Schedule:
    require_position(schedule, reference, position)
    math, model = computed(schedule), loops_of(schedule, reference)[:position]
    chosen = set(math.stages if stages is None else stages) - {reference}
    sharing = sharers(schedule)
    changed = {}
    for number, terms in counterparts(math, reference, [loop.axis for loop in model]).items():
        if number not in chosen:
            continue
        wanted = {
            domains.anonymous(term): plain_kind(loop)
            for loop, term in zip(model, terms, strict=True)
            if term and plain_kind(loop) is not ParallelType.serial
            if kinds is None or loop.kind.value in kinds
        }
        placement = schedule.placements[number]
        loops = [
            replace(loop, kind=wanted.get(domains.anonymous(loop.axis), loop.kind))
            for loop in placement.loops
        ]
        changed[number] = replace(placement, loops=tuple(loops))
    rebound = {
        (sharing[number, depth], depth): loop.kind
        for number, placement in changed.items()
        for depth, loop in enumerate(placement.loops)
        if len(sharing[number, depth]) > 1 and loop != schedule.placements[number].loops[depth]
    }
    schedule = schedule.updated(changed)
    for (members, depth), kind in rebound.items():
        schedule = bound(schedule, members, depth, kind)
    return schedule


def bounded_transform(
    schedule: Schedule,
    reference: int,
    position: int,
    backward: Sequence[int],
    forward: Sequence[int],
    bindings: bool,
    boundary: bool,
) -> Schedule:
    """Transforms the stages between `reference` and those `backward` and `forward` of it.

    Without `boundary` those are left alone, unless one lies on the way to another.
    """
    math = schedule.math
    chosen: set[int] = set()
    for ends, toward, back in (
        (backward, math.upstream, math.downstream),
        (forward, math.downstream, math.upstream),
    ):
        between = toward([reference]) & back(ends)
        last = {end for end in ends if toward([end]) & between <= {end}}
        chosen |= between if boundary else between - last
    stages = sorted(chosen)
    schedule = transform_like(schedule, reference, position, stages)
    return parallelize_like(schedule, reference, position, stages, None) if bindings else schedule
