"""The second argument of a schedule function: the problem, and the choices left to a tuner."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar

import torch

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.problem import Target

T = TypeVar("T")


class Knobs:
    """Describes one problem to `by_hand(fd, knobs)`, and records the choices that it offers.

    `inputs` holds a meta tensor for each tensor argument, and `target` is the machine.
    """

    def __init__(
        self, inputs: Iterable[Any], target: Target, chosen: Mapping[str, Any] | None = None
    ) -> None:
        self.inputs = [_meta(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        self.target = target
        self.space: dict[str, tuple[Any, ...]] = {}  # what was offered, in the order asked
        self.values: dict[str, Any] = {}  # what was given
        self._chosen = chosen or {}

    def choice(self, name: str, values: Iterable[T]) -> T:
        """One of `values`: the one that a tuner is trying, or else the first."""
        offered = tuple(values)
        if not offered:
            raise ScheduleError(f"knobs.choice({name!r}): there are no values to choose from.")
        if self.space.setdefault(name, offered) != offered:
            raise ScheduleError(
                f"knobs.choice({name!r}): asked first with {list(self.space[name])} and then with "
                f"{list(offered)}. Give each knob its own name."
            )
        wanted = self._chosen.get(name, offered[0])
        if wanted not in offered:  # the tuner's store has it by name
            wanted = next((value for value in offered if stored(value) == wanted), wanted)
        if wanted not in offered:
            raise ScheduleError(f"knobs.choice({name!r}): {wanted!r} is not in {list(offered)}.")
        value = self.values[name] = offered[offered.index(wanted)]
        return value


def stored(value: object) -> bool | int | float | str | None:
    """A knob's value as the tuner's store keeps it."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bool | int | float | str | None):
        return value
    return getattr(value, "__name__", None) or repr(value)


def _meta(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
