"""Changes the order in memory of a graph's tensors, to suit the library calls that read them.

A kernel of ours stores its result in whatever order was traced for it, so a change of order is a
change of that record, or a `clone` that joins the kernel. It spreads to all that is computed from
the tensor. The graph's results, and ops that might mind, get the strides that they had.

A kernel that slides a window, or reduces rows, is slow if it also transposes. So it does not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser_dsl.pytorch import nodes, table
from fuser_dsl.pytorch.nodes import example, memory_order, operand, value
from fuser_dsl.pytorch.rewrites import RESHAPES, same

aten = torch.ops.aten

Order = tuple[int, ...]  # the axes, outermost first

# Library calls that are as fast in either order, by a part of their names.
_INDIFFERENT = ("pool2d", "pool3d", "upsample_")
_WINDOWS = ("convolution", "interpolate", "pool")
_REDUCTIONS = ("amax", "amin", "mean", "sum", "var", "var_mean")
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_SHAPE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)


def reorder(graph: Graph, wanted: Callable[[Node], Mapping[int, Order]]) -> None:
    """`wanted` gives the orders that a node asks for, by the positions of its operands."""
    reorderer = _Reorderer(graph)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            reorderer.visit(node, wanted(node))
    graph.eliminate_dead_code()


class _Reorderer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._before: dict[Node, Any] = {}  # what was traced for each node that has changed
        self._copies: dict[tuple[Node, Order | None], Node] = {}
        self._windowed: set[Node] = set()  # computed from a window by our ops alone
        self._undone: set[Node] = set()  # changed, but read only through a copy that is not

    def visit(self, node: Node, orders: Mapping[int, Order]) -> None:
        for position, order in orders.items():
            node.update_arg(position, self._in_order(operand(node, position), order))
        for x in () if orders else node.all_input_nodes:
            if x in self._before and (x in self._undone or any(map(_reduces_rows, x.users))):
                self._undone.add(x)
                nodes.storage(self._restored(x)).meta[nodes.STORED] = True
                node.replace_input_with(x, self._restored(x))
        self._change_result(node, is_asked=bool(orders))
        slides = any(part in nodes.op_name(node) for part in _WINDOWS)
        if (slides or not self._windowed.isdisjoint(node.all_input_nodes)) and table.covers(node):
            self._windowed.add(node)

    def _change_result(self, node: Node, is_asked: bool) -> None:
        changed = [x for x in node.all_input_nodes if x in self._before]
        if is_asked:
            self._trace_again(node)
        elif not changed or node.target in (*_SHAPE_QUERIES, *_PRODUCTS):
            return
        elif node.target is getitem and not table.covers(node):
            self._change(node, value(operand(node))[node.args[1]])
        elif not table.covers(node) or "as_strided" in nodes.op_name(node):
            is_aten = getattr(node.target, "namespace", None) == "aten"
            if is_aten and any(part in nodes.op_name(node) for part in _INDIFFERENT):
                self._trace_again(node)
            else:
                self._restore_operands(node)
        elif nodes.is_view(node):
            self._view_again(node)
        elif not nodes.is_mutation(node):
            self._follow(node, changed)

    def _follow(self, node: Node, changed: list[Node]) -> None:
        """One of our ops takes the order of an operand, unless it was told which to take."""
        result = value(node)
        if not isinstance(result, Tensor):
            self._before[node] = result  # each of several results follows for itself
            return
        if node.target is getitem:
            changed = [x for x in operand(node).all_input_nodes if x in self._before]
        if node.kwargs.get("memory_format") in (None, torch.preserve_format):
            for x in map(value, changed):
                if x.ndim == result.ndim and all(map(example, x.stride())):
                    if (order := memory_order(x)) != memory_order(result):
                        self._change(node, _laid_out(result, tuple(order)))
                    return

    def _view_again(self, node: Node) -> None:
        op = aten.reshape.default if node.target in RESHAPES else node.target
        viewed = _traced(op, node)
        if torch._C._is_alias_of(viewed, value(operand(node))):  # type: ignore[attr-defined]
            self._before[node], node.meta["val"] = value(node), viewed
        else:
            self._restore_operands(node)

    def _trace_again(self, node: Node) -> None:
        result = _traced(node.target, node)
        if isinstance(result, Tensor):
            self._change(node, result)
        else:
            self._before[node], node.meta["val"] = value(node), result

    def _change(self, node: Node, result: Tensor | None) -> None:
        if result is not None and memory_order(result) != memory_order(value(node)):
            self._before[node], node.meta["val"] = value(node), result

    def _restore_operands(self, node: Node) -> None:
        node.args = map_arg(node.args, self._restored)
        node.kwargs = map_arg(node.kwargs, self._restored)

    def _restored(self, x: Node) -> Node:
        """Views of one tensor remain views of one tensor."""
        if x not in self._before:
            return x
        if (x, None) not in self._copies:
            if nodes.is_view(x):
                copy = self._graph.node_copy(x, self._restored)
                copy.meta = _meta(x, self._before[x])
            else:
                copy = self._clone(x, self._before[x])
            self._copies[x, None] = copy
        return self._copies[x, None]

    def _in_order(self, x: Node, order: Order) -> Node:
        wanted = _laid_out(value(x), order)
        moving = [axis for axis, size in enumerate(wanted.shape) if example(size) != 1]
        if same(*([each.stride(axis) for axis in moving] for each in (value(x), wanted))):
            return x
        if (x, order) not in self._copies:
            self._copies[x, order] = self._clone(x, wanted)
        return self._copies[x, order]

    def _clone(self, x: Node, result: Tensor) -> Node:
        copy = self._graph.call_function(aten.clone.default, (x,))
        copy.meta = _meta(x, result)
        if x in self._windowed:
            nodes.storage(x).meta[nodes.STORED] = True
        return copy


def _reduces_rows(node: Node) -> bool:
    """Whether it reduces just the last axis of an image, which is no longer the innermost."""
    if nodes.op_name(node) not in _REDUCTIONS or len(node.args) < 2:
        return False
    last, dims = value(operand(node)).ndim - 1, node.args[1]
    return last > 2 and dims in ([-1], [last]) and memory_order(value(operand(node)))[-1] != last


def _meta(like: Node, result: Tensor) -> dict[str, Any]:
    """What is made from a checkpointed tensor is not to be saved either."""
    kept: dict[str, Any] = {
        key: like.meta[key] for key in ("recompute", "ac_graph_id") if key in like.meta
    }
    return {**kept, "val": result}


def _traced(op: Any, node: Node) -> Any:
    with enable_python_dispatcher():
        return op(*map_arg(node.args, value), **map_arg(node.kwargs, value))


def _laid_out(like: Tensor, order: Order) -> Tensor:
    strides: list[Any] = [0] * like.ndim
    stride: Any = 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * like.shape[axis]
    return like.new_empty_strided(like.shape, strides)
