"""nvFuser's `IdModel`: which axes of a fusion's tensors are the same axis."""

from __future__ import annotations

from enum import Enum

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.language.fusion import Fusion, definition_of
from fuser_dsl.language.inspection.domains import IterDomain

_Axis = tuple[int, Expr]  # a stage, and one of its terms


class IdMappingMode(Enum):
    exact = "exact"  # read one for one
    almost_exact = "almost_exact"  # or apart only by a split or merge with extent 1
    broadcast = "broadcast"  # read one for one, or broadcast
    permissive = "permissive"  # any of those
    loop = "loop"  # loops that the tensors share


class ValGraph:
    """Sets of axes. Equal splits or merges of axes in one set give axes in one set."""

    def __init__(self, schedule: Schedule, mode: IdMappingMode) -> None:
        self._parents: dict[_Axis, _Axis] = {}
        self._terms: list[_Axis] = []
        for number, stage in schedule.math.stages.items():
            indices = [x for read in stage.reads for x in read.args[1:]]
            terms = axes.lineage([*indices, *schedule.placements[number].axes])
            self._terms += [(number, term) for term in terms if axes.children(term)]
            if mode is IdMappingMode.loop:
                self._share_loops(schedule, number)
            else:
                self._follow_reads(schedule, number, mode)
        if mode in (IdMappingMode.almost_exact, IdMappingMode.permissive):
            for number, term in self._terms:
                for source in axes.children(term):
                    if axes.extent(source) is axes.extent(term):
                        self._unite((number, term), (number, source))
        if mode is IdMappingMode.loop:
            self._terms = []
        self._propagate()

    def _share_loops(self, schedule: Schedule, number: int) -> None:
        placed = schedule.placements[number]
        for consumer in schedule.math.consumers[number]:
            theirs = schedule.placements[consumer].axes
            for mine, other in zip(placed.axes[: placed.position], theirs, strict=False):
                self._unite((number, mine), (consumer, other))

    def _follow_reads(self, schedule: Schedule, number: int, mode: IdMappingMode) -> None:
        stage = schedule.math.stages[number]
        stretching = mode in (IdMappingMode.broadcast, IdMappingMode.permissive)
        for read in stage.reads:
            roots = schedule.math.stages[read.value.stage].axes
            used = axes.lineage(read.args[1:])
            for place, (root, term) in enumerate(zip(roots, read.args[1:], strict=True)):
                if stretching and axes.extent(root) is index.ONE and len(roots) <= len(stage.axes):
                    aligned = stage.axes[place - len(roots)]
                    if aligned not in used:
                        self._unite((read.value.stage, root), (number, aligned))
                if axes.is_axis(term) and axes.extent(term) is axes.extent(root):
                    self._unite((read.value.stage, root), (number, term))

    def _find(self, axis: _Axis) -> _Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis], axis = self._parents.get(parent, parent), parent
        return axis

    def _unite(self, a: _Axis, b: _Axis) -> bool:
        a, b = self._find(a), self._find(b)
        self._parents[a] = b
        return a != b

    def _propagate(self) -> None:
        changed = True
        while changed:
            changed = False
            seen: dict[object, _Axis] = {}
            for number, term in self._terms:
                sources = tuple(self._find((number, source)) for source in axes.children(term))
                factors = [x if x.op == "const" else None for x in term.args[1:]]
                key = term.op, sources, tuple(factors) if term.op in axes.PARTS else ()
                changed |= self._unite((number, term), seen.setdefault(key, (number, term)))

    def map_vals(self, val0: IterDomain, val1: IterDomain) -> None:
        """Declares two axes the same."""
        self._unite(_key(val0), _key(val1))
        self._propagate()

    def disjoint_val_sets(self) -> ValGraph:
        return self

    def strict_are_mapped(self, a: IterDomain, b: IterDomain) -> bool:
        return self._find(_key(a)) == self._find(_key(b))


def _key(axis: IterDomain) -> _Axis:
    if not isinstance(axis, IterDomain):
        raise DefinitionError(
            f"Expected an axis of a tensor, such as tv.axis(0), but got {axis!r}."
        )
    return axis.tensor._number, axis.term


class IdModel:
    """The graphs of a fusion, as it is scheduled now."""

    def __init__(
        self,
        fusion: Fusion,
        build_graphs: bool = False,
        allow_self_mapping: bool = True,
        validate: bool = False,
    ) -> None:
        self._schedule = definition_of(fusion)._history.schedule
        self._graphs: dict[IdMappingMode, ValGraph] = {}

    def maybe_build_graph(self, mode: IdMappingMode) -> ValGraph:
        if mode not in self._graphs:
            self._graphs[mode] = ValGraph(self._schedule, IdMappingMode(mode))
        return self._graphs[mode]
