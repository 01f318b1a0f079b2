"""Finds the scores of attention in a graph: a product that feeds products, with all between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf, prod
from operator import getitem

import torch
from torch.fx import Graph, Node

from fuser_dsl.ir.math import closure
from fuser_dsl.pytorch import nodes, products, table
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.products import elements
from fuser_dsl.pytorch.rewrites import CASTS, RESHAPES, is_row_major, same, shape_of

aten = torch.ops.aten

SAME_ORDER = (
    *RESHAPES,
    *(aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
    *(aten.detach.default, aten.alias.default),
)
PERMUTES = (aten.permute.default, aten.transpose.int, aten.t.default)
_JOINS = (aten.cat.default, aten.constant_pad_nd.default)
_DEEPEST_MASK = 16  # ops


@dataclass(frozen=True)
class Scores:
    product: Node
    large: set[Node]  # it, and all that is made of it and has an element for each score
    readers: list[Node]  # of those

    @staticmethod
    def of(product: Node) -> Scores | None:
        """Nothing, if no product reads them, or if something else needs them whole."""

        def is_large(x: Node, source: Node) -> bool:
            is_as_large = elements(x) in (elements(source), elements(product))
            return table.covers(x) and (is_as_large or x.target in _JOINS)

        large = nodes.descendants([product], is_large)
        found = Scores(product, large, sorted(nodes.readers(large)))
        others = (x for x in found.readers if x not in found.later)
        are_small = all(table.covers(x) and elements(x) < elements(product) for x in others)
        return found if found.later and are_small else None

    @property
    def later(self) -> list[Node]:
        """The products that read them."""
        return list(filter(products.is_product, self.readers))

    @cached_property
    def precision(self) -> torch.dtype:
        """The coarsest type of the products. A cast to a coarser one is a part of the math."""
        dtypes: list[torch.dtype] = [value(x).dtype for x in (self.product, *self.later)]
        return max(dtypes, key=_spacing)

    @cached_property
    def patterns(self) -> set[Node]:
        """The masks and biases that are spread over rows and keys from less, and their parts."""
        matrix = prod(map(nodes.example, value(self.product).shape[-2:]))

        def parts(x: Node) -> list[Node]:
            return [y for y in x.all_input_nodes if elements(y) >= matrix]

        @cache
        def is_spread(x: Node, depth: int = 0) -> bool:
            is_plain = table.covers(x) and not nodes.is_random(x) and depth < _DEEPEST_MASK
            return is_plain and all(is_spread(y, depth + 1) for y in parts(x))

        given = (y for x in self.large - {self.product} for y in parts(x))
        return closure(filter(is_spread, given), parts)

    @cached_property
    def layer(self) -> set[Node]:
        """They, and the scores of other products that they are combined with, as in a gradient."""

        def sources(x: Node) -> list[Node]:
            inputs = () if products.is_product(x) else x.all_input_nodes
            return [y for y in inputs if elements(y) == elements(self.product)]

        each = map(Scores.of, filter(products.is_product, closure(self.large, sources)))
        return self.large.union(*(x.large for x in each if x))

    @cached_property
    def statistics(self) -> set[Node]:
        """All that is made of them and has an element for each row, as their maximum has."""

        def is_statistic(x: Node, *_: Node) -> bool:
            return table.covers(x) and is_for_rows(x, self.product)

        return nodes.descendants(filter(is_statistic, self.readers), is_statistic)


def is_projection(product: Node) -> bool:
    """Whether it only seems to make scores, since it makes a factor of larger ones."""
    later = found.later if (found := Scores.of(product)) else []
    larger = filter(None, (Scores.of(x) for x in later if elements(x) > elements(product)))
    return any(x.target is aten.bmm.default for scores in larger for x in scores.later)


def rewrite_each(
    graph: Graph, *rewrites: Callable[[Scores], bool], only: Callable[[Node], bool] = bool
) -> bool:
    """Applies them to all the scores that a kernel of ours might take. Each says if it edited."""
    is_edited = False
    for product in [x for x in graph.nodes if products.is_product(x) and products.joins_chain(x)]:
        scores = Scores.of(product) if only(product) else None
        for rewrite in rewrites:
            if scores and rewrite(scores):
                graph.eliminate_dead_code()
                scores, is_edited = Scores.of(product), True
    return is_edited


def own_masks(scores: Scores) -> bool:
    """Layers may share a mask that is made from positions alone. Each makes its own instead.

    No table is stored for it or for a bias, which would hide what the mask rules out.
    """
    graph, copies = scores.product.graph, dict[Node, Node]()
    for node in sorted(scores.large):
        with graph.inserting_before(node):
            for shared in sorted(from_positions(node) - copies.keys()):
                copies[shared] = graph.node_copy(shared, lambda x: copies.get(x, x))
        for given in copies.keys() & node.all_input_nodes:
            node.replace_input_with(given, copies[given])
    for node in (*copies.values(), *scores.patterns):
        node.meta[nodes.REMADE] = True
    return bool(copies)


def store_shared_masks(scores: Scores) -> bool:
    """A mask that comes from data and serves other layers too is made once, by its own kernel."""
    given = {x for node in scores.large for x in node.all_input_nodes} - scores.large
    for mask in map(nodes.storage, filter(nodes.tensors, given)):
        others = nodes.readers(nodes.views(mask)) - scores.layer
        if elements(mask) < elements(scores.product) <= max(map(elements, others), default=0):
            mask.meta[nodes.STORED] = True
    return False


def draw_apart(scores: Scores) -> bool:
    """Dropout needs only the shape of the weights. Its mask is stored, by a kernel of its own."""
    draws = [x for x in scores.large if x.target is aten.rand_like.default and is_row_major(x)]
    for draw in draws:
        with draw.graph.inserting_before(draw):
            draw.target, draw.args = aten.rand.default, (shape_of(operand(draw)),)
        draw.kwargs = {"dtype": value(draw).dtype, "device": value(draw).device}
        for mask in draw.users:
            mask.meta[nodes.STORED] = True
    return bool(draws)


def from_positions(node: Node) -> set[Node]:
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


def _spacing(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else inf


def is_cast_within(node: Node, precision: torch.dtype) -> bool:
    is_cast = node.target in CASTS and isinstance(node.args[0], Node)
    return is_cast and _spacing(value(node).dtype) <= _spacing(precision)


def original(node: Node, precision: torch.dtype) -> Node:
    """The earliest tensor with the same numbers in the same order, to that precision."""
    source = node
    while source.target in (*SAME_ORDER, *PERMUTES) and source.target is not aten.reshape.default:
        source = operand(source)
    if source is not node and is_row_major(source) and is_row_major(node):
        return original(source, precision)
    if node.target is aten.expand.default:
        is_same = same([prod(value(node).shape)], [prod(value(operand(node)).shape)])
    else:
        is_same = node.target in (*SAME_ORDER, aten.clone.default) or is_cast_within(
            node, precision
        )
    return original(operand(node), precision) if is_same else node


def is_for_rows(node: Node, product: Node) -> bool:
    """Whether it has as many elements as the product has rows."""
    keys: int = nodes.example(value(product).shape[-1])
    return elements(node) * keys == elements(product)


def is_along_keys(node: Node, *reductions: object) -> bool:
    """Whether it is one of those, over the last axis alone."""
    if node.target not in reductions or len(node.args) < 2:
        return False
    axes = node.args[1] if isinstance(node.args[1], list | tuple) else [node.args[1]]
    return list(axes) in ([-1], [value(operand(node)).ndim - 1])


def maxima_of(node: Node) -> list[Node]:
    """The nodes that hold its result, if it takes each row's maximum and no one asks where."""
    if is_along_keys(node, aten.max.dim):
        is_plain = all(x.target is getitem and x.args[1] == 0 for x in node.users)
        return [*node.users] if is_plain else []
    return [node] if is_along_keys(node, aten.amax.default) else []


def is_same_memory(a: Node, b: Node, transposed: bool = False) -> bool:
    """Whether `a` is the matrix `b`, or else its transpose."""
    both = value(a), value(b).mT if transposed else value(b)
    places = ((*x.shape, *x.stride(), x.storage_offset()) for x in both)
    return nodes.storage(a) is nodes.storage(b) and same(*places)
