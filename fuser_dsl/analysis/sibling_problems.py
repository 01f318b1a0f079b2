"""The problem that a family of siblings is compiled for, given that of the whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser_dsl.analysis.siblings import LENGTH, Family, Sibling
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.problem import Layout, Problem
from fuser_dsl.ir.rewrite import substitute
from fuser_dsl.ir.scalar import Ref


def problem_of(family: Family, whole: Problem) -> Problem:
    """A flat family has the length of its longest member, and takes each one's as an argument."""
    overwrites = set.intersection(*(_overwrites(member, whole) for member in family.members))
    layouts = {}
    for number in (x for x in family.math.inputs if isinstance(x, int)):
        each = [whole.layouts[member.stages[number]] for member in family.members]
        strides = (1,) * len(family.math.stages[number].axes) if family.is_flat else each[0].strides
        layouts[number] = Layout(strides, min(layout.alignment for layout in each))
        if not family.is_flat and any(layout.strides != strides for layout in each):
            raise ScheduleError("siblings that do the same must have inputs with the same strides.")
    own = replace(whole, math=family.math, layouts=layouts, overwrites=tuple(sorted(overwrites)))
    if not family.is_flat:
        return own
    for member in family.members:
        _require_flat(family, member, whole, [ref for ref, _ in overwrites])
    lengths = [member.length for member in family.members if member.length]
    most = max(index.bounds(substitute(length, whole.compiled_sizes))[1] for length in lengths)
    sizes = {**whole.sizes, LENGTH: max(map(whole.value, lengths))}
    return replace(own, sizes=sizes, dynamic=(*whole.dynamic, (LENGTH, int(most))))


def _overwrites(member: Sibling, whole: Problem) -> set[tuple[Ref, int]]:
    """It may overwrite only what no other sibling reads."""
    own = {old: new for new, old in enumerate(member.stages)}
    return {
        (Ref(own[ref.stage], ref.component), own[given])
        for ref, given in whole.overwrites
        if ref.stage in own and given in own and own.keys() >= whole.math.downstream([given])
    }


def _require_flat(family: Family, member: Sibling, whole: Problem, in_place: Sequence[Ref]) -> None:
    written = (ref.stage for ref in family.math.outputs if ref not in in_place)
    stored = (x for x in (*family.math.inputs, *written) if isinstance(x, int))
    tensors = [member.stages[n] for n in stored if family.math.stages[n].axes]
    if len({steps_of(whole, number) for number in tensors}) > 1 or not all(
        is_dense(whole, n) for n in tensors
    ):
        name = whole.math.stages[tensors[0]].name
        raise ScheduleError(
            f"the tensors beside {name} are empty, or do not all lie alike without gaps."
        )


def steps_of(problem: Problem, number: int) -> tuple[tuple[int, int], ...]:
    """The stride and the extent of each axis along which a tensor moves."""
    return tuple(
        x for x in zip(problem.strides(number), problem.shape(number), strict=True) if x[1] != 1
    )


def is_dense(problem: Problem, number: int) -> bool:
    span = 1
    for stride, extent in sorted(steps_of(problem, number)):
        span = span * extent if stride == span else 0
    return span > 0
