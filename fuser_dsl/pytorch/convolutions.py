"""Leaves cuDNN only what it does well: convolutions without a bias, in channels-last order.

PyTorch adds a bias in a kernel of its own, and sums its gradient in another. As ops of the graph,
they join our kernels. Tensor cores want the channels innermost, so cuDNN transposes other operands
and results at each call. Here the kernels around it read and write that order instead.
"""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuser_dsl.pytorch import nodes, table
from fuser_dsl.pytorch.nodes import example, operand, value
from fuser_dsl.pytorch.orders import Order, reorder
from fuser_dsl.pytorch.rewrites import call, replace

aten = torch.ops.aten

_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
# How many operands have an order. The weights are the last of them.
_IMAGES: dict[Any, int] = {_FORWARD: 2, _BACKWARD: 3}
_LEAST_BYTES = 2**24  # that cuDNN would transpose in a graph; fewer do not repay more launches
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def arrange(graph: Graph) -> None:
    """It changes nothing the second time, and no stride of the graph's results."""
    found = [node for node in graph.nodes if node.target in _IMAGES and _is_cudnns(node)]
    for node in found:
        (_add_bias_apart if node.target is _FORWARD else _sum_bias_apart)(node)
    if sum(map(_transposed_bytes, found)) >= _LEAST_BYTES:
        reorder(graph, _wanted_orders)


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _is_cudnns(node: Node) -> bool:
    images = [operand(node, position) for position in range(_IMAGES[node.target])]
    return not any(map(nodes.depends_on_data, images)) and all(
        _is_on_gpu(x) and x.dtype in _FLOATS and example(x.numel()) for x in map(value, images)
    )


def _add_bias_apart(node: Node) -> None:
    """Eager rounds the result before it adds the bias too."""
    graph, bias, users = node.graph, node.args[2], list(node.users)
    if bias is None:
        return
    with graph.inserting_before(node.next):
        column = call(graph, aten.view.default, bias, [-1] + [1] * (value(node).ndim - 2))
        biased = graph.call_function(aten.add.Tensor, (node, column))
    biased.meta, node.meta = node.meta, {k: v for k, v in node.meta.items() if k != nodes.NAMES}
    biased.meta["val"] = value(node).new_empty_strided(value(node).shape, value(node).stride())
    node.update_arg(2, None)
    for user in users:
        user.replace_input_with(node, biased)


def _sum_bias_apart(node: Node) -> None:
    graph, grad = node.graph, operand(node)
    wanted: Any = node.args[-1]
    node.update_arg(len(node.args) - 1, [*wanted[:2], False])
    for user in [x for x in node.users if x.target is getitem and x.args[1] == 2 and wanted[2]]:
        with graph.inserting_before(node):
            total = call(graph, aten.sum.dim_IntList, grad, [0, *range(2, value(grad).ndim)])
        replace(user, total)


def _transposed_bytes(node: Node) -> int:
    """A window of one element is a matrix product, which needs no transposes in either order."""
    if node.target is not _FORWARD or not _wanted_orders(node):
        return 0
    x, weights, y = map(value, (*node.args[:2], node))
    is_product = all(example(size) == 1 for size in weights.shape[2:])
    return 0 if is_product else int(example(x.numel()) + example(y.numel())) * x.element_size()


def _wanted_orders(node: Node) -> dict[int, Order]:
    if node.target not in _IMAGES or not _is_cudnns(node) or table.covers(node):
        return {}
    count = _IMAGES[node.target]
    images = [value(operand(node, position)) for position in range(count)]
    if not _prefers_channels_last(images[-2]):
        return {}
    return dict.fromkeys(range(count), (0, *range(2, images[0].ndim), 1))


def _prefers_channels_last(x: Tensor) -> bool:
    """PyTorch cannot tell the order of an image with one channel, or one row."""
    return x.ndim > 3 and 1 not in map(example, x.shape[1:-1]) and _has_tensor_cores(x.dtype)


def _has_tensor_cores(dtype: torch.dtype) -> bool:
    cudnn: Any = torch.backends.cudnn
    has_tf32 = dtype is torch.float32 and cudnn.conv.fp32_precision == "tf32"
    return bool(cudnn.enabled) and (dtype.itemsize == 2 or has_tf32)
