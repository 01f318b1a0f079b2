"""The structure of a fusion around matrix products.

Each factor of a product gets a cache, which is where a scheduler loads or packs its tiles. What
comes before those caches is the *prologue*, and what comes after the sums is the *epilogue*.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import cached_property, lru_cache, reduce
from itertools import combinations
from math import gcd
from typing import NamedTuple

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import counterparts
from fuser_dsl.analysis.instructions import factors
from fuser_dsl.analysis.products import is_product
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, find, postorder
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import GPU_CACHE_LINE, Problem
from fuser_dsl.ir.scalar import TRANSCENDENTAL
from fuser_dsl.language import schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.primitives.decomposition import gathered_axis
from fuser_dsl.primitives.online import online_element
from fuser_dsl.scheduling import recipes
from fuser_dsl.scheduling.factors import (
    cached,
    contiguous_axis,
    decomposed,
    factor_stages,
    is_plain,
    move,
    sources,
    strides_along,
)
from fuser_dsl.scheduling.structure import REPETITIVE, Structure, matching, tensor
from fuser_dsl.scheduling.tilings import Tiling

_APPROXIMATED = {"exp": 4, "exp2": 4, "sigmoid": 8, "div": 4}
_COSTS = dict.fromkeys(TRANSCENDENTAL, 24) | _APPROXIMATED | {"const": 0}


@lru_cache(maxsize=64)
def products_of(math: Math, tiling: Tiling | None = None) -> Products:
    """The structure of `math`, worked out once. A softmax is taken over such tiles, if given."""
    return Products(math, tiling)


class Products(Structure):
    """Its reference is the first product."""

    def __init__(self, math: Math, tiling: Tiling | None) -> None:
        self._tiling = tiling
        super().__init__(math, frozenset())

    def _rewrite(self, fd: FusionDefinition) -> frozenset[int]:
        found = decomposed(fd)
        math = fd._history.schedule.math
        each = dict.fromkeys(x for number in found for x in factor_stages(math, number))
        self.tiles = [cached(fd, factor, found) for factor in each]
        outputs = math.output_stages
        self.sums = [tensor(fd, n).cache_before()._number if n in outputs else n for n in found]
        _in_one_pass(fd, math.downstream(found).difference(found), self._tiling)
        return frozenset(self.tiles)

    @cached_property
    def reference(self) -> int:
        return self.sums[0]

    @cached_property
    def terms(self) -> dict[int, dict[Expr, Expr]]:
        """No one path to a second product keeps all dimensions. The epilogue's lacks the depth."""
        math, found = self.skeleton, self._terms(self.skeleton)
        depth = [x for x in self.dimensions if math.reduces(self.reference, x)]
        kept = [x for x in self.dimensions if x not in depth]
        for other in self.sums[1:]:
            own = [x for x in math.stages[other].reduced if axes.extent(x) is not index.ONE]
            terms = (*counterparts(math, self.reference, kept).get(other, ()), *own)
            found[other] = matching([*kept, *depth], terms)
            further = counterparts(math, other, found[other].values())
            for tile in self.tiles_of(other):
                found[tile] = matching(list(found[other]), further[tile])
        return found

    def tiles_of(self, number: int) -> list[int]:
        """Those that this sum is the first to read."""
        return [tile for tile in self.tiles if self.skeleton.consumers[tile][0] == number]

    @cached_property
    def prologue(self) -> list[int]:
        before = self.skeleton.upstream(self.tiles)
        return [n for n in self.stages if n in before and n not in self.tiles]

    @cached_property
    def epilogue(self) -> list[int]:
        return [n for n in self.stages if n not in (*self.prologue, *self.tiles, *self.sums)]

    @cached_property
    def depth(self) -> list[Expr]:
        """The dimensions that the products sum over."""
        return [x for x in self.dimensions if x in self.reduced(self.reference)]

    @cached_property
    def kept(self) -> list[Expr]:
        return [x for x in self.dimensions if x not in self.depth]

    @cached_property
    def whole(self) -> list[int]:
        """The stages of the epilogue that run over every element of a product."""
        return [n for n in self.epilogue if len(self.terms[n]) == len(self.kept)]

    @cached_property
    def folds(self) -> list[int]:
        """Those of them that reduce."""
        return [n for n in self.whole if self.skeleton.stages[n].reduction]

    def is_plain(self, tile: int) -> bool:
        """Whether it holds elements of an input, just as they are."""
        return is_plain(self.skeleton, tile)

    def dtype(self, number: int) -> DataType:
        return self.skeleton.stages[number].dtypes[0]

    @cached_property
    def epilogue_cost(self) -> int:
        """Roughly the instructions that each element of the result takes."""
        values = (value for n in self.whole for value in self.skeleton.stages[n].values)
        nodes = postorder(values, stop=lambda node: node.op == "read")
        return sum(_COSTS.get(node.op, 1) for node in nodes)

    @cached_property
    def irregularity(self) -> str | None:
        """Why the rest cannot run in the loops of the products."""
        if not self.sums:
            return "it has no matrix product"
        if self.is_repetitive:
            return REPETITIVE
        stages, first = self.skeleton.stages, self.skeleton.stages[self.reference].name
        if len(self.sums) > 2 or len(self.tiles) != len(self.sums) + 1:
            return "it takes one product of two tensors, or two products that share one"
        if not self.depth or not all(factors(stages[n]) and self.is_full(n) for n in self.sums):
            return f"{first} is not a sum over an axis that all its factors have"
        for tile in self.tiles:
            if domains.missing(stages[tile], list(self.terms[tile].values())):
                return f"{first} reads a factor at other indices than its own"
        after = self.skeleton.downstream(self.sums)
        if not after.isdisjoint(self.tiles):
            return "one product needs the other"
        unfolded = {*self.sums, *self.whole} - set(self.folds)
        for number in self.stages:
            stage, terms = stages[number], list(self.terms[number].values())
            if stage.library or stage.scan or stage.update:
                return f"{stage.name} is a {stage.op}"
            if number in self.tiles:
                continue
            is_output = number in self.skeleton.output_stages
            if number not in after and (is_output or number not in self.prologue):
                return f"{stage.name} is an output that does not come from {first}"
            if not domains.disjoint(terms) or domains.missing(stage, terms):
                return f"the axes of {stage.name} are not among those of {first}"
            for producer in (p for p in stage.producers if p in after):
                if not self._aligned(producer, number):
                    return f"{stage.name} reads {stages[producer].name} at other indices"
                if number in self.whole and producer not in unfolded:
                    return f"{stage.name} needs all of a row of {first} before it can begin"
        return None


