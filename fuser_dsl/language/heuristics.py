"""Asks one scheduler by name: whether it fits, what it would choose, and to go ahead."""

from __future__ import annotations

from dataclasses import asdict, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning import registry
from fuser_dsl.planning.arguments import Arguments, TargetLike

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition
    from fuser_dsl.language.fusion import Fusion


class SchedulerType(StrEnum):
    """nvFuser's names. Wherever one is taken, so is the name of any installed scheduler."""

    none = "none"
    no_op = "no_op"
    pointwise = "pointwise"
    reduction = "reduction"
    inner_persistent = "inner_persistent"
    outer_persistent = "outer_persistent"
    inner_outer_persistent = "inner_outer_persistent"
    transpose = "transpose"
    resize = "resize"
    matmul = "matmul"
    expr_eval = "expr_eval"


class HeuristicParams:
    """One scheduler's params, whose fields you may assign. They hold no launch sizes."""

    scheduler_type: SchedulerType | str
    _params: registry.Params
    _problem: Problem

    def __init__(self, scheduler: str, params: registry.Params, problem: Problem) -> None:
        vars(self).update(scheduler_type=_typed(scheduler), _params=params, _problem=problem)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in asdict(self._params):
            raise AttributeError(self._unknown(name))
        return getattr(self._params, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in asdict(self._params):
            raise AttributeError(self._unknown(name))
        vars(self)["_params"] = replace(self._params, **{name: value})

    def _unknown(self, name: str) -> str:
        fields = "" if name.startswith("_") else f" They are: {', '.join(asdict(self._params))}."
        return f"The params have no field {name!r}.{fields}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeuristicParams) and other._params == self._params

    def __hash__(self) -> int:
        return hash(self._params)

    hash = __hash__

    def __repr__(self) -> str:
        return repr(self._params)


def _typed(name: str) -> SchedulerType | str:
    return SchedulerType.__members__.get(name, name)


def _definition(fusion: Fusion | FusionDefinition) -> FusionDefinition:
    from fuser_dsl.language.fusion import definition_of

    return definition_of(fusion)


def _refusal(name: str, problem: Problem) -> str | None:
    if (scheduler := registry.schedulers().get(name)) is None:
        return f"it is not installed. The schedulers are {', '.join(registry.schedulers())}"
    return registry.refusal(scheduler, problem)


def can_schedule(
    fusion: Fusion | FusionDefinition,
    scheduler_type: SchedulerType | str,
    inputs: Arguments,
    target: TargetLike | None = None,
) -> tuple[bool, str]:
    """Whether that scheduler takes the fusion as one kernel, and if not, why."""
    reason = _refusal(scheduler_type, _definition(fusion)._problem(inputs, target))
    return reason is None, reason or ""


def find_compatible_schedulers(
    fusion: Fusion | FusionDefinition, inputs: Arguments, target: TargetLike | None = None
) -> list[SchedulerType | str]:
    """Those that take the fusion. `execute` would use the first."""
    problem = _definition(fusion)._problem(inputs, target)
    return [_typed(name) for name in registry.schedulers() if _refusal(name, problem) is None]


def compute_heuristics(
    fusion: Fusion | FusionDefinition,
    scheduler_type: SchedulerType | str,
    inputs: Arguments,
    target: TargetLike | None = None,
) -> HeuristicParams:
    """The params that the scheduler would choose, to change and give to `schedule`."""
    problem = _definition(fusion)._problem(inputs, target)
    if reason := _refusal(scheduler_type, problem):
        raise ScheduleError(f"The {scheduler_type} scheduler refuses this fusion: {reason}.")
    scheduler = registry.schedulers()[scheduler_type]
    return HeuristicParams(scheduler.name, scheduler.suggest(problem), problem)


def schedule(
    fusion: Fusion | FusionDefinition,
    scheduler_type: SchedulerType | str,
    inputs: Arguments | HeuristicParams,
    target: TargetLike | None = None,
) -> HeuristicParams:
    """Replaces the fusion's schedule by that scheduler's, for these inputs or with these params."""
    definition = _definition(fusion)
    if isinstance(inputs, HeuristicParams):
        params, math = inputs, definition._needed()
        if params.scheduler_type != scheduler_type or params._problem.math.digest != math.digest:
            raise ScheduleError(
                f"These params were computed by the {params.scheduler_type} scheduler, and for "
                f"one fusion's math. Call compute_heuristics for this scheduler and this fusion."
            )
    else:
        params = compute_heuristics(fusion, scheduler_type, inputs, target)
    problem = replace(params._problem, math=definition._needed())
    definition._adopt(registry.schedulers()[scheduler_type], problem, params._params)
    return params
