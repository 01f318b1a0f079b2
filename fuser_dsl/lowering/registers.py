"""Local storage for the values that a reduction or a scan has under way."""

from __future__ import annotations

from collections.abc import Iterable

from fuser_dsl.ir import index
from fuser_dsl.ir.problem import dense_strides
from fuser_dsl.ir.reducers import Reducer
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.nest import Allocate, Body, Buffer
from fuser_dsl.lowering.reductions import Partial


class Registers:
    """A set of a stage's values for each lane, and each iteration of some of its loops."""

    buffers: tuple[Buffer, ...]

    def __init__(
        self, frame: Frame, stage: int, reducer: Reducer, depths: Iterable[int], lanes: int
    ) -> None:
        self._frame, self._stage, self._reducer, self.lanes = frame, stage, reducer, lanes
        context, self._loops = frame.context, frame.context.loops(stage)
        unlooped = (*context.hardware, ParallelType.vectorize)
        self.depths = [depth for depth in depths if self._loops[depth].kind not in unlooped]
        extents = (context.extent(self._loops[depth].axis) for depth in self.depths)
        self._shape = [*extents, index.lift(lanes)]

    def allocate(self, role: str, values: slice = slice(None)) -> Body:
        described = self._frame.context.stages[self._stage]
        dtypes = [value.dtype for value in described.values[values]]
        name, size = f"{described.name}.{role}", index.mul(*self._shape)
        self.buffers = self._frame.storage.temporaries(name, dtypes, MemoryType.local, size)
        return tuple(map(Allocate, self.buffers))

    def at(self, values: Values) -> Partial:
        # The loop of a circular buffer may run on past its end, with nothing that counts.
        last = (index.sub(extent, 1) for extent in self._shape)
        coordinates = list(map(index.minimum, (values[depth] for depth in self.depths), last))
        coordinates.append(nest.lane(self.lanes) if self.lanes > 1 else index.ZERO)
        offset = index.add(*map(index.mul, coordinates, dense_strides(self._shape)))
        return Partial(self._reducer, self.buffers, offset, self.lanes)

    def each(self, values: Values, body: Body) -> Body:
        """`body` inside the loops that it covers."""
        for depth in reversed(self.depths):
            body = self._frame.around(self._loops[depth], values[depth], body)
        return body
