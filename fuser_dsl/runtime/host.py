"""The host program: what runs around the kernels, as a list of statements that prints.

A program is made for one problem, so its shapes and strides are plain numbers. Each statement
defines or uses values, and `evaluator` has one rule for each kind.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import LibraryCall
from fuser_dsl.ir.problem import Problem
from fuser_dsl.runtime.choice import Choice
from fuser_dsl.runtime.layouts import Shape, is_packed
from fuser_dsl.runtime.registry import Scheduler
from fuser_dsl.runtime.variants import Variant


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: DataType
    shape: Shape

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Scalar:
    name: str
    dtype: DataType

    def __str__(self) -> str:
        return self.name


Value = Tensor | Scalar
Operand = Value | float | None


@dataclass(frozen=True)
class Cut:
    """A tensor that goes through memory between two parts of a plan, and why it has to."""

    tensor: str
    bytes: int
    reason: str

    def __str__(self) -> str:
        return f"cut at {self.tensor} ({self.bytes:,} bytes): {self.reason}"


@dataclass(frozen=True)
class Allocate:
    tensor: Tensor
    strides: Shape

    def __str__(self) -> str:
        return f"{self.tensor} = allocate {_described(self.tensor, self.strides)}"


@dataclass(frozen=True)
class Counters:
    """Borrows the stream's zeroed workspace."""

    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.tensor} = workspace {_described(self.tensor)}"


@dataclass(frozen=True)
class Free:
    """Lets go of a tensor. Its memory is reused once no view of it is left."""

    tensor: Tensor

    def __str__(self) -> str:
        return f"free {self.tensor}"


@dataclass(frozen=True)
class View:
    tensor: Tensor
    base: Tensor
    strides: Shape
    offset: int  # in elements, from the first of `base`

    def __str__(self) -> str:
        start = f" + {self.offset}" if self.offset else ""
        return f"{self.tensor} = view {self.base}{start} as {_described(self.tensor, self.strides)}"


@dataclass(frozen=True)
class Copy:
    destination: Tensor
    source: Tensor

    def __str__(self) -> str:
        return f"copy {self.source} into {self.destination}"


@dataclass(frozen=True)
class Launch:
    """Runs one of our kernels."""

    problem: Problem
    scheduler: Scheduler | None  # None: the schedule is the user's
    choice: Choice
    variant: Variant
    arguments: tuple[Value, ...]  # one for each input of the problem's math
    outputs: tuple[Tensor, ...]
    temporaries: tuple[Tensor, ...]  # the scratch, then the counters
    cuts: tuple[Cut, ...] = ()  # before it

    def __str__(self) -> str:
        results = _listed((*self.outputs, *self.temporaries))
        call = f"launch {self.choice.scheduler}({_listed(self.arguments)}) -> {results}"
        return _after(self.cuts, call)


@dataclass(frozen=True)
class Call:
    """Leaves one op to PyTorch."""

    tensor: Tensor
    strides: Shape
    call: LibraryCall
    operands: tuple[Operand, ...]
    cuts: tuple[Cut, ...] = ()

    def __str__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.call.options)
        call = f"library {self.call.name}({_listed((*self.operands, *options))})"
        return _after(self.cuts, f"{self.tensor} = {call}")


@dataclass(frozen=True)
class Return:
    tensors: tuple[Tensor, ...]

    def __str__(self) -> str:
        return f"return {_listed(self.tensors)}".rstrip()


Statement = Allocate | Counters | Free | View | Copy | Launch | Call | Return


@dataclass(frozen=True)
class HostProgram:
    arguments: tuple[Value, ...]
    body: tuple[Statement, ...]

    @property
    def launches(self) -> list[Launch]:
        return [statement for statement in self.body if isinstance(statement, Launch)]

    def __str__(self) -> str:
        declared = (
            f"{x}: {_described(x) if isinstance(x, Tensor) else x.dtype.value}"
            for x in self.arguments
        )
        lines = (f"  {line}" for statement in self.body for line in str(statement).splitlines())
        return "\n".join([f"program({', '.join(declared)}):", *lines])


def _described(tensor: Tensor, strides: Shape | None = None) -> str:
    text = f"{tensor.dtype.value}[{_listed(tensor.shape)}]"
    if strides is None or is_packed(tensor.shape, strides, None):
        return text
    return f"{text} with strides ({_listed(strides)})"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _after(cuts: Iterable[Cut], text: str) -> str:
    return "\n".join([*(f"# {cut}" for cut in cuts), text])
