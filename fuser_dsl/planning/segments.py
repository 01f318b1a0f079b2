"""Lifts a part of a fusion out as math of its own, in a form that the rest has no bearing on.

Tuned results are stored under the digest of this math. So dead code is dropped, and stages, sizes
and scalar parameters are numbered from 0: inputs first, and all in their original order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import Expr, find, postorder
from fuser_dsl.ir.math import Math, ScalarInput, Stage
from fuser_dsl.ir.problem import Layout, Problem, Target
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref


@dataclass(frozen=True, eq=False)
class Segment:
    math: Math
    sizes: Mapping[Expr, int]
    # What its inputs and outputs are in the fusion.
    inputs: tuple[Ref | ScalarInput, ...]
    outputs: tuple[Ref, ...]

    def stage_of(self, ref: Ref) -> int:
        """The input that stands for a tensor of the fusion."""
        number = self.math.inputs[self.inputs.index(ref)]
        assert isinstance(number, int)
        return number

    def problem(self, layout: Callable[[Ref], Layout], target: Target) -> Problem:
        pairs = zip(self.math.inputs, self.inputs, strict=True)
        layouts = {n: layout(x) for n, x in pairs if isinstance(n, int) and isinstance(x, Ref)}
        return Problem(self.math, self.sizes, layouts, target)


def wanted(math: Math) -> tuple[Ref, ...]:
    """What a call must produce: the outputs, and the new values of the inputs that it updates."""
    return tuple(dict.fromkeys((*math.outputs, *math.updates.values())))


def is_extent(x: Expr) -> bool:
    """Whether `x` is a symbolic size, and not one that may be negative, as a slice's bound may."""
    return x.op == "size" and x.value >= 0


def tensor_name(math: Math, ref: Ref) -> str:
    name = math.stages[ref.stage].name
    return f"{name}.{ref.component}" if ref.component else name


def operands(stage: Stage) -> list[Ref]:
    given = stage.library.operands if stage.library else [read.value for read in stage.reads]
    return list(dict.fromkeys(x for x in given if isinstance(x, Ref)))


def between(
    math: Math, outputs: Iterable[Ref], given: Collection[Ref]
) -> tuple[list[int], set[Ref]]:
    """The stages that make `outputs` from `given` and the fusion's inputs, and those they read."""
    stages = {ref.stage for ref in outputs}
    reads: set[Ref] = set()
    pending = list(stages)
    while pending:
        for ref in operands(math.stages[pending.pop()]):
            if ref in given or math.stages[ref.stage].is_input:
                reads.add(ref)
            elif ref.stage not in stages:
                stages.add(ref.stage)
                pending.append(ref.stage)
    return sorted(stages), reads


