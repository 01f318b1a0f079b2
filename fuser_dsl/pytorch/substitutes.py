"""The functions that ours stand in for, as PyTorch rewrites them before any decomposition."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from fuser_dsl.pytorch import foreach, interpolation
from fuser_dsl.pytorch.attention import forms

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


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """PyTorch would write at the place in memory that `x` had when it was traced."""
    if x.ndim < 2 or (x.ndim > 2 and any(size != len(x) for size in x.shape)):
        return x.fill_diagonal_(fill_value, wrap)  # which raises
    for start in range(0, len(x), x.size(1) + 1) if wrap else [0]:
        diagonal = x[start:]
        for _ in range(x.ndim - 1):
            diagonal = diagonal.diagonal()
        diagonal.fill_(fill_value)
    return x


SUBSTITUTES: dict[Any, Any] = {
    Tensor.fill_diagonal_: _fill_diagonal,
    Tensor.__setitem__: _assign,
    functional.interpolate: interpolation.interpolate,
    functional.scaled_dot_product_attention: forms.scaled_dot_product,
    **foreach.substitutes(),
}


def substitute(module: GraphModule) -> None:
    """Makes the substitutions in a graph that Dynamo captured, and in the graphs within it."""
    substitutes = SUBSTITUTES | {torch.ops.higher_order.flex_attention: forms.flex}
    for part in (x for x in module.modules() if isinstance(x, GraphModule)):
        calls = [node for node in part.graph.nodes if _function(node) in substitutes]
        for node in calls:
            node.op, node.target = "call_function", substitutes[_function(node)]
        if calls:
            part.recompile()


def _function(node: Node) -> Any:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
