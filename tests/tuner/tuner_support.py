"""Fusions and schedules that the tuner's tests share, and a worker that misbehaves on cue."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch

from fuser_dsl import FusionDefinition, ops
from fuser_dsl.runtime.executor import recording
from fuser_dsl.store.records import Key, Winner
from fuser_dsl.tuning.runner import Runner

# A schedule that splits by one of these gets the fault.
CRASHES, HANGS, WRITES_HALF, DOES_NOT_COMPILE, IS_KILLED_ONCE = 1009, 1013, 1019, 1021, 1031


def row_sums(dtype=torch.float32):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=dtype)
        fd.add_output(ops.sum((x * x).named("squares"), [1]).named("total"))
    return fd


def plus_one(dtype=torch.float32):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], contiguity=True, dtype=dtype)
        fd.add_output((x + 1).named("y"))
    return fd


def tiled(*tiles):
    def by_hand(fd, knobs):
        fd["y"].split(0, knobs.choice("tile", tiles))

    return by_hand


def launch_of(fd, args):
    with recording() as runs:
        fd.execute(args)
    (run,) = runs
    return run


def winner_for(fd, args, **changes):
    """A result whose params are the scheduler's own, but for `params`. Nothing is timed."""
    problem, scheduler, _ = launch_of(fd, args)
    params = replace(scheduler.suggest(problem), **changes.pop("params", {}))
    steps = scheduler.apply(problem, params).steps
    winner = Winner(Key.of(problem), scheduler.name, "", vars(params), steps, 1, 2, 0.5, True, True)
    return replace(winner, **changes)


class FaultyRunner(Runner):
    def lower(self, problem, steps):
        if DOES_NOT_COMPILE in _factors(steps):
            raise RuntimeError("no such instruction")
        if WRITES_HALF in _factors(steps):
            problem = replace(problem, sizes={size: n // 2 for size, n in problem.sizes.items()})
        return super().lower(problem, steps)

    def build(self, problem, steps):
        binary = super().build(problem, steps)
        object.__setattr__(binary, "factors", _factors(steps))
        return binary

    def load(self, job):
        self.cache = job.cache
        # Naming a wrong element imports SymPy, which the tests' short timeouts must not count.
        torch.unravel_index(torch.tensor(0), (1,))
        super().load(job)

    def time(self, binary):
        if CRASHES in binary.factors:
            os.kill(os.getpid(), signal.SIGSEGV)
        if HANGS in binary.factors:
            time.sleep(600)
        if IS_KILLED_ONCE in binary.factors and not (mark := Path(self.cache, "killed")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().time(binary)


def _factors(steps):
    return [step.arguments.get("factor") for step in steps if step.primitive == "split"]
