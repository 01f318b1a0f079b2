"""Entries for tensors that are made from nothing."""

from __future__ import annotations

from typing import Any

import torch

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.table.entries import Site, entry


@entry("full.default full_like.default fill.Scalar", takes_data=True)
def _full(site: Site, shape: Any, fill: Any, **options: Any) -> Any:
    return ops.full(site.shape, fill, site.dtype)


@entry("scalar_tensor", takes_data=True)
def _scalar_tensor(site: Site, fill: Any, **options: Any) -> Any:
    return ops.full([], fill, site.dtype)


@entry("zeros.default zeros_like.default ones.default ones_like.default zero.default")
@entry("empty.memory_format empty_like.default new_empty.default")
def _constant(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.full(site.shape, nodes.op_name(site.node).startswith("ones"), site.dtype)


@entry("arange.default arange.start arange.start_step")
def _arange(site: Site, *bounds: Any, **options: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else None, bounds[2] if len(bounds) > 2 else None
    is_whole = not any(isinstance(x, float) for x in (start, step))
    return ops.iota(site.shape[0], start, step, torch.int64 if is_whole else torch.float64)


@entry("prims.iota")
def _iota(site: Site, length: Any, start: Any, step: Any, **options: Any) -> Any:
    return ops.iota(length, start, step)


@entry("rand.default rand_like.default")
def _uniform(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.uniform(0, 1, site.shape, dtype=site.dtype)


@entry("randn.default randn_like.default")
def _normal(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.normal(0, 1, site.shape, dtype=site.dtype)
