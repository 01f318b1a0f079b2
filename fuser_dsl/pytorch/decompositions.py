"""Composite ATen ops, spelled in the simple ones that the table knows.

Most spellings are PyTorch's. Ours replace those that would cost a division, a second
transcendental or a scatter for each element. An op that is in neither place stays whole, and
PyTorch runs it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from math import inf, pi, prod, sqrt
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_bool,
    guard_int,
    statically_known_true,
)
from torch.utils._pytree import tree_map_only

from fuser_dsl.pytorch import checks, distributions, foreach, nodes, quantisers, special
from fuser_dsl.pytorch.table.convolutions import is_depthwise
from fuser_dsl.pytorch.table.searches import steps_for
from fuser_dsl.pytorch.table.shapes import stored

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])

_PYTORCH = """
    _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _fused_rms_norm _fused_rms_norm_backward _log_softmax
    _log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _prelu_kernel _prelu_kernel_backward
    _softmax_backward_data addcdiv addcmul all aminmax batch_norm_backward binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits celu count_nonzero
    cudnn_batch_norm cudnn_batch_norm_backward deg2rad elu elu_backward glu glu_backward hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    heaviside huber_loss huber_loss_backward isneginf isposinf leaky_relu leaky_relu_backward lerp
    linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logaddexp logit logit_backward
    logsumexp masked_fill mish mish_backward mse_loss mse_loss_backward nan_to_num nansum
    native_batch_norm native_batch_norm_backward native_dropout_backward
    native_group_norm_backward native_layer_norm_backward nll_loss_forward rad2deg rsub
    sigmoid_backward sinc smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward
    softshrink stack tanh_backward threshold threshold_backward xlogy
    _unsafe_masked_index _weight_norm_interface addr affine_grid_generator dist logaddexp2
    nll_loss2d_forward norm renorm rot90 soft_margin_loss soft_margin_loss_backward special_entr
    special_xlog1py take trace block_diag tril_indices triu_indices
"""
_FEW_MEMBERS = 64
_OURS: dict[Any, Callable[..., Any]] = {}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    theirs = get_decompositions([getattr(aten, name) for name in _PYTORCH.split()])
    families = (x.decompositions() for x in (distributions, foreach, quantisers, special))
    return reduce(or_, families, theirs) | _OURS


def _spells(*overloads: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OURS.update(dict.fromkeys(overloads, function))
        return function

    return register


def _wide(x: Tensor) -> Tensor:
    """In the type that arithmetic on it is done in."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


# Activations

# With u = sqrt(2 / pi) * (x + 0.044715 * x^3): (1 + tanh(u)) / 2 = sigmoid(2u).
_LINEAR = 2 * sqrt(2 / pi)
_CUBIC = _LINEAR * 0.044715


@_spells(aten.gelu.default)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    y = _wide(x)
    if approximate == "tanh":
        return (y * torch.sigmoid(y * (y * y * _CUBIC + _LINEAR))).to(x.dtype)
    return (y * 0.5 * (torch.erf(y * sqrt(0.5)) + 1)).to(x.dtype)


@_spells(aten.gelu_backward.default)
def gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    y = _wide(x)
    square = y * y
    if approximate == "tanh":
        gate = torch.sigmoid(y * (square * _CUBIC + _LINEAR))
        slope = gate * (1 - gate) * (square * (3 * _CUBIC) + _LINEAR)
    else:
        gate = (torch.erf(y * sqrt(0.5)) + 1) * 0.5
        slope = torch.exp(square * -0.5) * sqrt(0.5 / pi)
    return (_wide(grad) * (gate + y * slope)).to(torch.result_type(grad, x))


@_spells(aten.silu.default)
def silu(x: Tensor) -> Tensor:
    y = _wide(x)
    return (y * torch.sigmoid(y)).to(x.dtype)


@_spells(aten.silu_backward.default)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    y = _wide(x)
    gate = torch.sigmoid(y)
    return (_wide(grad) * gate * (y * (1 - gate) + 1)).to(torch.result_type(grad, x))


