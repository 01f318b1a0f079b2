"""Writes the host program for one problem."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.math import ScalarInput
from fuser_dsl.ir.problem import Layout, Problem
from fuser_dsl.ir.rewrite import evaluate, substitute
from fuser_dsl.ir.scalar import Ref, cast
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.runtime import host, layouts, variants, views
from fuser_dsl.runtime.choice import Choice, choose, choose_whole
from fuser_dsl.runtime.layouts import Shape
from fuser_dsl.runtime.registry import Scheduler, first_to_accept
from fuser_dsl.runtime.segmenter import Part, Segmenter
from fuser_dsl.runtime.segments import Segment, between, tensor_name, wanted
from fuser_dsl.runtime.variants import Variant

Statements = Iterator[host.Statement]


@dataclass(frozen=True)
class _Place:
    tensor: host.Tensor
    layout: Layout
    borrowed: bool = False  # its memory is an argument's


class Planner:
    """Yields statements one by one, so that a first call can run each before the next is planned.

    That is how it learns the strides in which a library call leaves its results.
    """

    def __init__(
        self,
        problem: Problem,
        schedule: Schedule | None = None,
        variant: Callable[[Problem, Choice, Scheduler | None], Variant] = variants.specialised,
        copied: Collection[int] = (),  # inputs that kernels cannot read where they are
    ) -> None:
        self._problem, self._math, self._schedule = problem, problem.math, schedule
        self._variant, self._copied = variant, copied
        self._scalars = {
            x.value: host.Scalar(x.name, x.value.dtype)
            for x in self._math.inputs
            if isinstance(x, ScalarInput)
        }
        self._given = {number: self._tensor(Ref(number)) for number in problem.layouts}
        self._places = {
            Ref(number): _Place(tensor, problem.layouts[number], borrowed=True)
            for number, tensor in self._given.items()
        }
        self.arguments: tuple[host.Value, ...] = tuple(
            self._given[x] if isinstance(x, int) else self._scalars[x.value]
            for x in self._math.inputs
        )

    def program(self) -> host.HostProgram:
        """The whole program, on the assumption that library calls give row-major results."""
        body = self.statements(lambda tensor: layouts.packed_strides(tensor.shape))
        return host.HostProgram(self.arguments, tuple(body))

    def statements(self, observe: Callable[[host.Tensor], Shape]) -> Statements:
        """`observe` gives the strides of a result of the library call that was last yielded."""
        for number in self._copied:
            yield from self._copy(Ref(number))
        if self._schedule is None:
            yield from self._segmented(observe)
        else:
            math = self._math
            inputs = tuple(Ref(x) if isinstance(x, int) else x for x in math.inputs)
            whole = Segment(math, self._problem.sizes, inputs, math.outputs)
            choice = Choice(self._schedule, "manual", None, "manual", "")
            yield from self._launch(whole, self._problem, None, choice)
        yield from self._finish()

    def _segmented(self, observe: Callable[[host.Tensor], Shape]) -> Statements:
        self._segmenter = Segmenter(self._problem)
        parts = self._segmenter.parts()
        if len(parts) > 1 and not self._segmenter.flow.calls:
            whole = self._segmenter.extractor.whole()
            problem = self._problem_of(whole)
            if choice := choose_whole(problem):
                yield from self._launch(whole, problem, None, choice)
                return
        uses = Counter(ref for part in parts for ref in part.group.reads)
        kept = set(wanted(self._math))
        for part in parts:
            if part.verdict:
                yield from self._kernel(part)
            elif self._math.stages[min(part.group.outputs).stage].library:
                yield from self._call(part, observe)
            else:
                yield from self._view(part)
            uses.subtract(part.group.reads)
            for ref in sorted(part.group.reads | part.group.outputs):
                if not uses[ref] and ref not in kept and ref.stage not in self._given:
                    yield host.Free(self._places.pop(ref).tensor)

    def _kernel(self, part: Part) -> Statements:
        verdict = part.verdict or self._segmenter.verdict(part.group._replace(sealed=False))
        if verdict.segment is None and verdict.refusal is None:  # there is nothing to compute
            for ref in sorted(part.group.outputs):
                yield self._allocate(ref, self._packed_strides(ref))
            return
        assert verdict.segment is not None
        problem, scheduler = self._problem_of(verdict.segment), verdict.scheduler
        if verdict.problem is None or verdict.problem.layouts != problem.layouts:
            scheduler = first_to_accept(problem)
        if scheduler is None and verdict.problem is not None:
            # The strides that a library chose do not suit the scheduler that was counted on.
            for ref in sorted(part.group.reads):
                expected = self._segmenter.flow.layout(ref)
                if self._places[ref].layout != expected:
                    yield from self._copy(ref, layouts.axis_order(expected.strides))
            problem, scheduler = verdict.problem, verdict.scheduler
        if scheduler is None:
            name = tensor_name(self._math, min(part.group.outputs))
            raise ScheduleError(f"No scheduler accepts {name} ({verdict.refusal}).")
        choice = choose(problem, scheduler)
        yield from self._launch(verdict.segment, problem, scheduler, choice, part.cuts)

    def _launch(
        self,
        segment: Segment,
        problem: Problem,
        scheduler: Scheduler | None,
        choice: Choice,
        cuts: tuple[host.Cut, ...] = (),
    ) -> Statements:
        variant = self._variant(problem, choice, scheduler)
        program, sizes = variant.program, variant.size_arguments(problem)
        arguments = tuple(
            self._places[x].tensor if isinstance(x, Ref) else self._scalars[x.value]
            for x in segment.inputs
        )
        in_fusion = dict(zip(segment.math.outputs, segment.outputs, strict=True))
        outputs = []
        for output in program.outputs:
            ref = in_fusion.get(output.tensor, output.tensor)
            strides = tuple(evaluate(stride, sizes) for stride in output.strides)
            usual = self._packed_strides(ref, segment.math.stages[output.tensor.stage].layout)
            shape = self._problem.shape(ref.stage)
            plain = 0 in shape or layouts.layout(shape, strides) == layouts.layout(shape, usual)
            yield self._allocate(ref, usual if plain else strides)
            outputs.append(self._places[ref].tensor)
        temporaries = [
            host.Tensor(buffer.name, buffer.dtype, (evaluate(buffer.size, sizes),))
            for buffer in program.scratch
        ]
        yield from (host.Allocate(tensor, (1,)) for tensor in temporaries)
        if program.counters:
            count = evaluate(program.counters.size, sizes)
            temporaries.append(host.Tensor("counters", program.counters.dtype, (count,)))
            yield host.Counters(temporaries[-1])
        yield host.Launch(
            problem, scheduler, choice, variant, arguments, (*outputs,), (*temporaries,), cuts
        )
        yield from map(host.Free, temporaries)

    def _view(self, part: Part) -> Statements:
        (ref,), (base,) = part.group.outputs, part.group.reads or (None,)
        window = None
        if base is not None:
            place = self._places[base]
            window = views.Window(base, place.tensor.shape, place.layout.strides)
            for number in between(self._math, [ref], [base])[0]:
                window = window and views.through(self._problem, number, window)
        if window is None:  # a library chose strides that this reshape cannot see through
            yield from self._kernel(part)
            return
        tensor = self._tensor(ref)
        address = gcd(place.layout.alignment, window.offset * tensor.dtype.itemsize)
        layout = layouts.layout(window.shape, window.strides, address)
        self._places[ref] = _Place(tensor, layout, place.borrowed)
        yield host.View(tensor, place.tensor, window.strides, window.offset)

    def _call(self, part: Part, observe: Callable[[host.Tensor], Shape]) -> Statements:
        results = {ref: self._tensor(ref) for ref in sorted(part.group.outputs)}
        calls = [call for ref in results if (call := self._math.stages[ref.stage].library)]
        before: list[host.Statement] = []
        operands = tuple(self._operand(x, before) for x in calls[0].operands)
        yield from before
        made = tuple(zip((call.result for call in calls), results.values(), strict=True))
        yield host.Call(calls[0], operands, made, part.cuts)
        for ref, tensor in results.items():
            strides, order = observe(tensor), self._math.stages[ref.stage].layout
            if not layouts.is_packed(tensor.shape, strides, order or layouts.axis_order(strides)):
                strides = layouts.packed_strides(tensor.shape, order)
            self._places[ref] = _Place(tensor, layouts.layout(tensor.shape, strides))
            yield host.Expect(tensor, strides)

    def _operand(self, x: Ref | Expr | None, before: list[host.Statement]) -> host.Operand:
        if not isinstance(x, Expr):
            return x and self._places[x].tensor
        x = substitute(x, {size: index.lift(n) for size, n in self._problem.sizes.items()})
        if x.op == "const":
            return x.value  # type: ignore[no-any-return]
        if x in self._scalars:
            return self._scalars[x]
        value = cast(x, DataType.Int) if x.dtype is DataType.Index else x
        parameters = tuple((p, self._scalars[p]) for p in find("parameter", x))
        before.append(host.Compute(scalar := host.Scalar("scalar", value.dtype), value, parameters))
        return scalar

    def _finish(self) -> Statements:
        """Inputs are overwritten last, and only once nothing that is wanted shares their memory."""
        math = self._math
        updates = math.updates
        for ref in wanted(math) if updates else ():
            if self._places[ref].borrowed:
                yield from self._copy(ref)
        for number, ref in updates.items():
            yield host.Copy(self._given[number], self._places[ref].tensor)
        yield host.Return(tuple(self._places[ref].tensor for ref in math.outputs))

    def _copy(self, ref: Ref, order: Sequence[int] | None = None) -> Statements:
        """From here on, `ref` is a new tensor with the same elements."""
        old = self._places[ref].tensor
        new = host.Tensor(f"{old.name}.copy", old.dtype, old.shape)
        self._places[ref] = _Place(new, layouts.packed(old.shape, order))
        yield host.Allocate(new, layouts.packed_strides(old.shape, order))
        yield host.Copy(new, old)

    def _allocate(self, ref: Ref, strides: Shape) -> host.Allocate:
        tensor = self._tensor(ref)
        self._places[ref] = _Place(tensor, layouts.layout(tensor.shape, strides))
        return host.Allocate(tensor, strides)

    def _packed_strides(self, ref: Ref, order: Sequence[int] | None = None) -> Shape:
        shape = self._problem.shape(ref.stage)
        return layouts.packed_strides(shape, order or self._math.stages[ref.stage].layout)

    def _problem_of(self, segment: Segment) -> Problem:
        return segment.problem(lambda ref: self._places[ref].layout, self._problem.target)

    def _tensor(self, ref: Ref) -> host.Tensor:
        dtype = self._math.stages[ref.stage].dtypes[ref.component]
        return host.Tensor(tensor_name(self._math, ref), dtype, self._problem.shape(ref.stage))
