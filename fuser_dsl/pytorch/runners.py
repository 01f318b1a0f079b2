"""Runs a fusion by a hand schedule, which needs to see its arguments first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from fuser_dsl import settings
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem, Target
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.history import scheduling
from fuser_dsl.language.knobs import Knobs
from fuser_dsl.planning import choice
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.segments import Extractor
from fuser_dsl.pytorch.options import ByHand
from fuser_dsl.runtime.executor import Executor, Planned
from fuser_dsl.store.records import MANUAL, Key


class Scheduled:
    def __init__(self, by_hand: ByHand, math: Math) -> None:
        self._by_hand, self._math, self._state = by_hand, math, settings.state()
        self._executors: dict[object, Executor] = {}

    def __call__(self, args: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        return self._executor_for(args)(args, device)

    def planned(self, args: Sequence[Any], device: torch.device) -> Planned:
        return self._executor_for(args).planned(args, device)

    def _executor_for(self, args: Sequence[Any]) -> Executor:
        if self._state != (now := settings.state()):  # its knobs may have been tuned
            self._executors, self._state = {}, now
        key = tuple((x.shape, x.stride()) for x in args if isinstance(x, torch.Tensor))
        if key not in self._executors:
            self._executors[key] = scheduled(self._math, self._by_hand, args)
        return self._executors[key]


def scheduled(
    math: Math, by_hand: ByHand, args: Sequence[Any], target: Target | None = None
) -> Executor:
    problem = problem_for(math, args, target)
    schedule = _schedule(math, by_hand, Knobs(args, problem.target, _best(problem, by_hand, args)))
    if any(placement.mesh for placement in schedule.placements.values()):
        raise ScheduleError(
            "A fused function is traced on the tensors that it is given, so its schedule cannot "
            "shard it. Shard a FusionDefinition, which declares the whole tensors."
        )
    return Executor(schedule.original, schedule)


def _schedule(math: Math, by_hand: ByHand, knobs: Knobs) -> Schedule:
    fd = FusionDefinition._of(math)
    with scheduling(fd._history):
        by_hand(fd, knobs)
    return fd._history.schedule


def _best(problem: Problem, by_hand: ByHand, args: Sequence[Any]) -> Mapping[str, Any]:
    """The knobs of a tuned winner, if they lead this schedule to that winner's very steps."""
    if choice.mode() == "off" or not choice.may_have_winners():
        return {}
    whole = Extractor(problem).whole()
    problem = whole.problem(lambda ref: problem.layouts[ref.stage], problem.target)
    key = Key.of(problem)
    for winner in sorted(choice.known_winners(key.math)[0], key=lambda winner: winner.seconds):
        if (winner.key, winner.scheduler) == (key, MANUAL):
            with suppress(ScheduleError):
                made = _schedule(problem.math, by_hand, Knobs(args, problem.target, winner.params))
                if made.steps == choice.replayed(winner, problem).steps:
                    return winner.params
    return {}
