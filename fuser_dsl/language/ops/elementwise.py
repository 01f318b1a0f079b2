"""Elementwise ops. Each takes tensors, scalars and Python numbers, and broadcasts.

Arithmetic on half types gives Float, and stays Float until you cast it back.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol, TypeVar, overload

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.language.ops import core, formulas, mapping, models
from fuser_dsl.language.ops.core import AnyType, Number, Operand, op
from fuser_dsl.language.ops.formulas import Formula, logical, primitive, rounding, swapped
from fuser_dsl.language.ops.mapping import (
    BITS,
    COMPARED,
    INTEGRAL,
    KEPT,
    KEPT_FLOAT,
    NUMERIC,
    PROMOTED,
    TO_FLOAT,
    Typing,
    mapped,
)
from fuser_dsl.language.ops.promotion import common_type
from fuser_dsl.language.scalars import Datum, Scalar
from fuser_dsl.language.tensor import TensorView

Value = TypeVar("Value", TensorView, Scalar)


class Unary(Protocol):
    @overload
    def __call__(self, arg: TensorView, /) -> TensorView: ...
    @overload
    def __call__(self, arg: Number, /) -> Scalar: ...


class Binary(Protocol):
    @overload
    def __call__(self, a: TensorView, b: Operand, /) -> TensorView: ...
    @overload
    def __call__(self, a: Number, b: TensorView, /) -> TensorView: ...
    @overload
    def __call__(self, a: Number, b: Number, /) -> Scalar: ...


def _published(function: Any, name: str, meaning: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning or f"`torch.{name}` of each element."
    return op(function)


def _unary(name: str, typing: Typing, formula: Formula | None = None, meaning: str = "") -> Unary:
    def function(arg: Operand, /) -> Any:
        return mapped(name, (arg,), formula or primitive(name), typing)

    published: Unary = _published(function, name, meaning)
    return published


def _binary(name: str, typing: Typing, formula: Formula | None = None, meaning: str = "") -> Binary:
    def function(a: Operand, b: Operand, /) -> Any:
        return mapped(name, (a, b), formula or primitive(name), typing)

    published: Binary = _published(function, name, meaning)
    return published


acos = _unary("acos", TO_FLOAT)
acosh = _unary("acosh", TO_FLOAT)
asin = _unary("asin", TO_FLOAT)
asinh = _unary("asinh", TO_FLOAT)
atan = _unary("atan", TO_FLOAT)
atanh = _unary("atanh", TO_FLOAT)
cos = _unary("cos", TO_FLOAT)
cosh = _unary("cosh", TO_FLOAT)
erf = _unary("erf", TO_FLOAT)
erfc = _unary("erfc", TO_FLOAT)
erfcinv = _unary("erfcinv", TO_FLOAT, meaning="The inverse of `erfc`.")
erfinv = _unary("erfinv", TO_FLOAT)
exp = _unary("exp", TO_FLOAT)
exp2 = _unary("exp2", TO_FLOAT)
expm1 = _unary("expm1", TO_FLOAT)
lgamma = _unary("lgamma", TO_FLOAT)
log = _unary("log", TO_FLOAT)
log10 = _unary("log10", TO_FLOAT)
log1p = _unary("log1p", TO_FLOAT)
log2 = _unary("log2", TO_FLOAT)
reciprocal = _unary("reciprocal", TO_FLOAT, formulas.reciprocal)
rsqrt = _unary("rsqrt", TO_FLOAT)
sigmoid = _unary("sigmoid", TO_FLOAT)
sin = _unary("sin", TO_FLOAT)
sinh = _unary("sinh", TO_FLOAT)
sqrt = _unary("sqrt", TO_FLOAT)
tan = _unary("tan", TO_FLOAT)
tanh = _unary("tanh", TO_FLOAT)

abs = _unary("abs", KEPT, formulas.absolute)
ceil = _unary("ceil", KEPT, rounding("ceil"))
floor = _unary("floor", KEPT, rounding("floor"))
frac = _unary("frac", KEPT, formulas.frac)
relu = _unary("relu", KEPT, formulas.relu)
round = _unary("round", KEPT, rounding("round"))
sign = _unary("sign", KEPT, formulas.sign)
silu = _unary("silu", KEPT_FLOAT, formulas.silu, "`x * sigmoid(x)`.")
trunc = _unary("trunc", KEPT, rounding("trunc"))

bitwise_not = _unary("bitwise_not", BITS, primitive("not"))
isfinite = _unary("isfinite", PROMOTED, formulas.isfinite)
isinf = _unary("isinf", PROMOTED, formulas.isinf)
isnan = _unary("isnan", PROMOTED, formulas.isnan)
isneginf = _unary("isneginf", PROMOTED, formulas.isneginf)
isposinf = _unary("isposinf", PROMOTED, formulas.isposinf)
isreal = _unary("isreal", PROMOTED, lambda _: TRUE)
logical_not = _unary("logical_not", PROMOTED, logical("not"))
neg = _unary("neg", NUMERIC)
signbit = _unary("signbit", PROMOTED, formulas.signbit)

add = _binary("add", PROMOTED, primitive("add", on_booleans="or"))
atan2 = _binary("atan2", TO_FLOAT)
copysign = _binary("copysign", TO_FLOAT)
div = _binary("div", NUMERIC, formulas.div, "`a / b`. Integers stay integers, and round to zero.")
floor_divide = _binary("floor_divide", NUMERIC, formulas.floor_divide)
fmod = _binary("fmod", NUMERIC, formulas.fmod)
gcd = _binary("gcd", INTEGRAL, formulas.gcd)
maximum = _binary("maximum", PROMOTED, primitive("maximum", on_booleans="or"))
minimum = _binary("minimum", PROMOTED, primitive("minimum", on_booleans="and"))
mod = _binary("mod", NUMERIC, formulas.fmod, "The residue of `div`, with the sign of `a`.")
mul = _binary("mul", PROMOTED, primitive("mul", on_booleans="and"))
nextafter = _binary("nextafter", TO_FLOAT)
pow = _binary("pow", NUMERIC, formulas.power)
remainder = _binary("remainder", NUMERIC, formulas.remainder)
sub = _binary("sub", NUMERIC)
truediv = _binary("truediv", TO_FLOAT, primitive("div"), "`a / b`, as a float.")

eq = _binary("eq", COMPARED)
ge = _binary("ge", COMPARED, swapped("le"))
gt = _binary("gt", COMPARED, swapped("lt"))
le = _binary("le", COMPARED)
lt = _binary("lt", COMPARED)
ne = _binary("ne", COMPARED)

bitwise_and = _binary("bitwise_and", BITS, primitive("and"))
bitwise_left_shift = _binary("bitwise_left_shift", INTEGRAL, formulas.left_shift)
bitwise_or = _binary("bitwise_or", BITS, primitive("or"))
bitwise_right_shift = _binary("bitwise_right_shift", INTEGRAL, formulas.right_shift)
bitwise_xor = _binary("bitwise_xor", BITS, primitive("xor"))
logical_and = _binary("logical_and", PROMOTED, logical("and"))
logical_or = _binary("logical_or", PROMOTED, logical("or"))
logical_right_shift = _binary(
    "logical_right_shift", INTEGRAL, formulas.logical_right_shift, "`a >> b`, shifting in zeros."
)
logical_xor = _binary("logical_xor", PROMOTED, logical("xor"))


@op
def cast(arg: Value, dtype: AnyType) -> Value:
    """`arg` converted to `dtype`: `arg` itself, if that is its type."""
    x, wanted = core.as_operand(arg), core.as_dtype(dtype)
    result: Any = x
    if isinstance(x, TensorView):
        if x.dtype() is not wanted:
            result = mapping.over_tensors("cast", [x], lambda value: scalar.cast(value, wanted))
    elif x.dtype() is not wanted and (x.dtype(), wanted) != (DataType.Index, DataType.Int):
        exact = x.dtype().is_integer and wanted.is_integer and wanted.itemsize >= 4
        value = scalar.cast(x._value, wanted)
        result = mapping.derived(value, [x], model=x._model if exact else None)
    return result  # type: ignore[no-any-return]


@op
def set(arg: Value, /) -> Value:
    """A copy."""
    x: Any = core.as_operand(arg)
    copy = mapping.over_tensors("set", [x], lambda v: v) if isinstance(x, TensorView) else x
    return copy  # type: ignore[return-value]


@op
def segment_set(arg: TensorView, /) -> TensorView:
    """A copy that ends a kernel: automatic scheduling never fuses across it."""
    return mapping.over_tensors("segment_set", [core.as_tensor(arg)], lambda value: value)


@op
def where(condition: Operand, a: Operand, b: Operand, /) -> Any:
    """`a` where `condition` holds, else `b`. In index notation it also guards their reads."""
    test, *choices = mapping.operands_of((condition, a, b))
    if test.dtype() is not DataType.Bool:
        raise DefinitionError(f"the condition must be Bool, not {test.dtype().name}.")
    dtype = common_type(choices)

    def element(holds: Expr, first: Expr, second: Expr) -> Expr:
        return scalar.where(holds, scalar.cast(first, dtype), scalar.cast(second, dtype))

    yes, no = choices
    if not (isinstance(test, Scalar) and isinstance(yes, Scalar) and isinstance(no, Scalar)):
        return mapping.over_tensors("where", [test, yes, no], element)
    branches = (yes, test._facts.when_true), (no, test._facts.when_false)
    value = element(test._value, *(models.guarded(x._value, known) for x, known in branches))
    model = Datum(value, tuple((x._model, known) for x, known in branches)).term
    chosen = mapping.derived(value, [yes, no], model=model if dtype.is_integer else None)
    chosen._varies |= test._varies
    return chosen


@op
def clamp(arg: Value, low: Operand | None = None, high: Operand | None = None, /) -> Value:
    """`arg` limited to [low, high]. Either bound may be None."""
    result: Value = _clamped(arg, {"maximum": low, "minimum": high})
    return result


def _clamped(arg: Operand, given: dict[str, Operand | None]) -> Any:
    """A tensor takes one stage. A scalar takes a step for each bound, which keeps it an index."""
    limits = {name: x for name, x in given.items() if x is not None}
    if not isinstance(arg, TensorView):
        for name, limit in limits.items():
            arg = mapped(name, (arg, limit), primitive(name), KEPT)
        return arg

    def element(value: Expr, *bounds: Expr) -> Expr:
        for name, bound in zip(limits, bounds, strict=True):
            value = scalar.apply(name, value, bound)
        return value

    return mapped("clamp", (arg, *limits.values()), element, replace(NUMERIC, keeps_halves=True))


@op
def threshold(arg: Operand, limit: Operand, value: Operand, /) -> Any:
    """`value` where `arg <= limit`, else `arg`."""
    return mapped("threshold", (arg, limit, value), formulas.threshold, KEPT)


@op
def addcmul(a: Operand, b: Operand, c: Operand, scale: Operand = 1, /) -> Any:
    """`a + scale * b * c`."""
    return mapped("addcmul", (a, b, c, scale), formulas.addcmul, NUMERIC)


@op
def lerp(a: Operand, b: Operand, weight: Operand, /) -> Any:
    """`a + weight * (b - a)`."""
    return mapped("lerp", (a, b, weight), formulas.lerp, TO_FLOAT)
