"""The tree of loops that a schedule's positions imply.

At each depth, the stages that are tied deeper than that share a loop. The loops at one depth are
sorted so that producers come first; if they cannot be, the schedule is refused.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser_dsl.analysis.axis_maps import same_loop
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.schedule import Placement, Schedule


@dataclass(frozen=True, eq=False)
class Nest:
    """A loop. It is `loops[depth]` of each of its members, the stages computed inside it."""

    depth: int
    members: tuple[int, ...]
    body: Tree


Tree = tuple[Nest | int, ...]  # a number stands for the statement that computes that stage


class Tie(NamedTuple):
    """Two stages share their first `depth` loops."""

    first: int
    second: int
    depth: int


def ties(math: Math, schedule: Schedule) -> list[Tie]:
    found = []
    for number in math.stages:
        placement, consumers = schedule.placements[number], math.consumers[number]
        if placement.position:
            found += [Tie(number, consumer, placement.position) for consumer in consumers]
        if placement.computed_with and consumers:
            found.append(Tie(number, consumers[0], placement.computed_with))
    for first, *others in schedule.groups:
        found += [Tie(first, other, len(schedule.placements[first].loops)) for other in others]
    for (first, *others), depth in schedule.sharing:
        found += [Tie(first, other, depth) for other in others]
    return found


def loop_tree(schedule: Schedule) -> Tree:
    math = computed(schedule)

    def build(members: Sequence[int], depth: int, tied: list[Tie]) -> Tree:
        tied = [tie for tie in tied if tie.depth > depth]
        groups = partition(math, schedule.placements, members, tied, depth)
        owner = {member: group for group in groups for member in group}
        inside: dict[int, list[Tie]] = {group[0]: [] for group in groups}
        for tie in tied:
            inside[owner[tie.first][0]].append(tie)
        return tuple(
            Nest(depth, group, build(group, depth + 1, inside[group[0]]))
            if depth < len(schedule.placements[group[0]].loops)
            else group[0]
            for group in groups
        )

    members = [number for number, stage in math.stages.items() if not stage.is_input]
    return build(members, 0, ties(math, schedule))


def partition(
    math: Math,
    placements: Mapping[int, Placement],
    members: Sequence[int],
    tied: Sequence[Tie],
    depth: int,
) -> list[tuple[int, ...]]:
    """The groups of `members` that share a loop at `depth`, in the order in which they run."""
    if len(members) == 1:
        return [tuple(members)]
    leader = {member: member for member in members}

    def lead(member: int) -> int:
        while leader[member] != member:
            leader[member] = leader[leader[member]]
            member = leader[member]
        return member

    for tie in tied:
        leader[lead(tie.first)] = lead(tie.second)
    groups: dict[int, list[int]] = {}
    for member in members:
        groups.setdefault(lead(member), []).append(member)

    needs: dict[int, set[int]] = {group: set() for group in groups}
    for consumer in members:
        for producer in math.stages[consumer].producers:
            if producer not in leader:
                continue
            if lead(producer) != lead(consumer):
                needs[lead(consumer)].add(lead(producer))
            elif not shares(math, placements, producer, consumer, depth):
                raise ScheduleError(_why_not_shared(math, placements, producer, consumer, depth))
    order = _sorted(needs)
    if len(order) < len(groups):
        raise ScheduleError(_why_cyclic(math, [g for n, g in groups.items() if n not in order]))
    return [tuple(groups[group]) for group in order]


def shares(
    math: Math, placements: Mapping[int, Placement], producer: int, consumer: int, depth: int
) -> bool:
    """Whether the two may run in one loop at `depth`."""
    mine, theirs = placements[producer].axes, placements[consumer].axes
    return same_loop(math, producer, mine, depth, consumer, theirs, depth)


def _sorted(needs: dict[int, set[int]]) -> list[int]:
    """A topological order that otherwise keeps the given one. It leaves out what a cycle blocks."""
    keys = list(needs)
    waiting = [len(needs[key]) for key in keys]
    readers: dict[int, list[int]] = {key: [] for key in keys}
    for place, key in enumerate(keys):
        for needed in needs[key]:
            readers[needed].append(place)
    ready = [place for place, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(keys[heapq.heappop(ready)])
        for place in readers[order[-1]]:
            waiting[place] -= 1
            if not waiting[place]:
                heapq.heappush(ready, place)
    return order


def _why_not_shared(
    math: Math, placements: Mapping[int, Placement], producer: int, consumer: int, depth: int
) -> str:
    made, read = math.stages[producer].name, math.stages[consumer].name
    for number, name in ((producer, made), (consumer, read)):
        if depth >= len(loops := placements[number].loops):
            return f"{made} and {read} cannot share {depth + 1} loops: {name} has {len(loops)}."
    mine, theirs = placements[producer].loops[depth], placements[consumer].loops[depth]
    if math.stages[producer].update:
        return f"{made} is an update, so no element of it is final until all its loops have ended."
    if producer in math.bases:
        return f"{made} is the base of the update {read}, so it must be complete before that."
    if math.reduces(producer, mine.axis):
        return (
            f"{read} would read {made} inside its reduction loop {mine.name!r} (axis {depth}), "
            f"before the reduction is complete."
        )
    return (
        f"{made} and {read} would share loop {depth}, but an iteration of {read}'s "
        f"{theirs.name!r} reads elements that the same iteration of {made}'s {mine.name!r} "
        f"does not compute."
    )


def _why_cyclic(math: Math, blocked: list[list[int]]) -> str:
    shared = next(group for group in blocked if len(group) > 1)
    between = (math.downstream(shared) & math.upstream(shared)) - set(shared)
    others = between or {member for group in blocked if group is not shared for member in group}
    inside, outside = (
        ", ".join(stage.name for number, stage in math.stages.items() if number in numbers)
        for numbers in (shared, others)
    )
    return (
        f"{inside} would share a loop, but {outside} must run after part of that loop and "
        f"before the rest."
    )


def restricted(tree: Tree, stages: Collection[int]) -> Tree:
    """`tree` with only `stages` in it."""
    kept: list[Nest | int] = []
    for item in tree:
        if isinstance(item, int):
            kept += [item] if item in stages else []
        elif members := tuple(member for member in item.members if member in stages):
            kept.append(Nest(item.depth, members, restricted(item.body, stages)))
    return tuple(kept)


def nests(tree: Tree) -> Iterator[Nest]:
    """Every loop in `tree`, outer ones first."""
    for item in tree:
        if isinstance(item, Nest):
            yield item
            yield from nests(item.body)


def members_of(item: Nest | int) -> tuple[int, ...]:
    return item.members if isinstance(item, Nest) else (item,)
