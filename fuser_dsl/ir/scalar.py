"""The value of one element: constants, reads of other tensors, and elementwise operations.

There is no promotion here: operands have one type. Narrow floats are only moved, selected and cast;
arithmetic on them is spelled with casts to float32. Floats are never simplified.
"""

from __future__ import annotations

from functools import lru_cache
from math import nan
from typing import NamedTuple

import torch

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import FALSE, TRUE, Expr


class Ref(NamedTuple):
    """A tensor: one of the values of a stage. Only tuple reductions have more than one."""

    stage: int
    component: int = 0


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Floats only, with the meaning of the C functions. `round` takes halves to even.
TRANSCENDENTAL = _named(
    "exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc erfinv erfcinv lgamma "
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh pow atan2 fmod nextafter"
)
# `reciprocal` may be an ulp off, and is for numbers of moderate size only.
FLOAT = TRANSCENDENTAL | _named("div reciprocal sqrt rsqrt floor ceil trunc round copysign fma")
# Floats and integers. Integers wrap around; `maximum` and `minimum` keep a NaN.
ARITHMETIC = _named("add sub mul neg abs maximum minimum")
# Integers only, and none traps. `truncdiv` and `truncmod` round toward zero; a zero divisor gives
# an unspecified value. A shift's count must be less than the width; `shr` keeps the sign.
INTEGER = _named("truncdiv truncmod shl shr")
BITWISE = _named("and or xor not")  # integers and booleans
COMPARISONS = _named("lt le eq ne")  # any type but the halves; the result is boolean
ELEMENTWISE = FLOAT | ARITHMETIC | INTEGER | BITWISE | COMPARISONS


# A cast node saturates at the largest e4m3fn. Older releases of PyTorch give NaN beyond it.
_E4M3_OVERFLOW = 464.0  # halfway to where the next value would be
_E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()


@lru_cache(maxsize=1024)
def _rounded(spelled: str, dtype: DataType) -> float:
    """The number comes in hexadecimal, where the two zeros differ and NaN equals itself."""
    exact = torch.tensor(float.fromhex(spelled), dtype=torch.float64, device="cpu")
    return exact.to(dtype.torch_dtype).item()


def const(value: float, dtype: DataType) -> Expr:
    """`value`, rounded or wrapped to `dtype`."""
    if dtype is DataType.Bool:
        value = bool(value)
    elif dtype.is_float:
        value = _rounded(float(value).hex(), dtype)
    else:
        low, high = map(int, dtype.limits)
        value = (int(value) - low) % (high - low + 1) + low
    return Expr("const", dtype, value=value)


def parameter(number: int, dtype: DataType) -> Expr:
    """A scalar that is given at each call."""
    return Expr("parameter", dtype, value=number)


def operand(side: int, component: int, dtype: DataType) -> Expr:
    """In a scan's combiner, one of the values on its left (0) or on its right (1)."""
    return Expr("operand", dtype, value=(side, component))


def read(tensor: Ref, dtype: DataType, indices: tuple[Expr, ...], condition: Expr = TRUE) -> Expr:
    """An element of `tensor`. Where `condition` fails nothing is read, and the value is junk.

    The indices are the access map. Roots, splits and joins of the reader's roots let schedules be
    replayed across the read; any other index is opaque to replay.
    """
    return Expr("read", dtype, (condition, *indices), tensor)


def apply(op: str, *operands: Expr | float) -> Expr:
    """An elementwise op. Python numbers take the type of the other operands."""
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    assert op in ELEMENTWISE, op
    assert all(arg.dtype is dtype for arg in args), (op, [arg.dtype for arg in args])
    assert not dtype.is_narrow and dtype is not DataType.Index, (op, dtype)
    return Expr(op, DataType.Bool if op in COMPARISONS else dtype, args)


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    assert condition.dtype is DataType.Bool and a.dtype is b.dtype is not DataType.Index
    if condition is TRUE or a is b:
        return a
    return b if condition is FALSE else Expr("where", a.dtype, (condition, a, b))


def cast(x: Expr, dtype: DataType) -> Expr:
    """`x` as PyTorch would convert it: a narrow float by way of float32. An index becomes data."""
    assert dtype is not DataType.Index, "data becomes an index through index.clamped"
    if x.dtype is dtype:
        return x
    if (x.dtype.is_narrow or dtype.is_narrow) and DataType.Float not in (x.dtype, dtype):
        return cast(cast(x, DataType.Float), dtype)
    if x.op == "const" and (dtype.is_float or not x.dtype.is_float):
        return const(x.value, dtype)
    if dtype is DataType.Float8_e4m3fn and not _E4M3_SATURATES:
        x = where(apply("lt", _E4M3_OVERFLOW, apply("abs", x)), const(nan, x.dtype), x)
    if dtype is DataType.Bool:
        return apply("ne", cast(x, DataType.Int) if x.dtype is DataType.Index else x, 0)
    return Expr("cast", dtype, (x,))


def bitcast(x: Expr, dtype: DataType) -> Expr:
    """The bits of `x`, as another type of the same width."""
    assert x.dtype.itemsize == dtype.itemsize
    return x if x.dtype is dtype else Expr("bitcast", dtype, (x,))
