"""The schedulers that are installed, and what each of them must do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Protocol, TypeVar, runtime_checkable

from fuser_dsl import settings
from fuser_dsl.errors import InputError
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


@runtime_checkable
class Rival(Protocol):
    """A scheduler that is also offered fusions with the library's products in them."""

    def why_slower(self, problem: Problem) -> str | None:
        """Why the library's products, with other kernels around them, should beat its kernel."""


_registered: dict[str, Scheduler] = {}

Class = TypeVar("Class", bound=type[Scheduler])


def register_scheduler(scheduler: Class) -> Class:
    """Adds a class of scheduler, in the place of any with the same name. Also a decorator.

    Fusions that have run already are planned again at their next call.
    """
    if not isinstance(scheduler, type):
        raise InputError(f"register_scheduler takes a class, not {scheduler!r}.")
    instance: Scheduler = scheduler()
    for attribute, kind in (("name", str), ("priority", int)):
        if not isinstance(getattr(instance, attribute, None), kind):
            raise InputError(f"{scheduler.__name__} needs a {attribute}, of type {kind.__name__}.")
    _registered[instance.name] = instance
    schedulers.cache_clear()
    settings.invalidate()
    return scheduler


@cache
def schedulers() -> Mapping[str, Scheduler]:
    """By name, in order of priority."""
    found = (_installed() | _registered).values()
    return {s.name: s for s in sorted(found, key=lambda s: (s.priority, s.name))}


@cache
def _installed() -> dict[str, Scheduler]:
    """Ours, which are written on top of this package, and those of other packages."""
    ours = import_module("fuser_dsl.schedules").SCHEDULERS
    theirs = [point.load() for point in entry_points(group=ENTRY_POINTS)]
    return {scheduler.name: scheduler for scheduler in (each() for each in (*ours, *theirs))}


def refusal(scheduler: Scheduler, problem: Problem) -> str | None:
    return scheduler.why_not(problem.math) or scheduler.why_not_for(problem)


def first_to_accept(problem: Problem) -> Scheduler | None:
    return next((s for s in schedulers().values() if refusal(s, problem) is None), None)
