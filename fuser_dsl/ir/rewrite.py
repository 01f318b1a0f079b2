"""Substitution in expressions, through the constructors that keep them canonical."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import Expr, postorder

_CONSTRUCTORS: dict[str, Callable[..., Expr]] = {
    "product": index.mul,
    "quotient": index.floordiv,
    "residue": index.mod,
    "least": index.minimum,
    "greatest": index.maximum,
    "negative": index.negative,
    "all": index.all_of,
    "join": axes.join,
    "outer": lambda whole, inner, outer: axes.split(whole, outer, inner)[0],
    "inner": lambda whole, outer, inner: axes.split(whole, outer, inner)[1],
    "where": scalar.where,
}


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other operands."""
    if args == node.args:
        return node
    if node.op == "linear":
        return index.add(*map(index.mul, args, node.value))
    if node.op == "cast":
        return scalar.cast(args[0], node.dtype)
    if node.op in _CONSTRUCTORS:
        return _CONSTRUCTORS[node.op](*args)
    return Expr(node.op, node.dtype, args, node.value)


class Rewriter:
    """Replaces the keys of `given` by their values, all at once, then `rule` on each other node.

    It remembers what it has done, so that one rewriter serves many expressions cheaply.
    """

    def __init__(
        self, given: Mapping[Expr, Expr] | None = None, rule: Callable[[Expr], Expr] | None = None
    ) -> None:
        self._done = dict(given or {})
        self._rule = rule

    def __call__(self, x: Expr) -> Expr:
        done = self._done
        if x not in done:
            for node in postorder([x], stop=done.__contains__):
                if node not in done:
                    args = tuple(done[arg] for arg in node.args)
                    new = rebuild(node, args)  # which may fold to an operand, already rewritten
                    done[node] = self._rule(new) if self._rule and new not in args else new
        return done[x]

    def define(self, node: Expr, value: Expr) -> None:
        self._done[node] = value

    def each(self, xs: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple(map(self, xs))


def substitute(x: Expr, given: Mapping[Expr, Expr]) -> Expr:
    return Rewriter(given)(x)


def evaluate(x: Expr, sizes: Mapping[Expr, int]) -> int:
    """The value of a size, or of a condition on sizes."""
    result = x if x.op == "const" else substitute(x, {s: index.lift(n) for s, n in sizes.items()})
    assert result.op == "const", result
    return int(result.value)
