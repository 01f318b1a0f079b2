"""Readies the scores of attention, and all that is made of them, never to be stored.

Backward makes them again from the queries, the keys and each row's statistics. Its one sum over
them, that of the weights times their gradient, equals the sum of the result times its gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import inf

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fuser_dsl.pytorch import aliasing, nodes, products, table
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.products import elements
from fuser_dsl.pytorch.rewrites import RESHAPES, call, replace, same, size_of

aten = torch.ops.aten

_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_ALIASES = (aten.expand.default, aten.detach.default, aten.alias.default)
_SAME_VALUES = (*RESHAPES, *_CASTS, *_ALIASES, aten.clone.default)
_DEEPEST_MASK = 16  # ops


def recompute(joint: Graph, outputs: int) -> None:
    """Tells the partitioner what to save. The first of the graph's `outputs` are forward's."""
    returned = [x for x in nodes.results(joint)[:outputs] if isinstance(x, Node)]
    forward_pass = _ancestors(*returned) | {*returned}
    for product, large, later in [x for x in _chains(joint) if products.is_recomputed(x[0])]:
        users = {x for node in large for x in node.users} - forward_pass
        sums = [x for x in sorted(users) if x.target is aten.sum.dim_IntList]
        weighted = [x for x in later if _through_copies(operand(x)) in large]
        if not any(_sum_over_features(x, y) for x in sums for y in weighted if y < x):
            continue
        forward = _ancestors(weighted[0], within=large) | {product}
        for node in forward:
            for given in node.all_input_nodes:
                if given not in large and not forward.isdisjoint(_ancestors(given, steps=3)):
                    given.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for node in forward.union(*map(_from_positions, forward)):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    joint.eliminate_dead_code()


def own_masks(graph: Graph) -> None:
    """Layers may share a mask that is made from positions alone. Each makes its own instead."""
    for _, large, _ in list(_chains(graph)):
        copies: dict[Node, Node] = {}
        for node in sorted(large):
            with graph.inserting_before(node):
                for shared in sorted(_from_positions(node) - copies.keys()):
                    copies[shared] = graph.node_copy(shared, lambda x: copies.get(x, x))  # noqa: B023
            for given in copies.keys() & node.all_input_nodes:
                node.replace_input_with(given, copies[given])
        graph.eliminate_dead_code()


def _chains(graph: Graph) -> Iterator[tuple[Node, set[Node], list[Node]]]:
    """Each product of scores, all of its size that comes of it, and the products of those."""
    for product in (x for x in graph.nodes if products.is_product(x) and products.joins_chain(x)):
        large, pending, size = {product}, [product], elements(product)
        while pending:
            users = (x for x in pending.pop().users if x not in large and table.covers(x))
            pending += (
                found := [x for x in users if elements(x) == size and not nodes.is_random(x)]
            )
            large.update(found)
        rest = sorted(
            {x for node in large for x in node.users if x not in large and not nodes.is_size(x)}
        )
        later = list(filter(products.is_product, rest))
        others = (x for x in rest if x not in later)
        if later and all(table.covers(x) and elements(x) < size for x in others):
            yield product, large, later


def _sum_over_features(total: Node, result: Node) -> bool:
    """Rewrites `total`, if it sums the weights of `result` times their gradient."""
    terms, last = operand(total), value(total).ndim - 1
    if terms.target is not aten.mul.Tensor or total.args[1:] not in (([-1], True), ([last], True)):
        return False
    sides = {_through_copies(x) for x in terms.all_input_nodes}
    gradient = next(filter(products.is_product, sides), None)
    if gradient is None or sides != {gradient, _through_copies(operand(result))}:
        return False
    are_plain = aten.addmm.default not in (gradient.target, result.target)
    is_along_keys = same(value(terms).shape[-1:], value(gradient).shape[-1:])
    if not (
        are_plain and is_along_keys and _is_transpose(operand(gradient, 1), operand(result, 1))
    ):
        return False
    graph, wide = total.graph, value(total).dtype
    result.meta[aliasing.UNSAVED] = True
    with graph.inserting_before(total):
        pair = (
            call(graph, aten._to_copy.default, x, dtype=wide) for x in (operand(gradient), result)
        )
        short = call(graph, aten.sum.dim_IntList, call(graph, aten.mul.Tensor, *pair), [-1], True)
        shape = [size_of(terms, axis) for axis in range(last)]
        replace(total, call(graph, aten.view.default, short, [*shape, 1]))
    return True


def _is_transpose(a: Node, b: Node) -> bool:
    places = ((*x.shape, *x.stride(), x.storage_offset()) for x in (value(a), value(b).mT))
    return nodes.storage(a) is nodes.storage(b) and same(*places)


def _through_copies(node: Node) -> Node:
    return _through_copies(operand(node)) if node.target in _SAME_VALUES else node


def _ancestors(*ends: Node, within: set[Node] | None = None, steps: float = inf) -> set[Node]:
    found, front = set[Node](), set(ends)
    while front and (steps := steps - 1) >= 0:
        inputs = {x for y in front for x in y.all_input_nodes} - found
        found |= (front := inputs if within is None else inputs & within)
    return found


def _from_positions(node: Node) -> set[Node]:
    """The tensors before `node` that come from no input."""

    @cache
    def made(x: Node, depth: int = 0) -> frozenset[Node] | None:
        if not nodes.tensors(x):
            return frozenset()
        if not table.covers(x) or nodes.is_random(x) or depth > _DEEPEST_MASK:
            return None
        parts = [made(given, depth + 1) for given in x.all_input_nodes]
        return None if None in parts else frozenset([x]).union(*filter(None, parts))

    return set().union(*filter(None, map(made, node.all_input_nodes)))
