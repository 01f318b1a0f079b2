"""What ops do with complex operands: each takes them apart, and puts its result together again."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language import ops
from fuser_dsl.language.complexes import (
    PARTS,
    ComplexScalar,
    ComplexTensor,
    as_complex,
    as_stored,
    complex_type,
    is_complex,
)
from fuser_dsl.language.ops import core, mapping, pairs, promotion
from fuser_dsl.language.ops.core import Operand, op
from fuser_dsl.language.ops.pairs import Pair
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView

_LONGEST_PRODUCT = 8  # of a whole power


@op
def complex(real: Operand, imag: Operand, /) -> Any:
    """The complex number with these parts. It is ComplexDouble if their common type is Double."""
    return _joined(*_promoted(Pair(core.as_operand(real), core.as_operand(imag))))


@op
def real(arg: Operand | builtins.complex, /) -> Any:
    """The real part. That of a real value is itself."""
    return core.as_operand(arg)


@op
def imag(arg: Operand | builtins.complex, /) -> Any:
    """The imaginary part of a complex value."""
    raise DefinitionError(f"it takes a complex value, not {core.as_operand(arg).dtype().name}.")


def _parts(x: Any) -> Pair:
    if isinstance(x, ComplexTensor):
        return Pair(_part(x, "real", 0), _part(x, "imag", 1))
    if isinstance(x, ComplexScalar):
        return Pair(*x._parts)
    return (
        Pair(*map(core.as_scalar, (x.real, x.imag))) if is_complex(x) else Pair(core.as_operand(x))
    )


def _part(x: ComplexTensor, name: str, place: int) -> TensorView:
    stored = as_stored(x)
    return core.tabulate(name, x._shape, lambda at: core.read(stored, (*at, index.lift(place))))


def _promoted(*operands: Pair) -> list[Pair]:
    """With all parts in one type, by the rules for real operands."""
    common = promotion.common_type(x for z in operands for x in z if x is not None)
    tensors = [x.dtype() for z in operands for x in z if isinstance(x, TensorView)]
    if tensors and not any(dtype.is_float for dtype in tensors):
        common = DataType.Float  # as in PyTorch, a number does not make a tensor double
    return [pairs.each(partial(ops.cast, dtype=promotion.floating(common)), z) for z in operands]


def _joined(z: Pair) -> Any:
    parts: list[Any] = mapping.operands_of(pairs.whole(z))
    dtype = parts[0].dtype()
    if all(isinstance(x, Scalar) for x in parts):
        return ComplexScalar(*(ops.cast(x, dtype) for x in parts))

    def element(roots: tuple[Expr, ...]) -> Expr:
        values = (
            x._value if isinstance(x, Scalar) else core.stretched(x, roots[:-1]) for x in parts
        )
        return scalar.where(index.less(roots[-1], 1), *(scalar.cast(x, dtype) for x in values))

    shape = core.broadcast_shape([x._shape for x in parts if isinstance(x, TensorView)])
    return as_complex(core.tabulate("complex", [*shape, index.lift(2)], element))


def _computed(formula: Callable[..., Any], *operands: Any) -> Any:
    result = formula(ops, *_promoted(*map(_parts, operands)))
    return _joined(result) if isinstance(result, Pair) else result


def _part_by_part(name: str, *args: Any, **kwargs: Any) -> Any:
    """For an op that is linear in its first operand."""
    function = getattr(ops, name)
    (_, first), *rest = inspect.signature(function).bind(*args, **kwargs).arguments.items()
    options = dict(rest)
    if dtype := options.pop("dtype", None):
        first = _cast(first, dtype)
    if not is_complex(first) or is_complex(list(options.values())):
        raise DefinitionError("only its first operand may be complex, and its result then is too.")
    return _joined(pairs.each(lambda part: function(part, **options), _parts(first)))


def _cast(arg: Any, dtype: Any) -> Any:
    """To a real type it keeps the real part, and to Bool whether either part is not zero."""
    if whole := complex_type(dtype):
        if isinstance(arg, ComplexTensor | ComplexScalar) and arg.dtype() is whole:
            return arg
        return _joined(pairs.each(partial(ops.cast, dtype=PARTS[whole]), _parts(arg)))
    if core.as_dtype(dtype) is DataType.Bool:
        return ops.logical_or(*_parts(arg))
    return ops.cast(_parts(arg).real, dtype)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and 0 < abs(exponent) in range(_LONGEST_PRODUCT + 1):
        return _computed(partial(pairs.power, exponent=int(exponent)), base)

    def formula(m: Any, z: Pair, w: Pair) -> Pair:
        general = pairs.exp(m, pairs.mul(m, pairs.log(m, pairs.whole(z)), w))
        at_zero = Pair(m.cast(pairs.eq(m, w, Pair(0.0)), general.real.dtype()))
        return pairs.where(m, pairs.eq(m, z, Pair(0.0)) & (w.real >= 0), at_zero, general)

    return _computed(formula, base, exponent)


def _cat(tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not all(isinstance(x, ComplexTensor) for x in core.as_list(tensors, "tensors")):
        raise DefinitionError("it joins tensors of one type, and only some of these are complex.")
    pieces = zip(*map(_parts, tensors), strict=True)
    return _joined(Pair(*(ops.cat(each, *args, **kwargs) for each in pieces)))


def _pad(arg: Any, pad_widths: Any, value: Any = None) -> Any:
    if not isinstance(arg, ComplexTensor):
        raise DefinitionError(f"a {core.as_tensor(arg).dtype().name} tensor cannot hold {value}.")
    fills = pairs.whole(_parts(0.0 if value is None else value))
    return _joined(Pair(*map(lambda x, fill: ops.pad(x, pad_widths, fill), _parts(arg), fills)))


def _full(shape: Any, fill_value: Any, dtype: Any = DataType.Float) -> Any:
    if not (whole := complex_type(dtype)):
        raise DefinitionError("the fill is complex, so give a complex dtype.")
    return _joined(
        Pair(*(ops.full(shape, x, PARTS[whole]) for x in pairs.whole(_parts(fill_value))))
    )


def _stride_order(arg: Any, stride_order: Sequence[int]) -> Any:
    ranks = core.as_list(stride_order, "stride_order")
    return as_complex(ops.stride_order(as_stored(arg), ranks and [*(n + 1 for n in ranks), 0]))


_LINEAR = """
    broadcast broadcast_in_dim cumsum expand flip gather getitem index_select mean permute reshape
    select slice squeeze sum take_along_axis transpose tril triu unsqueeze
"""
core.COMPLEX_FORMS.update(
    {name: partial(_part_by_part, name) for name in _LINEAR.split()},
    **{name: partial(_computed, formula) for name, formula in pairs.FORMULAS.items()},
    cast=_cast,
    cat=_cat,
    full=_full,
    imag=lambda arg: _parts(arg).imag,
    isfinite=partial(_computed, lambda m, z: m.isfinite(z.real) & m.isfinite(z.imag)),
    isreal=partial(_computed, lambda m, z: m.eq(z.imag, 0)),
    pad=_pad,
    pow=_power,
    real=lambda arg: _parts(arg).real,
    segment_set=lambda arg: as_complex(ops.segment_set(as_stored(arg))),
    set=lambda arg: _joined(_parts(arg)),
    shape=lambda arg: ops.shape(as_stored(arg))[:-1],
    size=lambda arg, dim: ops.size(as_stored(arg), core.as_dim(dim, arg.ndim)),
    stride_order=_stride_order,
    truediv=partial(_computed, pairs.div),
    where=lambda condition, a, b: _computed(lambda m, z, w: pairs.where(m, condition, z, w), a, b),
)
