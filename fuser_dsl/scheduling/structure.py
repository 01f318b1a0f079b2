"""The structure of a fusion, as schedulers see it.

With all that is elementwise inlined, what is left is a skeleton of reductions and outputs. One of
them is the reference, and its axes are the fusion's *dimensions*. A fusion is regular if every
stage of the skeleton runs over some of those dimensions, and reads the others at its own indices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import product

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import Terms, counterparts, same_loop
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.places import Place, own_place, reads_at
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import Expr, find, postorder
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language import schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.history import scheduling
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.primitives.online import online_element

Dimensions = frozenset[Expr]

READS_PER_OP = 16  # inlining may multiply a fusion's reads by this much, as stencils do
MOST_PLACES = 32  # at which work on several tensors may be repeated: those of a large window
MINOR_ELEMENTS = 16
MANY_PASSES = 4  # what more passes than this need is worth storing, however cheap
REPETITIVE = "inlining it would compute the same elements too many times"


@lru_cache(maxsize=64)
def structure_of(math: Math, stored: frozenset[int] = frozenset()) -> Structure:
    """The structure of `math`, worked out once."""
    return Structure(math, stored)


class Structure:
    """`stored` names elementwise stages to keep in the skeleton too."""

    def __init__(self, math: Math, stored: frozenset[int]) -> None:
        self.math = math
        fd = definition_of(math)
        with scheduling(fd._history):
            stored |= self._rewrite(fd)
            math = fd._history.schedule.math
            elementwise = [
                n for n, x in math.stages.items() if x.is_elementwise and n not in math.bases
            ]
            for number in sorted(math.output_stages.intersection(elementwise)):
                if math.consumers[number]:
                    tensor(fd, number).cache_fork()
            outputs = fd._history.schedule.math.output_stages
            inlined = (n for n in elementwise if n not in outputs and n not in stored)
            schedule.compute_inline([tensor(fd, number) for number in inlined])
        self._prepared = fd._history.schedule
        stages, placements = self._prepared.math.stages, self._prepared.placements
        self.stages = [n for n in stages if not stages[n].is_input and not placements[n].inlined]
        self._folds = [n for n in self.stages if stages[n].reduction or stages[n].scan]
        self.scans = [n for n in self.stages if stages[n].scan]

    def _rewrite(self, fd: FusionDefinition) -> frozenset[int]:
        """Takes any steps that come before inlining, and gives the stages that they keep stored."""
        return frozenset()

    @cached_property
    def reductions(self) -> list[int]:
        """Those that are not minor."""
        found = [n for n in self._folds if n not in self.scans]
        return [n for n in found if n not in self.minor] if found[1:] else found

    @cached_property
    def minor(self) -> dict[int, list[Expr]]:
        """Stages that make a few values from each result of a reduction, as top-k's outputs do.

        Each has axes of its own, which are listed, in the place of the reduced dimensions.
        """
        if not self._folds or self.scans or self.is_repetitive:
            return {}
        kept = set(self.dimensions) - self.reduced(self.reference)
        after, found = self.skeleton.downstream([self.reference]), {}
        for number in filter(after.__contains__, self.stages):
            own = domains.missing(self.skeleton.stages[number], list(self.terms[number].values()))
            few = index.constant(index.mul(*map(axes.extent, own))) in range(2, MINOR_ELEMENTS + 1)
            if few and self.terms[number].keys() == kept and not self.reduced(number):
                found[number] = own
        return found

    @cached_property
    def skeleton(self) -> Math:
        return computed(self._prepared)

    @cached_property
    def is_repetitive(self) -> bool:
        """Whether inlining multiplies the reads too much. If so the skeleton may be vast."""
        most = READS_PER_OP * max(4, sum(len(s.reads) for s in self.math.stages.values()))
        places: defaultdict[int, set[Place]] = defaultdict(set)
        for number, stage in reversed(list(self._prepared.math.stages.items())):
            inlined = self._prepared.placements[number].inlined
            if inlined and len(places[number]) > MOST_PLACES and stage.reads[1:] and stage.computes:
                return True
            for place in places[number] if inlined else [own_place(stage)]:
                for producer, there in reads_at(stage, place):
                    places[producer].add(there)
                    if len(places[producer]) > most:
                        return True
        return sum(len(stage.reads) for stage in self.skeleton.stages.values()) > most

    def definition(self) -> FusionDefinition:
        """A fresh handle to the fusion, with all but the skeleton inlined."""
        fd = definition_of(self.math)
        fd._history.adopt(self._prepared)
        return fd

    @cached_property
    def reference(self) -> int:
        return max(self._folds or self.stages, key=lambda number: len(self._roots(number)))

    @cached_property
    def dimensions(self) -> tuple[Expr, ...]:
        return self._roots(self.reference)

    def _roots(self, number: int) -> tuple[Expr, ...]:
        loops = self.skeleton.stages[number].named_loops
        return tuple(axis for _, axis in loops if axes.extent(axis) is not index.ONE)

    @cached_property
    def terms(self) -> dict[int, dict[Expr, Expr]]:
        """For each stage, the dimensions that it has, and what each is in its own axes."""
        return self._terms(self.skeleton)

    def _terms(self, math: Math) -> dict[int, dict[Expr, Expr]]:
        found = counterparts(math, self.reference, self.dimensions)
        return {number: matching(self.dimensions, found.get(number, ())) for number in math.stages}

    def is_full(self, number: int) -> bool:
        return len(self.terms[number]) == len(self.dimensions)

    def reduced(self, number: int) -> Dimensions:
        pairs = self.terms[number].items()
        return frozenset(d for d, term in pairs if self.skeleton.reduces(number, term))

    @cached_property
    def irregularity(self) -> str | None:
        """Why the stages cannot all run in the reference's loops."""
        if self.is_repetitive:
            return REPETITIVE
        stages, reference = self.skeleton.stages, self.skeleton.stages[self.reference].name
        for number in self.stages:
            stage, terms = stages[number], list(self.terms[number].values())
            terms += self.minor.get(number, ())
            if not domains.disjoint(terms) or domains.missing(stage, terms):
                return f"the axes of {stage.name} are not among those of {reference}"
            if number in self._folds and not (self.is_full(number) or number in self.minor):
                return f"{stage.name} and {reference} run over different axes"
            for producer in stage.producers:
                if not stages[producer].is_input and not self._aligned(producer, number):
                    return (
                        f"{stage.name} reads {stages[producer].name} at other indices than its own"
                    )
        return None

    def _aligned(self, producer: int, consumer: int) -> bool:
        mine, theirs = self.terms[producer], self.terms[consumer]
        loops, reader = tuple(mine.values()), tuple(theirs.values())
        return all(
            dimension in theirs
            and same_loop(
                self.skeleton, producer, loops, n, consumer, reader, list(theirs).index(dimension)
            )
            for n, dimension in enumerate(mine)
            if dimension not in self.reduced(producer)
        )

    @cached_property
    def patterns(self) -> list[Dimensions]:
        """The distinct sets of dimensions that are reduced."""
        return list(dict.fromkeys(map(self.reduced, self.reductions)))

    @cached_property
    def passes(self) -> list[list[int]]:
        """The stages that run over all dimensions, grouped by how many reductions they wait for."""
        level = dict.fromkeys(self.skeleton.stages, 0)
        grouped: dict[int, list[int]] = {}
        for number in self.stages:
            producers = self.skeleton.stages[number].producers
            level[number] = max((level[p] + (p in self.reductions) for p in producers), default=0)
            if self.is_full(number):
                grouped.setdefault(level[number], []).append(number)
        return [grouped[key] for key in sorted(grouped)]

    def is_broadcast_back(self, reduction: int) -> bool:
        """Whether something as large as the reduction's operand needs its result."""
        return any(map(self.is_full, self.skeleton.downstream([reduction]) - {reduction}))

    def cacheable_inputs(self) -> list[int]:
        """Those that every stage reads at its own indices, and so can share the loops of."""
        inputs = (number for number, stage in self.skeleton.stages.items() if stage.is_input)
        return [
            number
            for number in inputs
            if self.terms[number]
            and not domains.missing(self.skeleton.stages[number], list(self.terms[number].values()))
            and all(self._aligned(number, reader) for reader in self.skeleton.consumers[number])
            and self.skeleton.consumers[number]
        ]

    @cached_property
    def is_transcendental(self) -> bool:
        return is_costly(v for stage in self.skeleton.stages.values() for v in stage.values)

    @cached_property
    def online_pair(self) -> tuple[int, int] | None:
        """A maximum and a sum of exponentials that `schedule.online` could take in one pass."""
        pairs = product(self.reductions, self.reductions)
        return next((pair for pair in pairs if online_element(self.math, *pair)), None)

    def storing(self, statistics: bool, costly: bool, rounded: bool = False) -> Structure:
        """The same fusion with more stages stored, as long as it stays regular.

        `statistics` are what is made from reductions before being broadcast back, such as
        1 / sum. `costly` ones are transcendentals that more than one pass needs. With `rounded`, a
        cast to a narrow type counts as one.
        """
        math = self._prepared.math
        terms, after = self._terms(math), math.downstream(self.reductions)
        full = {number for number in math.stages if len(terms[number]) == len(self.dimensions)}
        inlined = [n for n in math.stages if self._prepared.placements[n].inlined]
        stored = {
            n
            for n in inlined
            if statistics and n in after - full and full.intersection(math.consumers[n])
        }
        passes = {
            member: {place} for place, members in enumerate(self.passes) for member in members
        }
        dear: set[int] = set()  # transcendentals, and the only reader of each that is dear
        for number in filter(full.__contains__, inlined):
            sole = (p for p in math.stages[number].producers if len(math.consumers[p]) == 1)
            stage = math.stages[number]
            rounds = rounded and stage.op == "cast" and stage.dtypes[0].is_narrow
            if rounds or is_costly(stage.values) or dear.intersection(sole):
                dear.add(number)
        for number in reversed(inlined):
            passes[number] = {
                p for reader in math.consumers[number] for p in passes.get(reader, ())
            }
            reused = number in full and len(passes[number]) > 1
            if costly and reused and (number in dear or len(passes[number]) > MANY_PASSES):
                stored.add(number)
                passes[number] = {min(passes[number])}
        richer = structure_of(self.math, frozenset(stored))
        return self if richer.irregularity else richer


def matching(dimensions: Sequence[Expr], terms: Terms) -> dict[Expr, Expr]:
    """Each dimension with its counterpart, where that is a real axis of the same extent."""
    return {
        dimension: term
        for dimension, term in zip(dimensions, terms, strict=False)
        if term and not find("phantom", term) and axes.extent(term) is axes.extent(dimension)
    }


def is_costly(values: Iterable[Expr]) -> bool:
    return any(node.op in scalar.TRANSCENDENTAL for node in postorder(values))


def definition_of(math: Math) -> FusionDefinition:
    """An unscheduled definition of `math`."""
    return FusionDefinition._of(math)


def tensor(fd: FusionDefinition, number: int) -> TensorView:
    """The handle to a stage."""
    return fd._tensor(Ref(number))
