"""Elementary functions for the CPU, spelled without branches in ops that have vector instructions.

Scalars and vectors get the same spelling, so a schedule cannot change a result's bits. Nothing here
survives reassociation: each rounding is meant. Polynomials are minimax fits, lowest power first,
made by tools/fit_cpu_math.py. docs/numerics.md has the measured errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.scalar import apply, bitcast, cast, const, where

_EXP = (1.0, 0.50000036, 0.16666618, 0.041661233, 0.008335938, 0.0014104679, 0.0001962903)
_EXP2 = (0.6931472, 0.24022648, 0.055503596, 0.0096185, 0.0013390974, 0.0001532896)
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366258, 0.0013870642)
_SIGMOID = (-0.9999997, 0.49999148, -0.1666765, 0.04189815, -0.008289475)
_LOG = (
    -0.4999999, 0.33333948, -0.25001785, 0.19962156, -0.16570026, 0.14916778, -0.14309928,
    0.087405816,
)  # fmt: skip
_SIN = (-0.1666665, 0.008331838, -0.00019473332)
_COS = (-0.5, 0.041666638, -0.001388695, 2.439204e-05)
_ERF = (
    0.12837921, -0.6366164, 0.10281498, 0.019323274, 0.00020782105, -0.00125028, -0.00038049815,
    -4.064129e-05,
)  # fmt: skip
_ERFINV_NUMERATOR = (
    1.3920762429, 1.2601698913, 2.0043367011, 1.645713873, 1.081602322, 0.7366245486, 0.2504436187,
    0.0225714807,
)  # fmt: skip
_ERFINV_DENOMINATOR = (
    1.0, 0.4397447821, 1.4999299235, 0.8801105221, 0.7761843583, 0.4456019481, 0.2030704571,
    0.0225691764,
)  # fmt: skip

_LN2 = math.log(2)
_LN2_PARTS = (0.6931471824645996, -1.9046542121259336e-09)  # float32 values that sum to ln 2
_PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_HALF_SQRT_PI = math.sqrt(math.pi) / 2
_FRACTION_BITS = 23
_BIAS = 127
_SQRT_HALF_BITS = 0x3F3504F3
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # adding it leaves the nearest integer in a float's low bits
_LARGEST_REDUCED_ANGLE = 2.0**20


def _exp(x: Expr) -> Expr:
    """exp(x) = 2^n exp(r) 2^n, where x = 2n ln 2 + r.

    Scaling twice reaches both subnormals and infinity. At the lower clamp 2^n is exactly zero, so
    a mask of -inf causes no slow underflow.
    """
    x = _clamp(x, -2 * _BIAS * _LN2, 89)
    n, scale = _nearest_power(x, 0.5 / _LN2)
    r = _remainder(x, n, [2 * part for part in _LN2_PARTS])
    return apply("mul", apply("mul", _polynomial(r, (1, *_EXP)), scale), scale)


def _exp2(x: Expr) -> Expr:
    """2^x = 2^n 2^r 2^m, where n and m are the integers nearest to half of x and to the rest."""
    x = _clamp(x, -2 * _BIAS, 129)
    n, first = _nearest_power(x, 0.5)
    m, second = _nearest_power(apply("sub", x, n), 1)
    r = apply("sub", x, apply("add", n, m))
    return apply("mul", apply("mul", _polynomial(r, (1, *_EXP2)), first), second)


def _sigmoid(x: Expr) -> Expr:
    """sigmoid(x) = 2^n / (2^n + exp(-r)), where x = n ln 2 + r.

    Both terms are scaled up, which keeps 2^n normal wherever the quotient is not zero.
    """
    headroom = 32
    x = _clamp(x, -(_BIAS + headroom) * _LN2, 20)
    n, scale = _nearest_power(x, 1 / _LN2, headroom)
    rest = _polynomial(_remainder(x, n, _LN2_PARTS), [c * 2**headroom for c in (1, *_SIGMOID)])
    return apply("div", scale, apply("add", scale, rest))


def _expm1(x: Expr) -> Expr:
    """It is computed halved, since 2^128 is not a float. Halving would round a subnormal."""
    half = _scaled_expm1(_clamp(x, -20, 89), _LN2_PARTS, -1)
    return where(apply("lt", apply("abs", x), 2.0**-25), x, apply("add", half, half))


def _scaled_expm1(x: Expr, ln2: Sequence[float] = _LN2_PARTS[:1], power: int = 0) -> Expr:
    """2^power expm1(x), from expm1(x) = 2^n expm1(r) + (2^n - 1), for x that is clamped.

    One part of ln 2 is enough for a function that flattens as n grows.
    """
    n, scale = _nearest_power(x, 1 / _LN2, power)
    r = _remainder(x, n, ln2)
    near_zero = apply("fma", apply("mul", r, r), _polynomial(r, _EXPM1), r)
    return apply("fma", scale, near_zero, apply("sub", scale, 2.0**power))


def _tanh(x: Expr) -> Expr:
    """tanh(a) = expm1(2a) / (expm1(2a) + 2)."""
    a = _at_most(apply("abs", x), 10)
    grown = _scaled_expm1(apply("add", a, a))
    return apply("copysign", apply("div", grown, apply("add", grown, 2)), x)


def _erf(x: Expr) -> Expr:
    """erf(|x|) = -expm1(log(erfc(|x|))), and that logarithm is nearly a parabola."""
    a = _at_least(apply("copysign", x, -1), -4)
    log_erfc = apply("fma", a, _polynomial(a, _ERF), a)
    return apply("copysign", _scaled_expm1(log_erfc), x)


def _log(x: Expr) -> Expr:
    n, log_fraction = _log_parts(x)
    return _within_log_domain(x, apply("fma", n, _LN2, log_fraction))


def _log2(x: Expr) -> Expr:
    n, log_fraction = _log_parts(x)
    return _within_log_domain(x, apply("fma", log_fraction, 1 / _LN2, n))


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """n and log(m), where x = 2^n m."""
    n, m = _factored(x)
    return n, _log1p_near_zero(apply("sub", m, 1))


def _factored(x: Expr) -> tuple[Expr, Expr]:
    """n and m, where x = 2^n m and m is within a factor of sqrt(2) of 1."""
    subnormal = apply("lt", x, 2.0 ** (1 - _BIAS))
    x = where(subnormal, apply("mul", x, 2.0**_FRACTION_BITS), x)
    exponent = _nearest_exponent(x)
    n = cast(exponent, DataType.Float)
    return where(subnormal, apply("sub", n, _FRACTION_BITS), n), _lower_exponent(x, exponent)


def _wide_log2(x: Expr) -> Expr:
    """As a float64, from log(m) = 2 atanh((m - 1) / (m + 1))."""
    n, m = _factored(x)
    n, m = cast(_within_log_domain(x, n), DataType.Double), cast(m, DataType.Double)
    t = apply("div", apply("sub", m, 1), apply("add", m, 1))
    series = _polynomial(apply("mul", t, t), [2 / _LN2 / (2 * k + 1) for k in range(7)])
    return apply("fma", t, series, n)


def _log10(x: Expr) -> Expr:
    """It is rounded only once, so it is exact at powers of ten."""
    return cast(apply("mul", _wide_log2(x), math.log10(2)), x.dtype)


def _pow(x: Expr, y: Expr) -> Expr:
    """|x|^y = 2^n 2^r in float64, so that a power which a float32 can hold is exact."""
    size = apply("abs", x)
    z = apply("mul", _wide_log2(size), cast(y, DataType.Double))
    z, rounder = _clamp(z, -2 * _BIAS, 2 * _BIAS), 1.5 * 2**52 + 1023
    rounded = apply("add", z, rounder)
    scale = bitcast(apply("shl", bitcast(rounded, DataType.Int), 52), DataType.Double)
    r = apply("sub", z, apply("sub", rounded, rounder))
    series = _polynomial(r, [_LN2**k / math.factorial(k) for k in range(10)])
    is_one = apply("or", apply("eq", y, 0), apply("eq", size, 1))
    value = where(is_one, const(1, x.dtype), cast(apply("mul", series, scale), x.dtype))
    half, is_whole = apply("mul", y, 0.5), apply("eq", apply("trunc", y), y)
    is_odd = apply("and", is_whole, apply("ne", apply("trunc", half), half))
    is_negative = apply("and", apply("lt", x, 0), apply("lt", -math.inf, x))
    is_complex = apply("and", is_negative, apply("not", is_whole))
    signed = where(is_odd, apply("copysign", value, x), value)
    return where(is_complex, const(math.nan, x.dtype), signed)


def _log1p(x: Expr) -> Expr:
    """1 + x = 2^n (1 + f), and f = x / 2^n + (1 / 2^n - 1) keeps the bits that 1 + x loses."""
    total = apply("add", x, 1)
    exponent = _nearest_exponent(total)
    offset = apply("fma", _lower_exponent(const(4, x.dtype), exponent), 0.25, -1)  # n may be 128
    fraction = apply("add", _lower_exponent(x, exponent), offset)
    value = apply("fma", cast(exponent, DataType.Float), _LN2, _log1p_near_zero(fraction))
    return _within_log_domain(total, apply("copysign", value, x))


def _log1p_near_zero(x: Expr) -> Expr:
    return apply("fma", apply("mul", x, x), _polynomial(x, _LOG), x)


def _within_log_domain(x: Expr, value: Expr) -> Expr:
    """`value` where x is positive and finite, and elsewhere the logarithm of x."""
    edge = where(apply("eq", x, 0), const(-math.inf, x.dtype), const(math.nan, x.dtype))
    return where(apply("lt", 0, x), where(apply("eq", x, math.inf), x, value), edge)


def _sin(x: Expr) -> Expr:
    value = _turned_sine(apply("abs", x), 0)
    return _unless_huge("sin", x, _flip_sign(value, _bits(x)))


def _cos(x: Expr) -> Expr:
    return _unless_huge("cos", x, _turned_sine(apply("abs", x), 1))


def _turned_sine(a: Expr, quarters: int) -> Expr:
    """sin(a + quarters pi / 2) is sin(r), cos(r) or minus either, where a = n pi / 2 + r.

    The sine and the cosine of one angle share all but the last selection.
    """
    rounded = apply("fma", a, 2 / math.pi, _ROUNDER)
    r = _remainder(a, apply("sub", rounded, _ROUNDER), [part / 2 for part in _PI_PARTS])
    square = apply("mul", r, r)
    sine = apply("fma", apply("mul", square, r), _polynomial(square, _SIN), r)
    quadrant = apply("add", _bits(rounded), quarters)
    value = where(apply("eq", apply("and", quadrant, 1), 0), sine, _polynomial(square, (1, *_COS)))
    return _flip_sign(value, apply("shl", quadrant, 30))


def _unless_huge(op: str, x: Expr, value: Expr) -> Expr:
    """`value`, or libm's answer for an angle that three parts of pi cannot reduce."""
    huge = apply("lt", _LARGEST_REDUCED_ANGLE, apply("abs", x))
    return where(huge, Expr("rare", x.dtype, (huge, apply(op, x))), value)


