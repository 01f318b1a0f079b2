"""The math evaluated stage by stage in PyTorch: what every schedule must agree with.

It shares no code with lowering. An expression evaluates to a tensor with a dimension for each
root of its stage, of size 1 where the value does not depend on that root.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from fuser_dsl import library
from fuser_dsl.analysis.products import is_product
from fuser_dsl.ir import axes, index, rewrite, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.math import Math, Scan, Stage
from fuser_dsl.ir.problem import dense_strides
from fuser_dsl.ir.reducers import REDUCERS
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.reference.ops import Arithmetic, fold

Tensors = Mapping[int, Sequence[Tensor]]

_POINTS = 1 << 26  # a reduction over more is done in pieces


def evaluate(
    math: Math, args: Sequence[Any], float64: bool = True, device: torch.device | str | None = None
) -> list[Tensor]:
    """The outputs of `math`, on `device` or else where the arguments are. No argument changes.

    With `float64`, floats are computed and returned in float64, though casts still round. Those
    to half types after a matrix product do not, since a fused kernel may omit or move them.
    To see what `math.updates` would write, make those tensors outputs.
    """
    if device is None:
        devices = [arg.device for arg in args if isinstance(arg, Tensor)]
        device = next((d for d in devices if d.type != "cpu"), "cpu")
    return evaluate_in(Arithmetic(float64, torch.device(device)), math, args)


@torch.no_grad()
def evaluate_in(arithmetic: Arithmetic, math: Math, args: Sequence[Any]) -> list[Tensor]:
    tensors: dict[int, Sequence[Tensor]] = {}
    given: dict[Expr, Expr] = {}
    for declared, arg in zip(math.inputs, args, strict=True):
        if isinstance(declared, int):
            tensors[declared] = [arg.detach().to(arithmetic.device)]
            sizes = zip(math.stages[declared].shape, arg.shape, strict=True)
            given |= {size: index.lift(n) for size, n in sizes if size.op == "size"}
        else:
            given[declared.value] = scalar.const(arg, declared.value.dtype)
            if declared.size and declared.size.op == "size":
                given[declared.size] = index.lift(arg)

    concrete = Rewriter(given)
    kept = {ref.stage for ref in math.outputs}
    needed = math.upstream(kept)
    readers = Counter(producer for n in needed for producer in math.stages[n].producers)
    after_products = math.downstream([n for n, x in math.stages.items() if is_product(x)])
    unrounded = replace(arithmetic, rounds_halves=not arithmetic.float64)
    for number, stage in math.stages.items():
        if number in needed and not stage.is_input:
            compute = _call if stage.library else _update if stage.update else _compute
            own = unrounded if number in after_products else arithmetic
            tensors[number] = compute(stage.rewritten(concrete), tensors, own)
            readers.subtract(stage.producers)
            for producer in set(stage.producers) - kept:
                if not readers[producer]:
                    del tensors[producer]
    return [_finished(math, ref, tensors, arithmetic).clone() for ref in math.outputs]


def _finished(math: Math, ref: Ref, tensors: Tensors, arithmetic: Arithmetic) -> Tensor:
    dtype = math.stages[ref.stage].dtypes[ref.component]
    return arithmetic.exported(tensors[ref.stage][ref.component], dtype)


def _call(stage: Stage, tensors: Tensors, arithmetic: Arithmetic) -> list[Tensor]:
    def operand(x: Ref | Expr | None) -> Any:
        if isinstance(x, Ref):
            tensor = tensors[x.stage][x.component]
            return arithmetic.exported(tensor, DataType.from_torch(tensor.dtype))
        return None if x is None else _Grid({}, tensors, arithmetic).evaluate([x])[0].item()

    assert stage.library is not None
    result = library.run(stage.library, [operand(x) for x in stage.library.operands])
    return [arithmetic.stored(result, stage.dtypes[0])]


def _compute(stage: Stage, tensors: Tensors, arithmetic: Arithmetic) -> list[Tensor]:
    ranges = {root: range(axes.extent(root).value) for root in stage.roots}
    points = prod(map(len, ranges.values()))
    if not (stage.reduction and stage.axes and points > _POINTS):
        return _piece(stage, _Grid(ranges, tensors, arithmetic))
    cut = max(stage.axes, key=lambda root: len(ranges[root]))
    whole, step = ranges[cut], max(1, len(ranges[cut]) * _POINTS // points)
    pieces = [
        _piece(stage, _Grid(ranges | {cut: whole[start : start + step]}, tensors, arithmetic))
        for start in whole[::step]
    ]
    return [torch.cat(parts, stage.axes.index(cut)) for parts in zip(*pieces, strict=True)]


def _piece(stage: Stage, grid: _Grid) -> list[Tensor]:
    """The part of `stage` that `grid` covers."""
    arithmetic, rank = grid.arithmetic, len(stage.axes)
    dtypes = tuple(value.dtype for value in stage.values)
    if stage.reduction is None:
        values = grid.evaluate(stage.values)
        if stage.scan:
            values = _prefixes(stage.scan, [x.expand(grid.shape) for x in values], grid)
    else:
        reduction = stage.reduction
        identity = grid.evaluate(REDUCERS[reduction.reducer].identity(dtypes))
        shape, values = (*grid.shape[:rank], *[1] * len(stage.reduced)), identity
        if all(grid.shape[rank:]):
            shape, (guard, *values) = grid.shape, grid.evaluate([reduction.guard, *stage.values])
            if not guard.all():
                values = [torch.where(guard, x, y) for x, y in zip(values, identity, strict=True)]
        # The last dimension stands in for the reduced ones, if there are none.
        values = [x.expand(shape).unsqueeze(-1) for x in values]
        dims = tuple(range(rank, len(shape) + 1))
        values[0] = arithmetic.accumulated(reduction.reducer, values[0], dtypes[0])
        values = fold(reduction.reducer, values, dims, dtypes[0], reduction.partial)
        values = [x.reshape(x.shape[:rank]) for x in values]
    return [
        arithmetic.stored(arithmetic.cast(x, old, new), new).expand(grid.shape[:rank])
        for x, old, new in zip(values, dtypes, stage.dtypes, strict=False)
    ]


def _prefixes(scan: Scan, values: list[Tensor], grid: _Grid) -> list[Tensor]:
    """Each round combines every element with the one twice as far back as in the last round."""
    (axis,) = (root.value for root in scan.axes)
    length, distance = grid.shape[axis], 1
    values = [
        grid.arithmetic.accumulated("sum", x, step.dtype) if step.op in ("add", "fma") else x
        for x, step in zip(values, scan.combined, strict=True)
    ]
    while distance < length:
        given = {
            scalar.operand(side, k, identity.dtype): x.narrow(axis, start, length - distance)
            for side, start in enumerate((0, distance))
            for k, (x, identity) in enumerate(zip(values, scan.identity, strict=True))
        }
        shape = values[0].narrow(axis, distance, length - distance).shape
        pairs = zip(values, grid.evaluate(scan.combined, given), strict=True)
        values = [torch.cat([x.narrow(axis, 0, distance), y.expand(shape)], axis) for x, y in pairs]
        distance *= 2
    return values


def _update(stage: Stage, tensors: Tensors, arithmetic: Arithmetic) -> list[Tensor]:
    """Of several overwrites of one element the last stays."""
    assert stage.update is not None
    update, (dtype,), shape = stage.update, stage.dtypes, [size.value for size in stage.shape]
    grid = _Grid({x: range(axes.extent(x).value) for x in update.domain}, tensors, arithmetic)
    result = arithmetic.working(tensors[update.base.value.stage][0], dtype).flatten().clone()
    offset = index.add(*map(index.mul, update.place, dense_strides(stage.shape)))
    counts, *both = (
        x.expand(grid.shape) for x in grid.evaluate([update.guard, offset, *stage.values])
    )
    offsets, values = (x[counts] for x in both)
    result = arithmetic.updated(result, offsets, values, update.combiner, dtype)
    return [arithmetic.stored(result, dtype).view(shape)]


class _Grid:
    """Evaluates expressions at every point of some ranges of a stage's roots."""

    def __init__(self, ranges: dict[Expr, range], tensors: Tensors, arithmetic: Arithmetic) -> None:
        self._ranges, self._tensors, self.arithmetic = ranges, tensors, arithmetic
        self.shape = tuple(map(len, ranges.values()))

    def evaluate(
        self, roots: Sequence[Expr], given: Mapping[Expr, Tensor] | None = None
    ) -> list[Tensor]:
        roots = Rewriter(rule=_plain).each(roots)
        views = {n: self._view(n) for n in postorder(roots) if n.op == "read"}
        known = {node: view for node, view in views.items() if view is not None}
        known |= given or {}
        nodes = [n for n in postorder(roots, stop=known.__contains__) if n not in known]
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        for node in nodes:
            known[node] = self._node(node, [known[arg] for arg in node.args])
            uses.subtract(node.args)
            for arg in set(node.args):
                if not uses[arg]:
                    del known[arg]
        return [known[root] for root in roots]

    def _node(self, node: Expr, args: list[Tensor]) -> Tensor:
        if node.op == "const":
            return self._constant(node.value, node.dtype)
        if node.op == "root":
            span = self._ranges[node]
            indices = torch.arange(span.start, span.stop, device=self.arithmetic.device)
            return indices.view([len(span) if root is node else 1 for root in self._ranges])
        if node.op != "read":
            return self.arithmetic.apply(node, args)
        source = self._tensors[node.value.stage][node.value.component]
        if source.numel() == 0:
            return self._constant(0, node.dtype)
        # An index may be out of range where the condition fails, and any element will do there.
        clamped = tuple(i.clamp(0, n - 1) for i, n in zip(args[1:], source.shape, strict=True))
        return self.arithmetic.working(source, node.dtype, clamped)

    def _constant(self, value: float, dtype: DataType) -> Tensor:
        return self.arithmetic.constant(value, dtype).view([1] * len(self.shape))

    def _view(self, read: Expr) -> Tensor | None:
        """The read as a view of its source, if its indices are affine, rising and in range."""
        source = self._tensors[read.value.stage][read.value.component]
        if not all(self.shape):
            return None
        offset, strides = source.storage_offset(), dict.fromkeys(self._ranges, 0)
        for position, size, stride in zip(
            read.args[1:], source.shape, source.stride(), strict=True
        ):
            terms = index.terms(position)
            terms.pop(index.ONE, None)
            if any(atom not in strides or k < 0 for atom, k in terms.items()):
                return None
            first, last = (
                rewrite.evaluate(position, {root: self._ranges[root][end] for root in terms})
                for end in (0, -1)
            )
            if first < 0 or last >= size:
                return None
            offset += first * stride
            for root, k in terms.items():
                strides[root] += k * stride
        shape = [len(self._ranges[root]) if stride else 1 for root, stride in strides.items()]
        view = source.as_strided(shape, list(strides.values()), offset)
        return self.arithmetic.working(view, read.dtype)


def _plain(node: Expr) -> Expr:
    return axes.arithmetic(node) if node.op in ("join", *axes.PARTS) else node
