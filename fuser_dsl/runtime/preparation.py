"""Plans and compiles many fusions before they run: from the cache, or else on all cores."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from fuser_dsl import settings
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning import choice
from fuser_dsl.planning.host import Call
from fuser_dsl.planning.planner import Planner
from fuser_dsl.runtime import binaries, builders, saved_plans
from fuser_dsl.runtime.executor import Executor

T = TypeVar("T")

_WORTH_A_START = 16  # fusions, which take longer in turn than the builders take to start
_QUIET_SECONDS = 2.0  # before progress is shown


class _Built(NamedTuple):
    plan: bytes
    kernels: list[Path]  # that it had to compile


def prepare(wanted: Iterable[tuple[Executor, Problem]]) -> None:
    """It only saves time. Whatever fails here is planned again when it runs, and raises then."""
    if not saved_plans.can_be_saved():
        return
    distinct = {saved_plans.path_of(problem): (executor, problem) for executor, problem in wanted}
    missing = []
    for executor, problem in distinct.values():
        program = saved_plans.find(problem)
        if program and all(binaries.is_cached(x.variant.program) for x in program.launches):
            executor.expect(problem, program)
        else:
            missing.append((executor, problem))
    problems = [problem for _, problem in missing]
    if builders.count() > 1 and len(missing) >= (2 if builders.are_started() else _WORTH_A_START):
        outcomes = _built_by_builders(problems)
    else:
        outcomes = enumerate(map(_built_here, problems))
    for place, built in _with_progress(outcomes, len(missing)):
        executor, problem = missing[place]
        if built and (program := saved_plans.loads(built.plan)):
            binaries.built_ahead.update(built.kernels)
            if not any(isinstance(x, Call) and x.reason for x in program.statements):
                # A product that the library keeps may yet be won by the tuner.
                binaries.write_whole(saved_plans.path_of(problem), built.plan)
            executor.expect(problem, program)


def _built_here(problem: Problem) -> _Built | None:
    with suppress(Exception):
        return _built(problem)
    return None


def _built_by_builders(problems: Sequence[Problem]) -> Iterator[tuple[int, _Built | None]]:
    """The longest go first. A copy of a problem leaves its cached properties behind."""
    variables = {name: x for name, x in os.environ.items() if name.startswith("FUSER_DSL_")}
    variables |= {"FUSER_DSL_CACHE": str(settings.cache_dir()), "FUSER_DSL_TUNING": choice.mode()}
    build = partial(_built_under, variables, torch.are_deterministic_algorithms_enabled())
    order = sorted(range(len(problems)), key=lambda place: -len(problems[place].math.stages))
    for place, built in builders.each(build, [replace(problems[place]) for place in order]):
        yield order[place], built


def _built_under(variables: dict[str, str], deterministic: bool, problem: Problem) -> _Built:
    os.environ.update(variables)
    torch._C._set_deterministic_algorithms(deterministic)
    return _built(problem)


def _built(problem: Problem) -> _Built:
    program = Planner(problem).program()
    kernels = {binaries.path_of(x.variant.program): x.variant.program for x in program.launches}
    new = [path for path, kernel in kernels.items() if not binaries.is_cached(kernel)]
    for path in new:
        binaries.build(kernels[path])
    return _Built(saved_plans.dumps(problem, program), new)


def _with_progress(outcomes: Iterable[T], total: int) -> Iterator[T]:
    due, shown = time.monotonic() + _QUIET_SECONDS, False
    try:
        for done, outcome in enumerate(outcomes, start=1):
            if time.monotonic() >= due and sys.stderr and sys.stderr.isatty():
                shown = True
                line = f"\rfuser-dsl: compiled {done} of {total} fusions"
                print(line, end="", file=sys.stderr, flush=True)
            yield outcome
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
