"""`Fusion`, `FusionGuard` and `TensorViewBuilder`: a definition without the `with` block."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.frontend import inputs as declare
from fuser_dsl.frontend.current import current_definition, defining
from fuser_dsl.frontend.explain import explain
from fuser_dsl.frontend.nvfuser import operations
from fuser_dsl.frontend.ops import core
from fuser_dsl.frontend.scalars import Scalar
from fuser_dsl.frontend.tensor import TensorView
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import Math, ScalarInput
from fuser_dsl.ir.scalar import Ref

if TYPE_CHECKING:
    from fuser_dsl.frontend.definition import FusionDefinition


class Fusion:
    """The graph of a `FusionDefinition`. Two are equal if their math and their schedules are."""

    def __init__(self) -> None:
        from fuser_dsl.frontend.definition import FusionDefinition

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


# The living guards' tokens and fusions, oldest first, after what was current before them.
_guards: ContextVar[tuple[tuple[object, FusionDefinition | None], ...]] = ContextVar(
    "guards", default=()
)


class FusionGuard:
    """Makes a fusion the current one for as long as this object lives, or for a `with` block."""

    _token: object = False

    def __init__(self, fusion: Fusion) -> None:
        definition, stack, self._token = definition_of(fusion), _guards.get(), object()
        if not stack or stack[-1][1] is not defining.get():
            stack = (*stack, (None, defining.get()))
        _guards.set((*stack, (self._token, definition)))
        defining.set(definition)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Guards may end in any order, as they do when a variable is assigned a new one."""
        before = _guards.get()
        after = tuple(entry for entry in before if entry[0] is not self._token)
        if len(after) < len(before):
            if defining.get() is before[-1][1]:
                defining.set(after[-1][1])
            _guards.set(after[:-1] if after[-1][0] is None else after)

    __del__ = __exit__


class TensorViewBuilder:
    """Describes a tensor step by step. `build` makes it, and `Fusion.add_input` lists it."""

    def __init__(self) -> None:
        self._ranks: set[int] = set()
        self._shape: Sequence[int] | None = None
        self._contiguity: declare.Contiguity = False
        self._dtype: core.AnyType = DataType.Float
        self._stride_order: Sequence[int] = ()

    def _sized(self, values: object, what: str) -> Self:
        return self.n_dims(len(core.as_list(values, what)))

    def n_dims(self, num_dimensions: int) -> Self:
        ranks = self._ranks | {core.as_int(num_dimensions, "the number of axes")}
        if len(ranks) > 1 or min(ranks) < 0:
            counts = " and ".join(map(str, sorted(ranks)))
            raise DefinitionError(f"TensorViewBuilder: a tensor cannot have {counts} axes.")
        self._ranks = ranks
        return self

    num_dims = n_dims

    def shape(self, shape: Sequence[int]) -> Self:
        self._sized(shape, "the shape")._shape = list(shape)
        return self

    def dtype(self, dtype: core.AnyType) -> Self:
        self._dtype = dtype
        return self

    def contiguity(self, contiguity: bool | Sequence[bool | None]) -> Self:
        if not isinstance(contiguity, bool):
            self._sized(contiguity, "contiguity")
        self._contiguity = contiguity
        return self

    def expanded(self, expanded: Sequence[bool]) -> Self:
        """Any axis may be expanded at run time, so this only gives the rank."""
        return self._sized(expanded, "expanded")

    def stride_order(self, stride_order: Sequence[int]) -> Self:
        self._sized(stride_order, "stride_order")._stride_order = list(stride_order)
        return self

    def build(self) -> TensorView:
        shape = [-1] * max(self._ranks, default=0) if self._shape is None else self._shape
        with core.declaring(current_definition("TensorViewBuilder.build"), "TensorViewBuilder"):
            return declare.tensor(shape, self._contiguity, self._dtype, False, self._stride_order)
