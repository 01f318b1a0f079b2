"""A trace made ready to run, to explain, or to be taken as a definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fuser_dsl.errors import DefinitionError, InputError, ScheduleError
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.pytorch import (
    ambient,
    autograd,
    nodes,
    opaque,
    plans,
    products,
    regions,
    rewrites,
    sizes,
)
from fuser_dsl.pytorch.calls import Call
from fuser_dsl.pytorch.options import ByHand, Options, automatic
from fuser_dsl.pytorch.program import Program
from fuser_dsl.pytorch.runners import Scheduled
from fuser_dsl.pytorch.tracing import Trace, inlining
from fuser_dsl.pytorch.translate import translate


class Compiled:
    """One trace of a fused function.

    A pure function that needs no gradient runs as it was traced. Any other goes through
    AOTAutograd, which makes it pure and adds the backward pass.
    """

    forward: Program

    def __init__(self, call: Call, options: Options, symbolic: bool = True) -> None:
        self.trace = trace = Trace(call, symbolic)
        self._name, self.options = call.name, options
        self._backward: GraphModule | None = None
        self._symbols: list[tuple[int, int]] = []  # an input and an axis for each
        self._written = trace.written
        inputs = trace.stand_ins()
        self._run: Callable[[list[Any]], Sequence[Any]]
        is_plain = not (
            trace.has_gradient
            or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))
            or torch._C._is_any_autocast_enabled()
        )
        is_direct = is_plain and not any(map(nodes.is_mutation, trace.graph.graph.nodes))
        self._stands_alone = is_direct  # whether `forward` needs nothing of AOTAutograd's runtime
        with trace.running():
            if is_direct:
                self._run = self._forward(trace.graph, inputs)
            else:
                self._run = self._through_autograd(inputs, self._withheld(is_plain))
        is_bare = is_plain and self._stands_alone and not options.schedule
        self.is_one_fusion = is_bare and self.forward.is_one_fusion

    @staticmethod
    def of(call: Call, options: Options) -> Compiled:
        """A fused function that it calls keeps its tuned kernels, unless the whole is tuned too."""
        compiled = Compiled._traced(call, options)
        held = compiled.forward.held
        if held and not any(program.by_hand for program in held):
            compiled.trace.undo()
            whole = Compiled._traced(call, replace(options, inlines=True))
            return whole if all(plans.tuned(whole)) else compiled
        return compiled

    @staticmethod
    def _traced(call: Call, options: Options) -> Compiled:
        """For any sizes; or for these alone, if Python or one of PyTorch's ops needs numbers."""
        token = inlining.set(options.inlines or options.is_by_hand)
        written = products.as_written.set(options.is_definition or options.is_by_hand)
        try:
            return Compiled(call, options, symbolic=not options.fixes_sizes)
        except (DefinitionError, ScheduleError):
            raise
        except Exception as error:
            if hasattr(error, "__notes__"):  # a bug of ours, which is never hidden
                raise
            with suppress(InputError) if isinstance(error, InputError) else nullcontext():
                return Compiled(call, options, symbolic=False)
            raise
        finally:
            inlining.reset(token)
            products.as_written.reset(written)

    def __call__(self, tensors: list[Tensor]) -> Any:
        """Takes the tensors of a call, and then those that the trace's guard gives."""
        if self._written:
            self._refuse_overlap(tensors)
        return self.trace.assemble(self._run(tensors))

    def check_layouts(self, tensors: Sequence[Tensor]) -> None:
        """The trace took each element that it updates for a place of its own."""
        for number in self._written:
            if _overlaps_itself(tensors[number]):
                raise InputError(
                    f"{self._name} updates {self.trace.names[number]} in place, whose elements "
                    "share memory, as after expand or unfold. Pass a clone."
                )

    @property
    def has_backward(self) -> bool:
        return self._backward is not None

    def backward(self) -> Program:
        if self._backward is None:
            raise DefinitionError(f"{self._name} has no result with a gradient.")
        return self._backward_program(self._backward)

    def operands(self, tensors: Sequence[Tensor]) -> list[Any]:
        """What `forward` takes. AOTAutograd expects each symbolic size too, as Dynamo gives it."""
        return [*tensors, *(tensors[number].shape[axis] for number, axis in self._symbols)]

    @cached_property
    def obstacle(self) -> str | None:
        return opaque.obstacle(self)

    @cached_property
    def passes(self) -> opaque.Passes:
        return opaque.Passes(self)

    def definition(self, backward: bool) -> FusionDefinition:
        graph = (self.backward() if backward else self.forward).graph
        return translate(regions.whole(graph), self.trace.guards, self.trace.sizes)

    def _withheld(self, is_plain: bool) -> dict[int, int]:
        """The results that are updated inputs, if AOTAutograd may have to update others itself."""
        tags = (tag for x in self.trace.graph.graph.nodes for tag in getattr(x.target, "tags", ()))
        if is_plain and torch.Tag.inplace_view not in tags:
            return {}
        return {n: given for n, given in self.trace.returned.items() if given in self._written}

    def _through_autograd(
        self, inputs: list[Tensor], withheld: dict[int, int]
    ) -> Callable[[list[Any]], Sequence[Any]]:
        places = {
            sizes.expression(size): (number, axis)
            for number, x in enumerate(inputs)
            for axis, size in enumerate(x.shape)
            if sizes.expression(size).is_Symbol
        }
        self._symbols = list(places.values())
        grad_mode = torch.is_grad_enabled()
        enables_grad = self.trace.has_gradient and not grad_mode

        def flat(*given: Any) -> tuple[Any, ...]:
            with torch.no_grad() if enables_grad else nullcontext():
                results = self.trace.flat(*given[: len(inputs)])
            return tuple(None if n in withheld else y for n, y in enumerate(results))

        def forward(graph: GraphModule, given: Sequence[Any]) -> Program:
            self._stands_alone = autograd.adds_nothing()
            return self._forward(graph, given)

        module: Any = torch.nn.Module()
        module.forward = flat
        options = autograd.options(forward, self._backward_program, self._part)
        with (
            tracing(TracingContext(detect_fake_mode(inputs))),
            torch.set_grad_enabled(grad_mode or enables_grad),
            autograd.outside_autocast(),
            self.trace.watching(),
        ):
            run = aot_module_simplified(module, self.operands(inputs), **options)
        run = torch.enable_grad()(run) if enables_grad else run
        run = autograd.returning_inputs(run, withheld)
        return lambda tensors: run(*self.operands(tensors))

    @ambient.paused()
    def _part(self, joint: GraphModule, inputs: Any, **given: Any) -> autograd.Parts:
        _specialise_numbers(joint)
        part = (
            autograd.inputs_saved
            if self.options.saves_inputs or self.options.is_by_hand
            else autograd.least_saved
        )
        forward, self._backward = part(joint, inputs, **given)
        return forward, self._backward

    @ambient.paused()
    def _forward(self, module: GraphModule, inputs: Sequence[Any]) -> Program:
        _specialise_numbers(module)
        self.forward = _program(module, self.options.schedule, self._name)
        return self.forward

    @ambient.paused()
    def _backward_program(self, module: GraphModule, inputs: Sequence[Any] = ()) -> Program:
        return _program(module, self.options.backward_schedule, f"{self._name}_backward")

    def _refuse_overlap(self, tensors: Sequence[Tensor]) -> None:
        """The trace took every input for a tensor of its own."""
        owners: dict[int, list[int]] = {}
        for number, x in enumerate(tensors):
            owners.setdefault(x.untyped_storage().data_ptr(), []).append(number)
        if len(owners) == len(tensors):
            return
        for a in self._written:
            for b in owners[tensors[a].untyped_storage().data_ptr()]:
                if a != b and _overlap(tensors[a], tensors[b]):
                    names = self.trace.names
                    raise InputError(
                        f"{self._name} updates {names[a]} in place, which shares memory with "
                        f"{names[b]}. Pass a clone of {names[b]}."
                    )


