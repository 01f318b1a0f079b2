"""How a tensor is divided among devices and chunks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.mesh import Mesh, X, Y
from fuser_dsl.ir.schedule import ParallelType

STREAM = ParallelType.stream
DIMENSIONS = {ParallelType.mesh_x: X, ParallelType.mesh_y: Y}


class Division(NamedTuple):
    """An axis is seen as [outer, count, rest]. Each device or chunk has one index of the middle."""

    kind: ParallelType
    axis: int
    outer: int
    count: int  # type: ignore[assignment]

    def encloses(self, other: Division) -> bool:
        """Whether `other` divides each of this one's pieces further."""
        return self.axis == other.axis and other.outer % (self.outer * self.count) == 0

    def agrees_with(self, other: Division) -> bool:
        return self.axis != other.axis or self.encloses(other) or other.encloses(self)


@dataclass(frozen=True)
class Sharding:
    """Along a dimension of the mesh that no division names, the tensor is replicated or partial."""

    mesh: Mesh | None = None  # None: every process has it
    divisions: frozenset[Division] = frozenset()
    partial: frozenset[ParallelType] = frozenset()  # along these, a reduction is yet to be finished

    def along(self, kind: ParallelType) -> Division | None:
        return next((division for division in self.divisions if division.kind is kind), None)

    @property
    def ordered(self) -> list[Division]:
        """The divisions, outermost first."""
        return sorted(self.divisions, key=lambda d: (d.axis, d.outer, d.count, d.kind.value))

    @property
    def over_mesh(self) -> list[Division]:
        return [division for division in self.ordered if division.kind is not STREAM]

    def is_on(self, device: int) -> bool:
        return self.mesh is None or device in self.mesh

    def admits(self, division: Division) -> bool:
        return all(map(division.agrees_with, self.divisions))

    def plus(self, division: Division) -> Sharding:
        return replace(self, divisions=self.divisions | {division})

    def adopting(self, divisions: Iterable[Division | None]) -> Sharding:
        """With each of `divisions` that is of a new kind and fits, the earlier first."""
        sharding = self
        for division in divisions:
            if division and not sharding.along(division.kind) and sharding.admits(division):
                sharding = sharding.plus(division)
        return sharding

    def without(self, kind: ParallelType) -> Sharding:
        kept = frozenset(division for division in self.divisions if division.kind is not kind)
        return Sharding(self.mesh, kept, self.partial - {kind})

    def on(self, mesh: Mesh | None) -> Sharding:
        return replace(self, mesh=mesh)

    def stored(self, rank: int) -> Sharding:
        """Given that of a stage's work, in which axes from `rank` on are reduced, its result's."""
        kept = frozenset(division for division in self.divisions if division.axis < rank)
        return Sharding(self.mesh, kept, frozenset(d.kind for d in self.divisions - kept))

    def pieces(self, axis: int) -> int:
        return prod(division.count for division in self.divisions if division.axis == axis)

    def local_shape(self, shape: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(index.floordiv(size, self.pieces(axis)) for axis, size in enumerate(shape))

    def local(self, division: Division) -> Division:
        """`division` as it applies to one shard, from which those outside it are gone."""
        outside = (d.count for d in self.divisions if d != division and d.encloses(division))
        return division._replace(outer=division.outer // prod(outside))