def _erfinv(y: Expr) -> Expr:
    return _inverse_erf(y, apply("sub", 1, apply("abs", y)))


def _erfcinv(c: Expr) -> Expr:
    return _inverse_erf(apply("sub", 1, c), where(apply("lt", 1, c), apply("sub", 2, c), c))


def _inverse_erf(y: Expr, tail: Expr) -> Expr:
    """erfinv(y), given tail = 1 - |y| exactly wherever that is less than a half.

    erfinv(y) / y is nearly linear in u = sqrt(9 + w) - 3, where w = -log(1 - y^2).
    """
    size = apply("abs", y)
    w = apply("neg", apply("log", apply("fma", tail, size, tail)))
    u = apply("div", w, apply("add", apply("sqrt", apply("add", w, 9)), 3))
    slope = apply("div", _polynomial(u, _ERFINV_NUMERATOR), _polynomial(u, _ERFINV_DENOMINATOR))
    x = apply("mul", size, apply("fma", u, slope, _HALF_SQRT_PI))
    if x.dtype is DataType.Double:
        x = _halley_step(x, size, tail)
    return apply("copysign", where(apply("eq", tail, 0), const(math.inf, x.dtype), x), y)


def _halley_step(x: Expr, y: Expr, tail: Expr) -> Expr:
    """An estimate of erfinv(y) with three times as many correct digits as x."""
    shortfall = where(
        apply("lt", y, 0.5), apply("sub", y, apply("erf", x)), apply("sub", apply("erfc", x), tail)
    )
    gaussian = apply("exp", apply("neg", apply("mul", x, x)))
    newton = apply("mul", apply("div", shortfall, gaussian), _HALF_SQRT_PI)
    return apply("add", x, apply("div", newton, apply("fma", apply("neg", x), newton, 1)))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    *lower, highest = coefficients
    return reduce(lambda p, c: apply("fma", p, x, c), reversed(lower), const(highest, x.dtype))


