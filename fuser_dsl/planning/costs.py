"""A rough measure of time, in bytes moved, by which to compare two plans of one fusion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fuser_dsl.analysis.inlining import sites
from fuser_dsl.ir import axes, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, find, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning.traffic import elements_used

_GPU_LAUNCH, _CPU_LAUNCH = 2**23, 2**18  # bytes that take as long
_GPU_OPS, _CPU_OPS = 10, 6  # that take as long as a byte
_CODE = 400  # ops in a kernel's text that count as much as its launch
_WORK = scalar.ELEMENTWISE | {"where"}
_SLOW = scalar.TRANSCENDENTAL | {"div", "sqrt", "rsqrt"}
_SLOW_OPS = 8  # plain ops that take as long as one of those
_RUN = 8  # neighbouring elements, which are computed together


def cost(kernels: Iterable[Problem]) -> float:
    return sum(map(_cost, kernels))


def work(stage: Stage) -> int:
    """For one element, in plain ops."""
    nodes = postorder(stage.values, stop=lambda x: x.op == "read" or x.dtype is DataType.Index)
    return sum(_SLOW_OPS if x.op in _SLOW else 1 for x in nodes if x.op in _WORK)


def is_shared(problem: Problem, reader: Stage, indices: Sequence[Expr]) -> bool:
    """Whether neighbouring elements of the reader all read at the same such indices."""
    still = set(_innermost(reader)).difference(find("root", *indices))
    return any(problem.value(axes.extent(axis)) >= _RUN for axis in still)


def _innermost(stage: Stage) -> list[Expr]:
    return [axis for _, axis in stage.named_loops][-1:]


def _cost(problem: Problem) -> float:
    """Only a GPU computes while it waits for memory."""
    code, ops = _ops(problem)
    if problem.target.is_cuda:
        return _GPU_LAUNCH * (1 + code / _CODE) + max(_bytes(problem), ops / _GPU_OPS)
    if any(_has_short_rows(problem, stage) for stage in problem.math.stages.values()):
        ops *= _RUN  # each takes a whole vector all the same
    return _CPU_LAUNCH * (1 + code / _CODE) + _bytes(problem) + ops / _CPU_OPS


def _bytes(problem: Problem) -> int:
    stages, used = problem.math.stages, elements_used(problem)
    read = sum(used[n] * stages[n].dtypes[0].itemsize for n in problem.layouts)
    outputs = problem.math.outputs
    return read + sum(problem.elements(n) * stages[n].dtypes[k].itemsize for n, k in outputs)


def _ops(problem: Problem) -> tuple[int, float]:
    """Those that are written, and those that run.

    What is elementwise is repeated wherever it is read, but kept from one pass to the next.
    """
    math, written, total = problem.math, 0, 0.0

    def has_loops(number: int, *_: object) -> bool:
        return number in math.output_stages or not math.stages[number].is_elementwise

    for number, places in sites(math, has_loops).items():
        stage, times = math.stages[number], defaultdict[int, float](float)
        for host, indices in [(number, stage.roots)] if has_loops(number) else places:
            sharing = _RUN if is_shared(problem, math.stages[host], indices) else 1
            times[host] += problem.points(math.stages[host].roots) / sharing
        each = work(stage)
        written += each * len(places)
        total += (each + bool(stage.reduction)) * max(times.values(), default=0)
    return written, total


def _has_short_rows(problem: Problem, stage: Stage) -> bool:
    """Whether it reduces a few neighbours in a tensor that is as large as its own loops."""
    is_along_rows = not set(_innermost(stage)).isdisjoint(stage.reduced)
    largest = max(map(problem.elements, problem.layouts), default=0)
    is_streamed = largest >= problem.points(stage.roots)
    return is_along_rows and is_streamed and problem.points(stage.reduced) < _RUN
