"""Divides a deep fusion into sections, which no kernel spans, before any scheduler is asked.

Inlining a chain of stencils or rolls doubles the work with each step, and scheduling a chain of
reductions takes quadratic time. So a section is a run of stages that is shallow in these respects.
Its cost is bounded, and that of the fusion is linear in its length. Most fusions are one section.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, count

from fuser_dsl.analysis.places import Place, are_neighbours, own_place, reads_at
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning.dataflow import BOUNDARIES, Dataflow
from fuser_dsl.planning.segments import operands

# The most that one path through a section may hold.
MAX_REDUCTIONS = 12
MAX_STENCILS = 3  # stages that are computed tile by tile, each with a wider halo than the last
MAX_MOVES = 32  # slices, pads and reshapes, which each add to the indices of all before them
MAX_PLACES = 12  # at which an inlined stage is computed, because its readers are repeated too

_SIZE_NODES = 16


@dataclass
class _Demand:
    """What the later stages of a section ask of one stage, along the deepest path."""

    places: dict[Place, int] = field(default_factory=dict)  # each with the moves that led to it
    reader_places: int = 0  # the most that any of its readers has
    repeated: bool = False  # whether arithmetic on its elements is inlined at several places
    reductions: int = 0
    stencils: int = 0

    @property
    def is_stencil(self) -> bool:
        points = {place[1:] for place in self.places}
        wide = not self.repeated and len(points) > 2 and len(min(points, key=len)) >= 2
        return wide and are_neighbours(points)

    @property
    def excess(self) -> str | None:
        if self.reductions > MAX_REDUCTIONS:
            return f"more than {MAX_REDUCTIONS} reductions would wait for each other"
        if self.stencils > MAX_STENCILS:
            return f"the halos of more than {MAX_STENCILS} stencils would add up"
        if max(self.places.values(), default=0) > MAX_MOVES:
            return f"indices would pass through more than {MAX_MOVES} changes of shape"
        if len(self.places) > max(MAX_PLACES, self.reader_places) and self.reader_places > 1:
            return "inlining would compute the same elements too many times"
        return None


class Sections:
    """They are found, and numbered, from the outputs backward."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._order = flow, list(flow.stages)
        self._stages = _with_shallow_sizes(flow)
        self.of: dict[int, int] = {}  # the section of each stage
        self.reasons: list[str] = []  # why each section but the earliest begins where it does
        end, widths = len(self._order), None
        while end:
            start, reason = self._longest(end)
            if reason:
                widths = widths or self._widths()
                start = min(range(start, (start + end + 1) // 2), key=widths.__getitem__)
            self.of |= dict.fromkeys(self._order[start:end], len(self.reasons))
            self.reasons += [reason] if reason else []
            end = start

    def _longest(self, end: int) -> tuple[int, str | None]:
        """The earliest start of a section that ends before `end`, and why it is no earlier."""
        demands: defaultdict[int, _Demand] = defaultdict(_Demand)
        for position in reversed(range(end)):
            number = self._order[position]
            stage, demand = self._stages[number], demands.pop(number, _Demand())
            if self._flow.is_given(number):
                continue
            if stage.op in BOUNDARIES:
                demand = _Demand()
            elif not stage.is_elementwise:
                demand = _Demand(reductions=demand.reductions + 1)
            elif demand.is_stencil and stage.computes:
                demand = _Demand(reductions=demand.reductions, stencils=demand.stencils + 1)
            if reason := demand.excess:
                return position + 1, reason
            _pass_on(stage, demand, self._stages, demands)
        return 0, None

    def _widths(self) -> list[tuple[int, int]]:
        """What a cut before each position would store: roughly its bytes, and how many tensors."""
        flow = self._flow
        cheap = flow.cheap(flow.required, frozenset())
        positions = {number: position for position, number in enumerate(self._order)}
        last_read: dict[Ref, int] = {}
        for number, position in positions.items():
            for ref in operands(flow.stages[number]):
                if (source := cheap.get(ref.stage, ref)) and not flow.is_given(source.stage):
                    last_read[source] = position
        sizes, counts = [0] * (len(positions) + 1), [0] * (len(positions) + 1)
        for ref, last in last_read.items():
            for position, sign in ((positions[ref.stage] + 1, 1), (last + 1, -1)):
                sizes[position] += sign * flow.bytes(ref)
                counts[position] += sign
        return list(zip(map(int.bit_length, accumulate(sizes)), accumulate(counts), strict=True))


def _with_shallow_sizes(flow: Dataflow) -> dict[int, Stage]:
    """Each slice's extent is made of the one before. Here the deep ones get symbols instead."""
    numbers = count(1 + max((abs(size.value) for size in flow.problem.sizes), default=0))
    symbols: defaultdict[Expr, int] = defaultdict(numbers.__next__)

    def abridged(x: Expr) -> Expr:
        if x.op not in ("least", "greatest", "quotient"):
            return x
        nodes = postorder([x])
        if len(nodes) <= _SIZE_NODES or any(node.op in index.RANGED for node in nodes):
            return x
        return index.size(symbols[x] if index.bounds(x)[0] >= 0 else -symbols[x])

    rewrite = Rewriter(rule=abridged)
    return {number: stage.rewritten(rewrite) for number, stage in flow.stages.items()}


def _pass_on(
    stage: Stage, demand: _Demand, stages: Mapping[int, Stage], demands: Mapping[int, _Demand]
) -> None:
    """Adds to the demands on the stage's producers. With no places, it has loops of its own."""
    for place, moves in (demand.places or {own_place(stage): 0}).items():
        for read, (producer, there) in zip(stage.reads, reads_at(stage, place), strict=True):
            if stage.reduction and len(stage.reads) == 1:  # it only numbers the axes otherwise
                there = own_place(stages[producer])
            depth = 0 if _is_plain(there) else moves + (not _is_plain(read.args))
            places = demands[producer].places
            places[there] = max(places.get(there, 0), depth)
    repeated = demand.repeated or (len(demand.places) > 1 and stage.computes)
    for theirs in map(demands.__getitem__, stage.producers):
        theirs.reader_places = max(theirs.reader_places, len(demand.places), 1)
        theirs.repeated |= repeated
        theirs.reductions = max(theirs.reductions, demand.reductions)
        theirs.stencils = max(theirs.stencils, demand.stencils)


def _is_plain(place: Place) -> bool:
    """Whether it at most permutes and broadcasts axes."""
    return place[0] is TRUE and all(x.op == "root" or x is index.ZERO for x in place[1:])
