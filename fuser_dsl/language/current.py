"""Which fusion a call means when none of its arguments says."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from fuser_dsl.errors import DefinitionError, ScheduleError
from fuser_dsl.language.history import History, last_scheduled

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition

defining: ContextVar[FusionDefinition | None] = ContextVar("defining", default=None)


def current_definition(call: str) -> FusionDefinition:
    if (definition := defining.get()) is None:
        raise DefinitionError(f"{call} needs a fusion. Call it inside `with FusionDefinition():`.")
    return definition


def current_history() -> History:
    """That of the fusion being defined, or else of the one last scheduled."""
    definition = defining.get()
    if (history := definition._history if definition else last_scheduled.get()) is None:
        raise ScheduleError("no fusion is being defined or scheduled. Pass the tensors to act on.")
    return history
