"""`host.Program`: a host program that a user writes, a statement at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import torch

from fuser_dsl import library
from fuser_dsl.distributed.drafts import Draft
from fuser_dsl.errors import DefinitionError, InputError
from fuser_dsl.host.collectives import Collectives
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import LibraryCall, Math, ScalarInput
from fuser_dsl.ir.scalar import parameter
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.ops.core import AnyType, as_dtype, as_int, as_list
from fuser_dsl.planning import arguments, host, layouts
from fuser_dsl.planning.planner import Planner
from fuser_dsl.runtime import evaluator

Argument = host.Tensor | host.Number


class Program(Collectives):
    """Each method adds a statement, and `run` runs them. Shapes are constant.

    >>> program = Program()
    >>> x = program.input([2, 3], name="x")
    >>> program.output(program.select(x, 1))
    >>> program.run([torch.eye(2, 3)])
    [tensor([0., 1., 0.])]
    """

    def __init__(self, device: str | torch.device = "cpu") -> None:
        super().__init__()
        self._device, self._target = device, arguments.resolve_target(device)
        self._signature = Draft()  # math with the same inputs, against which calls are checked
        self._inputs: list[host.Value] = []
        self._outputs: list[host.Tensor] = []
        self._compiled: tuple[host.HostProgram, Math, evaluator.Function] | None = None

    def input(
        self, shape: Sequence[int], dtype: AnyType = DataType.Float, name: str = "input"
    ) -> host.Tensor:
        """The next argument, a tensor."""
        self._require_outermost("input")
        tensor = self._tensor(name, shape, dtype)
        self._blocks.lay_out(tensor, layouts.packed_strides(tensor.shape))
        self._signature.input(tensor.name, list(map(index.lift, tensor.shape)), tensor.dtype)
        self._inputs.append(tensor)
        return tensor

    def scalar(self, dtype: AnyType = DataType.Int, name: str = "scalar") -> host.Scalar:
        """The next argument, a number. Numbers have `+ - * // % < <= > >=` and `equals`."""
        self._require_outermost("scalar")
        scalar = self._blocks.define(host.Scalar(self._blocks.name(name), as_dtype(dtype)))
        self._signature.inputs.append(
            ScalarInput(scalar.name, parameter(len(self._inputs), scalar.dtype))
        )
        self._inputs.append(scalar)
        return scalar

    def output(self, *tensors: host.Tensor) -> None:
        """The next results."""
        self._require_outermost("output")
        self._outputs += list(map(self._blocks.tensor, tensors))

    def allocate(
        self, shape: Sequence[int], dtype: AnyType = DataType.Float, name: str = "buffer"
    ) -> host.Tensor:
        tensor = self._tensor(name, shape, dtype)
        self._blocks.add(host.Allocate(tensor, layouts.packed_strides(tensor.shape)))
        return tensor

    def free(self, x: host.Tensor) -> None:
        if not self._blocks.is_local(self._blocks.tensor(x)) or x in self._outputs:
            raise DefinitionError(f"free: {x} is an output, or was made outside this block.")
        self._blocks.add(host.Free(x))

    def select(self, x: host.Tensor, index: host.Number) -> host.Tensor:
        """The view `x[index]`."""
        shape, index = self._blocks.tensor(x).shape, self._blocks.number(index)
        if not shape or (isinstance(index, int) and not -shape[0] <= index < shape[0]):
            raise DefinitionError(f"select: {x} has shape {list(shape)}, and no index {index}.")
        self._blocks.add(
            host.Select(chunk := self._tensor(f"{x}.chunk", shape[1:], x.dtype), x, index)
        )
        return chunk

    def view(self, x: host.Tensor, shape: Sequence[int]) -> host.Tensor:
        """The same elements in another shape."""
        example, viewed = (
            self._blocks.examples[self._blocks.tensor(x)],
            self._tensor(f"{x}.view", shape, x.dtype),
        )
        if prod(viewed.shape) != example.numel() or not example.is_contiguous():
            raise DefinitionError(
                f"view: {x} must be contiguous, and have {prod(viewed.shape)} elements."
            )
        self._blocks.add(host.View(viewed, x, layouts.packed_strides(viewed.shape), 0))
        return viewed

    def copy(self, destination: host.Tensor, source: host.Tensor) -> None:
        if self._blocks.tensor(destination).shape != self._blocks.tensor(source).shape:
            raise DefinitionError(
                f"copy: {source} has shape {source.shape}, and not {destination.shape}."
            )
        self._written.add(self._blocks.root(destination))
        self._blocks.add(host.Copy(destination, source))

    def matmul(self, a: host.Tensor, b: host.Tensor) -> host.Tensor:
        return self._product("matmul", a, b)

    def linear(
        self, x: host.Tensor, weight: host.Tensor, bias: host.Tensor | None = None
    ) -> host.Tensor:
        return self._product("linear", x, weight, bias)

    def post(self, fusion: FusionDefinition, args: Sequence[Argument]) -> list[host.Tensor]:
        """Runs a fusion on the current stream, as `execute` would."""
        fusion = fusion.copy()
        plan = fusion.explain(self._examples(fusion, args), self._target).host_program
        for declared, given in zip(plan.arguments, args, strict=False):
            if isinstance(declared, host.Tensor) and isinstance(given, host.Tensor):
                self._blocks.examples[declared] = self._blocks.examples[given]
        with self._blocks.block():
            for statement in plan.statements:
                self._blocks.note(statement)
        outputs = [self._tensor(x.name, x.shape, x.dtype) for x in plan.results]
        for tensor, result in zip(outputs, plan.results, strict=True):
            example = self._blocks.examples[result]
            self._blocks.lay_out(tensor, example.stride(), example.storage_offset())
        self._processes = max(self._processes, plan.processes)
        self._blocks.add(host.Post(fusion.execute, tuple(args), tuple(outputs)))
        return outputs

    def launch(self, fusion: FusionDefinition, args: Sequence[Argument]) -> list[host.Tensor]:
        """Allocates the outputs of a fusion that is one kernel, and launches it with no lookup."""
        examples, executor = self._examples(fusion, args), fusion._executor()
        if executor.declarations or fusion._builder.seeds:
            raise DefinitionError("launch: the fusion is sharded, streamed or random. Use `post`.")
        problem, lets = executor.problem(examples, self._target), []
        for declared, x in zip(executor.math.inputs, args, strict=True):
            if isinstance(declared, ScalarInput) and not isinstance(x, host.Tensor):
                lets.append(
                    host.Let(host.Scalar(self._blocks.name(declared.name), declared.value.dtype), x)
                )
        scalars = (let.scalar for let in lets)
        values = [x if isinstance(x, host.Tensor) else next(scalars) for x in args]
        plan = Planner(problem, executor.schedule, arguments=values).program()
        if len(plan.launches) != 1 or any(isinstance(x, host.Call) for x in plan.body):
            raise DefinitionError(
                f"launch: the fusion is not one kernel. Use `post`. Its plan is:\n{plan}"
            )
        for statement in (*lets, *plan.body[:-1]):
            self._blocks.add(statement)
        return list(plan.results)

    @contextmanager
    def loop(self, count: host.Number, name: str = "i") -> Iterator[host.Scalar]:
        """Repeats the block, and gives its index."""
        count = self._blocks.number(count)
        with self._blocks.block() as body:
            yield (
                counter := self._blocks.define(host.Scalar(self._blocks.name(name), DataType.Int))
            )
        self._blocks.add(host.For(counter, count, tuple(body)))

    @contextmanager
    def when(self, condition: host.Scalar | host.Formula) -> Iterator[None]:
        if not isinstance(condition, host.Scalar | host.Formula):
            raise DefinitionError(
                f"when: {condition!r} is known already, so use Python's `if`. To compare a "
                f"number of the program, write `a.equals(b)`, not `a == b`."
            )
        self._blocks.number(condition, whole=False)
        with self._blocks.block() as body:
            yield
        self._blocks.add(host.If(condition, tuple(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        statements = self._blocks.statements
        if not (
            statements and isinstance(branch := statements[-1], host.If) and not branch.otherwise
        ):
            raise DefinitionError("otherwise: it must come right after a `when` block.")
        with self._blocks.block() as body:
            yield
        statements[-1] = replace(branch, otherwise=tuple(body))

    def stream(self, number: host.Number) -> host.Stream:
        """One of a pool of streams. The CPU has none, and runs all statements in order."""
        return host.PooledStream(self._blocks.number(number))

    def get_current_stream(self) -> host.Stream:
        saved = self._blocks.define(host.SavedStream(self._blocks.name("stream")))
        self._blocks.add(host.GetStream(saved))
        return saved

    def set_current_stream(self, stream: host.Stream) -> None:
        """The caller's stream is current again once the program has run."""
        self._blocks.add(host.SetStream(self._stream(stream)))

    def synchronize(self, stream: host.Stream) -> None:
        """Makes the current stream wait for all that is on `stream` so far. The host goes on."""
        self._blocks.add(host.Synchronize(self._stream(stream)))

    def can_run(self) -> tuple[bool, str]:
        """Whether the program can run in this process, and if not, why."""
        unfinished = (f"it never waits for {work}" for work in self._blocks.unfinished)
        reason = next(unfinished, None) or evaluator.why_not(self._program(), self._target)
        return reason is None, reason or ""

    def run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        self._require_outermost("run")
        program = self._program()
        if self._compiled is None or self._compiled[0] != program:
            if not (verdict := self.can_run())[0]:
                raise InputError(f"The program cannot run: {verdict[1]}.")
            self._compiled = (
                program,
                self._signature.math(),
                evaluator.function_of(program, self._target),
            )
        _, signature, function = self._compiled
        arguments.check(signature, args)
        device = arguments.running_device(signature, args, self._device)
        return function(
            device, *(self._given(x, y, device) for x, y in zip(self._inputs, args, strict=True))
        )

    def __str__(self) -> str:
        return str(self._program())

    __repr__ = __str__

    def _program(self) -> host.HostProgram:
        body = (*self._blocks.statements, host.Return(tuple(self._outputs)))
        return host.HostProgram(tuple(self._inputs), body, self._processes)

    def _given(self, declared: host.Value, x: Any, device: torch.device) -> Any:
        """An argument, laid out as the kernels were told."""
        if isinstance(declared, host.Scalar):
            return x
        if x.shape != declared.shape:
            raise InputError(
                f"{declared}: expected shape {declared.shape}, but got {tuple(x.shape)}."
            )
        if layouts.layout_of(x) == layouts.packed(x.shape) and not arguments.needs_copy(x, device):
            return x
        if declared in self._written:
            raise InputError(
                f"{declared} is written in place, so it must be contiguous and aligned."
            )
        return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x.detach())

    def _tensor(self, name: str, shape: Sequence[int], dtype: AnyType) -> host.Tensor:
        sizes = tuple(as_int(size, "a size") for size in as_list(shape, "a shape"))
        if min(sizes, default=0) < 0:
            raise DefinitionError(
                f"the sizes in a host program are constant, and not negative: {shape}."
            )
        return host.Tensor(self._blocks.name(str(name)), as_dtype(dtype), sizes)

    def _product(self, name: str, *operands: host.Tensor | None) -> host.Tensor:
        call = LibraryCall(name, ())
        examples = [self._blocks.examples[self._blocks.tensor(x)] if x else None for x in operands]
        try:
            if len({x.dtype for x in operands if x}) > 1:
                raise RuntimeError("the operands must have one type.")
            made = library.run(call, examples)
        except RuntimeError as error:
            raise DefinitionError(f"{name}({', '.join(map(str, operands))}): {error}") from None
        result = self._tensor(name, made.shape, made.dtype)
        self._blocks.add(host.Call(result, layouts.packed_strides(result.shape), call, operands))
        return result

    def _examples(self, fusion: FusionDefinition, args: Sequence[Argument]) -> list[Any]:
        """Arguments like those that the fusion will get. It is noted which it overwrites."""
        math, examples = fusion._math(), list[Any]()
        for declared, x in zip(
            [*math.inputs, *[None] * len(args)], as_list(args, "the arguments"), strict=False
        ):
            if isinstance(x, int | float):
                examples.append(x)
            elif isinstance(x, host.Scalar | host.Formula):
                if isinstance(declared, ScalarInput) and declared.size is not None:
                    raise DefinitionError(
                        f"shapes depend on {declared.name}, so it must be a constant."
                    )
                self._blocks.number(
                    x, whole=isinstance(declared, ScalarInput) and not declared.value.dtype.is_float
                )
                examples.append(0)
            else:
                examples.append(self._blocks.examples[self._blocks.tensor(x)])
                self._written |= {self._blocks.root(x)} if declared in math.updates else set()
        return examples

    def _stream(self, stream: host.Stream) -> host.Stream:
        if isinstance(stream, host.PooledStream):
            return self.stream(stream.number)
        return self._blocks.use(stream, host.SavedStream)

    def _require_outermost(self, call: str) -> None:
        if self._blocks.depth:
            raise DefinitionError(f"{call} cannot be inside a loop or a branch.")