@_spells(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, grad)


@_spells(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = torch.rand_like(x, dtype=torch.float32) >= p
    return (_wide(x) * keep * (0.0 if p == 1 else 1 / (1 - p))).to(x.dtype), keep


# Normalisations and losses


@_spells(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    y = _wide(x)
    if not statically_known_true(x.numel() == 0):
        weights = torch.exp(y - y.amax(dim, keepdim=True))
        y = weights * weights.sum(dim, keepdim=True).reciprocal()
    return (y if half_to_float else y.to(x.dtype)).clone(memory_format=torch.contiguous_format)


@_spells(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros where a whole row is -inf, which its maximum tells."""
    y = _wide(x := x.to(dtype or x.dtype))
    if not statically_known_true(x.numel() == 0):
        weights = torch.exp(y - (peak := y.amax(dim, keepdim=True)))
        y = torch.where(peak == -inf, 0, weights * weights.sum(dim, keepdim=True).reciprocal())
    return y.to(x.dtype).clone(memory_format=torch.contiguous_format)


def _before_copying(x: Tensor) -> Tensor:
    """What a clone was made of, which is what a fusion that takes in the clone will read."""
    mode = proxy_tensor.get_proxy_mode()
    slot = mode and proxy_tensor.get_proxy_slot(x, mode.tracer, None)
    is_clone = slot and slot.proxy.node.target is aten.clone.default
    return nodes.value(slot.proxy.node.args[0]) if slot and is_clone else x


def _has_narrow_groups(x: Tensor, groups: int) -> bool:
    """Whether, with channels last, a group takes so little of each cache line that it should be
    summed a channel at a time, in a pass of its own. Either way is right for any sizes."""
    x = _before_copying(x)  # on CUDA, PyTorch begins by making it contiguous
    channels, step, size, groups = map(nodes.example, (x.size(1), x.stride(1), x.numel(), groups))
    is_last = step == 1 and size > nodes.example(x.size(0)) * channels
    return bool(is_last and channels // groups * x.itemsize < 64 and size * x.itemsize >= 1 << 21)


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    y = y if weight is None else y * _wide(weight).view(shape)
    return y if bias is None else y + _wide(bias).view(shape)


@_spells(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = torch.unflatten(_wide(x), 1, (groups, channels // groups))
    dims = list(range(2, grouped.ndim))
    if _has_narrow_groups(x, groups):
        spreads, means = torch.var_mean(grouped, dims[1:], correction=0, keepdim=True)
        mean = means.mean(2, keepdim=True)
        rstd = torch.rsqrt((spreads + (means - mean).square()).mean(2, keepdim=True) + eps)
        # The last pass reads a vector of channels, and would have to gather values of their groups.
        # Unlike `expand`, `where` keeps the axis of `means`, so one kernel makes all of these.
        scale = _affine(torch.where(means.isnan(), means, rstd), weight, None, means.shape[1:])
        shift = _affine((means - mean) * scale, None, bias, means.shape[1:])
        scale, shift = (stored(each).flatten(1, 2) for each in (scale, shift))
        y = (_wide(x) - means.flatten(1, 2)) * scale + shift
    else:
        mean = grouped.mean(dims, keepdim=True)
        centred = grouped - mean
        rstd = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
        y = _affine((centred * rstd).flatten(1, 2), weight, bias, [channels] + [1] * (x.ndim - 2))
    kept = next(t for t in (weight, bias, x) if t is not None).dtype
    return y.to(x.dtype), mean.view(batch, groups).to(kept), rstd.view(batch, groups).to(kept)


@_spells(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(x.ndim - len(shape), x.ndim))
    y = _wide(x)
    mean = y.mean(dims, keepdim=True)
    centred = y - mean
    rstd = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    y = centred * rstd
    y = y if weight is None else y * _wide(weight)
    y = y if bias is None else y + _wide(bias)
    return y.to(x.dtype).contiguous(), mean, rstd


@_spells(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    unit = _wide(direction) / norm
    along = (grad * unit).sum(others, keepdim=True) if others else grad * unit
    across = (grad - unit * along) * (_wide(length) / norm)
    return across.to(direction.dtype), along.to(length.dtype)


@_spells(aten.nll_loss_backward.default)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison with each class, where PyTorch scatters."""
    target = target.long()
    counted = target != ignore_index
    scale = -_wide(grad) / total_weight if reduction == 1 else -_wide(grad)
    if weight is not None:
        scale = scale * weight[torch.where(counted, target, 0).view(-1)].view(target.shape)
    scale = torch.where(counted, scale, 0).to(x.dtype)
    chosen = torch.arange(x.shape[-1], device=x.device) == target.unsqueeze(-1)
    checks.expect_classes(chosen, ignore_index)
    return torch.where(chosen, scale.unsqueeze(-1), 0).view(x.shape)


@_spells(aten.nll_loss2d_backward.default)
def nll_loss2d_backward(grad: Tensor, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    weight, reduction, ignore_index, total_weight = options
    counted = target != ignore_index
    scale = -_wide(grad) / total_weight if reduction == 1 else -_wide(grad)
    scale = scale if weight is None else scale * weight[torch.where(counted, target, 0)]
    chosen = torch.arange(x.shape[1], device=x.device).view(-1, 1, 1) == target.unsqueeze(1)
    return torch.where(chosen, torch.where(counted, scale, 0).to(x.dtype).unsqueeze(1), 0)


@_spells(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """`cdist` has chosen a matrix product before this, where that is faster."""
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1).contiguous()  # type: ignore[no-any-return]


@_spells(aten._pdist_forward.default)
def distances_within(x: Tensor, p: float = 2) -> Tensor:
    """Counted from the end, pair k has the row r for which r (r + 1) / 2 <= k is last to hold."""
    last = x.shape[0] - 1
    k = torch.arange(last * (last + 1) // 2, device=x.device).flip(0)
    r = ((8 * k + 1).double().sqrt().long() - 1) // 2
    pair = (aten._unsafe_index(x, [n]) for n in (last - 1 - r, last - k + r * (r + 1) // 2))
    return torch.linalg.vector_norm(torch.sub(*pair), p, -1)  # type: ignore[no-any-return]


@_spells(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Any:
    if not (a.ndim == b.ndim and a.dtype is b.dtype and a.size(dim) == b.size(dim) == 3):
        return NotImplemented
    x, y = _wide(a), _wide(b)
    crossed = x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)
    return crossed.to(a.dtype).contiguous()


@_spells(aten.std.correction)
def std(x: Tensor, *arguments: Any, **options: Any) -> Any:
    if x.is_complex():
        return NotImplemented
    return aten.var.correction(_wide(x), *arguments, **options).sqrt().to(x.dtype)


@_spells(aten.std_mean.correction)
def std_mean(x: Tensor, *arguments: Any, **options: Any) -> Any:
    if x.is_complex():
        return NotImplemented
    variance, mean = aten.var_mean.correction(_wide(x), *arguments, **options)
    return variance.sqrt().to(x.dtype), mean.to(x.dtype)


@_spells(aten.amax.default, aten.amin.default)
def extreme(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """Left as it is. Tracing would raise another type of error than eager does."""
    for axis in dim if x.ndim else ():
        if statically_known_true(x.size(axis) == 0):
            raise IndexError(f"axis {axis} is empty, so it has no greatest or least element.")
    return NotImplemented


# Windows


@_spells(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, *options: Any) -> Any:
    """Left as it is. A window that we unroll has its size fixed in the trace."""
    *_, transposed, _, groups = options
    if is_depthwise(x, weight, transposed, groups):
        for size in weight.shape[2:]:
            guard_int(size)
    return NotImplemented


@_spells(aten.max_unpool2d.default)
def max_unpool2d(x: Tensor, places: Tensor, size: Sequence[int]) -> Any:
    if x.ndim not in (3, 4) or x.shape != places.shape or not x.is_contiguous():
        return NotImplemented
    planes = x.new_zeros(*x.shape[:-2], size[0] * size[1])
    return planes.scatter(-1, places.flatten(-2), x.flatten(-2)).view(*x.shape[:-2], *size)


# Searches


@_spells(aten.searchsorted.Tensor)
def searchsorted(sequence: Tensor, values: Tensor, **options: Any) -> Any:
    """Left as it is. A bisection is unrolled, so its number of steps is fixed in the trace."""
    if sequence.ndim and not free_unbacked_symbols(sequence):
        guard_bool(sequence.size(-1) < 2 ** steps_for(sequence.size(-1)))
    return NotImplemented


@_spells(aten.bucketize.Tensor)
def bucketize(values: Tensor, boundaries: Tensor, **options: Any) -> Any:
    return searchsorted(boundaries, values)


@_spells(aten.isin.Tensor_Tensor)
def isin(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    """For many members, PyTorch's sort is faster."""
    if torch.bool in (x.dtype, members.dtype) or nodes.example(members.numel()) > _FEW_MEMBERS:
        return NotImplemented
    common = torch.result_type(x, members)
    found = (x.to(common).unsqueeze(-1) == members.to(common).reshape(-1)).any(-1)
    return (~found if invert else found).contiguous()


# Pieces of tensors


@_spells(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if free_unbacked_symbols([*sizes, x]):
        return NotImplemented
    ends = list(accumulate(sizes))
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"the sizes of the pieces, {sizes}, do not add up to {x.shape[dim]}")
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@_spells(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> Any:
    count = int((x.shape[dim] + size - 1) // size) if x.shape[dim] else 1
    return split_with_sizes(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


@_spells(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, position) for position in range(x.shape[dim])]


@_spells(aten.slice_backward.default)
def slice_backward(
    grad: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Any:
    if free_unbacked_symbols([*shape, start, grad]):
        return NotImplemented
    if step != 1:
        return aten.slice_scatter(grad.new_zeros(shape), grad, dim, start, end, step)
    size = shape[dim]
    before = max(start + size, 0) if start < 0 else min(start, size)
    inner = [0, 0] * (grad.ndim - 1 - dim % grad.ndim)
    padded = aten.constant_pad_nd(grad, [*inner, before, size - before - grad.shape[dim]])
    return padded.contiguous()


@_spells(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """The nth element that is chosen reads the nth of the source."""
    if free_unbacked_symbols([x, mask, source]) or source.numel() == 0:
        return NotImplemented
    x, mask = aten.broadcast_tensors([x, mask])
    chosen = mask.reshape(-1)
    taken = source.reshape(-1).index_select(0, torch.where(chosen, chosen.cumsum(0) - 1, 0))
    return torch.where(mask, taken.view(x.shape), x).contiguous()


@_spells(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Any:
    """The nth of the source gets the nth element that is chosen. The others go to a spare place."""
    if free_unbacked_symbols([grad, mask, *shape]):
        return NotImplemented
    chosen, count = mask.expand(grad.shape).reshape(-1), prod(shape)
    places = torch.where(chosen, chosen.cumsum(0) - 1, count)
    taken = grad.new_zeros(count + 1).scatter(0, places, grad.reshape(-1))
    return taken[:count].view(shape).clone()


@_spells(aten.select_backward.default)
def select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Any:
    return slice_backward(grad.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _copied(view: Any, *arguments: Any, **options: Any) -> Any:
    copy = partial(Tensor.clone, memory_format=torch.contiguous_format)
    return tree_map_only(Tensor, copy, view(*arguments, **options))


_VIEWS = """
    alias as_strided detach diagonal expand narrow permute select.int slice.Tensor split.Tensor
    split_with_sizes squeeze squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsqueeze
    view
"""
for _view in _VIEWS.split():
    _name, _, _overload = _view.partition(".")
    _copy, _plain = (
        getattr(getattr(aten, x), _overload or "default") for x in (f"{_name}_copy", _name)
    )
    _OURS[_copy] = partial(_copied, aten.reshape.default if _name == "view" else _plain)