def _in_one_pass(fd: FusionDefinition, after: Set[int], tiling: Tiling | None) -> None:
    """Rewrites what would otherwise go over the rows of a product a second time."""
    math = fd._history.schedule.math
    for number in sorted(after):
        stage = math.stages[number]
        if gathered_axis(stage) is not None and stage.values[0].value.stage in after:
            tensor(fd, number).decompose()
    for pair in combinations(sorted(n for n in after if math.stages[n].reduction), 2):
        if online_element(fd._history.schedule.math, *pair):
            maximum, total = recipes.tensors_of(fd, pair)
            if tiling:
                recipes.merge_as(total, "n", math.stages[pair[1]].reduced)
                tiling.apply(total)
            schedule.online(maximum, total, axis="n" if tiling else None)


class Geometry(NamedTuple):
    """The dimensions of a product by their parts in it, each outermost first."""

    batch: list[Expr]
    rows: list[Expr]
    columns: list[Expr]
    depth: list[Expr]


class ProductProblem:
    """A fusion around products, with sizes and strides."""

    def __init__(self, problem: Problem, tiling: Tiling | None = None) -> None:
        self.problem, self.structure = problem, products_of(problem.math, tiling)
        structure = self.structure
        reads = factors(structure.skeleton.stages[structure.reference])
        assert reads is not None
        first, second = ([x for x in structure.kept if x in find("root", *r.args)] for r in reads)
        rows, columns = (
            [x for x in a if x not in b] for a, b in ((first, second), (second, first))
        )
        self.left, self.right = (read.value.stage for read in reads)
        if rows and columns and rows[-1].value > columns[-1].value:  # columns are innermost
            rows, columns, self.left, self.right = columns, rows, self.right, self.left
        rows, columns = self._run(rows, self.left), self._run(columns, self.right)
        batch = [x for x in structure.kept if x not in rows + columns]
        self.geometry = Geometry(batch, rows, columns, structure.depth)
        self.batch, self.m, self.n, self.k = map(self.size, self.geometry)

    def size(self, dimensions: Sequence[Expr]) -> int:
        return self.problem.points(dimensions)

    def name_loops(self, tv: TensorView, number: int) -> None:
        """Merges a stage's loops into "batch", "m", "n" and "k", as far as it has those parts."""
        terms = self.structure.terms[number]
        for name, dimensions in zip(("batch", "m", "n", "k"), self.geometry, strict=True):
            recipes.merge_as(tv, name, [terms[x] for x in dimensions if x in terms])
        recipes.arrange(tv, "batch", "m", "n", "k")

    def bytes_saved(self) -> int:
        """What the library and a kernel after it would move, and one kernel does not."""
        math, saved = self.problem.math, 0
        for number in (n for n, stage in math.stages.items() if is_product(stage)):
            later = math.downstream([number])
            is_worked_on = any(not move(math.stages[n]) for n in later - {number})
            views = (n for n in later if number in sources(math, n))
            passes = is_worked_on * (1 + math.output_stages.isdisjoint(views))
            saved += passes * self.problem.elements(number) * math.stages[number].dtypes[0].itemsize
        return saved

    def why_not_along_rows(self) -> str | None:
        """Why some reduction of the epilogue does not run along each row of the result."""
        structure = self.structure
        for number in structure.folds:
            if structure.reduced(number) != set(self.geometry.columns):
                return f"{structure.skeleton.stages[number].name} does not reduce whole rows"
        return None

    def contiguous_part(self, number: int, *parts: list[Expr]) -> list[Expr] | None:
        """Which part is contiguous in a tile's input or in an output, if that suits bulk copies."""
        terms = self.structure.terms[number]
        own = [part for part in parts if part and part[-1] in terms]
        merged = {reduce(axes.merge, (terms[x] for x in part)): part for part in own}
        inner = contiguous_axis(self.problem, self.structure.skeleton, number, *merged)
        return merged[inner] if inner else None

    def row_alignment(self, tile: int) -> int:
        """The bytes, up to a cache line, that divide the distance between a factor's rows."""
        terms, skeleton = self.structure.terms[tile], self.structure.skeleton
        own = tuple(terms[part[-1]] for part in self.geometry[1:] if part and part[-1] in terms)
        strides, _ = strides_along(self.problem, skeleton, tile, own) or ((), 0)
        itemsize = self.structure.dtype(tile).itemsize
        return gcd(GPU_CACHE_LINE, *(n * itemsize for n in strides if n > 1))

    def _run(self, dimensions: list[Expr], number: int) -> list[Expr]:
        """The last of them that lie in that tensor as one axis would."""
        terms, skeleton = self.structure.terms[number], self.structure.skeleton
        found = strides_along(self.problem, skeleton, number, tuple(terms[x] for x in dimensions))
        strides = dict(zip(dimensions, found[0], strict=True)) if found else {}
        run = dimensions[-1:]
        for outer in reversed(dimensions[:-1]):
            if strides and strides[outer] != strides[run[0]] * self.size(run[:1]):
                break
            run.insert(0, outer)
        return run