def _program(module: GraphModule, by_hand: ByHand | None, name: str) -> Program:
    program = Program(module, name=name)
    if by_hand and program.library_calls:
        raise ScheduleError(
            f"a hand schedule makes one kernel, but {name} leaves "
            f"{', '.join(dict.fromkeys(program.library_calls))} to PyTorch. Fuse the part "
            "without it."
        )
    if by_hand is automatic and program.fusions:
        return Program(module, undivided=True, name=name)
    if by_hand and program.fusions:
        program = Program(module, partial(Scheduled, by_hand), undivided=True, name=name)
        program.by_hand = by_hand
    return program


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _overlaps_itself(x: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return x.numel() > 0
        span += (size - 1) * stride
    return False


def _specialise_numbers(module: GraphModule) -> None:
    """Makes a constant of a number like `x.size(-1) ** -0.5`, so that it is not one more input."""
    known = rewrites.symbols(module.graph).keys()
    for node in list(module.graph.nodes):
        number = nodes.value(node)
        if node.op == "call_function" and nodes.is_size(node) and not sizes.is_index(number, known):
            for user in list(filter(nodes.tensors, node.users)):
                swap = partial(_swapped, node, number.node.evaluate())
                user.args, user.kwargs = map_arg(user.args, swap), map_arg(user.kwargs, swap)


def _swapped(old: Node, new: Any, x: Node) -> Any:
    return new if x is old else x
