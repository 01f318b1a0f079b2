"""How a long axis is cut into tiles, over which a softmax is taken online."""

from __future__ import annotations

from typing import NamedTuple

from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.scheduling import recipes


class Tiling(NamedTuple):
    columns: int  # in a tile
    pieces: int = 1  # runs of tiles, for different blocks
    strands: int = 1  # that take turns at the tiles of a run, for different threads

    def apply(self, tv: TensorView) -> None:
        """Makes the loop "n" into "piece", "strand", "n" and "columns", in that order."""
        serial = ParallelType.serial
        recipes.split_inner(tv, "n", columns=(self.columns, serial), strand=(self.strands, serial))
        recipes.split_outer(tv, "n", "piece", self.pieces, serial)
        if self.strands > 1:
            tv.reorder(["strand", "n"])
