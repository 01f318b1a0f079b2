"""What a worker does: it builds candidates, checks them against the reference, and times them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf, sqrt
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser_dsl import lowering, primitives, settings
from fuser_dsl.codegen import compiler, targets
from fuser_dsl.ir.problem import Problem, Target
from fuser_dsl.ir.schedule import Step
from fuser_dsl.lowering.nest import Program
from fuser_dsl.runtime import timing
from fuser_dsl.runtime.executor import Executor
from fuser_dsl.store.records import hardware

from .binaries import Binary, Kernel
from .checking import Judge
from .features import io_bytes
from .inputs import Packed
from .workers import Failure, describe

ROUND_SECONDS, TRIAL_ROUND_SECONDS = 0.008, 0.002
ROUNDS, FINAL_ROUNDS = 5, 15
# The CPU's rounds are cut into slices this short, most of which no other process interrupts.
SLICE_SECONDS = 0.0002
# A trial's rounds, in stages. It ends once it takes this many times as long as the heuristic.
STAGES = (1, 2.0), (2, 1.2), (4, inf)


@dataclass(frozen=True, eq=False)
class Job:
    """All that a timer needs to know of a problem."""

    problem: Problem
    arguments: Sequence[Any]
    device: torch.device
    heuristic: Binary | None  # None: the runtime segments and schedules it
    cache: Path

    @staticmethod
    def of(problem: Problem, args: Sequence[Any], heuristic: Binary | None) -> Job:
        devices = (x.device for x in args if isinstance(x, Tensor))
        device = next(devices, torch.device(problem.target.kind))
        packed = [Packed.of(x) if isinstance(x, Tensor) else x for x in args]
        return Job(replace(problem), packed, device, heuristic, settings.cache_dir())

    @property
    def minds_builders(self) -> bool:
        """Whether compilers that run meanwhile would disturb its times."""
        return self.device.type == "cpu"


class Baseline(NamedTuple):
    seconds: float
    limit_seconds: float
    wall_seconds: float  # that checking and timing a candidate will take
    build_seconds: float


class Final(NamedTuple):
    seconds: list[float]
    noises: list[float]  # how far each one's ratio to the heuristic may be off
    heuristic_seconds: float
    limit_seconds: float


class Runner:
    def __init__(self) -> None:
        compiler.prepare_for_forks()  # before any timeout is running
        self._loaded: Loaded | None = None

    def hardware(self, wanted: Target | None) -> str:
        """This machine's nearest to `wanted`."""
        if wanted is None:
            return ""
        if wanted.is_cuda:
            return hardware(replace(wanted, name=torch.cuda.get_device_name(0)))  # even an old one
        threads = min(wanted.processors, len(os.sched_getaffinity(0)))
        return hardware(replace(targets.cpu_target(), processors=threads))

    def build(self, problem: Problem, steps: Sequence[Step]) -> Binary:
        started = time.monotonic()
        try:
            binary = Binary.of(self.lower(problem, steps), problem)
        except Exception as error:
            raise Failure("compile", describe(error)) from error
        return replace(binary, build_seconds=time.monotonic() - started)

    def lower(self, problem: Problem, steps: Sequence[Step]) -> Program:
        return lowering.lower(primitives.replay(problem.math, steps), problem)

    def load(self, job: Job) -> None:
        self.unload()
        self._loaded = Loaded(job)

    def unload(self) -> None:
        self._loaded = None
        torch.cuda.empty_cache()

    def evaluate_reference(self) -> None:
        assert self._loaded
        self._loaded.judge.evaluate_reference()

    def baseline(self) -> Baseline:
        assert self._loaded
        return self._loaded.baseline()

    def time(self, binary: Binary) -> float:
        assert self._loaded
        return self._loaded.time(binary)

    def final(self, binaries: Sequence[Binary]) -> Final:
        assert self._loaded
        return self._loaded.final(binaries)


