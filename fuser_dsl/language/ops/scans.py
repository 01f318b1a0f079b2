"""Scans: every prefix of an associative function, along one axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import FALSE, TRUE, Expr, postorder
from fuser_dsl.ir.math import Scan, Stage
from fuser_dsl.ir.reducers import COMBINERS, REDUCERS, Values
from fuser_dsl.language.builder import Call
from fuser_dsl.language.ops import core, elementwise, notation
from fuser_dsl.language.ops.core import Number, op
from fuser_dsl.language.ops.promotion import widened
from fuser_dsl.language.scalars import Scalar, Tier
from fuser_dsl.language.tensor import TensorView


def scan(
    tensors: TensorView | Sequence[TensorView], dim: int, function: Callable[[Any, Any], Any]
) -> Any:
    """Every prefix of `function(left, right)` along `dim`, starting from the first element.

    The function must be associative, and need not commute. With several tensors, which broadcast,
    it takes and returns a tuple with an element of each. Half types are carried in float32.

    >>> import torch
    >>> from fuser_dsl import FusionDefinition, ops
    >>> with FusionDefinition() as fd:
    ...     decay, gain = fd.define_tensor([-1]), fd.define_tensor([-1])
    ...     _, state = ops.scan((decay, gain), 0, lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))
    ...     fd.add_output(state)
    >>> fd.execute([torch.full([3], 0.5), torch.ones(3)])
    [tensor([1.0000, 1.5000, 1.7500])]
    """
    several = isinstance(tensors, list | tuple)
    given: list[Any] = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not given or not all(isinstance(x, TensorView) for x in given) or not callable(function):
        raise DefinitionError("ops.scan takes one or more tensors, an axis and a function.")
    with core.declaring(owner := given[0]._definition, "ops.scan", given):
        sides = [
            tuple(Scalar(owner, x, Tier.DIMENSIONED, varies=True) for x in side)
            for side in _operands([widened(x.dtype()) for x in given])
        ]
        result = notation.on_elements(function, sides if several else [x for (x,) in sides])
        returned = result if isinstance(result, list | tuple) else [result]
        if len(returned) != len(given):
            raise DefinitionError(
                f"the function must return {len(given)} values, not {len(returned)}."
            )
        combined = [
            scalar.cast(notation.element_of(y), x.dtype())
            for x, y in zip(sides[0], returned, strict=True)
        ]
        if any(node.op in ("read", "var", "fold") for node in postorder(combined)):
            raise DefinitionError("the function may use only its arguments and scalars.")
        made = _scanned("scan", given, dim, *_with_identity(combined))
        names = ("left", "right")
        spelled = tuple(f"{side}[{n}]" for side in names for n in range(len(given)) if several)
        body = notation.Body(names, (*sides[0], *sides[1]), result, spelled)
        outcome = tuple(made) if several else made[0]
        core.draft().calls.append(
            Call("ops.scan", (given if several else tensors, dim, body), {}, outcome)
        )
        return outcome


def _operands(dtypes: Sequence[DataType]) -> list[Values]:
    return [tuple(scalar.operand(side, *pair) for pair in enumerate(dtypes)) for side in (0, 1)]


def _with_identity(combined: Sequence[Expr]) -> tuple[Values, Values]:
    """Any combiner has one, given a further value that says whether there is anything yet."""
    dtypes = [x.dtype for x in combined]
    (*left, has_left), (*right, has_right) = _operands([*dtypes, DataType.Bool])
    values = (
        scalar.where(has_right, scalar.where(has_left, both, b), a)
        for a, b, both in zip(left, right, combined, strict=True)
    )
    nothing = (*(scalar.const(0, dtype) for dtype in dtypes), FALSE)
    return (*values, scalar.apply("or", has_left, has_right)), nothing


def _scanned(
    name: str, tensors: Sequence[TensorView], dim: int, combined: Values, identity: Values
) -> list[TensorView]:
    roots = axes.roots(core.broadcast_shape([x._shape for x in tensors]))
    along = roots[(axis := core.as_dim(dim, len(roots))) : axis + 1]
    if not along:  # as in PyTorch, a tensor with no axes is its own only prefix
        return [elementwise.set(x) for x in tensors]
    values = [scalar.cast(core.stretched(x, roots), widened(x.dtype())) for x in tensors]
    values += [TRUE] * (len(combined) - len(values))
    dtypes = tuple(x.dtype() for x in tensors)
    first = core.add_stage(
        Stage("", name, roots, dtypes, (*values,), scan=Scan(along, combined, identity))
    )
    return [first._handle(first._ref._replace(component=n)) for n in range(len(dtypes))]


def _running(
    combiner: str, apply: elementwise.Binary, arg: TensorView, dim: int, init: Number | None
) -> TensorView:
    dtypes = (widened(core.as_tensor(arg).dtype()),)
    combined, identity = (
        COMBINERS[combiner](*_operands(dtypes)),
        REDUCERS[combiner].identity(dtypes),
    )
    (result,) = _scanned(f"cum{combiner}", [arg], dim, combined, identity)
    return result if init is None else elementwise.cast(apply(result, init), arg.dtype())


@op
def cumsum(arg: TensorView, dim: int, init: Number | None = None) -> TensorView:
    """The running sum from `init`, in the type of `arg`."""
    return _running("sum", elementwise.add, arg, dim, init)


@op
def cumprod(arg: TensorView, dim: int, init: Number | None = None) -> TensorView:
    """The running product from `init`, in the type of `arg`."""
    return _running("prod", elementwise.mul, arg, dim, init)


@op
def cummax(arg: TensorView, dim: int, init: Number | None = None) -> TensorView:
    """The greatest value so far, `init` included."""
    return _running("max", elementwise.maximum, arg, dim, init)


@op
def cummin(arg: TensorView, dim: int, init: Number | None = None) -> TensorView:
    """The least value so far, `init` included."""
    return _running("min", elementwise.minimum, arg, dim, init)
