"""Pads large matrix products whose rows are misaligned.

cuBLAS has its fast kernels only for rows that start at multiples of 16 bytes, which a vocabulary of
50257 words rules out. So the operands get zeros, and the result is cropped:

    a @ b = (pad(a) @ pad(b))[:m, :n]

Both steps are ops of ours, so the padding joins the kernel that makes an operand, and the crop the
kernel that reads the result. A copy is left only where there is no such kernel. Every tensor that
the graph had keeps its strides.
"""

from __future__ import annotations

import operator
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import example, operand, value
from fuser_dsl.pytorch.rewrites import RESHAPES, call, is_row_major, replace, same, size_of

aten = torch.ops.aten

_ALIGNMENT = 16  # bytes
_LEAST_WORK = 2**32  # multiply-adds: a smaller product gains less than more launches cost
_WORK_PER_COPY = 256  # multiply-adds that must speed up to pay for copying one element

# The last two axes of each operand. A result's are "mn".
_PRODUCTS: dict[Any, tuple[str, ...]] = {
    aten.mm.default: ("mk", "kn"),
    aten.bmm.default: ("mk", "kn"),
    aten.addmm.default: ("mn", "mk", "kn"),
    aten.baddbmm.default: ("mn", "mk", "kn"),
}

Size = Node | int
Axes = tuple[int, ...]  # counted from the end


def pad_products(graph: Graph) -> None:
    """Traced sizes decide what is padded. The widths are symbolic, so any size stays right."""
    padder = _Padder(graph)
    for node in list(graph.nodes):
        if node.target in _PRODUCTS and not any(map(nodes.depends_on_data, node.all_input_nodes)):
            padder.align(node)
        elif node.target is aten.sum.dim_IntList:
            padder.sum_padded(node)


def _pays(result: Tensor, work: int, copied: int) -> bool:
    """Whether padding wins, even if none of it fuses."""
    on_tensor_cores = result.is_cuda and result.dtype in (torch.float16, torch.bfloat16)
    return on_tensor_cores and work >= max(_LEAST_WORK, _WORK_PER_COPY * copied)


def _multiple(x: Tensor) -> int:
    return _ALIGNMENT // x.element_size()


def _is_aligned(elements: int | torch.SymInt, x: Tensor) -> bool:
    return bool(example(elements) % _multiple(x) == 0)


def _is_column_major(x: Tensor) -> bool:
    return bool(x.ndim > 1 and example(x.stride(-2)) == 1 != example(x.stride(-1)))


def _has_aligned_rows(x: Tensor) -> bool:
    steps = [stride for stride in x.stride() if example(stride) != 1]
    return all(_is_aligned(step, x) for step in (x.storage_offset(), *steps))


def _elements(x: Tensor) -> int:
    return prod(map(example, x.shape))


def _is_transpose(x: Node) -> bool:
    """Whether it swaps the last two axes."""
    rank = value(x).ndim
    if x.target is aten.transpose.int and rank > 1:
        return {example(value(axis)) % rank for axis in x.args[1:]} == {rank - 2, rank - 1}
    return x.target is aten.t.default and rank == 2


def _regroups_rows(x: Node) -> bool:
    """Whether it is a reshape that keeps each row whole, and so commutes with padding them."""
    if x.target not in RESHAPES:
        return False
    source = operand(x)
    return is_row_major(source) and same(value(source).shape[-1:], value(x).shape[-1:])


def _grown(x: Tensor, axes: Axes) -> list[Any]:
    numbered = enumerate(x.shape, -x.ndim)
    return [size + -size % _multiple(x) if axis in axes else size for axis, size in numbered]


