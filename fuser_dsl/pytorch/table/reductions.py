"""Entries for reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.table.entries import Site, entry


def _dims(x: Any, dims: int | Sequence[int] | None) -> Any:
    """PyTorch takes no axes for all of them."""
    return None if dims is None or dims == [] or not x.ndim else dims


@entry("sum.default sum.dim_IntList prod.default prod.dim_int")
def _total(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, _dims(x, dim), keepdim, site.dtype)


@entry("mean.default mean.dim")
def _mean(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    is_narrowed = site.dtype.itemsize < 4 and x.dtype().is_float  # only the result is rounded
    return ops.mean(x if is_narrowed else ops.cast(x, site.dtype), _dims(x, dim), keepdim)


@entry("amax amin max.default min.default")
def _extreme(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return getattr(ops, nodes.op_name(site.node).removeprefix("a"))(x, _dims(x, dim), keepdim)


@entry("argmax argmin")
def _position(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, _dims(x, dim), keepdim)


@entry("max.dim min.dim")
def _extreme_and_position(site: Site, x: Any, dim: int, keepdim: bool = False) -> list[Any]:
    name, used = nodes.op_name(site.node), {user.args[1] for user in site.node.users}
    both = enumerate((getattr(ops, name), getattr(ops, f"arg{name}")))
    return [op(x, _dims(x, dim), keepdim) if n in used else None for n, op in both]


@entry("any.default any.dim any.dims")
def _any(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.cast(x, torch.bool) if dim == [] else ops.any(x, _dims(x, dim), keepdim)


@entry("var.correction var_mean.correction")
def _variance(
    site: Site, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    wide = ops.cast(x, torch.promote_types(site.dtype, torch.float32))
    op = getattr(ops, nodes.op_name(site.node))
    return op(wide, _dims(x, dim), 1 if correction is None else correction, keepdim)
