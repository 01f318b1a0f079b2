"""Sliding windows: a stage stored outside a loop computes only what each turn adds to its window.

Its storage is folded. An element stays at its index modulo the window's width, until the window
has moved past it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.rewrite import substitute
from fuser_dsl.ir.schedule import ParallelType, Placement


class Slide(NamedTuple):
    depth: int  # of the loop that moves the window
    axis: Expr  # over the window
    start: Expr  # of the window, in the stage's loops
    is_new: Expr  # whether an element lay outside the window of the turn before


def slide_of(
    placement: Placement, starts: Mapping[Expr, Expr], hardware: Collection[ParallelType]
) -> Slide | None:
    """Along the innermost loop between storage and computation, if that moves one window forward.

    `starts` has the start of each of the stage's windows, in variables that `loop_variable` names.
    """
    if placement.stored_at is None or placement.pipeline:
        return None
    between = range(placement.stored_at, placement.position)
    depth = max((d for d in between if placement.loops[d].kind not in hardware), default=None)
    if depth is None or placement.loops[depth].kind is ParallelType.vectorize:
        return None
    # Each turn must need the same elements but for the window, and follow one that really ran.
    if any(x.op in ("root", "join") for x in axes.lineage([placement.axes[depth]])):
        return None
    moved = [
        (axis, start, var)
        for axis, start in starts.items()
        for var in find("var", start)
        if var.value == loop_variable(depth)
    ]
    if len(moved) != 1 or not _never_falls(*moved[0][1:]):
        return None
    ((axis, start, turn),) = moved
    width = axes.extent(axis)
    overlap = index.sub(index.add(substitute(start, {turn: index.sub(turn, 1)}), width), start)
    kept = index.minimum(overlap, index.mul(turn, width))  # nothing, in the first turn
    loops = {loop_variable(d): x for d, x in enumerate(placement.axes)}
    own = {var: loops[var.value] for var in find("var", start)}
    is_new = index.less(substitute(kept, own), index.add(axis, 1))
    return Slide(depth, axis, substitute(start, own), is_new)


def loop_variable(depth: int) -> str:
    return f"outer{depth}"


def _never_falls(x: Expr, turn: Expr) -> bool:
    if x is turn or turn not in find("var", x):
        return True
    if x.op == "linear":
        moving = ((atom, k) for atom, k in index.terms(x).items() if turn in find("var", atom))
        return all(k > 0 and _never_falls(atom, turn) for atom, k in moving)
    if x.op == "quotient":
        return bool(index.constant(x.args[1])) and _never_falls(x.args[0], turn)
    return x.op in ("least", "greatest") and all(_never_falls(arg, turn) for arg in x.args)
