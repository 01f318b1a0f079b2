"""A host program with some of its sizes left open: what an exported library runs.

A plan is made for the example's sizes. Each launch's sizes are extents of its arguments, so
following the launches in order gives every shape and stride in terms of the open sizes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser_dsl.errors import DefinitionError, ScheduleError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Math, Requirement, ScalarInput, Stage
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem, dense_strides
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.lowering.nest import Program
from fuser_dsl.planning import host, layouts
from fuser_dsl.planning.choice import Choice, tuning_mode
from fuser_dsl.planning.planner import Planner
from fuser_dsl.planning.segments import tensor_name
from fuser_dsl.planning.variants import Variant
from fuser_dsl.standalone.generalising import generalised

_RESHAPES = ("reshape", "squeeze", "broadcast")  # they keep the elements in their order


@dataclass(frozen=True, eq=False)
class Array:
    name: str
    dtype: DataType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    alignment: int = MAX_ALIGNMENT
    zeroed: bool = False

    @property
    def elements(self) -> Expr:
        return index.mul(*self.shape)

    def lies_as(self, strides: Sequence[Expr]) -> bool:
        triples = zip(self.shape, self.strides, strides, strict=True)
        return self.elements is index.ZERO or all(a is b or n is index.ONE for n, a, b in triples)


@dataclass(frozen=True, eq=False)
class Number:
    name: str
    dtype: DataType
    size: Expr | None = None  # what it must equal, if shapes depend on it


class Output(NamedTuple):
    seen: Array  # as the caller gives it
    stored: Array  # the same memory, as a kernel writes it


class Version(NamedTuple):
    """A kernel, and the most that each size among its arguments may be. None may be zero."""

    program: Program
    limits: tuple[tuple[Expr, int], ...]


class Call(NamedTuple):
    versions: tuple[Version, ...]  # the first whose limits hold is run, and the last has the widest
    choice: Choice
    operands: tuple[Array | Number | Expr, ...]


class Routine:
    """`dynamic` names the sizes that stay open. All others have the values of `problem`.

    A traced function's kernels are tuned without its last reshapes, which PyTorch takes as views.
    """

    def __init__(
        self,
        problem: Problem,
        schedule: Schedule | None,
        dynamic: Mapping[Expr, str],
        is_traced: bool,
    ) -> None:
        self.target, self.dynamic, self._example = problem.target, dynamic, problem
        self._sized = Rewriter(
            {size: index.lift(n) for size, n in problem.sizes.items() if size not in dynamic}
        )
        self.inputs = [self._input(x) for x in problem.math.inputs]
        self.calls: list[Call] = []
        self.requirements = list(self._requirements(problem.math.requirements))
        math = problem.math
        self.updated = [self.inputs[math.inputs.index(number)] for number in math.updates]
        self.outputs: list[Output] = []
        if is_traced and schedule is None:
            stored = tuple(_unreshaped(problem, ref) for ref in math.outputs)
            problem = replace(problem, math=replace(math, outputs=stored))
        results = self._planned(problem, schedule)
        for place, (ref, result) in enumerate(zip(math.outputs, results, strict=True)):
            name = f"output {place}" if len(results) > 1 else "the output"
            self._give(name, self._sized.each(math.stages[ref.stage].shape), result)

    @property
    def temporaries(self) -> list[Array]:
        given = {*self.inputs, *(output.stored for output in self.outputs)}
        used = (x for call in self.calls for x in call.operands if isinstance(x, Array))
        return [x for x in dict.fromkeys(used) if x not in given]

    @property
    def limits(self) -> dict[Expr, int]:
        found: dict[Expr, int] = {}
        for size, limit in (pair for call in self.calls for pair in call.versions[-1].limits):
            found[size] = min(limit, found.get(size, limit))
        return found

    def _input(self, given: int | ScalarInput) -> Array | Number:
        if isinstance(given, ScalarInput):
            return Number(given.name, given.value.dtype, given.size and self._sized(given.size))
        problem, stage = self._example, self._example.math.stages[given]
        opened = replace(problem, dynamic=tuple((size, 2**62) for size in self.dynamic))
        sizes = Rewriter({opened.compiled_sizes[size]: size for size in self.dynamic})
        shape, strides = self._sized.each(stage.shape), sizes.each(opened.compiled_strides(given))
        return Array(stage.name, stage.dtypes[0], shape, strides, problem.layouts[given].alignment)

    def _requirements(self, declared: Iterable[Requirement]) -> Iterable[Requirement]:
        for requirement in declared:
            condition = self._sized(requirement.condition)
            for size, name in self.dynamic.items():
                if condition is index.equal(size, self._example.sizes[size]):
                    raise DefinitionError(
                        f"export: {name} cannot be dynamic, since the math holds only if it is "
                        f"{self._example.sizes[size]}."
                    )
            if condition is not TRUE:
                yield Requirement(
                    condition, requirement.message, self._sized.each(requirement.shown)
                )

    def _planned(self, problem: Problem, schedule: Schedule | None) -> list[Array]:
        """Follows the plan, and returns its results. The caller's memory cannot be a view."""
        if schedule is not None:
            return self._follow(Planner(problem, schedule).program(), self.inputs)
        # A kernel takes for a constant any size that no input of its own shows.
        sizes = [
            ScalarInput(name, scalar.parameter(2**20 + size.value, DataType.Int), size)
            for size, name in self.dynamic.items()
        ]
        math = replace(problem.math, inputs=(*problem.math.inputs, *sizes))
        while True:
            program = Planner(problem := replace(problem, math=math)).program()
            _refuse_library_calls(program)
            views = {s.tensor.name for s in program.statements if isinstance(s, host.View)}
            if (stored := _without_views(problem, views)) is None:
                return self._follow(program, [*self.inputs, *self.dynamic])
            math = stored

    def _follow(
        self,
        program: host.HostProgram,
        arguments: Sequence[Array | Number | Expr],
        into: Array | None = None,
    ) -> list[Array]:
        values: _Values = dict(zip(program.arguments, arguments, strict=True))
        if into:
            values[program.results[0]] = into
        allocated: dict[host.Variable, layouts.Shape] = {}
        for statement in program.body:
            match statement:
                case host.Allocate(tensor, strides):
                    allocated[tensor] = strides  # its shape is known once something writes it
                case host.Launch():
                    self._launch(statement, values)
                case host.Copy(destination, source):
                    given = _array(values, source)
                    if destination not in values:
                        order = layouts.axis_order(allocated[destination])
                        values[destination] = _packed(destination.name, given, order)
                    self._copy(given, _array(values, destination))
                case host.Counters() | host.Free() | host.Return():
                    pass  # an array lives from its first call to its last
                case _:
                    raise DefinitionError(
                        f"export: a library cannot run the host statement "
                        f"{type(statement).__name__}: {statement}"
                    )
        return [_array(values, result) for result in program.results]

    def _launch(self, launch: host.Launch, values: _Values) -> None:
        math, sizes = launch.problem.math, _bound_sizes(launch, values)
        variants = self._variants(launch, sizes)
        variant, program = variants[0], variants[0].program
        taken = [sizes[size] for size, _ in variant.dynamic]
        ours = Rewriter(
            sizes | dict(zip(variant.size_arguments(launch.problem), taken, strict=True))
        )

        compiled = replace(launch.problem, dynamic=variant.dynamic)
        for number, argument in zip(math.inputs, launch.arguments, strict=True):
            if isinstance(number, int):
                _require_strides(values, argument, ours.each(compiled.compiled_strides(number)))
        for tensor, output in zip(launch.outputs, program.outputs, strict=True):
            shape, strides = (
                ours.each(math.stages[output.tensor.stage].shape),
                ours.each(output.strides),
            )
            values.setdefault(tensor, Array(tensor.name, tensor.dtype, shape, strides))
            if _array(values, tensor).shape != shape:
                raise DefinitionError(
                    f"export: a kernel overwrites {tensor}, whose shape fits only in the example. "
                    f"Give an example in which the dynamic sizes differ from all others."
                )
            _require_strides(values, tensor, strides)
        # With open sizes, a kernel may keep in memory what it otherwise would in registers.
        temporaries = [
            Array(x.name, x.dtype, (ours(x.size),), (index.ONE,), zeroed=x is program.counters)
            for x in (*program.scratch, *filter(None, [program.counters]))
        ]
        tensors = [
            values[x] for x in (*launch.arguments, *launch.outputs) if isinstance(x, host.Tensor)
        ]
        scalars = [values[x] for x in launch.arguments if isinstance(x, host.Scalar)]
        operands = (*tensors, *temporaries, *scalars, *taken)
        versions = (
            Version(v.program, tuple((sizes[x], n) for x, n in v.dynamic)) for v in variants
        )
        self.calls.append(Call(tuple(versions), launch.choice, operands))

    def _variants(self, launch: host.Launch, sizes: Mapping[Expr, Expr]) -> list[Variant]:
        changing = [size for size in launch.problem.sizes if index.constant(sizes[size]) is None]
        try:
            return generalised(launch, changing) if changing else [launch.variant]
        except ScheduleError as error:
            names = ", ".join(self.dynamic[x] for x in find("size", *(sizes[x] for x in changing)))
            raise ScheduleError(
                f"export: the {launch.choice.scheduler} kernel cannot leave {names} dynamic. "
                f"Export a library for each value, or schedule the kernel by hand. {error}"
            ) from None

    def _copy(self, source: Array, destination: Array) -> None:
        """A copy is a kernel like any other."""
        if source.elements is index.ZERO:
            return
        value = self._example.value
        sizes = [index.size(axis) for axis in range(len(source.shape))]
        shape, roots = [*map(value, source.shape)], axes.roots(sizes)
        given = Stage(source.name, "input", roots, (source.dtype,))
        order = layouts.axis_order([*map(value, destination.strides)])
        stages = {0: given, 1: replace(_copy_of(Ref(0), given), layout=order)}
        layout = layouts.layout(shape, [*map(value, source.strides)], source.alignment)
        math = Math(stages, (0,), (Ref(1),), name=self._example.math.name)
        problem = Problem(math, dict(zip(sizes, shape, strict=True)), {0: layout}, self.target)
        if destination.alignment < MAX_ALIGNMENT:
            raise DefinitionError(
                f"export: {destination.name} is updated in place, so its example must start at a "
                f"multiple of {MAX_ALIGNMENT} bytes."
            )
        with tuning_mode("off"):
            self._follow(Planner(problem).program(), [source], destination)

    def _give(self, name: str, shape: tuple[Expr, ...], result: Array) -> None:
        """Makes `result` the next output: in the caller's memory, or else copied there."""
        reshaped = shape != result.shape
        is_taken = result in self.inputs or any(result is x.stored for x in self.outputs)
        if is_taken or (reshaped and not result.lies_as(dense_strides(result.shape))):
            self._copy(result, result := _packed(name, result))
        strides = dense_strides(shape) if reshaped else result.strides
        self.outputs.append(Output(Array(name, result.dtype, shape, strides), result))


