"""`PythonProfiler`: what one call of a fusion ran, and how long each part takes."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Self

import torch

from fuser_dsl.errors import FuserError
from fuser_dsl.ir import axes
from fuser_dsl.ir.expr import Expr
from fuser_dsl.planning import host
from fuser_dsl.planning.arguments import Arguments, DeviceLike
from fuser_dsl.runtime import kernels, timing
from fuser_dsl.runtime.executor import Executor, recording

profilers: list[PythonProfiler] = []  # those that are open; the last one measures


@dataclass(frozen=True)
class KernelProfile:
    """`time_ms` is measured by running the kernel again, on copies of its arguments."""

    name: str
    scheduler: str  # "user" for a schedule written by hand
    segment_id: int
    device: str
    time_ms: float
    compile_time_ms: float
    grid_str: str
    block_str: str
    input_bytes: int
    output_bytes: int
    effective_bandwidth_gbs: float
    percentage_peak_bandwidth: float  # of what a plain copy of as many bytes reaches


@dataclass(frozen=True)
class FusionProfile:
    fusion_id: int  # counts the calls that the profiler has seen
    host_time_ms: float  # of the call, compiling aside
    input_bytes: int
    output_bytes: int
    kernel_profiles: list[KernelProfile] = field(default_factory=list)

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)

    cuda_evt_time_ms = kernel_time_ms

    @property
    def compile_time_ms(self) -> float:
        return sum(kernel.compile_time_ms for kernel in self.kernel_profiles)

    @property
    def effective_bandwidth_gbs(self) -> float:
        moved = self.input_bytes + self.output_bytes
        return moved / self.kernel_time_ms / 1e6 if self.kernel_profiles else 0.0


class PythonProfiler:
    """A context manager. `profile` describes the last `execute` or `manual_execute` inside it."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self._profiles: list[FusionProfile] = []

    def __enter__(self) -> Self:
        profilers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        profilers.remove(self)

    @property
    def profile(self) -> FusionProfile:
        if not self._profiles:
            raise FuserError("No fusion was executed inside this profiler's `with` block.")
        return self._profiles[-1]

    def _run(
        self, executor: Executor, args: Arguments, device: DeviceLike | None
    ) -> list[torch.Tensor]:
        target = torch.device("cuda", device) if isinstance(device, int) else device
        launches = executor.program(args, target).launches
        alike = {launch.problem.signature: launch for launch in launches}
        compile_ms = {signature: _compile_ms(launch) for signature, launch in alike.items()}
        with recording() as runs:
            start = time.perf_counter()
            outputs = executor(args, device)
            host_ms = 1000 * (time.perf_counter() - start)
        measured = [
            _measured(number, alike[key], run.arguments, compile_ms.pop(key, 0.0))
            for number, run in enumerate(runs)
            for key in [run.problem.signature]
        ]
        moved = timing.traffic(args, ()), timing.traffic((), outputs)
        self._profiles.append(FusionProfile(len(self._profiles), host_ms, *moved, measured))
        return outputs


def _compile_ms(launch: host.Launch) -> float:
    start = time.perf_counter()
    kernels.precompile(launch.choice.schedule, launch.problem)
    return 1000 * (time.perf_counter() - start)


def _measured(
    number: int, launch: host.Launch, args: Arguments, compile_ms: float
) -> KernelProfile:
    run = kernels.compiled(launch.choice.schedule, launch.problem)
    outputs = run(timing.rotation(args)[0])
    read, written = timing.traffic(args, ()), timing.traffic((), outputs)
    # The stopwatch finds the device among the arguments, and a factory's kernel has no tensor.
    marker = outputs[0].new_empty(0) if outputs else torch.empty(0)
    rivals = {"kernel": lambda *given: run(given[:-1])}
    taken = timing.race(rivals, [*args, marker], traffic=read + written, rounds=3)["kernel"]
    launches, scheduler = launch.variant.program.launches, launch.choice.scheduler
    return KernelProfile(
        name=f"{scheduler}_{number}",
        scheduler="user" if launch.scheduler is None else scheduler,
        segment_id=number,
        device=launch.problem.target.name,
        time_ms=1000 * taken.seconds,
        compile_time_ms=compile_ms,
        grid_str=" ".join(_extents(phase.blocks) for phase in launches),
        block_str=" ".join(_extents(phase.threads) for phase in launches),
        input_bytes=read,
        output_bytes=written,
        effective_bandwidth_gbs=(read + written) / taken.seconds / 1e9,
        percentage_peak_bandwidth=100 * (taken.share_of_limit or 0),
    )


def _extents(variables: tuple[Expr, ...]) -> str:
    return str([axes.extent(variable).value for variable in variables] + [1] * (3 - len(variables)))
