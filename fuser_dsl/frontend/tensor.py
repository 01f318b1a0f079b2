"""The handle that users hold to a tensor of a fusion."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Self

from fuser_dsl.frontend.history import History
from fuser_dsl.frontend.scheduling import Schedulable
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Step

if TYPE_CHECKING:
    from fuser_dsl.frontend.definition import FusionDefinition


class TensorView(Schedulable):
    """A tensor of a fusion. There is one handle for each, so `==` and `hash` mean identity."""

    def __init__(self, definition: FusionDefinition, ref: Ref, made_by: Step | None = None) -> None:
        self._definition, self._ref, self._made_by = definition, ref, made_by
        # A tensor that a step made keeps its description after that step is undone.
        self._made = self._history.schedule.math.stages[ref.stage] if made_by else None

    @property
    def _stage(self) -> Stage:
        return self._made or self._definition._builder.stages[self._ref.stage]

    @property
    def _history(self) -> History:
        return self._definition._history

    def _handle(self, ref: Ref) -> Self:
        return self._definition._tensor(ref)  # type: ignore[return-value]

    @property
    def name(self) -> str:
        return self._stage.name

    def named(self, name: str) -> Self:
        builder = self._definition._builder
        builder.stages[self._ref.stage] = replace(self._stage, name=name)
        builder.changed()
        return self
