"""PyTorch's own forms of attention, written out as the five lines that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, log
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional

from fuser_dsl import settings
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.attention import masks

LIBRARY = functional.scaled_dot_product_attention


def scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The library's kernels are faster, so it is written out only when ours are asked for."""
    is_valid = query.dtype == key.dtype == value.dtype and not (is_causal and attn_mask is not None)
    if settings.matmul() != "ours" or dropout_p or not is_valid:
        options: Any = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
        return _in_library(query, key, value, attn_mask, is_causal, options)
    if enable_gqa:
        key, value = (_for_each_head(x, query) for x in (key, value))
    scores = _scores(query, key, query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, keys = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = scores.where(keys <= rows[:, None], -inf)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -inf) if is_boolean else scores + attn_mask
    return _weighted(scores, value)


def _in_library(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, options: Any
) -> Tensor:
    """With a simpler mask if there is one. The result keeps the strides that it would have had."""

    def attend(mask: Tensor | None, is_causal: bool) -> Tensor:
        return LIBRARY(query, key, value, mask, is_causal=is_causal, **options)

    if mask is None or not 2 <= mask.ndim <= query.ndim or mask.requires_grad or is_causal:
        return attend(mask, is_causal)
    simpler = masks.simplified(mask, query.shape[-2], key.shape[-2], options["scale"])
    if simpler.tensor is mask:
        return attend(mask, is_causal)
    with disable_proxy_modes_tracing(), torch.no_grad():
        order = nodes.memory_order(attend(mask, is_causal))
    packed = attend(*simpler).permute(order).contiguous()
    return packed.permute([order.index(axis) for axis in range(len(order))])


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """As in eager, the mask's function decides, and its table of blocks is not consulted."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv as at_each_point

    key, value = (_for_each_head(x, query) for x in (key, value))
    scores = _scores(query, key, scale)
    positions = [torch.arange(n, device=query.device) for n in scores.shape]
    changed = at_each_point(score_mod, prefix=(0,), suffix=(None,) * len(score_buffers))
    is_kept = at_each_point(block_mask[-1], prefix=(), suffix=(None,) * len(mask_buffers))
    with TransformGetItemToIndex():
        scores = changed(scores, *positions, *score_buffers).to(scores.dtype)
        scores = scores.where(is_kept(*positions, *mask_buffers), -inf)
    return _weighted(scores, value), scores.logsumexp(-1) / log(2), scores.amax(-1) / log(2)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    sharing = query.shape[-3] // x.shape[-3]
    return x if sharing == 1 else x.repeat_interleave(sharing, -3)


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    return (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale


def _weighted(scores: Tensor, value: Tensor) -> Tensor:
    """A row that is wholly masked gets zeros."""
    return torch._safe_softmax(scores, -1).to(value.dtype) @ value
