"""Joins the narrow loads of one statement that fall within one aligned vector.

Lanes that read at a shift, by a step or in pairs, as windows and complex numbers do, are not one
wide access. Once they are written out, though, their addresses differ by constants.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import gcd

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.problem import MAX_ALIGNMENT
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering.nest import Access


def joiner(values: Iterable[Expr]) -> Rewriter:
    """Rewrites `values`, whose lanes are written out, so that neighbours share a load."""
    nodes = postorder(values)
    sharing: defaultdict[Expr, dict[Expr, Expr]] = defaultdict(dict)
    for load in nodes:
        if load.op == "load" and (element := _in_vector(load)):
            sharing[element.args[0]][load] = element
    loaded = set(nodes)
    worthwhile = (loads for words, loads in sharing.items() if len(loads) > 1 or words in loaded)
    return Rewriter({load: element for loads in worthwhile for load, element in loads.items()})


def _in_vector(load: Expr) -> Expr | None:
    """The load as an element of a vector. Vectors tile the buffer, so that one is in range too."""
    buffer, (condition, offset) = load.value.buffer, load.args
    shift, widest = index.terms(offset).get(index.ONE, 0), min(buffer.alignment, MAX_ALIGNMENT)
    steps = map(index.alignment, (index.sub(offset, shift), buffer.size))
    width = gcd(max(1, widest // load.dtype.itemsize), *steps)
    if width == 1 or buffer.memory is not MemoryType.global_:
        return None
    start = index.sub(offset, shift % width)
    words = Expr("words", load.dtype, (condition, start), Access(buffer, width))
    return Expr("element", load.dtype, (words,), shift % width)
