"""Applies a formula to each element: of tensors, making a stage, or of scalars, making none."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language.ops import core, models
from fuser_dsl.language.ops.formulas import Formula
from fuser_dsl.language.ops.promotion import common_type, floating, tier, widened
from fuser_dsl.language.scalars import Scalar, Tier
from fuser_dsl.language.tensor import TensorView

Value = TensorView | Scalar


@dataclass(frozen=True)
class Typing:
    """How an op turns the common type of its operands into the type that it works in."""

    working: Callable[[DataType], DataType] = widened
    keeps_halves: bool = False
    accepts: Callable[[DataType], bool] = lambda _: True
    wanted: str = ""


PROMOTED = Typing()
TO_FLOAT = Typing(floating)
KEPT = Typing(keeps_halves=True)
KEPT_FLOAT = Typing(floating, keeps_halves=True)
NUMERIC = Typing(accepts=lambda dtype: dtype is not DataType.Bool, wanted="numbers")
INTEGRAL = Typing(accepts=lambda dtype: dtype.is_integer, wanted="integers")
BITS = Typing(accepts=lambda dtype: not dtype.is_float, wanted="integers or booleans")
# An operand is compared as the common type holds it: a half equals the 0.1 that it was made from.
COMPARED = Typing(keeps_halves=True)


def operands_of(given: Sequence[object]) -> list[Value]:
    """Handles to `given`. Among indices and elements, a 0-d tensor stands for its one element."""
    operands = [core.as_operand(x) for x in given]
    if not any(isinstance(x, Scalar) and x._varies for x in operands):
        return operands
    return [x if isinstance(x, Scalar) else only_element(x) for x in operands]


def only_element(tensor: TensorView) -> Scalar:
    if tensor.ndim:
        raise DefinitionError(
            f"{tensor.name} is a whole tensor, where one element is needed. "
            f"Give it {tensor.ndim} indices."
        )
    return Scalar(core.fusion(), core.read(tensor, ()), Tier.ZERO_DIM, varies=True)


def derived(value: Expr, operands: Sequence[Scalar], **known: Any) -> Scalar:
    """A scalar that was computed from `operands`."""
    strongest = max(Tier.SCALAR, *map(tier, operands))
    varies = any(x._varies for x in operands)
    return Scalar(core.fusion(), value, strongest, varies=varies, **known)


def over_tensors(name: str, operands: Sequence[Value], formula: Formula) -> TensorView:
    def element(roots: tuple[Expr, ...]) -> Expr:
        return formula(
            *(x._value if isinstance(x, Scalar) else core.stretched(x, roots) for x in operands)
        )

    shapes = [x._shape for x in operands if isinstance(x, TensorView)]
    return core.tabulate(name, core.broadcast_shape(shapes), element)


def mapped(name: str, given: Sequence[object], formula: Formula, typing: Typing) -> Any:
    operands = operands_of(given)
    common = common_type(operands)
    if not typing.accepts(common):
        raise DefinitionError(f"it takes {typing.wanted}, not {common.name}.")
    if typing is COMPARED and common.is_integer and any(_exceeds(x, common) for x in operands):
        common = DataType.Int
    scalars = [x for x in operands if isinstance(x, Scalar)]
    only_numbers = all(tier(x) <= Tier.SCALAR for x in operands)
    working = typing.working(common)
    if only_numbers and working.is_float and not common.is_float:
        working = DataType.Double
    held = common if typing.keeps_halves and common.is_narrow else working

    def element(*values: Expr) -> Expr:
        result = formula(*(scalar.cast(scalar.cast(x, held), working) for x in values))
        return scalar.cast(result, held) if result.dtype is working else result

    if len(scalars) < len(operands):
        return over_tensors(name, operands, element)
    model = models.model_of(name, scalars, working)
    if model and all(map(models.is_index, scalars)):
        return derived(model, scalars)
    value = models.condition_of(name, scalars) or _folded(element(*(x._value for x in scalars)))
    facts = models.facts_of(name, scalars) if value.dtype is DataType.Bool else None
    return derived(value, scalars, model=model, facts=facts)


def _exceeds(x: Value, dtype: DataType) -> bool:
    """Whether converting a scalar to a narrow integer type might change how it compares."""
    if not isinstance(x, Scalar) or not x.dtype().is_integer or dtype.itemsize == 8:
        return False
    low, high = dtype.limits
    return not low <= x._value.value <= high if x._value.op == "const" else x.dtype() is not dtype


_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
}


def _folded(value: Expr) -> Expr:
    """Arithmetic on constants that Python does just as a kernel would."""
    if value.op in _EXACT and all(arg.op == "const" for arg in value.args):
        return scalar.const(_EXACT[value.op](*(arg.value for arg in value.args)), value.dtype)
    return value
