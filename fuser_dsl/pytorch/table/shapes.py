"""Entries for views, and for other ways to move elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table import updates
from fuser_dsl.pytorch.table.entries import Site, covers, entry
from fuser_dsl.pytorch.table.windows import clamped

# Each element of a cat chooses among all pieces, so many pieces must make a small whole.
_FEW_PIECES, _MOST_PIECES, _MOST_CHOICES = 8, 256, 2**25

# Views


@entry("view.default _unsafe_view.default reshape.default")
def _reshape(site: Site, x: Any, shape: Any) -> Any:
    return ops.reshape(x, site.shape)


@entry("expand")
def _expand(site: Site, x: Any, *shape: Any, **options: Any) -> Any:
    return ops.expand(x, site.shape)


@entry("unsqueeze")
def _unsqueeze(site: Site, x: Any, dim: int) -> Any:
    return ops.unsqueeze(x, dim)


@entry("squeeze.default squeeze.dim squeeze.dims")
def _squeeze(site: Site, x: Any, dim: int | Sequence[int] | None = None) -> Any:
    shape = value(operand(site.node)).shape
    asked = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = [axis for axis in asked if shape and nodes.example(shape[axis]) == 1]
    return ops.squeeze(x, ones) if ones else x


@entry("permute")
def _permute(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return ops.permute(x, dims) if x.ndim > 1 else x


@entry("transpose.int t")
def _transpose(site: Site, x: Any, dim0: int = 0, dim1: int = -1) -> Any:
    return ops.transpose(x, dim0, dim1) if x.ndim > 1 else x


def _start(x: Any, dim: int, start: Any, traced: Any) -> Any:
    """Where a slice that is not empty begins."""
    if nodes.example(value(traced) or 0) >= 0:
        return 0 if start is None else start
    return ops.maximum(ops.add(x.size(dim), start), 0)


def _argument(node: Node, position: int, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else default


@entry("slice.Tensor", lambda node: isinstance(_argument(node, 4, 1), int))
def _slice(
    site: Site, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    starts, ends, steps = [0] * x.ndim, x.shape(), [1] * x.ndim
    starts[dim], steps[dim] = _start(x, dim, start, _argument(site.node, 2)), step
    ends[dim] = starts[dim] + (site.shape[dim] - 1) * step + 1
    return ops.slice(x, starts, ends, steps, manual_normalization=True)


@entry("select.int")
def _select(site: Site, x: Any, dim: int, index: Any) -> Any:
    return ops.select(x, index, dim)


# Other ways to move elements


@entry("flip")
def _flip(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return ops.flip(x, dims) if x.ndim and dims else x


@entry("tril triu")
def _triangle(site: Site, x: Any, diagonal: Any = 0) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, diagonal)


def _is_cheap_to_join(node: Node) -> bool:
    pieces, elements = len(node.all_input_nodes), nodes.example(value(node).numel())
    return pieces <= _FEW_PIECES or (pieces <= _MOST_PIECES and pieces * elements <= _MOST_CHOICES)


@entry("cat.default", _is_cheap_to_join)
def _cat(site: Site, pieces: Sequence[Any], dim: int = 0) -> Any:
    rank = value(site.node).ndim  # an empty vector may join tensors of any rank
    return ops.cat(site.promoted(*(x for x in pieces if x.ndim == rank)), dim)


@entry("constant_pad_nd")
def _pad(site: Site, x: Any, widths: Sequence[Any], value: Any = 0) -> Any:
    return ops.pad(x, widths, ops.cast(value, site.dtype))


@entry("slice_scatter", lambda node: isinstance(_argument(node, 5, 1), int))
def _slice_scatter(
    site: Site, x: Any, piece: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    before = ops.minimum(_start(x, dim, start, _argument(site.node, 3)), x.size(dim))
    if updates.is_assigned_in_place(site.node):
        return updates.assigned(site, x, ops.cast(piece, site.dtype), dim, before, step)
    if step > 1:
        return _interleaved(site, x, piece, dim % x.ndim, before, step)
    inner = [0, 0] * (x.ndim - 1 - dim % x.ndim)
    widths = [*inner, before, x.size(dim) - before - piece.size(dim)]
    inside = ops.pad(ops.full(piece.shape(), True, torch.bool), widths)
    return ops.where(inside, ops.pad(ops.cast(piece, site.dtype), widths), x)


def _interleaved(site: Site, x: Any, piece: Any, axis: int, start: Any, step: int) -> Any:
    def element(*i: Any) -> Any:
        n, rest = (i[axis] - start) // step, (i[axis] - start) % step
        is_here = (n >= 0) & (n < piece.size(axis)) & (rest < 1)
        new = ops.constant_edge(piece)[(*i[:axis], n, *i[axis + 1 :])]
        return ops.where(is_here, ops.cast(new, site.dtype), x[i])

    return ops.compute(site.shape, element)


@entry("select_scatter")
def _select_scatter(site: Site, x: Any, piece: Any, dim: int, index: Any) -> Any:
    position = _start(x, dim, index, site.node.args[3])
    if updates.is_assigned_in_place(site.node):
        return updates.assigned(site, x, ops.cast(piece, site.dtype), dim, position, None)
    here = ops.eq(ops.iota(x.size(dim)), position)
    flags = [axis != dim % x.ndim for axis in range(x.ndim)]
    return ops.where(ops.broadcast(here, flags), *site.promoted(ops.unsqueeze(piece, dim), x))


def _has_axes(node: Node) -> bool:
    return all(value(x).ndim for x in node.all_input_nodes)


@entry("gather.default index_select.default", _has_axes)
def _gather(site: Site, x: Any, dim: int, positions: Any, sparse_grad: bool = False) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, positions, dim)


@entry("embedding")
def _embedding(site: Site, table: Any, positions: Any, *gradient_options: Any) -> Any:
    return ops.embedding(positions, table)


def _has_integer_indices(node: Node) -> bool:
    given: Any = node.args[1]
    return all(value(x).dtype in (torch.int32, torch.int64) for x in given if x is not None)


@entry("index.Tensor _unsafe_index.Tensor", _has_integer_indices)
def _index(site: Site, x: Any, indices: Sequence[Any]) -> Any:
    """The indices broadcast. Their axes replace those indexed if these adjoin, or else go first."""
    given = {axis: positions for axis, positions in enumerate(indices) if positions is not None}
    if len(given) == 1:
        return x[tuple(given.get(axis, slice(None)) for axis in range(x.ndim))]
    start = min(given) if max(given) - min(given) < len(given) else 0
    end = start + max(positions.ndim for positions in given.values())
    spread = {axis: ops.expand(p, site.shape[start:end]) for axis, p in given.items()}

    def element(*i: Any) -> Any:
        def position(axis: int) -> Any:
            at, size = ops.cast(spread[axis][i[start:end]], torch.int64), x.size(axis)
            return clamped(ops.where(at < 0, at + size, at), size)

        others = iter(i[:start] + i[end:])
        return x[tuple(position(axis) if axis in given else next(others) for axis in range(x.ndim))]

    return ops.compute(site.shape, element)


torch.library.define("fuser_dsl::stored", "(Tensor x) -> Tensor")
torch.library.impl("fuser_dsl::stored", "default", torch.clone)
torch.library.register_fake("fuser_dsl::stored", torch.clone)
stored = torch.ops.fuser_dsl.stored.default


@entry("fuser_dsl.stored")
def _stored(site: Site, x: Any) -> Any:
    """A copy that a decomposition wants in memory, rather than computed again by its readers."""
    return ops.segment_set(x)


def _overwrites_an_input(node: Node) -> bool:
    """A fusion orders the write after its own reads, and cannot see any through PyTorch's views."""
    target = operand(node)
    return target.op == "placeholder" and all(map(covers, nodes.views(target) - {target}))


@entry("copy.default fill.Tensor")
@entry("copy_.default", _overwrites_an_input)
def _copy(site: Site, old: Any, new: Any, non_blocking: bool = False) -> Any:
    fits = list(map(str, value(operand(site.node, 1)).shape)) == [*map(str, value(site.node).shape)]
    return new if fits else ops.expand(new, site.shape)
