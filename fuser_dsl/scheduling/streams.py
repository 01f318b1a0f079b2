"""How a fusion walks through memory: the strides of each read and write along each dimension."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, inf, prod

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem, dense_strides
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.scheduling.structure import Structure, structure_of

MINOR = 4  # a stream this many times smaller than the largest stays in cache, and decides nothing


@dataclass(frozen=True, eq=False)
class Stream:
    """One read of an input, or the write of an output."""

    tensor: int
    is_output: bool
    itemsize: int
    alignment: int
    strides: dict[Expr, int]
    elements: int
    is_plain: bool  # no shift, condition or gather


@lru_cache(maxsize=64)
def traffic(problem: Problem) -> Traffic:
    return Traffic(problem, structure_of(problem.math))


class Traffic:
    def __init__(self, problem: Problem, structure: Structure) -> None:
        self._problem, self._structure = problem, structure
        self.extents = {d: problem.value(axes.extent(d)) for d in structure.dimensions}
        self.streams = [stream for number in structure.stages for stream in self._streams(number)]
        largest = max((stream.elements for stream in self.streams), default=0)
        self.major = [stream for stream in self.streams if stream.elements * MINOR > largest]
        # Elementwise work follows its output. A reduction follows what it reads.
        leaders = sorted(
            self.streams,
            key=lambda s: (
                s not in self.major,
                s.is_output == bool(structure.reductions or structure.scans),
            ),
        )

        def stride(dimension: Expr) -> float:
            found = (s.strides[dimension] for s in leaders if s.strides[dimension])
            return next(found, inf) if self.extents[dimension] > 1 else inf

        # Outermost first. Of two that tie, as in a sliding window, the longer goes inside.
        self.order = sorted(structure.dimensions, key=lambda d: (-stride(d), self.extents[d]))

    def size(self, dimensions: Iterable[Expr]) -> int:
        return prod(self.extents[dimension] for dimension in dimensions)

    def most(self, dimensions: Iterable[Expr]) -> int | None:
        """What their size may grow to, if the kernel takes it as an argument."""
        size = Rewriter(self._problem.compiled_sizes)(index.mul(*map(axes.extent, dimensions)))
        return None if size.op == "const" else int(index.bounds(size)[1])

    def separate(self, chosen: Collection[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The other dimensions and the chosen ones, each in memory order."""
        return [d for d in self.order if d not in chosen], [d for d in self.order if d in chosen]

    def is_innermost(self, chosen: Collection[Expr]) -> bool:
        return not self.order or self.order[-1] in chosen

    @property
    def bytes(self) -> int:
        smallest_first = sorted(self.streams, key=lambda stream: stream.elements)
        return sum({s.tensor: s.elements * s.itemsize for s in smallest_first}.values())

    @property
    def sharing_reduced_axis(self) -> int:
        """How many ragged rows take a stretch each of one axis, as when offsets bound them."""
        reference = self._structure.skeleton.stages[self._structure.reference]
        along = set(find("root", *find("clamped", reference.guard))).intersection(self.extents)
        if not along.isdisjoint(reference.reduced):
            return 1
        read_along = {d for s in self.major if not s.is_output for d in along if s.strides[d]}
        return max(1, self.size(along - read_along))

    @property
    def itemsize(self) -> int:
        """The narrowest among the major streams. Masks of booleans do not count."""
        sizes = [stream.itemsize for stream in self.major] or [4]
        return min([size for size in sizes if size > 1] or sizes)

    def vector_width(self, merged: Sequence[Expr], streams: Iterable[Stream] | None = None) -> int:
        """The most lanes along `merged`, up to 16 bytes, that keep every major access aligned."""
        width = MAX_ALIGNMENT // self.itemsize
        contiguous = [s for s in streams or self.major if merged and s.strides[merged[-1]] == 1]
        for stream in contiguous:
            run, spanned = 1, []
            for dimension in reversed(merged):
                if stream.strides[dimension] != run and self.extents[dimension] > 1:
                    width = gcd(width, run)
                    break
                run *= self.extents[dimension]
                spanned.append(dimension)
            others = (stride for d, stride in stream.strides.items() if d not in spanned)
            width = gcd(
                width, max(1, stream.alignment // min(stream.itemsize, self.itemsize)), *others
            )
        return width if contiguous else 1

    def can_skew(self, row: Sequence[Expr]) -> bool:
        """Whether all large tensors have their rows at the same offsets, as a skew needs."""
        problem, structure = self._problem, self._structure
        if len(row) != 1 or not problem.target.is_cuda or problem.overwrites or structure.minor:
            return False
        (column,) = row
        terms = (structure.terms[number].get(column, column) for number in structure.stages)
        along = [s for s in self.streams if s.strides[column] or s in self.major]
        full = [s for s in along if s in self.major or structure.is_full(s.tensor)]
        return (
            all(term.op == "root" for term in terms)
            and all(s.is_plain and s.strides[column] == 1 for s in along)
            and all(s.alignment >= MAX_ALIGNMENT and s.strides == full[0].strides for s in full)
        )

    def needs_skew(self, row: Sequence[Expr], lanes: int) -> bool:
        """Whether vectors of so many lanes are wide with `schedule.align_vectors`, and only so."""
        length = Rewriter(self._problem.compiled_sizes)(index.mul(*map(axes.extent, row)))
        is_aligned = self.vector_width(row) >= lanes
        if self.most(row):  # the kernel will also meet other lengths
            is_aligned = is_aligned and index.alignment(length) % lanes == 0
        return not is_aligned and self.can_skew(row)

    def contiguous_suffix(self, dimensions: Sequence[Expr]) -> list[Expr]:
        """The innermost of `dimensions` that every stream walks through as if they were one."""
        suffix = list(dimensions[-1:])
        for outer in reversed(dimensions[:-1]):
            span = self.size(suffix)
            steady = (
                s.is_plain and s.strides[outer] == s.strides[suffix[-1]] * span
                for s in self.streams
            )
            if self.extents[outer] > 1 and not all(steady):
                break
            suffix.insert(0, outer)
        return suffix

    def _streams(self, number: int) -> Iterable[Stream]:
        skeleton, problem = self._structure.skeleton, self._problem
        stage = skeleton.stages[number]
        points = [self._point(number, dimension) for dimension in (None, *self.extents)]
        accesses = [
            (read.value.stage, read.args[1:], problem.strides(read.value.stage), read.args[0])
            for read in stage.reads
            if read.value.stage in problem.layouts
        ]
        if number in skeleton.output_stages:
            strides = tuple(map(problem.value, dense_strides(stage.shape, stage.layout)))
            accesses.append((number, stage.axes, strides, TRUE))
        for tensor, indices, strides, condition in accesses:
            offset = index.add(*map(index.mul, indices, strides))
            origin, *moved = (index.constant(point(offset)) or 0 for point in points)
            steps = {
                d: abs(x - origin) * (n > 1)
                for (d, n), x in zip(self.extents.items(), moved, strict=True)
            }
            layout = problem.layouts.get(tensor)
            yield Stream(
                tensor,
                layout is None,
                skeleton.stages[tensor].dtypes[0].itemsize,
                layout.alignment if layout else MAX_ALIGNMENT,
                steps,
                self.size(d for d, step in steps.items() if step),
                condition is TRUE and all(axes.is_axis(x) or x is index.ZERO for x in indices),
            )

    def _point(self, number: int, along: Expr | None) -> Rewriter:
        """Evaluates the stage's indices at the origin, or one step from it. Data counts as zero."""

        def evaluate(x: Expr) -> Expr:
            return index.ZERO if x.op in ("clamped", "root") else axes.arithmetic(x)

        sizes = {size: index.lift(value) for size, value in self._problem.sizes.items()}
        terms = self._structure.terms[number]
        solved = axes.solve({term: index.lift(d is along) for d, term in terms.items()})
        numeric = Rewriter(sizes, evaluate)
        return Rewriter(sizes | {axis: numeric(value) for axis, value in solved.items()}, evaluate)
