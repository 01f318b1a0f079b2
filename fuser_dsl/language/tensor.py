"""The handle that users hold to a tensor of a fusion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, Self

from fuser_dsl.display.axis_tree import axis_tree
from fuser_dsl.display.elements import element_map
from fuser_dsl.display.markup import View
from fuser_dsl.errors import DefinitionError, ScheduleError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Step
from fuser_dsl.language.history import History
from fuser_dsl.language.inspection.values import TensorInspection
from fuser_dsl.language.operators import Operators, call_op
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.schedulable import Axis

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition
    from fuser_dsl.planning.arguments import Arguments


class TensorView(TensorInspection, Operators):
    """A tensor of a fusion. There is one handle for each, so `==` and `hash` mean identity."""

    def __init__(self, definition: FusionDefinition, ref: Ref, made_by: Step | None = None) -> None:
        self._definition, self._ref, self._made_by = definition, ref, made_by
        # A tensor that a step made keeps its description after that step is undone.
        self._made = self._history.schedule.math.stages[ref.stage] if made_by else None

    @property
    def _stage(self) -> Stage:
        if self._made is None:
            return self._definition._builder.stages[self._ref.stage]
        if any(step is self._made_by for step in self._history.steps):
            self._made = self._history.schedule.math.stages.get(self._ref.stage, self._made)
        return self._made

    @property
    def _scheduled(self) -> Stage:
        """The stage as the schedule has it: rfactor and caching change what a tensor computes."""
        return self._history.schedule.math.stages[self._number]

    @property
    def _shape(self) -> tuple[Expr, ...]:
        return tuple(map(self._definition._builder.sizes.resolve, self._stage.shape))

    @property
    def _history(self) -> History:
        return self._definition._history

    def _handle(self, ref: Ref) -> Self:
        return self._definition._tensor(ref)  # type: ignore[return-value]

    @property
    def name(self) -> str:
        return self._stage.name

    def named(self, name: str) -> Self:
        """Names the tensor. If you gave that name to another already, this one gets a suffix."""
        if not isinstance(name, str) or not name or not name.isprintable():
            raise DefinitionError(f"a tensor's name is one line of text, not {name!r}.")
        if self._made_by:
            with self._call("named", name):
                return self._step("name_tensor", name=name)
        self._definition._builder.rename(self._ref.stage, name)
        return self

    @property
    def ndim(self) -> int:
        return len(self._stage.axes)

    def dtype(self) -> DataType:
        return self._stage.dtypes[self._ref.component]

    def shape(self) -> list[Scalar]:
        """The size of each axis. Sizes support `+ - * //`, and `int()` where they are constant."""
        return call_op("shape", self)  # type: ignore[no-any-return]

    def size(self, dim: int) -> Scalar:
        return call_op("size", self, dim)  # type: ignore[no-any-return]

    def axis_tree(self) -> View:
        """The splits and merges that lead from this tensor's axes to its loops."""
        return axis_tree(self._history.schedule, self._number)

    def element_map(self, inputs: Arguments, axes: Axis | Sequence[Axis] | None = None) -> View:
        """Which iteration of the loops `axes` computes each element, for small `inputs`.

        They default to the loops bound to the grid and the block, or if there are none, to all.
        """
        with self._call("element_map"):
            depths = self._axes(range(len(self._loops)) if axes is None else axes)
            schedule, problem = self._history.schedule, self._definition._problem(inputs)
            return element_map(schedule, self._number, problem, None if axes is None else depths)

    def _repr_html_(self) -> str | None:
        with suppress(ScheduleError):  # it has left the schedule, and `repr` still describes it
            return self.axis_tree()._repr_html_()
        return None

    def __repr__(self) -> str:
        sizes = ", ".join(map(self._definition._builder.sizes.spelled, self._shape))
        return f"<{self.name}: {self.dtype().value}[{sizes}]>"

    def __getitem__(self, key: Any) -> Any:
        """A slice, as in PyTorch; or inside `ops.compute`, one element."""
        return call_op("getitem", self, key)

    def __iter__(self) -> Iterator[NoReturn]:
        raise TypeError(f"{self.name} is one tensor, and cannot be unpacked or iterated over")

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            f"{self.name} has no value until the fusion runs, so it is no Python bool. "
            f"Choose with ops.where."
        )
