"""`FusionDefinition`: where math is declared, scheduled and run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import Token
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self

import torch

from fuser_dsl import primitives
from fuser_dsl.display import drawing, graph
from fuser_dsl.display.listings import LoopNest
from fuser_dsl.display.loops import loop_nest
from fuser_dsl.display.source import intermediates, made_by
from fuser_dsl.errors import DefinitionError, InputError, ScheduleError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Step
from fuser_dsl.language import complexes, ops, schedule
from fuser_dsl.language import inputs as declare
from fuser_dsl.language.builder import Builder
from fuser_dsl.language.current import defining
from fuser_dsl.language.explain import Plan, explain
from fuser_dsl.language.extras import DefinitionExtras
from fuser_dsl.language.history import History, last_scheduled
from fuser_dsl.language.ops.core import AnyType, as_int, declaring, handles
from fuser_dsl.language.profiler import profilers
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.planning import arguments, registry
from fuser_dsl.planning.arguments import Arguments, DeviceLike, TargetLike
from fuser_dsl.runtime.executor import Executor

_LISTS = (list, tuple)


class UnknownTensorError(DefinitionError, KeyError):
    """`fd[name]` found nothing."""

    __str__ = DefinitionError.__str__


class IncompleteError(DefinitionError, NotImplementedError):
    """The fusion is not yet one that can run."""


class _Ready(NamedTuple):
    """An executor, and what it was made from."""

    math: Math
    steps: tuple[Step, ...]
    executor: Executor
    tensors_only: bool  # and no seed, so the user's list needs no preparing


class FusionDefinition(DefinitionExtras):
    """Math, and a schedule for it if you write one.

    >>> with FusionDefinition() as fd:
    ...     x = fd.define_tensor([-1, -1])
    ...     fd.add_output(fd.ops.sum(x * x, [1]))
    >>> fd.execute([torch.ones(2, 3)])
    [tensor([3., 3.])]
    """

    ops = ops
    sched = schedule

    def __init__(self) -> None:
        super().__init__()
        self._builder = Builder()
        self._history = History(self._declared)
        self._handles: dict[Ref, TensorView] = {}
        self._entered: list[Token[FusionDefinition | None]] = []
        self._ready: _Ready | None = None
        self._serial: Executor | None = None

    @classmethod
    def _of(cls, math: Math) -> Self:
        """An unscheduled definition of `math`."""
        definition = cls()
        definition._builder = Builder.of(math)
        return definition

    def __enter__(self) -> Self:
        self._entered.append(defining.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        defining.reset(self._entered.pop())
        last_scheduled.set(self._history)

    def define_tensor(
        self,
        shape: Sequence[int] | int | None = None,
        contiguity: declare.Contiguity = False,
        dtype: AnyType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
        *,
        sizes: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        static_sizes: bool = False,
        name: str | None = None,
        symbolic_sizes: Sequence[int] | None = None,
        contiguous: declare.Contiguity = None,
    ) -> TensorView:
        """The next input. In `shape`, -1 is any size, and only a 1 broadcasts.

        Or give the `sizes` and `strides` of an example. Any strides are accepted at run time.
        Older scripts give a rank or `symbolic_sizes` for the shape, and `contiguous`.
        """
        shape = symbolic_sizes if shape is None else shape
        contiguity = contiguity if contiguous is None else contiguous
        with declaring(self, "define_tensor"):
            if isinstance(shape, int):
                if shape < 0:
                    raise DefinitionError(f"the shape is a list of sizes or a rank, not {shape}.")
                shape = [-1] * shape
            if isinstance(contiguity, DataType | torch.dtype):
                contiguity, dtype = False, contiguity
            if shape is None and sizes is not None and strides is not None:
                shape, contiguity, stride_order = declare.described(sizes, strides, static_sizes)
            elif shape is None or sizes is not None or strides is not None:
                raise DefinitionError("give a shape, or else both sizes and strides.")
            tensor = declare.tensor(shape, contiguity, dtype, is_cpu, stride_order, name)
            declare.list_input(tensor)
            return tensor

    def from_pytorch(
        self, tensor: torch.Tensor, static_sizes: bool = False, *, name: str | None = None
    ) -> TensorView:
        """The next input, with the rank and type of `tensor`. Its axes of size 1 broadcast."""
        if not isinstance(tensor, torch.Tensor):
            raise DefinitionError(f"from_pytorch: expected a torch.Tensor, and got {tensor!r}.")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=tensor.dtype,
            static_sizes=static_sizes,
            name=name,
        )

    def define_scalar(
        self,
        value: float | AnyType | None = None,
        dtype: AnyType | None = None,
        *,
        name: str | None = None,
    ) -> Scalar:
        """A constant; or with no value the next input, a Python number, by default Double."""
        if isinstance(value, DataType | torch.dtype):
            value, dtype = None, value
        with declaring(self, "define_scalar", list(handles([value]))):
            return declare.number(value, dtype, name)

    def define_constant(self, val: float, dtype: AnyType | None = None) -> Scalar:
        """What older scripts call `define_scalar` with a value."""
        return self.define_scalar(val, dtype)

    def define_vector(
        self,
        size: int | Sequence[int | Scalar] | None = None,
        dtype: AnyType = DataType.Int,
        *,
        values: Sequence[int | Scalar] | None = None,
    ) -> list[Scalar]:
        """The next `size` inputs, which `execute` takes as one list; or a list of these values."""
        given = size if values is None else values
        if isinstance(given, Sequence):
            return [x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in given]
        return [self.define_scalar(dtype) for _ in range(as_int(given, "a vector's size"))]

    def add_output(
        self,
        output: TensorView,
        alias_input: TensorView | Sequence[int] | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Makes `output` the next result; or has it overwrite `alias_input` instead.

        Older scripts give a `stride_order` here, in place of that op.
        """
        if isinstance(alias_input, _LISTS):
            alias_input, stride_order = None, alias_input
        if stride_order:
            output = ops.stride_order(output, stride_order)
        with declaring(self, "add_output", list(handles([output, alias_input]))):
            declare.output(output, alias_input)

    def __getitem__(self, name: str) -> TensorView:
        stages = self._stages()
        for number, stage in stages.items():
            if stage.name == name:
                return self._first_handle(number, stage)
        names = ", ".join(stage.name for stage in stages.values()) or "none"
        raise UnknownTensorError(f"No tensor is called {name!r}. The names are: {names}.")

    def __contains__(self, name: object) -> bool:
        return any(stage.name == name for stage in self._stages().values())

    def tensors(self, op: str | None = None) -> list[TensorView]:
        """All tensors, producers first, or those of one op, such as "sum". The schedule's count."""
        wanted = getattr(op, "__name__", op)
        stages = self._stages().items()
        return [self._first_handle(n, stage) for n, stage in stages if wanted in (None, stage.op)]

    def find(self, op: str, index: int = 0) -> TensorView:
        """Of the math's tensors that `op` makes, or of its "output"s, one by order of definition.

        Unlike a numbered name such as "sum_3", it finds the same one after other ops are added.
        """
        math = self._builder.math()
        stages, found = math.stages, made_by(math, op)
        if type(index) is not int or not -len(found) <= index < len(found):
            ops = ", ".join(dict.fromkeys(stage.op for stage in stages.values()))
            raise UnknownTensorError(
                f"find({op!r}, {index!r}): the math has {len(found)} of those. Its ops are: {ops}."
            )
        return self._first_handle(found[index], stages[found[index]])

    def intermediates(self, besides: Sequence[TensorView] = ()) -> list[TensorView]:
        """The math's elementwise tensors that are not outputs, which a schedule may inline.

        Those that steps have added or done away with are not among them. A product is, once
        `decompose` has left it only its bias and its rounding.
        """
        math, left = self._builder.math(), {tensor._ref.stage for tensor in besides}
        remaining = (
            intermediates(self._history.schedule.math) if self._history.steps else math.stages
        )
        products = [n for n, x in math.stages.items() if x.library and self._history.steps]
        own = sorted({*intermediates(math), *products} - left)
        found = (n for n in own if n in remaining)
        return [self._first_handle(n, math.stages[n]) for n in found]

    def copy(self) -> Self:
        """An independent definition with the same math and schedule. Find its tensors by name."""
        twin = type(self)()
        twin._builder, twin._history.steps = self._builder.copy(), self._history.steps
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        """The math and the schedule. A copy loads its own kernels."""
        kept = {name: x for name, x in vars(self).items() if name not in ("fec", "ke")}
        return kept | {"_entered": [], "_ready": None, "_serial": None}

    def undo(self, steps: int = 1) -> None:
        """Takes back the last steps of the schedule."""
        self._history.undo(steps)

    def reset_schedule(self) -> None:
        """Takes back every step. Handles to the math stay valid."""
        self._history.reset()

    def loop_nest(self) -> LoopNest:
        """The loops as they are scheduled now."""
        return LoopNest(loop_nest(self._history.schedule))

    def auto_schedule(
        self, inputs: Arguments, target: TargetLike | None = None, **params: object
    ) -> registry.Params:
        """Replaces the schedule by the heuristic's, to edit further, and returns its params.

        Keywords override the params that the heuristic chose.
        """
        problem = self._problem(inputs, target)
        if (scheduler := registry.first_to_accept(problem)) is None:
            reasons = "".join(
                f"\n    {name}: {registry.refusal(each, problem)}"
                for name, each in registry.schedulers().items()
            )
            raise ScheduleError(
                f"auto_schedule: no scheduler takes this fusion as one kernel. `execute` cuts it "
                f"into several, and `explain(inputs).kernels[n].definition()` gives each.{reasons}"
            )
        chosen = scheduler.suggest(problem)
        known = [field.name for field in fields(chosen)]
        for unknown in sorted(params.keys() - known):
            raise ScheduleError(
                f"auto_schedule: the {scheduler.name} scheduler has no param {unknown!r}. "
                f"It has: {', '.join(known)}."
            )
        chosen = replace(chosen, **params)
        self._adopt(scheduler, problem, chosen)
        return chosen

    def execute(
        self, inputs: Arguments, *, device: DeviceLike | None = None, **options: Any
    ) -> list[torch.Tensor]:
        """Runs the fusion where its inputs live, as scheduled by hand or else automatically.

        `device` says where to run a fusion that has no tensor inputs. `options` are nvFuser's.
        """
        if options or profilers:
            return self._observed(self._executor(), inputs, device, **options)
        ready = self._ready
        if (
            ready is None
            or ready.math is not self._builder.snapshot
            or ready.steps is not self._history.steps
        ):
            ready = self._prepared()
        if ready.tensors_only and type(inputs) in _LISTS and len(inputs) == len(ready.math.inputs):
            return ready.executor(inputs, device)
        results = ready.executor(self._arguments(inputs, device), device)
        return complexes.complex_results(self._builder, results)

    def manual_execute(
        self,
        inputs: Arguments,
        heuristic_params: object = None,
        *,
        device: DeviceLike | None = None,
    ) -> list[torch.Tensor]:
        """Runs exactly what was scheduled, as one kernel: with no schedule, plain serial loops.

        nvFuser needs `heuristic_params` for launch sizes. Here the schedule implies them.
        """
        return self._observed(self._manual_executor(), inputs, device)

    def explain(self, inputs: Arguments, target: TargetLike | None = None) -> Plan:
        """What `execute` would run, and why. It compiles nothing, and meta tensors will do."""
        return explain(self._executor(), self._arguments(inputs, fresh_seed=False), target)

    def _repr_mimebundle_(self, **_: object) -> Mapping[str, str]:
        return drawing.picture(graph.of_math(self._history.schedule.math))

    def _declared(self) -> Math:
        return self._builder.math()

    def _stages(self) -> Mapping[int, Stage]:
        return self._history.schedule.math.stages if self._history.steps else self._builder.stages

    def _first_handle(self, number: int, stage: Stage) -> TensorView:
        """Of the values of an argmax, users know the position."""
        positional = len(stage.dtypes) == 2 and stage.dtypes[1] is DataType.Int
        return self._tensor(Ref(number, int(positional)))

    def _tensor(self, ref: Ref) -> TensorView:
        """The one handle to a tensor of the math, or to one that the current schedule added."""
        made_by: Step | None = self._history.maker(ref.stage) if ref.stage < 0 else None
        if ref not in self._handles or self._handles[ref]._made_by is not made_by:
            kind = complexes.ComplexTensor if ref in self._builder.complexes else TensorView
            self._handles[ref] = kind(self, ref, made_by)
        return self._handles[ref]

    def _scalar(self, value: Expr) -> Scalar:
        return Scalar(self, value)

    def _math(self) -> Math:
        """The math, once it is known to be complete."""
        math = self._builder.math()
        if not math.output_stages:
            raise IncompleteError("The fusion has no outputs. Declare one with add_output.")
        listed = {given for given in math.inputs if isinstance(given, int)}
        for number in sorted(math.upstream(math.output_stages) - listed):
            if math.stages[number].is_input:
                name = math.stages[number].name
                raise IncompleteError(f"{name} is used, but is not an input. Pass it to add_input.")
        return math

    def _prepared(self) -> _Ready:
        ready, steps = self._ready, self._history.steps
        if ready is None or ready.math is not self._builder.snapshot or ready.steps is not steps:
            math = self._math()
            executor = Executor(math, self._history.schedule if steps else None)
            plain = all(isinstance(x, int) for x in math.inputs)
            plain &= not (self._builder.seeds or self._builder.complexes)
            ready = self._ready = _Ready(math, self._history.steps, executor, plain)
        return ready

    def _executor(self) -> Executor:
        return self._prepared().executor

    def _manual_executor(self) -> Executor:
        if self._history.steps:
            return self._executor()
        if self._serial is None or self._serial.math is not self._builder.snapshot:
            self._serial = Executor(self._math(), self._history.schedule)
        return self._serial

    def _arguments(
        self, inputs: Arguments, device: DeviceLike | None = None, fresh_seed: bool = True
    ) -> Arguments:
        """What the executor takes: `inputs` flattened, and then the seed of any random ops."""
        if not isinstance(inputs, list | tuple):
            return inputs
        flat = arguments.flattened(inputs)
        if self._builder.complexes:
            flat = complexes.real_arguments(self._builder, flat)
        if not self._builder.seeds:
            return flat
        if len(flat) != (expected := len(self._builder.inputs)):
            raise InputError(
                f"Expected {expected} argument{'s' * (expected != 1)}, but got {len(flat)}."
            )
        tensors = (x for x in flat if isinstance(x, torch.Tensor) and (x.ndim or not x.is_cpu))
        seed = torch.empty((), dtype=torch.int64, device=next((x.device for x in tensors), device))
        return [*flat, seed.random_() if fresh_seed else seed]

    def _require_whole_inputs(self) -> None:
        if (declared := self._executor().declarations) and declared.processes > 1:
            raise InputError(
                "The fusion is sharded, so this process has only a part of its inputs, and the "
                "reference cannot be worked out from them. Give the reference for this process."
            )

    def _needed(self) -> Math:
        """The math without the tensors that no output needs, which should not sway a scheduler."""
        math = self._math()
        kept = math.upstream(math.output_stages) | {n for n in math.inputs if isinstance(n, int)}
        stages = {number: stage for number, stage in math.stages.items() if number in kept}
        return math if len(stages) == len(math.stages) else replace(math, stages=stages)

    def _problem(self, inputs: Arguments, target: TargetLike | None = None) -> Problem:
        given = self._arguments(inputs, fresh_seed=False)
        return arguments.problem_for(self._needed(), given, target)

    def _adopt(self, scheduler: registry.Scheduler, problem: Problem, params: object) -> None:
        if self._history.steps and self._history.schedule.is_distributed:
            raise ScheduleError(
                "The fusion is distributed over devices or streams, which a scheduler's steps "
                "would undo. `execute` schedules its kernels, and reset_schedule() starts again."
            )
        made, math = scheduler.apply(problem, params), self._builder.math()
        self._history.adopt(made if made.original is math else primitives.replay(math, made.steps))
        last_scheduled.set(self._history)
