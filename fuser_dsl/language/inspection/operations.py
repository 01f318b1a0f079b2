"""The ops of a fusion, as objects with inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language.inspection import printing

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition
    from fuser_dsl.language.tensor import TensorView


@dataclass(frozen=True, eq=False)
class Operation(printing.Printable):
    _op: str
    _inputs: tuple[Any, ...]
    _outputs: tuple[Any, ...]
    _stage: Stage | None = None  # an op on scalars has none

    def inputs(self) -> list[Any]:
        return list(self._inputs)

    def outputs(self) -> list[Any]:
        return list(self._outputs)

    def input(self, index: int) -> Any:
        return self._inputs[index]

    def output(self, index: int) -> Any:
        return self._outputs[index]

    def get_op_string(self) -> str:
        return self._op

    def uses_scalar(self, value: Expr) -> bool:
        return self._stage is not None and value in postorder(self._stage.expressions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and other.output(0) is self.output(0)

    def __hash__(self) -> int:
        return hash(self.output(0))

    def __str__(self) -> str:
        return printing.operation_text(self._op, self._stage, self._inputs, self._outputs)


class BroadcastOp(Operation):
    """Inserts axes."""


class SqueezeOp(Operation):
    """Drops axes of size 1."""


class ReshapeOp(Operation):
    """Merges and splits axes."""


_KINDS = {
    "broadcast": BroadcastOp,
    "broadcast_in_dim": BroadcastOp,
    "reshape": ReshapeOp,
    "squeeze": SqueezeOp,
}


def of_tensor(tensor: TensorView) -> Operation | None:
    return of_stage(tensor._definition, tensor._number)


def of_stage(definition: FusionDefinition, number: int) -> Operation | None:
    stage = definition._history.schedule.math.stages[number]
    if stage.is_input:
        return None
    inputs = tuple(
        definition._tensor(x) if isinstance(x, Ref) else definition._scalar(x)
        for x in _operands(stage)
    )
    outputs = tuple(definition._tensor(Ref(number, n)) for n in range(len(stage.dtypes)))
    return _KINDS.get(stage.op, Operation)(stage.op, inputs, outputs, stage)


def _operands(stage: Stage) -> list[Ref | Expr]:
    """In the user's order, if the stage is one primitive; else its tensors and scalar inputs."""
    if stage.library:
        return [x for x in stage.library.operands if x is not None]
    if stage.update or stage.scan:
        return list(dict.fromkeys(read.value for read in stage.reads))
    top = _uncast(stage.values[0])
    operands = [_uncast(arg) for arg in top.args] if top.op != "read" else [top]
    if not all(x.op == "read" or _is_uniform(x) for x in operands) or top.op == "const":
        nodes = postorder(stage.values)
        operands = [x for x in nodes if x.op in ("read", "parameter") or x is top is nodes[0]]
        return list(dict.fromkeys(x.value if x.op == "read" else x for x in operands))
    ordered = reversed(operands) if stage.op in ("gt", "ge") else operands
    return [x.value if x.op == "read" else x for x in ordered]


def _uncast(x: Expr) -> Expr:
    while x.op == "cast":
        x = x.args[0]
    return x


def _is_uniform(x: Expr) -> bool:
    return not any(node.op in ("read", "root") for node in postorder([x]))


def of_scalar(definition: FusionDefinition, number: object) -> Operation | None:
    for call in definition._builder.calls:
        if call.result is number and call.function.startswith("ops."):
            return Operation(call.function.removeprefix("ops."), call.args, (number,))
    return None
