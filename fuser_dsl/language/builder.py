"""Collects stages as a user declares them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.math import Math, ScalarInput, Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language.sizes import Sizes

MAX_RANK = 16
MAX_TENSORS = 20_000


@dataclass(frozen=True, eq=False)
class Call:
    """One call that the user made, kept so that the fusion can be printed as Python."""

    function: str  # as a member of the definition: "define_tensor", "ops.add"
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any


class Builder:
    """The mutable draft of a `Math`. Edit it inside `editing`. Stages keep their numbers."""

    def __init__(self) -> None:
        self.stages: dict[int, Stage] = {}
        self.inputs: list[int | ScalarInput] = []
        self.outputs: list[Ref] = []
        self.updates: dict[int, Ref] = {}
        self.sizes = Sizes()
        self.scalar_sizes: dict[Expr, Expr] = {}  # of the parameters that shapes depend on
        self.seeds: list[int] = []  # for each random op, the input that seeds them all
        # The stages that are complex tensors, and the real parts of complex scalar inputs.
        self.complexes: dict[Ref | Expr, None] = {}
        self.calls: list[Call] = []
        self.adopted = False  # whether it began with stages that no call declared
        self.snapshot: Math | None = None
        self._numbers: dict[str, int] = {}
        self.chosen: set[int] = set()  # the stages that the user named

    @staticmethod
    def of(math: Math) -> Builder:
        """A draft that continues from `math`."""
        builder = Builder()
        builder.stages, builder.inputs = dict(math.stages), list(math.inputs)
        builder.outputs, builder.updates = list(math.outputs), dict(math.updates)
        builder.scalar_sizes = {
            x.value: x.size for x in math.inputs if isinstance(x, ScalarInput) and x.size
        }
        shapes = (size for n in math.inputs if isinstance(n, int) for size in math.stages[n].shape)
        symbols = find("size", *shapes, *builder.scalar_sizes.values())
        builder.sizes.count = 1 + max((abs(size.value) for size in symbols), default=-1)
        builder.sizes.requirements = {check.condition: check for check in math.requirements}
        builder._numbers = {stage.name: number for number, stage in math.stages.items()}
        builder.adopted, builder.snapshot = True, math
        return builder

    def copy(self) -> Builder:
        twin = Builder()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.sizes.requirements, twin.snapshot = dict(self.sizes.requirements), self.snapshot
        twin.sizes.labels = dict(self.sizes.labels)
        return twin

    def math(self) -> Math:
        """What has been declared so far: the same object until something changes."""
        if self.snapshot is None:
            resolve = self.sizes.resolve
            sizes = {value: resolve(size) for value, size in self.scalar_sizes.items()}
            self.snapshot = Math(
                {number: stage.rewritten(resolve) for number, stage in self.stages.items()},
                tuple(
                    x if isinstance(x, int) else replace(x, size=sizes.get(x.value))
                    for x in (*self.inputs, *self.seeds[:1])
                ),
                tuple(self.outputs),
                self.sizes.checks(),
                dict(self.updates),
            )
        return self.snapshot

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Takes back all that was added if the block fails."""
        declared: list[Any] = [self.stages, self.inputs, self.scalar_sizes, self.sizes.requirements]
        growing = [*declared, self.seeds, self.complexes, self.calls]
        lengths, equalities = list(map(len, growing)), self.sizes.equalities
        try:
            yield
        except BaseException:
            for collection, length in zip(growing, lengths, strict=True):
                while len(collection) > length:
                    collection.popitem() if isinstance(collection, dict) else collection.pop()
            self._numbers = {stage.name: number for number, stage in self.stages.items()}
            self.chosen &= self.stages.keys()
            self.sizes.equalities, self.snapshot = equalities, None
            raise
        grown = any(len(part) > length for part, length in zip(declared, lengths, strict=False))
        if grown or equalities is not self.sizes.equalities:
            self.snapshot = None

    def add(self, stage: Stage) -> int:
        """Adds `stage`. With no name of its own it is called after its op and its number."""
        if len(stage.axes) > MAX_RANK:
            raise DefinitionError(f"a tensor may have {MAX_RANK} axes, not {len(stage.axes)}.")
        if len(self.stages) >= MAX_TENSORS:
            raise DefinitionError(f"a fusion may have {MAX_TENSORS} tensors. Split it in two.")
        number = next(n for n in count(len(self.stages)) if n not in self.stages)
        self.stages[number] = stage
        self._assign(number, stage.name or f"{stage.op}_{number}")
        return number

    def rename(self, number: int, name: str, chosen: bool = True) -> None:
        """Names a stage. A name that the user chose displaces one that they did not."""
        del self._numbers[self.stages[number].name]
        holder = self._numbers.get(name)
        if chosen and holder is not None and holder not in self.chosen:
            self._assign(holder, name)
            del self._numbers[name]
        if chosen:
            self.chosen.add(number)
        self._assign(number, name)

    def fresh_name(self, name: str) -> str:
        suffixed = (f"{name}_{n}" for n in count(2))
        taken = self._numbers
        return name if name not in taken else next(n for n in suffixed if n not in taken)

    def _assign(self, number: int, name: str) -> None:
        name = self.fresh_name(name)
        self._numbers[name] = number
        if self.stages[number].is_input:
            for axis, size in enumerate(self.stages[number].shape):
                self.sizes.labels[size] = f"{name}.size({axis})"
        self.stages[number], self.snapshot = replace(self.stages[number], name=name), None

    def size_of(self, parameter: Expr, signed: bool) -> Expr:
        """The size that an integer scalar input binds."""
        if parameter not in self.scalar_sizes:
            self.scalar_sizes[parameter] = size = self.sizes.new(signed)
            given = (x for x in self.inputs if isinstance(x, ScalarInput) and x.value is parameter)
            self.sizes.labels[size] = next(given).name
        return self.scalar_sizes[parameter]
