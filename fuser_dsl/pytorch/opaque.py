"""A compiled trace as ops that PyTorch's tracers record, and cannot see into."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fuser_dsl.pytorch import nodes, sizes

if TYPE_CHECKING:
    from fuser_dsl.pytorch.compiled import Compiled
    from fuser_dsl.pytorch.program import Program

_library = torch.library.Library("fuser_dsl", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("run(str program, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")  # type: ignore[no-untyped-call]
RUN = torch.ops.fuser_dsl.run.default

_passes: dict[str, Pass] = {}  # for good, since other people's compiled code has their names


class Pass:
    """A program as one op. That gives what kernels make; sizes and views of inputs stay outside."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs, self.results = nodes.placeholders(program.graph), nodes.results(program.graph)
        computed = (x for x in self.results if nodes.tensors(x))
        self._made = [x for x in dict.fromkeys(computed) if nodes.storage(x).op != "placeholder"]
        self._orders = [nodes.memory_order(nodes.value(x)) for x in self._made]

    @cached_property
    def _name(self) -> str:
        """Inductor's cache on disk knows the op by this, so it says what the results are."""
        made = [(nodes.value(x).dtype, nodes.value(x).shape) for x in self._made]
        name = f"{len(_passes)}: {made} {self._orders}"
        _passes[name] = self
        return name

    def __call__(self, inputs: Sequence[Any], skipped: int = 0) -> list[Any]:
        """Its results, but for the first `skipped`. The op is left out if none needs it."""
        known, symbols = dict(zip(self.inputs, inputs, strict=True)), self._symbols(inputs)

        def found(x: Node) -> Any:
            if x not in known and x in self._made:
                tensors = [given for given in inputs if isinstance(given, Tensor)]
                numbers = [given for given in inputs if not isinstance(given, Tensor)]
                known.update(zip(self._made, RUN(self._name, tensors, numbers), strict=True))
            elif x not in known and nodes.tensors(x):
                view: Any = x.target
                known[x] = view(*map_arg(x.args, found), **map_arg(x.kwargs, found))
            return known[x] if x in known else _size(nodes.value(x), symbols)

        return list(map_arg(self.results[skipped:], found))

    def run(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        with torch._C._DisableAutocast():
            given = self.program(self._merged(tensors, numbers))
        results = dict(zip(self.results, given, strict=True))
        made = []
        for x, order in zip(self._made, self._orders, strict=True):
            y = results[x]
            if not y.permute(order).is_contiguous():
                y = torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y)
            made.append(y)
        return owned(made, tensors)

    def imagine(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        symbols = self._symbols(self._merged(tensors, numbers))
        return [
            torch.empty_permuted(
                [_size(size, symbols) for size in y.shape], order, dtype=y.dtype, device=y.device
            )
            for y, order in zip(map(nodes.value, self._made), self._orders, strict=True)
        ]

    def _merged(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Any]:
        sources = iter(numbers), iter(tensors)
        return [next(sources[isinstance(nodes.value(x), Tensor)]) for x in self.inputs]

    def _symbols(self, inputs: Sequence[Any]) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for traced, x in zip(map(nodes.value, self.inputs), inputs, strict=True):
            is_tensor = isinstance(x, Tensor)
            pairs = zip(traced.shape, x.shape, strict=True) if is_tensor else [(traced, x)]
            found |= {sizes.expression(theirs): size for theirs, size in pairs}
        return found


def _size(traced: Any, symbols: dict[Any, Any]) -> Any:
    expression = sizes.expression(traced)
    if expression.is_Integer or expression in symbols:
        return int(expression) if expression.is_Integer else symbols[expression]
    return sympy_interp(PythonReferenceAnalysis, symbols, expression)


torch.library.impl(
    "fuser_dsl::run", "default", lambda name, *given: _passes[name].run(*given), lib=_library
)
torch.library.register_fake(RUN, lambda name, *given: _passes[name].imagine(*given), lib=_library)


def program_of(node: Node) -> Program | None:
    """What a node runs, if it is such an op."""
    return _passes[str(node.args[0])].program if node.target is RUN else None


def owned(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """As an op must give them: each with all of a memory that is its own."""
    found: list[Tensor] = []
    for y in results:
        is_shared = any(torch._C._is_alias_of(x, y) for x in (*inputs, *found))  # type: ignore[attr-defined]
        is_whole = y.storage_offset() == 0 and is_non_overlapping_and_dense_or_false(y)
        found.append(y if is_whole and not is_shared else y.clone())
    return found


def obstacle(compiled: Compiled) -> str | None:
    """Why a trace cannot be an op, if it cannot."""
    graph = compiled.forward.graph
    if compiled.trace.written:
        return "updates a tensor in place"
    if any(map(nodes.is_random, graph.nodes)):
        return "draws random numbers"
    if any(map(nodes.depends_on_data, graph.nodes)):
        return "reads a size or a number from a tensor's values"
    if not all(map(nodes.tensors, nodes.results(compiled.trace.graph.graph))):
        return "returns a size"
    return None


class Passes:
    """A trace's forward pass and its backward pass, joined as AOTAutograd would join them."""

    def __init__(self, compiled: Compiled) -> None:
        self._operands = compiled.operands
        self.differentiable = compiled.trace.differentiable
        self.forward = Pass(compiled.forward)
        self.backward = Pass(compiled.backward()) if compiled.has_backward else None

    @property
    def has_aliases(self) -> bool:
        """Whether a result views an input or another result, which autograd treats apart."""
        owners = [nodes.storage(x) for x in self.forward.results[: len(self.differentiable)]]
        return len(set(owners)) < len(owners) or any(x.op == "placeholder" for x in owners)

    def results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.backward:
            return list(_Joined.apply(self, *tensors))  # type: ignore[no-untyped-call]
        return self.forward(self._operands([x.detach() for x in tensors]))

    def saved(self, tensors: Sequence[Tensor]) -> list[Any]:
        return self.forward(self._operands(tensors), skipped=len(self.differentiable))

    def gradients(self, saved: Sequence[Any], grads: Sequence[Tensor]) -> list[Any]:
        assert self.backward is not None
        numbers_first = sorted(saved, key=lambda x: isinstance(x, Tensor))
        wanted = [g for g, has in zip(grads, self.differentiable, strict=True) if has]
        return self.backward([*numbers_first, *wanted])


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        found, count = passes.forward(passes._operands(tensors)), len(passes.differentiable)
        ctx.passes, ctx.count = passes, len(tensors)
        ctx.numbers = [x for x in found[count:] if not isinstance(x, Tensor)]
        ctx.save_for_backward(*(x for x in found[count:] if isinstance(x, Tensor)))
        constant = (y for y, has in zip(found, passes.differentiable, strict=False) if not has)
        ctx.mark_non_differentiable(*constant)
        return tuple(found[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, *ctx.passes.gradients([*ctx.numbers, *ctx.saved_tensors], grads)[: ctx.count]
