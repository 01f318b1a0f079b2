"""FUSER_DSL_CHECK: compares each kernel's first launch with the reference, on the caller's data."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fuser_dsl import settings
from fuser_dsl.errors import FuserError
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import BLOCK, GRID, Loop, ParallelType, Schedule
from fuser_dsl.planning import host
from fuser_dsl.reference.comparison import fault_of
from fuser_dsl.runtime import binaries
from fuser_dsl.runtime.stats import counts
from fuser_dsl.runtime.timing import replica

_SCRIPT = """\
import os
import torch
from fuser_dsl.runtime.kernels import compiled

os.environ["FUSER_DSL_CHECK"] = "1"
schedule, problem, arguments = torch.load({path!r}, weights_only=False)
compiled(schedule, problem)(arguments)
"""

_passed: set[tuple[Path, str]] = set()  # each kernel, with the digest of its math


def entry_of(launch: host.Launch) -> binaries.Entry:
    """The kernel's entry point, which checks its results if that is asked for and still to do."""
    program = launch.variant.program
    entry = binaries.load(program)
    if not settings.checks():
        return entry
    key = binaries.path_of(program), launch.problem.math.digest

    def checking(*operands: Any) -> None:
        # Nothing runs during a capture, so the check waits for a launch outside one.
        if key in _passed or (program.target.is_cuda and torch.cuda.is_current_stream_capturing()):
            entry(*operands)
            return
        with _disable_current_modes(), torch.autocast(program.target.kind, enabled=False):
            _check(launch, entry, operands)
        _passed.add(key)

    return checking


def _check(launch: host.Launch, entry: binaries.Entry, operands: Sequence[Any]) -> None:
    """`operands` are the tensor arguments, the outputs, the temporaries and then the scalars."""
    given = iter(operands)
    # The kernel may overwrite its arguments.
    copies = {x: replica(next(given).detach()) for x in _of_kind(host.Tensor, launch)}
    outputs = [next(given) for _ in launch.outputs]
    temporaries = [next(given) for _ in launch.temporaries]
    values = copies | {x: next(given) for x in _of_kind(host.Scalar, launch)}
    arguments = [values[x] for x in launch.arguments]
    entry(*operands)

    program = launch.variant.program
    made = tuple(output.tensor for output in program.outputs)
    math = replace(launch.problem.math, outputs=made, updates={})
    names = [repr(tensor.name) for tensor in launch.outputs]
    fault = fault_of(
        [x.detach() for x in outputs],
        math,
        arguments,
        names,
        longest_chain(launch.choice.schedule, launch.problem),
    )
    if program.counters and temporaries[-1].any():
        fault = fault or "it leaves its counters dirty for the next launch"
    counts.checked += 1
    if fault:
        raise FuserError(
            f"FUSER_DSL_CHECK: a {launch.choice.scheduler} kernel for {program.target.name} does "
            f"not match the reference: {fault}.\n{_reproduction(launch, arguments)}"
        )


def longest_chain(schedule: Schedule, problem: Problem) -> int:
    """The most values that one accumulator takes in, one after another."""
    apart = {ParallelType.vectorize, *GRID, *(BLOCK if problem.target.is_cuda else ())}
    math = schedule.math

    def is_serial(number: int, loop: Loop) -> bool:
        scan = math.scans.get(number)
        folds = scan.runs_along(loop.axis) if scan else math.reduces(number, loop.axis)
        return folds and loop.kind not in apart

    return max(
        prod(problem.value(loop.extent) for loop in placement.loops if is_serial(number, loop))
        for number, placement in schedule.placements.items()
    )


def _of_kind(kind: type, launch: host.Launch) -> list[host.Value]:
    return [x for x in launch.arguments if isinstance(x, kind)]


def _reproduction(launch: host.Launch, arguments: list[Any]) -> str:
    """Saves all that the launch depends on, and gives the script that repeats it."""
    variant = launch.variant
    problem = replace(launch.problem, dynamic=variant.dynamic, multiples=variant.multiples)
    schedule, params = launch.choice.schedule, variant.params or launch.choice.params
    if problem.dynamic and launch.scheduler and params is not None:
        schedule = launch.scheduler.apply(problem, params)
    path = settings.cache_dir() / "mismatches" / f"{uuid.uuid4().hex[:12]}.pt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save((schedule, problem, arguments), path)
    except (OSError, RuntimeError) as error:
        with suppress(OSError):
            path.unlink()
        return f"Its arguments could not be saved in {path.parent}: {error}"
    script = _SCRIPT.format(path=str(path))
    return f"This script reproduces it, from a copy of your data:\n\n{script}"
