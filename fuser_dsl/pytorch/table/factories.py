"""Entries for tensors that are made from nothing."""

from __future__ import annotations

from typing import Any

import torch

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.table.entries import Site, entry, is_dense


@entry("full.default full_like.default fill.Scalar", takes_data=True)
def _full(site: Site, shape: Any, fill: Any, **options: Any) -> Any:
    return ops.full(site.shape, fill, site.dtype)


@entry("scalar_tensor", takes_data=True)
def _scalar_tensor(site: Site, fill: Any, **options: Any) -> Any:
    return ops.full([], fill, site.dtype)


@entry("zeros.default zeros_like.default ones.default ones_like.default zero.default")
@entry("empty.memory_format empty_like.default new_empty.default")
@entry("empty_strided.default new_empty_strided.default", is_dense)
def _constant(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.full(site.shape, nodes.op_name(site.node).startswith("ones"), site.dtype)


@entry("arange.default arange.start arange.start_step")
def _arange(site: Site, *bounds: Any, **options: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else None, bounds[2] if len(bounds) > 2 else None
    is_whole = not any(isinstance(x, float) for x in (start, step))
    return ops.iota(site.shape[0], start, step, torch.int64 if is_whole else torch.float64)


@entry("eye.default eye.m")
def _identity(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.compute(site.shape, lambda row, column: row == column)


@entry("linspace.default logspace.default", lambda node: nodes.value(node).is_floating_point())
def _spaced(site: Site, start: Any, end: Any, count: Any, base: float = 10, **options: Any) -> Any:
    """Each half is measured from its own end, so both ends are exact."""
    working = torch.promote_types(site.dtype, torch.float32)
    first, last, n = ops.cast(start, working), ops.cast(end, working), ops.iota(count)
    step = (last - first) / ops.maximum(count - 1, 1)
    is_early = n < ops.maximum(count // 2, 1)
    evenly = ops.where(is_early, first + step * n, last - step * (count - 1 - n))
    return evenly if nodes.op_name(site.node) == "linspace" else base**evenly


@entry("prims.iota")
def _iota(site: Site, length: Any, start: Any, step: Any, **options: Any) -> Any:
    return ops.iota(length, start, step)


@entry("rand.default rand_like.default")
def _uniform(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.uniform(0, 1, site.shape, dtype=site.dtype)


@entry("randn.default randn_like.default")
def _normal(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.normal(0, 1, site.shape, dtype=site.dtype)
