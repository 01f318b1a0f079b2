"""Finds what there is to tune in a call: its kernels, and a space to search for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser_dsl import FusionDefinition, InputError, ScheduleError
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning import choice, concrete
from fuser_dsl.planning.registry import Scheduler
from fuser_dsl.pytorch.fused import Fused
from fuser_dsl.pytorch.options import automatic
from fuser_dsl.runtime.evaluator import Run
from fuser_dsl.runtime.executor import recording
from fuser_dsl.runtime.timing import replica
from fuser_dsl.store.records import Key, Winner

from .products import has_products, overriding
from .spaces import Candidate, HandSchedule, KnobSpace, SchedulerSpace, Space

Tunable = FusionDefinition | Callable[..., Any]

_PLUMBING = frozenset({"input", "cast", "broadcast", "set"})
_OPS_SHOWN = 6


@dataclass
class Task:
    problem: Problem
    args: Sequence[Any]
    scheduler: Scheduler | None  # None: the heuristics make several kernels of it
    space: Space
    calls: int = 1

    @property
    def key(self) -> Key:
        return Key.of(self.problem)

    @cached_property
    def concrete(self) -> str:
        return concrete.digest(self.problem)

    @property
    def summary(self) -> str:
        """Its dtypes and ops, to know it by in a listing."""
        math = self.problem.math
        dtypes = dict.fromkeys(math.stages[n].dtypes[0].value for n in self.problem.layouts)
        ops = list(dict.fromkeys(s.op for s in math.stages.values() if s.op not in _PLUMBING))
        shown = ", ".join(ops[:_OPS_SHOWN]) + (", ..." if len(ops) > _OPS_SHOWN else "")
        return f"{shown or 'copy'} on {'/'.join(dtypes) or 'no tensors'}"

    def heuristic(self) -> Candidate | None:
        if self.scheduler is None:
            return None
        space = SchedulerSpace(self.problem, self.scheduler)
        return space.candidate(space.first)

    def answer(self) -> Winner | None:
        """The winner of a finished search of this space, if it is still legal."""
        key = self.key
        for winner in choice.known_winners(key.math)[0]:
            if (winner.key, winner.space) == (key, self.space.name) and winner.finished:
                try:
                    choice.replayed(winner, self.problem)
                except ScheduleError:
                    continue
                return winner
        return None


def tasks_of(
    tunable: Tunable,
    args: Sequence[Any],
    schedule: HandSchedule | None,
    backward_schedule: HandSchedule | None = None,
) -> list[Task]:
    """Runs `tunable` once, on copies of `args`, to see which kernels it launches."""
    if not isinstance(tunable, Fused):
        if backward_schedule:
            raise InputError("tune: backward_schedule is for a function wrapped in fuser_dsl.fuse.")
        return _tasks(tunable, args, schedule)
    schedule = schedule or tunable.schedule
    backward_schedule = backward_schedule or tunable.backward_schedule
    if schedule or backward_schedule:  # traced as it is with them, but run without
        own, backward = tunable.schedule and automatic, backward_schedule and automatic
        tunable = Fused(tunable.function, own, backward)._variant(inlines=True)
    forward = _tasks(tunable, args, schedule)
    if not backward_schedule:
        return forward
    return forward + _tasks(_backward_pass(tunable, args), [], backward_schedule)


def _backward_pass(fused: Fused, args: Sequence[Any]) -> Callable[[], object]:
    """To the arguments that require gradients, or to all floating-point ones if none does."""
    copies = tree_map_only(Tensor, replica, list(args))
    given = [x for x in tree_leaves(copies) if isinstance(x, Tensor) and x.is_floating_point()]
    for x in [] if any(x.requires_grad for x in given) else given:
        x.requires_grad_()
    with torch.enable_grad():
        compiled, tensors = fused._lookup(copies, {})
        wanted = [x for x in tensors if x.requires_grad]
        results = tree_leaves(compiled(tensors))
    outputs = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
    if not outputs:
        raise InputError(f"tune: {fused!r} has no result with a gradient, so no backward pass.")
    grads = [y.detach().clone() for y in outputs]
    return lambda: torch.autograd.grad(outputs, wanted, grads, retain_graph=True, allow_unused=True)


def _tasks(tunable: Tunable, args: Sequence[Any], schedule: HandSchedule | None) -> list[Task]:
    from fuser_dsl.pytorch.program import observing  # workers should not wait for its imports

    if isinstance(tunable, FusionDefinition) and schedule:
        tunable = tunable.copy()
        tunable.reset_schedule()
    # With tuned results on, a call that the store answers compiles nothing. But a tuned hand
    # schedule hides the kernels that it stands in for.
    with observing() as programs:
        launched, fusions = _record(tunable, args, "on")
    are_left = any(program.products_left for program in programs)
    if not schedule and (are_left or any(has_products(run.problem.math) for run in fusions)):
        with overriding("offered"):
            offered = _record(tunable, args, "on")[0]
        seen = {Key.of(run.problem) for run in launched}
        launched += (run for run in offered if Key.of(run.problem) not in seen)
    if any(run.scheduler is None for run in launched):
        launched, fusions = _record(tunable, args, "off")
    if not launched:
        raise InputError(
            "tune: the call launched no fuser-dsl kernel. Pass a FusionDefinition, a function "
            "wrapped in fuser_dsl.fuse, or a model compiled with backend='fuser_dsl'."
        )
    if schedule:
        return [_by_hand(launched, fusions, schedule)]
    tasks: dict[Key, Task] = {}
    for problem, scheduler, given in launched:
        if (key := Key.of(problem)) in tasks:
            tasks[key].calls += 1
        elif scheduler is not None:
            tasks[key] = Task(problem, given, scheduler, SchedulerSpace(problem, scheduler))
    if not tasks:
        raise InputError(
            "tune: the fusion is scheduled by hand, so it has no params to search. Pass the "
            "schedule as a function with knobs (schedule=by_hand), or call fd.reset_schedule()."
        )
    return list(tasks.values())


def _by_hand(launched: list[Run], fusions: list[Run], schedule: HandSchedule) -> Task:
    keys = {Key.of(run.problem) for run in fusions}
    if len(keys) > 1:
        raise InputError(f"tune: a schedule is for one fusion, but the call runs {len(keys)}.")
    is_one_kernel = {Key.of(run.problem) for run in launched} == keys
    problem, scheduler, given = (launched if is_one_kernel else fusions)[0]
    return Task(problem, given, scheduler, KnobSpace(problem, schedule, given), len(fusions))


def _record(tunable: Tunable, args: Sequence[Any], mode: str) -> tuple[list[Run], list[Run]]:
    """The kernels that a call launches, and the fusions that they belong to."""
    copies = tree_map_only(Tensor, replica, list(args))
    with choice.tuning_mode(mode), recording() as launched, recording(whole=True) as fusions:
        if isinstance(tunable, FusionDefinition):
            tunable.execute(copies)
        else:
            tunable(*copies)
    return launched, fusions