class Extractor:
    """Makes segments of one problem, each in time proportional to its own size."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._math = problem, problem.math
        self._places = {
            Ref(x) if isinstance(x, int) else x: place for place, x in enumerate(self._math.inputs)
        }
        scalars = [x for x in self._math.inputs if isinstance(x, ScalarInput)]
        self._scalars = {x.value: x for x in scalars}
        self._sized = {x.size: x for x in reversed(scalars) if x.size and is_extent(x.size)}

    def whole(self) -> Segment:
        computed = [x for x in wanted(self._math) if not self._math.stages[x.stage].is_input]
        return self.segment(computed, ())

    def segment(
        self,
        outputs: Iterable[Ref],
        given: Collection[Ref],
        orders: Mapping[int, tuple[int, ...]] | None = None,
    ) -> Segment:
        """What makes `outputs` from `given`. `orders` lays out those that have no layout."""
        math, outputs = self._math, tuple(sorted(outputs))
        numbers, reads = between(math, outputs, given)
        tensors = sorted(reads, key=self._rank)
        extents = [extent for ref in tensors for extent in math.stages[ref.stage].shape]
        held = [x for number in numbers for x in math.stages[number].expressions]
        sizes, scalars = self._bindings(extents, held)
        inputs: list[Ref | ScalarInput] = [*tensors, *scalars]
        inputs.sort(key=self._rank)

        renamed = {old: index.size(n) for n, old in enumerate(sizes)}
        values = {renamed[old]: self._problem.value(old) for old in sizes}
        renamed |= {x.value: scalar.parameter(n, x.value.dtype) for n, x in enumerate(scalars)}
        places = {ref: Ref(n) for n, ref in enumerate(tensors)}
        moved = {number: n for n, number in enumerate(numbers, start=len(tensors))}

        def place(ref: Ref) -> Ref:
            return places.get(ref) or Ref(moved[ref.stage], ref.component)

        nodes = postorder([*extents, *held])
        constants = {x: index.lift(self._problem.sizes[x]) for x in nodes if x.op == "size"}
        rewrite = Rewriter(constants | renamed)
        for read in (x for x in nodes if x.op == "read"):
            indices = rewrite.each(read.args)
            rewrite.define(read, Expr("read", read.dtype, indices, place(read.value)))
        stages = {places[ref].stage: self._as_input(ref, rewrite) for ref in tensors}
        stored = {ref.stage for ref in outputs}
        for number in numbers:
            stage = math.stages[number].rewritten(rewrite)
            order = (stage.layout or (orders or {}).get(number)) if number in stored else None
            order = order if order and list(order) != sorted(order) else None
            if call := stage.library:
                given_to = tuple(place(x) if isinstance(x, Ref) else x for x in call.operands)
                stage = replace(stage, library=replace(call, operands=given_to))
            stages[moved[number]] = stage if order == stage.layout else replace(stage, layout=order)

        def declared(x: Ref | ScalarInput) -> int | ScalarInput:
            if isinstance(x, Ref):
                return places[x].stage
            binds = x.size in sizes and x.size not in extents and self._sized.get(x.size) is x
            return ScalarInput(
                x.name, renamed[x.value], renamed[x.size] if x.size and binds else None
            )

        lifted = Math(
            stages, tuple(map(declared, inputs)), tuple(map(place, outputs)), name=math.name
        )
        # A size that became constant may have settled a condition, and so left a stage unread.
        live = lifted.upstream(lifted.output_stages)
        if not live.issuperset(moved.values()):
            kept = {n: stage for n, stage in stages.items() if n in live or stage.is_input}
            lifted = replace(lifted, stages=kept)
        return Segment(lifted, values, tuple(inputs), outputs)

    def _bindings(
        self, extents: Sequence[Expr], held: Sequence[Expr]
    ) -> tuple[list[Expr], list[ScalarInput]]:
        """The expressions that stay symbolic sizes, and the scalar inputs that are needed."""
        bound = {x for x in extents if x.op == "size"} | self._sized.keys()
        # An extent such as batch * length is a size in its own right, if its factors are not used.
        compound = {x for x in extents if not bound.issuperset(find("size", x))}
        nodes = postorder([*extents, *held], stop=compound.__contains__)
        if any(x.op == "size" and x not in bound for x in nodes):
            compound, nodes = set(), postorder([*extents, *held])
        sizes = [x for x in nodes if x in bound or x in compound]
        scalars = {self._scalars[x] for x in nodes if x.op == "parameter"}
        scalars |= {self._sized[x] for x in sizes if x not in extents}
        return sizes, sorted(scalars, key=self._rank)

    def _rank(self, x: Ref | ScalarInput) -> tuple[int, ...]:
        return (1, *x) if isinstance(x, Ref) and x not in self._places else (0, self._places[x])

    def _as_input(self, ref: Ref, rewrite: Rewriter) -> Stage:
        stage = self._math.stages[ref.stage]
        roots, dtype = axes.roots(rewrite.each(stage.shape)), stage.dtypes[ref.component]
        return Stage(tensor_name(self._math, ref), "input", roots, (dtype,))
