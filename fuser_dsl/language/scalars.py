"""The handle to one number: a size, a scalar input, or an index or element in index notation."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from numbers import Real
from typing import TYPE_CHECKING, Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.language.inspection.values import ScalarInspection
from fuser_dsl.language.operators import Operators, call_op

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition


class Tier(IntEnum):
    """How much say an operand has in promotion."""

    LITERAL = 0
    SCALAR = 1
    ZERO_DIM = 2
    DIMENSIONED = 3


@dataclass(frozen=True)
class Facts:
    """The conditions on indices that hold where a boolean is true, and where it is false."""

    when_true: Expr = TRUE
    when_false: Expr = TRUE


@dataclass(frozen=True)
class Datum:
    """An integer that is data, as an opaque term of index arithmetic."""

    value: Expr
    cases: tuple[tuple[Expr, Expr], ...] = ()  # a `where`: each branch, and what holds in it

    def __repr__(self) -> str:
        return "<data>"

    @property
    def term(self) -> Expr:
        return Expr("datum", DataType.Index, value=self)


class Scalar(ScalarInspection, Operators):
    """One number of a fusion. Comparing scalars, even with `==`, gives a scalar.

    Beside its value, an integer keeps a *model*: itself as index arithmetic, with any data in it
    left opaque. That lets it serve as a size, and lets reads through it be proved in range.
    """

    def __init__(
        self,
        definition: FusionDefinition,
        value: Expr,
        tier: Tier = Tier.SCALAR,
        *,
        model: Expr | None = None,
        facts: Facts | None = None,
        varies: bool = False,
    ) -> None:
        self._definition, self._value, self._tier = definition, value, tier
        self._facts = facts or Facts()
        self._varies = varies  # it has a value only inside `ops.compute`
        if value.dtype is DataType.Index:
            model = value
        elif value.op == "const" and value.dtype.is_integer:
            model = index.lift(value.value)
        self._model = model or Datum(value).term

    def __repr__(self) -> str:
        sizes, dtype = self._definition._builder.sizes, self.dtype()
        if dtype is DataType.Index or self._value.op == "const":
            return sizes.spelled(sizes.resolve(self._value))
        return f"<{dtype.name} {'element' if self._varies else 'scalar'}>"

    def dtype(self) -> DataType:
        return self._value.dtype

    @property
    def _constant(self) -> Any:
        """The value, or None if it is not known yet."""
        value = self._definition._builder.sizes.resolve(self._value)
        return value.value if value.op == "const" else None

    def _known(self, wanted: str, advice: str = "") -> Any:
        if (value := self._constant) is None:
            raise DefinitionError(
                f"{self!r} is not known until the fusion runs, so it is no Python {wanted}.{advice}"
            )
        return value

    def __bool__(self) -> bool:
        advice = " Choose with ops.where, ops.minimum or ops.maximum, and combine with & | ~."
        return bool(self._known("bool", advice))

    def __int__(self) -> int:
        return int(self._known("int"))

    def __float__(self) -> float:
        return float(self._known("float", " Use ops.cast, and the functions in ops."))

    def __index__(self) -> int:
        if not self.dtype().is_integer:
            raise TypeError(f"a {self.dtype().name} scalar is not an integer")
        return int(self)

    def __eq__(self, other: object) -> Any:
        return self._is(other) or self._compared("eq", other)

    def __ne__(self, other: object) -> Any:
        return not self._is(other) and self._compared("ne", other)

    def _is(self, other: object) -> bool:
        """Whether both are handles to one value. An element may be NaN, so it is compared."""
        if not isinstance(other, Scalar) or self._varies:
            return False
        return other._definition is self._definition and other._value is self._value

    def _compared(self, op: str, other: object) -> Any:
        related = isinstance(other, Scalar) and other._definition is self._definition
        if not (related or isinstance(other, Real)):
            return NotImplemented
        return call_op(op, self, other)

    def __hash__(self) -> int:
        return hash(self._value)
