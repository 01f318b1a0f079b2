"""PyTorch's random ops, spelled in `rand` and `randn`, which kernels draw for themselves.

An op with a generator of its own stays with PyTorch. So does one whose numbers eager would refuse.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, pi
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

Number = float | Tensor


def _fractions(like: Tensor) -> Tensor:
    """In [0, 1). Those of a half type would be too coarse for a small probability."""
    return torch.rand_like(like, dtype=_working(like))


def _working(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _is_within(x: Number, low: float, high: float) -> bool:
    """The values of a tensor are taken on trust."""
    return isinstance(x, Tensor) or low <= x <= high


def _bernoulli(x: Tensor, p: Number = 0.5) -> Any:
    return (_fractions(x) < p).to(x.dtype) if _is_within(p, 0, 1) else NotImplemented


def _bernoulli_of_each(p: Tensor) -> Any:
    return _bernoulli(p, p).contiguous() if p.is_floating_point() else NotImplemented


def _uniform(x: Tensor, low: float = 0, high: float = 1) -> Any:
    if not (x.is_floating_point() and 0 <= high - low <= torch.finfo(x.dtype).max):
        return NotImplemented
    drawn = (_fractions(x) * (high - low) + low).to(x.dtype)
    return torch.where(drawn == high, low, drawn)  # which only rounding reaches


def _normal(x: Tensor, mean: Number = 0, std: Number = 1) -> Any:
    if not (x.is_floating_point() and _is_within(std, 0, inf)):
        return NotImplemented
    return (torch.randn_like(x, dtype=_working(x)) * std + mean).to(x.dtype)


def _normal_of_each(mean: Number, std: Number = 1) -> Any:
    like, *_ = aten.broadcast_tensors([x for x in (mean, std) if isinstance(x, Tensor)])
    return _normal(like.new_empty(like.shape), mean, std)


def _log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Any:
    if not (x.is_floating_point() and std > 0):
        return NotImplemented
    return _normal(x.to(_working(x)), mean, std).exp().to(x.dtype)


def _exponential(x: Tensor, rate: float = 1) -> Any:
    """Never zero, since samplers divide by it or take its logarithm."""
    if not (x.is_floating_point() and rate > 0):
        return NotImplemented
    fractions = _fractions(x).clamp_min(torch.finfo(_working(x)).eps / 4)
    return (torch.log1p(-fractions) / -rate).to(x.dtype).clamp_min(torch.finfo(x.dtype).tiny)


def _cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Any:
    if not (x.is_floating_point() and sigma > 0):
        return NotImplemented
    return (torch.tan((_fractions(x) - 0.5) * pi) * sigma + median).to(x.dtype)


def _unless_own_generator(spelling: Callable[..., Any], *args: Any, generator: Any = None) -> Any:
    is_symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in args)
    return NotImplemented if generator is not None or is_symbolic else spelling(*args)


def decompositions() -> dict[Any, Callable[..., Any]]:
    spellings: dict[Any, Callable[..., Any]] = {
        aten.bernoulli.default: _bernoulli_of_each,
        aten.bernoulli.p: _bernoulli,
        aten.bernoulli.Tensor: _bernoulli,
        aten.cauchy.default: _cauchy,
        aten.exponential.default: _exponential,
        aten.log_normal.default: _log_normal,
        aten.normal.float_Tensor: _normal_of_each,
        aten.normal.Tensor_float: _normal_of_each,
        aten.normal.Tensor_Tensor: _normal_of_each,
        aten.normal_functional.default: _normal,
        aten.uniform.default: _uniform,
    }
    return {op: partial(_unless_own_generator, spelling) for op, spelling in spellings.items()}
