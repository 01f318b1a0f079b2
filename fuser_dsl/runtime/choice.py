"""Which schedule a kernel gets: a tuned one if the store has it, else the heuristic's."""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.runtime.registry import Params, Scheduler


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    scheduler: str  # its name, or "manual"
    params: Params | None
    origin: str  # "heuristic", "tuned", "nearest" or "manual"
    origin_reason: str  # why a lookup missed


def choose(problem: Problem, scheduler: Scheduler) -> Choice:
    params = scheduler.suggest(problem)
    return Choice(scheduler.apply(problem, params), scheduler.name, params, "heuristic", "")
