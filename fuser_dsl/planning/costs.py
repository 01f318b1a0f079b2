"""A rough measure of time, in bytes moved, by which to compare two plans of one fusion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import prod

from fuser_dsl.analysis.inlining import sites
from fuser_dsl.ir import axes, scalar
from fuser_dsl.ir.expr import find, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning.traffic import elements_used

_LAUNCH = 2**18  # bytes that take as long
_OPS_PER_BYTE = 6
_WORK = scalar.ELEMENTWISE | {"where"}
_SLOW = scalar.TRANSCENDENTAL | {"div", "sqrt", "rsqrt"}
_SLOW_OPS = 8  # plain ops that take as long as one of those
_CODE = 2**12  # elements that count for each copy of an op, so that small kernels stay short
_RUN = 8  # neighbouring elements, which share the work that does not vary along them


def cost(kernels: Iterable[Problem]) -> float:
    return sum(_LAUNCH + _bytes(x) + _ops(x) / _OPS_PER_BYTE for x in kernels)


def _bytes(problem: Problem) -> int:
    stages, used = problem.math.stages, elements_used(problem)
    read = sum(used[n] * stages[n].dtypes[0].itemsize for n in problem.layouts)
    outputs = problem.math.outputs
    return read + sum(problem.elements(n) * stages[n].dtypes[k].itemsize for n, k in outputs)


def _ops(problem: Problem) -> float:
    """What is elementwise is repeated wherever it is read, but kept from one pass to the next."""
    math = problem.math

    def has_loops(number: int, *_: object) -> bool:
        return number in math.output_stages or not math.stages[number].is_elementwise

    def points(stage: Stage) -> int:
        return prod(problem.value(axes.extent(root)) for root in stage.roots)

    total = 0.0
    for number, places in sites(math, has_loops).items():
        stage = math.stages[number]
        ops = (x.op for x in postorder(stage.values) if x.op in _WORK)
        each = sum(_SLOW_OPS if op in _SLOW else 1 for op in ops)
        times = defaultdict[int, float](float)
        for host, indices in [(number, stage.roots)] if has_loops(number) else places:
            innermost = [axis for _, axis in math.stages[host].named_loops][-1:]
            still = set(innermost).difference(find("root", *indices))
            is_shared = any(problem.value(axes.extent(axis)) >= _RUN for axis in still)
            times[host] += _CODE + points(math.stages[host]) / (_RUN if is_shared else 1)
        total += each * max(times.values(), default=0)
    return total
