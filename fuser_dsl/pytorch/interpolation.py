"""`interpolate` as one op of a graph.

While it traces, PyTorch spells `interpolate` as lookups at positions that are data, and its
gradient as scatters. That happens before any decomposition of ours is asked, so the call itself is
replaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

_NAMES = {  # of the ATen op for each mode, number of axes and choice of antialiasing
    **{("nearest", n, False): f"upsample_nearest{n}d" for n in (1, 2, 3)},
    **{("nearest-exact", n, False): f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)},
    ("linear", 1, False): "upsample_linear1d",
    ("bilinear", 2, False): "upsample_bilinear2d",
    ("trilinear", 3, False): "upsample_trilinear3d",
    ("bicubic", 2, False): "upsample_bicubic2d",
    ("bilinear", 2, True): "_upsample_bilinear2d_aa",
    ("bicubic", 2, True): "_upsample_bicubic2d_aa",
}
_EXACT_DENOMINATOR = 256  # a size times a factor with no greater one has no rounding error


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate`, which is left with what is unusual or wrong."""
    rank = input.ndim - 2
    name = _NAMES.get((mode, rank, antialias))
    given = size if scale_factor is None else scale_factor
    each = list(given) if isinstance(given, list | tuple) else [given] * rank
    kinds = (int, torch.SymInt) if scale_factor is None else (int, float, torch.SymFloat)
    if (
        name
        and input.is_floating_point()
        and (size is None or (scale_factor is None and not recompute_scale_factor))
        and (align_corners is None or not mode.startswith("nearest"))
        and len(each) == rank
        and all(isinstance(number, kinds) for number in each)
        and torch._C._functorch.peek_interpreter_stack() is None
    ):
        factors = [] if scale_factor is None else list(map(float, each))
        sizes = list(map(_scaled, input.shape[2:], factors)) or each
        if all(n > 0 for n in (*input.shape[1:], *sizes)):
            if recompute_scale_factor or align_corners or not factors:
                factors = [0.0] * rank  # the sizes decide
            for scaling in zip(input.shape[2:], sizes, factors, strict=True):
                is_disputed(*scaling)  # so that the trace depends on the answer
            options = mode, bool(align_corners), antialias
            return torch.ops.fuser_dsl.interpolate(_autocast(name, input), sizes, factors, *options)  # type: ignore[no-any-return]
    options = mode, align_corners, recompute_scale_factor, antialias  # type: ignore[assignment]
    return functional.interpolate(input, size, scale_factor, *options)


def _scaled(size: int, factor: float) -> int:
    ratio = Fraction(factor)
    if ratio.denominator > _EXACT_DENOMINATOR:
        return int(int(size) * factor)
    return size * ratio.numerator // ratio.denominator


def is_disputed(old: int, new: int, factor: float) -> bool:
    """Whether the sizes are as 1 to 1 or 2 and the factor is not. PyTorch's kernels then differ."""
    return 1 < factor < 3 and factor != 2 and bool(new == int(factor) * old)


def _autocast(name: str, x: Tensor) -> Tensor:
    device = x.device.type
    if x.itemsize < 4 and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        widens = torch._C._dispatch_has_kernel_for_dispatch_key
        return x.float() if widens(f"aten::{name}", f"Autocast{device.upper()}") else x
    return x


def _in_pytorch(
    is_gradient: bool,
    x: Tensor,
    sizes: Sequence[int],
    factors: Sequence[float],
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    op = getattr(torch.ops.aten, _NAMES[mode, len(sizes), antialias] + "_backward" * is_gradient)
    shapes = (x.shape[2:], [*x.shape[:2], *sizes]) if is_gradient else (sizes,)
    corners = [] if mode.startswith("nearest") else [align_corners]
    return _result(x, sizes).copy_(op.default(x, *shapes, *corners, *(f or None for f in factors)))


def _result(x: Tensor, sizes: Sequence[int], *options: Any) -> Tensor:
    like: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    return torch.empty([*x.shape[:2], *sizes], **like, memory_format=suggest_memory_format(x))


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, _, *options = inputs
    ctx.arguments = list(x.shape[2:]), *options


def _define(name: str, transpose: str) -> None:
    """Resampling is linear, so it and its gradient are each other's gradients."""

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result = getattr(torch.ops.fuser_dsl, transpose)(grad, *ctx.arguments)
        return result, *[None] * len(ctx.arguments)

    qualified = f"fuser_dsl::{name}"
    options = "float[] factors, str mode, bool align_corners, bool antialias"
    torch.library.define(qualified, f"(Tensor x, SymInt[] sizes, {options}) -> Tensor")
    torch.library.impl(qualified, "default", partial(_in_pytorch, name.endswith("backward")))
    torch.library.register_fake(qualified, _result)
    torch.library.register_autograd(qualified, backward, setup_context=_remember)


_define("interpolate", "interpolate_backward")
_define("interpolate_backward", "interpolate")
