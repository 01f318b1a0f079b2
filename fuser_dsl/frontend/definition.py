"""`FusionDefinition`: where math is declared, scheduled and run."""

from __future__ import annotations

from typing import Self

from fuser_dsl.frontend.builder import Builder
from fuser_dsl.frontend.current import defining
from fuser_dsl.frontend.history import History
from fuser_dsl.frontend.tensor import TensorView
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Step


class FusionDefinition:
    def __init__(self) -> None:
        self._builder = Builder()
        self._history = History(lambda: self._builder.math())
        self._handles: dict[Ref, TensorView] = {}

    @classmethod
    def _of(cls, math: Math) -> Self:
        """An unscheduled definition of `math`."""
        definition = cls()
        definition._builder = Builder.of(math)
        return definition

    def __enter__(self) -> Self:
        self._token = defining.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        defining.reset(self._token)

    def _tensor(self, ref: Ref) -> TensorView:
        """The one handle to a tensor of the math, or to one that the current schedule added."""
        made_by: Step | None = self._history.maker(ref.stage) if ref.stage < 0 else None
        if ref not in self._handles or self._handles[ref]._made_by is not made_by:
            self._handles[ref] = TensorView(self, ref, made_by)
        return self._handles[ref]

    def undo(self, steps: int = 1) -> None:
        """Takes back the last steps of the schedule."""
        self._history.undo(steps)

    def reset_schedule(self) -> None:
        """Takes back every step. Handles to the math stay valid."""
        self._history.reset()
