"""Loads whose lanes lie near each other in a fixed pattern: a few whole vectors, and a shuffle.

That covers small strides, reversals, and elements that repeat, as in upsampling or packed types.
"""

from __future__ import annotations

from typing import NamedTuple

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import FALSE, Expr
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.lowering import nest

MOST_VECTORS = 4


class Permute(NamedTuple):
    condition: Expr  # the same in all lanes that are not always masked
    starts: list[Expr]  # of the vectors. None reaches past the elements that lanes ask for.
    width: int
    picks: list[int]  # for each lane, a place in the vectors laid end to end


def of(load: Expr, lanes: int) -> Permute | None:
    each = [Rewriter({nest.lane(lanes): index.lift(n)}).each(load.args) for n in range(lanes)]
    real = [(condition, offset) for condition, offset in each if condition is not FALSE]
    if len(real) < 2 or len({condition for condition, _ in real}) > 1:
        return None
    condition, base = real[0]
    found = [index.constant(index.sub(x, base)) if c is not FALSE else 0 for c, x in each]
    places = [place for place in found if place is not None]
    if len(places) < lanes:
        return None
    end = max(places) + 1
    width = 1 << min(lanes, end - min(places)).bit_length() - 1
    starts: list[int] = []
    for place in sorted(places):
        if not starts or place >= starts[-1] + width:
            starts.append(min(place, end - width))
    if len(starts) > min(MOST_VECTORS, lanes // 2):
        return None
    within = {
        start + n: number * width + n for number, start in enumerate(starts) for n in range(width)
    }
    return Permute(
        condition, [index.add(base, x) for x in starts], width, [within[x] for x in places]
    )
