"""The math as a kernel evaluates it. Some steps of a schedule bear on its values too."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.masks import on_indices
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.platforms import Platform
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import cast, const
from fuser_dsl.ir.schedule import ParallelType, Schedule


def evaluated(schedule: Schedule, platform: Platform) -> Math:
    """Where turns are skipped, masks become inequalities, which full tiles then run without."""
    math = computed(schedule)
    rewrites = [on_indices()] if any(x.support is not TRUE for x in math.stages.values()) else []
    products = {n for n, stage in math.stages.items() if stage.op == "matmul" and stage.reduction}
    products.update(n for n in math.stages if schedule.placements[n].binds(ParallelType.mma))
    rewrites += [_unrounded(products)] if products else []
    rewrites += [_by_reciprocals(math)] if platform.divides_with_a_branch and not products else []
    for rewrite in rewrites:
        math = replace(math, stages={n: x.evaluating(rewrite) for n, x in math.stages.items()})
    return math


def _by_reciprocals(math: Math) -> Rewriter:
    """For a quotient that is narrowed, since only a subnormal float's last bit can differ.

    A mean is left as it is. Its branch is rare, and keeps ptxas from spreading out a row's loads.
    """

    def rule(x: Expr) -> Expr:
        if x.op != "cast" or not x.dtype.is_narrow or (quotient := x.args[0]).op != "div":
            return x
        above, below = quotient.args
        if below.op != "const" or below.dtype is not DataType.Float:
            return x
        is_mean = all(math.stages[y.value.stage].reduction for y in find("read", above))
        if is_mean or not 1 <= abs(below.value) <= 2**64:  # or a step on the way may overflow
            return x
        reciprocal = const(1 / below.value, below.dtype)
        return cast(Expr("divide", below.dtype, (above, below, reciprocal)), x.dtype)

    return Rewriter(rule=rule)


def _unrounded(products: Set[int]) -> Rewriter:
    """What is computed from a product's sum, or from that and a bias, takes it in float32."""

    def is_sum(x: Expr) -> bool:
        return x.op == "read" and x.value.stage in products

    def rule(x: Expr) -> Expr:
        if x.op != "cast" or (half := x.args[0]).op != "cast" or half.dtype.itemsize != 2:
            return x
        exact = half.args[0]
        follows = is_sum(exact) or (exact.op == "add" and is_sum(exact.args[0]))
        return exact if follows and half.dtype.is_narrow and exact.dtype is x.dtype else x

    return Rewriter(rule=rule)
