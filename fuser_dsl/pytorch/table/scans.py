"""Entries for scans and for top-k."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.language import ops
from fuser_dsl.language.ops.selection import is_in_rounds
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.entries import Site, entry


@entry("cumsum.default cumprod.default")
def _running_total(site: Site, x: Any, dim: int, dtype: Any = None) -> Any:
    return getattr(ops, nodes.op_name(site.node))(ops.cast(x, site.dtype), dim)


@entry("cummax.default cummin.default", lambda node: bool(value(operand(node)).ndim))
def _running_extreme(site: Site, x: Any, dim: int) -> Any:
    """Of equal values, and of NaNs, the last gives its position."""
    name = nodes.op_name(site.node)
    if all(user.args[1] == 0 for user in site.node.users):
        return [getattr(ops, name)(x, dim), None]

    def combine(left: Any, right: Any) -> Any:
        wins = ops.isnan(right[0]) | (ops.ge if name == "cummax" else ops.le)(right[0], left[0])
        return tuple(ops.where(wins, b, a) for a, b in zip(left, right, strict=True))

    positions = ops.broadcast(ops.iota(x.size(dim)), [n != dim % x.ndim for n in range(x.ndim)])
    return ops.scan((x, positions), dim, combine)


@entry("logcumsumexp.default _logcumsumexp.default")
def _running_logsumexp(site: Site, x: Any, dim: int) -> Any:
    def combine(a: Any, b: Any) -> Any:
        gap = ops.where(a == b, 0.0, abs(a - b))  # infinities are equal too
        return ops.maximum(a, b) + ops.log1p(ops.exp(-gap))

    return ops.scan(x, dim, combine)


def _is_in_rounds(node: Node) -> bool:
    x, k = value(operand(node)), node.args[1]
    return bool(x.ndim) and isinstance(k, int) and is_in_rounds(k, DataType.from_torch(x.dtype))


@entry("topk.default", _is_in_rounds)
def _topk(
    site: Site, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return ops.topk(x, k, dim, largest)
