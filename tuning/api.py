"""`tune` and `tune_many`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any

from torch import Tensor

from fuser_dsl import FusionDefinition, InputError, settings
from fuser_dsl.planning import choice
from fuser_dsl.runtime import kernels
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import Trial

from . import progress
from .interrupts import after_imports
from .pool import pooled
from .products import has_products, race_library
from .results import KernelResult, Result, Results
from .spaces import HandSchedule
from .tasks import Task, Tunable, tasks_of
from .workers import Workers, head_start, local_workers

DEFAULT_SECONDS = 30.0


@after_imports()
def tune(
    fusion: Tunable,
    args: Sequence[Any],
    *,
    seconds: float | None = None,
    trials: int | None = None,
    schedule: HandSchedule | None = None,
    backward_schedule: HandSchedule | None = None,
    seed: int = 0,
    force: bool = False,
    ray: str | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Result:
    """Finds the fastest kernels for `fusion` on such `args`, and remembers them for every process.

    `fusion` is a definition, a fused function, or any callable that runs fusions. It is run on
    copies of `args`. A search that has finished before is answered from the store, unless `force`;
    one that was cut short resumes. Ctrl-C ends it with the best so far.

    The search ends after `seconds` in all, or `trials` for each kernel; with neither, after 30 s.
    `schedule(fd, knobs)` is searched in place of the scheduler's params, and a fused function's
    `backward_schedule` for its backward pass. `ray` is the address of a cluster to measure on.
    `on_trial` is called with each trial once it is saved.
    """
    started = time.monotonic()
    _check(fusion, args, schedule)
    _check(fusion, args, backward_schedule)
    _check_budget(seconds, trials, seed)
    budget = seconds or (inf if trials else DEFAULT_SECONDS)
    store = Store.current()
    store.check()
    with nullcontext() if ray is not None else head_start():
        tasks = tasks_of(fusion, args, schedule, backward_schedule)
        results = {}
        for task in [] if force else tasks:
            if winner := task.answer():
                earlier = store.trials(task.key, task.space.name)
                results[task.key] = KernelResult(winner, earlier, task.calls, "cached")
        if pending := [task for task in tasks if task.key not in results]:
            try:
                with (
                    progress.shown(budget, trials) as report,
                    _workers(pending, ray) as workers,
                    pooled(workers) as pool,
                ):
                    from . import session  # Optuna loads while the workers start

                    deadline = started + budget
                    wishes = session.Settings(deadline, trials, seed, force, on_trial, report)
                    results |= {r._winner.key: r for r in session.run(pending, pool, store, wishes)}
            finally:
                settings.invalidate()
    answered = [(task, results[task.key]) for task in tasks if task.key in results]
    for task, result in answered:
        kernels.precompile(choice.replayed(result._winner, task.problem), task.problem)
        is_due = result.measured or not choice.library_race(task.problem)
        if has_products(task.problem.math) and is_due and ray is None:
            race_library(task.problem, task.args, result._winner, store)
    return Result([result for _, result in answered])


def tune_many(fusion: Tunable, cases: Iterable[Sequence[Any]], **options: Any) -> Results:
    """`tune` for each list of arguments in turn. The options, and the budget, are for each case."""
    results = Results()
    for args in cases:
        results.append(tune(fusion, args, **options))
        if results[-1].interrupted:
            break
    return results


def _workers(tasks: Sequence[Task], address: str | None) -> AbstractContextManager[Workers]:
    if address is None:
        return local_workers()
    if not isinstance(address, str) or address.strip() in ("", "local"):  # Ray would start one
        raise InputError(
            f"tune: ray must be the address of a running cluster, got {address!r}. Leave it out "
            "to use this machine."
        )
    from .cluster import ray_workers

    targets = {task.problem.target for task in tasks}
    if len(targets) > 1:
        raise InputError("tune: on a cluster, all the kernels must run on one kind of device.")
    return ray_workers(address, targets.pop())


def _check(fusion: object, args: object, schedule: object) -> None:
    if not isinstance(fusion, FusionDefinition) and not callable(fusion):
        raise InputError(f"tune: expected a definition or a callable, got {type(fusion).__name__}.")
    if not isinstance(args, list | tuple):
        raise InputError(
            f"tune: expected a list of arguments, as in [x], got {type(args).__name__}."
        )
    if any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
        raise InputError("tune: expected tensors with data to time kernels on, got a meta tensor.")
    if schedule is not None and not callable(schedule):
        raise InputError(f"tune: schedule must be a function of (fd, knobs), got {schedule!r}.")


def _check_budget(seconds: object, trials: object, seed: object) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < inf):
        raise InputError(f"tune: seconds must be a positive number, got {seconds!r}.")
    if trials is not None and not (isinstance(trials, int) and trials > 0):
        raise InputError(f"tune: trials must be a positive whole number, got {trials!r}.")
    if not (isinstance(seed, int) and 0 <= seed < 2**32):
        raise InputError(f"tune: seed must be a whole number from 0 to 2**32 - 1, got {seed!r}.")
