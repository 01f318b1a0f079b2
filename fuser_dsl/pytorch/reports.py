"""Where a whole model's time goes: to which kernels, and what is left to PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.lowering.names import telling_ops
from fuser_dsl.planning.choice import choose
from fuser_dsl.planning.traffic import elements_used
from fuser_dsl.runtime import evaluator, executor, kernels, timing


@dataclass(frozen=True)
class KernelReport:
    """One kernel, however often it ran."""

    scheduler: str
    origin: str  # "heuristic", "tuned", "nearest" or "manual"
    ops: tuple[str, ...]
    shape: tuple[int, ...]  # of the tensor that it uses most of
    launches: int
    seconds: float | None  # for one launch, timed by itself; None for a hand schedule
    share_of_limit: float | None


@dataclass(frozen=True)
class Report:
    kernels: list[KernelReport]  # the most time first
    library_calls: dict[str, int]  # how often each op ran in PyTorch

    @property
    def seconds(self) -> float:
        """Of all launches together."""
        return sum(map(_total, self.kernels))

    def __repr__(self) -> str:
        lines = [f"{'launches':>8} {'µs each':>9} {'limit':>6}  {'kernel':<36}{'shape':<20}ops"]
        for k in self.kernels:
            kind, shape = f"{k.scheduler} ({k.origin})", "x".join(map(str, k.shape))
            taken = (
                f"{k.seconds * 1e6:>9.1f} {k.share_of_limit:>6.0%}" if k.seconds else "not timed"
            )
            lines.append(f"{k.launches:>8} {taken:>16}  {kind:<36}{shape:<20}{' '.join(k.ops)}")
        launches = sum(kernel.launches for kernel in self.kernels)
        calls = ", ".join(f"{count} {name}" for name, count in self.library_calls.items())
        lines.append(f"{launches} launches take {self.seconds * 1e3:.3f} ms.")
        return "\n".join([*lines, f"Left to PyTorch: {calls or 'nothing'}."])


def report(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `model(*args, **kwargs)` once, and then times each kernel that it launched.

    `model` is a compiled model, a fused function, or code that calls them, such as a training step.
    """
    from fuser_dsl.pytorch.program import observing

    with executor.recording() as runs, observing() as programs:
        model(*args, **kwargs)
    alike: dict[Hashable, list[evaluator.Run]] = {}
    for run in runs:
        alike.setdefault(run.problem.signature, []).append(run)
    found = [_measured(same[0], len(same)) for same in alike.values()]
    found.sort(key=_total, reverse=True)
    calls = Counter(call for program in programs for call in program.library_calls)
    return Report(found, dict(calls.most_common()))


def _measured(run: evaluator.Run, launches: int) -> KernelReport:
    problem, math = run.problem, run.problem.math
    ops, used = telling_ops(math), elements_used(problem)
    shape = problem.shape(max(math.stages, key=used.__getitem__))
    if run.scheduler is None:
        return KernelReport("manual", "manual", ops, shape, launches, None, None)
    choice = choose(problem, run.scheduler)
    rivals = {"kernel": partial(_call, kernels.compiled(choice.schedule, problem))}
    args = [x.detach() if isinstance(x, torch.Tensor) else x for x in run.arguments]
    traffic = _traffic(problem, used)
    taken = timing.race(rivals, args, traffic=traffic, rounds=5, round_seconds=0.002)["kernel"]
    return KernelReport(
        choice.scheduler, choice.origin, ops, shape, launches, taken.seconds, taken.share_of_limit
    )


def _total(kernel: KernelReport) -> float:
    return (kernel.seconds or 0.0) * kernel.launches


def _call(launch: Callable[[Any], object], *args: Any) -> object:
    return launch(args)


def _traffic(problem: Problem, used: Mapping[int, int]) -> int:
    math = problem.math
    return sum(
        used[ref.stage] * math.stages[ref.stage].dtypes[ref.component].itemsize
        for ref in (*map(Ref, problem.layouts), *math.outputs, *math.updates.values())
    )
