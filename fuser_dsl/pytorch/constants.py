"""The tensors of a functional graph that come from no input, such as positions and masks."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from fuser_dsl.ir.math import closure
from fuser_dsl.pytorch import nodes


class Constants:
    """Evaluates them on the CPU, as long as none on the way has more than `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._known: dict[Node, Tensor | None] = {}

    def __call__(self, node: Node) -> Tensor | None:
        """It takes one step for each node, however many are asked about."""
        if node not in self._known:
            unknown = closure([node], lambda x: set(x.all_input_nodes).difference(self._known))
            for each in sorted(unknown):
                self._known[each] = self._evaluated(each) if self._is_constant(each) else None
        return self._known[node]

    def _is_constant(self, node: Node) -> bool:
        op, result = node.target, nodes.value(node)
        return (
            all(self._known[x] is not None for x in node.all_input_nodes)
            and isinstance(op, OpOverload)
            and op.namespace in ("aten", "prims")
            and not (nodes.is_random(node) or nodes.is_mutation(node) or "empty" in str(op))
            and isinstance(result, Tensor)
            and all(type(size) is int for size in result.shape)
            and (nodes.is_view(node) or prod(result.shape) * result.itemsize <= self._most_bytes)
        )

    def _evaluated(self, node: Node) -> Tensor | None:
        def given(x: Any) -> Any:
            if isinstance(x, Node):
                return self._known[x]
            return torch.device("cpu") if isinstance(x, torch.device) else x

        op: Any = node.target
        args, options = map_aggregate((node.args, node.kwargs), given)
        try:
            with _disable_current_modes(), torch._C._DisableAutocast():
                result: Tensor = op(*args, **options)
        except (RuntimeError, IndexError):  # the graph will raise it when it runs
            return None
        return result


def only_value(x: Tensor) -> int | float | None:
    """What all its elements are, if they are the same."""
    with _disable_current_modes():
        return x.min().item() if x.numel() and x.min() == x.max() else None
