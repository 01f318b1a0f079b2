"""Elementwise ops that the IR lacks, in terms of those that it has. Operands have one type."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import FALSE, TRUE, Expr
from fuser_dsl.ir.scalar import apply, cast, const, where

Formula = Callable[..., Expr]


def primitive(op: str, on_booleans: str | None = None) -> Formula:
    def formula(*operands: Expr) -> Expr:
        return apply(on_booleans or op if operands[0].dtype is DataType.Bool else op, *operands)

    return formula


def by_kind(on_floats: Formula, on_others: Formula) -> Formula:
    return lambda *operands: (on_floats if operands[0].dtype.is_float else on_others)(*operands)


def rounding(op: str) -> Formula:
    return by_kind(primitive(op), lambda x: x)


def swapped(op: str) -> Formula:
    return lambda a, b: apply(op, b, a)


def logical(op: str) -> Formula:
    return lambda *operands: apply(op, *(cast(x, DataType.Bool) for x in operands))


def _like(x: Expr, value: float) -> Expr:
    return const(value, x.dtype)


def absolute(x: Expr) -> Expr:
    return x if x.dtype.is_unsigned or x.dtype is DataType.Bool else apply("abs", x)


def reciprocal(x: Expr) -> Expr:
    return apply("div", 1, x)


def relu(x: Expr) -> Expr:
    return x if x.dtype is DataType.Bool else where(apply("lt", x, 0), _like(x, 0), x)


def silu(x: Expr) -> Expr:
    return apply("mul", x, apply("sigmoid", x))


def frac(x: Expr) -> Expr:
    return apply("sub", x, apply("trunc", x)) if x.dtype.is_float else _like(x, 0)


def sign(x: Expr) -> Expr:
    if x.dtype is DataType.Bool:
        return x
    return apply("sub", cast(apply("lt", 0, x), x.dtype), cast(apply("lt", x, 0), x.dtype))


def signbit(x: Expr) -> Expr:
    return apply("lt", apply("copysign", 1, x) if x.dtype.is_float else x, 0)


isnan = by_kind(lambda x: apply("ne", x, x), lambda _: FALSE)
isfinite = by_kind(lambda x: apply("lt", apply("abs", x), inf), lambda _: TRUE)
isinf = by_kind(lambda x: apply("eq", apply("abs", x), inf), lambda _: FALSE)
isposinf = by_kind(lambda x: apply("eq", x, inf), lambda _: FALSE)
isneginf = by_kind(lambda x: apply("eq", x, -inf), lambda _: FALSE)
div = by_kind(primitive("div"), primitive("truncdiv"))
fmod = by_kind(primitive("fmod"), primitive("truncmod"))


def _overshot(residue: Expr, divisor: Expr) -> Expr:
    """Whether rounding toward zero rounded the quotient up."""
    unlike = apply("xor", apply("lt", residue, 0), apply("lt", divisor, 0))
    return apply("and", apply("ne", residue, 0), unlike)


def remainder(a: Expr, b: Expr) -> Expr:
    residue = fmod(a, b)
    return where(_overshot(residue, b), apply("add", residue, b), residue)


def floor_divide(a: Expr, b: Expr) -> Expr:
    """As Python does it: floor(a / b) is wrong where the division rounds up to a whole number."""
    residue = fmod(a, b)
    excess = cast(_overshot(residue, b), a.dtype)
    if not a.dtype.is_float:
        return apply("sub", div(a, b), excess)
    plain = div(a, b)
    nearly = apply("sub", div(apply("sub", a, residue), b), excess)
    below = apply("floor", nearly)
    whole = where(apply("lt", 0.5, apply("sub", nearly, below)), apply("add", below, 1), below)
    signed = where(apply("eq", nearly, 0), apply("copysign", 0, plain), whole)
    return where(apply("eq", b, 0), plain, signed)


def power(base: Expr, exponent: Expr) -> Expr:
    """The constant exponents that PyTorch treats specially are treated in the same way."""
    known = exponent.value if exponent.op == "const" else None
    if not base.dtype.is_float:
        return _integer_power(base, exponent, known)
    square = apply("mul", base, base)
    special = {
        1: base,
        2: square,
        3: apply("mul", square, base),
        0.5: apply("sqrt", base),
        -0.5: apply("rsqrt", base),
        -1: reciprocal(base),
        -2: reciprocal(square),
    }
    return special[known] if known in special else apply("pow", base, exponent)


def _integer_power(base: Expr, exponent: Expr, known: int | None) -> Expr:
    """By squaring. A negative power is zero, unless the base is 1 or -1."""
    if known is not None and known < 0:
        raise DefinitionError("an integer has no negative powers. Cast it to a float.")
    result, square = _like(base, 1), base
    width = 8 * base.dtype.itemsize - (not base.dtype.is_unsigned)
    for bit in range(width if known is None else known.bit_length()):
        product = apply("mul", result, square)
        if known is None:
            result = where(apply("ne", apply("and", exponent, 1 << bit), 0), product, result)
        elif known >> bit & 1:
            result = product
        square = apply("mul", square, square)
    if known is not None:
        return result
    vanishes = apply("and", apply("lt", exponent, 0), apply("ne", absolute(base), 1))
    return where(vanishes, _like(base, 0), result)


def gcd(a: Expr, b: Expr) -> Expr:
    """Euclid's algorithm, for as many steps as Fibonacci numbers of this width would need."""
    for _ in range(int(1.45 * 8 * a.dtype.itemsize) + 2):
        done = apply("eq", b, 0)
        a, b = where(done, a, b), where(done, b, apply("truncmod", a, b))
    return absolute(a)


def _shift(count: Expr, shifted: Callable[[Expr], Expr], beyond: Expr) -> Expr:
    """A count outside [0, width) shifts every bit out."""
    width = 8 * count.dtype.itemsize
    if count.op == "const":
        return shifted(count) if 0 <= count.value < width else beyond
    low = apply("and", count, width - 1)
    return where(apply("eq", low, count), shifted(low), beyond)


def left_shift(x: Expr, count: Expr) -> Expr:
    return _shift(count, lambda n: apply("shl", x, n), _like(x, 0))


def right_shift(x: Expr, count: Expr) -> Expr:
    signs = _like(x, 0) if x.dtype.is_unsigned else apply("shr", x, 8 * x.dtype.itemsize - 1)
    return _shift(count, lambda n: apply("shr", x, n), signs)


def logical_right_shift(x: Expr, count: Expr) -> Expr:
    if x.dtype.is_unsigned:
        return right_shift(x, count)

    def shifted(n: Expr) -> Expr:
        copies_of_sign = apply("shl", apply("shr", _like(x, x.dtype.limits[0]), n), 1)
        return apply("and", apply("shr", x, n), apply("not", copies_of_sign))

    return _shift(count, shifted, _like(x, 0))


def addcmul(a: Expr, b: Expr, c: Expr, scale: Expr) -> Expr:
    return apply("add", a, apply("mul", apply("mul", scale, b), c))


def lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends are exact."""
    near = apply("lt", apply("abs", weight), 0.5)
    step = where(near, weight, apply("sub", weight, 1))
    return apply("fma", step, apply("sub", b, a), where(near, a, b))


def threshold(x: Expr, limit: Expr, value: Expr) -> Expr:
    return where(apply("le", x, limit), value, x)
