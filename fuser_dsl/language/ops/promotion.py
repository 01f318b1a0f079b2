"""The type that operands are converted to: PyTorch's tiers, with Python's floats as doubles."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.language.scalars import Scalar, Tier
from fuser_dsl.language.tensor import TensorView


def tier(x: TensorView | Scalar) -> Tier:
    if isinstance(x, Scalar):
        return x._tier
    return Tier.DIMENSIONED if x.ndim else Tier.ZERO_DIM


def category(dtype: DataType) -> int:
    """Booleans, then integers, then floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def common_type(operands: Iterable[TensorView | Scalar]) -> DataType:
    """Of the operands in the highest category, those in the highest tier decide."""
    ranked = [((category(x.dtype()), tier(x)), x.dtype()) for x in operands]
    top = max(rank for rank, _ in ranked)
    dtype = reduce(_wider, (dtype for rank, dtype in ranked if rank == top))
    return DataType.Int if dtype is DataType.Index else dtype


def _wider(a: DataType, b: DataType) -> DataType:
    if a is b:
        return a
    try:
        return DataType.from_torch(torch.promote_types(a.torch_dtype, b.torch_dtype))
    except RuntimeError:
        raise DefinitionError(f"{a.name} and {b.name} have no common type. Cast one.") from None


def widened(dtype: DataType) -> DataType:
    """The type in which arithmetic on `dtype` is done."""
    return DataType.Float if dtype.is_narrow else dtype


def floating(dtype: DataType) -> DataType:
    return DataType.Double if dtype is DataType.Double else DataType.Float
