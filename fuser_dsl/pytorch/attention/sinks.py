"""Takes apart scores that were given further columns, as attention sinks are.

    f(cat(s, z)) = cat(f(s), f(z)),  sum(cat(s, z)) = sum(s) + z,  cat(s, z)[:-1] = s

What is left has the shape of the product, and a few more statistics for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.attention.scores import Scores, is_along_keys, maxima_of
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.products import elements
from fuser_dsl.pytorch.rewrites import call, is_elementwise, is_returned, same, shape_of
from fuser_dsl.pytorch.sizes import plain

aten = torch.ops.aten

_MOST_SINKS = 4


def split(scores: Scores) -> bool:
    """Unless something needs all the columns together."""
    wide = sorted(x for x in scores.large if elements(x) > elements(scores.product))
    widths = _widths(wide[0]) if wide else []
    if sum(same([x], [1]) for x in widths) != len(widths) - 1 or len(widths) > _MOST_SINKS + 1:
        return False
    readers = sorted(nodes.readers({*wide}))
    known = (_combiner(x) or _sliced(x, widths) is not None for x in readers)
    if not all(map(is_elementwise, wide[1:])) or not all(known):
        return False
    add = partial(call, wide[0].graph)

    @cache
    def part(x: Node, n: int) -> Node:
        if not nodes.tensors(x) or not same(value(x).shape[-1:], value(wide[0]).shape[-1:]):
            return x
        if same(_widths(x), widths):
            return _piece(x, n, operand(scores.product, -2))
        if is_elementwise(x):
            return add(x.target, *map_arg(x.args, lambda y: part(y, n)), **x.kwargs)
        before, after = n, len(widths) - 1 - n  # the sinks are counted from the nearer end
        start = before if same(widths[:n], [1] * before) else -after - 1
        end = -after or None if same(widths[n + 1 :], [1] * after) else before + 1
        return add(aten.slice.Tensor, x, -1, start, end)

    for reader in readers:
        with reader.graph.inserting_before(reader):
            if (n := _sliced(reader, widths)) is not None:
                reader.replace_all_uses_with(part(operand(reader), n))
            else:
                _reduce(reader, [part(operand(reader), n) for n in range(len(widths))])
    return True


def _pieces(node: Node) -> list[Any]:
    """What it joins along the last axis: tensors, and a number for each column of padding."""
    args: Any = node.args
    if node.target is aten.cat.default and args[1:] in ((-1,), (value(node).ndim - 1,)):
        return list(args[0]) if all(value(x).ndim > 1 for x in args[0]) else []
    if node.target is aten.constant_pad_nd.default and len(args[1]) == 2:
        before, after = (plain(value(x)) for x in args[1])
        if all(isinstance(x, int) and 0 <= x <= _MOST_SINKS for x in (before, after)):
            filler = args[2:] or [0]
            return [*filler * before, args[0], *filler * after]
    return []


def _widths(node: Node) -> list[Any]:
    return [plain(value(x).shape[-1]) if nodes.tensors(x) else 1 for x in _pieces(node)]


def _piece(node: Node, n: int, queries: Node) -> Node:
    """Padding is made like the `queries`, so that it does not count as reading the scores."""
    piece, add, dtype = _pieces(node)[n], partial(call, node.graph), value(node).dtype
    if nodes.tensors(piece):
        return add(aten._to_copy.default, piece, dtype=dtype)
    shape = [*shape_of(operand(node))[:-1], 1]
    return add(aten.new_full.default, queries, shape, piece, dtype=dtype)


def _sliced(node: Node, widths: Sequence[Any]) -> int | None:
    """Which of the pieces it takes. The gradient of padding is negative padding."""
    args: Any = node.args
    whole, taken = value(args[0]), value(node)
    if node.target is aten.slice.Tensor and args[4:] in ((), (1,)) and not is_returned(node):
        start = (taken.storage_offset() - whole.storage_offset()) // whole.stride(-1)
    elif node.target is aten.constant_pad_nd.default and len(args[1]) == 2:
        start = -value(args[1][0])
    else:
        return None
    places = zip(accumulate(widths, initial=0), widths, strict=False)
    shapes = ((x, *whole.shape[:-1], width) for x, width in places)
    return next((n for n, x in enumerate(shapes) if same(x, (start, *taken.shape))), None)


def _combiner(node: Node) -> Any:
    """What joins the results for the pieces, if it is a reduction along them."""
    if is_along_keys(node, aten.sum.dim_IntList):
        return aten.add.Tensor if value(node).is_floating_point() and not node.kwargs else None
    return aten.maximum.default if maxima_of(node) else None


def _reduce(node: Node, parts: list[Node]) -> None:
    add, maxima = partial(call, node.graph), maxima_of(node)
    op = aten.amax.default if maxima else aten.sum.dim_IntList
    each = (x if same(value(x).shape[-1:], [1]) else add(op, x, [-1], True) for x in parts)
    whole = reduce(partial(add, _combiner(node)), each)
    for old in maxima or [node]:
        is_kept = value(old).ndim == value(whole).ndim
        old.replace_all_uses_with(whole if is_kept else add(aten.squeeze.dim, whole, -1))
