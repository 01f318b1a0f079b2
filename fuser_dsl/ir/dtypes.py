"""Element types."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import NamedTuple

import torch


class DataType(Enum):
    """An element type. Each value is the name of the matching `torch.dtype`, where there is one.

    `Index` is the type of sizes and indices. A kernel makes it 32 or 64 bits wide, as it needs.
    """

    Bool = "bool"
    UInt8 = "uint8"
    UInt16 = "uint16"
    UInt32 = "uint32"
    UInt64 = "uint64"
    Int8 = "int8"
    Int16 = "int16"
    Int32 = "int32"
    Int = "int64"
    Index = "index"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Half = "float16"
    BFloat16 = "bfloat16"
    Float = "float32"
    Double = "float64"
    # These have names so that they can be refused by name.
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"
    Null = "null"

    __hash__ = object.__hash__  # Enum's own hash runs Python code, and every node hashes a type

    @cached_property
    def format(self) -> FloatFormat:
        return FLOATS[self]

    @cached_property
    def is_float(self) -> bool:
        return self in FLOATS

    @cached_property
    def is_narrow(self) -> bool:
        """Whether it is a float that is only stored, as its bits. Arithmetic is in float32."""
        return self.is_float and self.itemsize < 4

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.itemsize == 2

    @cached_property
    def bits(self) -> DataType:
        """The unsigned type of the same width."""
        return DataType(f"uint{8 * self.itemsize}")

    @cached_property
    def is_integer(self) -> bool:
        return self.value.startswith(("int", "uint", "index"))

    @cached_property
    def is_unsigned(self) -> bool:
        return self.value.startswith("uint")

    @cached_property
    def is_supported(self) -> bool:
        return self.is_float or self.is_integer or self is DataType.Bool

    @cached_property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, "int64" if self is DataType.Index else self.value)
        return dtype

    @cached_property
    def itemsize(self) -> int:
        return self.torch_dtype.itemsize

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value: infinities, for a float."""
        if self.is_float:
            return -float("inf"), float("inf")
        if self is DataType.Bool:
            return False, True
        info = torch.iinfo(self.torch_dtype)
        return info.min, info.max

    @staticmethod
    def from_torch(dtype: torch.dtype) -> DataType:
        """The type that matches `dtype`; `ValueError` if there is none."""
        return DataType(str(dtype).removeprefix("torch."))


class FloatFormat(NamedTuple):
    precision: int  # the bits of the significand, with the implicit one
    tolerance: float  # the error that a check allows, as a share of a value plus a typical one


# All that the compiler knows of a floating-point type, besides how each target converts it.
FLOATS = {
    DataType.Float8_e5m2: FloatFormat(3, 0.26),
    DataType.Float8_e4m3fn: FloatFormat(4, 0.13),
    DataType.BFloat16: FloatFormat(8, 1.6e-2),
    DataType.Half: FloatFormat(11, 2e-3),
    DataType.Float: FloatFormat(24, 3e-5),
    DataType.Double: FloatFormat(53, 1e-10),
}
