"""Whether a candidate is right, judged by a reference that shares no code with lowering."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import nan
from typing import Any

import torch
from torch import Tensor

from fuser_dsl import reference
from fuser_dsl.ir.math import Math
from fuser_dsl.runtime.timing import replica
from fuser_dsl.testing import mismatch

from .binaries import Kernel
from .workers import Failure


class Judge:
    def __init__(self, math: Math, args: Sequence[Any], device: torch.device) -> None:
        self._math, self._args, self._device = math, args, device
        self._exact = reference.evaluate(math, args, device=device)
        self._accepted: list[Tensor] = []

    def check(self, kernel: Kernel) -> None:
        """Runs it on fresh inputs, into outputs whose every element starts out wrong."""
        args = [replica(x) if isinstance(x, Tensor) else x for x in self._args]
        outputs, scratch = kernel.allocate(args)
        results = dict(zip(kernel.binary.order, outputs, strict=True))
        for number, output in results.items():
            if not any(output is x for x in args):
                _poison(output, self._exact[number])
        for buffer in scratch:
            buffer.view(torch.uint8).fill_(0xFF)  # NaN, in every float type
        kernel.launch(args, outputs, scratch)
        if any(counters.any() for counters in kernel.counters):
            raise Failure("wrong", "it leaves its counters dirty for the next launch")
        actual = [results[number] for number in range(len(self._exact))]
        if self._accepted and all(map(_rounds_alike, actual, self._accepted)):
            return  # several times cheaper than comparing in float64
        if mismatch(actual, self._exact) and (fault := mismatch(actual, self._exact, self._native)):
            raise Failure("wrong", fault)
        self._accepted = self._accepted or actual

    @cached_property
    def _native(self) -> list[Tensor]:
        """In the math's own types, which shows how much error its conditioning explains."""
        return reference.evaluate(self._math, self._args, float64=False, device=self._device)


def _poison(output: Tensor, exact: Tensor) -> None:
    if output.is_floating_point():
        output.copy_(torch.where(exact.isnan(), 0, nan))
    else:
        output.copy_(exact == 0)


def _rounds_alike(x: Tensor, accepted: Tensor) -> bool:
    if torch.equal(x, accepted):
        return True
    if not x.is_floating_point() or x.itemsize == 1:
        return False
    error = torch.finfo(x.dtype).eps * (1 if x.itemsize == 2 else 16)
    typical = accepted.flatten()[:: 1 + x.numel() // 4093].abs().nan_to_num(0, 0).median().item()
    return bool(
        (x - accepted).abs_().le_(accepted.abs().add_(typical).mul_(error).nan_to_num_(0, 0)).all()
    )
