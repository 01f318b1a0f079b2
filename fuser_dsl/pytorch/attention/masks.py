"""Puts the mask of `scaled_dot_product_attention` in the form that its fastest kernels take."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.constants import Constants

_MOST_BYTES = 2**27  # of a mask that is worked out while compiling
_KEPT = "fuser_dsl_kept"  # the key in `Node.meta` of what `_pattern` found, since layers share it


class Mask(NamedTuple):
    tensor: Tensor | None
    is_causal: bool = False


def simplified(mask: Tensor, rows: int, keys: int, scale: float | None) -> Mask:
    """One that keeps all the keys is dropped, and one that keeps the earlier keys becomes a flag.

    With a mask that is not contiguous along the keys, PyTorch would store the scores in float32.
    """
    if isinstance(mask, FunctionalTensor) and (node := nodes.recorded(mask)):
        if _KEPT not in node.meta:
            node.meta[_KEPT] = _pattern(node)
        is_whole = statically_known_true(mask.shape[-2] == rows) and mask.shape[-1] == keys
        # The library scales what it has masked.
        has_flag = is_whole and (scale is None or scale > 0)
        if node.meta[_KEPT] == "all":
            return Mask(None)
        if node.meta[_KEPT] == "earlier" and has_flag:
            return Mask(None, is_causal=True)
    if statically_known_true(mask.stride(-1) == 1):
        return Mask(mask)
    distinct = _without_repeats(mask)
    return Mask(distinct.expand(*distinct.shape[:-1], keys).contiguous())


def _pattern(node: Node) -> str | None:
    if (mask := Constants(_MOST_BYTES)(node)) is None:
        return None
    with _disable_current_modes():
        shape, mask = mask.shape[-2:], _without_repeats(mask)
        kept = mask if mask.dtype is torch.bool else mask == 0
        if kept.all():
            return "all"
        if mask.shape[-2:] != shape:
            return None
        earlier = torch.ones(shape, dtype=torch.bool, device="cpu").tril()
        is_plain = mask.dtype is torch.bool or (kept | (mask == -inf)).all()
        return "earlier" if is_plain and (kept == earlier).all() else None


def _without_repeats(x: Tensor) -> Tensor:
    """With one element along each axis that it is expanded in."""
    return x[tuple(slice(1 if statically_known_true(step == 0) else None) for step in x.stride())]
