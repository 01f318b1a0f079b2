"""Masks that are functions of indices, as inequalities that lowering can bound loops by."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, partial
from math import inf

from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import FALSE, TRUE, Expr, find
from fuser_dsl.ir.rewrite import Rewriter

_SMALL = 2**30  # with constants below this, int64 arithmetic on indices does not wrap
_ARITHMETIC: dict[str, Callable[..., Expr]] = {"add": index.add, "sub": index.sub, "mul": index.mul}
_COMPARISONS = {name: getattr(operator, name) for name in scalar.COMPARISONS}


def on_indices() -> Rewriter:
    """Turns comparisons of positions into inequalities. A mask's kept side goes first."""

    def rule(x: Expr) -> Expr:
        if x.op == "where" and _is_filler(*x.args[1:]) and (kept := _exactly(x.args[0], False)):
            return scalar.where(kept, x.args[2], x.args[1])
        if x.op == "cast" and x.dtype is DataType.Float and x.args[0].dtype is DataType.Int:
            return _as_float(x.args[0]) or x
        return (x.dtype is DataType.Bool and _exactly(x, True)) or x

    return Rewriter(rule=rule)


def _as_float(x: Expr) -> Expr | None:
    """A distance between positions, without the detour through 64 bits."""
    if x.op == "abs":
        return (signed := _as_float(x.args[0])) and scalar.apply("abs", signed)
    return (position := _as_index(x)) and scalar.cast(position, DataType.Float)


def _is_filler(x: Expr, other: Expr) -> bool:
    return x.op == "const" and (other.op != "const" or x.value < other.value)


def support(x: Expr, outside: float = 0) -> Expr:
    """A condition without which `x` is `outside`: zero, or -inf. NaNs under a mask are ignored."""

    @cache
    def find_for(y: Expr, value: float) -> Expr:
        both = (find_for(arg, value) for arg in y.args)
        match y.op, value == 0:
            case "const", _:
                return FALSE if y.value == value else TRUE
            case "where", _:
                a, b = (find_for(arg, value) for arg in y.args[1:])
                if FALSE in (a, b):
                    return index.all_of(_implied(y.args[0], b is FALSE), a if b is FALSE else b)
            case "cast", _ if y.args[0].dtype.is_float:
                return next(both)
            case ("mul" | "neg", True) | ("add", False):
                return index.all_of(*both)
            case ("div", True) | ("sub", False):
                return next(both)
            case "mul" | "div", False if y.args[1].op == "const" and 0 < y.args[1].value < inf:
                return next(both)
            case "exp", True:
                return find_for(y.args[0], -inf)
        return TRUE

    return find_for(x, outside)


def _implied(condition: Expr, truth: bool) -> Expr:
    """What follows for the indices, if `condition` is `truth`."""
    condition = _as_logic(condition)
    if exact := _exactly(condition, truth):
        return exact
    if condition.op == "not":
        return _implied(condition.args[0], not truth)
    if condition.op == ("and" if truth else "or"):
        return index.all_of(*(_implied(part, truth) for part in condition.args))
    if order := _ordering(condition, truth):  # a position before a length that is data
        small, large, slack = _as_index(order[0]), order[1], order[2]
        if small and small.op == "root" and small not in find("root", large):
            return index.less(
                small, index.add(index.clamped(large, index.add(axes.extent(small), 1)), slack)
            )
    return TRUE


def _exactly(condition: Expr, truth: bool) -> Expr | None:
    """The inequalities that hold just when `condition` is `truth`, if there are such."""
    if (condition := _as_logic(condition)).op == "negative":
        return condition if truth else index.less(-1, condition.args[0])
    if condition.op == "const":
        return TRUE if condition.value == truth else FALSE
    if condition.op == "not":
        return _exactly(condition.args[0], not truth)
    if condition.op in (("and", "all") if truth else ("or",)):
        parts = [_exactly(part, truth) for part in condition.args]
        return None if None in parts else index.all_of(*filter(None, parts))
    if not (order := _ordering(condition, truth)) or not (large := _as_index(order[1])):
        return None
    is_distance = order[0].op == "abs"
    small = _as_index(order[0].args[0] if is_distance else order[0])
    signs = (1, -1) if is_distance else (1,)
    bound = index.add(large, order[2])
    return small and index.all_of(*(index.less(index.mul(small, k), bound) for k in signs))


def _as_logic(x: Expr) -> Expr:
    """A test of a tensor that is filled by positions, as `ones.tril() == 0` is, in ands and ors."""
    if x.op in _COMPARISONS and x.args[1].op == "const":
        return _holds(x.args[0], lambda y: _COMPARISONS[x.op](y, x.args[1].value)) or x
    if x.op in _COMPARISONS and x.args[0].op == "const":
        return _holds(x.args[1], partial(_COMPARISONS[x.op], x.args[0].value)) or x
    return (x.op == "where" and _chosen(*x.args)) or x


def _holds(x: Expr, test: Callable[[float], bool]) -> Expr | None:
    """When it passes the test, if it is a choice among constants."""
    if x.op == "const":
        return TRUE if test(x.value) else FALSE
    if x.op == "cast" and (x.dtype.is_float or not x.args[0].dtype.is_float):
        return _holds(x.args[0], lambda y: test(scalar.const(y, x.dtype).value))
    if x.op == "where":
        a, b = (_holds(side, test) for side in x.args[1:])
        return a and b and _chosen(x.args[0], a, b)
    is_truth = x.dtype is DataType.Bool
    return _chosen(x, *(TRUE if test(y) else FALSE for y in (True, False))) if is_truth else None


def _chosen(test: Expr, a: Expr, b: Expr) -> Expr | None:
    """where(test, a, b) for truths, if one of them is a constant."""
    if a is b:
        return a
    if b.op != "const":
        return _chosen(scalar.apply("not", test), b, a) if a.op == "const" else None
    sole = scalar.apply("not", test) if b.value else test
    return sole if a.op == "const" else scalar.apply("or" if b.value else "and", sole, a)


def _ordering(condition: Expr, truth: bool) -> tuple[Expr, Expr, int] | None:
    """(a, b, slack) such that a < b + slack, for a comparison of int64s."""
    if condition.op not in ("lt", "le") or condition.args[0].dtype is not DataType.Int:
        return None
    a, b = condition.args if truth else condition.args[::-1]
    return a, b, int((condition.op == "le") == truth)


def _as_index(x: Expr) -> Expr | None:
    if x.op == "cast":
        is_position = x.args[0].dtype is DataType.Index and not find("clamped", x)
        return x.args[0] if is_position else None
    if x.op == "const":
        return index.lift(x.value) if abs(x.value) < _SMALL else None
    parts = list(filter(None, map(_as_index, x.args))) if x.op in _ARITHMETIC else []
    if len(parts) < 2 or (x.op == "mul" and all(index.constant(part) is None for part in parts)):
        return None
    return _ARITHMETIC[x.op](*parts)
