"""Runs host programs, by turning each into a Python function.

The source holds only numbered variables. Shapes, kernels and all else are constants in its scope,
so no user's text reaches it, and programs that differ only in their sizes share one code object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple, assert_never

import torch

from fuser_dsl import library
from fuser_dsl.distributed import communication
from fuser_dsl.errors import InputError
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem, Target
from fuser_dsl.lowering.names import kernel_name
from fuser_dsl.planning import host, layouts
from fuser_dsl.planning.registry import Scheduler
from fuser_dsl.runtime import contexts, verification, workspace
from fuser_dsl.runtime.stats import counts

Function = Callable[..., list[torch.Tensor]]  # takes the device, then the program's arguments
Allocator = Callable[[layouts.Shape, layouts.Shape, torch.dtype], torch.Tensor]


class Run(NamedTuple):
    """One launch, or one call of a whole fusion, as `executor.recording` reports it."""

    problem: Problem
    scheduler: Scheduler | None
    arguments: list[Any]


recorders: dict[int, list[Run]] = {}  # the open recordings of launches, by their ids


def allocator(target: Target) -> Allocator:
    """For the current device. It is `torch.empty_strided` without the dispatcher's host time."""
    found: Allocator = getattr(torch._C._dynamo.guards, f"_empty_strided_{target.kind}")
    return found


def why_not(program: host.HostProgram, target: Target) -> str | None:
    """Why the program cannot run in this process."""
    if target.is_cuda and not torch.cuda.is_available():
        return "it is for a CUDA device, and there is none here"
    return communication.shortage(program.processes)


def function_of(
    program: host.HostProgram,
    target: Target,
    allocate: Allocator | None = None,
) -> Function:
    """The program as a function. Its kernels are loaded now, and compiled if need be."""
    if reason := why_not(program, target):
        raise InputError(f"The program cannot run: {reason}.")
    function = Translator(allocate or allocator(target), target.is_cuda).function(program)
    if not target.is_cuda:
        return function
    if not any(isinstance(statement, host.SetStream) for statement in program.statements):
        return on_its_gpu(function)
    on_device = on_its_gpu(function)

    def restoring_stream(device: torch.device, *args: Any) -> list[torch.Tensor]:
        with torch.cuda.stream(torch.cuda.current_stream(device)):
            return on_device(device, *args)

    return restoring_stream


def on_its_gpu(function: Function) -> Function:
    """Kernels run on the current device."""

    def on_device(device: torch.device, *args: Any) -> list[torch.Tensor]:
        with torch.cuda.device(device):
            return function(device, *args)

    return function if torch.cuda.device_count() < 2 else on_device


