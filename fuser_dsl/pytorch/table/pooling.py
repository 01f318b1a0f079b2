"""Entries for pooling and its gradients. PyTorch pools one axis as two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import torch

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.table.entries import Site, entry
from fuser_dsl.pytorch.table.windows import (
    Adaptive,
    Sliding,
    Windows,
    clamped,
    each_axis,
    fold,
    only_if,
    points,
    tapped,
    wide,
)

Indices = Sequence[Any]


def _rank(site: Site) -> int:
    return 3 if "3d" in nodes.op_name(site.node) else 2


def _pooled_shape(site: Site) -> list[Any]:
    return list(map(site.size, nodes.tensors(site.node)[0].shape))


def _sliding(
    site: Site, x: Any, pooled: Indices, kernel: Any, stride: Any, padding: Any, dilation: Any = 1
) -> list[Windows]:
    rank = _rank(site)
    options = (each_axis(option, rank) for option in (kernel, stride or kernel, padding, dilation))
    return list(map(Sliding, x.shape()[-rank:], pooled[-rank:], *options))


def _adaptive(site: Site, x: Any, pooled: Indices) -> list[Windows]:
    return list(map(Adaptive, x.shape()[-_rank(site) :], pooled[-_rank(site) :]))


def _planes(x: Any, sizes: Indices, element: Callable[[Indices, Indices], Any]) -> Any:
    """A plane of those `sizes` for each plane of `x`. `element` takes a plane and a place in it."""
    rank = len(sizes)
    return ops.compute([*x.shape()[:-rank], *sizes], lambda *i: element(i[:-rank], i[-rank:]))


# Averages

Divisor = Callable[[Indices], Any]


def _divisor(axes: Sequence[Windows], padded: bool = False, given: int | None = None) -> Divisor:
    return lambda at: given or prod(a.extent(w, padded) for a, w in zip(axes, at, strict=True))


def _averages(x: Any, axes: Sequence[Windows], divisor: Divisor) -> Any:
    def average(plane: Indices, at: Indices) -> Any:
        def term(point: Indices) -> Any:
            return tapped(x, plane, map(lambda axis, w, k: axis.element(w, k), axes, at, point))

        return ops.div(fold("sum", [axis.length for axis in axes], term), divisor(at))

    return _planes(x, [axis.count for axis in axes], average)


def _spread(grad: Any, axes: Sequence[Windows], divisor: Divisor) -> Any:
    def gradient(plane: Indices, at: Indices) -> Any:
        def share(point: Indices) -> Any:
            taps = list(map(lambda axis, i, k: axis.covering(i, k), axes, at, point))
            among, value = divisor([tap.position for tap in taps]), tapped(grad, plane, taps)
            return value * ops.reciprocal(ops.cast(ops.maximum(among, 1), value.dtype()))

        return fold("sum", [axis.overlap for axis in axes], share)

    return _planes(grad, [axis.size for axis in axes], gradient)


@entry("avg_pool2d.default avg_pool3d.default")
def _average_pool(
    site: Site,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    axes = _sliding(site, x, site.shape, kernel, stride, padding)
    return _averages(
        x, axes, _sliding_divisor(axes, ceil_mode, count_include_pad, divisor_override)
    )


@entry("avg_pool2d_backward.default avg_pool3d_backward.default")
def _average_pool_backward(
    site: Site, grad: Any, x: Any, kernel: Any, stride: Any, padding: Any, *counting: Any
) -> Any:
    axes = _sliding(site, x, grad.shape(), kernel, stride, padding)
    return _spread(grad, axes, _sliding_divisor(axes, *counting))


def _sliding_divisor(
    axes: Sequence[Windows], ceil_mode: bool, padded: bool, given: int | None
) -> Divisor:
    if padded and not ceil_mode:  # every window is whole
        given = given or prod(axis.length for axis in axes)
    return _divisor(axes, padded, given)


@entry("_adaptive_avg_pool2d.default _adaptive_avg_pool3d.default")
def _adaptive_average_pool(site: Site, x: Any, sizes: Any) -> Any:
    axes = _adaptive(site, x, site.shape)
    return _averages(x, axes, _divisor(axes))


@entry("_adaptive_avg_pool2d_backward.default _adaptive_avg_pool3d_backward.default")
def _adaptive_average_pool_backward(site: Site, grad: Any, x: Any) -> Any:
    axes = _adaptive(site, x, grad.shape())
    return _spread(grad, axes, _divisor(axes))


# Maxima


Code = Callable[[Indices, Indices], Any]  # for an element, given its window and its position


def _code(site: Site, axes: Sequence[Any]) -> Code:
    """PyTorch's ops number the elements of a plane, and ours those of a window."""

    def in_plane(window: Indices, position: Indices) -> Any:
        return ops.cast(_flat(position, [axis.size for axis in axes]), torch.int64)

    def in_window(window: Indices, position: Indices) -> Any:
        starts = (axis.element(w, 0).position for axis, w in zip(axes, window, strict=True))
        steps = map(lambda axis, i, start: (i - start) // axis.dilation, axes, position, starts)
        return ops.cast(_flat(list(steps), [axis.length for axis in axes]), torch.int32)

    return in_window if "places" in nodes.op_name(site.node) else in_plane


def _flat(position: Indices, sizes: Indices) -> Any:
    flat = position[0]
    for i, size in zip(position[1:], sizes[1:], strict=True):
        flat = flat * size + i
    return flat


def _maxima(site: Site, x: Any, axes: Sequence[Windows]) -> list[Any]:
    """The greatest element of each window, and which it is: the first such, or the last NaN."""
    lengths, counts = [axis.length for axis in axes], [axis.count for axis in axes]
    lowest, code = x.dtype().limits[0], _code(site, axes)

    def candidate(plane: Indices, at: Indices, point: Indices) -> tuple[Any, Indices]:
        taps = map(lambda axis, w, k: axis.nearest(w, k), axes, at, point)
        position, conditions = zip(*taps, strict=True)
        return only_if(conditions, wide(x[(*plane, *position)]), lowest), position

    def greatest(plane: Indices, at: Indices) -> Any:
        return fold("max", lengths, lambda point: candidate(plane, at, point)[0])

    def which(plane: Indices, at: Indices) -> Any:
        def entrant(point: Indices) -> tuple[Any, Any]:
            value, position = candidate(plane, at, point)
            return value, code(at, position)

        def merit(point: Indices) -> Any:
            value, number = entrant(point)
            tied = ops.where(value == values[(*plane, *at)], ~number, torch.iinfo(torch.int64).min)
            return ops.where(ops.isnan(value), number, tied)

        if unrolled := points(lengths):
            return reduce(_winner, map(entrant, unrolled))[1]
        best = fold("max", lengths, merit)
        return ops.maximum(best, ~best)

    values = _planes(x, counts, greatest)
    is_asked = any(user.args[1] == 1 for user in site.node.users)
    return [values, _planes(x, counts, which) if is_asked else None]


def _winner(holder: tuple[Any, Any], challenger: tuple[Any, Any]) -> tuple[Any, Any]:
    (best, here), (value, there) = holder, challenger
    return ops.maximum(best, value), ops.where((value > best) | ops.isnan(value), there, here)


def _routed(site: Site, grad: Any, winners: Any, axes: Sequence[Windows]) -> Any:
    code, counts = _code(site, axes), [axis.count for axis in axes]

    def gradient(plane: Indices, at: Indices) -> Any:
        def share(point: Indices) -> Any:
            taps = list(map(lambda axis, i, k: axis.covering(i, k), axes, at, point))
            window, holds = zip(*taps, strict=True)
            # Reading the nearest window is cheaper than masking reads of bytes.
            nearest = (*plane, *map(clamped, window, counts))
            inside = map(lambda w, count: (w >= 0) & (w < count), window, counts)
            has_won = winners[nearest] == code(window, at)
            return only_if([*holds, *inside, has_won], wide(grad[nearest]))

        return fold("sum", [axis.overlap for axis in axes], share)

    return _planes(grad, [axis.size for axis in axes], gradient)


def _define_with_places(rank: int) -> tuple[Any, tuple[Any, Any, Any]]:
    """Ops of ours that are as PyTorch's, but for their indices. Only fusions run them."""
    theirs, ours = (f"max_pool{rank}d_with_{x}" for x in ("indices", "places"))
    forward, backward = (getattr(torch.ops.aten, theirs + x).default for x in ("", "_backward"))

    def pooled(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = forward(*arguments)
        return values, indices.to(torch.uint8)

    options = "int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
    for name, schema, fake in (
        (ours, f"(Tensor x, {options}) -> (Tensor, Tensor)", pooled),
        (
            f"{ours}_backward",
            f"(Tensor grad, Tensor x, {options}, Tensor places) -> Tensor",
            lambda grad, x, *_: torch.empty_like(x),
        ),
    ):
        torch.library.define(f"fuser_dsl::{name}", schema)
        torch.library.register_fake(f"fuser_dsl::{name}", fake)
    made = (getattr(torch.ops.fuser_dsl, ours + x).default for x in ("", "_backward"))
    return forward, (next(made), next(made), backward)


# For each of PyTorch's: ours, its gradient, and the gradient of PyTorch's.
WITH_PLACES = dict(map(_define_with_places, (2, 3)))


@entry("max_pool2d_with_indices.default max_pool3d_with_indices.default")
@entry("fuser_dsl.max_pool2d_with_places fuser_dsl.max_pool3d_with_places")
def _max_pool(
    site: Site,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Any]:
    axes = _sliding(site, x, _pooled_shape(site), kernel, stride, padding, dilation)
    return _maxima(site, x, axes)


@entry("max_pool2d_with_indices_backward.default max_pool3d_with_indices_backward.default")
@entry("fuser_dsl.max_pool2d_with_places_backward fuser_dsl.max_pool3d_with_places_backward")
def _max_pool_backward(site: Site, grad: Any, x: Any, *options: Any) -> Any:
    *geometry, _, winners = options
    return _routed(site, grad, winners, _sliding(site, x, grad.shape(), *geometry))


@entry("adaptive_max_pool2d.default adaptive_max_pool3d.default")
def _adaptive_max_pool(site: Site, x: Any, sizes: Any) -> list[Any]:
    return _maxima(site, x, _adaptive(site, x, _pooled_shape(site)))


@entry("adaptive_max_pool2d_backward.default adaptive_max_pool3d_backward.default")
def _adaptive_max_pool_backward(site: Site, grad: Any, x: Any, places: Any) -> Any:
    return _routed(site, grad, places, _adaptive(site, x, grad.shape()))
