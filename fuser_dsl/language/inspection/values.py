"""nvFuser's questions about a value, as base classes of our handles."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.math import ScalarInput
from fuser_dsl.language.inspection import domains, operations, printing
from fuser_dsl.language.schedulable import Axis, Schedulable

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition
    from fuser_dsl.language.fusion import Fusion
    from fuser_dsl.language.tensor import TensorView


class Val(printing.Printable):
    """A tensor or a scalar."""

    _definition: FusionDefinition

    def fusion(self) -> Fusion:
        return self._definition.fusion

    def is_tensor(self) -> bool:
        return isinstance(self, TensorInspection)

    def is_scalar(self) -> bool:
        return not self.is_tensor()

    def is_const_scalar(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return not self.is_const_scalar()

    def is_fusion_output(self) -> bool:
        return False


class ScalarInspection(Val):
    _value: Expr

    @property
    def _resolved(self) -> Expr:
        return self._definition._builder.sizes.resolve(self._value)

    def __str__(self) -> str:
        return printing.scalar_text(self._resolved)

    def is_const_scalar(self) -> bool:
        return all(node.op == "const" for node in postorder([self._resolved]) if not node.args)

    is_const = is_const_scalar

    def is_integral_scalar(self) -> bool:
        return self._value.dtype.is_integer

    def is_floating_point_scalar(self) -> bool:
        return self._value.dtype.is_float

    def is_a_bool(self) -> bool:
        return self._value.dtype is DataType.Bool

    def is_const_int(self) -> bool:
        return self.is_const_scalar() and self.is_integral_scalar()

    def is_zero(self) -> bool:
        return self._resolved.op == "const" and self._resolved.value == 0

    def is_one(self) -> bool:
        return self._resolved.op == "const" and self._resolved.value == 1

    def is_fusion_input(self) -> bool:
        inputs = self._definition._builder.inputs
        return any(isinstance(x, ScalarInput) and x.value is self._value for x in inputs)

    def definition(self) -> operations.Operation | None:
        """The op that computed this from other scalars, if one did."""
        return operations.of_scalar(self._definition, self)

    def uses(self) -> list[operations.Operation]:
        """The ops on tensors that use this value."""
        made = (operations.of_tensor(x) for x in self._definition.tensors())
        return [op for op in made if op and op.uses_scalar(self._resolved)]


class TensorInspection(Val, Schedulable):
    @property
    def _view(self) -> TensorView:
        return cast("TensorView", self)

    def __str__(self) -> str:
        return printing.tensor_text(self._view)

    def axis(self, axis: Axis) -> domains.IterDomain:
        """One of the current loops, by position or name."""
        return domains.IterDomain(self, super().axis(axis).term)

    def num_dims(self) -> int:
        """How many loops it has now, those of a reduction included."""
        return len(self.get_loop_domain())

    def domain(self) -> domains.TensorDomain:
        return domains.TensorDomain(self._view)

    def get_root_domain(self) -> list[domains.IterDomain]:
        return self.domain().get_root_domain()

    def get_logical_domain(self) -> list[domains.IterDomain]:
        return self.domain().get_logical_domain()

    def get_loop_domain(self) -> list[domains.IterDomain]:
        return self.domain().get_loop_domain()

    def get_allocation_domain(self) -> list[domains.IterDomain]:
        return self.domain().get_allocation_domain()

    def get_maybe_root_domain(self) -> list[domains.IterDomain]:
        return self.domain().get_maybe_root_domain()

    def get_maybe_allocation_domain(self) -> list[domains.IterDomain]:
        return self.domain().get_maybe_allocation_domain()

    def has_root(self) -> bool:
        return bool(self.get_root_domain())

    def has_reduction(self) -> bool:
        return any(axis.is_reduction() for axis in self.get_logical_domain())

    def has_broadcast(self) -> bool:
        return any(axis.is_broadcast() for axis in self.get_logical_domain())

    def is_fusion_input(self) -> bool:
        return self._ref.stage in self._definition._builder.inputs

    def is_fusion_output(self) -> bool:
        return self._ref in self._history.schedule.math.outputs

    def definition(self) -> operations.Operation | None:
        """The op that computes this tensor; None for an input."""
        return operations.of_tensor(self._view)

    def uses(self) -> list[operations.Operation]:
        """The ops that read this tensor."""
        consumers = self._history.schedule.math.consumers[self._number]
        made = (operations.of_stage(self._definition, number) for number in consumers)
        return [op for op in made if op and any(x is self for x in op.inputs())]
