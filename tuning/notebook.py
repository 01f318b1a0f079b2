"""Notebook controls for a schedule's knobs, or for a scheduler's params."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser_dsl import FuserError, InputError, ScheduleError, primitives
from fuser_dsl.display.listings import LoopNest
from fuser_dsl.display.loops import loop_nest
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning import choice
from fuser_dsl.runtime import kernels, timing
from fuser_dsl.runtime.executor import Executor

from .features import io_bytes
from .results import duration
from .spaces import HandSchedule
from .tasks import Task, Tunable, tasks_of


def explore(fusion: Tunable, args: Sequence[Any], *, schedule: HandSchedule | None = None) -> Any:
    """A widget with a menu for each knob. Each choice redraws the loops, and then times them.

    Without `schedule`, the knobs are the scheduler's params. Nothing is stored.
    """
    try:
        import ipywidgets
    except ModuleNotFoundError as error:
        raise FuserError("explore needs ipywidgets: pip install 'fuser-dsl[notebook]'.") from error
    if not isinstance(args, list | tuple):
        raise InputError(f"explore: expected a list of arguments, got {type(args).__name__}.")
    return ipywidgets.VBox([_panel(ipywidgets, task) for task in tasks_of(fusion, args, schedule)])


def _panel(widgets: Any, task: Task) -> Any:
    menus = {
        name: widgets.Dropdown(
            description=name,
            options=[(str(value), value) for value in values],
            index=values.index(task.space.first[name]),
            style={"description_width": "12em"},
        )
        for name, values in task.space.knobs.items()
    }
    button, times, loops = widgets.Button(description="Time it"), widgets.Label(), widgets.HTML()

    def current() -> Schedule:
        candidate = task.space.candidate({name: menu.value for name, menu in menus.items()})
        return primitives.replay(task.problem.math, candidate.steps)

    def redraw() -> None:
        try:
            text, button.disabled = loop_nest(current(), task.problem), False
        except Exception as error:  # a widget's callback has no cell to raise it in
            text, button.disabled = _told(error), True
        loops.value, times.value = LoopNest(text)._repr_html_(), ""

    def measure(_: object) -> None:
        times.value = "Timing..."
        try:
            times.value = _timed(task, current())
        except (Exception, KeyboardInterrupt) as error:
            times.value = _told(error)

    def update(change: object) -> None:
        redraw()
        if not button.disabled:
            measure(change)

    for menu in menus.values():
        menu.observe(update, "value")
    button.on_click(measure)
    redraw()
    return widgets.VBox([*menus.values(), widgets.HBox([button, times]), loops])


def _told(error: BaseException) -> str:
    return f"{'Refused' if isinstance(error, ScheduleError) else type(error).__name__}: {error}"


def _timed(task: Task, schedule: Schedule) -> str:
    mine, automatic = kernels.compiled(schedule, task.problem), Executor(task.problem.math)
    rivals = {"this": lambda *args: mine(args), "heuristic": lambda *args: automatic(args)}
    with choice.tuning_mode("off"):
        times = timing.race(rivals, task.args, traffic=io_bytes(task.problem))
    return ", ".join(f"{name} {duration(times[name].seconds)}" for name in (*rivals, timing.LIMIT))
