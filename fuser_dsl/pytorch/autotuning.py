"""The backend's tuning modes: the fusions of a graph are tuned together, on one budget."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fuser_dsl import settings
from fuser_dsl.ir.math import Math
from fuser_dsl.planning import choice
from fuser_dsl.pytorch.program import Program
from fuser_dsl.runtime.executor import Executor
from fuser_dsl.runtime.timing import replica


@dataclass
class _Call:
    executor: Executor
    args: list[Any]
    device: Any
    count: int = 0


class TunedProgram(Program):
    """After a run in which fusions met new shapes, it tunes those, with `seconds` for each."""

    def __init__(self, module: GraphModule, seconds: float) -> None:
        self._seconds = seconds
        self._untuned: dict[Hashable, _Call] = {}
        super().__init__(module, partial(_Noting, self._untuned), ahead=True)

    def __call__(self, inputs: list[Any]) -> Any:
        results = super().__call__(inputs)
        if calls := list(self._untuned.values()):
            self._untuned.clear()
            tune = entry_points(group="fuser_dsl.tuners")["default"].load()
            result = tune(partial(_repeat, calls), [], seconds=self._seconds * len(calls))
            if result.measured:
                print(f"fuser-dsl tuned a graph:\n{result}", file=sys.stderr)
        return results


class _Noting(Executor):
    """Keeps a copy of its first arguments of each shape, and counts the calls like them."""

    def __init__(self, untuned: dict[Hashable, _Call], math: Math) -> None:
        super().__init__(math)
        self._untuned = untuned
        self._seen: set[Hashable] = set()

    def __call__(self, args: Sequence[Any], device: Any = None) -> list[Tensor]:
        if settings.tuning_override.get():  # a tuner is calling the model, with its own budget
            return super().__call__(args, device)
        key = self, *((x.shape, x.stride()) for x in args if isinstance(x, Tensor))
        if key in self._seen and key not in self._untuned:
            return super().__call__(args, device)
        self._seen.add(key)
        with choice.tuning_mode("on"):  # which "require" could not be yet
            if key not in self._untuned and self.planned(args, device).program.launches:
                copies = [replica(x.detach()) if isinstance(x, Tensor) else x for x in args]
                self._untuned[key] = _Call(self, copies, device)
            if key in self._untuned:
                self._untuned[key].count += 1
            return super().__call__(args, device)


@torch.no_grad()
def _repeat(calls: Sequence[_Call]) -> None:
    for call in calls:
        for _ in range(call.count):
            call.executor(call.args, call.device)
