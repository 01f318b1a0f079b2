"""For a scheduler of siblings: the problem of each family, and joining their schedules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from fuser_dsl.analysis.sibling_problems import problem_of
from fuser_dsl.analysis.siblings import families
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.planning import registry
from fuser_dsl.scheduling.structure import definition_of


@dataclass(frozen=True)
class Family:
    """Siblings that do the same."""

    problem: Problem  # of the longest
    scheduler: registry.Scheduler | None  # the first that accepts it
    share: float  # the longest's part of the family's work
    inputs: frozenset[int]  # of the whole, that its members read


def sizes_of_families(math: Math) -> list[int]:
    """How many siblings each has."""
    return [len(family.members) for family in families(math)]


@lru_cache(maxsize=16)
def families_of(problem: Problem) -> list[Family]:
    """Raises `ScheduleError` if the tensors of one do not lie alike."""
    found = []
    for family in families(problem.math):
        own = problem_of(family, problem)
        lengths = [problem.value(x.length) if x.length else 1 for x in family.members]
        inputs = frozenset(x.stages[n] for x in family.members for n in own.layouts)
        found.append(
            Family(own, registry.first_to_accept(own), max(lengths) / sum(lengths), inputs)
        )
    return found


def side_by_side(math: Math, schedules: Sequence[Schedule]) -> FusionDefinition:
    """`math`, with each of its families scheduled by one of `schedules`."""
    fd = definition_of(math)
    steps = [[[step.primitive, step.arguments] for step in each.steps] for each in schedules]
    fd._history.apply("side_by_side", steps=steps)
    return fd
