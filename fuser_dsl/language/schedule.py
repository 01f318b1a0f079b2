"""`fuser_dsl.schedule`: steps that involve many tensors. An empty selection means all of them.

Each example starts from this fusion:

>>> from fuser_dsl import FusionDefinition, ops, schedule
>>> with FusionDefinition() as fd:
...     x = fd.define_tensor([8, 100], name="x")
...     y = (x + 1).named("y")
...     fd.add_output(total := ops.sum(y, [1]).named("total"))
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from fuser_dsl.analysis.siblings import families
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.language.current import current_history
from fuser_dsl.language.heuristics import (
    can_schedule,
    compute_heuristics,
    find_compatible_schedulers,
    schedule,
)
from fuser_dsl.language.history import naming, scheduling
from fuser_dsl.language.schedulable import Axis, Schedulable, member

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition

__all__ = [
    "align_vectors",
    "bounded_transform_backward",
    "bounded_transform_both",
    "bounded_transform_forward",
    "can_schedule",
    "compute_heuristics",
    "compute_inline",
    "find_compatible_schedulers",
    "group_reductions",
    "inline_at",
    "inline_most",
    "online",
    "parallelize_like",
    "schedule",
    "share_loops",
    "side_by_side",
    "skip_masked",
    "transform_like",
]

Tensors = Sequence[Schedulable]


def transform_like(
    reference_tv: Schedulable, selected_tensors: Tensors = (), pos: Axis = -1
) -> None:
    """Gives tensors the reference's splits, merges and order, for its first `pos` loops.

    >>> schedule.transform_like(total.split("r1", 20))
    >>> print(fd.loop_nest())
    allocate y
    for i0 in 8:
      for r1.outer in 5:
        for r1.inner in 20:
          y = add(x)
    for i0 in 8:
      for r1.outer in 5:
        for r1.inner in 20:
          total += y
    """
    with naming("schedule.transform_like", reference_tv):
        _propagate(
            "transform_like",
            reference_tv,
            pos,
            stages=_selected(reference_tv, selected_tensors),
        )


def parallelize_like(
    reference_tv: Schedulable,
    pos: Axis = -1,
    selected_tensors: Tensors = (),
    selected_parallel_types: Iterable[ParallelType] | ParallelType | str = (),
    propagate_padding: bool = True,
) -> None:
    """Binds loops as the reference binds the matching ones, among its first `pos`.

    >>> schedule.parallelize_like(total.parallelize("i0", "grid_x"))
    >>> print(fd.loop_nest())
    allocate y
    for i0 in 8:  # grid_x
      for i1 in 100:
        y = add(x)
    for i0 in 8:  # grid_x
      for r1 in 100:
        total += y
    """
    with naming("schedule.parallelize_like", reference_tv):
        given = selected_parallel_types
        listed = [given] if isinstance(given, ParallelType | str) else given
        kinds = sorted(member(ParallelType, kind).value for kind in listed)
        stages = _selected(reference_tv, selected_tensors)
        _propagate("parallelize_like", reference_tv, pos, stages=stages, kinds=kinds or None)


def inline_at(
    reference_tv: Schedulable,
    pos: Axis = -1,
    best_effort: bool = False,
    selected_tensors: Tensors = (),
) -> None:
    """Computes tensors inside those of their consumers' loops that match the reference's first.

    A selected tensor that cannot go that deep is refused, unless `best_effort`.

    >>> schedule.inline_at(total, "i0")
    >>> print(fd.loop_nest())
    for i0 in 8:
      allocate y
      for i1 in 100:
        y = add(x)
      for r1 in 100:
        total += y
    """
    with naming("schedule.inline_at", reference_tv, pos):
        stages = _selected(reference_tv, selected_tensors)
        _propagate("inline_at", reference_tv, pos, stages=stages, best_effort=bool(best_effort))


def inline_most(selected_tensors: Tensors = ()) -> None:
    """Computes tensors as deep inside their consumers as their loops agree.

    With no selection it acts on the fusion being defined, or else last defined or scheduled.

    >>> schedule.inline_most()
    >>> print(fd.loop_nest())
    for i0 in 8:
      for r1 in 100:
        y = add(x)
        total += y
    """
    with naming("schedule.inline_most"):
        if _any(selected_tensors):
            first = _first(selected_tensors)
            first._history.apply("inline_most", stages=first._numbers(selected_tensors))
        else:
            current_history().apply("inline_most", stages=None)


def compute_inline(tensors: Tensors) -> None:
    """`compute_inline` on each of `tensors`, as one step.

    >>> schedule.compute_inline([y])
    >>> print(fd.loop_nest())
    for i0 in 8:
      for r1 in 100:
        total += f(x)
    """
    with naming("schedule.compute_inline", tensors):
        if _any(tensors):
            first = _first(tensors)
            first._history.apply("compute_inline", stages=first._numbers(tensors))


def bounded_transform_backward(
    reference: Schedulable,
    pos: Axis,
    to: Tensors,
    propagate_parallel_type: bool = False,
    transform_boundary: bool = False,
) -> None:
    """`transform_like` on the tensors between the reference and its producers `to`.

    >>> schedule.bounded_transform_backward(total.split("i0", 4), -1, [x])
    >>> y.loop_names
    ('i0.outer', 'i0.inner', 'i1')
    """
    bounded_transform_both(reference, pos, to, (), propagate_parallel_type, transform_boundary)


def bounded_transform_forward(
    reference: Schedulable,
    pos: Axis,
    to: Tensors,
    propagate_parallel_type: bool = False,
    transform_boundary: bool = False,
) -> None:
    """`transform_like` on the tensors between the reference and its consumers `to`.

    >>> _ = y.split("i0", 4)
    >>> schedule.bounded_transform_forward(y, -1, [total], transform_boundary=True)
    >>> total.loop_names
    ('i0.outer', 'i0.inner', 'r1')
    """
    bounded_transform_both(reference, pos, (), to, propagate_parallel_type, transform_boundary)


def bounded_transform_both(
    reference: Schedulable,
    pos: Axis,
    backward_to: Tensors,
    forward_to: Tensors,
    propagate_parallel_type: bool = False,
    transform_boundary: bool = False,
) -> None:
    """Both of the bounded transforms at once."""
    with naming("schedule.bounded_transform", reference, pos):
        _propagate(
            "bounded_transform",
            reference,
            pos,
            backward=_selected(reference, backward_to) or [],
            forward=_selected(reference, forward_to) or [],
            bindings=bool(propagate_parallel_type),
            boundary=bool(transform_boundary),
        )


def group_reductions(reductions: Tensors) -> None:
    """Makes independent reductions with like loops share them, and their barriers.

    >>> with fd:
    ...     fd.add_output(peak := ops.max(x, [1]).named("peak"))
    >>> schedule.compute_inline([y])
    >>> schedule.group_reductions([total, peak])
    >>> print(fd.loop_nest())
    for i0 in 8:
      for r1 in 100:
        total += f(x)
        peak max= x
    """
    with naming("schedule.group_reductions", reductions):
        first = _first(reductions)
        first._history.apply("group_reductions", stages=first._numbers(reductions))


def share_loops(tensors: Tensors, pos: Axis = -1) -> None:
    """Runs the first `pos` loops of the tensors as one, though none need read another.

    >>> with fd:
    ...     fd.add_output(twice := (x * 2).named("twice"))
    >>> schedule.share_loops([y, twice], "i0")
    >>> print(fd.loop_nest())
    allocate y
    for i0 in 8:
      for i1 in 100:
        y = add(x)
      for i1 in 100:
        twice = mul(x)
    for i0 in 8:
      for r1 in 100:
        total += y
    """
    with naming("schedule.share_loops", tensors, pos):
        first = _first(tensors)
        arguments = {"stages": first._numbers(tensors), "position": first._position(pos)}
        first._history.apply("share_loops", **arguments)


def side_by_side(fusion: FusionDefinition, *by_hand: Callable[[FusionDefinition], object]) -> None:
    """Runs siblings, the parts of a fusion that share only inputs, in ranges of one grid.

    Siblings that do the same are a family. Each function schedules one family, which it is given as
    a definition of its own. Siblings that differ only in shape are a family too, if each takes all
    its elements alike, and their definition has tensors of one axis.

    >>> with FusionDefinition() as both:
    ...     both.add_output((both.define_tensor([8, 16]) * 2).named("twice"))
    ...     both.add_output(both.define_tensor([100]) * 2)
    >>> side_by_side(both, lambda each: each["twice"].split(0, 32).parallelize(0, "grid_x"))
    >>> print(both.loop_nest())
    for each of 2 siblings:
      for i0.outer in ceil(input_0.size(0) / 32):  # grid_x
        for i0.inner in 32:
          twice = mul(input_0)
    """
    with naming("schedule.side_by_side"):
        found = families(fusion._history.schedule.math)
        if len(by_hand) != len(found):
            raise ScheduleError(
                f"give a function for each of the {len(found)} families of siblings."
            )
        parts = [fusion._of(family.math) for family in found]
        for part, function in zip(parts, by_hand, strict=True):
            with scheduling(part._history):
                function(part)
        steps = [[[x.primitive, x.arguments] for x in part._history.steps] for part in parts]
        fusion._history.apply("side_by_side", steps=steps)


def online(
    maximum: Schedulable, total: Schedulable, *weighted: Schedulable, axis: Axis | None = None
) -> None:
    """Computes `max(x)` and `sum(exp(x - max(x)))` in one pass, in the loops of `total`.

    >>> with FusionDefinition() as fd:
    ...     x = fd.define_tensor([100], name="x")
    ...     peak = ops.max(x, [0]).named("peak")
    ...     fd.add_output(total := ops.sum(ops.exp(x - peak), [0]).named("total"))
    >>> schedule.online(peak, total)
    >>> print(fd.loop_nest())
    allocate total
    for r0 in 100:
      total online= x
    peak = total

    With `axis`, a loop of `total` over tiles, it rescales once a tile. Then it also takes sums that
    are `weighted` by those exponentials, and divides them by the total only at the end.

    >>> with FusionDefinition() as fd:
    ...     x, v = fd.define_tensor([100], name="x"), fd.define_tensor([100], name="v")
    ...     peak = ops.max(x, [0]).named("peak")
    ...     total = ops.sum(powers := ops.exp(x - peak), [0]).named("total")
    ...     fd.add_output(mean := ops.sum(powers / total * v, [0]).named("mean"))
    >>> schedule.online(peak, total.split("r0", 25), mean, axis="r0.outer")
    >>> schedule.transform_like(total)
    >>> schedule.share_loops([total, mean], "r0.outer")
    >>> schedule.inline_at(total, "r0.outer", best_effort=True)
    >>> print(fd.loop_nest())
    allocate total
    allocate mean
    for r0.outer in 4:
      allocate peak.tile
      for r1 in 25:
        peak.tile max= x
      peak.level = cummax(peak.tile)
      allocate total.terms
      for r0.inner in 25:
        total.terms = exp(x, peak.level)
      for r0.inner in 25:
        total online+= total.terms, peak.level
      for r0.inner in 25:
        mean online+= total.terms, v, peak.level
    peak = total
    mean.normalised = mul(mean, total)
    """
    with naming("schedule.online", maximum, total, *weighted):
        top, sum_, *others = _first([maximum])._numbers([maximum, total, *weighted])
        tiled = {"weighted": others, "axis": None if axis is None else total._axis(axis)}
        given = tiled if others or axis is not None else {}
        maximum._history.apply("online", maximum=top, total=sum_, **given)


def align_vectors() -> None:
    """Starts the vectors of each row at an aligned address, as rows of odd width need on a GPU.

    It acts on the fusion being defined, or else last defined or scheduled. The loops are listed as
    they were, and take up to one more vector when they run.

    >>> _ = total.split(1, 8).parallelize(2, "vectorize")
    >>> schedule.align_vectors()
    """
    with naming("schedule.align_vectors"):
        current_history().apply("align_vectors")


def skip_masked(sums: Tensors) -> None:
    """Lets the loops of these sums leave out the turns that a mask of indices rules out.

    The mask makes their terms zero, or puts -inf under an exponential. A NaN that it would have
    multiplied by zero then does not spread. The loops are listed as they were.
    """
    with naming("schedule.skip_masked", sums):
        first = _first(sums)
        first._history.apply("skip_masked", stages=first._numbers(sums))


def _any(tensors: Tensors | Schedulable) -> bool:
    return isinstance(tensors, Schedulable) or bool(tensors)


def _first(tensors: Tensors | Schedulable) -> Schedulable:
    first = next(iter(tensors), None) if isinstance(tensors, list | tuple | set) else tensors
    if not isinstance(first, Schedulable):
        raise ScheduleError(f"expected one or more tensors of a fusion, and got {tensors!r}.")
    return first


def _selected(reference: Schedulable, tensors: Tensors) -> list[int] | None:
    return _first([reference])._numbers(tensors) or None


def _propagate(primitive: str, reference: Schedulable, pos: Axis, **arguments: object) -> None:
    position = reference._position(pos)
    reference._history.apply(primitive, reference=reference._number, position=position, **arguments)
