"""Proves that an index stays within bounds, or says how far it may go."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find, postorder
from fuser_dsl.ir.rewrite import evaluate
from fuser_dsl.language.scalars import Datum

Span = tuple[Expr, Expr]


def varies(x: Expr) -> bool:
    return any(node.op in ("var", "datum") for node in postorder([x]))


def largest(x: Expr, known: Expr = TRUE) -> Expr:
    """An upper bound of `x` in terms of sizes alone, over the points where `known` holds."""
    best = _span(x, known)[1]
    for fact in index.conjuncts(known):
        if fact.op != "negative":
            continue
        slack = index.sub(-1, fact.args[0])  # not negative, so adding it keeps an upper bound
        for atom, k in index.terms(x).items():
            j = index.terms(slack).get(atom, 0)
            if j * k < 0 and varies(atom):
                scaled = index.add(index.mul(x, abs(j)), index.mul(slack, abs(k)))
                best = index.minimum(best, index.floordiv(_span(scaled, TRUE)[1], abs(j)))
    return best


def smallest(x: Expr, known: Expr = TRUE) -> Expr:
    return index.mul(largest(index.mul(x, -1), known), -1)


def _span(x: Expr, known: Expr) -> Span:
    if not varies(x):
        return x, x
    if x.op == "var":
        return index.ZERO, index.sub(x.args[0], 1)
    if x.op == "datum":
        return _datum_span(x.value, known)
    if x.op == "linear":
        parts = [(_span(atom, known), k) for atom, k in index.terms(x).items()]
        low, high = (
            index.add(*(index.mul(s[up == (k > 0)], k) for s, k in parts)) for up in (0, 1)
        )
        return low, high
    spans = [
        _span(arg, known) if known is TRUE else (smallest(arg, known), largest(arg, known))
        for arg in x.args
    ]
    if x.op == "product":
        return reduce(lambda a, b: _hull([index.mul(*ends) for ends in product(a, b)]), spans)
    (a, b), (c, d) = spans
    if x.op in ("least", "greatest"):
        pick = index.minimum if x.op == "least" else index.maximum
        return pick(a, c), pick(b, d)
    if x.op == "residue":
        return index.minimum(index.add(c, 1), 0), index.maximum(index.sub(d, 1), 0)
    if c is d and index.bounds(c)[0] >= 0:
        return index.floordiv(a, c), index.floordiv(b, c)
    reach = _hull([a, b, index.ZERO])
    return reach if index.bounds(c)[0] >= 0 else _hull([*reach, *(index.mul(e, -1) for e in reach)])


def _hull(values: Sequence[Expr]) -> Span:
    return reduce(index.minimum, values), reduce(index.maximum, values)


def _datum_span(datum: Datum, known: Expr) -> Span:
    if datum.cases:
        cases = [(x, index.all_of(known, holds)) for x, holds in datum.cases]
        return _hull([smallest(*case) for case in cases])[0], _hull([largest(*c) for c in cases])[1]
    value = datum.value
    masks = [arg.value for arg in value.args if value.op == "and" and arg.op == "const"]
    if masks and masks[0] >= 0:
        return index.ZERO, index.lift(masks[0])
    flag = value.op == "cast" and value.args[0].dtype is DataType.Bool
    low, high = (0, 1) if flag else value.dtype.limits
    return index.lift(int(low)), index.lift(int(high))


def hopeless(excess: Expr, size: Expr) -> bool:
    """Whether `excess` is positive even for a long axis of that `size`, whatever the other sizes.

    If it is not, the sizes of each call decide.
    """
    own, symbols = find("size", size), find("size", excess)
    return all(
        evaluate(excess, {symbol: long if symbol in own else other for symbol in symbols}) > 0
        for long, other in product((720720, 720721, 720719), (0, 1, 1024, 720720, 2**30))
    )