class _Padder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._padded: dict[tuple[Node, Axes], Node] = {}  # both gradients of a product share one

    def align(self, product: Node) -> None:
        a, b, result = map(value, (*product.args[-2:], product))
        matrices = {"mk": a, "kn": b, "mn": result}
        sizes = {"m": a.shape[-2], "k": a.shape[-1], "n": b.shape[-1]}
        along_rows = {names[0 if _is_column_major(x) else 1] for names, x in matrices.items()}
        ragged = {name for name in along_rows if not _is_aligned(sizes[name], result)}
        copied = {
            names: x
            for names, x in matrices.items()
            if ragged.intersection(names) or not _has_aligned_rows(x)
        }
        work = _elements(result) * example(sizes["k"])
        if not copied or not _pays(result, work, sum(map(_elements, copied.values()))):
            return

        def axes(x: Tensor, names: str) -> Axes:
            """A bias may lack an axis, or broadcast along it."""
            found = (axis for axis in (-2, -1) if -axis <= x.ndim and names[axis] in ragged)
            return tuple(
                axis for axis in found if example(x.shape[axis]) == example(sizes[names[axis]])
            )

        with self._graph.inserting_before(product):
            ends = {axis: size_of(operand(product, axis), axis) for axis in axes(result, "mn")}
            for position, names in enumerate(_PRODUCTS[product.target]):
                x = operand(product, position)
                if (chosen := axes(value(x), names)) or (names != "mn" and names in copied):
                    product.update_arg(position, self._pad(x, chosen))
        if ends:
            self._crop(product, ends)

    def sum_padded(self, total: Node) -> None:
        """sum(x) = sum(pad(x))[..., :n] across rows, so a bias's gradient needs no unpadded x."""
        x, dims = operand(total), cast(list[int] | None, total.args[1])
        if (x, (-1,)) not in self._padded or value(total).dtype is not value(x).dtype:
            return
        if dims and {-1, value(x).ndim - 1}.isdisjoint(dims) and is_row_major(total):
            with self._graph.inserting_before(total):
                end = size_of(x, -1)
            total.update_arg(0, self._padded[x, (-1,)])
            self._crop(total, {-1: end})

    def _pad(self, x: Node, axes: Axes) -> Node:
        if (x, axes) not in self._padded:
            self._padded[x, axes] = self._pad_beneath_views(x, axes)
        return self._padded[x, axes]

    def _pad_beneath_views(self, x: Node, axes: Axes) -> Node:
        """That is where a kernel makes the tensor. It keeps its order in memory."""
        swapped = tuple(-3 - axis for axis in reversed(axes))
        if _is_transpose(x):
            return self._transposed(self._pad(operand(x), swapped))
        if axes == (-1,) and _regroups_rows(x):
            return self._regrouped(self._pad(operand(x), axes), like=x)
        if _is_column_major(value(x)):
            return self._transposed(self._with_zeros(self._transposed(x), swapped))
        return self._with_zeros(x, axes)

    def _with_zeros(self, x: Node, axes: Axes) -> Node:
        traced = value(x)
        widths: list[Size] = [0, 0] * -min(axes, default=-1)
        for axis in axes:
            widths[-2 * axis - 1] = self._width(x, axis)
        padded = traced.new_empty(_grown(traced, axes))
        return self._add(padded, aten.constant_pad_nd.default, x, widths)

    def _crop(self, node: Node, ends: dict[int, Size]) -> None:
        """Replaces a node whose operands have grown.

        The crop comes after a reshape, so that the kernel that reads it has tensors of one shape.
        """
        axes, users = tuple(ends), list(node.users)
        regrouped = axes == (-1,) and len(users) == 1 and _regroups_rows(users[0])
        old = users[0] if regrouped and nodes.NAMES not in node.meta else node
        with self._graph.inserting_before(old):
            x = self._graph.node_copy(node)
            x.meta.pop(nodes.NAMES, None)
            x.meta["val"] = value(node).new_empty(_grown(value(node), axes))
            x = x if old is node else self._regrouped(x, like=old)
            for axis, end in ends.items():
                shape = list(value(x).shape)
                shape[axis] = value(old).shape[axis]
                cropped = value(x).new_empty_strided(shape, value(x).stride())
                x = self._add(cropped, aten.slice.Tensor, x, axis, 0, end)
            packed = self._add(value(old), aten.clone.default, x)
            packed.kwargs = {"memory_format": torch.contiguous_format}
        replace(old, packed)
        if old is not node:
            self._graph.erase_node(node)

    def _transposed(self, x: Node) -> Node:
        return call(self._graph, aten.transpose.int, x, -2, -1)

    def _regrouped(self, x: Node, like: Node) -> Node:
        given: Any = like.args[1]
        shape = [*value(like).shape[:-1], value(x).shape[-1]]
        sizes = [*given[:-1], size_of(x, -1)]
        return self._add(value(x).new_empty(shape), aten.view.default, x, sizes)

    def _width(self, x: Node, axis: int) -> Size:
        """How many zeros the axis needs."""
        size, multiple = size_of(x, axis), _multiple(value(x))
        if isinstance(size, Node):
            return call(self._graph, operator.mod, call(self._graph, operator.neg, size), multiple)
        return -size % multiple

    def _add(self, result: Tensor, op: Any, *args: Any) -> Node:
        """It is given its result, since tracing the op would put guards on symbolic widths."""
        node = self._graph.call_function(op, args)
        node.meta["val"] = result
        return node
