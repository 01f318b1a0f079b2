"""Where threads find the elements of a swizzled buffer. The engines swizzle by themselves."""

from __future__ import annotations

from dataclasses import replace

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import Body, Buffer, Store

_PIECE, _BANKS = 16, 128  # bytes


def applied(body: Body) -> Body:
    """With the offsets that the hardware uses."""
    allocated = (s.buffer for s in nest.walk(body) if isinstance(s, nest.Allocate))
    return _applied(body) if any(buffer.swizzle for buffer in allocated) else body


def _applied(body: Body) -> Body:
    return tuple(
        _swizzled(s) if isinstance(s, Store) else nest.with_bodies(s, _applied) for s in body
    )


def _swizzled(store: Store) -> Store:
    def moved(x: Expr) -> Expr:
        if x.op != "load" or not x.value.buffer.swizzle:
            return x
        return nest.load(
            x.value.buffer, _place(x.value.buffer, x.args[1]), x.args[0], x.value.width
        )

    offset, guard, *values = Rewriter(rule=moved).each(nest.expressions(store))
    return replace(store, offset=_place(store.buffers[0], offset), values=(*values,), guard=guard)


def _place(buffer: Buffer, offset: Expr) -> Expr:
    """A piece's place in its line is mixed with how many times the banks have been gone through."""
    if not buffer.swizzle:
        return offset
    piece, count = _PIECE // buffer.dtype.itemsize, buffer.swizzle // _PIECE
    own = index.mod(index.floordiv(offset, piece), count)
    turn = index.mod(index.floordiv(offset, _BANKS // buffer.dtype.itemsize), count)
    return index.add(
        offset, index.mul(index.sub(Expr("xor", DataType.Index, (own, turn)), own), piece)
    )
