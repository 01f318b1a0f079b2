"""TIR for the statements that drive the copy engine and the tensor cores."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, assert_never

from tvm import tirx
from tvm.ir import PointerType

from fuser_dsl.codegen.cuda import hopper
from fuser_dsl.codegen.expressions import Tir, number
from fuser_dsl.codegen.function import sequence
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.problem import WARP
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.engines import Staffing, staffing
from fuser_dsl.lowering.nest import Buffer, BulkCopy, Launch, Ring

if TYPE_CHECKING:
    from fuser_dsl.codegen.cuda.function import CudaFunction

_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}  # in a tensor map
_L2_LINES_OF_128_BYTES = 2
_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}  # the engine only moves them


def _outermost(copy: BulkCopy) -> int:
    return max(axis for axis, extent in enumerate(copy.tensor.box) if extent > 1)


def _part(copy: BulkCopy) -> nest.TensorMap:
    """With the box that one of the sharers moves."""
    box = list(copy.tensor.box)
    box[_outermost(copy)] //= copy.sharers
    return copy.tensor._replace(box=tuple(box))


class Engines:
    """For one launch. It writes the host's part at once: a tensor map for each box and tensor."""

    def __init__(self, function: CudaFunction, launch: Launch) -> None:
        self._function, self._launch = function, launch
        self.staffing: Staffing = staffing(launch)
        self.thread = index.var("thread", self.staffing.threads)
        copies = [s for s in nest.walk(launch.body) if isinstance(s, BulkCopy)]
        keys = dict.fromkeys((_part(copy), copy.tile.swizzle) for copy in copies)
        self._maps = {key: self._encode(*key) for key in keys}
        self._cluster = max((copy.sharers for copy in copies), default=1)
        self._turns: dict[tuple[Ring, type], Tir] = {}  # how often each was filled, used or freed
        self._filling: Tir = None  # the barrier that loads now report to

    def _encode(self, tensor: nest.TensorMap, swizzle: int) -> Tir:
        function, itemsize = self._function, tensor.buffer.dtype.itemsize
        made = tirx.Var("map", PointerType(tirx.TensorMapType()))
        sizes = (*tensor.shape, *(index.mul(stride, itemsize) for stride in tensor.strides[1:]))
        encode = tirx.tensormap_encode_tiled(
            made,
            tirx.buffer_data(function.buffers[tensor.buffer]),
            *map(function.wide_scalar, sizes),
            *tensor.box,
            *[1] * len(tensor.box),
            descriptor_dtype=_BITS[itemsize],
            rank=len(tensor.box),
            swizzle=_SWIZZLE_CODES[swizzle],
            l2_promotion=_L2_LINES_OF_128_BYTES,
        )
        function.lines += (
            tirx.Bind(made, tirx.tvm_stack_alloca("tensormap", 1)),
            tirx.Evaluate(encode),
        )
        return made

    def statement(self, statement: nest.Engine) -> None:
        function = self._function
        match statement:
            case nest.Roles():
                self._roles(statement)
            case nest.Fill(ring, slot, body):
                function.variables[slot], parity = self._next(ring, nest.Fill)
                self._filling, empty = (
                    self._barrier(ring, function.variables[slot], x) for x in (0, 1)
                )
                self._emit(hopper.await_phase(empty, tirx.BitwiseXor(parity, number(1, "int32"))))
                function.body(body)
                self._emit(hopper.arrive(self._filling))
            case nest.Use(ring, slot, body):
                function.variables[slot], parity = self._next(ring, nest.Use)
                self._emit(
                    hopper.await_phase(self._barrier(ring, function.variables[slot], 0), parity)
                )
                function.body(body)
            case nest.Release(ring):
                empty = self._barrier(ring, self._next(ring, nest.Release)[0], 1)
                self._emit(tirx.Evaluate(tirx.call_extern("void", "__syncwarp")))
                lane = index.mod(self.thread, WARP)
                block = tirx.Cast("int32", function.scalar(lane))
                tell = hopper.arrive_at(empty, block) if self._cluster > 1 else hopper.arrive(empty)
                self._when(index.less(lane, self._cluster), tell)
            case BulkCopy():
                self._copy(statement)
            case nest.Batch(body):
                products = [s for s in nest.walk(body) if isinstance(s, nest.Mma)]
                held = (s.rows_factor for s in products if isinstance(s.rows_factor, nest.Fragment))
                self._pin(*dict.fromkeys([*(s.sums for s in products), *(x.buffer for x in held)]))
                self._emit(hopper.begin_batch())
                function.body(body)
                self._emit(hopper.end_batch())
            case nest.Mma():
                sums = self._at(statement.sums, statement.offset)
                self._emit(hopper.multiply(statement, sums, *map(self._factor, statement.factors)))
            case nest.Settle(pending, sums):
                self._emit(hopper.settle(pending))
                self._pin(*sums)
            case _:
                assert_never(statement)

    def _roles(self, roles: nest.Roles) -> None:
        """The producer is the first thread after the block's own."""
        function, count = self._function, self._launch.thread_count
        fills = (s for s in nest.walk(roles.producer) if isinstance(s, nest.Fill))
        rings = list(dict.fromkeys(fill.ring for fill in fills))
        with function.block() as setup:
            setup += (hopper.prefetch(tirx.address_of(x)) for x in self._maps.values())
            for ring in rings:
                for place in range(2 * ring.slots):
                    arrivals = self._cluster * count // WARP if place % 2 else 1
                    barrier = self._at(ring.barriers, index.lift(place))
                    self._emit(hopper.initialise(barrier, number(arrivals, "int32")))
            self._emit(hopper.fence())
        self._when(index.less(self.thread, 1), sequence(setup))
        self._emit(hopper.meet(self._cluster))
        shares = self.staffing.registers
        with function.block() as consumers:
            consumers += [hopper.limit_registers(shares[0], "inc")] if shares else []
            self._count(rings, nest.Use, nest.Release)
            function.unflatten(self._launch.threads, self.thread)
            function.body(roles.consumers)
        with function.block() as producer:
            producer += [hopper.limit_registers(shares[1], "dec")] if shares else []
            self._count(rings, nest.Fill)
            # In a cluster, a block must outlast the others' last arrivals at its barriers.
            slot, draining = index.var("slot", 1), rings if self._cluster > 1 else ()
            rest = tuple(nest.Fill(ring, slot, ()) for ring in draining for _ in range(ring.slots))
            self._when(index.less(self.thread, count + 1), function.nested(roles.producer + rest))
        is_consumer = function.scalar(index.less(self.thread, count))
        self._emit(tirx.IfThenElse(is_consumer, sequence(consumers), sequence(producer)))

    def _count(self, rings: list[Ring], *kinds: type) -> None:
        for key in ((ring, kind) for ring in rings for kind in kinds):
            self._turns[key] = self._function.register("uint32")
            self._emit(tirx.BufferStore(self._turns[key], number(0, "uint32"), [0]))

    def _next(self, ring: Ring, kind: type) -> tuple[Tir, Tir]:
        """Takes a turn, and gives its slot and the parity of the round that it is in."""
        expressions, counter = self._function.expressions(), self._turns[ring, kind]
        turn, slots = expressions.bound(tirx.BufferLoad(counter, [0])), number(ring.slots, "uint32")
        self._emit(tirx.BufferStore(counter, tirx.Add(turn, number(1, "uint32")), [0]))
        slot = expressions.bound(tirx.Cast(self._function.index_dtype, tirx.Mod(turn, slots)))
        return slot, tirx.Cast("int32", tirx.BitwiseAnd(tirx.Div(turn, slots), number(1, "uint32")))

    def _barrier(self, ring: Ring, slot: Tir, empty: int) -> Tir:
        two, place = (number(n, self._function.index_dtype) for n in (2, empty))
        return self._function.expressions().address(
            ring.barriers, tirx.Add(tirx.Mul(slot, two), place)
        )

    def _copy(self, copy: BulkCopy) -> None:
        part, start, offset = _part(copy), list(copy.corner), copy.offset
        if copy.sharers > 1:
            axis, member = _outermost(copy), self._launch.blocks[0]
            start[axis] = index.add(start[axis], index.mul(member, part.box[axis]))
            offset = index.add(offset, index.mul(member, prod(part.box)))
        tile, tensor = self._at(copy.tile, offset), self._maps[part, copy.tile.swizzle]
        corner = [tirx.Cast("int32", self._function.scalar(x)) for x in start]
        if not copy.stores:
            size = prod(copy.tensor.box) * copy.tile.dtype.itemsize
            self._emit(hopper.expect(self._filling, number(size, "int32")))
        barrier = None if copy.stores else self._filling
        self._emit(hopper.bulk(tile, tirx.address_of(tensor), corner, barrier, copy.sharers))

    def _factor(self, factor: nest.Matrix | nest.Fragment) -> Tir:
        start = self._at(factor.buffer, factor.offset)
        return hopper.descriptor(factor, start) if isinstance(factor, nest.Matrix) else start

    def _pin(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            self._emit(hopper.pin(self._at(buffer, index.ZERO), buffer))

    def _at(self, buffer: Buffer, offset: Expr) -> Tir:
        expressions = self._function.expressions()
        return expressions.address(buffer, expressions.scalar(offset))

    def _when(self, condition: Expr, line: Tir) -> None:
        self._emit(tirx.IfThenElse(self._function.scalar(condition), line, None))

    def _emit(self, line: Tir) -> None:
        self._function.lines.append(line)
