"""Declares the inputs and outputs of a fusion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import ScalarInput, Stage
from fuser_dsl.language.builder import Call
from fuser_dsl.language.complexes import (
    PARTS,
    ComplexScalar,
    as_complex,
    as_stored,
    complex_type,
    is_complex,
)
from fuser_dsl.language.ops import core, elementwise, shapes
from fuser_dsl.language.scalars import Scalar, Tier
from fuser_dsl.language.tensor import TensorView

Contiguity = bool | Sequence[bool | None] | None


def tensor(
    shape: Sequence[int],
    contiguity: Contiguity,
    dtype: object,
    is_cpu: bool,
    stride_order: Sequence[int],
    name: str | None = None,
) -> TensorView:
    """A tensor that is yet to be listed among the inputs.

    What is said of its layout is checked and recorded, and binds nothing: each call's own strides
    choose the kernel.
    """
    sizes = [core.as_int(size, "a size") for size in core.as_list(shape, "the shape")]
    if min(sizes, default=0) < -1:
        raise DefinitionError(f"a size is -1, for any, or is not negative. The shape is {sizes}.")
    if is_cpu and sizes:
        raise DefinitionError("is_cpu is for 0-d tensors. A fusion runs where its inputs are.")
    if contiguity is None or isinstance(contiguity, bool):
        contiguity = [None if size == 1 else bool(contiguity) for size in sizes]
    else:
        contiguity = core.as_list(contiguity, "contiguity")
        if len(contiguity) != len(sizes) or not all(c in (True, False, None) for c in contiguity):
            raise DefinitionError(
                f"contiguity is a bool, or True, False or None for each of the {len(sizes)} axes, "
                f"not {contiguity}."
            )
    if order := core.as_list(stride_order, "stride_order"):
        order = shapes.permutation(order, len(sizes), "stride_order")
    draft, held = core.draft(), complex_type(dtype) or core.as_dtype(dtype)
    stored = [*sizes, 2] if held in PARTS else sizes
    roots = axes.roots(draft.sizes.new() if size == -1 else index.lift(size) for size in stored)
    declared = core.add_stage(Stage("", "input", roots, (PARTS.get(held, held),)))
    declared = as_complex(declared) if held in PARTS else declared
    said = {"shape": sizes, "contiguity": contiguity, "dtype": held, "is_cpu": bool(is_cpu)}
    said |= {"stride_order": order} if order else {}
    draft.calls.append(Call("define_tensor", (), said, declared))
    return declared if name is None else declared.named(name)


def described(
    sizes: Sequence[int], strides: Sequence[int], static_sizes: bool
) -> tuple[list[int], list[bool | None], list[int]]:
    """The shape, contiguity and stride order of tensors like the one described."""
    contiguity, order = compute_tensor_descriptor(sizes, strides)
    return [size if static_sizes or size == 1 else -1 for size in sizes], contiguity, order


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """Each axis's contiguity, outermost in memory first; and each axis's rank, 0 the fastest."""
    if len(sizes) != len(strides) or min(strides, default=0) < 0:
        raise DefinitionError(f"the sizes {sizes} need a stride each, none negative: {strides}.")
    solid = [n for n in range(len(sizes)) if sizes[n] != 1 and strides[n]]
    by_stride = iter(sorted(solid, key=lambda n: -strides[n]))
    in_memory = [next(by_stride) if n in solid else n for n in range(len(sizes))]
    contiguity: list[bool | None] = []
    dense = 1
    for n in reversed(in_memory):
        contiguity.insert(0, strides[n] == dense if n in solid else None)
        dense = strides[n] * sizes[n] if n in solid else dense
    return contiguity, [len(sizes) - 1 - in_memory.index(n) for n in range(len(sizes))]


def list_input(given: object) -> None:
    draft, declared = core.draft(), core.as_tensor(as_stored(given))
    if not declared._stage.is_input or declared._ref.stage in draft.inputs:
        cause = "is an input already" if declared._stage.is_input else "is computed by the fusion"
        raise DefinitionError(f"{declared.name} {cause}.")
    draft.inputs.append(declared._ref.stage)


def number(value: Any, dtype: object, name: str | None) -> Scalar:
    """A constant, or with no value an input."""
    if is_complex([value, dtype]):
        return _complex_number(value, dtype, name)
    draft, held = core.draft(), core.optional_dtype(dtype)
    if value is None:
        expression = _parameter(held or DataType.Double, name)
    else:
        expression = core.as_uniform(value)._value
        expression = scalar.cast(expression, held) if held else expression
        if isinstance(value, float) and held and held.is_integer and value.is_integer():
            expression = scalar.const(value, held)
    declared = Scalar(core.fusion(), expression, Tier.SCALAR)
    draft.calls.append(Call("define_scalar", (value,), {"dtype": expression.dtype}, declared))
    return declared


def _parameter(dtype: DataType, name: str | None) -> Expr:
    inputs = core.draft().inputs
    expression = scalar.parameter(len(inputs), dtype)
    inputs.append(ScalarInput(name or f"scalar_{len(inputs)}", expression))
    return expression


def _complex_number(value: Any, dtype: object, name: str | None) -> Scalar:
    draft, held = core.draft(), complex_type(dtype or DataType.ComplexDouble)
    if held is None:
        raise DefinitionError(f"{value} is complex, so give a complex dtype.")
    if value is None:
        parts = [_parameter(PARTS[held], name) for _ in range(2)]
        draft.complexes[parts[0]] = None
    else:
        parts = [x._value for x in core.COMPLEX_FORMS["cast"](value, held)._parts]
    declared = ComplexScalar(*(Scalar(core.fusion(), part) for part in parts))
    draft.calls.append(Call("define_scalar", (value,), {"dtype": held}, declared))
    return declared


def output(given: object, alias: object) -> None:
    written = given
    if isinstance(alias, TensorView) and is_complex([given, alias]):
        written = core.COMPLEX_FORMS["cast"](given, alias.dtype())
    draft, result = core.draft(), core.as_tensor(as_stored(written))
    if alias is None:
        draft.outputs.append(result._ref)
    else:
        target = core.as_tensor(as_stored(alias))
        if target._ref.stage not in draft.inputs or target._ref.stage in draft.updates:
            cause = "is overwritten already" if target._stage.is_input else "is not an input"
            raise DefinitionError(f"{target.name} {cause}.")
        if result.ndim != target.ndim:
            raise DefinitionError(f"a tensor of {result.ndim} axes cannot overwrite {target.ndim}.")
        for sizes in zip(result._shape, target._shape, strict=True):
            core.same_size(*sizes, "an axis of size {} cannot overwrite one of size {}.")
        draft.updates[target._ref.stage] = elementwise.cast(result, target.dtype())._ref
    draft.calls.append(Call("add_output", (given,) if alias is None else (given, alias), {}, None))
    draft.snapshot = None
