"""The IR's operations and reducers, spelled in PyTorch.

PyTorch has little arithmetic on unsigned types wider than a byte, so their bits are held in int64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import inf, nan

import torch
from torch import Tensor

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr

_WIDE_UNSIGNED = (DataType.UInt16, DataType.UInt32, DataType.UInt64)
_SIGN = -(1 << 63)


def _divide(x: Tensor, d: Tensor, rounding: str) -> Tensor:
    """Zero where `d` is. The two divisors that could trap never reach the hardware."""
    negates = (d == -1) & d.dtype.is_signed
    quotient = torch.div(x, d.masked_fill(negates | (d == 0), 1), rounding_mode=rounding)
    return torch.where(negates, -x, quotient) * (d != 0)


def _divide_unsigned(x: Tensor, d: Tensor) -> Tensor:
    """For uint64: divides half of `x`, doubles the quotient and corrects it."""
    quotient = torch.where(d < 0, 0, _divide((x >> 1) & ~_SIGN, d, "trunc") << 1)
    return quotient + (((x - quotient * d) ^ _SIGN) >= (d ^ _SIGN))


def _ordered(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` for uint64. Flipping the top bit gives it the order of int64."""

    def unsigned(*args: Tensor) -> Tensor:
        result = function(*(x ^ _SIGN for x in args))
        return result if result.dtype is torch.bool else result ^ _SIGN

    return unsigned


# Any other op has its name in PyTorch.
_OPS: dict[str, Callable[..., Tensor]] = {
    "fma": lambda a, b, c: a * b + c,
    "erfcinv": lambda x: torch.special.ndtri(x / 2) * -(0.5**0.5),
    "truncdiv": lambda x, d: _divide(x, d, "trunc"),
    "truncmod": lambda x, d: x - _divide(x, d, "trunc") * d,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "product": lambda *factors: reduce(torch.mul, factors),
    "quotient": lambda x, d: _divide(x, d, "floor"),
    "residue": lambda x, d: (x - _divide(x, d, "floor") * d) * (d != 0),
    "least": torch.minimum,
    "greatest": torch.maximum,
    "negative": lambda x: x < 0,
    "all": lambda *conditions: reduce(torch.logical_and, conditions),
    "clamped": lambda x, extent: torch.minimum(x, extent - 1).clamp(min=0),
}
_UINT64_OPS: dict[str, Callable[..., Tensor]] = {
    **{op: _ordered(getattr(torch, op)) for op in ("lt", "le", "maximum", "minimum")},
    "abs": lambda x: x,
    "shr": lambda x, n: (x >> n) & ~((torch.full_like(n, _SIGN) >> n) << 1),
    "truncdiv": _divide_unsigned,
    "truncmod": lambda x, d: x - _divide_unsigned(x, d) * d,
}


@dataclass(frozen=True)
class Arithmetic:
    """Computes on *working* tensors, whose types may be wider than those that the IR names."""

    float64: bool
    device: torch.device
    rounds_halves: bool = field(default=True, kw_only=True)

    def _rounded(self, x: Tensor, dtype: DataType) -> Tensor:
        is_spared = dtype.is_float and dtype.itemsize == 2 and not self.rounds_halves
        return x.double() if is_spared else x.to(dtype.torch_dtype)

    def _working_type(self, dtype: DataType) -> torch.dtype:
        if dtype.is_float and self.float64:
            return torch.float64
        if dtype.is_float and dtype.itemsize == 1:  # PyTorch can do little else with them
            return torch.float32
        return torch.int64 if dtype in _WIDE_UNSIGNED else dtype.torch_dtype

    def constant(self, value: float, dtype: DataType) -> Tensor:
        if dtype is DataType.UInt64:
            value = (value - _SIGN) % (1 << 64) + _SIGN
        return torch.full((), value, dtype=self._working_type(dtype), device=self.device)

    def working(self, x: Tensor, dtype: DataType, indices: tuple[Tensor, ...] = ()) -> Tensor:
        """`x[indices]`, ready for arithmetic."""
        if dtype in _WIDE_UNSIGNED:
            return x.to(torch.int64)[indices]
        return x[indices].to(self._working_type(dtype))

    def stored(self, x: Tensor, dtype: DataType) -> Tensor:
        """`x` as a stage keeps it: in its own type, except that float32 may stay wide."""
        return (
            x.to(self._working_type(dtype)) if dtype is DataType.Float else self._rounded(x, dtype)
        )

    def exported(self, x: Tensor, dtype: DataType) -> Tensor:
        return x.to(torch.float64 if self.float64 else dtype.torch_dtype) if dtype.is_float else x

    def apply(self, node: Expr, args: Sequence[Tensor]) -> Tensor:
        op, dtype, given = node.op, node.dtype, node.args[-1].dtype
        if op == "linear":
            terms: list[Tensor] = [x * k for x, k in zip(args, node.value, strict=True)]
            return sum(terms[1:], terms[0])
        if op == "cast":
            return self.cast(args[0], given, dtype)
        if op == "bitcast":
            return self.working(args[0].to(given.torch_dtype).view(dtype.torch_dtype), dtype)
        if op == "nextafter":
            return self.working(torch.nextafter(*(x.to(dtype.torch_dtype) for x in args)), dtype)
        special = _UINT64_OPS.get(op) if given is DataType.UInt64 else None
        return _wrapped((special or _OPS.get(op) or getattr(torch, op))(*args), dtype)

    def accumulated(self, reducer: str, x: Tensor, dtype: DataType) -> Tensor:
        """The terms `x`, as they enter a running total."""
        return x

    def updated(
        self, base: Tensor, offsets: Tensor, values: Tensor, combiner: str | None, dtype: DataType
    ) -> Tensor:
        return scattered(base, offsets, values, combiner, dtype)

    def cast(self, x: Tensor, old: DataType, new: DataType) -> Tensor:
        if old is new:
            return _wrapped(x, new)
        if old is DataType.UInt64 and new.is_float:
            x = x.view(torch.uint64)
        if new is DataType.Float8_e4m3fn:
            limits = torch.finfo(new.torch_dtype)
            x = x.clamp(limits.min, limits.max)
        return self.working(self._rounded(x.float() if new.is_narrow else x, new), new)


