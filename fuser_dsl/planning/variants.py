"""A lowered kernel, with the sizes that it takes as arguments."""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl import lowering
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.lowering.nest import Program
from fuser_dsl.planning.choice import Choice
from fuser_dsl.planning.registry import Params, Scheduler


@dataclass(frozen=True)
class Variant:
    """A lowered kernel, and the sizes of the math that it takes as arguments."""

    program: Program
    dynamic: tuple[tuple[Expr, int], ...]
    multiples: tuple[tuple[Expr, int], ...] = ()
    params: Params | None = None  # if they are not those of the launch's choice

    @staticmethod
    def of(schedule: Schedule, problem: Problem, params: Params | None = None) -> Variant:
        return Variant(
            lowering.lower(schedule, problem), problem.dynamic, problem.multiples, params
        )

    def size_arguments(self, problem: Problem) -> dict[Expr, int]:
        """The value of each such argument, in the order in which the kernel takes them."""
        return {
            index.argument(place, limit): problem.sizes[size]
            for place, (size, limit) in enumerate(self.dynamic)
        }


def specialised(problem: Problem, choice: Choice, scheduler: Scheduler | None) -> Variant:
    """The kernel for exactly this problem, whatever came before."""
    return Variant.of(choice.schedule, problem)