_Values = dict[host.Variable, Array | Number | Expr]


def _array(values: _Values, tensor: host.Value) -> Array:
    if tensor not in values:  # nothing wrote it, for it has no elements
        assert isinstance(tensor, host.Tensor) and 0 in tensor.shape
        raise DefinitionError(f"export: {tensor} has no elements, with these inputs.")
    found = values[tensor]
    assert isinstance(found, Array)
    return found


def _packed(name: str, like: Array, order: Sequence[int] | None = None) -> Array:
    return Array(name, like.dtype, like.shape, dense_strides(like.shape, order))


def _bound_sizes(launch: host.Launch, values: _Values) -> dict[Expr, Expr]:
    """Each size of the launch's math, in the routine's terms."""
    math, sizes = launch.problem.math, dict[Expr, Expr]()
    for declared, argument in zip(math.inputs, launch.arguments, strict=True):
        if isinstance(declared, int):
            sizes.update(
                zip(math.stages[declared].shape, _array(values, argument).shape, strict=True)
            )
        elif declared.size is not None:
            given = values[argument]
            size = given.size if isinstance(given, Number) else given
            assert isinstance(size, Expr)
            sizes[declared.size] = size
    return {size: sizes[size] for size in launch.problem.sizes}


def _require_strides(values: _Values, tensor: host.Value, strides: Sequence[Expr]) -> None:
    if not (array := _array(values, tensor)).lies_as(strides):
        raise DefinitionError(
            f"export: a kernel cannot follow the strides of {array.name}. Give a contiguous "
            f"example for it."
        )


