"""Axes: indices that remember how they were made.

A tensor's *roots* index its elements. A loop is a term over them, built from the two parts of a
split (`outer`, `inner`) and from merges (`join`). The same terms say how reshape and rfactor read
their operands. So replaying a schedule on another tensor is substitution, and two loops are the
same loop when their terms are the same object.

Terms cancel by structure only: splitting a join as it was joined returns its parts, and joining
the parts of a split returns the whole. That stays true for splits that do not divide, which
arithmetic cannot see through. The last argument of every term is its extent.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.index import Index

LEAVES = ("root", "phantom")
PARTS = ("outer", "inner")


def root(number: int, extent: Index) -> Expr:
    """A tensor's own axis. The numbers tell the roots of one tensor apart, and nothing more."""
    return Expr("root", DataType.Index, (index.lift(extent),), number)


def roots(shape: Iterable[Index]) -> tuple[Expr, ...]:
    return tuple(root(number, extent) for number, extent in enumerate(shape))


def phantom(number: int, extent: Expr) -> Expr:
    """An axis that a tensor's loops run over, though its value does not depend on it."""
    return Expr("phantom", DataType.Index, (extent,), number)


def extent(axis: Expr) -> Expr:
    return axis.args[-1]


def split(whole: Expr, outer: Expr, inner: Expr) -> tuple[Expr, Expr]:
    """The two parts of `whole`, given their extents, whose product must cover it."""
    if whole.op == "join" and whole.args[2:4] == (outer, inner):
        return whole.args[0], whole.args[1]
    return (
        Expr("outer", DataType.Index, (whole, inner, outer)),
        Expr("inner", DataType.Index, (whole, outer, inner)),
    )


def parts(part: Expr) -> tuple[Expr, Expr]:
    """Both parts of the split that made `part`."""
    return split(part.args[0], *part_extents(part))


def part_extents(part: Expr) -> tuple[Expr, Expr]:
    _, other, own = part.args
    return (own, other) if part.op == "outer" else (other, own)


def join(outer: Expr, inner: Expr, outer_extent: Expr, inner_extent: Expr, total: Expr) -> Expr:
    """The index outer * inner_extent + inner. Its extent `total` may cut the last tile short."""
    if outer.op == "outer" and parts(outer) == (outer, inner):
        whole = outer.args[0]
        fits = part_extents(outer) == (outer_extent, inner_extent)
        if fits and is_axis(whole) and extent(whole) is total:
            return whole
    return Expr("join", DataType.Index, (outer, inner, outer_extent, inner_extent, total))


def merge(outer: Expr, inner: Expr, total: Expr | None = None) -> Expr:
    """Two axes as one. Give `total` if its extent has a better name than their product."""
    extents = extent(outer), extent(inner)
    return join(outer, inner, *extents, total or index.mul(*extents))


def is_axis(x: Expr) -> bool:
    return x.op in ("root", "phantom", "outer", "inner", "join")


def children(axis: Expr) -> tuple[Expr, ...]:
    """The indices that `axis` was made from."""
    return axis.args[:2] if axis.op == "join" else axis.args[:1] if axis.op in PARTS else ()


def lineage(terms: Iterable[Expr]) -> list[Expr]:
    """`terms` and all that they were made from, each once, sources first."""
    found: dict[Expr, None] = {}

    def visit(axis: Expr) -> None:
        if axis not in found:
            for child in children(axis):
                visit(child)
            found[axis] = None

    for term in terms:
        visit(term)
    return list(found)


def leaves(*terms: Expr) -> list[Expr]:
    """The roots, phantoms and opaque indices at the bottom of `terms`."""
    return [axis for axis in lineage(terms) if not children(axis)]


def solve(known: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Given the values of some terms, adds those of whatever they were made from and determine."""
    values = dict(known)
    pending = list(known)
    while pending:
        axis = pending.pop()
        found: Iterable[tuple[Expr, Expr]] = ()
        if axis.op == "join":
            found = zip(axis.args[:2], split(values[axis], *axis.args[2:4]), strict=True)
        elif axis.op in PARTS and is_axis(whole := axis.args[0]):
            outer, inner = parts(axis)
            if outer in values and inner in values:
                joined = join(values[outer], values[inner], *part_extents(axis), extent(whole))
                found = [(whole, joined)]
        for source, value in found:
            if source not in values:
                values[source] = value
                pending.append(source)
    return values


def overhang(values: Iterable[Expr]) -> Expr:
    """The condition that no join among `values` has run past its extent, into a ragged tile."""
    joins = [axis for axis in lineage(values) if axis.op == "join"]
    return index.all_of(*(index.less(arithmetic(axis), extent(axis)) for axis in joins))


def arithmetic(axis: Expr) -> Expr:
    """One split or join, as plain arithmetic on what it was made from. Anything else stays."""
    if not children(axis):
        return axis
    if axis.op == "join":
        return index.add(index.mul(axis.args[0], axis.args[3]), axis.args[1])
    divide = index.floordiv if axis.op == "outer" else index.mod
    return divide(axis.args[0], part_extents(axis)[1])
