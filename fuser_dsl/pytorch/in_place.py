"""Lets an input that is updated at a few places be updated where it lies.

A functional graph computes the new value, uses it, and copies it into the input at the very end.
Here that copy moves up to the update, and the value's other readers read the input instead.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch.fx import Graph, Node

from fuser_dsl.pytorch import nodes, rewrites, sizes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.updates import SINGLE_UPDATES, is_assigned_in_place

aten = torch.ops.aten

UPDATES = (*SINGLE_UPDATES, "index_reduce", "scatter_reduce")


def write_back_early(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target in rewrites.RESHAPES]:
        _put_without_merging(node)
    for node in [node for node in graph.nodes if nodes.op_name(node) == "slice_scatter"]:
        if is_assigned_in_place(node) and _are_alike(node, operand(node, 1)):  # the slice is all
            rewrites.replace(node, operand(node, 1))
    position = {node: place for place, node in enumerate(graph.nodes)}
    for write in [node for node in graph.nodes if nodes.op_name(node) == "copy_"]:
        target, new = operand(write), write.args[1]
        if (
            target.op != "placeholder"
            or not isinstance(new, Node)
            or nodes.op_name(new) not in UPDATES
        ):
            continue
        old_readers = {reader for x in nodes.views(target) for reader in x.users} - {write}
        is_last = all(position[reader] <= position[new] for reader in old_readers)
        if is_last and _are_alike(target, new) and not rewrites.is_returned(new):
            new.append(write)
            new.replace_all_uses_with(write, delete_user_cb=lambda user: user is not write)  # noqa: B023


def _put_without_merging(node: Node) -> None:
    """`cache.view(-1, width)[slots] = x` becomes `cache[slots // page, slots % page] = x`."""
    put, graph = operand(node), node.graph
    if put.target is not aten.index_put.default or len(put.users) > 1:
        return
    merged, indices = operand(put), cast(list[Any], put.args[1])
    if merged.target not in rewrites.RESHAPES or len(indices) > 1:
        return
    whole, slots = operand(merged), indices[0]
    shape = value(whole).shape
    if not (
        is_assigned_in_place(node, whole)
        and value(slots).itemsize > 1  # not a mask
        and all(map(nodes.example, shape))
        and rewrites.same(shape, value(node).shape)
        and len(shape) == value(merged).ndim + 1
        and rewrites.same(shape[2:], value(merged).shape[1:])
    ):
        return
    size = sizes.expression(shape[1])
    if (page := int(size) if size.is_number else rewrites.symbols(graph).get(size)) is None:
        return
    with graph.inserting_before(put):
        places = [
            rewrites.call(graph, aten.div.Tensor_mode, slots, page, rounding_mode="floor"),
            rewrites.call(graph, aten.remainder.Scalar, slots, page),
        ]
        rewrites.replace(node, rewrites.call(graph, put.target, whole, places, *put.args[2:]))
    graph.erase_node(put)
    if not merged.users:
        graph.erase_node(merged)


def _are_alike(a: Node, b: Node) -> bool:
    x, y = value(a), value(b)
    return x.dtype is y.dtype and rewrites.same((*x.shape, *x.stride()), (*y.shape, *y.stride()))
