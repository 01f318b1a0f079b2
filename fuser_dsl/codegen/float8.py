"""Conversions of the 8-bit floats, in ops that every target has."""

from __future__ import annotations

from math import nan

import torch

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.scalar import apply, bitcast, cast, const, where

_NAN, _SIGN = 0x7F, 0x80
_FRACTION_BITS, _BIAS = 23, 127  # of a float32
_HALF_FRACTION_BITS, _HALF_BIAS = 10, 15


def is_float8(dtype: DataType) -> bool:
    return dtype.is_float and dtype.itemsize == 1


def spelled_out(x: Expr) -> Expr:
    """A cast from or to an 8-bit float, as arithmetic on its bits. Anything else stays."""
    if x.op == "cast" and is_float8(x.args[0].dtype):
        return _widened(x.args[0])
    return _narrowed(x.args[0], x.dtype) if x.op == "cast" and is_float8(x.dtype) else x


def _layout(dtype: DataType) -> tuple[int, int]:
    """The bits of the fraction, and the bias of the exponent."""
    fraction = dtype.format.precision - 1
    return fraction, (1 << 6 - fraction) - 1


def _widened(x: Expr) -> Expr:
    """Moved into a float16, the fields give the same number but for the bias."""
    (fraction, bias), bits = _layout(x.dtype), cast(bitcast(x, DataType.UInt8), DataType.UInt32)
    size = apply("and", bits, _NAN)
    sign = apply("shl", apply("and", bits, _SIGN), 8)
    half = apply("or", sign, apply("shl", size, _HALF_FRACTION_BITS - fraction))
    value = cast(bitcast(cast(half, DataType.UInt16), DataType.Half), DataType.Float)
    if bias == _HALF_BIAS:
        return value
    scaled = apply("mul", value, 2.0 ** (_HALF_BIAS - bias))
    return where(apply("eq", size, _NAN), const(nan, DataType.Float), scaled)


def _narrowed(x: Expr, dtype: DataType) -> Expr:
    """To the nearest, ties to even. Past the largest value comes infinity, if the type has one."""
    (fraction, bias), size = _layout(dtype), apply("abs", x)
    dropped, bits = _FRACTION_BITS - fraction, bitcast(size, DataType.Int32)
    odd = apply("and", apply("shr", bits, dropped), 1)
    offset = (1 << dropped - 1) - 1 - (_BIAS - bias << _FRACTION_BITS)
    normal = apply("shr", apply("add", apply("add", bits, offset), odd), dropped)
    # Adding a float whose last place is the least subnormal leaves their count in its low bits.
    rounder = const(2.0 ** (dropped + 1 - bias), DataType.Float)
    counted = (bitcast(y, DataType.Int32) for y in (apply("add", size, rounder), rounder))
    is_subnormal = apply("lt", size, torch.finfo(dtype.torch_dtype).smallest_normal)
    ceiling = _NAN - (1 if dtype is DataType.Float8_e4m3fn else (1 << fraction) - 1)
    code = where(is_subnormal, apply("sub", *counted), apply("minimum", normal, ceiling))
    code = where(apply("eq", x, x), code, const(_NAN, code.dtype))
    sign = apply("and", apply("shr", bitcast(x, DataType.Int32), 24), _SIGN)
    return bitcast(cast(apply("or", code, sign), DataType.UInt8), dtype)
