"""Whether results are as close to exact ones as their dtype allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import Math
from fuser_dsl.reference.evaluator import evaluate
from fuser_dsl.reference.rounding import perturbed

_SLACK = 8  # times PyTorch's own typical error, where the math is ill-conditioned
_LONG_ROW = 16  # elements, so that a row has a typical error of its own


def mismatch(
    actual: Sequence[Tensor],
    exact: Sequence[Tensor],
    native: Sequence[Tensor] | None = None,
    names: Sequence[str] | None = None,
) -> str | None:
    """How the first of `actual` that is wrong differs from `exact`, its value in float64.

    `native` holds PyTorch's results in the same types. An element may match that instead, as it
    must where rounding decides a comparison.
    """
    if len(actual) != len(exact):
        return f"there are {len(actual) - len(exact):+} results, compared with the reference"
    for place, (x, wanted) in enumerate(zip(actual, exact, strict=True)):
        if fault := _fault(x, wanted, native[place] if native else None):
            return f"{names[place] if names else f'output {place}'} {fault}"
    return None


def fault_of(
    actual: Sequence[Tensor],
    math: Math,
    args: Sequence[Any],
    names: Sequence[str] | None = None,
    chain: int = 0,
) -> str | None:
    """How `actual` differs from the outputs of `math`, by more than rounding can explain.

    This suits any data. An element that `mismatch` would refuse still passes if noise the size of
    rounding errors moves it as far. Each costlier step is taken only while one is in doubt.
    `chain` is the most values that one accumulator took in.
    """
    if not actual:
        return None
    device = actual[0].device
    exact = evaluate(math, args, device=device)
    doubts = [~_right(x, wanted, None) for x, wanted in zip(actual, exact, strict=True)]
    if not any(doubt.any() for doubt in doubts):
        return None
    native = evaluate(math, args, float64=False, device=device)
    for doubt, x, wanted, own in zip(doubts, actual, exact, native, strict=True):
        doubt &= ~(_right(x, wanted, own) | _reaches(own, x, wanted))
    others = perturbed(math, args, device, chain)
    while any(doubt.any() for doubt in doubts) and (other := next(others, None)):
        for doubt, x, wanted, moved in zip(doubts, actual, exact, other, strict=True):
            doubt &= ~_reaches(moved, x, wanted)
    for place, (doubt, x, wanted) in enumerate(zip(doubts, actual, exact, strict=True)):
        if doubt.any():
            return f"{names[place] if names else f'output {place}'} {_described(doubt, x, wanted)}"
    return None


def allowance(dtype: torch.dtype, exact: Tensor, native: Tensor | None) -> tuple[float, float]:
    """The absolute and the relative error that a result of `dtype` may have."""
    if not dtype.is_floating_point:
        return 0.0, 0.0
    relative = DataType.from_torch(dtype).format.tolerance
    absolute = relative * _typical(exact) + torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    if native is not None:
        absolute += _SLACK * _typical(native.double() - exact)
    return absolute, relative


def _fault(x: Tensor, exact: Tensor, native: Tensor | None) -> str | None:
    if x.shape != exact.shape:
        return f"has shape {tuple(x.shape)}, but should have {tuple(exact.shape)}"
    if native is not None and x.dtype != native.dtype:
        return f"has dtype {x.dtype}, but should have {native.dtype}"
    exact = exact.to(x.device)
    wrong = ~_right(x, exact, native)
    return _described(wrong, x, exact) if wrong.any() else None


def _right(x: Tensor, exact: Tensor, native: Tensor | None) -> Tensor:
    if not x.is_floating_point():
        return (x == exact) if native is None else (x == exact) | (x == native)
    precise = exact.double()
    floor, tolerance = allowance(x.dtype, precise, native)
    right = x == exact.to(x.dtype)  # it may overflow
    for wanted in [precise] if native is None else [precise, native.double()]:
        right |= torch.isclose(x.double(), wanted, tolerance, floor, equal_nan=True)
    if native is not None and x.ndim > 1 and x.shape[-1] >= _LONG_ROW:
        # Rows may differ in size, as the first rows of causal attention do from the last.
        errors = (native.double() - precise).abs().nan_to_num(0, 0)
        right |= (x.double() - precise).abs() <= _SLACK * errors.median(-1, keepdim=True).values
    return right


def _reaches(other: Tensor, x: Tensor, exact: Tensor) -> Tensor:
    """Where `other`, which only rounding sets apart from `exact`, strays about as far as `x`."""
    if not x.is_floating_point():
        other, x, exact = other.long(), x.long(), exact.long()
        return (other.minimum(exact) <= x) & (x <= other.maximum(exact))
    other, x, exact = other.double(), x.double(), exact.double()
    # Once rounding decides whether something overflows, any value may follow.
    alike = (other == exact) | (other.isnan() & exact.isnan())
    overflows = ~alike & ~(other.isfinite() & exact.isfinite())
    return overflows | ((x - exact).abs() <= 2 * (other - exact).abs())


def _described(wrong: Tensor, x: Tensor, exact: Tensor) -> str:
    first = wrong.flatten().to(torch.uint8).argmax()
    where = tuple(int(i) for i in torch.unravel_index(first, x.shape)) if x.ndim else ()
    return (
        f"is wrong in {int(wrong.sum())} of {x.numel()} elements: at {list(where)} it is "
        f"{x[where].item()}, but should be {exact[where].item()}"
    )


def _typical(x: Tensor) -> float:
    """The median size of the finite elements that are not zero, so that outliers excuse nothing."""
    sizes = x.flatten()[:: 1 + x.numel() // 65521].abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if sizes.numel() else 0.0
