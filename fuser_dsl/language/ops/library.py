"""Ops that PyTorch runs, between our kernels. `explain` lists them as library calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import LibraryCall, Stage
from fuser_dsl.language.ops import core, indexing
from fuser_dsl.language.ops.core import op
from fuser_dsl.language.tensor import TensorView


def called(
    name: str,
    operands: Sequence[TensorView | Expr | None],
    shape: Iterable[Expr],
    dtype: DataType,
    **options: object,
) -> TensorView:
    given = tuple(x._ref if isinstance(x, TensorView) else x for x in operands)
    call = LibraryCall(name, given, tuple(options.items()))
    roots = axes.roots(map(core.draft().sizes.resolve, shape))
    return core.add_stage(Stage("", name, roots, (dtype,), library=call))


def shared_type(*tensors: TensorView | None) -> DataType:
    dtypes = dict.fromkeys(core.as_tensor(x).dtype() for x in tensors if x is not None)
    if len(dtypes) > 1:
        names = " and ".join(dtype.name for dtype in dtypes)
        raise DefinitionError(f"the operands must have one type, not {names}. Cast one.")
    return next(iter(dtypes))


def _factors(a: TensorView, b: TensorView, *others: TensorView | None) -> DataType:
    dtype = shared_type(core.as_tensor(a), core.as_tensor(b), *others)
    if not (a.ndim and b.ndim) or dtype is DataType.Bool:
        raise DefinitionError("each factor must hold numbers, and have at least one axis.")
    return dtype


_INNER = "the inner sizes differ: {} and {}."


@op
def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    """As `torch.matmul`."""
    dtype, a, b = _factors(arg1, arg2), arg1._shape, arg2._shape
    core.same_size(a[-1], b[-2:][0], _INNER)
    shape = [*core.broadcast_shape([a[:-2], b[:-2]]), *a[-2:-1], *b[-2:][1:]]
    return called("matmul", (arg1, arg2), shape, dtype)


@op
def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    """`arg1 @ arg2.T + bias`."""
    dtype, a, b = _factors(arg1, arg2, bias), arg1._shape, arg2._shape
    if arg2.ndim > 2 or (bias is not None and bias.ndim >= arg2.ndim):
        raise DefinitionError("the weight has one axis or two, and the bias has fewer.")
    core.same_size(a[-1], b[-1], _INNER)
    if bias is not None and bias._shape not in ((), (index.ONE,)):
        core.same_size(b[0], bias._shape[0], "the weight has {} rows, and the bias {}.")
    return called("linear", (arg1, arg2, bias), [*a[:-1], *b[:-1]], dtype)


@op
def grouped_mm(
    mat1: TensorView, mat2: TensorView, offsets: TensorView, *scales: object
) -> TensorView:
    """A product for each group. `offsets` says where each ends, in the 2-d factor or factors."""
    if scales:
        raise DefinitionError("block-scaled fp8 and fp4 products are not supported.")
    dtype, a, b = _factors(mat1, mat2), mat1._shape, mat2._shape
    if (len(a), len(b)) not in ((2, 2), (2, 3), (3, 2)) or indexing.as_indices(offsets).ndim != 1:
        raise DefinitionError("one factor has two axes, the other two or three, and offsets one.")
    core.same_size(a[-1], b[-2], _INNER)
    for groups in (*a[:-2], *b[:-2]):
        core.same_size(groups, offsets._shape[0], "there are {} groups, and {} offsets.")
    shape = [*(offsets._shape if len(a) == len(b) else ()), a[-2], b[-1]]
    return called("grouped_mm", (mat1, mat2, offsets), shape, dtype)


@op
def argsort(
    arg: TensorView, dim: int = -1, descending: bool = False, stable: bool = False
) -> TensorView:
    """The positions that sort `arg` along `dim`."""
    options = {
        "dim": core.as_axis(dim, arg),
        "descending": bool(descending),
        "stable": bool(stable),
    }
    return called("argsort", (arg,), arg._shape, DataType.Int, **options)


@op
def sort(
    arg: TensorView, dim: int = -1, descending: bool = False, stable: bool = False
) -> tuple[TensorView, TensorView]:
    """The sorted values, and their positions."""
    positions = argsort(arg, dim, descending, stable)
    return indexing.gather(arg, positions, dim), positions


def topk_positions(arg: TensorView, count: Expr, axis: int, **options: bool) -> TensorView:
    shape = [count if n == axis else size for n, size in enumerate(arg._shape)]
    return called("topk", (arg, count), shape, DataType.Int, dim=axis, **options)
