"""Turns a user's `where=` into a stage's guard.

A guard is a conjunction of inequalities on indices, so that lowering can read the bounds of loops
off it. Data enters one as a clamped index: for k in [0, n), k < d just when k < clamp(d, 0, n).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.language.ops import core, mapping, models, ranges
from fuser_dsl.language.scalars import Scalar

_AS_DATA = {"product": "mul", "least": "minimum", "greatest": "maximum"}


def restricting(where: object, values: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
    """The guard, and `values` with their reads told what holds under it."""
    if where is None:
        return TRUE, list(values)
    given = core.as_operand(where)
    condition = given if isinstance(given, Scalar) else mapping.only_element(given)
    if condition.dtype() is not DataType.Bool:
        raise DefinitionError(f"the condition must be Bool, not {condition.dtype().name}.")
    facts = condition._facts.when_true
    parts = list(map(_on_indices, index.conjuncts(facts)))
    if None in parts or not _only_compares_integers(condition._value):
        holds = index.clamped(scalar.cast(condition._value, DataType.Int), 2)
        parts.append(index.less(0, holds))
    return index.all_of(*filter(None, parts)), [models.guarded(x, facts) for x in values]


def _only_compares_integers(condition: Expr) -> bool:
    """Then the facts that follow from it say all that it does."""
    if condition.op in ("and", "all"):
        return all(map(_only_compares_integers, condition.args))
    return condition.op in ("negative", "lt", "le", "eq") and condition.args[0].dtype.is_integer


def _on_indices(fact: Expr) -> Expr | None:
    """plain + data < 0, where plain lies in [low, high]."""
    if not find("datum", fact):
        return fact
    terms = index.terms(fact.args[0])
    data = index.from_terms({atom: k for atom, k in terms.items() if find("datum", atom)})
    plain, bound = index.sub(fact.args[0], data), _as_data(index.mul(data, -1))
    if bound is None:
        return None
    low, high = ranges.smallest(plain), ranges.largest(plain)
    if low is not index.ZERO:
        first, end = (scalar.cast(x, DataType.Int) for x in (low, index.add(high, 1)))
        bound = scalar.apply("minimum", scalar.apply("maximum", bound, first), end)
        bound = scalar.apply("sub", bound, first)
    count = index.maximum(index.add(index.sub(high, low), 2), 1)
    return index.less(index.sub(plain, low), index.clamped(bound, count))


def _as_data(x: Expr) -> Expr | None:
    """Index arithmetic with data in it, as an int64."""
    if x.op == "datum" or not find("datum", x):
        return scalar.cast(x.value.value if x.op == "datum" else x, DataType.Int)
    parts = list(filter(None, map(_as_data, x.args)))
    if len(parts) < len(x.args) or x.op not in ("linear", *_AS_DATA):
        return None
    if x.op == "linear":
        parts = [
            y if k == 1 else scalar.apply("mul", y, k) for y, k in zip(parts, x.value, strict=True)
        ]
    return reduce(lambda a, b: scalar.apply(_AS_DATA.get(x.op, "add"), a, b), parts)
