"""What there is to search: a scheduler's params, or the knobs of a user's own schedule."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from fuser_dsl import FusionDefinition, ScheduleError, lowering
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule, Step
from fuser_dsl.language.knobs import Knobs, stored
from fuser_dsl.planning.registry import Scheduler
from fuser_dsl.store.records import MANUAL, Point, Value

from .features import kernel_features, param_features

HandSchedule = Callable[[FusionDefinition, Knobs], object]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A legal point of a space, lowered but not compiled."""

    params: Point
    steps: tuple[Step, ...]
    digest: str  # equal for params that make the same kernel
    features: Mapping[str, float]

    @staticmethod
    def of(problem: Problem, schedule: Schedule, params: Point, first: Point) -> Candidate:
        program = lowering.lower(schedule, problem)
        features = kernel_features(problem, program) | param_features(params, first)
        return Candidate(params, schedule.steps, program.digest, features)


class Space(Protocol):
    name: str  # its trials and its winner are stored under it
    knobs: dict[str, list[Value]]  # the values to try, in their natural order
    first: Point  # where a search starts

    def candidate(self, point: Point) -> Candidate:
        """Raises `ScheduleError` for an illegal point."""


class SchedulerSpace:
    def __init__(self, problem: Problem, scheduler: Scheduler) -> None:
        self._problem, self._scheduler = problem, scheduler
        self._suggested = scheduler.suggest(problem)
        self.name = scheduler.name
        suggested = vars(self._suggested)
        offered = scheduler.space(problem)
        self.knobs = {name: _including(offered[name], suggested[name]) for name in offered}
        self.first: Point = {name: suggested[name] for name in offered}

    def candidate(self, point: Point) -> Candidate:
        if unknown := point.keys() - vars(self._suggested).keys():  # an older version's trial
            raise ScheduleError(f"{self.name} has no param {min(unknown)!r}.")
        params = replace(self._suggested, **point)
        schedule = self._scheduler.apply(self._problem, params)
        return Candidate.of(self._problem, schedule, vars(params), self.first)


class KnobSpace:
    """Knobs are found by running the schedule, so one may exist only for some values of another."""

    def __init__(self, problem: Problem, function: HandSchedule, args: Sequence[Any]) -> None:
        self._problem, self._function, self._args = problem, function, args
        self.knobs: dict[str, list[Value]] = {}
        # A schedule is known by what it does as each knob turns, whatever its name or its file.
        behaviour = [self._steps({})]
        turned: set[tuple[str, int]] = set()
        while unturned := [
            (name, position)
            for name, values in self.knobs.items()
            for position in range(1, len(values))
            if (name, position) not in turned
        ]:
            behaviour += [self._steps({name: self.knobs[name][n]}) for name, n in unturned]
            turned.update(unturned)
        digest = hashlib.sha256(repr((self.knobs, behaviour)).encode()).hexdigest()
        self.name = f"{MANUAL}:{digest[:16]}"
        self.first: Point = {name: values[0] for name, values in self.knobs.items()}

    def candidate(self, point: Point) -> Candidate:
        return Candidate.of(self._problem, *self._schedule(point), self.first)

    def _schedule(self, point: Point) -> tuple[Schedule, Point]:
        definition = FusionDefinition._of(self._problem.math)
        knobs = _Turned(self._args, self._problem, point, self.knobs)
        self._function(definition, knobs)
        return definition._history.schedule, knobs.given

    def _steps(self, point: Point) -> tuple[Step, ...] | None:
        with suppress(ScheduleError):
            return self._schedule(point)[0].steps
        return None


class _Turned(Knobs):
    """Knobs set to a stored point. One that does not offer the point's value gives its first."""

    def __init__(
        self, args: Sequence[Any], problem: Problem, point: Point, seen: dict[str, list[Value]]
    ) -> None:
        super().__init__(args, problem.target)
        self._point, self._seen = point, seen
        self.given: dict[str, Value] = {}

    def choice(self, name: str, values: Any) -> Any:
        values = list(values)
        first = super().choice(name, values)
        offered = {stored(value): value for value in values}
        seen = self._seen.setdefault(name, [])
        seen += [value for value in offered if value not in seen]
        value = offered.get(self._point[name], first) if name in self._point else first
        self.given[name] = stored(value)
        return value


def _including(values: Sequence[Any], value: Any) -> list[Value]:
    if value in values:
        return list(values)
    return [*values, value] if isinstance(value, str) else sorted([*values, value])
