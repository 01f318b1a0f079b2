"""Passes batches of matrices to and from the library's attention, without copies between.

A product takes them flat and in rows, so the graph copies them to that form and back. The library
takes them with an axis of heads, and with any strides.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.attention.scores import PERMUTES, SAME_ORDER
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.rewrites import call, is_returned, same, shape_of, size_of

aten = torch.ops.aten


def heads_of(matrices: Node) -> list[Any]:
    """The two sizes, of the batch and of the heads, that were merged into its first."""
    for source in _sources(matrices):
        shape = _squeezed(value(source).shape)
        if len(shape) == 4 and same(shape[2:], value(matrices).shape[1:]):
            axes = (n for n, size in enumerate(value(source).shape) if not same([size], [1]))
            with matrices.graph.inserting_before(matrices):
                return [size_of(source, axis) for axis in axes][:2]
    with matrices.graph.inserting_after(matrices):
        return [1, size_of(matrices, 0)]


def with_heads(matrices: Node, heads: Sequence[Any]) -> Node:
    """As they were before they were copied, if they had that shape."""
    shape = [*heads, *shape_of(matrices)[1:]]
    wanted = _squeezed(list(map(value, shape)))
    fitting = [x for x in _sources(matrices) if same(_squeezed(value(x).shape), wanted)]
    return call(matrices.graph, aten.view.default, [matrices, *fitting][-1], shape)


def _sources(node: Node) -> Iterator[Node]:
    """It, and the tensors before it with the same elements in the same order."""
    yield node
    is_copy = node.target in (*SAME_ORDER, aten.clone.default, aten.expand.default)
    if is_copy and same([prod(value(node).shape)], [prod(value(operand(node)).shape)]):
        yield from _sources(operand(node))


def _squeezed(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if not same([size], [1])]


def substitute(old: Node, new: Node, is_gradient: bool = False) -> None:
    """`new` has the same elements in the same order, but may have another shape and strides.

    Views are taken of it in turn, and it is laid out as `old` only for the readers at their ends.
    Autograd takes a gradient with any strides.
    """
    returned = nodes.views(old).intersection(old.graph.output_node().all_input_nodes)
    if not is_gradient and len(returned) > 1:
        with old.graph.inserting_before(min(old.users)):  # they must go on sharing memory
            old.replace_all_uses_with(_laid_out(_shaped(new, old), old))
    for user in list(old.users):
        with old.graph.inserting_before(user):
            if user.target in SAME_ORDER:
                substitute(user, new, is_gradient)
            elif user.target in PERMUTES:
                turned = call(old.graph, user.target, _shaped(new, old), *user.args[1:])
                substitute(user, turned, is_gradient)
            elif _is_relaying(user) or nodes.is_size(user) or (is_gradient and user.op == "output"):
                user.replace_input_with(old, _shaped(new, old))
            else:
                user.replace_input_with(old, _laid_out(_shaped(new, old), old))


def turn_back(product: Node) -> None:
    """(a b)' = b' a', for a gradient that is read only transposed, as that of the keys is.

    The library transposes factors for nothing. A kernel that also sums or shifts them does not.
    """
    readers = nodes.readers(nodes.descendants([product], lambda x, _: x.target in SAME_ORDER))
    if not readers or is_returned(product) or not all(_transposes(x, product) for x in readers):
        return
    with product.graph.inserting_before(product):
        left, right = (_transposed(operand(product, n)) for n in (1, 0))
        turned = _transposed(call(product.graph, aten.bmm.default, left, right))
    substitute(product, turned, is_gradient=True)


def _transposed(matrices: Node) -> Node:
    return call(matrices.graph, aten.transpose.int, matrices, 1, 2)


def _transposes(node: Node, product: Node) -> bool:
    """Whether it is a view whose last axis runs along the product's rows."""
    _, rows, columns = value(product).shape
    turned = value(node) if node.target in PERMUTES else None
    return turned is not None and same((*turned.shape[-1:], *turned.stride()[-1:]), (rows, columns))


def _is_relaying(node: Node) -> bool:
    return node.target is aten.clone.default and torch.contiguous_format in node.kwargs.values()


def _shaped(x: Node, like: Node) -> Node:
    add, shape = partial(call, x.graph), value(like).shape
    if same(value(x).shape, shape):
        return x
    if not same(_squeezed(value(x).shape), _squeezed(shape)):
        x = add(aten.clone.default, x, memory_format=torch.contiguous_format)
    return add(aten.view.default, x, shape_of(like))


def _laid_out(x: Node, like: Node) -> Node:
    add, order = partial(call, x.graph), nodes.memory_order(value(like))
    if same(value(x).stride(), value(like).stride()):
        return x
    turned = add(aten.permute.default, x, order)
    rows = add(aten.clone.default, turned, memory_format=torch.contiguous_format)
    return add(aten.permute.default, rows, [order.index(axis) for axis in range(len(order))])
