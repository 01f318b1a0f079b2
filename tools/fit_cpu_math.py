"""Print the coefficients in fuser_dsl/codegen/cpu/elementary.py.

The fits are minimax in the relative error of the finished function, by Lawson's iteration: least
squares, with each point's weight multiplied by its error every round.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import erf, erfc, erfcx

Function = Callable[[Any], Any]


def chebyshev_points(low: float, high: float, count: int) -> Any:
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def least_squares(system: Any, target: Any, weights: Any) -> Any:
    rows = system * np.sqrt(weights)[:, None]
    norms = np.linalg.norm(rows, axis=0)
    return np.linalg.lstsq(rows / norms, target * np.sqrt(weights), rcond=1e-15)[0] / norms


def polynomial(f: Function, effect: Function, low: float, high: float, terms: int) -> list[Any]:
    """float32 coefficients that minimise |(P - f) * effect|.

    They are rounded one at a time, so that the later ones make up for the earlier ones.
    """
    x = chebyshev_points(low, high, 1500)
    powers = np.vander(x, terms, increasing=True) * np.abs(effect(x))[:, None]
    rest = f(x) * np.abs(effect(x))
    weights = np.ones_like(x)
    coefficients = []
    for term in range(terms):
        free = powers[:, term:]
        weights += weights.mean() / 100
        for _ in range(60):
            fit = least_squares(free, rest, weights)
            weights *= np.abs(free @ fit - rest) + 1e-30
            weights /= weights.sum()
        coefficients.append(np.float32(fit[0]))
        rest -= powers[:, term] * float(coefficients[-1])
    return coefficients


def inverse_erf(terms: int = 8) -> tuple[Any, Any]:
    """P and Q with erfinv(y) / y = sqrt(pi) / 2 + u P(u) / Q(u), where u = sqrt(9 + w) - 3.

    w is -log(1 - y^2), and reaches as far as 1 - y can in float64. Each round divides by the last
    Q, which makes the fit linear.
    """
    x = np.expm1(chebyshev_points(1e-3, np.log1p(27.3), 400))
    w = x**2 - np.log(erfcx(x)) - np.log1p(erf(x))
    u, ratio = w / (np.sqrt(9 + w) + 3), x / erf(x)
    target = (ratio - np.sqrt(np.pi) / 2) / u
    powers = np.vander(u, terms, increasing=True)
    system = np.hstack([powers, -target[:, None] * powers[:, 1:]])
    weights, denominator = np.ones_like(u), (1 + u) ** (terms - 1)
    for round_ in range(60):
        fit = least_squares(system, target, weights * (u / ratio / denominator) ** 2)
        p, q = fit[:terms], np.r_[1, fit[terms:]]
        denominator = powers @ q
        if round_ > 8:  # Q has settled
            weights *= np.abs(powers @ p / denominator - target) * u / ratio
            weights /= weights.sum()
    return p.round(10), q.round(10)


def main() -> None:
    cos, exp, expm1, log1p, sin, sqrt = np.cos, np.exp, np.expm1, np.log1p, np.sin, np.sqrt
    ln2, root2 = np.log(2), np.sqrt(2)
    # A range is a little wide, since the multiple that was taken off came from a rounded product.
    whole, half, square = ln2 + 1e-4, ln2 / 2 + 1e-4, (np.pi / 4 + 0.045) ** 2
    tables = {
        "_EXP": polynomial(lambda r: expm1(r) / r, lambda r: r / exp(r), -whole, whole, 7),
        "_EXP2": polynomial(lambda r: expm1(r * ln2) / r, lambda r: r / 2**r, -0.5, 0.5, 6),
        "_EXPM1": polynomial(
            lambda r: (expm1(r) - r) / r**2, lambda r: r**2 / expm1(r), -half, half, 5
        ),
        "_SIGMOID": polynomial(lambda r: expm1(-r) / r, lambda r: r / exp(-r), -half, half, 5),
        "_LOG": polynomial(
            lambda r: (log1p(r) - r) / r**2, lambda r: r**2 / log1p(r), 1 / root2 - 1, root2 - 1, 8
        ),
        "_SIN": polynomial(
            lambda z: (sin(sqrt(z)) / sqrt(z) - 1) / z,
            lambda z: z**1.5 / sin(sqrt(z)),
            0,
            square,
            3,
        ),
        "_COS": polynomial(
            lambda z: (cos(sqrt(z)) - 1) / z, lambda z: z / cos(sqrt(z)), 0, square, 4
        ),
        "_ERF": polynomial(
            lambda a: np.log(erfc(-a)) / a - 1, lambda a: a * erfc(-a) / erf(a), -3.92, -1e-3, 8
        ),
    }
    tables["_ERFINV_NUMERATOR"], tables["_ERFINV_DENOMINATOR"] = inverse_erf()
    for name, table in tables.items():
        print(f"{name} = ({', '.join(map(str, table))})")


if __name__ == "__main__":
    main()
