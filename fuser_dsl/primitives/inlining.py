"""Primitives that move many stages into their consumers' loops, as far as those loops agree."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import counterparts, same_loop, to_producer
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.legality import EXCLUSIVE
from fuser_dsl.analysis.ordering import Tie, partition, shares, ties
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import BLOCK, ParallelType, Placement, Schedule
from fuser_dsl.primitives.editing import require_position


def inline_most(schedule: Schedule, stages: Sequence[int] | None) -> Schedule:
    return _Inliner(schedule, stages, lambda _stage, _axis: True).run()


def inline_at(
    schedule: Schedule,
    reference: int,
    position: int,
    stages: Sequence[int] | None,
    best_effort: bool,
) -> Schedule:
    require_position(schedule, reference, position)
    math = computed(schedule)
    terms = counterparts(math, reference, schedule.placements[reference].axes[:position])
    allowed = {n: {domains.anonymous(t) for t in found if t} for n, found in terms.items()}

    def may_share(stage: int, axis: Expr) -> bool:
        return domains.anonymous(axis) in allowed.get(stage, ())

    result = _Inliner(schedule, stages, may_share).run()
    for number in () if best_effort else stages or ():
        if number not in math.stages or math.stages[number].is_input or not math.consumers[number]:
            continue
        placement = result.placements[number]
        left = [
            loop for loop in placement.loops[placement.position :] if may_share(number, loop.axis)
        ]
        if left:
            raise ScheduleError(
                f"{schedule.name(number)} can share only {placement.position} loops with its "
                f"consumers, and not {left[0].name!r}. Pass best_effort=True to stop there."
            )
    return result


class _Inliner:
    """Goes inward one depth at a time, from consumers to producers, tying what may be tied."""

    def __init__(
        self,
        schedule: Schedule,
        stages: Collection[int] | None,
        may_share: Callable[[int, Expr], bool],
    ) -> None:
        self.schedule, self.may_share = schedule, may_share
        self.math = computed(schedule)
        self.placements = dict(schedule.placements)
        self.chosen = set(self.math.stages if stages is None else stages)

    def run(self) -> Schedule:
        members = [number for number, stage in self.math.stages.items() if not stage.is_input]
        self._descend(members, 0, ties(self.math, self.schedule))
        return self.schedule.updated(self.placements)

    def _descend(self, members: Sequence[int], depth: int, tied: list[Tie]) -> None:
        inside = set(members)
        tied = [tie for tie in tied if tie.depth > depth and tie.first in inside]
        groups = partition(self.math, self.placements, members, tied, depth)
        group_of = {member: group for group in map(set, groups) for member in group}
        for stage in reversed(members):
            old, consumers = self.placements[stage], self.math.consumers[stage]
            if stage not in self.chosen or old.position != depth or not consumers or old.pipeline:
                continue
            if stage in self.math.bases or self._is_unfinished(stage, depth):
                continue
            alone = len(group_of[stage]) == 1
            if (new := self._deeper(stage, depth, alone)) is None:
                continue
            self.placements[stage] = new
            more = [Tie(stage, consumer, depth + 1) for consumer in consumers]
            group = group_of[consumers[0]]
            if alone and all(consumer in group for consumer in consumers):
                group.add(stage)  # it has edges into this group only, so it closes no cycle
                group_of[stage] = group
            elif merged := self._merged(members, tied + more, depth):
                group_of = {member: group for group in map(set, merged) for member in group}
            else:
                self.placements[stage] = old
                continue
            tied += more
        for shared in partition(self.math, self.placements, members, tied, depth):
            if len(shared) > 1:
                self._descend(shared, depth + 1, tied)

    def _is_unfinished(self, stage: int, depth: int) -> bool:
        """Whether the stage is a scan that threads have shared out further out."""
        scan, outside = self.math.stages[stage].scan, self.placements[stage].loops[:depth]
        return bool(scan and any(x.kind in BLOCK and scan.runs_along(x.axis) for x in outside))

    def _merged(self, members: Sequence[int], tied: list[Tie], depth: int) -> list[tuple[int, ...]]:
        """The groups under these ties, or none if they are illegal."""
        try:
            groups = partition(self.math, self.placements, members, tied, depth)
        except ScheduleError:
            return []
        shared = [group for group in groups if len(group) > 1]
        kinds = ({self.placements[m].loops[depth].kind for m in group} for group in shared)
        return groups if all(len(kind) == 1 for kind in kinds) else []

    def _deeper(self, stage: int, depth: int, alone: bool) -> Placement | None:
        """The stage's placement one loop further in, if its consumers' loops allow it."""
        placement, consumers = self.placements[stage], self.math.consumers[stage]
        if any(depth >= len(self.placements[consumer].loops) for consumer in consumers):
            return None
        theirs = self.placements[consumers[0]].loops[depth]
        loops = list(placement.loops)
        if not shares(self.math, self.placements, stage, consumers[0], depth):
            if not alone or not self._may_repeat(stage, depth):
                return None
            phantom = domains.fresh_phantom(theirs.extent, placement.axes)
            loops.insert(depth, replace(theirs, axis=phantom))
        elif not self.may_share(stage, loops[depth].axis):
            return None
        if loops[depth].kind is ParallelType.serial and alone:
            loops[depth] = replace(loops[depth], kind=theirs.kind)
        twice = theirs.kind in EXCLUSIVE and [loop.kind for loop in loops].count(theirs.kind) > 1
        if loops[depth].kind is not theirs.kind or twice:
            return None
        deeper = replace(placement, loops=tuple(loops), position=depth + 1)
        trial = {consumer: self.placements[consumer] for consumer in consumers} | {stage: deeper}
        agreed = all(shares(self.math, trial, stage, consumer, depth) for consumer in consumers)
        return deeper if agreed else None

    def _may_repeat(self, stage: int, depth: int) -> bool:
        """Whether to enter a loop over an axis that the stage lacks, to share the next that it has.

        A reduction is never repeated.
        """
        consumer = self.math.consumers[stage][0]
        mine, theirs = self.placements[stage].axes, self.placements[consumer].axes
        terms = to_producer(self.math, stage, consumer, theirs)
        real = next((d for d in range(depth, len(terms)) if terms[d]), depth)
        if real == depth or not same_loop(self.math, stage, mine, depth, consumer, theirs, real):
            return False
        repeats = any(axis.args[-1] is not index.ONE for axis in theirs[depth:real])
        reduces = not self.math.stages[stage].is_elementwise
        return self.may_share(stage, mine[depth]) and not (repeats and reduces)
