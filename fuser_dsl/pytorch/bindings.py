"""Which of PyTorch's functions runs a node that is left to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fuser_dsl.pytorch.nodes import depends_on_data, example, value
from fuser_dsl.pytorch.rewrites import RESHAPES

aten = torch.ops.aten

# These cost a third of the host time of `torch.ops`. A view becomes a reshape, since a library's
# result may not have the strides that were traced.
_DIRECT: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, torch.reshape),
    aten.addmm.default: torch.addmm,
    aten.baddbmm.default: torch.baddbmm,
    aten.bmm.default: torch.bmm,
    aten.convolution.default: torch.convolution,
    aten.expand.default: torch.broadcast_to,
    aten.mm.default: torch.mm,
    aten.permute.default: torch.permute,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
    **{
        getattr(aten, name).default: getattr(torch, name)
        for kind in ("cudnn", "efficient", "flash")
        for name in [f"_scaled_dot_product_{kind}_attention"]
    },
}

_WIDE = 4096  # outputs of a linear layer
_LEAST_WORK = 2**27  # multiply-adds, since oneDNN generates code for each new shape


def binding(node: Node) -> Any:
    """A function that takes the node's arguments and gives its result."""
    if _is_wide_linear(node):
        return _linear if node.target is aten.mm.default else _biased_linear
    if node.target is aten.expand.default and node.kwargs:
        return node.target
    return _DIRECT.get(node.target, node.target)


def _is_wide_linear(node: Node) -> bool:
    """Whether oneDNN beats MKL, which PyTorch would call, as it does onto a vocabulary."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    *bias, x, weights = map(value, node.args)
    if not (x.is_cpu and x.dtype is torch.float32 and _has_both_libraries()):
        return False
    if any(t.layout is not torch.strided for t in (*bias, x, weights)):
        return False
    rows, (inputs, outputs) = example(x.shape[0]), map(example, weights.shape)
    return (
        outputs >= _WIDE
        and rows * inputs * outputs >= _LEAST_WORK
        and [*map(example, weights.stride())] == [1, inputs]
        and all([*map(example, b.shape)] == [outputs] for b in bias)
        and not any(map(depends_on_data, node.all_input_nodes))
    )


def _has_both_libraries() -> bool:
    onednn: Any = torch.backends.mkldnn
    return bool(torch._C.has_mkl and onednn.is_available() and onednn.enabled)


def _linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weights.t().contiguous(), bias, "none", [], "")


def _biased_linear(bias: Tensor, x: Tensor, weights: Tensor) -> Any:
    return _linear(x, weights, bias.contiguous())