def _wrapped(x: Tensor, dtype: DataType) -> Tensor:
    return x & int(dtype.limits[1]) if dtype in (DataType.UInt16, DataType.UInt32) else x


def scattered(
    base: Tensor, offsets: Tensor, values: Tensor, combiner: str | None, dtype: DataType
) -> Tensor:
    """The flat tensor `base`, with each of `values` written or combined at its offset."""
    if combiner is None:
        order = torch.arange(len(offsets), device=base.device)
        last = torch.full_like(base, -1, dtype=torch.int64).scatter_reduce(
            0, offsets, order, "amax"
        )
        return torch.where(last < 0, base, values[last]) if len(offsets) else base
    if dtype is DataType.Bool:
        how = "amax" if combiner in ("sum", "max") else "amin"
        return base.byte().scatter_reduce(0, offsets, values.byte(), how).bool()

    def combine(x: Tensor, y: Tensor) -> Tensor:
        return x.scatter_reduce(
            0, offsets, y, {"max": "amax", "min": "amin"}.get(combiner, combiner)
        )

    is_ordered = dtype is DataType.UInt64 and combiner in ("max", "min")
    return _wrapped((_ordered(combine) if is_ordered else combine)(base, values), dtype)


def fold(
    reducer: str, values: Sequence[Tensor], dims: tuple[int, ...], dtype: DataType, partial: bool
) -> list[Tensor]:
    """Reduces `dims`, none of them empty, to size 1. `dtype` is that of the first value."""
    x = values[0]

    def total(y: Tensor) -> Tensor:
        return y.sum(dims, keepdim=True)

    def extreme(y: Tensor, largest: bool) -> Tensor:
        return (y.amax if largest else y.amin)(dims, keepdim=True)

    def first_extreme(largest: bool) -> Tensor:
        pick = _ordered(lambda y: extreme(y, largest))
        return pick(x) if dtype is DataType.UInt64 else extreme(x, largest)

    match reducer:
        case "sum":
            return [total(x).to(x.dtype)]
        case "prod":
            return [reduce(lambda y, dim: y.prod(dim, keepdim=True), dims, x).to(x.dtype)]
        case "max" | "min":
            return [first_extreme(reducer == "max")]
        case "argmax" | "argmin":
            best = first_extreme(reducer == "argmax")
            positions = torch.where((x == best) | x.isnan(), values[1], ~_SIGN)
            return [best, extreme(positions, largest=False)]
        case "welford":
            _, m2, counts = values
            count = total(counts)
            mean = total(x * counts) / count.clamp(min=1)
            m2 = total(m2 + (x - mean).square() * counts)
            return [mean if partial else mean.masked_fill(count == 0, nan), m2, count]
        case "online":
            tops = values[1]
            top = extreme(tops, largest=True)
            sum_ = total(x * torch.where(tops == top, 0, tops - top).exp())
            undefined = (top.abs() == inf) & (sum_ != 0) & (not partial)
            return [sum_.masked_fill(undefined, nan), top]
    raise AssertionError(reducer)
