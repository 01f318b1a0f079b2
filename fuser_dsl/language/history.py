"""The one mutable thing about a schedule: which of a series of immutable ones is current."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fuser_dsl import primitives
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.schedule import Schedule, Step

last_scheduled: ContextVar[History | None] = ContextVar("last_scheduled", default=None)


class History:
    """The steps taken on math that may still be growing. If it grows they are taken again."""

    def __init__(self, math: Callable[[], Math], steps: Iterable[Step] = ()) -> None:
        self._math = math
        self.steps = tuple(steps)
        self._current: Schedule | None = None

    @property
    def schedule(self) -> Schedule:
        math, current = self._math(), self._current
        if current is None or current.original is not math:
            current = self._current = primitives.replay(math, self.steps)
        return current

    def apply(self, primitive: str, **arguments: Any) -> Schedule:
        """Takes one step, or raises `ScheduleError` and changes nothing."""
        last_scheduled.set(self)
        return self.adopt(primitives.apply(self.schedule, Step(primitive, arguments)))

    def adopt(self, schedule: Schedule) -> Schedule:
        self._current, self.steps = schedule, schedule.steps
        return schedule

    def maker(self, stage: int) -> Step:
        """The step that added `stage`."""
        return self.steps[self.schedule.origins[stage][0]]

    def undo(self, steps: int = 1) -> None:
        if type(steps) is not int or not 0 <= steps <= len(self.steps):
            raise ScheduleError(f"undo({steps!r}): the schedule has {len(self.steps)} steps.")
        self._current, self.steps = None, self.steps[: len(self.steps) - steps]

    def reset(self) -> None:
        self.undo(len(self.steps))


@contextmanager
def scheduling(history: History | None) -> Iterator[None]:
    """Makes `history` the last scheduled for a while, and then forgets that it was."""
    token = last_scheduled.set(history)
    try:
        yield
    finally:
        last_scheduled.reset(token)


@contextmanager
def naming(call: str, *arguments: object) -> Iterator[None]:
    """Puts the user's call in front of any refusal."""
    try:
        yield
    except ScheduleError as error:
        shown = ", ".join(_shown(argument) for argument in arguments)
        raise ScheduleError(f"{call}({shown}): {error}") from None


def _shown(argument: object) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_shown, argument))}]"
    name = getattr(argument, "name", None)
    return name if isinstance(name, str) else repr(argument)