def _at_most(x: Expr, high: float) -> Expr:
    """Written so that one x86 instruction does it and keeps a NaN."""
    return where(apply("lt", high, x), const(high, x.dtype), x)


def _at_least(x: Expr, low: float) -> Expr:
    return where(apply("lt", x, low), const(low, x.dtype), x)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return _at_most(_at_least(x, low), high)


def _nearest_power(x: Expr, factor: float, power: int = 0) -> tuple[Expr, Expr]:
    """The integer n nearest to x * factor, and 2^(n + power), which is zero for 2^-127."""
    rounder = _ROUNDER + _BIAS + power
    rounded = apply("fma", x, factor, rounder)
    return apply("sub", rounded, rounder), _float(apply("shl", _bits(rounded), _FRACTION_BITS))


def _remainder(x: Expr, n: Expr, period: Sequence[float]) -> Expr:
    """x - n * sum(period). The first step cancels without rounding."""
    return reduce(lambda rest, part: apply("fma", n, -part, rest), period, x)


def _nearest_exponent(x: Expr) -> Expr:
    """The integer nearest to log2(x), for a positive and normal x."""
    return apply("shr", apply("sub", _bits(x), _SQRT_HALF_BITS), _FRACTION_BITS)


def _lower_exponent(x: Expr, n: Expr) -> Expr:
    """x / 2^n, if both x and the result are normal, or n is zero."""
    return _float(apply("sub", _bits(x), apply("shl", n, _FRACTION_BITS)))


def _flip_sign(x: Expr, bits: Expr) -> Expr:
    """-x where the top bit of `bits` is set, and x elsewhere."""
    return _float(apply("xor", _bits(x), apply("and", bits, 1 << 31)))


def _bits(x: Expr) -> Expr:
    return bitcast(x, DataType.Int32)


def _float(bits: Expr) -> Expr:
    return bitcast(bits, DataType.Float)


# For float32.
EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log10": _log10,
    "log1p": _log1p,
    "pow": _pow,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "sin": _sin,
    "cos": _cos,
}

# For float32 and float64, since libm lacks them. They use log, exp, erf and erfc as ops.
BOTH_WIDTHS: dict[str, Callable[..., Expr]] = {"erfinv": _erfinv, "erfcinv": _erfcinv}
