"""Tells whether two formulas over the scores are equal as real functions, however they are written.

Each is evaluated on one short row, modulo a large prime. Whatever is not arithmetic is an unknown,
and gets random residues. Different formulas agree with a chance of about their degree in 2**61.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import isfinite, prod
from random import Random
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.attention.scores import Scores, is_along_keys, is_cast_within, original
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.rewrites import same

aten = torch.ops.aten

_PRIME = 2**61 - 1
_KEYS = 8
_DEEPEST = 64  # ops


@dataclass(frozen=True)
class Fingerprint:
    residues: tuple[int, ...]  # one for each key

    @staticmethod
    def of(number: float) -> Fingerprint:
        above, below = Fraction(number).as_integer_ratio()
        return Fingerprint((above * pow(below, -1, _PRIME) % _PRIME,) * _KEYS)

    @staticmethod
    def unknown(name: object, varies: bool = False) -> Fingerprint:
        """It is the same for all keys, unless it `varies`."""
        draw = Random(repr(name))
        residues = [draw.randrange(1, _PRIME) for _ in range(_KEYS)]
        return Fingerprint(tuple(residues if varies else residues[:1] * _KEYS))

    @property
    def is_even(self) -> bool:
        """Whether it is the same for all keys."""
        return len(set(self.residues)) == 1

    def total(self, keys: object) -> Fingerprint:
        """The sum over that many keys. Each of ours stands for an unknown number of them."""
        return Fingerprint.of(sum((self * Fingerprint.unknown(keys, varies=True)).residues))

    def _each(self, other: Fingerprint, op: Callable[[int, int], int]) -> Fingerprint:
        return Fingerprint(tuple(x % _PRIME for x in map(op, self.residues, other.residues)))

    def __add__(self, other: Fingerprint) -> Fingerprint:
        return self._each(other, operator.add)

    def __sub__(self, other: Fingerprint) -> Fingerprint:
        return self._each(other, operator.sub)

    def __mul__(self, other: Fingerprint) -> Fingerprint:
        return self._each(other, operator.mul)

    def __truediv__(self, other: Fingerprint) -> Fingerprint:
        return self._each(other, lambda a, b: a * pow(b, -1, _PRIME))


ZERO, ONE = Fingerprint.of(0), Fingerprint.of(1)

_ARITHMETIC: dict[Any, Callable[..., Fingerprint]] = {
    aten.add.Tensor: operator.add,
    aten.add.Scalar: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.mul.Scalar: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.div.Scalar: operator.truediv,
    aten.neg.default: lambda x: ZERO - x,
    aten.reciprocal.default: lambda x: ONE / x,
    aten.expand.default: lambda x: x,
    aten.where.self: lambda test, a, b: test * a + (ONE - test) * b,
}


class Fingerprints:
    """Of the tensors with as many rows as the scores. Some may be `given`."""

    def __init__(self, scores: Scores, given: Mapping[Node, Fingerprint] | None = None) -> None:
        self._rows, self._precision = prod(value(scores.product).shape[:-1]), scores.precision
        self._known = dict(given or {})

    def __call__(self, node: Node, depth: int = 0) -> Fingerprint:
        if (node := original(node, self._precision)) not in self._known:
            varies = not same([prod(value(node).shape)], [self._rows])
            found = self._evaluated(node, depth + 1) if depth < _DEEPEST else None
            self._known[node] = found or Fingerprint.unknown(node.name, varies)
        return self._known[node]

    def total(self, terms: Fingerprint, like: Node) -> Fingerprint:
        return terms.total(value(like).shape[-1])

    def broadcast(self, x: Any, reader: Node, depth: int = 0) -> Fingerprint:
        """An operand, as an elementwise op sees it."""
        while isinstance(x, Node) and is_cast_within(x, self._precision):
            x = x.args[0]
        if isinstance(x, Node) and x.target in (aten.scalar_tensor.default, aten.full.default):
            x = x.args[-1]
        elif isinstance(x, Node) and x.target is aten.zeros.default:
            x = 0
        if not nodes.tensors(x):
            is_known = isinstance(x, int | float) and isfinite(x)
            return Fingerprint.of(x) if is_known else Fingerprint.unknown(x)
        shape, rows = value(x).shape, value(reader).shape[:-1]
        if shape and same(shape[:-1], rows):
            return self(x, depth)
        return Fingerprint.unknown((x.name, rows), not same(shape[-1:] or [1], [1]))

    def _has_rows(self, node: Node) -> bool:
        shape = value(node).shape
        return bool(shape) and same([prod(shape[:-1])], [self._rows])

    def _evaluated(self, node: Node, depth: int) -> Fingerprint | None:
        if not value(node).dtype.is_floating_point or node.kwargs.keys() - {"dtype"}:
            return None
        if is_along_keys(node, aten.sum.dim_IntList) and self._has_rows(terms := operand(node)):
            return self.total(self(terms, depth), terms)
        if not self._has_rows(node):
            return None
        if node.target is aten.scatter.src:  # of one value in each row, as a maximum's gradient
            base, picked = (self.broadcast(node.args[n], node, depth) for n in (0, 3))
            return base if base == picked == ZERO else None
        if node.target not in _ARITHMETIC:
            return None
        operands = node.args[:1] if node.target is aten.expand.default else node.args
        try:
            return _ARITHMETIC[node.target](*(self.broadcast(x, node, depth) for x in operands))
        except ValueError:  # it divides by zero
            return None
