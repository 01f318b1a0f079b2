"""One process's math as it is being written, and the steps in it that the host takes.

A step is made to look like library calls, so that the segmenter cuts around it: one that begins it,
and one for each result. Each beginning also reads the one before, which keeps the steps in an order
that all processes share.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from fuser_dsl.distributed.shardings import Division
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import LibraryCall, Math, ScalarInput, Stage
from fuser_dsl.ir.mesh import Team
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning import host


@dataclass(frozen=True)
class Collective:
    kind: str
    team: Team
    root: host.Number | None = None
    reducer: str | None = None


@dataclass(frozen=True)
class Messages:
    """Sends its operand, and receives its result."""

    team: Team
    receiver: int | None
    sender: int | None


class Slot(NamedTuple):
    """Where in a stack of chunks the result of one turn of a loop goes, and in which turns."""

    place: host.Number
    condition: host.Formula | None = None


@dataclass(frozen=True)
class Loop:
    """Runs `body` for each chunk. The results are stacks of its outputs."""

    index: host.Scalar
    count: int
    body: Draft
    picks: tuple[host.Number | None, ...]  # the chunk that it takes of each operand; None: all
    slots: tuple[Slot, ...]


class Step(NamedTuple):
    action: Collective | Messages | Loop
    operands: tuple[Ref, ...]
    results: tuple[Ref, ...]


class Draft:
    def __init__(self) -> None:
        self.stages: dict[int, Stage] = {}
        self.inputs: list[int | ScalarInput] = []
        self.outputs: list[Ref] = []
        self.updates: dict[int, Ref] = {}
        self.steps: dict[int, Step] = {}  # by the stage that begins each
        self._names: set[str] = set()

    def math(self) -> Math:
        """After `outputs` comes the beginning of the last step, so that no step counts as dead."""
        outputs = (*self.outputs, *self._last_step())
        return Math(self.stages, tuple(self.inputs), outputs, updates=self.updates)

    def add(self, stage: Stage) -> Ref:
        numbered = (f"{stage.name}{n}" for n in count(2))
        name = stage.name
        while name in self._names:
            name = next(numbered)
        self._names.add(name)
        self.stages[len(self.stages)] = replace(stage, name=name)
        return Ref(len(self.stages) - 1)

    def input(self, name: str, shape: Sequence[Expr], dtype: DataType) -> Ref:
        ref = self.add(blank(name, shape, dtype))
        self.inputs.append(ref.stage)
        return ref

    def step(
        self,
        name: str,
        action: Collective | Messages | Loop,
        operands: Sequence[Ref],
        results: Sequence[Stage],
    ) -> tuple[Ref, ...]:
        def called(stage: Stage, given: Sequence[Ref]) -> Ref:
            return self.add(replace(stage, op=name, library=LibraryCall(name, tuple(given))))

        begun = called(blank(name, [index.ZERO], DataType.Bool), [*operands, *self._last_step()])
        refs = tuple(called(stage, [begun]) for stage in results)
        self.steps[begun.stage] = Step(action, tuple(operands), refs)
        return refs

    def shape(self, ref: Ref) -> tuple[Expr, ...]:
        return self.stages[ref.stage].shape

    def dtype(self, ref: Ref) -> DataType:
        return self.stages[ref.stage].dtypes[ref.component]

    def read(self, ref: Ref, indices: Sequence[Expr]) -> Expr:
        return scalar.read(ref, self.dtype(ref), tuple(indices))

    def tabulate(
        self,
        name: str,
        op: str,
        shape: Sequence[Expr],
        element: Callable[..., Expr],
        packed: bool = False,
    ) -> Ref:
        roots = axes.roots(shape)
        value, layout = element(*roots), tuple(range(len(roots))) if packed else None
        return self.add(Stage(name, op, roots, (value.dtype,), (value,), layout=layout))

    def mapped(self, name: str, ref: Ref, function: Callable[[Expr], Expr]) -> Ref:
        """`function` of each element; or `ref` itself, if that changes nothing."""
        roots = axes.roots(self.shape(ref))
        if (value := function(element := self.read(ref, roots))) is element:
            return ref
        return self.add(Stage(name, "cast", roots, (value.dtype,), (value,)))

    def stacked(self, name: str, ref: Ref, division: Division, packed: bool = False) -> Ref:
        """The pieces of a tensor, along a new first axis. It is a view where strides can say so."""
        shape, axis = list(self.shape(ref)), division.axis
        whole, shape[axis] = shape[axis], index.floordiv(shape[axis], division.count)

        def element(piece: Expr, *place: Expr) -> Expr:
            within = place[axis]
            if division.outer > 1:
                run, within = axes.split(within, *_digits(shape[axis], division.outer))
                piece = axes.merge(run, piece)
            return self.read(
                ref, (*place[:axis], axes.merge(piece, within, whole), *place[axis + 1 :])
            )

        return self.tabulate(name, "reshape", [index.lift(division.count), *shape], element, packed)

    def unstacked(self, name: str, ref: Ref, division: Division, shape: Sequence[Expr]) -> Ref:
        """The inverse of `stacked`."""
        axis, pieces = division.axis, index.lift(division.count)

        def element(*place: Expr) -> Expr:
            piece, within = axes.split(
                place[axis], *_digits(shape[axis], division.outer * division.count)
            )
            if division.outer > 1:
                run, piece = axes.split(piece, index.lift(division.outer), pieces)
                within = axes.merge(run, within, self.shape(ref)[1 + axis])
            return self.read(ref, (piece, *place[:axis], within, *place[axis + 1 :]))

        return self.tabulate(name, "reshape", shape, element)

    def _last_step(self) -> list[Ref]:
        return [Ref(max(self.steps))] if self.steps else []


def blank(name: str, shape: Sequence[Expr], dtype: DataType) -> Stage:
    """A tensor that no expression computes."""
    return Stage(name, "input", axes.roots(shape), (dtype,))


def _digits(extent: Expr, outer: int) -> tuple[Expr, Expr]:
    return index.lift(outer), index.floordiv(extent, outer)
