"""The functions that ours stand in for, as PyTorch rewrites them before any decomposition."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from fuser_dsl.pytorch import attention, foreach, interpolation

_INDICES = (torch.int32, torch.int64)


def _assign(x: Tensor, key: Any, given: Any) -> None:
    """`x[key] = given`. PyTorch would ask an index without axes for its value."""
    items = key if isinstance(key, tuple) else (key,)
    places = [item for item in items if isinstance(item, Tensor)]
    is_plain = all(isinstance(item, Tensor | slice) or type(item) is int for item in items)
    if not (is_plain and places and all(not p.ndim and p.dtype in _INDICES for p in places)):
        return Tensor.__setitem__(x, key, given)
    part = x[tuple(slice(None) if isinstance(item, Tensor) else item for item in items)]
    indices = [
        item if isinstance(item, Tensor) else None for item in items if type(item) is not int
    ]
    values = given.to(x.dtype) if isinstance(given, Tensor) else x.new_full((), given)
    torch.ops.aten.index_put_(part, indices, values)
    return None


SUBSTITUTES: dict[Any, Any] = {
    Tensor.__setitem__: _assign,
    functional.interpolate: interpolation.interpolate,
    functional.scaled_dot_product_attention: attention.scaled_dot_product,
    **foreach.substitutes(),
}


def substitute(module: GraphModule) -> None:
    """Makes the substitutions in a graph that Dynamo captured, and in the graphs within it."""
    substitutes = SUBSTITUTES | {torch.ops.higher_order.flex_attention: attention.flex}
    for part in (x for x in module.modules() if isinstance(x, GraphModule)):
        calls = [node for node in part.graph.nodes if node.target in substitutes]
        for node in calls:
            node.target = substitutes[node.target]
        if calls:
            part.recompile()
