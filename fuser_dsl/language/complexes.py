"""Handles to complex values, and how they enter and leave a call.

The math is real. A complex tensor is a stage with one more axis, of its real and imaginary parts,
which is how PyTorch stores one. A complex scalar is two scalars.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Complex, Real
from typing import Any, NoReturn

import torch

from fuser_dsl.errors import DefinitionError, InputError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language.builder import Builder
from fuser_dsl.language.operators import call_op
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView

PARTS = {DataType.ComplexFloat: DataType.Float, DataType.ComplexDouble: DataType.Double}
WHOLES = {part: whole for whole, part in PARTS.items()}

_TYPES = {name: whole for whole in PARTS for name in (whole, whole.torch_dtype)}


class ComplexTensor(TensorView):
    """To ops it has the shape of the complex tensor. Its loops include that over the parts."""

    @property
    def _shape(self) -> tuple[Expr, ...]:
        return super()._shape[:-1]

    @property
    def ndim(self) -> int:
        return super().ndim - 1

    def dtype(self) -> DataType:
        return WHOLES[super().dtype()]


class ComplexScalar(Scalar):
    def __init__(self, real: Scalar, imag: Scalar) -> None:
        tier, varies = max(real._tier, imag._tier), real._varies or imag._varies
        super().__init__(real._definition, real._value, tier, varies=varies)
        self._parts = real, imag

    def dtype(self) -> DataType:
        return WHOLES[super().dtype()]

    def _known(self, wanted: str, advice: str = "") -> NoReturn:
        raise DefinitionError(f"{self!r} is no Python {wanted}. Take ops.real or ops.imag of it.")

    def __repr__(self) -> str:
        return f"<{self.dtype().name} {'element' if self._varies else 'scalar'}>"

    def __eq__(self, other: object) -> Any:
        return call_op("eq", self, other) if isinstance(other, Scalar | Complex) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return call_op("ne", self, other) if isinstance(other, Scalar | Complex) else NotImplemented

    __hash__ = object.__hash__


def complex_type(x: object) -> DataType | None:
    """Ours for a complex `DataType` or `torch.dtype`."""
    return _TYPES.get(x) if isinstance(x, DataType | torch.dtype) else None


def is_complex(x: object) -> bool:
    """Whether it is a complex value or type, or a list with one."""
    if isinstance(x, list | tuple):
        return any(map(is_complex, x))
    if isinstance(x, TensorView | Scalar):
        return isinstance(x, ComplexTensor | ComplexScalar)
    return bool(complex_type(x)) or (isinstance(x, Complex) and not isinstance(x, Real))


def as_complex(pairs: TensorView) -> TensorView:
    """Makes a new stage, whose last axis holds the two parts, into a complex tensor."""
    definition = pairs._definition
    definition._builder.complexes[pairs._ref] = None
    del definition._handles[pairs._ref]
    return definition._tensor(pairs._ref)


def as_stored(x: Any) -> Any:
    """The real stage behind a complex tensor. Anything else is itself."""
    return TensorView(x._definition, x._ref) if isinstance(x, ComplexTensor) else x


def real_arguments(builder: Builder, given: Sequence[Any]) -> list[Any]:
    """A user's arguments, as the math takes them."""
    expected = len(builder.inputs) - sum(isinstance(x, Expr) for x in builder.complexes)
    if len(given) != expected:
        plural = "s" * (expected != 1)
        raise InputError(f"Expected {expected} argument{plural}, but got {len(given)}.")
    made: list[Any] = []
    for place, x in enumerate(given):
        taker = builder.inputs[len(made)]
        if (Ref(taker) if isinstance(taker, int) else taker.value) not in builder.complexes:
            made.append(x)
        elif isinstance(taker, int):
            made.append(_real_tensor(builder, taker, place, x))
        elif isinstance(x, Complex):
            made += [x.real, x.imag]
        else:
            raise InputError(f"Argument {place} ({taker.name}): expected a number, but got {x!r}.")
    return made


def _real_tensor(builder: Builder, number: int, place: int, x: Any) -> torch.Tensor:
    stage = builder.stages[number]
    label, dtype = f"Argument {place} ({stage.name})", WHOLES[stage.dtypes[0]].torch_dtype
    rank = len(stage.axes) - 1
    if not isinstance(x, torch.Tensor) or (x.dtype, x.ndim) != (dtype, rank):
        got = f"{x.dtype} of rank {x.ndim}" if isinstance(x, torch.Tensor) else type(x).__name__
        raise InputError(f"{label}: expected a tensor of {dtype} of rank {rank}, but got {got}.")
    if x.is_conj() and number in builder.updates:
        raise InputError(f"{label}: a lazily conjugated tensor cannot be overwritten.")
    return torch.view_as_real(x.resolve_conj())


def real_results(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


def complex_results(builder: Builder, results: list[torch.Tensor]) -> list[torch.Tensor]:
    """The math's results, as the user declared them."""
    if not builder.complexes:
        return results
    pairs = zip(builder.outputs, results, strict=True)
    return [torch.view_as_complex(x) if ref in builder.complexes else x for ref, x in pairs]
