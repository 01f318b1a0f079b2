"""Independent work in one launch: an optimizer's hundreds of tensors, or a query and its key.

Each family of siblings is left to the scheduler that would take it alone. All must have the same
one, and want the same params, so that sharing a launch costs none of them anything.
"""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import Any

from fuser_dsl import FusionDefinition, ScheduleError
from fuser_dsl.scheduling import Math, Problem, Scheduler, Space, siblings

MOST_FAMILIES = 4  # each adds its own code to the kernel
LEAST_UNRELATED = 3  # siblings that read no tensor in common


def _suggestion(family: siblings.Family) -> Any:
    """On a GPU, a member should fill only its share of the machine, and a little more."""
    assert family.scheduler is not None
    problem, target = replace(family.problem, dynamic=(), multiples=()), family.problem.target
    if target.is_cuda:
        processors = ceil(target.processors * min(1, 2 * family.share))
        problem = replace(problem, target=replace(target, processors=processors))
    return family.scheduler.suggest(problem)


class Siblings(Scheduler[Any]):
    name, priority = "siblings", 100

    def why_not(self, math: Math) -> str | None:
        if any(stage.library for stage in math.stages.values()):
            return "it has a library call"
        if sum(sizes := siblings.sizes_of_families(math)) < 2:
            return "it has no independent parts"
        return f"more than {MOST_FAMILIES} of its parts differ" if sizes[MOST_FAMILIES:] else None

    def why_not_for(self, problem: Problem) -> str | None:
        try:
            first, *others = found = siblings.families_of(problem)
        except ScheduleError as error:
            return str(error)
        if first.scheduler is None or any(x.scheduler is not first.scheduler for x in others):
            return "no one scheduler takes all its parts"
        if any(_suggestion(other) != _suggestion(first) for other in others):
            return "its parts want different params"
        is_crowd = min(siblings.sizes_of_families(problem.math)) >= LEAST_UNRELATED
        if not (is_crowd or (others and frozenset.intersection(*(x.inputs for x in found)))):
            return "its parts are few, and read nothing in common"
        return None

    def suggest(self, problem: Problem) -> Any:
        return _suggestion(siblings.families_of(problem)[0])

    def space(self, problem: Problem) -> Space:
        first = siblings.families_of(problem)[0]
        assert first.scheduler is not None
        space, suggested = first.scheduler.space(first.problem), vars(self.suggest(problem))
        return {
            name: values if suggested[name] in values else sorted([*values, suggested[name]])
            for name, values in space.items()
        }

    def schedule(self, problem: Problem, params: Any) -> FusionDefinition:
        found = siblings.families_of(problem)
        each = [x.scheduler.apply(x.problem, params) for x in found if x.scheduler]
        return siblings.side_by_side(problem.math, each)
