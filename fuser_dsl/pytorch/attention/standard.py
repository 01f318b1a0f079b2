"""Gives plain code that means `scaled_dot_product_attention` to that function, where it is faster.

That is a softmax of scaled scores, perhaps with dropout and a causal mask. No row of it is wholly
masked, which is where the two would differ. Its gradients are known by their fingerprints.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fuser_dsl.pytorch import aliasing, nodes, products, refusals, table
from fuser_dsl.pytorch.attention import forms, layouts
from fuser_dsl.pytorch.attention.fingerprints import ONE, ZERO, Fingerprint, Fingerprints
from fuser_dsl.pytorch.attention.gradients import gradient_of_weights
from fuser_dsl.pytorch.attention.logits import Logits
from fuser_dsl.pytorch.attention.scores import PERMUTES, Scores, is_same_memory, original
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.products import elements
from fuser_dsl.pytorch.rewrites import call, same

aten = torch.ops.aten

REASON = "fuser_dsl_reason"  # the key in `Node.meta` of why the library has it
_WHY = "it is a part of standard attention, which scaled_dot_product_attention runs faster"
_GATHERS = ("expand", "index", "index_select")


def hand_to_library(graph: Graph, backward: Container[Node] = ()) -> bool:
    """Says whether it found any. A joint graph comes with the nodes of its `backward` pass."""
    is_edited, is_joint = False, bool(backward)
    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        scores = Scores.of(product) if products.suits_library(product, is_joint) else None
        if scores and (found := _Standard.of(scores, backward)):
            is_edited |= found.hand_over()
    if is_edited:
        graph.eliminate_dead_code()
    return is_edited


@dataclass
class _Standard:
    scores: Scores
    result: Node
    logits: Logits
    dropout: float
    upstream: Node | None = None  # the gradient of the result
    # Each product that is a gradient: of which of q, k and v, and whether it is transposed.
    gradients: dict[Node, tuple[int, bool]] = field(default_factory=dict)

    @staticmethod
    def of(scores: Scores, backward: Container[Node]) -> _Standard | None:
        inside = nodes.descendants([scores.product], _is_between)
        result, *others = sorted(nodes.readers(inside))
        powers = [x for x in inside if x.target is aten.exp.default]
        if len(powers) != 1 or any(x.target is not aten.bmm.default for x in (result, *others)):
            return None
        if value(result).dtype is not value(scores.product).dtype:
            return None
        if not all(x in backward for x in others):
            return None
        power, shifted = powers[0], original(operand(powers[0]), scores.precision)
        if shifted.target is not aten.sub.Tensor or shifted.kwargs or shifted.args[0] not in inside:
            return None
        prints, logits = Fingerprints(scores), Logits.of(operand(shifted), scores)
        if not logits or not prints.broadcast(shifted.args[1], shifted).is_even:
            return None
        dropout, kept = _dropout(inside, scores, prints)
        softmax = prints(power) / prints.total(prints(power), scores.product)
        if prints(operand(result)) != softmax * kept:
            return None
        found = _Standard(scores, result, logits, dropout)
        slope = _slope(operand(shifted), scores)
        for product in others:
            if not found._is_gradient(product, inside, prints, softmax, kept, slope):
                return None
        return found

    def _is_gradient(
        self,
        product: Node,
        inside: set[Node],
        prints: Fingerprints,
        softmax: Fingerprint,
        kept: Fingerprint,
        slope: Fingerprint,
    ) -> bool:
        """Notes which one it is. A product with the scores on its right is the transpose of one."""
        is_flipped = operand(product) not in inside
        matrix, other = (operand(product, n) for n in (is_flipped, not is_flipped))
        is_turned = is_flipped
        if matrix.target in PERMUTES and is_same_memory(matrix, operand(matrix), transposed=True):
            matrix, is_turned = operand(matrix), not is_flipped
        if prints(matrix) == softmax * kept:
            place, upstream, is_right = 2, other, is_turned and not is_flipped
        elif gradient := gradient_of_weights(self.result, before=product):
            terms = softmax * kept * prints(gradient)
            expected = slope * (terms - softmax * prints.total(terms, gradient))
            place, upstream = int(is_turned), operand(gradient)
            factor = operand(self.scores.product, 1 - place)
            is_right = prints(matrix) == expected
            is_right &= is_same_memory(other, factor, transposed=is_turned == is_flipped)
        else:
            return False
        self.upstream, self.gradients[product] = self.upstream or upstream, (place, is_flipped)
        is_right &= same(value(upstream).shape, value(self.result).shape)
        return is_right and is_same_memory(upstream, self.upstream)

    def hand_over(self) -> bool:
        """Unless the library has no kernel for such operands, or ours would spare them a copy."""
        product, graph = self.scores.product, self.result.graph
        is_gathered = (
            nodes.op_name(original(operand(self.result, 1), self.scores.precision)) in _GATHERS
        )
        if is_gathered and not self.upstream and products.joins_chain(product):
            return False
        if self.upstream and torch.are_deterministic_algorithms_enabled():
            return False
        if not 0 < self.logits.scale() < inf:  # the library scales what it has masked
            return False
        heads = layouts.heads_of(operand(product))
        with graph.inserting_before(self.result):
            factors = operand(product), operand(product, 1), operand(self.result, 1)
            q, turned, v = (layouts.with_heads(x, heads) for x in factors)
            given = [q, call(graph, aten.transpose.int, turned, 2, 3), v]
        if self.upstream:
            with graph.inserting_before(min(self.gradients)):
                given.append(layouts.with_heads(self.upstream, heads))
        traced = _traced(given, self.dropout, self.logits)
        if not any("scaled_dot_product" in nodes.op_name(x) for x in traced.nodes):
            return False
        copies = dict(zip(nodes.placeholders(traced), given, strict=True))
        result, *gradients = nodes.results(traced)
        _splice([result], copies, before=self.result)
        copies[nodes.storage(result)].meta |= {aliasing.UNSAVED: True, REASON: _WHY}
        layouts.substitute(self.result, copies[result])
        if self.gradients:
            _splice(gradients, copies, before=min(self.gradients))
        for node, (place, is_flipped) in self.gradients.items():
            with graph.inserting_before(node):
                new = copies[gradients[place]]
                new = call(graph, aten.transpose.int, new, 2, 3) if is_flipped else new
            layouts.substitute(node, new, is_gradient=True)
        return True


def _is_between(node: Node, _: Node) -> bool:
    return table.covers(node) and not nodes.is_mutation(node)


def _dropout(inside: set[Node], scores: Scores, prints: Fingerprints) -> tuple[float, Fingerprint]:
    """Its probability, and what it multiplies the weights by."""
    draws = [x for x in inside if x.target is aten.rand_like.default]
    tests = [x for draw in draws if elements(draw) == elements(scores.product) for x in draw.users]
    if len(tests) != 1 or tests[0].target is not aten.ge.Scalar:
        return 0.0, ONE
    if not isinstance(chance := tests[0].args[1], float) or not 0 < chance < 1:
        return 0.0, ONE
    return chance, prints(tests[0]) * Fingerprint.of(1 / (1 - chance))


def _slope(logits: Node, scores: Scores) -> Fingerprint:
    high, low = (Fingerprints(scores, {scores.product: x})(logits) for x in (ONE, ZERO))
    return high - low


def _traced(given: Sequence[Node], dropout: float, logits: Logits) -> Graph:
    """What PyTorch runs for the result, and for the gradients if there is a fourth operand."""
    options: Any = {"dropout_p": dropout, "is_causal": logits.is_causal, "scale": logits.scale()}

    def attend(q: Tensor, k: Tensor, v: Tensor, *upstream: Tensor) -> tuple[Tensor, ...]:
        result = forms.LIBRARY(q, k, v, **options)
        return result, *(torch.autograd.grad(result, (q, k, v), upstream) if upstream else ())

    with (
        value(given[0]).fake_mode,
        enable_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch.enable_grad(),
    ):
        operands = [value(x).detach() for x in given]
        for x in operands[:3] if operands[3:] else ():
            x.requires_grad_()
        graph: Graph = make_fx(attend, refusals.decompositions())(*operands).graph
    return graph


def _splice(ends: Sequence[Node], copies: dict[Node, Node], before: Node) -> None:
    with before.graph.inserting_before(before):
        for node in sorted(nodes.ancestors(ends) - copies.keys()):
            copies[node] = before.graph.node_copy(node, copies.__getitem__)