class Loaded:
    """A job's inputs on its device, with the answers that they must give."""

    def __init__(self, job: Job) -> None:
        self._job, self._device = job, job.device
        if job.device.type == "cuda":
            if (job.device.index or 0) >= torch.cuda.device_count():  # Ray shows a worker one GPU
                self._device = torch.device("cuda", 0)
            torch.cuda.set_device(self._device.index or 0)
        else:
            torch.set_num_threads(job.problem.target.processors)
        args = [x.unpacked(self._device) if isinstance(x, Packed) else x for x in job.arguments]
        # The empty tensor tells a stopwatch the device, even of math that reads no tensor.
        self._sets = timing.rotation([torch.empty(0, device=self._device), *args])
        self._kernel = Kernel(job.heuristic, job.problem, self._device) if job.heuristic else None
        self.judge = Judge(job.problem.math, args, self._device, self._kernel)

    def baseline(self) -> Baseline:
        started = time.monotonic()
        watches = [self._heuristic(), self._limit()]
        binary = self._job.heuristic
        build_seconds = binary.build_seconds if binary else time.monotonic() - started
        heuristic, limit = self._in_turn(watches, ROUNDS)
        return Baseline(heuristic.seconds, limit.seconds, time.monotonic() - started, build_seconds)

    def time(self, binary: Binary) -> float:
        """Its time over the heuristic's. They take turns, so that the machine's drift cancels."""
        kernel = Kernel(binary, self._job.problem, self._device)
        self.judge.check(kernel)
        watches = [self._stopwatch(kernel, TRIAL_ROUND_SECONDS), self._yardstick]
        ratios: list[float] = []
        for rounds, hopeless in STAGES:
            ratios += _ratios(*self._in_turn(watches, rounds, TRIAL_ROUND_SECONDS))
            if sorted(ratios)[len(ratios) // 4] > hopeless:
                break
        return median(ratios)

    def final(self, binaries: Sequence[Binary]) -> Final:
        kernels = [Kernel(binary, self._job.problem, self._device) for binary in binaries]
        watches = [*map(self._stopwatch, kernels), self._heuristic(), self._limit()]
        *rivals, heuristic, limit = self._in_turn(watches, FINAL_ROUNDS)
        seconds = [heuristic.seconds * median(_ratios(rival, heuristic)) for rival in rivals]
        noises = [_noise(rival, heuristic) for rival in rivals]
        return Final(seconds, noises, heuristic.seconds, limit.seconds)

    def _in_turn(
        self, watches: Sequence[timing.Stopwatch], rounds: int, round_seconds: float = ROUND_SECONDS
    ) -> list[timing.Timing]:
        if self._device.type == "cuda" or self._slice_seconds > ROUND_SECONDS / 2:
            return timing.interleaved([watch.sample for watch in watches], rounds)
        slices = max(1, int(round_seconds / (2 * self._slice_seconds)))
        return timing.interleaved([partial(_warmed, watch) for watch in watches], rounds * slices)

    @cached_property
    def _slice_seconds(self) -> float:
        return max(SLICE_SECONDS, min(self._yardstick.sample() for _ in range(3)))

    @cached_property
    def _yardstick(self) -> timing.Stopwatch:
        return self._heuristic(TRIAL_ROUND_SECONDS)

    def _heuristic(self, round_seconds: float = ROUND_SECONDS) -> timing.Stopwatch:
        return self._stopwatch(self._kernel or self._executor, round_seconds)

    @cached_property
    def _executor(self) -> Callable[[Sequence[Any]], object]:
        os.environ.update(FUSER_DSL_CACHE=str(self._job.cache), FUSER_DSL_TUNING="off")
        return partial(Executor(self._job.problem.math), device=self._device)

    def _limit(self) -> timing.Stopwatch:
        traffic, seconds = io_bytes(self._job.problem), self._sample_seconds(ROUND_SECONDS)
        return timing.limit_stopwatch(traffic, self._device, seconds)

    def _stopwatch(
        self, run: Callable[[Sequence[Any]], object], round_seconds: float = ROUND_SECONDS
    ) -> timing.Stopwatch:
        seconds = self._sample_seconds(round_seconds)
        return timing.Stopwatch(lambda _, *args: run(args), self._sets, seconds)

    def _sample_seconds(self, round_seconds: float) -> float:
        return round_seconds if self._device.type == "cuda" else SLICE_SECONDS


def _warmed(watch: timing.Stopwatch) -> float:
    """Or a rival that writes past the cache would leave it cold for the next."""
    watch.sample()
    return watch.sample()


def _ratios(rival: timing.Timing, heuristic: timing.Timing) -> list[float]:
    return [a / b for a, b in zip(rival.samples, heuristic.samples, strict=True)]


def _noise(rival: timing.Timing, heuristic: timing.Timing) -> float:
    """About three standard errors of the median of their ratios, taken round by round."""
    low, _, high = quantiles(ratios := _ratios(rival, heuristic))
    return 3 * (high - low) / sqrt(len(ratios))
