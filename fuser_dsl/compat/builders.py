"""`FusionGuard` and `TensorViewBuilder`: declaring math without a `with` block."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Self

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.language import inputs as declare
from fuser_dsl.language.current import current_definition, defining
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.fusion import Fusion, definition_of
from fuser_dsl.language.ops import core
from fuser_dsl.language.tensor import TensorView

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
