"""Entries for ops that tile, shift, reflect or cut into patches, and for their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.entries import Site, covers, entry, has_fixed_options, is_dense
from fuser_dsl.pytorch.table.windows import (
    Line,
    Sliding,
    along,
    clamped,
    each_axis,
    fold,
    known,
    only_if,
    tapped,
    wide,
)


@entry("repeat.default")
def _repeat(site: Site, x: Any, counts: Sequence[Any]) -> Any:
    sizes = x.shape()

    def element(*i: Any) -> Any:
        return x[tuple(map(ops.remainder, i[len(i) - x.ndim :], sizes))]

    return ops.compute(site.shape, element)


@entry("roll.default")
def _roll(site: Site, x: Any, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Any:
    def shifted(shift: Any, size: Any, line: Line, i: Any) -> Any:
        return line((i - shift) % size)

    rolled = x if dims and x.ndim else ops.reshape(x, [prod(x.shape())])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.size(dim)
        rolled = along(rolled, dim, size, partial(shifted, shift, size))
    return rolled if dims and x.ndim else ops.reshape(rolled, site.shape)


def _regrouped(site: Site, x: Any, kept: int, sizes: Sequence[Any], order: Sequence[int]) -> Any:
    """The axes of `x` after the first `kept`, cut into `sizes` and joined again in that order."""
    cut = ops.reshape(x, [*x.shape()[:kept], *sizes])
    return ops.reshape(ops.permute(cut, [*range(kept), *(kept + n for n in order)]), site.shape)


@entry("pixel_shuffle.default")
def _pixel_shuffle(site: Site, x: Any, factor: int) -> Any:
    sizes = site.shape[-3], factor, factor, *x.shape()[-2:]
    return _regrouped(site, x, x.ndim - 3, sizes, (0, 3, 1, 4, 2))


@entry("pixel_unshuffle.default")
def _pixel_unshuffle(site: Site, x: Any, factor: int) -> Any:
    sizes = x.size(-3), site.shape[-2], factor, site.shape[-1], factor
    return _regrouped(site, x, x.ndim - 3, sizes, (0, 2, 4, 1, 3))


@entry("channel_shuffle.default")
def _channel_shuffle(site: Site, x: Any, groups: Any) -> Any:
    sizes = groups, x.size(1) // groups, *x.shape()[2:]
    return _regrouped(site, x, 1, sizes, (1, 0, *range(2, x.ndim)))


# Padding


def _widths(x: Any, widths: Sequence[Any]) -> list[tuple[int, Any, Any]]:
    """Each axis that is padded, with its widths before and after."""
    pairs = enumerate(zip(widths[::2], widths[1::2], strict=True))
    return [(x.ndim - 1 - n, *pair) for n, pair in pairs if list(map(known, pair)) != [0, 0]]


@entry("reflection_pad1d.default reflection_pad2d.default reflection_pad3d.default")
@entry("replication_pad1d.default replication_pad2d.default replication_pad3d.default")
def _pad(site: Site, x: Any, widths: Sequence[Any]) -> Any:
    reflects = nodes.op_name(site.node).startswith("reflection")
    extended = (ops.mirror_edge if reflects else ops.repeat_edge)(x)
    befores = {axis: before for axis, before, _ in _widths(x, widths)}
    return ops.compute(
        site.shape, lambda *i: extended[tuple(at - befores.get(n, 0) for n, at in enumerate(i))]
    )


def _unreflected(before: Any, after: Any, last: Any, grad: Line, i: Any) -> Any:
    left = only_if([i > 0, i <= before], grad(before - i))
    return (
        grad(before + i)
        + left
        + only_if([i < last, i >= last - after], grad(before + 2 * last - i))
    )


def _unreplicated(before: Any, after: Any, last: Any, grad: Line, i: Any) -> Any:
    def margin(edge: Any, start: Any, width: Any) -> Any:
        total = fold("sum", [ops.maximum(width, 1)], lambda k: grad(start + k[0]))
        return only_if([i == edge, width > 0], total)

    return grad(before + i) + margin(0, 0, before) + margin(last, before + last + 1, after)


@entry("reflection_pad1d_backward.default reflection_pad2d_backward.default")
@entry("replication_pad1d_backward.default replication_pad2d_backward.default")
@entry("reflection_pad3d_backward.default replication_pad3d_backward.default")
def _pad_backward(site: Site, grad: Any, x: Any, widths: Sequence[Any]) -> Any:
    folded = _unreflected if nodes.op_name(site.node).startswith("reflection") else _unreplicated
    for axis, before, after in _widths(x, widths):
        size = x.size(axis)
        element = partial(folded, before, after, size - 1)
        grad = along(wide(grad), axis, size, element, ops.constant_edge)
    return grad


# Patches


def _patches(sizes: Sequence[Any], *options: Any) -> list[Sliding]:
    def axis(size: Any, length: int, dilation: int, padding: int, stride: int) -> Sliding:
        count = (size + 2 * padding - dilation * (length - 1) - 1) // stride + 1
        return Sliding(size, count, length, stride, padding, dilation)

    return list(map(axis, sizes, *(each_axis(option, 2) for option in options)))


@entry("im2col.default")
def _image_to_columns(site: Site, x: Any, *options: Any) -> Any:
    axes, extended = _patches(x.shape()[-2:], *options), ops.constant_edge(x)

    def element(*i: Any) -> Any:
        taps = map(Sliding.element, axes, i[-2:], i[-4:-2])
        return extended[(*i[:-4], *(tap.position for tap in taps))]

    shape = [*x.shape()[:-2], *(axis.length for axis in axes), *(axis.count for axis in axes)]
    return ops.reshape(ops.compute(shape, element), site.shape)


@entry("col2im.default", lambda node: has_fixed_options(*node.args[2:]))
def _columns_to_image(site: Site, columns: Any, sizes: Any, *options: Any) -> Any:
    axes = _patches(site.shape[-2:], *options)
    shape = [*site.shape[:-2], *(axis.length for axis in axes), *(axis.count for axis in axes)]
    patches = ops.reshape(columns, shape)

    def element(*i: Any) -> Any:
        def term(point: Sequence[Any]) -> Any:
            places, windows = (
                map(f, axes, i[-2:], point) for f in (Sliding.place, Sliding.covering)
            )
            return tapped(patches, (*i[:-2], *places), windows)

        return fold("sum", [axis.overlap for axis in axes], term)

    return ops.compute(site.shape, element)


def _unfolds_an_axis(node: Node) -> bool:
    return bool(value(node).ndim and value(operand(node)).ndim)


@entry("unfold.default", _unfolds_an_axis)
def _unfold(site: Site, x: Any, dim: int, size: int, step: int) -> Any:
    axis = dim % x.ndim
    return ops.compute(
        site.shape, lambda *i: x[(*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1])]
    )


@entry("unfold_backward.default", _unfolds_an_axis)
def _unfold_backward(site: Site, grad: Any, shape: Any, dim: int, size: int, step: int) -> Any:
    axis, extended = dim % len(shape), ops.constant_edge(grad)
    windows = Sliding(site.shape[axis], grad.size(axis), size, step, 0)

    def element(*i: Any) -> Any:
        def term(point: Sequence[Any]) -> Any:
            window, place = windows.covering(i[axis], *point), windows.place(i[axis], *point)
            return wide(extended[(*i[:axis], window.position, *i[axis + 1 :], place)])

        return fold("sum", [windows.overlap], term)

    return ops.compute(site.shape, element)


# Diagonals and strides


@entry("diagonal.default")
def _diagonal(site: Site, x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    starts = {dim1 % x.ndim: max(-offset, 0), dim2 % x.ndim: max(offset, 0)}

    def element(*i: Any) -> Any:
        others = iter(i)
        return x[tuple(i[-1] + starts[n] if n in starts else next(others) for n in range(x.ndim))]

    return ops.compute(site.shape, element)


def _on_diagonal(site: Site, values: Any, rest: Any, offset: int, dim1: int, dim2: int) -> Any:
    rank, extended = len(site.shape), ops.constant_edge(ops.cast(values, site.dtype))

    def element(*i: Any) -> Any:
        others = (at for n, at in enumerate(i) if n not in (dim1 % rank, dim2 % rank))
        here = extended[(*others, i[dim1] if offset >= 0 else i[dim2])]
        return ops.where(i[dim2] - i[dim1] == offset, here, False if rest is None else rest[i])

    return ops.compute(site.shape, element)


@entry("diag_embed.default")
def _embedded(site: Site, x: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    return _on_diagonal(site, x, None, offset, dim1, dim2)


@entry("diagonal_backward.default")
def _diagonal_backward(site: Site, grad: Any, shape: Any, *diagonal: int) -> Any:
    return _on_diagonal(site, grad, None, *diagonal)


@entry("diagonal_scatter.default")
def _diagonal_scatter(
    site: Site, x: Any, values: Any, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    return _on_diagonal(site, values, x, offset, dim1, dim2)


def _restrides_our_own(node: Node) -> bool:
    """Whether the operand is all of its memory. Any other is there already, for PyTorch to view."""
    source = operand(node)
    is_new = nodes.storage(source) is source and covers(source)
    return is_new and is_dense(source)


@entry("as_strided.default", _restrides_our_own)
def _as_strided(site: Site, x: Any, shape: Any, strides: Sequence[Any], offset: Any = None) -> Any:
    ordered = ops.permute(x, nodes.memory_order(value(operand(site.node)))) if x.ndim > 1 else x
    memory = ops.reshape(ordered, [prod(x.shape())])

    def element(*i: Any) -> Any:
        address = reduce(ops.add, map(ops.mul, i, strides), 0 if offset is None else offset)
        return memory[clamped(address, memory.size(0))]

    return ops.compute(site.shape, element)


def _replaces_all(node: Node) -> bool:
    """Whether the window is all of the operand's memory, as in the gradient of a relabelling."""
    given: Any = map_arg(node.args, value)
    x, _, shape, strides, *offset = given
    is_whole = statically_known_true(x.storage_offset() == 0) and is_dense(operand(node))
    if not is_whole or any(n is not None and not statically_known_true(n == 0) for n in offset):
        return False
    step = 1
    for axis in _slowest_first(strides)[::-1]:
        if not statically_known_true((shape[axis] == 1) | (strides[axis] == step)):
            return False
        step *= shape[axis]
    return statically_known_true(x.numel() == step)


def _slowest_first(strides: Any) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -nodes.example(value(strides[axis])))


@entry("as_strided_scatter.default", _replaces_all)
def _as_strided_scatter(site: Site, x: Any, values: Any, *window: Any) -> Any:
    order = nodes.memory_order(value(operand(site.node)))
    memory = ops.permute(values, _slowest_first(site.node.args[3])) if values.ndim > 1 else values
    ordered = ops.reshape(memory, [x.size(axis) for axis in order])
    return ops.permute(ordered, list(map(order.index, range(x.ndim)))) if x.ndim > 1 else ordered
