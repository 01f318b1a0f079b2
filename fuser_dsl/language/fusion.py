"""`Fusion`: the graph of a definition, as `fd.fusion` gives it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index
from fuser_dsl.ir.math import Math, ScalarInput
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language import inputs as declare
from fuser_dsl.language.explain import explain
from fuser_dsl.language.inspection import operations
from fuser_dsl.language.ops import core
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition


class Fusion:
    """The graph of a `FusionDefinition`. Two are equal if their math and their schedules are."""

    def __init__(self) -> None:
        from fuser_dsl.language.definition import FusionDefinition

        self._definition = FusionDefinition()
        self._definition._fusion = self

    @classmethod
    def _over(cls, definition: FusionDefinition) -> Self:
        fusion = cls.__new__(cls)
        fusion._definition = definition
        return fusion

    def add_input(self, input: TensorView) -> None:
        """Makes a tensor from `TensorViewBuilder` the next input."""
        with core.declaring(self._definition, "add_input", list(core.handles([input]))):
            declare.list_input(input)

    def add_output(self, output: TensorView, alias_input: TensorView | None = None) -> None:
        self._definition.add_output(output, alias_input)

    def inputs(self) -> list[TensorView | Scalar]:
        definition = self._definition
        return [
            definition._tensor(Ref(x)) if isinstance(x, int) else definition._scalar(x.value)
            for x in definition._builder.inputs
        ]

    def outputs(self) -> list[TensorView]:
        return list(map(self._definition._tensor, self._definition._history.schedule.math.outputs))

    def vals(self) -> list[TensorView | Scalar]:
        """The inputs, and then every other tensor."""
        return list({id(x): x for x in (*self.inputs(), *self._definition.tensors())}.values())

    def exprs(self) -> list[operations.Operation]:
        return [op for op in map(operations.of_tensor, self._definition.tensors()) if op]

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The math as text."""
        math = self._definition._history.schedule.math
        needed = math.upstream(math.output_stages) if from_outputs_only else math.stages
        lines = [
            *("Inputs:", *(f"  {x}" for x in self.inputs())),
            *("Outputs:", *(f"  {x}" for x in self.outputs())),
            "\n%kernel_math {",
            *(str(op) for op in self.exprs() if op.output(0)._number in needed),
        ]
        return "\n".join(lines) + "\n} // %kernel_math \n\n"

    def print_kernel(self, compile_params: object = None) -> str:
        """CUDA for the schedule as it stands, for contiguous inputs of the declared sizes."""
        executor = self._definition._manual_executor()
        args = [_stand_in(executor.math, given) for given in executor.math.inputs]
        return "\n".join(kernel.code for kernel in explain(executor, args, "cuda").kernels)

    @property
    def _key(self) -> tuple[object, ...]:
        math = self._definition._builder.math()
        checks = frozenset(check.condition for check in math.requirements)
        return math.digest, checks, repr(self._definition._history.steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _stand_in(math: Math, given: int | ScalarInput) -> torch.Tensor | int:
    shape = math.stages[given].shape if isinstance(given, int) else (given.size or index.ONE,)
    if any(size.op != "const" for size in shape):
        raise DefinitionError(
            "print_kernel: a kernel is made for known sizes, and these are symbolic. "
            'Use explain(inputs, target="cuda").kernels[0].code.'
        )
    if isinstance(given, ScalarInput):
        return int(shape[0].value)
    dtype = math.stages[given].dtypes[0].torch_dtype
    return torch.empty([size.value for size in shape], dtype=dtype, device="meta")


def definition_of(fusion: Fusion | FusionDefinition) -> FusionDefinition:
    definition = getattr(fusion, "fusion", fusion)
    if not isinstance(definition, Fusion):
        raise DefinitionError(f"Expected a Fusion or a FusionDefinition, but got {fusion!r}.")
    return definition._definition
