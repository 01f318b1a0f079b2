"""Takes max(x), and sums that are linear in exp(x - max(x)), in one pass.

Element by element, the total carries a running maximum beside it. Over tiles, each tile is taken
against a *level*, the greatest element up to its end. Its own sums are then plain ones, which may
be tensorized, and only the step from one tile to the next rescales.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from math import inf

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.inlining import computed, written_out
from fuser_dsl.analysis.ordering import ties
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find, postorder
from fuser_dsl.ir.math import Math, Reduction, Scan, Stage
from fuser_dsl.ir.reducers import lowest
from fuser_dsl.ir.rewrite import Rewriter, rebuild, substitute
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Placement, Schedule
from fuser_dsl.primitives.editing import (
    fresh_name,
    loop_at,
    next_number,
    with_output_moved,
    with_stages,
)

Stages = dict[int, Stage]


def online(
    schedule: Schedule,
    maximum: int,
    total: int,
    weighted: Sequence[int] = (),
    axis: int | None = None,
) -> Schedule:
    """`total` gets the maximum as a second value, and `maximum` becomes a copy of that."""
    math = schedule.math
    top, sum_ = math.stages[maximum], math.stages[total]
    element = online_element(math, maximum, total)
    if element is None:
        raise ScheduleError(
            f"{top.name} and {sum_.name} must be max(x) and sum(exp(x - {top.name})), over the "
            f"same axes of the same floating-point x, with neither rfactored yet."
        )
    involved = math.downstream([maximum]) & math.upstream([total, *weighted])
    for tie in ties(computed(schedule), schedule):
        for number in involved.intersection(tie[:2]):
            raise ScheduleError(
                f"{schedule.name(number)} already shares loops. Call online before compute_at, "
                f"inlining and grouping."
            )
    if axis is not None:
        edited = _Tiler(schedule, maximum, total, element, axis).rewritten(weighted)
    elif weighted:
        raise ScheduleError(
            f"further sums are rescaled once a tile. Split the loop that {sum_.name} reduces, and "
            f"give its outer part as axis."
        )
    else:
        both = _paired(sum_, "online", scalar.const(1, element.dtype), element)
        edited = _with_maximum_copied(schedule, maximum, total, {total: both})
    return _without_unread(edited, involved - {maximum, total, *weighted})


def online_element(math: Math, maximum: int, total: int) -> Expr | None:
    """x on the axes of `total`, if the two stages are max(x) and sum(exp(x - max(x)))."""
    top, sum_ = math.stages[maximum], math.stages[total]
    reducers = [
        s.reduction and not s.reduction.partial and s.reduction.reducer for s in (top, sum_)
    ]
    if reducers != ["max", "sum"] or not top.dtypes[0].is_float:
        return None
    if top.guard is not TRUE or sum_.guard is not TRUE:
        return None

    mine, theirs = _real(top.axes) + _real(top.reduced), _real(sum_.axes) + _real(sum_.reduced)
    if list(map(axes.extent, mine)) != list(map(axes.extent, theirs)):
        return None
    units = {root: index.ZERO for root in top.roots if root not in mine}
    translate = Rewriter(units | dict(zip(mine, theirs, strict=True)))
    flatten = Rewriter({root: index.ZERO for root in sum_.roots if root not in theirs})

    # Compare the two with all that is elementwise written out.
    whole = written_out(math).stages
    peak = scalar.read(Ref(maximum), top.dtypes[0], translate.each(top.axes))
    x = translate(whole[maximum].values[0])
    expected = scalar.apply("exp", scalar.apply("sub", x, scalar.cast(peak, x.dtype)))
    exact = x.dtype in (DataType.Float, DataType.Double)
    same = exact and len(_real(top.axes)) == len(_real(sum_.axes))
    return (
        translate(top.values[0]) if same and flatten(whole[total].values[0]) is expected else None
    )


def _real(roots: Sequence[Expr]) -> list[Expr]:
    return [root for root in roots if axes.extent(root) is not index.ONE]


def _spread(indices: Sequence[Expr], source: Stage, target: Stage) -> tuple[Expr, ...]:
    """Indices of one stage as those of another, which has its shape up to axes of extent 1."""
    real = (x for x, size in zip(indices, source.shape, strict=True) if size is not index.ONE)
    return tuple(index.ZERO if size is index.ONE else next(real) for size in target.shape)


def _paired(stage: Stage, reducer: str, term: Expr, level: Expr) -> Stage:
    assert stage.reduction is not None
    dtypes, reduction = (*stage.dtypes, level.dtype), replace(stage.reduction, reducer=reducer)
    return replace(stage, dtypes=dtypes, values=(term, level), reduction=reduction)


def _with_maximum_copied(schedule: Schedule, maximum: int, total: int, made: Stages) -> Schedule:
    """`made` ends with the new total. It all goes where the maximum was."""
    top, both = schedule.math.stages[maximum], made[total]
    level = scalar.read(Ref(total, 1), both.dtypes[1], _spread(top.axes, top, both))
    loops = tuple(pair for pair in top.named_loops if pair[1] in top.axes)
    copy = replace(
        top, op="set", values=(scalar.cast(level, top.dtypes[0]),), reduction=None, loops=loops
    )
    placements = {n: Placement.initial(stage) for n, stage in made.items() if n != total}
    placements[maximum] = replace(
        Placement.initial(copy), memory=schedule.placements[maximum].memory
    )
    return with_stages(schedule, {maximum: made | {maximum: copy}, total: {}}, placements)


def _without_unread(schedule: Schedule, candidates: set[int]) -> Schedule:
    """The exponentials go too, unless something else needs them."""
    math, stages = schedule.math, dict(schedule.math.stages)
    for number in reversed(list(stages)):
        is_read = any(reader in stages for reader in math.consumers[number])
        if number in candidates - math.output_stages and not is_read:
            del stages[number]
    placements = {n: p for n, p in schedule.placements.items() if n in stages}
    return replace(schedule, math=replace(math, stages=stages), placements=placements)


def _whole(number: int, stage: Stage, indices: Sequence[Expr] | None = None) -> Expr:
    return scalar.read(Ref(number), stage.dtypes[0], tuple(indices or stage.axes))


class _Tiler:
    def __init__(
        self, schedule: Schedule, maximum: int, total: int, element: Expr, axis: int
    ) -> None:
        self._schedule, self._maximum, self._total = schedule, maximum, total
        self._numbers, math = count(next_number(schedule), -1), schedule.math
        constants = {n for n, stage in math.stages.items() if stage.op == "full"}
        self._folded = written_out(math, math.downstream([maximum]) | constants).stages
        self._made = self._levels(element, axis)

    def _name(self, number: int, suffix: str) -> str:
        return fresh_name(self._schedule, f"{self._schedule.name(number)}.{suffix}")

    def _levels(self, element: Expr, axis: int) -> Stages:
        """Each tile's peak, their running maximum, the exponentials against it, and their sum."""
        math, dtype = self._schedule.math, element.dtype
        sum_, loops = math.stages[self._total], self._schedule.placements[self._total].axes
        if not math.reduces(self._total, (loop := loop_at(self._schedule, self._total, axis)).axis):
            raise ScheduleError(f"axis must be a loop that {sum_.name} reduces, not {loop.name!r}.")
        tiles, inside = (
            [x for x in part if math.reduces(self._total, x)]
            for part in (loops[: axis + 1], loops[axis + 1 :])
        )
        terms = [*tiles, *domains.untransformed(inside, ())]
        roots = axes.roots([*sum_.shape, *map(axes.extent, terms)])
        kept, solved = (
            roots[: len(sum_.axes) + len(tiles)],
            axes.solve(dict(zip(terms, roots[len(sum_.axes) :], strict=True))),
        )
        each = substitute(element, {root: solved.get(root, index.ZERO) for root in sum_.reduced})
        within = Reduction("max", roots[len(kept) :], axes.overhang(solved.values()))
        first, second, third = (next(self._numbers) for _ in range(3))

        peaks = Stage(self._name(self._maximum, "tile"), "max", kept, (dtype,), (each,), within)
        greater = scalar.apply("maximum", *(scalar.operand(side, 0, dtype) for side in range(2)))
        finite = scalar.apply("maximum", _whole(first, peaks), lowest(dtype))  # -inf - -inf is NaN
        scan = Scan(kept[-1:], (greater,), (scalar.const(-inf, dtype),))
        levels = Stage(
            self._name(self._maximum, "level"), "cummax", kept, (dtype,), (finite,), scan=scan
        )
        self._level = _whole(second, levels, (*sum_.axes, *tiles))
        power = scalar.apply("exp", scalar.apply("sub", element, self._level))
        weights = Stage(self._name(self._total, "terms"), "exp", sum_.roots, (dtype,), (power,))
        self._weight = _whole(third, weights)
        both = _paired(sum_, "rescaled_total", self._weight, self._level)
        return {first: peaks, second: levels, third: weights, self._total: both}

    def rewritten(self, weighted: Sequence[int]) -> Schedule:
        schedule = _with_maximum_copied(self._schedule, self._maximum, self._total, self._made)
        for number in dict.fromkeys(weighted):
            schedule = self._weighted(schedule, number)
        return schedule

    def _weighted(self, schedule: Schedule, number: int) -> Schedule:
        """The sum is of the tile's own exponentials, and a new stage after it normalises."""
        old, moved = schedule.math.stages[number], list[Callable[[Expr], Expr]]()
        at = self._correspondence(number)
        term = self._linear(number, self._folded[number].values[0], at, moved)
        made, term = self._with_factor_stored(number, term)
        both = replace(
            _paired(old, "rescaled", term, at(self._level)), dtypes=(term.dtype,), layout=None
        )
        value = _whole(number, both)
        for scale in moved:
            value = scale(value)
        is_empty = index.less(index.mul(*map(axes.extent, old.reduced)), 1)
        value = scalar.cast(
            scalar.where(is_empty, scalar.const(0, value.dtype), value), old.dtypes[0]
        )
        loops, last = tuple(x for x in old.named_loops if x[1] in old.axes), next(self._numbers)
        name = self._name(number, "normalised")
        normalised = replace(old, name=name, op="mul", values=(value,), reduction=None, loops=loops)
        readers = schedule.math.consumers[number]
        edits = {n: {n: schedule.math.stages[n].redirected({number: last})} for n in readers}
        edits[number] = made | {number: both, last: normalised}
        new = {n: Placement.initial(stage) for n, stage in (made | {last: normalised}).items()}
        return with_output_moved(with_stages(schedule, edits, new), number, last)

    def _refusal(self, number: int) -> ScheduleError:
        name, top = self._schedule.name(number), self._schedule.name(self._maximum)
        return ScheduleError(
            f"{name} must be a plain sum, over the axis of {top}, of exp(x - {top}) times other "
            f"things. Those may use {top} and the total only if they do not vary along that axis."
        )

    def _correspondence(self, number: int) -> Rewriter:
        """Turns terms of the total into those of a weighted sum."""
        stages = self._schedule.math.stages
        stage, sum_ = self._folded.get(number), stages[self._total]
        if (
            stage is None
            or not stage.reduction
            or stage.reduction != Reduction("sum", stage.reduced)
        ):
            raise self._refusal(number)
        peak = next((read for read in stage.reads if read.value.stage == self._maximum), None)
        mine, theirs = _real(sum_.reduced), _real(stage.reduced)
        if not peak or list(map(axes.extent, mine)) != list(map(axes.extent, theirs)):
            raise self._refusal(number)
        given = dict.fromkeys(sum_.reduced, index.ZERO) | dict(zip(mine, theirs, strict=True))
        rows = _spread(peak.args[1:], stages[self._maximum], sum_)
        return Rewriter(given | dict(zip(sum_.axes, rows, strict=True)))

    def _linear(
        self, number: int, x: Expr, at: Rewriter, moved: list[Callable[[Expr], Expr]]
    ) -> Expr:
        """`x` with the tile's weight for the exponential. What normalises it goes to `moved`."""
        power, reduced = at(self._folded[self._total].values[0]), self._folded[number].reduced
        if x is power:
            return at(self._weight)
        places = [n for n, arg in enumerate(x.args) if power in postorder([arg])]
        place, others = (
            places[0] if places else -1,
            [y for n, y in enumerate(x.args) if n not in places],
        )
        is_mask = (
            x.op == "where" and place > 0 and others[-1].op == "const" and not others[-1].value
        )
        if len(places) != 1 or not (
            is_mask or x.op in ("mul", "cast") or (x.op, place) == ("div", 0)
        ):
            raise self._refusal(number)
        inner = self._linear(number, x.args[place], at, moved)
        late = self._schedule.math.downstream([self._maximum])
        if not any(read.value.stage in late for read in find("read", *others)):
            return rebuild(x, (*x.args[:place], inner, *x.args[place + 1 :]))
        if not set(find("root", *others)).isdisjoint(reduced):
            raise self._refusal(number)

        def normalise(y: Expr) -> Expr:
            args = [scalar.cast(arg, y.dtype) if arg.dtype.is_float else arg for arg in x.args]
            args[place] = y
            return scalar.where(*args) if is_mask else scalar.apply(x.op, *args)

        moved.append(normalise)
        return inner

    def _with_factor_stored(self, number: int, term: Expr) -> tuple[Stages, Expr]:
        """Weights that are rounded to a half type on their way into a product get a stage."""
        for widened in term.args if term.op == "mul" else ():
            is_ours = any(read.value == self._weight.value for read in find("read", widened))
            if is_ours and widened.op == "cast" and (factor := widened.args[0]).dtype.is_narrow:
                used = sorted(find("root", factor), key=lambda root: root.value)
                own = axes.roots(map(axes.extent, used))
                value = substitute(factor, dict(zip(used, own, strict=True)))
                stage = Stage(self._name(number, "weights"), "cast", own, (factor.dtype,), (value,))
                made = next(self._numbers)
                return {made: stage}, substitute(term, {factor: _whole(made, stage, used)})
        return {}, term
