"""How far rounding alone can move each result, by Monte Carlo arithmetic.

The math is evaluated in float64, with noise wherever its own types would round. Results that the
noise moves far are ill-conditioned: sums that cancel, or comparisons and casts on an edge.

That noise can drown the steps that true rounding makes. So the math is then evaluated in its own
types, with running totals that are off by a little, as in another order they would be.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from fuser_dsl.ir import scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Math
from fuser_dsl.reference.evaluator import evaluate_in
from fuser_dsl.reference.ops import Arithmetic, scattered

_ULPS = 8  # of noise, which is more than any one operation is off by
_CHAIN = 1024  # values that any accumulator may take in, one after another
# A rounding that a kernel took the other way goes that way in nearly half of the evaluations.
_EVALUATIONS = 32
_INEXACT = scalar.FLOAT | {"add", "sub", "mul"}
_ACCUMULATING = ("sum", "prod", "welford", "online")


def perturbed(
    math: Math, args: Sequence[Any], device: torch.device, chain: int = 0
) -> Iterator[list[Tensor]]:
    """The outputs under one draw of the noise after another. The user's generators are unused.

    `chain` is the most values that one accumulator takes in.
    """
    noise = device, torch.Generator(device).manual_seed(0), max(chain, _CHAIN)
    for arithmetic in (_Noisy(True, *noise), _Reordered(False, *noise)):
        for _ in range(_EVALUATIONS):
            yield evaluate_in(arithmetic, math, args)


@dataclass(frozen=True)
class _Random(Arithmetic):
    generator: torch.Generator
    chain: int

    def _noise(self, shape: Sequence[int]) -> Tensor:
        noise = torch.empty(shape, dtype=torch.float64, device=self.device)
        return noise.uniform_(-1, 1, generator=self.generator)


class _Reordered(_Random):
    def accumulated(self, reducer: str, x: Tensor, dtype: DataType) -> Tensor:
        """All terms are off alike, by anything from one rounding to those of a whole chain."""
        if reducer not in ("sum", "welford", "online") or x.dtype is not torch.float32:
            return x
        ulps = self._noise(()).sign() * self.chain ** (self._noise(()).abs() / 2)
        shifted = x.double() * (1 + torch.finfo(x.dtype).eps * (ulps + self._noise(x.shape)))
        return shifted.to(x.dtype)


class _Noisy(_Random):
    def apply(self, node: Expr, args: Sequence[Tensor]) -> Tensor:
        x = super().apply(node, args)
        if node.op not in _INEXACT or not node.dtype.is_float:
            return x
        limits = torch.finfo(node.dtype.torch_dtype)
        # A function may flush a subnormal number to zero.
        size = x.abs() * (_ULPS * limits.eps) + limits.tiny * (x.abs() < limits.tiny)
        noisy = x + size * self._noise(x.shape)
        noisy = torch.where(noisy.abs() > limits.max, noisy * inf, noisy)
        is_exact = x.to(node.dtype.torch_dtype) == x
        return torch.where(is_exact & (node.dtype is not DataType.Double) | x.isinf(), x, noisy)

    def accumulated(self, reducer: str, x: Tensor, dtype: DataType) -> Tensor:
        """Some of the noise is common to all terms, as the errors of a running total may be."""
        if reducer not in _ACCUMULATING or not dtype.is_float:
            return x
        limits = torch.finfo(torch.float64 if dtype is DataType.Double else torch.float32)
        ulps = _ULPS * self._noise(x.shape) + self.chain**0.5 / 4 * self._noise(())
        noisy = x + x.abs() * limits.eps * ulps
        if reducer != "prod":  # adding one number again and again rounds the same way each time
            noisy *= 1 + self.chain / 8 * limits.eps * self._noise(())
        # Whether terms so large overflow depends on their order.
        return torch.where(x.isinf(), x, noisy.masked_fill(x.abs() > limits.max / 1024, nan))

    def updated(
        self, base: Tensor, offsets: Tensor, values: Tensor, combiner: str | None, dtype: DataType
    ) -> Tensor:
        """Colliding points come in any order, and each rounds to the tensor's own type."""
        x = scattered(base, offsets, values, combiner, dtype)
        if combiner is None:  # any one may win, and lies between the least and the greatest
            if self._noise(()) > 0:
                return scattered(x, offsets, values, "max", dtype)
            numbers = values == values  # the greatest has shown any NaN
            x = scattered(x, offsets[numbers], values[numbers], None, dtype)
            return scattered(x, offsets[numbers], values[numbers], "min", dtype)
        if combiner not in _ACCUMULATING or not dtype.is_float:
            return x
        writes = torch.bincount(offsets, minlength=len(x))
        size = scattered(base.abs(), offsets, values.abs(), combiner, dtype).nan_to_num(0, 0)
        return x + writes * size * (torch.finfo(dtype.torch_dtype).eps / 2) * self._noise(x.shape)
