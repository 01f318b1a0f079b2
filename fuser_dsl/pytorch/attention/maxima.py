"""Takes all the exponentials of a row against one maximum, so that they can be summed online.

For any shift f, as by a sink's maximum or by a logsumexp, and with m = max(s):

    max(f(s)) = f(m),  exp(f(s)) = exp(s - m) * exp(f(m))
"""

from __future__ import annotations

from functools import partial
from math import inf

import torch
from torch.fx import Node

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.attention.scores import (
    PERMUTES,
    SAME_ORDER,
    Scores,
    is_along_keys,
    maxima_of,
    original,
)
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.rewrites import CASTS, call

aten = torch.ops.aten

_LINEAR = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    *(aten.clone.default, aten.expand.default, *CASTS, *SAME_ORDER, *PERMUTES),
)


def share(scores: Scores) -> bool:
    """Unless it is a plain softmax already, or there are maxima of different things."""
    peaks = [x for x in scores.readers if maxima_of(x)]
    powers = sorted(x for x in scores.large if x.target is aten.exp.default)
    paths = {x: _shifts(operand(x), scores) for x in (*peaks, *powers)}
    if len(cores := {paths[x][0] for x in peaks}) != 1:
        return False
    core = cores.pop()
    powers = [x for x in powers if paths[x][0] is core and _subtrahends(paths[x])]
    is_plain = len(peaks) == len(powers) == 1 and _is_against(paths[powers[0]], maxima_of(peaks[0]))
    if is_plain or not powers or not _is_linear_in(powers, scores):
        return False
    row = _Row(core)
    for node in sorted([*peaks, *powers]):
        with node.graph.inserting_before(node):
            if node in peaks:
                row.replace_maximum(node, paths[node])
            else:
                sums = (x for x in scores.readers if is_along_keys(x, aten.sum.dim_IntList))
                own = [x for x in sums if _unwidened(operand(x)) is node]
                row.replace_power(node, paths[node], own)
    return True


def _is_linear_in(powers: list[Node], scores: Scores) -> bool:
    """If so, an exponential that overflows spoils its row however it is computed."""
    after = nodes.descendants(powers, lambda x, _: x in scores.large)
    is_divisor = any(x.target is aten.div.Tensor and x.args[1] in after for x in after)
    return not is_divisor and all(x.target in _LINEAR for x in after.difference(powers))


def _is_widening(node: Node) -> bool:
    if node.target not in CASTS or not value(node).dtype.is_floating_point:
        return False
    before, after = value(operand(node)).dtype, value(node).dtype
    return min(before.itemsize, after.itemsize) > 1 and torch.promote_types(before, after) is after


def _unwidened(node: Node) -> Node:
    return _unwidened(operand(node)) if _is_widening(node) else node


def _shifts(node: Node, scores: Scores) -> list[Node]:
    """The way to `node` from the scores that it shifts by statistics. They come first."""
    if node.target is aten.sub.Tensor and not node.kwargs and node.args[0] in scores.large:
        is_step = _is_statistic(node.args[1], scores)
    else:
        is_step = _is_widening(node)
    return [*_shifts(operand(node), scores), node] if is_step else [node]


def _is_statistic(x: object, scores: Scores) -> bool:
    return x in scores.statistics and value(x).shape[-1:] == (1,)


def _subtrahends(path: list[Node]) -> list[Node]:
    return [operand(x, 1) for x in path[1:] if x.target is aten.sub.Tensor]


def _is_against(path: list[Node], maxima: list[Node]) -> bool:
    """Whether it subtracts just that maximum, and in full precision."""
    first, *others = _subtrahends(path)
    is_wide = value(next(x for x in path[1:] if first in x.args)).dtype.itemsize >= 4
    return not others and is_wide and original(first, value(path[0]).dtype) in maxima


class _Row:
    """The plain softmax of `core`, from which all else follows."""

    def __init__(self, core: Node) -> None:
        self._add = add = partial(call, core.graph)
        self._wide = torch.promote_types(value(core).dtype, torch.float32)
        with core.graph.inserting_before(core.next):
            scores = self._cast(core, self._wide)
            self._peak = add(aten.amax.default, scores, [-1], True)
            self._powers = add(aten.exp.default, add(aten.sub.Tensor, scores, self._peak))
            self._total = add(aten.sum.dim_IntList, self._powers, [-1], True)

    def replace_maximum(self, node: Node, path: list[Node]) -> None:
        for old in maxima_of(node):
            self._replace_statistic(old, self._at_peak(path))

    def replace_power(self, node: Node, path: list[Node], sums: list[Node]) -> None:
        """A row with an infinite maximum has no softmax, but a finite shift may give it a sum."""
        add, powers, total = self._add, self._powers, self._total
        if not _is_against(path, [self._peak]):
            factor = add(aten.exp.default, self._cast(self._at_peak(path), self._wide))
            is_endless = add(aten.eq.Scalar, add(aten.abs.default, self._peak), inf)
            powers, total = (
                add(aten.mul.Tensor, self._unless(is_endless, instead, x), factor)
                for x, instead in ((powers, 0), (total, 1))
            )
        for old in sums:
            self._replace_statistic(old, total)
        node.replace_all_uses_with(self._cast(powers, value(node).dtype))

    def _unless(self, test: Node, instead: float, x: Node) -> Node:
        return self._add(aten.where.self, test, self._add(aten.new_full.default, x, [], instead), x)

    def _at_peak(self, path: list[Node]) -> Node:
        found = self._cast(self._peak, value(path[0]).dtype)
        for step in path[1:]:
            found = self._add(step.target, found, *step.args[1:], **step.kwargs)
        return found

    def _replace_statistic(self, old: Node, new: Node) -> None:
        if value(old).ndim < value(new).ndim:
            new = self._add(aten.squeeze.dim, new, -1)
        old.replace_all_uses_with(self._cast(new, value(old).dtype))

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value(x).dtype is dtype else self._add(aten._to_copy.default, x, dtype=dtype)
