"""Specialise, then generalise: which compiled kernel serves a problem.

The first few shapes of some math each get a kernel with constant extents. If more come that differ
from those in outer sizes alone, such sizes become arguments, and shapes whose params are equal
share one kernel. The lengths of rows are kept constant for longer, since they matter more. Then a
kernel is told only a bound on them and what divides them, and has the params of the longest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from fuser_dsl import locks, settings
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem
from fuser_dsl.ir.rewrite import Rewriter, evaluate
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning.choice import Choice
from fuser_dsl.planning.registry import Params, Scheduler
from fuser_dsl.planning.segments import is_extent
from fuser_dsl.planning.variants import Variant
from fuser_dsl.runtime import binaries

SPECIALISED = 3  # shapes of one family that get kernels of their own
SPECIALISED_ROWS = 6  # and lengths of rows
_SHORT_ROWS = (128, 512)  # the first bounds on a length; the others are powers of two
_CPU_LANES = 32  # a shorter row would be all tail, so it stays constant
_ROOM = 2**30  # what offsets may grow to: half of 32 bits, since ragged tiles overhang


def shared(problem: Problem, choice: Choice, scheduler: Scheduler | None) -> Variant:
    """The kernel to run, given the shapes that this process has seen."""
    with _choosing:
        return _history(settings.cache_dir()).variant(problem, choice, scheduler)


Sizes = Mapping[Expr, int]


@dataclass
class _Family:
    """The sizes that some problems have had."""

    specialised: set[tuple[int, ...]] = field(default_factory=set)
    first: Sizes = field(default_factory=dict)
    changed: set[Expr] = field(default_factory=set)

    def changing(self, sizes: Sizes, most: int) -> list[Expr]:
        """Which are to be arguments. None are, in the first `most` shapes."""
        self.note(sizes)
        now = tuple(sizes.values())
        if len(self.specialised) < most or now in self.specialised:
            self.specialised.add(now)
            return []
        return self.among(sizes)

    def note(self, sizes: Sizes) -> None:
        self.first = {**sizes, **self.first}
        self.changed.update(size for size, n in sizes.items() if n != self.first[size])

    def among(self, sizes: Sizes) -> list[Expr]:
        """An axis of extent 1 has no stride, and so is a layout of its own."""
        return [size for size, n in sizes.items() if n > 1 and size in self.changed]


@dataclass
class _History:
    variants: dict[Hashable, Variant] = field(default_factory=dict)
    families: dict[Hashable, _Family] = field(default_factory=lambda: defaultdict(_Family))

    def variant(self, problem: Problem, choice: Choice, scheduler: Scheduler | None) -> Variant:
        steps = repr(choice.schedule.steps)
        if known := self.variants.get((problem.signature, steps)):
            return known
        general, model = (None, None) if choice.origin == "tuned" else self._generalised(problem)
        params = choice.params
        if model and scheduler and choice.origin == "heuristic":
            longest = scheduler.suggest(model)  # which may want another kind of kernel altogether
            params = longest if type(longest) is type(params) else params
        recipe = steps if params is None else params
        if general and (known := self.variants.get((general.signature, recipe))):
            return known
        exact = Variant.of(choice.schedule, problem)
        if general and not binaries.is_cached(exact.program):
            variant = _lowered(general, choice.schedule, params, scheduler)
            if variant and variant.program.index_dtype is exact.program.index_dtype:
                return self._remembered((general.signature, recipe), variant)
        return self._remembered((problem.signature, steps), exact)

    def _remembered(self, key: Hashable, variant: Variant) -> Variant:
        if len(self.variants) >= binaries.MAX_LOADED:
            del self.variants[next(iter(self.variants))]
        self.variants[key] = variant
        return variant

    def _generalised(self, problem: Problem) -> tuple[Problem | None, Problem | None]:
        """The problem with sizes as arguments. If rows are among them, also that of the longest."""
        outer = {size: problem.sizes[size] for size in outer_sizes(problem)}
        inner = {size: n for size, n in problem.sizes.items() if size not in outer}
        kind = problem.math.digest, problem.target
        (everything := self.families[kind]).note(outer)
        lengths = {size: n for size, n in inner.items() if is_extent(size)}
        rows = everything.changing(lengths, SPECIALISED_ROWS)
        if rows := [size for size in rows if problem.target.is_cuda or inner[size] >= _CPU_LANES]:
            bounded = _with_bounded_rows(problem, rows)
            model, changing = _longest(bounded), everything.among(outer)
        else:
            bounded, model = problem, None
            changing = self.families[kind, frozenset(inner.items())].changing(outer, SPECIALISED)
        found = limits(model or problem, changing) if changing else []
        dynamic = (*bounded.dynamic, *zip(changing, found, strict=True))
        return replace(bounded, dynamic=dynamic) if dynamic else None, model


def _with_bounded_rows(problem: Problem, rows: Sequence[Expr]) -> Problem:
    """Only a GPU needs its vectors aligned. The longer the rows, the more widths are told apart."""
    stages, dynamic, multiples = problem.math.stages, [], []
    tensors = (stages[number] for number in (*problem.layouts, *problem.math.output_stages))
    widest = MAX_ALIGNMENT // max(2, min(x.dtypes[0].itemsize for x in tensors))
    for size in rows:
        length = problem.sizes[size]
        limit = next((n for n in _SHORT_ROWS if n >= length), _rounded_up(length, bits=0))
        dynamic.append((size, limit))
        widths = [width for width, least in ((widest, 1024), (2, 2048)) if limit >= least]
        if problem.target.is_cuda and (fit := [n for n in widths if length % n == 0]):
            multiples.append((size, fit[0]))
    return replace(problem, dynamic=tuple(dynamic), multiples=tuple(multiples))


def _longest(bounded: Problem) -> Problem:
    """The problem whose rows are as long as they may be, and on a GPU no better aligned."""
    multiples, is_aligned = dict(bounded.multiples), not bounded.target.is_cuda
    lengths = {size: n - multiples.get(size, not is_aligned) for size, n in bounded.dynamic}
    given = {bounded.arguments[size]: length for size, length in lengths.items()}
    layouts = {
        n: replace(x, strides=tuple(evaluate(s, given) for s in bounded.compiled_strides(n)))
        for n, x in bounded.layouts.items()
    }
    sizes = {**bounded.sizes, **lengths}
    return replace(bounded, sizes=sizes, layouts=layouts)


_choosing = locks.fork_safe()


@cache
def _history(cache_dir: Path) -> _History:
    return _History()


def _lowered(
    general: Problem, schedule: Schedule, params: Params | None, scheduler: Scheduler | None
) -> Variant | None:
    """None if the schedule needs to know one of the sizes, as it does to bind it to threads."""
    try:
        if scheduler is None or params is None:
            return Variant.of(schedule, general)
        return Variant.of(scheduler.apply(general, params), general, params)
    except ScheduleError:
        return None


def outer_sizes(problem: Problem) -> list[Expr]:
    """The sizes that are not the length of the rows of any input or output."""
    math, rows = problem.math, []
    for number in (*problem.layouts, *math.output_stages):
        shape = math.stages[number].shape
        strides = zip(problem.strides(number), problem.shape(number), strict=True)
        moving = [(stride, axis) for axis, (stride, n) in enumerate(strides) if stride and n > 1]
        if len(moving) > 1:
            rows.append(shape[min(moving)[1]])
    return sorted(
        filter(is_extent, problem.sizes.keys() - set(find("size", *rows))),
        key=lambda size: size.value,
    )


def limits(problem: Problem, sizes: Sequence[Expr]) -> list[int]:
    """How far each of `sizes` may grow while 32-bit indices stay wide enough.

    The limits are round numbers that rise evenly, so that most shapes arrive at the same ones.
    """
    trial = replace(problem, dynamic=tuple((size, 2**62) for size in sizes), multiples=())
    known = Rewriter(trial.compiled_sizes)
    arguments = known.each(sizes)
    domains = {tuple(root.args[0] for root in s.roots) for s in problem.math.stages.values()}
    reaches = {*arguments, *(index.mul(*known.each(domain)) for domain in domains)}
    for number in problem.layouts:
        shape = known.each(problem.math.stages[number].shape)
        reaches.update(map(index.mul, shape, trial.compiled_strides(number)))

    def fits(values: Sequence[int]) -> bool:
        given = dict(zip(arguments, values, strict=True))
        return all(evaluate(reach, given) <= _ROOM for reach in reaches)

    found = [_rounded_up(problem.sizes[size], bits=0) for size in sizes]
    if not fits(found):
        return [_rounded_up(problem.sizes[size], bits=4) for size in sizes]
    while True:
        grown = list(found)
        grown[found.index(min(found))] *= 2
        if not fits(grown):
            return found
        found = grown


def _rounded_up(n: int, bits: int) -> int:
    """The next number with at most `bits` significant bits; with none, the next power of two."""
    unit = 1 << max(0, (n - 1).bit_length() - bits)
    return -(-n // unit) * unit
