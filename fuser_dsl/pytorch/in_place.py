"""Lets an input that is updated at a few places be updated where it lies.

A functional graph computes the new value, uses it, and copies it into the input at the very end.
Here that copy moves up to the update, and the value's other readers read the input instead.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from fuser_dsl.pytorch import nodes, rewrites
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.updates import SINGLE_UPDATES, is_assigned_in_place

UPDATES = (*SINGLE_UPDATES, "index_reduce", "scatter_reduce")


def write_back_early(graph: Graph) -> None:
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
        old_readers = (reader for x in _views(target) for reader in x.users if reader is not write)
        is_last = all(position[reader] <= position[new] for reader in old_readers)
        is_returned = any(reader.op == "output" for x in _views(new) for reader in x.users)
        if is_last and _are_alike(target, new) and not is_returned:
            new.append(write)
            new.replace_all_uses_with(write, delete_user_cb=lambda user: user is not write)  # noqa: B023


def _are_alike(a: Node, b: Node) -> bool:
    x, y = value(a), value(b)
    return x.dtype is y.dtype and rewrites.same((*x.shape, *x.stride()), (*y.shape, *y.stride()))


def _views(node: Node) -> list[Node]:
    found = [node]
    for view in found:
        found += [user for user in view.users if nodes.is_view(user)]
    return found
