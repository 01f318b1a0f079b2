"""The base class of schedulers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Generic, TypeVar

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.history import scheduling
from fuser_dsl.scheduling.structure import REPETITIVE, Structure, structure_of

P = TypeVar("P")
Space = Mapping[str, Sequence[int | bool | str]]

MAY_BE_ZERO = {"least": 0}  # metadata for a field of params


class Scheduler(Generic[P]):
    """Accepts or refuses a fusion, chooses params for it, and applies them with the primitives.

    A subclass has a `name` and a `priority`: of those that accept a problem, the lowest is used.
    Its params are a frozen dataclass of ints, bools and strings.
    """

    name: str
    priority: int
    takes_scans = False

    def why_not(self, math: Math) -> str | None:
        """Why it cannot schedule this math at any size. By default it must be regular."""
        for stage in math.stages.values():
            if stage.library:
                return f"{stage.name} is a library call"
            if stage.update or (stage.scan and not self.takes_scans):
                return f"{stage.name} is {'an update' if stage.update else 'a scan'}"
        structure = structure_of(math)
        if not structure.stages:
            return "it computes nothing"
        if structure.reductions and structure.is_repetitive:  # objections look at the skeleton
            return REPETITIVE
        return self.objection(structure) or structure.irregularity

    def objection(self, structure: Structure) -> str | None:
        """Why this is not the kind of fusion that it is for."""
        raise NotImplementedError

    def why_not_for(self, problem: Problem) -> str | None:
        """Why it declines these sizes, layouts or this target, given math that it accepts."""
        return None

    def suggest(self, problem: Problem) -> P:
        """The heuristic's params."""
        raise NotImplementedError

    def space(self, problem: Problem) -> Space:
        """The fields that a tuner may vary, with the values worth trying, in order."""
        raise NotImplementedError

    def schedule(self, problem: Problem, params: P) -> FusionDefinition:
        """The fusion, scheduled with the primitives."""
        raise NotImplementedError

    def apply(self, problem: Problem, params: P) -> Schedule:
        _check(params)
        with scheduling(None):
            return self.schedule(problem, params)._history.schedule


def _check(params: Any) -> None:
    """Params may come from a user or a file."""
    for field in fields(params):
        value, least = getattr(params, field.name), field.metadata.get("least", 1)
        expected = getattr(field.type, "__name__", field.type)
        if type(value).__name__ != expected or (expected == "int" and value < least):
            wanted = f"an int of {least} or more" if expected == "int" else f"a {expected}"
            raise ScheduleError(f"the param {field.name} must be {wanted}, not {value!r}.")
        if value not in field.metadata.get("choices", [value]):
            raise ScheduleError(
                f"the param {field.name} must be one of {field.metadata['choices']}."
            )
