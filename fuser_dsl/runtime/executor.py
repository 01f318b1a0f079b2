"""Runs a fusion: a dictionary lookup, and then the host program made for arguments like these."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from fuser_dsl import locks, settings
from fuser_dsl.distributed import planner as distributed
from fuser_dsl.distributed.declarations import Declarations
from fuser_dsl.ir.math import Math, ScalarInput
from fuser_dsl.ir.problem import Problem, Target
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning import arguments, host, variants
from fuser_dsl.planning.arguments import Arguments, DeviceLike, TargetLike
from fuser_dsl.planning.planner import Planner, Varying
from fuser_dsl.planning.segments import Extractor
from fuser_dsl.runtime import binaries, evaluator, generalisation
from fuser_dsl.runtime.evaluator import Run, function_of
from fuser_dsl.runtime.keys import key_function

MAX_PLANS = 4096  # kept by one executor; the oldest goes first

# For each name that FUSER_DSL_DUMP may hold, the text of a launch. Later layers fill this in.
dumpers: dict[str, Callable[[host.Launch], str]] = {}

_Plan = Callable[..., list[torch.Tensor]]
whole_recorders: dict[int, list[Run]] = {}
_planning = locks.fork_safe()  # planning imports modules, and a child must not inherit half of one


class Planned(NamedTuple):
    run: _Plan
    program: host.HostProgram
    target: Target


class Executor:
    """Runs `math` as exactly `schedule`, if that is given; else it segments and schedules.

    A schedule over devices or streams leaves the kernels to the schedulers.
    """

    def __init__(
        self, math: Math, schedule: Schedule | None = None, streams: int = distributed.STREAMS
    ) -> None:
        self.math, self.schedule, self._streams = math, schedule, streams
        self.declarations = Declarations(schedule) if schedule and schedule.is_distributed else None
        self.latest: host.HostProgram | None = None  # the last that it planned in order to run
        self.last_distributed: Problem | None = None  # of the last call, if it was distributed
        self._key = key_function(math)
        self._plans: dict[Hashable, Planned] = {}
        self._expected: dict[Hashable, host.HostProgram] = {}

    def __call__(self, args: Arguments, device: DeviceLike | None = None) -> list[torch.Tensor]:
        """The outputs. `device` says where to run math whose arguments do not."""
        try:
            plan = self._plans[self._key(device, *args)]
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            plan = None  # new arguments, or bad ones, which the checks will describe
        if whole_recorders and not self.declarations:
            self._record_whole(args, device)
        return (plan or self._plan(args, device)).run(*args)

    def plan(self, args: Arguments, device: DeviceLike | None = None) -> _Plan:
        """What runs arguments just like `args`, while `settings.state()` stays the same."""
        return self.planned(args, device).run

    def planned(self, args: Arguments, device: DeviceLike | None = None) -> Planned:
        arguments.check(self.math, args)
        return self._plans.get(self._key(device, *args)) or self._plan(args, device)

    def expect(self, problem: Problem, program: host.HostProgram) -> None:
        """Keeps a program that was planned elsewhere, for when a call has that problem."""
        self._expected[problem.signature, settings.state()] = program

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans hold loaded code, so a copy starts without them."""
        return Executor, (self.math, self.schedule, self._streams)

    def program(self, args: Arguments, target: TargetLike | None = None) -> host.HostProgram:
        """The plan for `args`, with kernels specialised to them. Nothing is compiled or run."""
        problem = self.problem(args, target)
        copied = arguments.copied(self.math, args, arguments.device_of(self.math, args))
        with _planning:
            return self._program(problem, variants.specialised, copied)

    def problem(self, args: Arguments, target: TargetLike | None = None) -> Problem:
        """Given shards, it has the sizes of the whole tensors."""
        if self.declarations:
            return self.declarations.problem(args, target)
        return arguments.problem_for(self.math, args, target)

    def precompile(self, args: Arguments, target: TargetLike | None = None) -> None:
        """Leaves the kernels for `args` in the cache directory. Meta tensors will do."""
        for launch in self.program(args, target).launches:
            binaries.library(launch.variant.program)

    def _plan(self, args: Arguments, asked: DeviceLike | None) -> Planned:
        problem, device = self._problem(args, asked)
        key = self._key(asked, *args)  # before planning, during which tuned results may change
        dumps = settings.dumps()
        copied = arguments.copied(self.math, args, device)
        expected = None if copied else self._expected.get((problem.signature, settings.state()))
        with _planning:
            program = expected or self._program(problem, generalisation.shared, copied)
            _dump(program, dumps)
            self.latest = program
            plan: _Plan = partial(function_of(program, problem.target), device)
            if self.declarations:
                plan = partial(self._noting, problem, plan)
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            planned = self._plans[key] = Planned(plan, program, problem.target)
        return planned

    def _noting(self, problem: Problem, plan: _Plan, *args: Any) -> list[torch.Tensor]:
        self.last_distributed = problem
        return plan(*args)

    def _program(self, problem: Problem, variant: Varying, copied: list[int]) -> host.HostProgram:
        if declared := self.declarations:
            return distributed.program(declared, problem, variant, copied, self._streams)
        return Planner(problem, self.schedule, variant, copied).program()

    def _problem(self, args: Arguments, asked: DeviceLike | None) -> tuple[Problem, torch.device]:
        arguments.check(self.math, args)
        device = arguments.running_device(self.math, args, asked)
        return self.problem(args, device), device

    def _record_whole(self, args: Arguments, asked: DeviceLike | None) -> None:
        problem, device = self._problem(args, asked)
        given: dict[Ref | ScalarInput, Any] = {}
        for declared, x in zip(self.math.inputs, args, strict=True):
            if isinstance(declared, int) and arguments.needs_copy(x, device):
                x = torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x.detach())
            given[Ref(declared) if isinstance(declared, int) else declared] = x
        whole = Extractor(problem).whole()
        problem = whole.problem(lambda ref: problem.layouts[ref.stage], problem.target)
        for runs in list(whole_recorders.values()):
            runs.append(Run(problem, None, [given[x] for x in whole.inputs]))


@contextmanager
def recording(whole: bool = False) -> Iterator[list[Run]]:
    """Collects every kernel that any thread launches meanwhile, with its live arguments.

    With `whole` it collects every call of a fusion instead, as one segment.
    """
    recorders = whole_recorders if whole else evaluator.recorders
    runs: list[Run] = []
    recorders[id(runs)] = runs
    try:
        yield runs
    finally:
        del recorders[id(runs)]


def _dump(program: host.HostProgram, dumps: list[str]) -> None:
    if "segments" in dumps:
        print(program)
    for launch in program.launches:
        for name in dumps:
            if name != "segments":
                print(dumpers[name](launch))
