"""The gradient of what is learned within the scores, such as a temperature or a slope.

It is a sum over all the scores that share it. The kernel that has those scores can sum them along
the keys or the rows, so that sum goes first, and is stored. Autograd may begin with the batch:

    sum(c * sum(g, batch), keys) = sum(sum(c * g, keys), batch)
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.attention.scores import Scores
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.rewrites import CASTS, RESHAPES, call, replace, same

aten = torch.ops.aten

_SUMS = (aten.sum.dim_IntList, aten.sum.default)

Path = Sequence[Node]  # from a tensor of scores to a sum of them along the keys or the rows


def sum_lines_first(total: Node, scores: Scores) -> bool:
    """For a reader of the scores. Says whether it was such a gradient, and nothing else."""
    matrix = value(scores.product).shape[-2:]
    is_sum = total.target in _SUMS and same(value(operand(total)).shape[-2:], matrix)
    if not is_sum or total in nodes.ancestors(scores.large):
        return False
    paths = _paths([operand(total), total])
    for path in paths:
        _reorder(path)
    return bool(paths)


def _paths(start: Path) -> list[Path]:
    """All the ways on from there, or none if any of them does not end in such a sum."""
    *_, source, node = start
    if node.target in _SUMS and max(_summed(node), default=-3) >= -2:
        return [start]
    if not _is_linear(node, source):
        return []
    onward = [_paths([*start, user]) for user in nodes.readers({node})]
    return [path for paths in onward for path in paths] if all(onward) else []


def _summed(total: Node) -> list[int]:
    """Its axes, counted from the end."""
    rank, given = value(operand(total)).ndim, total.args[1:2]
    axes: Any = given[0] if given and given[0] else range(rank)
    return [axis % rank - rank for axis in axes]


def _is_linear(node: Node, source: Node) -> bool:
    """In that operand, with each axis staying in its place, as counted from the end."""
    if not isinstance(value(node), torch.Tensor) or not value(node).is_floating_point():
        return False
    before, after = value(source).shape, value(node).shape
    if node.target in _SUMS:
        return len(before) == len(after)
    if node.target in RESHAPES:
        return same((1,) * (len(before) - len(after)) + after, before)
    others = [x for x in node.args if x is not source]
    if len(others) != len(node.args) - 1 or not same(before, after):
        return False
    if node.target is aten.where.self:
        return nodes.is_scalar_zero(others[-1])
    is_dividend = node.target is aten.div.Tensor and node.args[0] is source
    return is_dividend or node.target in (aten.neg.default, aten.mul.Tensor, *CASTS)


def _reorder(path: Path) -> None:
    first, last = path[0], path[-1]
    add, wide = partial(call, last.graph), torch.promote_types(value(first).dtype, torch.float32)
    axes = sorted({axis for x in path[1:] if x.target in _SUMS for axis in _summed(x)})
    with last.graph.inserting_before(last):
        terms = add(aten._to_copy.default, first, dtype=wide)
        for source, step in pairwise(path):
            if step.target not in (*_SUMS, *RESHAPES, *CASTS):
                terms = add(step.target, *(terms if x is source else x for x in step.args))
        total = add(aten.sum.dim_IntList, terms, axes[-1:], True)
        total.meta[nodes.STORED] = True
        if others := axes[:-1]:
            total = add(aten.sum.dim_IntList, total, others, True)
        if value(last).ndim < value(operand(last)).ndim:
            total = add(aten.squeeze.dims, total, _summed(last))
        total = add(aten.squeeze.dims, total, [*range(value(total).ndim - value(last).ndim)])
        replace(last, add(aten._to_copy.default, total, dtype=value(last).dtype))
