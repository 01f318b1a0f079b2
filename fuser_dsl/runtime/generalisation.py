"""Specialise, then generalise: which compiled kernel serves a problem.

The first few shapes of some math each get a kernel with constant extents. If more come that differ
from those in outer sizes alone, such sizes become arguments, and shapes whose params are equal
share one kernel.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from fuser_dsl import locks, settings
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import Rewriter, evaluate
from fuser_dsl.planning.choice import Choice
from fuser_dsl.planning.registry import Scheduler
from fuser_dsl.planning.segments import is_extent
from fuser_dsl.planning.variants import Variant
from fuser_dsl.runtime import binaries

SPECIALISED = 3  # shapes of one family that get kernels of their own
_ROOM = 2**30  # what offsets may grow to: half of 32 bits, since ragged tiles overhang


def shared(problem: Problem, choice: Choice, scheduler: Scheduler | None) -> Variant:
    """The kernel to run, given the shapes that this process has seen."""
    with _choosing:
        return _history(settings.cache_dir()).variant(problem, choice, scheduler)


@dataclass
class _History:
    variants: dict[Hashable, Variant] = field(default_factory=dict)
    families: dict[Hashable, set[tuple[int, ...]]] = field(default_factory=dict)

    def variant(self, problem: Problem, choice: Choice, scheduler: Scheduler | None) -> Variant:
        steps = repr(choice.schedule.steps)
        if known := self.variants.get((problem.signature, steps)):
            return known
        general = None if choice.origin == "tuned" else self._generalised(problem)
        recipe = steps if choice.params is None else choice.params
        if general and (known := self.variants.get((general.signature, recipe))):
            return known
        exact = Variant.of(choice.schedule, problem)
        if general and not binaries.is_cached(exact.program):
            variant = _lowered(general, choice, scheduler)
            if variant and variant.program.index_dtype is exact.program.index_dtype:
                self.variants[general.signature, recipe] = variant
                return variant
        self.variants[problem.signature, steps] = exact
        return exact

    def _generalised(self, problem: Problem) -> Problem | None:
        outer = outer_sizes(problem)
        inner = frozenset(item for item in problem.sizes.items() if item[0] not in outer)
        seen = self.families.setdefault((problem.math.digest, inner, problem.target), set())
        now = tuple(problem.sizes[size] for size in outer)
        if len(seen) < SPECIALISED or now in seen:
            seen.add(now)
            return None
        # An axis of extent 1 has no stride, and so is a layout of its own.
        changing = [
            size
            for place, size in enumerate(outer)
            if now[place] > 1 and any(earlier[place] != now[place] for earlier in seen)
        ]
        if not changing:
            return None
        dynamic = tuple(zip(changing, limits(problem, changing), strict=True))
        return replace(problem, dynamic=dynamic)


_choosing = locks.fork_safe()


@cache
def _history(cache_dir: Path) -> _History:
    return _History()


def _lowered(general: Problem, choice: Choice, scheduler: Scheduler | None) -> Variant | None:
    """None if the schedule needs to know one of the sizes, as it does to bind it to threads."""
    try:
        if scheduler is None or choice.params is None:
            return Variant.of(choice.schedule, general)
        return Variant.of(scheduler.apply(general, choice.params), general)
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
    trial = replace(problem, dynamic=tuple((size, 2**62) for size in sizes))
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
