"""What the primitives share: checks of their arguments, and edits to loops and to the graph."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.ordering import ties
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, scalar
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Loop, ParallelType, Placement, Schedule

MAX_NAME = 120  # characters in the name of a merged loop


def loops_of(schedule: Schedule, stage: int) -> tuple[Loop, ...]:
    if schedule.placements[stage].inlined:
        raise ScheduleError(
            f"{schedule.name(stage)} is inlined, so it has no loops or storage. "
            f"compute_root() gives it some."
        )
    return schedule.placements[stage].loops


def loop_at(schedule: Schedule, stage: int, axis: int) -> Loop:
    loops = loops_of(schedule, stage)
    if not 0 <= axis < len(loops):
        raise ScheduleError(f"{schedule.name(stage)} has {len(loops)} loops, and no axis {axis}.")
    return loops[axis]


def require_position(schedule: Schedule, stage: int, position: int) -> None:
    if not 0 <= position <= (count := len(loops_of(schedule, stage))):
        raise ScheduleError(
            f"{schedule.name(stage)} has {count} loops, so a position in them is from 0 to {count}."
        )


def require_computed(schedule: Schedule, stage: int) -> None:
    if schedule.math.stages[stage].is_input:
        raise ScheduleError(
            f"{schedule.name(stage)} is an input, which is read where it lies. "
            f"Schedule a copy of it, made with cache_after()."
        )


def require_unshared(schedule: Schedule, stage: int, axis: int) -> None:
    """Refuses to change a loop that other stages run in too."""
    for tie in ties(computed(schedule), schedule):
        if stage in (tie.first, tie.second) and axis < tie.depth:
            other = schedule.name(tie.second if tie.first == stage else tie.first)
            raise ScheduleError(
                f"loop {loop_at(schedule, stage, axis).name!r} (axis {axis}) of "
                f"{schedule.name(stage)} is shared with {other}. Transform loops before sharing "
                f"them, or only those from axis {tie.depth} on."
            )


def completed(stage: Stage, wanted: Iterable[Loop], old: Sequence[Loop]) -> tuple[Loop, ...]:
    """Loops that cover `stage`: those of `wanted` that fit, then the rest, much as in `old`."""
    first: list[Loop] = []
    rest: list[tuple[tuple[int, ...], Loop]] = []

    def terms() -> list[Expr]:
        return [loop.axis for loop in first] + [loop.axis for _, loop in rest]

    for loop in wanted:
        if domains.disjoint([*terms(), loop.axis]):
            first.append(loop)
    for place, loop in enumerate(old):
        real = all(leaf.op == "root" for leaf in axes.leaves(loop.axis))
        if real and domains.disjoint([*terms(), loop.axis]):
            rest.append(((place,), loop))
    for axis in domains.missing(stage, terms()):
        leaves = set(axes.leaves(axis))
        related = (place for place, loop in enumerate(old) if leaves & set(axes.leaves(loop.axis)))
        key = (next(related, len(old)), *domains.significance(axis))
        rest.append((key, Loop(axis, axis_name(stage, axis))))
    return (*first, *(loop for _, loop in sorted(rest, key=lambda pair: pair[0])))


def plain_kind(loop: Loop) -> ParallelType:
    """The binding that another stage takes from this loop. An instruction is one stage's own."""
    plain = {ParallelType.mma: ParallelType.unroll, ParallelType.bulk: ParallelType.serial}
    return plain.get(loop.kind, loop.kind)


def axis_name(stage: Stage, axis: Expr) -> str:
    """The name that splitting and merging the stage's own loops would have given `axis`."""
    names = {root: name for name, root in stage.named_loops}
    for term in axes.lineage([axis]):
        if sources := [names[source] for source in axes.children(term)]:
            names[term] = joined_name(*sources) if term.op == "join" else f"{sources[0]}.{term.op}"
        names.setdefault(term, f"b{term.value}")
    return names[axis]


def joined_name(outer: str, inner: str) -> str:
    """A long name is abridged, or each split that is merged again would double it."""
    name = f"{outer}*{inner}"
    return name if len(name) <= MAX_NAME else f"{name[:16]}~{zlib.crc32(name.encode()):08x}"


def next_number(schedule: Schedule) -> int:
    """The number that the next new stage gets."""
    return min(0, *schedule.placements, *schedule.origins) - 1


def fresh_name(schedule: Schedule, name: str) -> str:
    taken = {stage.name for stage in schedule.math.stages.values()}
    numbered = (f"{name}{n}" for n in range(2, len(taken) + 3))
    return name if name not in taken else next(n for n in numbered if n not in taken)


def copy_of(number: int, stage: Stage, name: str) -> Stage:
    """A stage that copies `stage`, with the same names for its loops."""
    refs = (Ref(number, component) for component in range(len(stage.dtypes)))
    values = tuple(scalar.read(ref, stage.dtypes[ref.component], stage.axes) for ref in refs)
    loops = tuple(pair for pair in stage.named_loops if pair[1] in stage.axes)
    return Stage(
        name, "set", stage.axes, stage.dtypes, values, loops=None if stage.update else loops
    )


def handing_over(schedule: Schedule, old: int, new: int) -> Schedule:
    """`new` has taken the loops of `old`, and now takes its place wherever they are shared."""
    sharing = tuple(
        (tuple(new if stage == old else stage for stage in stages), depth)
        for stages, depth in schedule.sharing
    )
    return replace(schedule, sharing=sharing)


def with_output_moved(schedule: Schedule, old: int, new: int) -> Schedule:
    """Wherever `old` was an output, or the new value of an input, `new` is."""

    def moved(ref: Ref) -> Ref:
        return ref._replace(stage=new) if ref.stage == old else ref

    math = schedule.math
    updates = {target: moved(ref) for target, ref in math.updates.items()}
    return replace(
        schedule, math=replace(math, outputs=(*map(moved, math.outputs),), updates=updates)
    )


def with_stages(
    schedule: Schedule,
    replacements: Mapping[int, Mapping[int, Stage]],
    placements: Mapping[int, Placement],
) -> Schedule:
    """`schedule` with each key of `replacements` giving way to those stages, in that order."""
    stages: dict[int, Stage] = {}
    for number, stage in schedule.math.stages.items():
        stages.update(replacements.get(number, {number: stage}))
    return replace(schedule.updated(placements), math=replace(schedule.math, stages=stages))
