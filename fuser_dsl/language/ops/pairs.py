"""Arithmetic on complex numbers, each as a pair of real values.

A formula takes the module `m` whose functions apply to those values: our `ops`, or `torch`.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple


class Pair(NamedTuple):
    real: Any
    imag: Any = None  # of a real number, which then costs no arithmetic


def hypotenuse(m: Any, a: Any, b: Any) -> Any:
    """sqrt(a * a + b * b), with no square to overflow."""
    large, small = m.maximum(abs(a), abs(b)), m.minimum(abs(a), abs(b))
    ratio = m.where(m.eq(large, 0), 0, small / large)
    return m.where(m.isinf(a) | m.isinf(b), inf, large * m.sqrt(ratio * ratio + 1))


def whole(z: Pair) -> Pair:
    return Pair(z.real, 0.0) if z.imag is None else z


def each(function: Callable[[Any], Any], z: Pair) -> Pair:
    return Pair(function(z.real), None if z.imag is None else function(z.imag))


def neg(m: Any, z: Pair) -> Pair:
    return each(m.neg, z)


def conjugate(m: Any, z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


def add(m: Any, z: Pair, w: Pair) -> Pair:
    if z.imag is None or w.imag is None:
        return Pair(z.real + w.real, w.imag if z.imag is None else z.imag)
    return Pair(z.real + w.real, z.imag + w.imag)


def sub(m: Any, z: Pair, w: Pair) -> Pair:
    return add(m, z, neg(m, w))


def mul(m: Any, z: Pair, w: Pair) -> Pair:
    if z.imag is None or w.imag is None:
        factor, other = (z.real, w) if z.imag is None else (w.real, z)
        return each(lambda part: part * factor, other)
    return Pair(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def div(m: Any, z: Pair, w: Pair) -> Pair:
    """Smith's method: (a + ib) / (c + id) = (b - ia) / (d - ic), so let c be the larger."""
    if w.imag is None:
        return each(lambda part: part / w.real, z)
    z, is_flat = whole(z), abs(w.real) >= abs(w.imag)
    (a, b), (c, d) = (where(m, is_flat, x, Pair(x.imag, -x.real)) for x in (z, w))
    ratio = m.where(m.eq(c, 0), 0, d / c)
    return each(lambda part: part / (c + d * ratio), Pair(a + b * ratio, b - a * ratio))


def reciprocal(m: Any, z: Pair) -> Pair:
    is_flat = abs(z.real) >= abs(z.imag)
    c, d = where(m, is_flat, z, Pair(z.imag, -z.real))
    ratio = m.where(m.eq(c, 0), 0, d / c)
    scale = m.reciprocal(c + d * ratio)
    return where(m, is_flat, Pair(scale, -ratio * scale), Pair(-ratio * scale, -scale))


def where(m: Any, condition: Any, z: Pair, w: Pair) -> Pair:
    return Pair(*(m.where(condition, a, b) for a, b in zip(whole(z), whole(w), strict=True)))


def eq(m: Any, z: Pair, w: Pair) -> Any:
    z, w = map(whole, (w, z) if z.imag is None else (z, w))
    return m.eq(z.real, w.real) & m.eq(z.imag, w.imag)


def magnitude(m: Any, z: Pair) -> Any:
    return hypotenuse(m, *z)


def angle(m: Any, z: Pair) -> Any:
    return m.atan2(z.imag, z.real)


def sign(m: Any, z: Pair) -> Pair:
    length = magnitude(m, z)
    return each(lambda part: m.where(m.eq(length, 0), 0, part / length), z)


def polar(m: Any, length: Any, turn: Any) -> Pair:
    return Pair(length * m.cos(turn), length * m.sin(turn))


def exp(m: Any, z: Pair) -> Pair:
    real, imag = polar(m, m.exp(z.real), z.imag)
    return Pair(real, m.where(m.eq(z.imag, 0), z.imag, imag))


def log(m: Any, z: Pair) -> Pair:
    return Pair(m.log(magnitude(m, z)), angle(m, z))


def sqrt(m: Any, z: Pair) -> Pair:
    large = m.sqrt(abs(z.real) * 0.5 + magnitude(m, z) * 0.5)
    small = m.where(m.eq(large, 0), 0, abs(z.imag) * 0.5 / large)
    real, imag = where(m, z.real >= 0, Pair(large, small), Pair(small, large))
    return Pair(real, m.copysign(imag, z.imag))


def power(m: Any, z: Pair, exponent: int) -> Pair:
    """To a whole power that is not zero."""
    if exponent < 0:
        return reciprocal(m, power(m, z, -exponent))
    if exponent == 1:
        return z
    root = power(m, z, exponent // 2)
    return mul(m, mul(m, root, root), z) if exponent % 2 else mul(m, root, root)


def sinh(m: Any, z: Pair) -> Pair:
    return Pair(m.sinh(z.real) * m.cos(z.imag), m.cosh(z.real) * m.sin(z.imag))


def cosh(m: Any, z: Pair) -> Pair:
    return Pair(m.cosh(z.real) * m.cos(z.imag), m.sinh(z.real) * m.sin(z.imag))


def tanh(m: Any, z: Pair) -> Pair:
    a, b = m.tanh(z.real), m.tan(z.imag)
    return div(m, Pair(a, b), Pair(a * 0 + 1, a * b))


def _circular(hyperbolic: Callable[[Any, Pair], Pair]) -> Callable[[Any, Pair], Pair]:
    """sin z = -i sinh iz, and likewise tan z."""

    def function(m: Any, z: Pair) -> Pair:
        real, imag = hyperbolic(m, Pair(-z.imag, z.real))
        return Pair(imag, -real)

    return function


# By the names that both modules know them by. Each takes pairs, and gives a pair or a real value.
FORMULAS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (add, sub, mul, div, neg, reciprocal, eq)},
    **{f.__name__: f for f in (exp, log, sqrt, sinh, cosh, tanh)},
    "abs": magnitude,
    "cos": lambda m, z: cosh(m, Pair(-z.imag, z.real)),
    "isinf": lambda m, z: m.isinf(z.real) | m.isinf(z.imag),
    "isnan": lambda m, z: m.isnan(z.real) | m.isnan(z.imag),
    "ne": lambda m, z, w: ~eq(m, z, w),
    "rsqrt": lambda m, z: reciprocal(m, sqrt(m, z)),
    "sigmoid": lambda m, z: reciprocal(m, add(m, exp(m, neg(m, z)), Pair(1.0))),
    "sin": _circular(sinh),
    "tan": _circular(tanh),
}
