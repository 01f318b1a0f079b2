"""The functions that ours stand in for, as PyTorch rewrites them before any decomposition."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule
from torch.nn import functional

from fuser_dsl.pytorch import foreach, interpolation

SUBSTITUTES: dict[Any, Any] = {
    functional.interpolate: interpolation.interpolate,
    **foreach.substitutes(),
}


def substitute(module: GraphModule) -> None:
    """Makes the substitutions in a graph that Dynamo captured, and in the graphs within it."""
    for part in (x for x in module.modules() if isinstance(x, GraphModule)):
        calls = [node for node in part.graph.nodes if node.target in SUBSTITUTES]
        for node in calls:
            node.target = SUBSTITUTES[node.target]
        if calls:
            part.recompile()
