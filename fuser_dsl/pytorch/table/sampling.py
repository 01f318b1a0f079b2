"""Entries for `grid_sample`, which reads an image at points that are data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import torch

from fuser_dsl.language import ops
from fuser_dsl.pytorch.table.entries import Site, entry
from fuser_dsl.pytorch.table.resampling import cubic_weights
from fuser_dsl.pytorch.table.windows import clamped, only_if, wide

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Read(NamedTuple):
    position: Any
    is_inside: Any
    weight: Any


def _reads(point: Any, size: Any, mode: int, padding: int, align_corners: bool) -> list[_Read]:
    """Along one axis, for a `point` that is -1 at the start of the image and 1 at its end."""
    last = ops.cast(size - 1, point.dtype())
    point = (point + 1) * 0.5 * last if align_corners else ((point + 1) * (last + 1) - 1) * 0.5

    def padded(at: Any) -> Any:
        if padding == _REFLECTION:
            low, span = (0.0, ops.maximum(last, 1)) if align_corners else (-0.5, last + 1)
            at = low + span - abs(ops.fmod(abs(at - low), 2 * span) - span)
        return at if padding == _ZEROS else ops.clamp(at, 0, last)

    def read(at: Any, weight: Any) -> _Read:
        is_inside = (at >= 0) & (at <= last) if padding == _ZEROS else True
        return _Read(clamped(ops.cast(at, torch.int32), size), is_inside, weight)

    if mode == _NEAREST:
        return [read(ops.round(padded(point)), 1)]
    if mode == _CUBIC:
        floor = ops.floor(point)
        return [read(padded(floor + k), w) for k, w in enumerate(cubic_weights(point - floor), -1)]
    floor = ops.floor(point := padded(point))
    return [read(floor, floor + 1 - point), read(floor + 1, point - floor)]


@entry("grid_sampler_2d.default grid_sampler_3d.default")
def _grid_sample(site: Site, x: Any, grid: Any, *options: Any) -> Any:
    def element(sample: Any, channel: Any, *at: Any) -> Any:
        def term(corner: Sequence[_Read]) -> Any:
            positions, conditions, weights = zip(*corner, strict=True)
            found = wide(x[(sample, channel, *positions)])
            return only_if(conditions, found * reduce(ops.mul, weights))

        points = [wide(grid[(sample, *at, n)]) for n in reversed(range(len(at)))]
        axes = (_reads(*pair, *options) for pair in zip(points, x.shape()[2:], strict=True))
        return reduce(ops.add, map(term, product(*axes)))

    return ops.compute(site.shape, element)


@entry("cudnn_grid_sampler.default")
def _cudnn_grid_sample(site: Site, x: Any, grid: Any) -> Any:
    return _grid_sample(site, x, grid, _LINEAR, _ZEROS, True)