def _refuse_library_calls(program: host.HostProgram) -> None:
    if calls := [s.call.name for s in program.statements if isinstance(s, host.Call)]:
        raise DefinitionError(
            f"export: the fusion leaves {', '.join(dict.fromkeys(calls))} to PyTorch, which an "
            f"exported library does without. Export the parts around the call."
        )


def _unreshaped(problem: Problem, ref: Ref) -> Ref:
    """The tensor that `ref` only gives another shape, or else itself."""
    stage = problem.math.stages[ref.stage]
    if stage.op not in _RESHAPES or stage.layout or len(stage.reads) != 1:
        return ref
    base: Ref = stage.reads[0].value
    is_whole = problem.elements(base.stage) == problem.elements(ref.stage)
    return _unreshaped(problem, base) if is_whole else ref


def _without_views(problem: Problem, views: set[str]) -> Math | None:
    """Math that stores each result named in `views`, or None if there is no such result."""
    math, stages = problem.math, dict(problem.math.stages)

    def stored(ref: Ref, may_reshape: bool) -> Ref:
        if tensor_name(math, ref) not in views:
            return ref
        if may_reshape and (base := _unreshaped(problem, ref)) != ref:
            return base
        stages[number := max(stages) + 1] = _copy_of(ref, stages[ref.stage])
        return Ref(number)

    outputs = tuple(stored(ref, True) for ref in math.outputs)
    updates = {number: stored(ref, False) for number, ref in math.updates.items()}
    if (outputs, updates) == (math.outputs, math.updates):
        return None
    return replace(math, stages=stages, outputs=outputs, updates=updates)


def _copy_of(ref: Ref, stage: Stage) -> Stage:
    dtype = stage.dtypes[ref.component]
    read = Expr("read", dtype, (TRUE, *stage.axes), ref)
    return Stage(f"{stage.name}.stored", "set", stage.axes, (dtype,), (read,), layout=stage.layout)
