"""Runs host programs, by turning each into a straight-line Python function.

The source holds only numbered variables. Shapes, kernels and all else are constants in its scope,
so no user's text reaches it, and programs that differ only in their sizes share one code object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple, assert_never

import torch

from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import LibraryCall, Math, ScalarInput, Stage
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem, Target
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.runtime import binaries, host, library, reference, workspace
from fuser_dsl.runtime.layouts import Shape
from fuser_dsl.runtime.registry import Scheduler
from fuser_dsl.runtime.stats import counts

Function = Callable[..., list[torch.Tensor]]  # takes the device, then the program's arguments


class Run(NamedTuple):
    """One launch, or one call of a whole fusion, as `executor.recording` reports it."""

    problem: Problem
    scheduler: Scheduler | None
    arguments: list[Any]


recorders: dict[int, list[Run]] = {}  # the open recordings of launches, by their ids


class Evaluator:
    """Translates a program one statement at a time, and can run each as it comes."""

    def __init__(
        self,
        arguments: Sequence[host.Value],
        allocate: Callable[..., torch.Tensor] = torch.empty_strided,
    ) -> None:
        self._variables: dict[host.Value, str] = {}
        self._scope: dict[str, Any] = {
            "allocate": allocate,
            "counters": workspace.counters,
            "counts": counts,
            "expect": _expect,
            "recorders": recorders,
        }
        self._parameters = ["device", *map(self._name, arguments)]
        self._lines = [self._converted(x) for x in arguments if isinstance(x, host.Scalar)]
        self._frame: dict[str, Any] = {}

    def add(self, statement: host.Statement) -> list[str]:
        """Appends a statement to the function, loading its kernel if it has one."""
        lines = self._translate(statement)
        self._lines += lines
        return lines

    def function(self) -> Function:
        """The statements so far, which must end in a `Return`."""
        header = f"def program({', '.join(self._parameters)}):"
        exec(_code("\n    ".join([header, *self._lines, "return results"])), self._scope)
        function: Function = self._scope.pop("program")
        return function

    def start(self, device: torch.device, args: Sequence[Any]) -> None:
        """Gives the arguments for the `step`s that follow."""
        self._frame = dict(zip(self._parameters, (device, *args), strict=True))
        exec(_code("\n".join(self._lines)), self._scope, self._frame)

    def step(self, statement: host.Statement) -> None:
        """Adds a statement and runs it."""
        exec(_code("\n".join(self.add(statement))), self._scope, self._frame)

    def strides(self, tensor: host.Tensor) -> Shape:
        """Those of a tensor that a step has made."""
        return tuple(self._frame[self._name(tensor)].stride())

    def finish(self) -> list[torch.Tensor]:
        """What the last step returned."""
        frame, self._frame = self._frame, {}
        results: list[torch.Tensor] = frame["results"]
        return results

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
            case host.Call(call, operands, results):
                run = constant(partial(_call, call, [position for position, _ in results]))
                made = self._names(tensor for _, tensor in results)
                return [f"[{made}] = {run}(device, [{self._names(operands)}])"]
            case host.Expect(tensor, strides):
                wanted = self._constant((tensor.shape, strides, tensor.dtype.torch_dtype))
                return [f"{name(tensor)} = expect({name(tensor)}, {wanted})"]
            case host.Compute(scalar, value, parameters):
                run = constant(_scalar_function(value, [x for x, _ in parameters]))
                return [f"{name(scalar)} = {run}({self._names(x for _, x in parameters)})"]
            case host.Return(tensors):
                return [f"results = [{self._names(tensors)}]"]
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


def guarded(function: Function, target: Target) -> Function:
    """Kernels run on the current CUDA device, so where there are several, make ours current."""
    if not target.is_cuda or torch.cuda.device_count() < 2:
        return function

    def on_device(device: torch.device, *args: Any) -> list[torch.Tensor]:
        with torch.cuda.device(device):
            return function(device, *args)

    return on_device


@lru_cache(maxsize=4096)
def _code(source: str) -> CodeType:
    return compile(source, "<host program>", "exec")


def _record(problem: Problem, scheduler: Scheduler | None, arguments: list[Any]) -> None:
    for runs in list(recorders.values()):
        runs.append(Run(problem, scheduler, arguments))


def _call(
    call: LibraryCall, positions: Sequence[int], device: torch.device, operands: list[Any]
) -> list[torch.Tensor]:
    """The math has fixed the types, so autocast must not change them."""
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return _call(call, positions, device, operands)
    plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in operands]
    results = library.results(call, plain)
    return [results[position].to(device) for position in positions]


def _expect(x: torch.Tensor, wanted: tuple[Shape, Shape, torch.dtype]) -> torch.Tensor:
    shape, strides, dtype = wanted
    assert x.shape == shape, f"a library call gave shape {x.shape}, where the math says {shape}"
    if x.stride() == strides and x.dtype is dtype and not x.data_ptr() % MAX_ALIGNMENT:
        return x
    return torch.empty_strided(shape, strides, dtype=dtype, device=x.device).copy_(x)


def _scalar_function(value: Expr, parameters: Sequence[Expr]) -> Callable[..., object]:
    stage = Stage("scalar", "scalar", (), (value.dtype,), (value,))
    math = Math({0: stage}, tuple(ScalarInput("", x) for x in parameters), (Ref(0),))
    return lambda *args: reference.evaluate(math, args, float64=False)[0].item()
