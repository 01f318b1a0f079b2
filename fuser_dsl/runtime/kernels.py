"""One schedule as a callable, for tools that choose schedules themselves."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuser_dsl import lowering
from fuser_dsl.ir.problem import Problem, Target
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning.arguments import Arguments
from fuser_dsl.planning.planner import Planner
from fuser_dsl.runtime import binaries
from fuser_dsl.runtime.evaluator import allocator, function_of


def compiled(
    schedule: Schedule, problem: Problem, poison: bool = False
) -> Callable[[Arguments], list[torch.Tensor]]:
    """A function from the math's arguments to its outputs, through the memory and disk caches.

    Nothing checks that the arguments fit `problem`. With `poison`, outputs and scratch start full
    of NaN or other junk, so that an element left unwritten shows.
    """
    program, target = Planner(problem, schedule).program(), problem.target
    function = function_of(program, target, partial(poisoned, target) if poison else None)

    def run(args: Arguments) -> list[torch.Tensor]:
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        device = next(devices, None) or torch.empty(0, device=target.kind).device
        return function(device, *args)

    return run


def precompile(schedule: Schedule, problem: Problem) -> None:
    """Leaves the kernel in the cache directory, without loading it. No GPU is needed."""
    binaries.library(lowering.lower(schedule, problem))


def poisoned(target: Target, *described: Any) -> torch.Tensor:
    """A new tensor that is full of NaN or other junk."""
    tensor = allocator(target)(*described)
    junk = 0xFF if tensor.is_floating_point() else 0x01 if tensor.dtype is torch.bool else 0xA5
    memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    memory.fill_(junk)
    return tensor
