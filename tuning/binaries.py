"""Compiled candidates. They travel between workers as bytes, and never enter the kernel cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser_dsl.codegen import compiler, libraries
from fuser_dsl.ir.math import ScalarInput
from fuser_dsl.ir.problem import Problem
from fuser_dsl.lowering.nest import Buffer, Program


class Memory(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(buffer: Buffer) -> Memory:
        return Memory((buffer.size.value,), (1,), buffer.dtype.torch_dtype)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Binary:
    """A shared library, and the memory that it must be given."""

    library: bytes
    outputs: tuple[Memory, ...]
    order: tuple[int, ...]  # which of the math's outputs each of those is
    scratch: tuple[Memory, ...]
    counters: tuple[Memory, ...]
    overwritten: tuple[int | None, ...]  # for each output, the tensor input whose place it takes
    build_seconds: float = 0

    @staticmethod
    def of(program: Program, problem: Problem) -> Binary:
        with libraries.temporary_folder() as folder:
            compiler.build(program, path := Path(folder, "candidate.so"))
            library = path.read_bytes()
        outputs = tuple(
            Memory(
                problem.shape(output.tensor.stage),
                tuple(stride.value for stride in output.strides),
                output.buffer.dtype.torch_dtype,
            )
            for output in program.outputs
        )
        order = tuple(problem.math.outputs.index(output.tensor) for output in program.outputs)
        counters = (Memory.of(program.counters),) if program.counters else ()
        scratch, taken = map(Memory.of, program.scratch), map(program.overwritten, program.outputs)
        return Binary(library, outputs, order, tuple(scratch), counters, tuple(taken))


class Kernel:
    """A loaded binary. Calling it allocates and launches, as the runtime would."""

    def __init__(self, binary: Binary, problem: Problem, device: torch.device) -> None:
        self.binary, self._device = binary, device
        with libraries.temporary_folder() as folder:
            (path := Path(folder, "candidate.so")).write_bytes(binary.library)
            self._entry = compiler.load(path, problem.target)
        inputs = list(enumerate(problem.math.inputs))
        self._tensors = [n for n, x in inputs if not isinstance(x, ScalarInput)]
        self._scalars = [n for n, x in inputs if isinstance(x, ScalarInput)]
        self.counters = [memory.allocate(device).zero_() for memory in binary.counters]

    def __call__(self, args: Sequence[Any]) -> None:
        self.launch(args, *self.allocate(args))

    def allocate(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Outputs and scratch."""
        outputs = [
            memory.allocate(self._device) if taken is None else args[self._tensors[taken]]
            for memory, taken in zip(self.binary.outputs, self.binary.overwritten, strict=True)
        ]
        return outputs, [memory.allocate(self._device) for memory in self.binary.scratch]

    def launch(self, args: Sequence[Any], outputs: list[Tensor], scratch: list[Tensor]) -> None:
        tensors, scalars = [args[n] for n in self._tensors], [args[n] for n in self._scalars]
        self._entry(*tensors, *outputs, *scratch, *self.counters, *scalars)
