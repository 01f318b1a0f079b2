"""The math of a fusion: a graph of stages, each saying what one of its elements is."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find, postorder, spell
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import ELEMENTWISE, Ref, operand

T = TypeVar("T")


@dataclass(frozen=True)
class Reduction:
    reducer: str  # a key of REDUCERS
    axes: tuple[Expr, ...]  # roots, numbered after the stage's own
    guard: Expr = TRUE  # the points that count: the user's condition, less any ragged tile's rest
    partial: bool = False  # made by rfactor: another stage will finish the job
    support: Expr = TRUE  # outside it no term changes the result, so points there may be left out


@dataclass(frozen=True)
class Scan:
    """Keeps every prefix of a fold. Its combiner is associative, and need not commute."""

    axes: tuple[Expr, ...]  # some of the stage's own, the most significant first
    combined: tuple[Expr, ...]  # in terms of `scalar.operand`
    identity: tuple[Expr, ...]
    guard: Expr = TRUE  # the points that count; any other repeats the prefix before it

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
        given = {
            operand(side, component, value.dtype): value
            for side, values in enumerate((left, right))
            for component, value in enumerate(values)
        }
        return Rewriter(given).each(self.combined)

    def runs_along(self, axis: Expr) -> bool:
        return any(leaf in self.axes for leaf in axes.leaves(axis))


@dataclass(frozen=True)
class Update:
    """At each point of `domain`, the stage's value is written or combined at `place`.

    The other elements are those of the base, an elementwise stage whose storage it takes over.
    """

    base: Expr  # a read at the stage's own axes, and the only one of that tensor
    domain: tuple[Expr, ...]  # roots, numbered after the stage's axes
    place: tuple[Expr, ...]
    combiner: str | None  # a key of COMBINERS; None overwrites
    guard: Expr = TRUE  # the points that count

    @cached_property
    def colliding(self) -> frozenset[Expr]:
        """The roots along which two points may have one place."""
        apart = {root for root in self.domain if axes.extent(root) is index.ONE}
        for coordinate in self.place:
            moving = [atom for atom in index.terms(coordinate) if find("root", atom)]
            apart.update(moving if len(moving) == 1 else ())
        return frozenset(self.domain) - apart

    def may_collide_along(self, axis: Expr) -> bool:
        return not self.colliding.isdisjoint(axes.leaves(axis))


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

    The element at `axes` is `values`, unless a `reduction`, a `scan` or an `update` says what
    becomes of them. They are accumulated in their own types, float32 for a half, and then cast to
    `dtypes`. A scan may carry more values than it keeps.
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
    scan: Scan | None = None
    update: Update | None = None

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(map(axes.extent, self.axes))

    @property
    def reduced(self) -> tuple[Expr, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def roots(self) -> tuple[Expr, ...]:
        """What its loops run over."""
        return self.update.domain if self.update else self.axes + self.reduced

    @property
    def named_loops(self) -> tuple[tuple[str, Expr], ...]:
        if self.loops is not None:
            return self.loops
        return tuple((f"{'r' if r in self.reduced else 'i'}{r.value}", r) for r in self.roots)

    @property
    def is_input(self) -> bool:
        return self.op == "input"

    @property
    def is_elementwise(self) -> bool:
        """Whether any element can be computed by itself, with no loop."""
        return bool(self.values) and not (self.reduction or self.scan or self.update)

    @cached_property
    def is_copy(self) -> bool:
        """Whether each element is the same element of another tensor."""
        reads = (v.op == "read" and v.args == (TRUE, *self.axes) for v in self.values)
        return self.is_elementwise and all(reads)

    @cached_property
    def computes(self) -> bool:
        """Whether it does more than move and select elements."""
        nodes = postorder(self.values, stop=lambda node: node.op in ("read", "root"))
        return any(node.op in ELEMENTWISE for node in nodes)

    @property
    def guard(self) -> Expr:
        """The points of its loops that count."""
        kind = self.reduction or self.scan or self.update
        return kind.guard if kind else TRUE

    @property
    def support(self) -> Expr:
        return self.reduction.support if self.reduction else TRUE

    @cached_property
    def reads(self) -> tuple[Expr, ...]:
        target = (*self.update.place, self.update.base) if self.update else ()
        return tuple(find("read", *self.values, self.guard, self.support, *target))

    @cached_property
    def producers(self) -> tuple[int, ...]:
        operands = self.library.operands if self.library else [read.value for read in self.reads]
        return tuple(dict.fromkeys(x.stage for x in operands if isinstance(x, Ref)))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Every expression that the stage holds."""
        held = [*self.roots, *self.values]
        if self.reduction:
            held += [self.reduction.guard, *index.conjuncts(self.support)]
        if scan := self.scan:
            held += [*scan.axes, *scan.combined, *scan.identity, scan.guard]
        if update := self.update:
            held += [*self.axes, *update.place, update.base, update.guard]
        operands = self.library.operands if self.library else ()
        return (*held, *(x for x in operands if isinstance(x, Expr)))

    def evaluating(self, rewrite: Callable[[Expr], Expr]) -> Stage:
        """This stage with `rewrite` applied to all that may read a tensor."""
        reduction, scan, update = self.reduction, self.scan, self.update
        if update:
            place = tuple(map(rewrite, update.place))
            update = replace(update, base=rewrite(update.base), place=place)
        if reduction:
            reduction = replace(reduction, guard=rewrite(self.guard), support=rewrite(self.support))
        return replace(
            self,
            values=tuple(map(rewrite, self.values)),
            reduction=reduction,
            scan=scan and replace(scan, guard=rewrite(scan.guard)),
            update=update and replace(update, guard=rewrite(update.guard)),
        )

    def over(self, rewrite: Callable[[Expr], Expr]) -> Stage:
        """This stage with `rewrite` applied to its axes and loops, and not to what it computes."""

        def each(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return tuple(map(rewrite, roots))

        reduction, scan, update = self.reduction, self.scan, self.update
        return replace(
            self,
            axes=each(self.axes),
            reduction=reduction and replace(reduction, axes=each(reduction.axes)),
            scan=scan and replace(scan, axes=each(scan.axes)),
            update=update and replace(update, domain=each(update.domain)),
            loops=self.loops and tuple((name, rewrite(axis)) for name, axis in self.loops),
        )

    def redirected(self, moves: Mapping[int, int]) -> Stage:
        """This stage reading the values of `moves` in place of its keys."""

        def move(node: Expr) -> Expr:
            if node.op != "read" or node.value.stage not in moves:
                return node
            return Expr(
                "read", node.dtype, node.args, Ref(moves[node.value.stage], node.value.component)
            )

        return self.evaluating(Rewriter(rule=move))

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Stage:
        """This stage with `rewrite` applied to each of its expressions."""
        stage = self.over(rewrite).evaluating(rewrite)
        if scan := stage.scan:
            return replace(stage, scan=replace(scan, combined=tuple(map(rewrite, scan.combined))))
        if call := stage.library:
            operands = tuple(rewrite(x) if isinstance(x, Expr) else x for x in call.operands)
            return replace(stage, library=replace(call, operands=operands))
        return stage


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

    @cached_property
    def bases(self) -> Mapping[int, int]:
        """The stages whose storage an update takes over, each with that update."""
        return {s.update.base.value.stage: n for n, s in self.stages.items() if s.update}

    @cached_property
    def scans(self) -> Mapping[int, Scan]:
        return {number: stage.scan for number, stage in self.stages.items() if stage.scan}

    def reduces(self, number: int, axis: Expr) -> bool:
        """Whether a loop of the stage over `axis` is a reduction loop."""
        reduced = self.stages[number].reduced
        return bool(reduced) and any(leaf in reduced for leaf in axes.leaves(axis))

    def upstream(self, numbers: Iterable[int]) -> set[int]:
        """`numbers` and all that they depend on."""
        return closure(numbers, lambda number: self.stages[number].producers)

    def downstream(self, numbers: Iterable[int]) -> set[int]:
        """`numbers` and all that depends on them."""
        return closure(numbers, self.consumers.__getitem__)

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
            parts += [("scan", len(stage.values))] if stage.scan else []
            parts += [("update", stage.update.combiner)] if stage.update else []
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def closure(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """`start`, and all that steps to a neighbour lead to from there."""
    found = set(start)
    pending = list(found)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in found:
                found.add(neighbour)
                pending.append(neighbour)
    return found
