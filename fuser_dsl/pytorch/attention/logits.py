"""Recognises what standard attention does to its scores before the softmax."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from fuser_dsl.analysis.inlining import written_out
from fuser_dsl.analysis.masks import on_indices
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.pytorch import nodes, rewrites, sizes
from fuser_dsl.pytorch.attention.scores import Scores, from_positions, original
from fuser_dsl.pytorch.nodes import value
from fuser_dsl.pytorch.regions import Region
from fuser_dsl.pytorch.translate import translate

aten = torch.ops.aten

_POWERS: dict[Any, int] = {aten.mul.Tensor: 1, aten.div.Tensor: -1}


@dataclass(frozen=True)
class Logits:
    """The scores times a scale, and perhaps with -inf where the key comes after the query."""

    factors: tuple[tuple[Any, int], ...] = ()  # of the scale, each with its power
    is_causal: bool = False

    @staticmethod
    def of(node: Node, scores: Scores) -> Logits | None:
        if (node := original(node, scores.precision)) is scores.product:
            return Logits()
        inner = [x for x in node.all_input_nodes if x in scores.large]
        others = [x for x in node.args if x not in inner]
        if len(inner) != 1 or node.kwargs or not _is_matrix_like(node, scores.product):
            return None
        is_fixed = {x for x in others if nodes.tensors(x)} <= from_positions(node)
        if not (before := is_fixed and Logits.of(inner[0], scores)):
            return None
        if node.target not in _POWERS:
            return replace(before, is_causal=True) if _masks_later_keys(node, *inner) else None
        if len(others) != 1 or not _is_number(*others) or before.is_causal:
            return None
        if (power := _POWERS[node.target]) < 0 and node.args[0] not in inner:
            return None
        return Logits((*before.factors, (others[0], power)))

    def scale(self) -> float:
        """Asking fixes the sizes that it depends on."""
        found = 1.0
        with _disable_current_modes():
            for factor, power in self.factors:
                base = torch.tensor(float(_evaluated(factor)), dtype=torch.double, device="cpu")
                found *= float(base**power)
        return found


def _is_matrix_like(node: Node, product: Node) -> bool:
    return rewrites.same(value(node).shape[-2:], value(product).shape[-2:])


def _is_number(x: Any) -> bool:
    return all(tensor.ndim == 0 for tensor in nodes.tensors(x))


def _evaluated(x: Any) -> Any:
    if not isinstance(x, Node):
        return x
    if not nodes.tensors(x):
        return guard_scalar(value(x))
    op: Any = x.target
    on_host = {"device": "cpu"} if "device" in x.kwargs else {}
    options = {**map_arg(x.kwargs, _evaluated), **on_host}
    return op(*map_arg(x.args, _evaluated), **options)


def _masks_later_keys(node: Node, given: Any) -> bool:
    """However the mask is made, its math comes to one inequality."""
    if node.target not in (aten.where.self, aten.add.Tensor):
        return False
    inside, known = [*sorted(from_positions(node)), node], rewrites.symbols(node.graph)
    symbols = [known[symbol] for symbol in sizes.unbound(inside, [given])]
    math = translate(Region(inside, [given, *symbols], [node]))._builder.math()
    (output,) = math.output_stages
    stage = written_out(math, math.stages.keys() - {output}).stages[output]
    row, key = stage.axes[-2:]
    return _kept(on_indices()(stage.values[0])) is index.less(key, index.add(row, 1))


def _kept(x: Expr) -> Expr | None:
    """The condition under which `x` is what it reads. Otherwise it is -inf."""
    match _uncast(x):
        case Expr(op="where", args=(kept, given, filler)) if _is(filler, -inf):
            return kept if _uncast(given).op == "read" else None
        case Expr(op="add", args=terms):
            mask, given = sorted(map(_uncast, terms), key=lambda y: y.op == "read")
            is_bias = mask.op == "where" and _is(mask.args[1], 0) and _is(mask.args[2], -inf)
            return mask.args[0] if is_bias and given.op == "read" else None
    return None


def _uncast(x: Expr) -> Expr:
    return _uncast(x.args[0]) if x.op == "cast" and x.args[0].dtype.is_float else x


def _is(x: Expr, number: float) -> bool:
    return _uncast(x).op == "const" and _uncast(x).value == number
