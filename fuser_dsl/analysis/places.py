"""The places at which a tensor is read, once its readers are inlined."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.rewrite import Rewriter

Place = tuple[Expr, ...]  # as the operands of a read: a condition, and then the indices

_WIDEST_HALO = 64


def own_place(stage: Stage) -> Place:
    return (TRUE, *stage.axes)


def reads_at(stage: Stage, place: Place) -> Iterator[tuple[int, Place]]:
    """What `stage` reads, and where, to make its element at `place`."""
    own = own_place(stage)
    moved = Rewriter(dict(zip(stage.axes, place[1:], strict=True)))
    for read in stage.reads:
        if read.args == own:
            yield read.value.stage, place
        else:
            condition, *indices = read.args if place == own else moved.each(read.args)
            yield read.value.stage, (index.all_of(condition, place[0]), *indices)


def are_neighbours(points: Collection[tuple[Expr, ...]]) -> bool:
    """Whether a tile that reads a tensor at these indices reads only a window of it."""
    return all(map(_are_near, zip(*points, strict=True)))


def _are_near(indices: tuple[Expr, ...]) -> bool:
    """The two ends that a roll reads are each a shift, but they lie the whole axis apart."""
    plain = [x for x in indices if _moving(x) and all(a.op == "root" for a in _moving(x))]
    gaps = (index.sub(x, plain[0]) for x in plain)
    return all(map(_is_shift, indices)) and all(
        _moving(gap) or max(map(abs, index.bounds(gap))) <= _WIDEST_HALO for gap in gaps
    )


def _is_shift(x: Expr) -> bool:
    """Whether an index follows at most one axis steadily, edges aside."""
    if x.op in ("least", "greatest"):
        return all(_is_shift(arg) for arg in x.args if find("root", arg))
    moving = _moving(x)
    return len(moving) <= 1 and all(a.op in ("root", "least", "greatest") for a in moving)


def _moving(x: Expr) -> list[Expr]:
    return [atom for atom in index.terms(x) if atom.op == "root" or find("root", atom)]
