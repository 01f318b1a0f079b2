"""Entries for the ops that write at places in a copy of a tensor.

An index out of range wraps and is clamped. On the CPU, `checks` has raised by then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.language import ops
from fuser_dsl.language.ops import core, updates
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.entries import Site, entry

# Each is at most one update of its first operand.
SINGLE_UPDATES = (
    *("index_add", "index_copy", "index_fill", "index_put"),
    *("scatter", "scatter_add", "select_scatter", "slice_scatter"),
)
_COMBINERS = {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min", "mean": "sum"}


def _has_axes(node: Node) -> bool:
    return bool(value(node).ndim) and all(value(node).shape)


def _element(x: Any, point: Sequence[Any]) -> Any:
    """Of a tensor that may have no axes, or of a number."""
    return x[tuple(point)] if isinstance(x, TensorView) and x.ndim else x


def _along(x: Any, dim: int, index: Any, source: Any, combine: str | None) -> Any:
    """Writes the slices of `source` at the places along `dim` that `index` lists."""
    dim, listed = dim % x.ndim, index if index.ndim else ops.unsqueeze(index, 0)
    shape = [listed.size(0) if axis == dim else size for axis, size in enumerate(x.shape())]

    def point(*i: Any) -> Any:
        place = listed[i[dim]]
        return (*i[:dim], place, *i[dim + 1 :]), _element(source, i)

    return ops.update(x, shape, point, combine)


@entry("index_copy.default", _has_axes)
def _index_copy(site: Site, x: Any, dim: int, index: Any, source: Any) -> Any:
    return _along(x, dim, index, source, None)


@entry("index_fill.int_Scalar index_fill.int_Tensor", _has_axes, takes_data=True)
def _index_fill(site: Site, x: Any, dim: int, index: Any, fill: Any) -> Any:
    return _along(x, dim, index, fill, None)


@entry("index_add.default", _has_axes)
def _index_add(site: Site, x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    is_plain = isinstance(alpha, int | float) and alpha == 1
    return _along(x, dim, index, source if is_plain else ops.mul(source, alpha), "sum")


def _scattered(x: Any, dim: int, index: Any, source: Any, combine: str | None) -> Any:
    return ops.scatter(x, index, source, dim, combine)


def _all_have_axes(node: Node) -> bool:
    ranks = {value(x).ndim for x in node.all_input_nodes if nodes.tensors(x)}
    return _has_axes(node) and len(ranks) == 1


@entry("scatter.src scatter.value scatter_add.default", _all_have_axes, takes_data=True)
def _scatter(site: Site, x: Any, dim: int, index: Any, source: Any) -> Any:
    return _scattered(
        x, dim, index, source, "sum" if nodes.op_name(site.node) == "scatter_add" else None
    )


def _reducing(write: Callable[..., Any]) -> Callable[..., Any]:
    def translate(
        site: Site,
        x: Any,
        dim: int,
        index: Any,
        source: Any,
        reduce: str,
        include_self: bool = True,
    ) -> Any:
        combine, limits = _COMBINERS[reduce], x.dtype().limits
        neutral = {"sum": 0, "prod": 1, "max": limits[0], "min": limits[1]}[combine]
        start = x if include_self else write(x, dim, index, neutral, None)
        total = write(start, dim, index, source, combine)
        if reduce != "mean":
            return total
        counts = write(ops.full(x.shape(), include_self, torch.int32), dim, index, 1, "sum")
        divide = ops.truediv if site.dtype.is_floating_point else ops.floor_divide
        return divide(total, ops.maximum(counts, 1))

    return translate


entry("scatter_reduce.two", _all_have_axes)(_reducing(_scattered))
entry("index_reduce.default", _has_axes)(_reducing(_along))


def _is_as_repeatable_as_eager(node: Node) -> bool:
    """On CUDA, PyTorch sorts the indices of these sums, so atomics would lose that."""
    return not (value(node).is_cuda and value(node).is_floating_point())


def _can_put(node: Node) -> bool:
    given: Any = node.args[1]
    indices = [value(x) for x in given if x is not None]
    accumulates = bool(node.args[3:] and node.args[3])
    result, written = value(node), value(operand(node, 2))
    if written.ndim and written.dtype is not result.dtype:  # which PyTorch refuses when it runs
        return False
    if any(x.dtype in (torch.bool, torch.uint8) for x in indices):
        sizes = zip(indices[0].shape, result.shape, strict=False)
        fits = all(nodes.example(a) == nodes.example(b) for a, b in sizes)
        return len(given) == 1 and not written.ndim and fits
    return (
        _has_axes(node) and bool(indices) and (not accumulates or _is_as_repeatable_as_eager(node))
    )


@entry("index_put.default _unsafe_index_put.default", _can_put)
def _index_put(
    site: Site, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> Any:
    """The indices broadcast. Their axes replace those indexed if these adjoin, or else go first."""
    given = {axis: positions for axis, positions in enumerate(indices) if positions is not None}
    values, first = ops.cast(values, site.dtype), next(iter(given.values()))
    if first.dtype().itemsize == 1:
        mask = ops.broadcast(ops.cast(first, torch.bool), [n >= first.ndim for n in range(x.ndim)])
        return ops.where(mask, ops.add(x, values) if accumulate else values, x)
    start = min(given) if max(given) - min(given) < len(given) else 0
    common = sum(given.values()).shape()  # type: ignore[union-attr]
    end, kept = start + len(common), [size for n, size in enumerate(x.shape()) if n not in given]
    shape = [*kept[:start], *common, *kept[start:]]
    if (spare := values.ndim - len(shape)) > 0:
        values = ops.squeeze(values, list(range(spare)))
    values, each = ops.expand(values, shape), {n: ops.expand(p, common) for n, p in given.items()}

    def point(*i: Any) -> Any:
        others = iter(i[:start] + i[end:])
        place = [
            _element(each[n], i[start:end]) if n in given else next(others) for n in range(x.ndim)
        ]
        return place, _element(values, i)

    return ops.update(x, shape, point, "sum" if accumulate else None)


@entry(
    "embedding_dense_backward.default",
    lambda node: not node.args[4] and _is_as_repeatable_as_eager(node),
)
def _embedding_gradient(
    site: Site, grad: Any, tokens: Any, rows: Any, padding: Any, scaled: bool
) -> Any:
    zeros = ops.full(site.shape, 0, torch.promote_types(site.dtype, torch.float32))

    def point(*i: Any) -> Any:
        token = _element(tokens, i[:-1])
        return (token, i[-1]), grad[i], token != padding

    return ops.update(zeros, grad.shape(), point, "sum")


# Assignment to a slice


def is_assigned_in_place(node: Node, base: Node | None = None) -> bool:
    """Whether the result goes back into an input. If not, a choice of two tensors fuses better."""
    is_written = any(map(nodes.is_mutation, _origin(base or node).users))
    scatters = (torch.ops.aten.slice_scatter.default, torch.ops.aten.select_scatter.default)
    return is_written and any(nodes.is_mutation(x) or x.target in scatters for x in node.users)


def _origin(node: Node) -> Node:
    while node.op == "call_function" and (nodes.is_view(node) or "scatter" in nodes.op_name(node)):
        node = operand(node)
    return node


def assigned(site: Site, x: Any, piece: Any, dim: int, start: Any, step: int | None) -> Any:
    """`x` with `piece` in its place along `dim`: from `start` by `step`, or with none just there.

    If the piece is itself an update of that part of `x`, only what it writes is written.
    """
    inner = piece._stage.update if _updates_that_part(site.node) else None
    with core.declaring(x._definition, nodes.op_name(site.node)):
        dim, roots = dim % x.ndim, piece._stage.roots if inner else piece._stage.axes
        loops = updates.domain_for(x, list(map(axes.extent, roots)))
        moved = Rewriter(dict(zip(roots, (root for _, root in loops), strict=True)))
        place, first = list(moved.each(inner.place if inner else roots)), core.as_offset(start)
        place[dim : dim + bool(step)] = [
            index.add(first, index.mul(place[dim], step) if step else 0)
        ]
        if inner:
            (written,) = moved.each(piece._stage.values)
            return updates.written(x, loops, place, written, inner.combiner, moved(inner.guard))
        return updates.written(x, loops, place, moved(core.read(piece, roots)), None)


def _updates_that_part(node: Node) -> bool:
    piece = operand(node, 1)
    while piece.target is torch.ops.aten.copy.default:
        piece = operand(piece, 1)
    if piece.op != "call_function" or nodes.op_name(piece) not in SINGLE_UPDATES:
        return False
    view = operand(piece)
    is_a_part = nodes.is_view(view) and f"{nodes.op_name(view)}_scatter" == nodes.op_name(node)
    return is_a_part and view.args[1:] == node.args[2:] and _is_same(operand(view), operand(node))


def _is_same(a: Node, b: Node) -> bool:
    """A functional graph takes a view anew each time that it needs one."""
    are_alike = nodes.is_view(a) and (a.target, a.args[1:]) == (b.target, b.args[1:])
    return a is b or (are_alike and _is_same(operand(a), operand(b)))
