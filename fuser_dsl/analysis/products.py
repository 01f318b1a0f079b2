"""The library's matrix products, as the sums that they stand for."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Math, Reduction, Stage
from fuser_dsl.ir.scalar import Ref

PRODUCTS = ("matmul", "linear")


def is_product(stage: Stage) -> bool:
    """Whether it is a product of floats that is still the library's."""
    return bool(stage.library and stage.library.name in PRODUCTS and stage.dtypes[0].is_float)


def as_sum(math: Math, number: int, name: str) -> Stage:
    """The product without its bias, in float32 if its factors are narrower."""
    stage = math.stages[number]
    assert stage.library is not None
    left, right = (x for x in stage.library.operands[:2] if isinstance(x, Ref))
    ranks = [len(math.stages[x.stage].axes) for x in (left, right)]
    k = axes.root(len(stage.axes), math.stages[left.stage].shape[-1])
    batch = list(stage.axes)
    n = [batch.pop()] if ranks[1] > 1 else []
    m = [batch.pop()] if ranks[0] > 1 else []
    last = [*n, k] if stage.library.name == "linear" else [k, *n]
    product = scalar.apply(
        "mul", _widened(math, left, [*batch, *m, k]), _widened(math, right, [*batch, *last])
    )
    names = dict.fromkeys(m, "m") | dict.fromkeys(n, "n") | {k: "k"}
    loops = tuple((names.get(root, f"i{root.value}"), root) for root in (*stage.axes, k))
    reduction = Reduction("sum", (k,))
    return Stage(name, "matmul", stage.axes, (product.dtype,), (product,), reduction, loops=loops)


def finished(math: Math, number: int, total: Expr) -> Expr:
    """An element of the product, given its sum: with any bias, and rounded once."""
    stage = math.stages[number]
    assert stage.library is not None
    for bias in stage.library.operands[2:]:
        if isinstance(bias, Ref):
            total = scalar.apply("add", total, _widened(math, bias, stage.axes))
    return scalar.cast(total, stage.dtypes[0])


def _widened(math: Math, tensor: Ref, indices: Sequence[Expr]) -> Expr:
    """An element of `tensor`, which is broadcast against `indices` as PyTorch would."""
    source = math.stages[tensor.stage]
    pairs = zip(source.shape, indices[len(indices) - len(source.shape) :], strict=True)
    at = tuple(index.ZERO if n is index.ONE is not axes.extent(x) else x for n, x in pairs)
    value = scalar.read(tensor, source.dtypes[tensor.component], at)
    return scalar.cast(value, DataType.Float) if value.dtype.is_narrow else value
