"""What quantisers are written with: the exponents of floats, and fake quantisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class _Format(NamedTuple):
    real: torch.dtype
    bits: torch.dtype
    fraction: int  # how many of the bits lie below the exponent
    bias: int

    def power(self, n: Tensor) -> Tensor:
        """2^n, where that is a normal number."""
        return ((n.to(self.bits) + self.bias) << self.fraction).view(self.real)


_SINGLE = _Format(torch.float32, torch.int32, 23, 127)
_FORMATS = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), _SINGLE),
    torch.float64: _Format(torch.float64, torch.int64, 52, 1023),
}


def _frexp(x: Tensor) -> Any:
    if (form := _FORMATS.get(x.dtype)) is None:
        return NotImplemented
    y = x.to(form.real)
    is_tiny = y.abs() < torch.finfo(form.real).tiny
    bits = torch.where(is_tiny, y * 2.0**form.fraction, y).view(form.bits)
    field = bits & (2 * form.bias + 1 << form.fraction)
    mantissa = (bits - field + (form.bias - 1 << form.fraction)).view(form.real)
    exponent = (field >> form.fraction) - (form.bias - 1) - is_tiny * form.fraction
    has_one = (y != 0) & y.isfinite()
    return torch.where(has_one, mantissa, y).to(x.dtype), torch.where(has_one, exponent, 0).int()


def _ldexp(x: Tensor, n: Tensor) -> Any:
    """Two steps bring any n within the normal powers. They stop short of rounding a tiny result."""
    form = _FORMATS.get(x.dtype)
    if form is None or n.is_floating_point() or n.is_complex() or n.dtype is torch.bool:
        return NotImplemented
    least, most = 1 - form.bias, form.bias
    y, n = x.to(form.real), n.long().clamp(3 * least, 3 * most).to(form.bits)
    for _ in range(2):
        step = (n > most) * most + (n < least) * (least + form.fraction + 1)
        y, n = y * form.power(step), n - step.to(form.bits)
    return (y * form.power(n.clamp(least, most))).to(x.dtype)


def _faked(x: Tensor, scale: Tensor, zero: Tensor, least: int, most: int) -> tuple[Tensor, Tensor]:
    """The nearest level as a float, and whether that took no clamping. NaN gets the least."""
    level = (x.float() * scale.reciprocal()).round() + zero
    clamped = torch.where(level >= least, level.clamp(max=most), least)
    return ((clamped - zero) * scale).to(x.dtype), (level >= least) & (level <= most)


def _fake_quantize(x: Tensor, scale: float, zero: int, least: int, most: int) -> Any:
    if _FORMATS.get(x.dtype) is not _SINGLE or not least <= zero <= most:
        return NotImplemented
    step, offset = (x.new_full((), number, dtype=torch.float32) for number in (scale, zero))
    return _faked(x, step, offset, least, most)


def _fake_quantize_by_tensors(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, least: int, most: int
) -> Any:
    types = (scale.dtype, zero.dtype)
    if _FORMATS.get(x.dtype) is not _SINGLE or types != (torch.float32, torch.int32):
        return NotImplemented
    if least > most or any(each.numel() != 1 for each in (scale, zero, enabled)):
        return NotImplemented
    y, is_inside = _faked(x, scale.reshape(()), zero.reshape(()), least, most)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, y), is_inside | is_off


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.frexp.Tensor: _frexp,
        aten.ldexp.Tensor: _ldexp,
        aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: (
            _fake_quantize_by_tensors
        ),
    }
