"""How tensors lie in memory, in plain numbers."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

import torch

from fuser_dsl.ir.problem import MAX_ALIGNMENT, Layout

Shape = tuple[int, ...]


def packed_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides that PyTorch gives a new tensor whose axes lie in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * max(1, shape[axis])
    return tuple(strides)


def layout(shape: Sequence[int], strides: Sequence[int], address: int = 0) -> Layout:
    """The canonical form, in which an axis of extent 1 has no stride."""
    steps = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return Layout(steps, gcd(address, MAX_ALIGNMENT))


def packed(shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
    return layout(shape, packed_strides(shape, order))


def layout_of(tensor: torch.Tensor) -> Layout:
    start = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return layout(tensor.shape, tensor.stride(), int(start))


def axis_order(strides: Sequence[int]) -> Shape:
    """The axes, outermost first. Those without a stride keep their places."""
    moving = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -strides[a]))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def is_packed(shape: Sequence[int], strides: Sequence[int], order: Sequence[int] | None) -> bool:
    return layout(shape, strides) == packed(shape, order)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a tensor reaches over."""
    reach = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1
