"""Updates, with their bases and any elementwise outputs beside them. Each is one sweep.

On a GPU every point has a thread, and those that may collide are atomic. On the CPU, or where the
order must be fixed, only the axes that keep places apart are shared out.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from math import gcd

from fuser_dsl import FusionDefinition, ParallelType, TensorView
from fuser_dsl.scheduling import (
    Expr,
    Math,
    Problem,
    Scheduler,
    Space,
    recipes,
    structure_of,
    tensor,
)
from fuser_dsl.scheduling.sizing import SERIAL_BYTES, floor_power, powers


@dataclass(frozen=True)
class UpdateParams:
    vector_bytes: int
    threads: int  # in a block; on the CPU, 1 keeps the work on the calling thread
    ordered: bool  # take points that may collide one after another, so that the last overwrite wins


class Update(Scheduler[UpdateParams]):
    name, priority = "update", 90

    def why_not(self, math: Math) -> str | None:
        if not math.bases:
            return "it has no update"
        for number, stage in math.stages.items():
            if not (stage.is_input or stage.is_elementwise or stage.update):
                return f"{stage.name} is neither elementwise nor an update"
            if stage.update and math.consumers[number]:
                return f"{stage.name} is read, which must wait until all of it is written"
        return "inlining it would repeat too much" if structure_of(math).is_repetitive else None

    def suggest(self, problem: Problem) -> UpdateParams:
        if problem.target.is_cuda:
            return UpdateParams(16, 128, problem.deterministic)
        structure = structure_of(problem.math)
        math, swept = structure.skeleton, set(structure.stages)
        if problem.overwrites:
            swept -= math.bases.keys()
        points = sum(problem.points(math.stages[number].roots) for number in swept)
        threaded = problem.target.processors > 1 and 8 * points >= SERIAL_BYTES
        return UpdateParams(2 * problem.target.vector_bytes, 1 + threaded, True)

    def space(self, problem: Problem) -> Space:
        if problem.target.is_cuda:
            orders = [True] if problem.deterministic else [False, True]
            return {"vector_bytes": powers(4, 32), "threads": powers(32, 1024), "ordered": orders}
        return {"vector_bytes": powers(16, 8 * problem.target.vector_bytes), "threads": [1, 2]}

    def schedule(self, problem: Problem, params: UpdateParams) -> FusionDefinition:
        structure = structure_of(problem.math)
        fd = structure.definition()
        for number in structure.stages:
            stage, tv = structure.skeleton.stages[number], tensor(fd, number)
            is_like_result = stage.layout and len(stage.roots) == len(stage.axes)
            order = (
                [stage.roots[n] for n in stage.layout or ()] if is_like_result else [*stage.roots]
            )
            colliding = [x for x in order if stage.update and x in stage.update.colliding]
            inner = list(takewhile(lambda x: x not in colliding, reversed(order)))[::-1]  # noqa: B023
            lanes = max(1, params.vector_bytes // stage.dtypes[0].itemsize)
            if problem.target.is_cuda:
                lanes = gcd(lanes, problem.points(inner[-1:] if stage.update else inner))
                _for_gpu(tv, order, colliding if params.ordered else [], lanes, params)
            else:
                lanes = min(lanes, floor_power(problem.points(inner[-1:])))
                _for_cpu(tv, problem, order, colliding, inner[-1:], lanes, params)
        return fd


def _for_gpu(
    tv: TensorView, order: list[Expr], serial: list[Expr], lanes: int, params: UpdateParams
) -> None:
    recipes.merge_as(tv, "points", [root for root in order if root not in serial])
    recipes.merge_as(tv, "turns", serial)
    threads = (params.threads, ParallelType.block_x)
    recipes.split_inner(tv, "points", lane=(lanes, ParallelType.vectorize), thread=threads)
    recipes.bind(tv, points=ParallelType.grid_x)
    recipes.arrange(tv, "points", "thread", "turns", "lane")


def _for_cpu(
    tv: TensorView,
    problem: Problem,
    order: list[Expr],
    serial: list[Expr],
    inner: list[Expr],
    lanes: int,
    params: UpdateParams,
) -> None:
    outer = [root for root in order if root not in serial + inner]
    recipes.merge_as(tv, "outer", outer)
    recipes.merge_as(tv, "turns", serial)
    recipes.merge_as(tv, "inner", inner)
    recipes.split_inner(tv, "inner", lane=(lanes, ParallelType.vectorize))
    if params.threads > 1:
        recipes.bind(tv, outer=ParallelType.grid_y)
        if problem.points(outer) < problem.target.processors:
            pieces = min(problem.target.processors, problem.points(inner) // (2 * lanes))
            recipes.split_outer(tv, "inner", "piece", pieces, ParallelType.grid_x)
    recipes.arrange(tv, "outer", "piece", "turns", "inner", "lane")
