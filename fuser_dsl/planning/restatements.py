"""Other ways to state a fusion's math, which may give it better kernels.

A kernel holds only reductions over the same axes, and cannot read what it updates. A short
reduction or update gets out of the way by becoming elementwise, and a long sum by being taken a row
at a time. A table is a cut that saves work. Each keeps the numbers of the stages.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import prod

from fuser_dsl.analysis.inlining import fold
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Reduction, ScalarInput, Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.reducers import COMBINERS, REDUCERS, combined
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning.choice import is_tuned
from fuser_dsl.planning.costs import cost, is_shared, work
from fuser_dsl.planning.dataflow import BOUNDARIES, TABLE, Dataflow
from fuser_dsl.planning.segmenter import Segmenter

MAX_UNROLLED = 8  # terms of a reduction, or points of an update that may meet in one element
_LEAST_REUSE, _LEAST_WORK = 16, 16  # of a table: reads of each element, and its plain ops
_LEAST_READS = 2**16  # in all: fewer cannot repay a launch
_CLEAR_GAIN = 0.8  # the measure is rough: a smaller gain in it has been a loss in time

Stages = Iterator[tuple[int, Stage]]


def cheapest(problem: Problem) -> Segmenter:
    """The segmenter of the problem, or of a restatement whose kernels cost clearly less."""
    best = Segmenter(problem)
    for restate in (_selected, _by_rows, _unrolled, _tabulated):
        if changed := dict(restate(best.flow)):
            math = replace(best.flow.math, stages={**best.flow.math.stages, **changed})
            other = Segmenter(replace(problem, math=math))
            if _is_better(other.kernels, best.kernels):
                best = other
    return best


def _is_better(new: Sequence[Problem], old: Sequence[Problem]) -> bool:
    """Kernels that both have do not count. No kernel that was tuned may be lost."""
    common = {x.math.digest for x in new} & {x.math.digest for x in old}
    gained, lost = ([x for x in each if x.math.digest not in common] for each in (new, old))
    return cost(gained) < _CLEAR_GAIN * cost(lost) and not any(map(is_tuned, lost))


def _fixed(flow: Dataflow, root: Expr) -> int | None:
    """Its extent, unless that depends on a number that the caller passes, as in an export."""
    passed = {x.size for x in flow.math.inputs if isinstance(x, ScalarInput)}
    extent = axes.extent(root)
    return flow.problem.value(extent) if passed.isdisjoint(find("size", extent)) else None


def _points(flow: Dataflow, roots: Sequence[Expr]) -> list[dict[Expr, Expr]]:
    """All their values, if those are few."""
    counts = [_fixed(flow, root) or 0 for root in roots]
    if not 0 < prod(counts) <= MAX_UNROLLED:
        return []
    points = product(*(map(index.lift, range(count)) for count in counts))
    return [dict(zip(roots, point, strict=True)) for point in points]


def _selected(flow: Dataflow) -> Stages:
    """scatter(x, j, y)[i, k] = where(k == j[i], y[i], x[i, k]), as for the gradient of a gather."""
    for number, stage in flow.stages.items():
        update = stage.update
        if not update or update.guard is not TRUE or not find("clamped", *update.place):
            continue
        if (donor := flow.donors.get(Ref(number))) and flow.is_given(donor.stage):
            continue  # in place, it costs only what it writes
        places = list(zip(update.place, stage.axes, strict=True))
        own = {x: axis for x, axis in places if x.op == "root" and _are_as_long(flow, x, axis)}
        element = update.base
        for point in _points(flow, [root for root in update.domain if root not in own]):
            at = Rewriter(own | point)
            tests = (_equal(at(x), axis) for x, axis in places if own.get(x) is not axis)
            new = at(stage.values[0])
            new = combined(update.combiner, element, new) if update.combiner else new
            element = scalar.where(reduce(partial(scalar.apply, "and"), tests), new, element)
        if element is not update.base:
            yield number, replace(stage, values=(element,), update=None, loops=None)


def _are_as_long(flow: Dataflow, a: Expr, b: Expr) -> bool:
    first, second = (_fixed(flow, root) or axes.extent(root) for root in (a, b))
    return first == second


def _equal(a: Expr, b: Expr) -> Expr:
    return scalar.apply("eq", scalar.cast(a, DataType.Int), scalar.cast(b, DataType.Int))


def _plain_reductions(flow: Dataflow) -> Iterator[tuple[int, Stage, Reduction]]:
    for number, stage in flow.stages.items():
        if stage.reduction and stage.reduction.reducer in COMBINERS and stage.guard is TRUE:
            yield number, stage, stage.reduction


def _unrolled(flow: Dataflow) -> Stages:
    """sum(x, [1]) = x[:, 0] + x[:, 1] + x[:, 2], as for the coordinates of a distance."""
    for number, stage, reduction in _plain_reductions(flow):
        if terms := [Rewriter(x).each(stage.values) for x in _points(flow, reduction.axes)]:
            reducer = REDUCERS[reduction.reducer]
            (total,) = reduce(reducer.combine, terms, reducer.identity((stage.values[0].dtype,)))
            values = (scalar.cast(total, stage.dtypes[0]),)
            yield number, replace(stage, values=values, reduction=None, loops=None)


def _tabulated(flow: Dataflow) -> Stages:
    """A small tensor that is costly, and is broadcast across rows, is stored by itself."""
    chains: dict[int, int] = {}  # the work along the heaviest path of elementwise stages
    for number, stage in flow.stages.items():
        before = max((chains[producer] for producer in stage.producers), default=0)
        chains[number] = before + work(stage) if stage.is_elementwise else 0
        for read in stage.reads:
            table = flow.stages[source := read.value.stage]
            if chains[source] < _LEAST_WORK or table.op in BOUNDARIES or source in flow.math.bases:
                continue
            least = max(_LEAST_REUSE * flow.problem.elements(source), _LEAST_READS)
            is_reused = read.args[0] is TRUE and flow.domain(number) >= least
            if is_reused and not is_shared(flow.problem, stage, read.args[1:]):
                yield source, replace(table, op=TABLE)


def _by_rows(flow: Dataflow) -> Stages:
    """sum(f(x, max(x, [1])), [0, 1]) = sum(sum(f(...), [1]), [0]), as for a loss after a softmax.

    The sum along each row takes the place of `f`.
    """
    totals = [x for x in _plain_reductions(flow) if len(x[1].reduced) > 1]
    math, rows = flow.math, _row_axes(flow.stages) if totals else {}
    for number, stage, reduction in totals:
        kept = [x for x in reduction.axes if x in rows[number]]
        folded = [x for x in reduction.axes if x not in kept]
        if not (kept and folded) or len(stage.producers) != 1:
            continue
        terms = math.stages[place := stage.producers[0]]
        is_private = math.consumers[place] == (number,) and place not in math.output_stages
        if not (is_private and terms.is_elementwise) or terms.op in BOUNDARIES:
            continue
        old = *stage.axes, *kept, *folded
        new, count = axes.roots(map(axes.extent, old)), len(old) - len(folded)
        whole = fold(replace(math, stages={place: terms, number: stage}), frozenset([place]))
        values = Rewriter(dict(zip(old, new, strict=True))).each(whole.stages[number].values)
        inner, outer = (
            Reduction(reduction.reducer, x) for x in (new[count:], new[len(stage.axes) : count])
        )
        yield (
            place,
            Stage(f"{stage.name}.rows", stage.op, new[:count], (values[0].dtype,), values, inner),
        )
        row = scalar.read(Ref(place), values[0].dtype, new[:count])
        yield number, replace(stage, values=(row,), reduction=outer, loops=None)


def _row_axes(stages: Mapping[int, Stage]) -> dict[int, set[Expr]]:
    """For each stage, its roots along which the results of the nearest earlier reductions vary."""
    found: dict[int, set[Expr]] = {}
    for number, stage in stages.items():
        found[number] = set()
        for read in stage.reads:
            source = stages[read.value.stage]
            varying = source.axes if source.reduction else found[read.value.stage]
            places = zip(source.axes, read.args[1:], strict=True)
            found[number].update(find("root", *(x for axis, x in places if axis in varying)))
    return found
