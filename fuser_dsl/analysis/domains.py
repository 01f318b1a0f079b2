"""Sets of terms that cover a stage's axes exactly once, as its loops must."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.rewrite import Rewriter


def admits(stage: Stage, term: Expr) -> bool:
    """Whether `term` could be a loop of `stage`: it runs over real axes, all reduced or none."""
    leaves = axes.leaves(term)
    if all(leaf.op == "phantom" for leaf in leaves):
        return False
    if stage.scan and stage.scan.runs_along(term):
        return is_piece(term)
    if stage.reduction is None:
        return True
    reduced = {leaf in stage.reduced for leaf in leaves}
    if reduced == {False} and stage.reduction.partial:
        # A loop that stopped short of a ragged tile would leave partial results unwritten.
        joins = [axis for axis in axes.lineage([term]) if axis.op == "join"]
        return all(axes.extent(join) is index.mul(*join.args[2:4]) for join in joins)
    return len(reduced) == 1


def is_piece(term: Expr) -> bool:
    """Whether splits alone made `term`."""
    return all(axis.op != "join" for axis in axes.lineage([term]))


def disjoint(terms: Sequence[Expr]) -> bool:
    """Whether no axis is used twice, as a loop or by different splits and merges."""
    uses: dict[Expr, object] = dict.fromkeys(terms)
    if len(uses) < len(terms):
        return False
    for axis in axes.lineage(terms):
        for side, source in enumerate(axes.children(axis)):
            use = (axis, side) if axis.op == "join" else axes.part_extents(axis)
            if uses.setdefault(source, use) != use:
                return False
    return True


def missing(stage: Stage, terms: Sequence[Expr]) -> list[Expr]:
    """What disjoint `terms` leave uncovered: the other parts of splits, and untouched roots."""
    covered = axes.lineage(terms)
    halves = [half for axis in covered if axis.op in axes.PARTS for half in axes.parts(axis)]
    roots = [root for root in stage.roots if axes.extent(root) is not index.ONE]
    return [axis for axis in dict.fromkeys(halves + roots) if axis not in covered]


def significance(term: Expr) -> tuple[int, ...]:
    """Sorts the pieces of one axis from the slowest-moving to the fastest."""
    if term.op in axes.PARTS:
        return (*significance(term.args[0]), term.op == "inner")
    return significance(term.args[0]) if term.op == "join" else ()


def is_phantom(term: Expr) -> bool:
    """Whether a loop over `term` only repeats the same values."""
    return all(leaf.op == "phantom" for leaf in axes.leaves(term))


def fresh_phantom(extent: Expr, terms: Iterable[Expr]) -> Expr:
    taken = [leaf.value for leaf in axes.leaves(*terms) if leaf.op == "phantom"]
    return axes.phantom(max(taken, default=-1) + 1, extent)


@lru_cache(maxsize=4096)
def anonymous(term: Expr) -> Expr:
    """`term` without the numbers of its phantoms, which mean nothing outside one set of loops."""
    phantoms = [leaf for leaf in axes.leaves(term) if leaf.op == "phantom"]
    return Rewriter({p: axes.phantom(0, axes.extent(p)) for p in phantoms})(term)


def untransformed(loops: list[Expr], kept: Sequence[Expr]) -> list[Expr]:
    """Undoes every split and merge whose results are all among `loops`, and not in `kept`."""
    tile = dict.fromkeys(loops)
    for axis in reversed(axes.lineage(loops)):
        if axis not in tile or axis in kept:
            continue
        if axis.op == "join" and axes.extent(axis) is index.mul(*axis.args[2:4]):
            made, sources = (axis,), axes.children(axis)
        elif axis.op in axes.PARTS and all(p in tile and p not in kept for p in axes.parts(axis)):
            made, sources = axes.parts(axis), axes.children(axis)  # type: ignore[assignment]
        else:
            continue
        return untransformed([*(x for x in tile if x not in made), *sources], kept)
    return list(tile)
