"""Declares a region of an ATen graph as a fusion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import getitem
from typing import Any

import sympy
import torch
from torch.fx import Node

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import find
from fuser_dsl.ir.math import LibraryCall, Stage
from fuser_dsl.language import ops
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.ops import core
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.planning import views
from fuser_dsl.pytorch import nodes, products, table
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.regions import Region
from fuser_dsl.pytorch.sizes import Sizes, is_index, plain


def translate(
    region: Region,
    guards: Iterable[sympy.Expr] = (),
    traced: Mapping[sympy.Symbol, int] | None = None,
) -> FusionDefinition:
    """The fusion refuses sizes that break `guards`, or else pins them to their `traced` values."""
    with FusionDefinition() as fd:
        translator = _Translator(fd, region)
        for guard in guards:
            translator.sizes.require(guard, traced or {})
    return fd


class _Translator:
    def __init__(self, fd: FusionDefinition, region: Region) -> None:
        self._fd = fd
        self._values: dict[Node, Any] = {x: self._declare(x) for x in region.inputs}
        self._named = {x for x in self._values.values() if isinstance(x, TensorView)}
        self._stored = set(self._named)
        self.sizes = Sizes(fd, [(value(x), ours) for x, ours in self._values.items()])
        for x in region.inputs:
            self._values[x] = self._name(self._values[x], x.meta.get(nodes.NAMES, [])[1:])
        for node in region.nodes:
            self._values[node] = self._name(self._evaluate(node), node.meta.get(nodes.NAMES, []))
        stored = {node: self._as_output(node) for node in dict.fromkeys(region.outputs)}
        for node in region.outputs:
            fd.add_output(stored[node])

    def _declare(self, node: Node) -> Any:
        traced = value(node)
        if isinstance(traced, torch.Tensor):
            shape = [size if isinstance(size, int) else -1 for size in map(plain, traced.shape)]
            name = node.meta.get(nodes.NAMES, [node.name])[0]
            return self._fd.define_tensor(shape, dtype=traced.dtype).named(name)
        kind = type(nodes.example(traced))
        kind = {torch.SymFloat: float, torch.SymBool: bool}.get(type(traced), kind)
        dtype = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double}[kind]
        return self._fd.define_scalar(dtype=dtype)

    def _name(self, tensor: Any, names: Iterable[str]) -> Any:
        for name in names:
            tensor = (ops.set(tensor) if tensor in self._named else tensor).named(name)
            self._named.add(tensor)
        return tensor

    def _argument(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(self._argument, x))
        if not isinstance(x, Node):
            return x
        return self._values[x] if x in self._values else self.sizes(value(x))

    def _evaluate(self, node: Node) -> Any:
        result = value(node)
        if products.is_product(node):
            return products.translate(*self._argument(node.args))
        if not table.covers(node):
            return self._library_call(node)
        site = table.Site(node, self.sizes)
        if isinstance(result, torch.Tensor) and 0 in map(nodes.example, result.shape):
            return ops.full(site.shape, 0, result.dtype)
        if node.target is getitem:
            return ops.cast(self._values[operand(node)][node.args[1]], result.dtype)
        options = {key: self._argument(x) for key, x in node.kwargs.items()}
        made = table.TABLE[node.target].translate(site, *self._argument(node.args), **options)
        if not isinstance(result, torch.Tensor):
            return made
        made = ops.cast(made, result.dtype)
        if nodes.is_mutation(node):
            self._fd.add_output(self._computed(made), self._input(operand(node)))
        return made

    def _input(self, node: Node) -> TensorView:
        """The tensor as it was declared, before any further name."""
        tensor: TensorView = self._values[node]
        while not tensor._stage.is_input:
            tensor = self._fd._tensor(tensor._stage.reads[0].value)
        return tensor

    def _computed(self, tensor: TensorView) -> TensorView:
        """A tensor with memory of its own, which an input, an output or a view has not."""
        read = views.moved(tensor._stage)
        if tensor in self._stored or (read is not None and not find("clamped", read)):
            tensor = ops.set(tensor)
        self._stored.add(tensor)
        return tensor

    def _as_output(self, node: Node) -> TensorView:
        tensor: TensorView = self._values[node]
        if node.op == "placeholder" or nodes.is_view(node):
            return tensor
        order = nodes.memory_order(value(node))
        if order == sorted(order):
            return self._computed(tensor)
        return ops.stride_order(tensor, [order[::-1].index(axis) for axis in range(len(order))])

    def _library_call(self, node: Node) -> Any:
        """Only a definition of a whole function has these. A program leaves them to its host."""
        result = value(node)
        if not isinstance(result, torch.Tensor):
            return None  # each of several results is a call of its own
        call, position = (operand(node), node.args[1]) if node.target is getitem else (node, 0)
        known = all(map(is_index, result.shape)) and not nodes.depends_on_data(node)
        if not (known and isinstance(call.target, torch._ops.OpOverload)):
            what = "a constant tensor" if node.op == "get_attr" else nodes.op_name(call)
            raise DefinitionError(f"a definition cannot hold {what}. Call the function instead.")
        operands: list[Any] = []

        def template(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return tuple(map(template, x))
            if not isinstance(x, Node):
                return x
            ours = self._argument(x)
            core.require_real(ours)
            operands.append(ours if isinstance(ours, TensorView) else core.as_scalar(ours)._value)
            return ...

        with core.declaring(self._fd, nodes.op_name(call)):
            args, kwargs = template(call.args), template(list(call.kwargs.items()))
            shape = [core.as_extent(self.sizes(size)) for size in result.shape]
            dtype = core.as_dtype(result.dtype)
            given = tuple(x._ref if isinstance(x, TensorView) else x for x in operands)
            options = ("args", args), ("kwargs", kwargs)
            run = LibraryCall(str(call.target), given, options, position)  # type: ignore[arg-type]
            name = nodes.op_name(call)
            return core.add_stage(Stage("", name, axes.roots(shape), (dtype,), library=run))
