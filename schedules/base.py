"""What the schedulers have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Generic, TypeVar

from fuser_dsl import FusionDefinition, ScheduleError
from fuser_dsl.frontend.history import scheduling
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Schedule
from schedules.anatomy import Anatomy, anatomy
from schedules.traffic import traffic

P = TypeVar("P")
Space = Mapping[str, Sequence[int | bool | str]]

MAY_BE_ZERO = {"least": 0}  # metadata for a field of params
SERIAL_BYTES = 96 * 1024  # on the CPU, less traffic than this is not worth waking other threads


class Scheduler(Generic[P]):
    """A scheduler for regular fusions. See `fuser_dsl.runtime.registry.Scheduler`."""

    name: str
    priority: int

    def why_not(self, math: Math) -> str | None:
        for stage in math.stages.values():
            if stage.library:
                return f"{stage.name} is a library call"
        structure = anatomy(math)
        if not structure.stages:
            return "it computes nothing"
        return self.objection(structure) or structure.irregularity

    def objection(self, structure: Anatomy) -> str | None:
        """Why this is not the kind of fusion that it is for."""
        raise NotImplementedError

    def why_not_for(self, problem: Problem) -> str | None:
        return None

    def suggest(self, problem: Problem) -> P:
        raise NotImplementedError

    def space(self, problem: Problem) -> Space:
        raise NotImplementedError

    def schedule(self, problem: Problem, params: P) -> FusionDefinition:
        """The fusion, scheduled with the primitives."""
        raise NotImplementedError

    def apply(self, problem: Problem, params: P) -> Schedule:
        _check(params)
        with scheduling(None):
            return self.schedule(problem, params)._history.schedule


def _check(params: Any) -> None:
    """Params may come from a user or a file."""
    for field in fields(params):
        value, least = getattr(params, field.name), field.metadata.get("least", 1)
        expected = getattr(field.type, "__name__", field.type)
        if type(value).__name__ != expected or (expected == "int" and value < least):
            wanted = f"an int of {least} or more" if expected == "int" else f"a {expected}"
            raise ScheduleError(f"the param {field.name} must be {wanted}, not {value!r}.")
        if value not in field.metadata.get("choices", [value]):
            raise ScheduleError(
                f"the param {field.name} must be one of {field.metadata['choices']}."
            )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def floor_power(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << max(1, n).bit_length() - 1


def ceil_power(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def powers(low: int, high: int) -> list[int]:
    return [1 << n for n in range(low.bit_length() - 1, max(low, high).bit_length())]


def register_lanes(problem: Problem) -> int:
    """How many of the fusion's floats fill one of the CPU's vector registers."""
    widest = max((stream.itemsize for stream in traffic(problem).major), default=4)
    return problem.target.vector_bytes // max(4, widest)


def cpu_lanes(problem: Problem, extent: int, registers: int) -> int:
    """Lanes that fill up to `registers` registers: fewer, if that avoids a tail on a short loop."""
    one = register_lanes(problem)
    if extent < one:
        return floor_power(extent)
    choices = [one * n for n in reversed(powers(1, registers)) if one * n <= extent]
    return next((n for n in choices if extent % n == 0 or extent >= 32 * n), choices[-1])


def outgrows_cache(problem: Problem) -> bool:
    """Whether a CPU kernel's output will have left the caches by the time anything reads it."""
    flow, target = traffic(problem), problem.target
    writes = any(stream.is_output for stream in flow.major)
    return (
        not target.is_cuda
        and writes
        and flow.bytes >= min(target.outer_cache_bytes * 3 // 4, 2**26)
    )


def stream_choices(problem: Problem) -> list[bool]:
    writes = any(stream.is_output for stream in traffic(problem).major)
    return [False, True] if writes and not problem.target.is_cuda else [False]


def is_worth_threads(problem: Problem) -> bool:
    weight = 4 if anatomy(problem.math).is_transcendental else 1
    return problem.target.processors > 1 and traffic(problem).bytes * weight >= SERIAL_BYTES
