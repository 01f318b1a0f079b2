"""Runs host programs, by turning each into a straight-line Python function.

The source holds only numbered variables. Shapes, kernels and all else are constants in its scope,
so no user's text reaches it, and programs that differ only in their sizes share one code object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple, assert_never

import torch

from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem, Target
from fuser_dsl.runtime import binaries, host, layouts, library, workspace
from fuser_dsl.runtime.registry import Scheduler
from fuser_dsl.runtime.stats import counts

Function = Callable[..., list[torch.Tensor]]  # takes the device, then the program's arguments


class Run(NamedTuple):
    """One launch, or one call of a whole fusion, as `executor.recording` reports it."""

    problem: Problem
    scheduler: Scheduler | None
    arguments: list[Any]


recorders: dict[int, list[Run]] = {}  # the open recordings of launches, by their ids


def function_of(
    program: host.HostProgram,
    target: Target,
    allocate: Callable[..., torch.Tensor] = torch.empty_strided,
) -> Function:
    """The program as a function. Its kernels are loaded now, and compiled if need be."""
    function = _Translator(allocate).function(program)
    if not target.is_cuda or torch.cuda.device_count() < 2:
        return function

    def on_device(device: torch.device, *args: Any) -> list[torch.Tensor]:
        with torch.cuda.device(device):  # kernels run on the current one
            return function(device, *args)

    return on_device


class _Translator:
    def __init__(self, allocate: Callable[..., torch.Tensor]) -> None:
        self._variables: dict[host.Value, str] = {}
        self._scope: dict[str, Any] = {
            "allocate": allocate,
            "counters": workspace.counters,
            "counts": counts,
            "recorders": recorders,
        }

    def function(self, program: host.HostProgram) -> Function:
        lines = [f"def program(device, {self._names(program.arguments)}):"]
        lines += [self._converted(x) for x in program.arguments if isinstance(x, host.Scalar)]
        lines += [line for statement in program.body for line in self._translate(statement)]
        exec(_code("\n    ".join(lines)), self._scope)
        function: Function = self._scope.pop("program")
        return function

    def _translate(self, s: host.Statement) -> list[str]:
        name, constant = self._name, self._constant
        match s:
            case host.Allocate(tensor, strides):
                shape, dtype = constant(tensor.shape), constant(tensor.dtype.torch_dtype)
                call = f"allocate({shape}, {constant(strides)}, dtype={dtype}, device=device)"
                return [f"{name(tensor)} = {call}"]
            case host.Counters(tensor):
                return [f"{name(tensor)} = counters({constant(tensor.shape[0])}, device)"]
            case host.Free(tensor):
                return [f"del {name(tensor)}"]
            case host.View(tensor, base, strides, offset):
                start = f", {name(base)}.storage_offset() + {constant(offset)}" if offset else ""
                geometry = f"{constant(tensor.shape)}, {constant(strides)}{start}"
                return [f"{name(tensor)} = {name(base)}.detach().as_strided({geometry})"]
            case host.Copy(destination, source):
                # Unlike a copy from the host, a fill does not wait for the stream.
                method = "copy_" if source.shape else "fill_"
                return [f"{name(destination)}.detach().{method}({name(source)}.detach())"]
            case host.Launch():
                return self._launch(s)
            case host.Call():
                run = constant(partial(_call, s))
                return [f"{name(s.tensor)} = {run}([{self._names(s.operands)}])"]
            case host.Return(tensors):
                return [f"return [{self._names(tensors)}]"]
        assert_never(s)

    def _launch(self, launch: host.Launch) -> list[str]:
        tensors = [x for x in launch.arguments if isinstance(x, host.Tensor)]
        scalars = [x for x in launch.arguments if isinstance(x, host.Scalar)]
        sizes = launch.variant.size_arguments(launch.problem).values()
        operands = self._names([*tensors, *launch.outputs, *launch.temporaries, *scalars, *sizes])
        record = self._constant(partial(_record, launch.problem, launch.scheduler))
        return [
            f"if recorders: {record}([{self._names(launch.arguments)}])",
            f"{self._constant(binaries.load(launch.variant.program))}({operands})",
            "counts.launches += 1",
        ]

    def _converted(self, scalar: host.Scalar) -> str:
        kind = "float" if scalar.dtype.is_float else "int" if scalar.dtype.is_integer else "bool"
        return f"{self._name(scalar)} = {kind}({self._name(scalar)})"

    def _name(self, operand: host.Operand) -> str:
        if isinstance(operand, host.Tensor | host.Scalar):
            return self._variables.setdefault(operand, f"v{len(self._variables)}")
        return self._constant(operand)

    def _names(self, operands: Iterable[host.Operand]) -> str:
        return ", ".join(map(self._name, operands))

    def _constant(self, value: object) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name


@lru_cache(maxsize=4096)
def _code(source: str) -> CodeType:
    return compile(source, "<host program>", "exec")


def _record(problem: Problem, scheduler: Scheduler | None, arguments: list[Any]) -> None:
    for runs in list(recorders.values()):
        runs.append(Run(problem, scheduler, arguments))


def _call(statement: host.Call, operands: list[Any]) -> torch.Tensor:
    """Kernels check nothing, so the result must be just what they were planned for."""
    x = library.run(statement.call, operands)
    shape, dtype = statement.tensor.shape, statement.tensor.dtype.torch_dtype
    assert x.shape == shape and x.dtype is dtype, (str(statement), x.shape, x.dtype)
    if x.stride() == statement.strides and not x.data_ptr() % MAX_ALIGNMENT:
        return x
    if layouts.layout_of(x) == layouts.layout(shape, statement.strides):
        return x
    return torch.empty_strided(shape, statement.strides, dtype=dtype, device=x.device).copy_(x)
