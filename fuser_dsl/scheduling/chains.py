"""The structure of a fusion in which products feed products, as in attention and its gradients.

The *inner* products make a matrix of rows by keys. Something elementwise is done to it, perhaps
with a softmax along the keys, and the *outer* products then sum it over the keys. So it never need
be stored. Their other factors, the *tiles*, come from memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import combinations

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import to_producer
from fuser_dsl.analysis.instructions import factors
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem
from fuser_dsl.language import schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.primitives.online import online_element
from fuser_dsl.scheduling import recipes
from fuser_dsl.scheduling.factors import cached, contiguous_axis, decomposed, factor_stages
from fuser_dsl.scheduling.structure import REPETITIVE, Structure, tensor
from fuser_dsl.scheduling.tilings import Tiling


@lru_cache(maxsize=64)
def chain_of(math: Math, tiling: Tiling | None = None) -> Chain:
    """With any softmax taken online, over such tiles."""
    return Chain(math, tiling or Tiling(64))


class Chain(Structure):
    """Its reference is the first inner product, whose kept axes are the dimensions."""

    def __init__(self, math: Math, tiling: Tiling) -> None:
        self.tiling, self._fault = tiling, ""
        self.total: int | None = None  # of the softmax
        self.beside: list[int] = []  # plain sums over the keys, which no product waits for
        self.tiles: dict[int, int] = {}  # each with the sum that reads it
        super().__init__(math, frozenset())

    def _rewrite(self, fd: FusionDefinition) -> frozenset[int]:
        sums = decomposed(fd)
        math = fd._history.schedule.math
        self.outer = [n for n in sums if set(sums) & math.upstream([n]) - {n}]
        self.inner = [n for n in sums if n not in self.outer]
        is_deeper = any(set(self.outer) & math.upstream([n]) - {n} for n in self.outer)
        if is_deeper or not {len(self.inner), len(self.outer)} <= {1, 2}:
            self._fault = "it takes one or two products, which feed one or two more"
            return frozenset()
        between = math.downstream(self.inner) - math.downstream(self.outer) - set(sums)
        reductions = sorted(n for n in between if math.stages[n].reduction)
        if all(_is_plain_sum(math, n) and n not in math.upstream(self.outer) for n in reductions):
            self.beside = reductions
            for number in reductions:
                self._tile(fd, number)
        else:
            self._take_softmax(fd, reductions)
        stored = set()
        for number in sums:
            math = fd._history.schedule.math
            for factor in factor_stages(math, number):
                if factor in math.downstream(self.inner):
                    is_made = factor < 0 and math.stages[factor].is_elementwise
                    stored.add(factor if is_made else cached(fd, factor, [number]))
                else:
                    self.tiles[cached(fd, factor, [number])] = number
        math = fd._history.schedule.math
        for number in math.output_stages.intersection(self.outer):
            self.outer[self.outer.index(number)] = tensor(fd, number).cache_before()._number
        math = fd._history.schedule.math
        before = math.upstream(self.outer) - {*self.inner, *self.outer}
        folding = [n for n in before & math.downstream(self.inner) if math.stages[n].reduction]
        stored.update(p for n in folding for p in math.stages[n].producers)
        schedule.skip_masked(recipes.tensors_of(fd, self.along_keys))
        return frozenset({*stored, *self.tiles})

    def _take_softmax(self, fd: FusionDefinition, reductions: list[int]) -> None:
        math = fd._history.schedule.math
        pair = next((x for x in combinations(reductions, 2) if online_element(math, *x)), None)
        if pair is None or reductions[2:] or math.stages[pair[1]].reduced[1:]:
            self._fault = "the reductions between its products are not one softmax"
            return
        maximum, total = tensor(fd, pair[0]), self._tile(fd, pair[1])
        try:
            schedule.online(maximum, total, *recipes.tensors_of(fd, self.outer), axis="n")
            self.total = pair[1]
        except ScheduleError as error:
            self._fault = str(error).rpartition("): ")[2]

    def _tile(self, fd: FusionDefinition, number: int) -> TensorView:
        recipes.merge_as(total := tensor(fd, number), "n", total._stage.reduced)
        self.tiling.apply(total)
        return total

    @property
    def totals(self) -> list[int]:
        """The sums over all keys that are no products."""
        return self.beside if self.total is None else [self.total]

    @property
    def along_keys(self) -> list[int]:
        """The sums over all keys."""
        return [*self.totals, *self.outer]

    @cached_property
    def reference(self) -> int:
        return self.inner[0]

    @cached_property
    def dimensions(self) -> tuple[Expr, ...]:
        stage = self.skeleton.stages[self.reference]
        return tuple(x for x in stage.axes if axes.extent(x) is not index.ONE)

    @cached_property
    def keys(self) -> Expr | None:
        reduced = self.reduced(self.outer[0])
        return next(iter(reduced)) if len(reduced) == 1 else None

    @cached_property
    def rows(self) -> Expr | None:
        """The last dimension that the factor with the keys lacks; None if there is one row."""
        reads = factors(self.skeleton.stages[self.reference]) or ()
        with_keys = [
            x
            for read in reads
            if self.keys in find("root", *read.args)
            for x in find("root", *read.args)
        ]
        return next((x for x in reversed(self.dimensions) if x not in with_keys), None)

    @cached_property
    def batch(self) -> list[Expr]:
        return [x for x in self.dimensions if x not in (self.rows, self.keys)]

    @cached_property
    def between(self) -> list[int]:
        ends = {*self.inner, *self.along_keys, *self.tiles}
        before = self.skeleton.upstream(self.along_keys) - ends
        return [n for n in self.stages if n in before]

    @property
    def middle(self) -> list[int]:
        """What follows the loops of the inner products."""
        return [*self.between, *self.totals]

    @cached_property
    def epilogue(self) -> list[int]:
        """All of them are outputs."""
        before = self.skeleton.upstream(self.along_keys)
        return [n for n in self.stages if n not in before]

    def features(self, number: int) -> list[Expr]:
        """A stage's own axes: what an inner product sums over, or the columns of an outer one."""
        return domains.missing(self.skeleton.stages[number], list(self.terms[number].values()))

    def parts(self, number: int) -> dict[str, list[Expr]]:
        """The terms of a product, by the names that schedulers give their loops."""
        terms = self.terms[number]
        named: dict[str, Sequence[Expr | None]] = {
            "batch": self.batch,
            "m": [self.rows],
            "n": [self.keys],
        }
        found = {name: [terms[x] for x in part if x and x in terms] for name, part in named.items()}
        return found | {"d": self.features(number)}

    def name_loops(self, tv: TensorView) -> None:
        """Gives a product a loop for each part, with the keys in tiles."""
        if self.rows is None and "m" in tv.loop_names:
            tv.axis("m").named("single")
        for name, terms in self.parts(tv._number).items():
            recipes.merge_as(tv, name, terms)
        recipes.arrange(tv, "batch", "m", "n", "d")
        self.tiling.apply(tv)

    def size(self, problem: Problem, part: str, number: int | None = None) -> int:
        terms = self.parts(self.reference if number is None else number)[part]
        return problem.value(index.mul(*map(axes.extent, terms)))

    def tile_axes(self, tile: int) -> dict[str, Expr]:
        """Its two terms: "d", and "m" or "n"."""
        parts = {
            name: x[0] for name, x in self.parts(self.tiles[tile]).items() if x and name != "batch"
        }
        terms = to_producer(self.skeleton, tile, self.tiles[tile], tuple(parts.values()))
        return {name: term for name, term in zip(parts, terms, strict=True) if term}

    def contiguous_part(self, problem: Problem, tile: int) -> str | None:
        """Which of them is contiguous in memory, if the tile suits bulk loads."""
        terms = self.tile_axes(tile)
        inner = contiguous_axis(problem, self.skeleton, tile, *terms.values())
        return next((name for name, term in terms.items() if term is inner), None)

    def stored_in_rows(self, problem: Problem, number: int) -> bool:
        """Whether it is an output of the outer products' shape, whose rows suit bulk stores."""
        own, rows = self.features(number), self.parts(number)["m"]
        return (
            len(own) == 1 and contiguous_axis(problem, self.skeleton, number, *rows, *own) is own[0]
        )

    def source(self, number: int) -> int:
        """The outer product whose loops an output follows."""
        before = self.skeleton.upstream([number])
        return next((n for n in self.outer if n in before), self.outer[0])

    @cached_property
    def irregularity(self) -> str | None:
        """Why the matrix of rows by keys would have to be stored."""
        if self._fault or self.is_repetitive:
            return self._fault or REPETITIVE
        stages, sums = self.skeleton.stages, (*self.inner, *self.outer)
        if not all(factors(stages[n]) for n in sums) or not self.keys:
            return "its products do not make a matrix of rows by keys, and then sum over the keys"
        if len(self.tiles) != 2 * len(self.inner) + len(self.outer):
            return "both factors of a later product come from an earlier one"
        for number in sums:
            if not self.is_full(number) or len(self.features(number)) != 1:
                return f"{stages[number].name} does not run over the same rows and keys as the rest"
        for tile, number in self.tiles.items():
            terms = to_producer(self.skeleton, tile, number, stages[number].roots)
            unread = domains.missing(stages[tile], [x for x in terms if x])
            if unread or "d" not in self.tile_axes(tile):
                return f"{stages[number].name} reads a factor at other indices than its own"
        if any(self.reduced(number) != {self.keys} for number in self.along_keys):
            return "its sums do not all run along the keys"
        after = self.skeleton.downstream(self.inner)
        for number in (*self.between, *self.along_keys, *self.epilogue):
            stage, is_last = stages[number], number in self.epilogue
            if (
                number not in after
                or stage.library
                or stage.update
                or (is_last and not stage.is_elementwise)
            ):
                return f"{stage.name} is no part of the chain of products"
            if is_last != (number in self.skeleton.output_stages) and number not in self.totals:
                return f"{stage.name} is an output, so it must be stored"
            if is_last and not set(stage.producers) & after <= set(self.along_keys):
                return f"{stage.name} needs the whole matrix of rows by keys"
            if is_last and len(set(self.outer).intersection(stage.producers)) > 1:
                return f"{stage.name} reads both of the later products"
            if not stage.is_elementwise and number in self.between:
                continue  # online has made it, with an axis for the tiles
            if self.features(number)[is_last or number in self.outer :]:
                return f"the axes of {stage.name} are not among those of the products"
            for producer in (p for p in stage.producers if p in after):
                if not self._aligned(producer, number):
                    return f"{stage.name} reads {stages[producer].name} at other indices"
        return None


def _is_plain_sum(math: Math, number: int) -> bool:
    reduction = math.stages[number].reduction
    return reduction is not None and reduction.reducer == "sum" and not reduction.axes[1:]
