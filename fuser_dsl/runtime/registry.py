"""The schedulers that are installed, and what each of them must do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Protocol

from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule

ENTRY_POINTS = "fuser_dsl.schedulers"

# A frozen dataclass of ints, bools and strings. It holds no launch size, so equal params can
# serve many shapes.
Params = Any


class Scheduler(Protocol):
    """Accepts or refuses, chooses params, and applies them. The tuner replaces the choosing."""

    name: str
    priority: int  # of those that accept a problem, the lowest is used

    def why_not(self, math: Math) -> str | None:
        """Why it cannot schedule this math at any size."""

    def why_not_for(self, problem: Problem) -> str | None:
        """Why it declines these sizes, layouts or this target, given math that it accepts."""

    def suggest(self, problem: Problem) -> Params:
        """The heuristic's params."""

    def space(self, problem: Problem) -> Mapping[str, Sequence[int | bool | str]]:
        """The fields that a tuner may vary, with the values worth trying, in order."""

    def apply(self, problem: Problem, params: Params) -> Schedule:
        """The schedule. Params that do not fit raise `ScheduleError`, here or in lowering."""


@cache
def schedulers() -> Mapping[str, Scheduler]:
    """By name, in order of priority."""
    found: list[Scheduler] = [point.load()() for point in entry_points(group=ENTRY_POINTS)]
    return {s.name: s for s in sorted(found, key=lambda s: (s.priority, s.name))}


def refusal(scheduler: Scheduler, problem: Problem) -> str | None:
    return scheduler.why_not(problem.math) or scheduler.why_not_for(problem)


def first_to_accept(problem: Problem) -> Scheduler | None:
    return next((s for s in schedulers().values() if refusal(s, problem) is None), None)
