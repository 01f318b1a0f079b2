"""Lets pooling and padding keep little for their gradients.

PyTorch's gradients take the forward operand only for its shape. Max pooling also keeps eight bytes
for each window, where one can say which of its elements won.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuser_dsl.pytorch import nodes, table
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.rewrites import size_of
from fuser_dsl.pytorch.table.pooling import WITH_PLACES
from fuser_dsl.pytorch.table.windows import MOST_UNROLLED, each_axis

aten = torch.ops.aten

_KINDS = ("_pool", "_pad")  # in the names of the ops whose gradients read no operand


def save_less(joint: Graph) -> None:
    for node in list(joint.nodes):
        name = nodes.op_name(node)
        if name.endswith("_backward") and any(x in name for x in _KINDS) and table.covers(node):
            with joint.inserting_before(node):
                node.update_arg(1, _only_the_shape(operand(node, 1)))
    for node in list(joint.nodes):
        if node.target in WITH_PLACES and table.covers(node):
            _keep_places(node)
    joint.eliminate_dead_code()


def _only_the_shape(x: Node) -> Node:
    like: Tensor = value(x)
    shape = [size_of(x, axis) for axis in range(like.ndim)]
    options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    full = x.graph.call_function(aten.full.default, (shape, 0), options)
    full.meta["val"] = like.new_empty(like.shape)
    return full


def _keep_places(pool: Node) -> None:
    """If only gradients read its indices."""
    ours, ours_backward, backward = WITH_PLACES[pool.target]
    readers = [user for x in pool.users if x.args[1] == 1 for user in x.users]
    kernel: Any = pool.args[1]
    window = prod(each_axis(kernel, 3 if "3d" in nodes.op_name(pool) else 2))
    if not readers or window > MOST_UNROLLED or any(x.target is not backward for x in readers):
        return
    for reader in readers:
        reader.target = ours_backward
    pool.target, pool.args = ours, (operand(pool), *readers[0].args[2:7])
    pool.meta["val"] = value(pool)[0], value(pool)[1].to(torch.uint8)
    for x in pool.users:
        x.meta["val"] = value(pool)[x.args[1]]
