"""How one fused function is to be compiled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.knobs import Knobs

ByHand = Callable[[FusionDefinition, Knobs], object]


def automatic(fd: FusionDefinition, knobs: Knobs) -> None:
    """In place of a hand schedule: the math that one would be given, left to the schedulers."""


@dataclass(frozen=True)
class Options:
    schedule: ByHand | None = None
    backward_schedule: ByHand | None = None
    saves_inputs: bool = False  # and little else, so that the backward pass repeats the forward
    inlines: bool = False  # every fused function that it calls, whatever their schedules
    is_definition: bool = False  # it is taken as one, and never run
    fixes_sizes: bool = False  # the trace serves the sizes that it has seen, and no others

    @property
    def is_by_hand(self) -> bool:
        return bool(self.schedule or self.backward_schedule)
