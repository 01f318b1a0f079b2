"""How partial results travel, so that a collective reduces them as a kernel would.

Backends lack some integer types, and their max and min lose NaN. So small integers are widened, and
floats that are compared go as integers in the same order, with NaN at the end that wins.
"""

from __future__ import annotations

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.scalar import apply, bitcast, cast, const, where

_AS_BITS = {DataType.Float: DataType.Int32, DataType.Double: DataType.Int}
_COMPARING = ("max", "min")


def encoded(x: Expr, reducer: str) -> Expr:
    if x.dtype is DataType.UInt64:
        return _ordered_as_signed(bitcast(x, DataType.Int), reducer)
    if not x.dtype.is_float:
        return x if x.dtype is DataType.Int32 else cast(x, DataType.Int)
    if reducer not in _COMPARING:
        return x
    bits = bitcast(x, _AS_BITS[x.dtype])
    winner = const(bits.dtype.limits[reducer == "max"], bits.dtype)
    return where(apply("ne", x, x), winner, _negatives_reversed(bits))


def decoded(x: Expr, reducer: str, dtype: DataType) -> Expr:
    if dtype is DataType.UInt64:
        return bitcast(_ordered_as_signed(x, reducer), dtype)
    if dtype.is_float and reducer in _COMPARING:
        return bitcast(_negatives_reversed(x), dtype)
    return cast(x, dtype)


def _ordered_as_signed(bits: Expr, reducer: str) -> Expr:
    return apply("xor", bits, bits.dtype.limits[0]) if reducer in _COMPARING else bits


def _negatives_reversed(bits: Expr) -> Expr:
    """It is its own inverse, and takes both ends of the integers to a NaN."""
    sign = apply("shr", bits, 8 * bits.dtype.itemsize - 1)
    return apply("xor", bits, apply("and", sign, bits.dtype.limits[1]))
