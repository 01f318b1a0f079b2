"""The math of a fusion: a graph of stages, each saying what one of its elements is."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from fuser_dsl.ir import axes
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find, spell
from fuser_dsl.ir.scalar import Ref


@dataclass(frozen=True)
class Reduction:
    reducer: str  # a key of REDUCERS
    axes: tuple[Expr, ...]  # roots, numbered after the stage's own
    guard: Expr = TRUE  # the points that count; rfactor of a ragged split leaves some out
    partial: bool = False  # made by rfactor: another stage will finish the job


@dataclass(frozen=True)
class LibraryCall:
    """An op that PyTorch runs. The runtime finds it by `name`."""

    name: str
    operands: tuple[Ref | Expr | None, ...]  # tensors, scalars and absent arguments
    options: tuple[tuple[str, object], ...] = ()  # plain data, with a stable repr
    result: int = 0  # which result, of a call that has several


@dataclass(frozen=True, eq=False)
class Stage:
    """One tensor, or the few tensors of one shape that a tuple reduction makes together.

    The element at `axes` is `values`, folded over the axes of `reduction` if there is one.
    Values are accumulated in their own types, float32 for a half, and then cast to `dtypes`.
    An input has no values, and neither has the result of a library call.
    """

    name: str
    op: str  # what the user called: "input", "add", "sum", ...
    axes: tuple[Expr, ...]  # `axes.roots(shape)`
    dtypes: tuple[DataType, ...]
    values: tuple[Expr, ...] = ()
    reduction: Reduction | None = None
    library: LibraryCall | None = None
    # The unscheduled loops, outermost first, by name. None: `axes`, then the reduction's.
    # Roots of extent 1 may be left out.
    loops: tuple[tuple[str, Expr], ...] | None = None
    layout: tuple[int, ...] | None = None  # an output's axes in memory, outermost first

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(map(axes.extent, self.axes))

    @property
    def reduced(self) -> tuple[Expr, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def roots(self) -> tuple[Expr, ...]:
        return self.axes + self.reduced

    @property
    def named_loops(self) -> tuple[tuple[str, Expr], ...]:
        if self.loops is not None:
            return self.loops
        return tuple((f"{'r' if r in self.reduced else 'i'}{r.value}", r) for r in self.roots)

    @property
    def is_input(self) -> bool:
        return self.op == "input"

    @cached_property
    def is_copy(self) -> bool:
        """Whether each element is the same element of another tensor."""
        reads = (v.op == "read" and v.args == (TRUE, *self.axes) for v in self.values)
        return bool(self.values) and self.reduction is None and all(reads)

    @cached_property
    def reads(self) -> tuple[Expr, ...]:
        return tuple(find("read", *self.values))

    @cached_property
    def producers(self) -> tuple[int, ...]:
        operands = self.library.operands if self.library else [read.value for read in self.reads]
        return tuple(dict.fromkeys(x.stage for x in operands if isinstance(x, Ref)))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Every expression that the stage holds."""
        guard = [self.reduction.guard] if self.reduction else []
        operands = self.library.operands if self.library else ()
        return (*self.roots, *self.values, *guard, *(x for x in operands if isinstance(x, Expr)))

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Stage:
        """This stage with `rewrite` applied to each of its expressions."""
        reduction, library = self.reduction, self.library
        if reduction:
            reduced = tuple(map(rewrite, reduction.axes))
            reduction = replace(reduction, axes=reduced, guard=rewrite(reduction.guard))
        if library:
            operands = tuple(rewrite(x) if isinstance(x, Expr) else x for x in library.operands)
            library = replace(library, operands=operands)
        return replace(
            self,
            axes=tuple(map(rewrite, self.axes)),
            values=tuple(map(rewrite, self.values)),
            reduction=reduction,
            library=library,
            loops=self.loops and tuple((name, rewrite(axis)) for name, axis in self.loops),
        )


@dataclass(frozen=True)
class ScalarInput:
    name: str
    value: Expr  # a `scalar.parameter`
    size: Expr | None = None  # the `index.size` that it also binds, if shapes depend on it


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that every call must meet."""

    condition: Expr
    message: str  # each {} stands for the value of one of `shown`
    shown: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Math:
    """Stages by number, producers first. Those that a schedule adds have negative numbers.

    Sizes that must agree are the same expression, and every symbolic size is the whole extent of
    an input's axis or the value of a scalar input, so the arguments of a call bind them all.
    """

    stages: Mapping[int, Stage]
    inputs: tuple[int | ScalarInput, ...]
    outputs: tuple[Ref, ...]
    requirements: tuple[Requirement, ...] = ()
    updates: Mapping[int, Ref] = field(default_factory=dict)  # input -> what overwrites it
    name: str = ""  # of the function that it comes from

    @cached_property
    def consumers(self) -> Mapping[int, tuple[int, ...]]:
        found: dict[int, list[int]] = {number: [] for number in self.stages}
        for number, stage in self.stages.items():
            for producer in stage.producers:
                found[producer].append(number)
        return {number: tuple(readers) for number, readers in found.items()}

    @cached_property
    def output_stages(self) -> frozenset[int]:
        return frozenset(ref.stage for ref in (*self.outputs, *self.updates.values()))

    def reduces(self, number: int, axis: Expr) -> bool:
        """Whether a loop of the stage over `axis` is a reduction loop."""
        reduced = self.stages[number].reduced
        return bool(reduced) and any(leaf in reduced for leaf in axes.leaves(axis))

    def upstream(self, numbers: Iterable[int]) -> set[int]:
        """`numbers` and all that they depend on."""
        return _closure(numbers, lambda number: self.stages[number].producers)

    def downstream(self, numbers: Iterable[int]) -> set[int]:
        """`numbers` and all that depends on them."""
        return _closure(numbers, self.consumers.__getitem__)

    @cached_property
    def digest(self) -> str:
        """Identifies the structure, whatever the names. Tuning results are stored under it."""
        inputs = [
            x if isinstance(x, int) else spell([x.value, x.size or TRUE]) for x in self.inputs
        ]
        parts: list[object] = [inputs, self.outputs, sorted(self.updates.items())]
        for number, stage in self.stages.items():
            reducer = stage.reduction and (stage.reduction.reducer, stage.reduction.partial)
            call = stage.library
            tensors = call and [x if isinstance(x, Ref) else x is None for x in call.operands]
            parts += [
                (number, [dtype.value for dtype in stage.dtypes], stage.layout, reducer),
                (len(stage.axes), [axis.value for _, axis in stage.named_loops]),
                call and (call.name, tensors, call.options, call.result),
                spell(stage.expressions),
            ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _closure(start: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(start)
    pending = list(found)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in found:
                found.add(neighbour)
                pending.append(neighbour)
    return found
