"""Whether results are as close to exact ones as their dtype allows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# The error allowed, as a share of an element's size plus that of a typical element.
_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 3e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}
_SLACK = 8  # times PyTorch's own typical error, where the math is ill-conditioned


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


def allowance(dtype: torch.dtype, exact: Tensor, native: Tensor | None) -> tuple[float, float]:
    """The absolute and the relative error that a result of `dtype` may have."""
    if not dtype.is_floating_point:
        return 0.0, 0.0
    relative = _TOLERANCES[dtype]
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
    if not x.is_floating_point():
        right = (x == exact) if native is None else (x == exact) | (x == native)
    else:
        precise = exact.double()
        floor, tolerance = allowance(x.dtype, precise, native)
        right = x == exact.to(x.dtype)  # it may overflow
        for wanted in [precise] if native is None else [precise, native.double()]:
            right |= torch.isclose(x.double(), wanted, tolerance, floor, equal_nan=True)
    if right.all():
        return None
    first = (~right).flatten().to(torch.uint8).argmax()
    where = tuple(int(i) for i in torch.unravel_index(first, x.shape)) if x.ndim else ()
    return (
        f"is wrong in {int((~right).sum())} of {x.numel()} elements: at {list(where)} it is "
        f"{x[where].item()}, but should be {exact[where].item()}"
    )


def _typical(x: Tensor) -> float:
    """The median size of the finite elements that are not zero, so that outliers excuse nothing."""
    sizes = x.flatten()[:: 1 + x.numel() // 65521].abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if sizes.numel() else 0.0
