"""Whether a candidate is right.

One whose results round like the heuristic's is no worse than what would run without it. Any other
is judged by a reference that shares no code with lowering, and that takes far longer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import nan
from typing import Any

import torch
from torch import Tensor

from fuser_dsl import reference
from fuser_dsl.ir.math import Math
from fuser_dsl.runtime.timing import replica
from fuser_dsl.testing import mismatch

from .binaries import Kernel
from .workers import DOUBT, Failure


class Judge:
    def __init__(
        self, math: Math, args: Sequence[Any], device: torch.device, heuristic: Kernel | None
    ) -> None:
        self._math, self._args, self._device = math, args, device
        self._references: list[list[Tensor]] = []
        if heuristic is None:
            self.evaluate_reference()
        self._accepted = [self._results(heuristic, {})] if heuristic else []
        self._poisons = dict(enumerate(map(_poison, (self._accepted or self._references)[0])))

    def check(self, kernel: Kernel) -> None:
        """Runs it on fresh inputs, into outputs whose every element starts out wrong.

        It fails with `DOUBT` if it can tell only after `evaluate_reference`.
        """
        actual = self._results(kernel, self._poisons)
        if any(all(map(_rounds_alike, actual, accepted)) for accepted in self._accepted):
            return
        if not self._references:
            raise Failure(DOUBT, "it rounds unlike the heuristic")
        exact, *own = self._references
        native = own[0] if own else None
        if fault := mismatch(actual, exact, native):
            raise Failure("wrong" if native else DOUBT, fault)
        self._accepted[1:] = [actual]

    def evaluate_reference(self) -> None:
        """In float64, and then in the math's own types, to see what its conditioning explains."""
        is_first = not self._references
        self._references.append(reference.evaluate(self._math, self._args, is_first, self._device))

    def _results(self, kernel: Kernel, poisons: Mapping[int, Tensor]) -> list[Tensor]:
        args = [replica(x) if isinstance(x, Tensor) else x for x in self._args]
        outputs, scratch = kernel.allocate(args)
        results = dict(zip(kernel.binary.order, outputs, strict=True))
        for number, poison in poisons.items():
            if not any(results[number] is x for x in args):
                results[number].copy_(poison)
        for buffer in scratch:
            buffer.view(torch.uint8).fill_(0xFF)  # NaN, in every float type
        kernel.launch(args, outputs, scratch)
        if any(counters.any() for counters in kernel.counters):
            raise Failure("wrong", "it leaves its counters dirty for the next launch")
        return [results[number] for number in sorted(results)]


def _poison(right: Tensor) -> Tensor:
    if not right.is_floating_point():
        return right == 0
    is_nan = right.isnan()
    return torch.where(is_nan, 0, nan) if is_nan.any() else torch.tensor(nan, device=right.device)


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
