"""Has the backward pass make the scores again, from the factors and each row's statistics.

A kernel can do that a tile at a time only if it needs no sum over a whole row of them. Those that
come from a softmax either cancel, or equal a sum over the result times its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fuser_dsl.pytorch import aliasing, nodes, products
from fuser_dsl.pytorch.attention import learned
from fuser_dsl.pytorch.attention.fingerprints import ZERO, Fingerprint, Fingerprints
from fuser_dsl.pytorch.attention.scores import (
    PERMUTES,
    SAME_ORDER,
    Scores,
    from_positions,
    is_along_keys,
    is_for_rows,
    is_projection,
    is_same_memory,
)
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.rewrites import call, replace, same, shape_of

aten = torch.ops.aten

_DIVISORS: dict[object, int] = {aten.div.Tensor: 1, aten.reciprocal.default: 0}
_MOVES = (*SAME_ORDER, *PERMUTES, aten.expand.default, aten.clone.default)


class Backward:
    """The nodes of a joint graph that none of its first `outputs` needs."""

    def __init__(self, joint: Graph, outputs: int) -> None:
        returned = nodes.results(joint)[:outputs]
        self._forward = nodes.ancestors(x for x in returned if isinstance(x, Node))
        self._results: set[Node] = set()  # of scores that are remade, which may feed a projection

    def __contains__(self, node: object) -> bool:
        return node not in self._forward

    def remakes(self, product: Node) -> bool:
        if product in self or product in self._results:
            return False
        return products.is_recomputed(product) and not is_projection(product)

    def drop_cancelled(self, scores: Scores) -> bool:
        """A softmax that is written out has a gradient through its maximum, which comes to zero."""
        prints = Fingerprints(scores)
        mine = (x for x in scores.statistics if x in self and isinstance(value(x), torch.Tensor))
        zeros = {x for x in mine if prints(x) == ZERO}
        adds = (x for x in scores.large if zeros and x in self and x.target is aten.add.Tensor)
        for total in sorted(adds):
            terms = [x for x in total.args if prints.broadcast(x, total) != ZERO]
            if len(terms) == 1 and not total.kwargs and _is_like(terms[0], total):
                total.replace_all_uses_with(operand(total, total.args.index(terms[0])))
        for zero in zeros:
            shaped = (x for x in sorted(scores.statistics) if x not in self and _is_like(x, zero))
            if like := next(shaped, None):
                with zero.graph.inserting_before(zero):
                    zero.replace_all_uses_with(call(zero.graph, aten.zeros_like.default, like))
        return bool(zeros)

    def recompute(self, scores: Scores) -> bool:
        """Tells the partitioner what to save."""
        results = [x for x in scores.later if x not in self and operand(x) in scores.large]
        others = [x for x in scores.readers if x in self and x not in scores.later]
        others = [x for x in others if not learned.sum_lines_first(x, scores)]
        is_local = bool(results) and not others and scores.product.target is aten.bmm.default
        shortened = [x for x in others if any(_sum_over_features(x, y, scores) for y in results)]
        if not (is_local or shortened):
            return False
        for node in {x for y in scores.large for x in y.all_input_nodes} - scores.large:
            if node in scores.statistics and node not in self:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            elif node in self and is_for_rows(node, scores.product):
                node.meta[nodes.STORED] = True
        large = (scores.large | scores.patterns) & self._forward
        for node in large.union(*map(from_positions, large)):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        for factor in (*scores.product.all_input_nodes, *(operand(x, -1) for x in results)):
            _save_uncopied(factor)
        self._results.update(results)
        return True


def _save_uncopied(factor: Node) -> None:
    """The graph copies a factor to make its batch flat. Both passes can read it as it was."""
    moves, source = [], factor
    while source.target in _MOVES:
        moves.append(source)
        source = operand(source)
    if any(x.target is aten.clone.default for x in moves):
        source.meta[nodes.STORED] = True
        for move in moves:
            move.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _is_like(x: object, other: Node) -> bool:
    a, b = value(x), value(other)
    is_tensor = isinstance(a, torch.Tensor) and a.dtype is b.dtype
    return is_tensor and same((*a.shape, *a.stride()), (*b.shape, *b.stride()))


def _sum_over_features(total: Node, result: Node, scores: Scores) -> bool:
    """Rewrites `total`, if it sums the weights of `result` times their gradient."""
    if not is_along_keys(total, aten.sum.dim_IntList) or total < result:
        return False
    graph, prints, terms = total.graph, Fingerprints(scores), operand(total)
    gradient = gradient_of_weights(result, before=total)
    if gradient is None or not same(value(terms).shape[-1:], value(gradient).shape[-1:]):
        return False
    plain = prints.total(prints(operand(result)) * prints(gradient), terms)
    ways = _multiples(plain, total, scores, prints)
    if (finish := next((way for found, way in ways if found == prints(total)), None)) is None:
        return False
    result.meta[aliasing.UNSAVED] = True
    add, wide = partial(call, graph), torch.promote_types(value(total).dtype, torch.float32)
    with graph.inserting_before(total):
        pair = (add(aten._to_copy.default, x, dtype=wide) for x in (operand(gradient), result))
        short = add(aten.sum.dim_IntList, add(aten.mul.Tensor, *pair), [-1], True)
        shape = [*shape_of(terms)[:-1], 1][: value(total).ndim]
        found = finish(add(aten.view.default, short, shape))
        replace(total, add(aten._to_copy.default, found, dtype=value(total).dtype))
    return True


def gradient_of_weights(result: Node, before: Node) -> Node | None:
    """The product of the gradient of `result` with its values, transposed."""
    values = operand(result, -1)
    users = filter(products.is_product, nodes.readers(nodes.views(nodes.storage(values))))
    plain = (x for x in users if result < x < before and len(x.args) == len(result.args) == 2)
    return max((x for x in plain if is_same_memory(operand(x, 1), values, True)), default=None)


def _multiples(
    plain: Fingerprint, total: Node, scores: Scores, prints: Fingerprints
) -> Iterator[tuple[Fingerprint, Callable[[Node], Node]]]:
    """What `total` is, if the softmax is written out. Each comes with the way to make it."""
    add = partial(call, total.graph)

    def over(divisor: Node, x: Node) -> Node:
        return add(aten.neg.default, add(aten.div.Tensor, x, divisor))

    yield plain, lambda x: x
    yield ZERO - plain, partial(add, aten.neg.default)
    divisions = (x for x in scores.large | scores.statistics if x.target in _DIVISORS and x < total)
    divisors = scores.statistics.intersection(x.args[_DIVISORS[x.target]] for x in divisions)
    for divisor in sorted(divisors):
        if same(value(divisor).shape, value(total).shape) and prints(divisor) != ZERO:
            yield plain * prints(divisor), partial(add, aten.mul.Tensor, divisor)
            yield ZERO - plain / prints(divisor), partial(over, divisor)
