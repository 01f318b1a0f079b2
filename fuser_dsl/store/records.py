"""What the tuner remembers: results, trials, and the key that they are kept under."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, log2
from typing import Any, NamedTuple

from fuser_dsl.errors import FuserError
from fuser_dsl.ir.math import ScalarInput
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Layout, Problem, Target
from fuser_dsl.ir.schedule import Step

MANUAL = "manual"  # in place of a scheduler's name, for a user's own schedule
LIBRARY = "library"  # the "space" of a race between a tuned kernel and the library's products

Value = bool | int | float | str | None
Point = Mapping[str, Value]  # params or knobs, by name
Shapes = tuple[tuple[int, ...], ...]


class StoreError(FuserError):
    """Tuning results cannot be read or written. Their file is left as it was."""


class Key(NamedTuple):
    """All that could change the winner, and nothing that an upgrade or a move changes."""

    math: str  # `Math.digest`, which covers the dtypes
    hardware: str
    layout: str
    shapes: Shapes  # of each tensor input; a scalar input that is a size counts as (size,)

    @staticmethod
    def of(problem: Problem) -> Key:
        shapes, layouts = [], []
        for given in problem.math.inputs:
            if not isinstance(given, ScalarInput):
                shapes.append(problem.shape(given))
                layouts.append(spelled_layout(problem.layouts[given], shapes[-1]))
            elif given.size is not None:
                shapes.append((problem.value(given.size),))
        return Key(problem.math.digest, hardware(problem.target), "; ".join(layouts), tuple(shapes))

    def distances(self, other: Key) -> list[float]:
        """How many doublings apart each size is from that of another key of the same math."""
        if list(map(len, self.shapes)) != list(map(len, other.shapes)):
            return [inf]
        pairs = zip(sum(self.shapes, ()), sum(other.shapes, ()), strict=True)
        return [0 if a == b else abs(log2(a / b)) if min(a, b) > 0 else inf for a, b in pairs]


def hardware(target: Target) -> str:
    if target.is_cuda:
        return target.name
    return f"{target.arch} CPU, threads={target.processors}"


def show_shapes(shapes: Shapes) -> str:
    return ", ".join("x".join(map(str, shape)) or "()" for shape in shapes)


def spelled_layout(layout: Layout, shape: tuple[int, ...]) -> str:
    """A layout in words. Those without gaps name no size, so that nearby shapes share them."""
    strides = layout.strides
    order = sorted((a for a in range(len(shape)) if shape[a] != 1), key=lambda a: -strides[a])
    words, span = "dense" if order == sorted(order) else f"order {order}", 1
    for axis in reversed(order):
        if strides[axis] != span:
            words = f"strides {list(strides)}"
        span *= shape[axis]
    return words + (f" aligned to {layout.alignment}" if layout.alignment < MAX_ALIGNMENT else "")


@dataclass(frozen=True)
class Trial:
    """One candidate of a search. Either `seconds` or `failure` is None."""

    params: Point
    seconds: float | None
    failure: str | None  # "illegal", "compile", "crash", "hang" or "wrong", a colon, and details
    features: Mapping[str, float]  # what the cost model saw of it

    def __repr__(self) -> str:
        outcome = f"seconds={self.seconds:.3g}" if self.seconds else f"failure={self.failure!r}"
        return f"Trial(params={dict(self.params)}, {outcome})"


@dataclass(frozen=True)
class Winner:
    """The outcome of one search. Its three times were taken side by side."""

    key: Key
    space: str  # what was searched: a scheduler's name, or "manual:" and a digest of the schedule
    summary: str  # of the math, for people
    params: Point
    steps: tuple[Step, ...]
    seconds: float
    heuristic_seconds: float
    limit_seconds: float
    beat_heuristic: bool  # by more than the noise
    finished: bool  # False: it is the best so far of a search that was interrupted
    concrete: str = ""  # `planning.concrete.digest` of its problem; older results have none

    @property
    def scheduler(self) -> str:
        return self.space.partition(":")[0]

    @property
    def speedup(self) -> float:
        return self.heuristic_seconds / self.seconds

    def to_json(self) -> dict[str, Any]:
        fields = self.key._asdict() | vars(self)
        fields["steps"] = [[step.primitive, step.arguments] for step in self.steps]
        return {name: fields[name] for name in (*_FIELDS, *["concrete"] * bool(self.concrete))}

    @staticmethod
    def from_json(data: object) -> Winner:
        """The inverse of `to_json`. Raises `ValueError` for anything else."""
        if not isinstance(data, dict):
            raise ValueError("it is not an object")
        for name, is_valid in _FIELDS.items():
            if name not in data or not is_valid(data[name]):
                raise ValueError(f"its {name!r} is {'malformed' if name in data else 'missing'}")
        fields = {name: data[name] for name in _FIELDS}
        if not _is_text(concrete := data.get("concrete", "")):
            raise ValueError("its 'concrete' is malformed")
        fields["concrete"] = concrete
        fields["shapes"] = tuple(map(tuple, data["shapes"]))
        fields["steps"] = tuple(Step(*step) for step in data["steps"])
        return Winner(Key(*map(fields.pop, Key._fields)), **fields)


def _is_text(x: object) -> bool:
    return isinstance(x, str)


def _is_flag(x: object) -> bool:
    return isinstance(x, bool)


def _is_time(x: object) -> bool:
    return isinstance(x, int | float) and 0 < x < inf


def _is_shapes(x: object) -> bool:
    return isinstance(x, list) and all(
        isinstance(shape, list) and all(type(size) is int for size in shape) for shape in x
    )


def _is_point(x: object) -> bool:
    return isinstance(x, dict) and all(isinstance(value, Value) for value in x.values())


def _is_steps(x: object) -> bool:
    return isinstance(x, list) and all(
        isinstance(step, list) and list(map(type, step)) == [str, dict] for step in x
    )


_FIELDS = {
    "math": _is_text,
    "hardware": _is_text,
    "layout": _is_text,
    "shapes": _is_shapes,
    "space": _is_text,
    "summary": _is_text,
    "seconds": _is_time,
    "heuristic_seconds": _is_time,
    "limit_seconds": _is_time,
    "beat_heuristic": _is_flag,
    "finished": _is_flag,
    "params": _is_point,
    "steps": _is_steps,
}
