"""The derivatives of `lgamma`, which the densities and entropies of many distributions need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import nan, pi
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B(2), B(4), ...
# How far an argument is moved up, and how many terms of the series are then enough.
_EFFORT = {torch.float32: (4, 4), torch.float64: (12, 7)}


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    *lower, highest = coefficients
    return reduce(lambda total, c: (total + c) * x, reversed(lower), highest * x)


def _digamma(x: Tensor) -> Tensor:
    """f(x) = f(x + 1) - 1 / x, and f(x) = f(1 - x) - pi / tan(pi x)."""
    steps, terms = _EFFORT[x.dtype]
    y = torch.where(x < 0, 1 - x, x)
    far = (y + steps).reciprocal()
    series = _polynomial(far * far, [b / (2 * n) for n, b in enumerate(_BERNOULLI[:terms], 1)])
    passed = reduce(torch.add, ((y + n).reciprocal() for n in range(steps - 1, 0, -1)))
    found = -far.log() - 0.5 * far - series - passed - y.reciprocal()
    turn = x - x.round()
    return torch.where(x < 0, torch.where(turn == 0, nan, found - pi / torch.tan(pi * turn)), found)


def _trigamma(x: Tensor) -> Tensor:
    """f(x) = f(x + 1) + 1 / x^2, and f(x) = (pi / sin(pi x))^2 - f(1 - x)."""
    steps, terms = _EFFORT[x.dtype]
    y = torch.where(x < 0, 1 - x, x)
    far = (y + steps).reciprocal()
    series = far * (1 + 0.5 * far + _polynomial(far * far, _BERNOULLI[:terms]))
    found = reduce(torch.add, ((y + n) ** -2 for n in reversed(range(steps))), series)
    return torch.where(x < 0, (pi / torch.sin(pi * (x - x.round()))) ** 2 - found, found)


def _polygamma(order: int, x: Tensor) -> Any:
    if order not in (0, 1) or not x.is_floating_point():
        return NotImplemented
    wide = x if x.dtype in _EFFORT else x.float()
    return (_trigamma if order else _digamma)(wide).to(x.dtype)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten.digamma.default: lambda x: _polygamma(0, x), aten.polygamma.default: _polygamma}
