"""A name for a problem that is the same however it was declared.

`fuse` declares every size as a symbol, and inputs in the order of its parameters. `torch.compile`
declares constants, and inputs in the order of their use. A tuned result is found by either.
"""

from __future__ import annotations

import hashlib

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, postorder, spell
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.store.records import spelled_layout


def digest(problem: Problem) -> str:
    """Of the math with its sizes filled in, and the layouts; then a colon, and the inputs' order.

    Where the first parts agree, so do params. Where the second do as well, so do steps.
    """
    math = problem.math
    computed = {number: stage for number, stage in math.stages.items() if not stage.is_input}
    nodes = postorder(x for stage in math.stages.values() for x in stage.expressions)
    reads = [x for x in nodes if x.op == "read"]
    used = (x.value.stage for x in reads if x.value.stage not in computed)
    inputs = list(dict.fromkeys([*used, *problem.layouts]))
    places = {number: place for place, number in enumerate([*inputs, *computed])}
    rewrite = Rewriter({size: index.lift(n) for size, n in problem.sizes.items()})
    for read in reads:
        moved = Ref(places[read.value.stage], read.value.component)
        rewrite.define(read, Expr("read", read.dtype, rewrite.each(read.args), moved))
    parts: list[object] = [(places[ref.stage], ref.component) for ref in math.outputs]
    parts += [spelled_layout(problem.layouts[number], problem.shape(number)) for number in inputs]
    for number in places:
        stage = math.stages[number].rewritten(rewrite)
        reducer = stage.reduction and stage.reduction.reducer
        parts += [[x.value for x in stage.dtypes], stage.layout, reducer, spell(stage.expressions)]
    return f"{hashlib.sha256(repr(parts).encode()).hexdigest()}:{','.join(map(str, places))}"
