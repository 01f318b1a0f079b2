"""Swaps the tensorized loops of a sum for a matrix instruction, if they do just what it does.

The instruction has coordinates of its own: a thread's warp, row and quad, and a register's column,
half and element. With the loops written in those, each factor's offset must be linear, and its
coefficients say how the hardware is to read it.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from fuser_dsl.analysis.instructions import DEPTH, factors
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.problem import WARPGROUP
from fuser_dsl.ir.rewrite import Rewriter, substitute
from fuser_dsl.ir.schedule import BLOCK, MemoryType
from fuser_dsl.lowering import bulk
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.indexing import Point
from fuser_dsl.lowering.nest import Buffer, Fragment, Matrix, Mma
from fuser_dsl.lowering.registers import Registers
from fuser_dsl.lowering.storage import SWIZZLE_ROWS

HALVES = (DataType.BFloat16, DataType.Half)
ROWS = 64

_WARP, _ROW, _QUAD = index.var("warp", 4), index.var("row", 8), index.var("quad", 4)
_HALF, _ELEMENT, _STEP = index.var("half", 2), index.var("element", 2), index.var("step", DEPTH)


def instruction(frame: Frame, stage: int, outer: Values, sums: Registers) -> Mma:
    return _Matcher(frame, stage, outer).statement(sums)


def _digits(number: Expr, extents: Sequence[int]) -> list[Expr]:
    """The indices of nested loops, outermost first, in the iteration with that number."""
    places = (index.floordiv(number, prod(extents[n + 1 :])) for n in range(len(extents)))
    return list(map(index.mod, places, extents))


class _Matcher:
    def __init__(self, frame: Frame, stage: int, outer: Values) -> None:
        self._frame, self._stage = frame, stage
        context = self._context = frame.context
        loops, self._name = context.loops(stage), context.stages[stage].name
        extents = {
            d: int(context.extent(loops[d].axis).value) for d in range(len(outer), len(loops))
        }
        summing = [d for d in extents if context.reduces(stage, d)]
        keeping = [d for d in extents if d not in summing]
        self._columns = 2 * prod(map(extents.__getitem__, keeping))
        octet = index.var("octet", self._columns // 8)
        self._register = index.add(index.mul(octet, 4), index.mul(_HALF, 2), _ELEMENT)
        self._row = index.add(index.mul(_WARP, 16), index.mul(_HALF, 8), _ROW)
        self._column = index.add(index.mul(octet, 8), index.mul(_QUAD, 2), _ELEMENT)
        inner: dict[int, Expr] = {}
        for depths, number in ((summing, _STEP), (keeping, self._register)):
            inner |= zip(depths, _digits(number, [extents[d] for d in depths]), strict=True)

        sizes = [int(thread.args[0].value) for thread in frame.threads]
        if prod(sizes) % WARPGROUP:
            raise self._refusal(
                f"the instruction takes {WARPGROUP} threads at a time, and a block has "
                f"{prod(sizes)}. Give it {ROWS} rows of the result, or a multiple of that."
            )
        group = index.var("warpgroup", prod(sizes) // WARPGROUP)
        parts = map(index.mul, (group, _WARP, _ROW, _QUAD), (WARPGROUP, 32, 4, 1))
        threads = dict(
            zip(frame.threads[::-1], _digits(index.add(*parts), sizes[::-1]), strict=True)
        )
        self._threads = [threads[x] for x in frame.threads]
        self._values = (*Rewriter(threads).each(outer), *(inner[d] for d in extents))
        self._point = Point(context, stage, self._values)
        self._first = Rewriter(
            dict.fromkeys((_WARP, _ROW, _QUAD, _HALF, _ELEMENT, _STEP, octet), index.ZERO)
        )
        number = index.add(*(index.mul(x, prod(sizes[:n])) for n, x in enumerate(frame.threads)))
        self._in_threads = Rewriter({group: index.floordiv(number, WARPGROUP)})

    def _refusal(self, reason: str) -> ScheduleError:
        return ScheduleError(f"{self._name} cannot be tensorized: {reason}")

    def statement(self, sums: Registers) -> Mma:
        context = self._context
        if not context.target.has_tensor_cores:
            raise self._refusal(
                f"our matrix instruction is for compute capability 9.0, and {context.target.name} "
                f"is {context.target.arch}. Leave the product to the library."
            )
        reads = factors(context.stages[self._stage])
        if reads is None or reads.first.dtype not in HALVES:
            raise self._refusal(
                "it must sum the products of two tensors of bfloat16, or of float16, in float32. "
                "Inline the casts, the broadcasts and the multiplication, and nothing else."
            )
        if context.bound(self._stage) != context.partitioned(self._stage) or sums.lanes > 1:
            raise self._refusal("neither threads nor lanes may share out its sum. Use rfactor.")
        rows, columns = sorted(
            reads, key=lambda read: _QUAD in find("var", *self._point.at.each(read.args[1:]))
        )
        is_held = rows.value.stage in context.fragments
        held = sums.at(self._values)
        return Mma(
            held.buffers[0],
            self._first(held.offset),
            self._columns,
            self._fragment(rows) if is_held else self._matrix(rows, self._row, ROWS),
            self._matrix(columns, self._column, self._columns),
            self._guard(reads),
        )

    def _end(self, read: Expr) -> tuple[Buffer, Expr]:
        allocation = self._frame.storage.allocations[read.value.stage]
        offset = allocation.offset(self._point.through(read))
        return allocation.buffers[read.value.component], offset

    def _unswizzled(self, buffer: Buffer) -> ScheduleError:
        return self._refusal(
            f"{buffer.name} must be a tile in swizzled shared memory, such as recipes.load_tile "
            f"makes of a cache. Only the factor for the rows may instead be in registers, in the "
            f"loops that recipes.fragments makes of its rows and of the sum's axis."
        )

    def _fragment(self, read: Expr) -> Fragment:
        """Each lane must hold the steps that the instruction takes from it."""
        context, (buffer, offset) = self._context, self._end(read)
        start, producer = self._first(offset), read.value.stage
        register = index.add(
            index.mul(index.floordiv(_STEP, 8), 4), index.mul(_HALF, 2), index.mod(_STEP, 2)
        )
        holder = Rewriter({_QUAD: index.mod(index.floordiv(_STEP, 2), 4)})
        bound, at = context.bound(producer), self._point.through(read)
        theirs = [
            at(context.loops(producer)[bound[k]].axis) if k in bound else index.ZERO for k in BLOCK
        ]
        is_local = (
            buffer.memory is MemoryType.local
            and not context.schedule.placements[producer].allocation
        )
        fits = tuple(theirs) == holder.each(self._threads) and offset is index.add(start, register)
        if not (is_local and fits) or index.alignment(start) % 2:
            raise self._unswizzled(buffer)
        return Fragment(buffer, start)

    def _matrix(self, read: Expr, place: Expr, count: int) -> Matrix:
        """`place` is the row or the column of the result, of `count`, that the factor is for."""
        buffer, offset = self._end(read)
        if not buffer.swizzle:
            raise self._unswizzled(buffer)
        line, start = buffer.swizzle // buffer.dtype.itemsize, self._first(offset)
        group = SWIZZLE_ROWS * line
        transposed = index.terms(offset).get(_STEP) != 1
        along, across = (place, _STEP) if transposed else (_STEP, place)

        def distance(coordinate: Expr, steps: int, extent: int) -> int:
            """How far the element lies that is so many steps along one coordinate."""
            point, left = dict.fromkeys(find("var", place, _STEP), index.ZERO), steps
            for variable, weight in index.terms(coordinate).items():
                point[variable], left = index.lift(left // weight), left % weight
            moved = index.constant(index.sub(self._first(substitute(offset, point)), start))
            return moved if moved and steps < extent else group

        group_stride = distance(across, SWIZZLE_ROWS, DEPTH if transposed else count)
        line_stride = distance(along, line, count if transposed else DEPTH)
        expected = index.add(
            index.mod(along, line),
            index.mul(index.floordiv(along, line), line_stride),
            index.mul(index.mod(across, SWIZZLE_ROWS), line),
            index.mul(index.floordiv(across, SWIZZLE_ROWS), group_stride),
        )
        is_regular = all(x > 0 and x % group == 0 for x in (group_stride, line_stride))
        if offset is not index.add(start, expected) or not is_regular:
            raise self._refusal(
                f"its loops do not read {buffer.name} as the instruction would. Lay them out with "
                f"recipes.fragments, and store the tile in lines of {line} elements, with the "
                f"other axis of the tile just outside them."
            )
        within = index.mod(start, group)
        span = min(line, count) if transposed else DEPTH
        if index.alignment(within) % 8 or index.bounds(within)[1] + span > line:
            raise self._refusal(
                f"each instruction must begin in the first of {SWIZZLE_ROWS} lines of "
                f"{buffer.name}, and stay within them. Make the tile a multiple of that."
            )
        return Matrix(buffer, self._in_threads(start), transposed, group_stride, line_stride)

    def _guard(self, reads: Sequence[Expr]) -> Expr:
        """Sums beyond the result are never stored. Steps beyond the sum must add zeros."""
        context, point = self._context, self._point
        own = context.stages[self._stage].guard
        if find("read", own):
            raise self._refusal("its condition reads a tensor. Make a factor zero there instead.")
        counts = index.all_of(point.guard(reduction=True), point.at(own))
        zeros = set.intersection(*map(self._zero_unless, reads))
        guard = index.all_of(*(x for x in index.conjuncts(counts) if x not in zeros))
        if self._in_threads(self._first(guard)) is not guard:
            raise self._refusal(
                f"the instruction takes all {DEPTH} steps or none, and the sum stops short of "
                f"that. Load both factors by bulk copies, which fill the rest with zeros."
            )
        return guard

    def _zero_unless(self, read: Expr) -> set[Expr]:
        context, at = self._context, self._point.through(read)
        if read.value.stage in context.fragments:
            loops = context.schedule.placements[read.value.stage].axes
            return set(
                index.conjuncts(Point(context, read.value.stage, [*map(at, loops)]).guard(False))
            )
        if read.value.stage not in context.bulk_loads:
            return {TRUE}
        wholes = bulk.box(context, read.value.stage).values()
        return {index.less(at(whole), context.extent(whole)) for whole in wholes}