class Translator:
    def __init__(self, allocate: Allocator | None, has_streams: bool) -> None:
        self._has_streams, self._device = has_streams, "device"
        self._variables: dict[host.Variable, str] = {}
        self._scope: dict[str, Any] = {
            "allocate": allocate,
            "bind": contexts.bind,
            "counters": workspace.counters,
            "counts": counts,
            "cuda": torch.cuda,
            "mark_written": torch._C._increment_version,
            "pooled": _pooled_stream,
            "profiler": torch.autograd.profiler,
            "recorders": recorders,
            "thread": contexts.thread,
        }

    def function(self, program: host.HostProgram) -> Function:
        self._given = set(program.arguments)
        parameters = self._names(program.arguments)
        scalars = (host.Let(x, x) for x in program.arguments if isinstance(x, host.Scalar))
        return self._define(parameters, self._block([*scalars, *program.body]))

    def _define(self, parameters: str, body: list[str]) -> Function:
        lines = [f"def program(device, {parameters}):"]
        if self._has_streams:
            lines.append("    if not thread.has_context: bind(device)")
        exec(_code("\n".join(lines + body)), self._scope)
        function: Function = self._scope.pop("program")
        return function

    def _block(self, body: Iterable[host.Statement]) -> list[str]:
        lines = [line for statement in body for line in self._translate(statement)]
        return [f"    {line}" for line in lines or ["pass"]]

    def _translate(self, s: host.Statement) -> list[str]:
        name, constant = self._name, self._constant
        match s:
            case host.Let(scalar, value):
                return [f"{name(scalar)} = {self._converted(scalar, name(value))}"]
            case host.Allocate(tensor, strides):
                shape, dtype = constant(tensor.shape), constant(tensor.dtype.torch_dtype)
                call = f"allocate({shape}, {constant(strides)}, {dtype})"
                return [f"{name(tensor)} = {call}"]
            case host.Counters(tensor):
                return [f"{name(tensor)} = counters({constant(tensor.shape[0])}, {self._device})"]
            case host.Free(tensor):
                return [f"del {name(tensor)}"]
            case host.View(tensor, base, strides, offset):
                start = f", {name(base)}.storage_offset() + {constant(offset)}" if offset else ""
                geometry = f"{constant(tensor.shape)}, {constant(strides)}{start}"
                return [f"{name(tensor)} = {name(base)}.detach().as_strided({geometry})"]
            case host.Select(tensor, base, index):
                return [f"{name(tensor)} = {name(base)}.detach().select(0, {name(index)})"]
            case host.Copy(destination, source):
                # Unlike a copy from the host, a fill does not wait for the stream.
                method = "copy_" if source.shape else "fill_"
                return [f"{name(destination)}.detach().{method}({name(source)}.detach())"]
            case host.Launch():
                return self._launch(s)
            case host.Call(tensor, None, call, operands):
                run = constant(partial(library.run_into, call))
                return [f"{run}([{self._names(operands)}], {name(tensor)})"]
            case host.Call():
                run = constant(partial(_call, s))
                return [f"{name(s.tensor)} = {run}([{self._names(s.operands)}])"]
            case host.Post(execute, arguments, outputs):
                call = f"{constant(execute)}([{self._names(arguments)}], device=device)"
                return [f"[{self._names(outputs)}] = {call}"]
            case host.For(index, count, body):
                return [f"for {name(index)} in range({name(count)}):", *self._block(body)]
            case host.If(condition, body, otherwise):
                then = [f"if {name(condition)}:", *self._block(body)]
                return [*then, "else:", *self._block(otherwise)]
            case host.GetStream() | host.SetStream() | host.Synchronize():
                return [self._on_streams(s)] if self._has_streams else []
            case host.Collective(work, kind, team, destination, source, root, reducer):
                begin = constant(partial(communication.collective, kind, team, reducer))
                return [f"{name(work)} = {begin}({self._names([destination, source, root])})"]
            case host.Exchange(work, messages, team):
                each = (
                    f"({constant(m.kind)}, {self._names([m.tensor, m.peer])})" for m in messages
                )
                begin = constant(partial(communication.exchange, team))
                return [f"{name(work)} = {begin}([{', '.join(each)}])"]
            case host.Wait(work):
                return [f"{name(work)}.wait()"]
            case host.Return(tensors):
                return [f"return [{self._names(tensors)}]"]
        assert_never(s)

    def _launch(self, launch: host.Launch) -> list[str]:
        record = self._constant(partial(_record, launch.problem, launch.scheduler))
        return [
            f"if recorders: {record}([{self._names(launch.arguments)}])",
            self._kernel_call(launch),
            "counts.launches += 1",
            *self._marking(launch),
        ]

    def _marking(self, launch: host.Launch) -> list[str]:
        """Tells autograd of the arguments that a kernel has overwritten."""
        written = [x for x in launch.outputs if x in self._given]
        return [f"mark_written([{self._names(written)}])"] if written else []

    def _kernel_call(self, launch: host.Launch) -> str:
        tensors = [x for x in launch.arguments if isinstance(x, host.Tensor)]
        scalars = [x for x in launch.arguments if isinstance(x, host.Scalar)]
        sizes = launch.variant.size_arguments(launch.problem).values()
        addresses = map(self._address, [*tensors, *launch.outputs, *launch.temporaries])
        operands = ", ".join([*addresses, *map(self._name, scalars), *map(self._name, sizes)])
        entry = verification.entry_of(launch)
        ranged = partial(_profiled, kernel_name(launch.problem.math), entry)
        plain, profiled = self._constant(entry), self._constant(ranged)
        return f"({profiled} if profiler._is_profiler_enabled else {plain})({operands})"

    def _address(self, tensor: host.Tensor) -> str:
        """Any tensor that starts where this one does."""
        return self._name(tensor)

    def _converted(self, scalar: host.Scalar, given: str) -> str:
        kind = float if scalar.dtype.is_float else int if scalar.dtype.is_integer else bool
        return f"{kind.__name__}({given})"

    def _on_streams(self, s: host.GetStream | host.SetStream | host.Synchronize) -> str:
        if isinstance(s.stream, host.PooledStream):
            stream = f"pooled(device, {self._name(s.stream.number)})"
        else:
            stream = self._name(s.stream)
        if isinstance(s, host.GetStream):
            return f"{stream} = cuda.current_stream(device)"
        if isinstance(s, host.SetStream):
            return f"cuda.set_stream({stream})"
        return f"cuda.current_stream(device).wait_stream({stream})"

    def _name(self, x: host.Operand | host.Variable) -> str:
        if isinstance(x, host.Variable):
            return self._variables.setdefault(x, f"v{len(self._variables)}")
        if isinstance(x, host.Formula):
            return f"({self._name(x.left)} {x.sign} {self._name(x.right)})"
        return self._constant(x)

    def _names(self, operands: Iterable[host.Operand]) -> str:
        return ", ".join(map(self._name, operands))

    def _constant(self, value: object) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name


@lru_cache(maxsize=4096)
def _code(source: str) -> CodeType:
    return compile(source, "<host program>", "exec")


@cache
def _pooled_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _record(problem: Problem, scheduler: Scheduler | None, arguments: list[Any]) -> None:
    for runs in list(recorders.values()):
        runs.append(Run(problem, scheduler, arguments))


def _profiled(name: str, entry: Callable[..., object], *operands: object) -> None:
    with torch._C._profiler._RecordFunctionFast(name):
        entry(*operands)


def _call(statement: host.Call, operands: list[Any]) -> torch.Tensor:
    """Kernels check nothing, so the result must be just what they were planned for."""
    x, strides = library.run(statement.call, operands), statement.strides or ()
    shape, dtype = statement.tensor.shape, statement.tensor.dtype.torch_dtype
    assert x.shape == shape and x.dtype is dtype, (str(statement), x.shape, x.dtype)
    if x.stride() == strides and not x.data_ptr() % MAX_ALIGNMENT:
        return x
    if layouts.layout_of(x) == layouts.layout(shape, strides):
        return x
    return torch.empty_strided(shape, strides, dtype=dtype, device=x.device).copy_(x)
