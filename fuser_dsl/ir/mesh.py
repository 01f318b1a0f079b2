"""Devices arranged in a grid, over which tensors are sharded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Team = tuple[int, ...]  # devices that communicate, each known by the rank of its process

X, Y = -1, -2  # the dimensions of a mesh


@dataclass(frozen=True, eq=False)
class Mesh:
    rows: tuple[Team, ...]  # each runs along X
    ndim: int = 2  # 1: the user gave one row, and not a list of rows

    @property
    def devices(self) -> Team:
        return tuple(device for row in self.rows for device in row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self.rows == other.rows

    def __hash__(self) -> int:
        return hash(self.rows)

    def __contains__(self, device: int) -> bool:
        return any(device in row for row in self.rows)

    def __str__(self) -> str:
        return str(self.tolist())

    def tolist(self) -> list[Any]:
        return list(self.rows[0]) if self.ndim == 1 else list(map(list, self.rows))

    def lines(self, dimension: int) -> tuple[Team, ...]:
        """The teams that run along a dimension."""
        return self.rows if dimension == X else tuple(zip(*self.rows, strict=True))

    def extent(self, dimension: int) -> int:
        return len(self.lines(dimension)[0])

    def coordinate(self, device: int, dimension: int) -> int:
        return next(line.index(device) for line in self.lines(dimension) if device in line)

    def through(self, device: int, dimension: int) -> Mesh:
        """The devices that share one coordinate with `device`."""
        place = self.coordinate(device, dimension)
        return Mesh(
            tuple((row[place],) for row in self.rows) if dimension == X else (self.rows[place],)
        )
