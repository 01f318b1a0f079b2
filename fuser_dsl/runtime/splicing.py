"""Splices host programs, and calls of other functions, into one function without branches.

All shapes are constant, so a view is only a note of where its elements lie. Kernels take addresses,
and so a view becomes a tensor only if a call or the caller wants one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser_dsl.errors import InputError
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Target
from fuser_dsl.planning import host, layouts
from fuser_dsl.planning.layouts import Shape
from fuser_dsl.runtime import evaluator, lifetimes
from fuser_dsl.runtime.lifetimes import Buffer, Line

_IDLE_SHARE = 0.01  # of the arguments' bytes: what dead buffers may hold while they await reuse


class Geometry(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> Geometry:
        return Geometry(tuple(x.shape), x.stride(), x.dtype)

    @property
    def bytes(self) -> int:
        return layouts.span(self.shape, self.strides) * self.dtype.itemsize


@dataclass(eq=False)
class Value:
    """A variable of the function. With a geometry, it is a tensor that kernels can be given."""

    name: str
    geometry: Geometry | None = None
    check: str | None = None  # the line that must run before the geometry is relied on
    views: dict[tuple[Geometry, int], View] = field(default_factory=dict)


@dataclass(eq=False)
class View:
    base: Value
    geometry: Geometry
    offset: int  # in elements, from the first of `base`
    name: str | None = None  # once it has been made a tensor


class Splicer(evaluator.Translator):
    """Each method adds lines. Whatever is not a `Value` or a `View` is a constant."""

    def __init__(self) -> None:
        super().__init__(None, has_streams=False)
        self._scope["reinterpret"] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
        self.gpu: torch.device | None = None  # the one that its CUDA kernels run on
        self._lines: list[Line] = []
        self._arguments: list[Value] = []
        self._bound: dict[host.Variable, Any] = {}  # of the program that is being spliced
        self._count = self._launches = 0
        self._addressed: set[Value] = set()

    @property
    def addressed(self) -> list[int]:
        """The places of the arguments whose alignment kernels rely on."""
        return sorted(self.places_of(self._addressed))

    def places_of(self, values: Iterable[Any]) -> set[int]:
        """Of the arguments that any of these are, or are views of."""
        bases = {
            x.base if isinstance(x, View) else x for x in values if isinstance(x, Value | View)
        }
        return {place for place, x in enumerate(self._arguments) if x in bases}

    def argument(self, geometry: Geometry | None) -> Value:
        """The next one. The caller answers for its geometry."""
        self._arguments.append(Value(self._variable(), geometry))
        return self._arguments[-1]

    def view(self, x: Value | View, geometry: Geometry, offset: int) -> View:
        base, start = (x.base, x.offset + offset) if isinstance(x, View) else (x, offset)
        self.rely_on(base)
        return base.views.setdefault((geometry, start), View(base, geometry, start))

    def call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_pure: bool,
    ) -> Value:
        """A pure function keeps no hold of its arguments, and stays on the current stream."""
        operands = [*map(self._spelled, args), *([f"**{self._spelled(kwargs)}"] * bool(kwargs))]
        result = Value(self._variable())
        text = f"{result.name} = {self._constant(function)}({', '.join(operands)})"
        self._lines.append(Line(text, allocates=True, is_opaque=not is_pure))
        return result

    def item(self, results: Value, place: int) -> Value:
        result = Value(self._variable())
        self._lines.append(Line(f"{result.name} = {results.name}[{place:d}]"))
        return result

    def expect(self, x: Value, geometry: Geometry) -> None:
        """Kernels will find the result of a call aligned and like this, if need be in a copy."""
        shape, strides, dtype = map(self._constant, geometry)
        differences = f".stride() != {strides}", f".shape != {shape}", f".dtype is not {dtype}"
        tests = (x.name + test for test in (*differences, f".data_ptr() % {MAX_ALIGNMENT}"))
        conformed = f"{self._constant(_conformed)}({x.name}, {self._constant(geometry)})"
        x.geometry, x.check = geometry, f"if {' or '.join(tests)}: {x.name} = {conformed}"

    def rely_on(self, x: Value | View) -> None:
        """From here on, it is sure to have its geometry."""
        if isinstance(x, Value) and x.check:
            self._lines.append(Line(x.check))
            x.check = None

    def own(self, x: Value, geometry: Geometry, device: torch.device) -> None:
        """The last call always returns a new tensor like this, whose memory can be used again."""
        x.geometry = geometry
        self._lines[-1].buffer = self._buffer(x, device)

    def splice(
        self, program: host.HostProgram, target: Target, device: torch.device, args: Sequence[Any]
    ) -> list[Any]:
        """Adds a program without loops or streams, and gives its results."""
        self._bound = dict(zip(program.arguments, args, strict=True))
        self._device, self._given = self._constant(device), set(program.arguments)
        self.gpu = device if target.is_cuda else self.gpu
        for x in program.arguments:
            if isinstance(x, host.Scalar):
                given, self._bound[x] = self._spelled(self._bound[x]), Value(self._variable())
                self._lines.append(Line(f"{self._name(x)} = {self._converted(x, given)}"))
        for statement in program.body:
            match statement:
                case host.Allocate(tensor, strides):
                    self._bound[tensor] = self._allocate(_geometry(tensor, strides), target, device)
                case host.View(tensor, base, strides, offset):
                    geometry = _geometry(tensor, strides)
                    self._bound[tensor] = self.view(self._bound[base], geometry, offset)
                case host.Launch():
                    self._lines.append(Line(self._kernel_call(statement)))
                    self._lines += map(Line, self._marking(statement))
                    self._launches += 1
                case host.Free() | host.Return():
                    pass
                case _:
                    is_opaque = not isinstance(statement, host.Copy | host.Counters)
                    lines = self._translate(statement)
                    self._lines += [Line(text, is_opaque=is_opaque) for text in lines]
        return [self._bound[x] for x in program.results]

    def finish(self, results: Any) -> Callable[[list[Any]], Any]:
        """The function. It empties its list of arguments, so that each can be freed early."""
        returned = self._spelled(results, self._returned)
        given = f"[{', '.join(x.name for x in self._arguments)}] = arguments; arguments.clear()"
        end = f"counts.launches += {self._launches}; return {returned}"
        lines = [Line(given), *self._lines, Line(end, is_opaque=True)]
        size = sum(x.geometry.bytes for x in self._arguments if x.geometry)
        lifetimes.reuse_buffers(lines, int(_IDLE_SHARE * size))
        body = [f"    {text}" for text in lifetimes.with_frees(lines)]
        self._has_streams = self.gpu is not None
        function = self._define("arguments", body)
        return partial(evaluator.on_its_gpu(function) if self.gpu else function, self.gpu)

    def _allocate(self, geometry: Geometry, target: Target, device: torch.device) -> Value:
        x, operands = Value(self._variable(), geometry), ", ".join(map(self._constant, geometry))
        text = f"{x.name} = {self._constant(evaluator.allocator(target))}({operands})"
        self._lines.append(Line(text, allocates=True, buffer=self._buffer(x, device), is_free=True))
        return x

    def _buffer(self, x: Value, device: torch.device) -> Buffer:
        assert x.geometry
        shape, strides, dtype = x.geometry
        over = f"reinterpret({{}}, {self._constant(shape)}, {self._constant(strides)})"
        return Buffer(x.name, x.geometry.bytes, (dtype, device), (shape, strides), over)

    def _address(self, tensor: host.Tensor) -> str:
        x = self._bound.get(tensor)
        if not isinstance(x, Value | View):
            return self._name(tensor)
        base = x.base if isinstance(x, View) else x
        self.rely_on(base)
        self._addressed.add(base)
        return self._tensor(x) if isinstance(x, View) and x.offset else base.name

    def _tensor(self, x: Value | View) -> str:
        if isinstance(x, Value):
            return x.name
        if x.name is None:
            x.name = self._variable()
            operands = ", ".join(map(self._constant, (*x.geometry[:2], x.offset)))
            text = f"{x.name} = reinterpret({x.base.name}, {operands})"
            self._lines.append(Line(text, alias=(x.name, x.base.name)))
        return x.name

    def _returned(self, x: Value | View) -> str:
        """Autograd must know a view of an argument for one, and notice when that is updated."""
        if not (isinstance(x, View) and x.base in self._arguments):
            return self._tensor(x)
        shape, strides = map(self._constant, x.geometry[:2])
        start = f", {x.base.name}.storage_offset() + {x.offset:d}" if x.offset else ""
        return f"{x.base.name}.as_strided({shape}, {strides}{start})"

    def _spelled(self, x: Any, tensor: Callable[[Value | View], str] | None = None) -> str:
        if isinstance(x, Value | View):
            return (tensor or self._tensor)(x)
        if is_constant(x):
            return self._constant(x)
        if isinstance(x, Mapping):
            pairs = (f"{self._constant(k)}: {self._spelled(y, tensor)}" for k, y in x.items())
            return f"{{{', '.join(pairs)}}}"
        items = "".join(f"{self._spelled(y, tensor)}, " for y in x)
        return f"({items})" if isinstance(x, tuple) else f"[{items}]"

    def _name(self, x: host.Operand | host.Variable) -> str:
        if not isinstance(x, host.Variable):
            return super()._name(x)
        if x not in self._bound:
            self._bound[x] = Value(self._variable())
        return self._spelled(self._bound[x])

    def _variable(self) -> str:
        self._count += 1
        return f"v{self._count}"


def is_constant(x: Any) -> bool:
    items: Iterable[Any] = x.values() if isinstance(x, Mapping) else x
    if isinstance(x, list | tuple | Mapping):
        return all(map(is_constant, items))
    return not isinstance(x, Value | View)


def _geometry(tensor: host.Tensor, strides: Shape) -> Geometry:
    return Geometry(tensor.shape, strides, tensor.dtype.torch_dtype)


def _conformed(x: Tensor, wanted: Geometry) -> Tensor:
    if (x.shape, x.dtype) != (wanted.shape, wanted.dtype):
        raise InputError(
            f"An op that is left to PyTorch returned a {x.dtype} tensor of shape {tuple(x.shape)}, "
            f"but it was traced as {wanted.dtype} of shape {wanted.shape}."
        )
    return x.new_empty_strided(wanted.shape, wanted.strides).copy_(x)
