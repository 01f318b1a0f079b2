"""Runs a graph: its regions as fusions, and what lies between them in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fuser_dsl.errors import FuserError, InputError
from fuser_dsl.ir.math import Math
from fuser_dsl.pytorch import (
    alignment,
    attention,
    complexes,
    convolutions,
    in_place,
    nodes,
    opaque,
    products,
    regions,
    rewrites,
    sizes,
)
from fuser_dsl.pytorch.bindings import binding
from fuser_dsl.pytorch.checks import Check, checks_of
from fuser_dsl.pytorch.fusions import Fusion, Runner, reporting
from fuser_dsl.pytorch.options import ByHand
from fuser_dsl.pytorch.partition import Group, Partition
from fuser_dsl.pytorch.regions import Region
from fuser_dsl.pytorch.replays import TRACED, Replays
from fuser_dsl.pytorch.translate import translate
from fuser_dsl.pytorch.trials import partitioned
from fuser_dsl.runtime import evaluator, executor, preparation
from fuser_dsl.runtime.executor import Executor

aten = torch.ops.aten

_SEED_STEP = 2  # so that all are aligned alike, and layers can share a kernel

observers: list[list[Program]] = []  # not per thread: a backward pass on CUDA runs on another


@contextmanager
def observing() -> Iterator[list[Program]]:
    """Collects each program that runs, as often as it runs."""
    seen: list[Program] = []
    observers.append(seen)
    try:
        yield seen
    finally:
        observers[:] = [other for other in observers if other is not seen]


def is_watched() -> bool:
    """Whether launches are being recorded, so that each must go the general way."""
    return bool(evaluator.recorders or executor.whole_recorders)


class Program:
    """A compiled graph. It takes a list of inputs and empties it, so that each can be freed early.

    `runner` makes what runs the math of a region. With `undivided`, all of the graph is one region.
    With `ahead`, the first call begins by planning and compiling all fusions side by side.
    Kernels are called after `name`, or else after where their ops come from.
    """

    def __init__(
        self,
        module: GraphModule,
        runner: Callable[[Math], Runner] = Executor,
        undivided: bool = False,
        ahead: bool = False,
        name: str = "",
    ) -> None:
        complexes.take_apart(module.graph)
        convolutions.arrange(module.graph)
        alignment.pad_products(module.graph)
        products.expose_scores(module.graph)
        rewrites.prepare(module)
        attention.prepare(module)
        products.share_factors(module.graph)
        in_place.write_back_early(module.graph)
        self._boxed_call = True  # tells AOTAutograd about the list
        self.graph = module.graph
        self.fusions: list[tuple[Region, Math]] = []
        self.library_calls: list[str] = []
        self.checks: list[Check] = []
        self.held: list[Program] = []  # of fused functions that keep their own kernels
        self.by_hand: ByHand | None = None  # what schedules its one fusion
        self._make_runner, self._is_to_prepare, self._name = runner, ahead, name
        self.runners: dict[str, Runner] = {}  # the layers of a model share theirs
        self._maths: dict[str, Math] = {}  # by the outlines of regions
        self._symbols = rewrites.symbols(self.graph)
        self._partition = (
            Partition(self.graph) if undivided else partitioned(self.graph, self._symbols)
        )
        left = self._partition.left | attention.left_to_library(self.graph)
        self.products_left = {} if undivided else left
        self._host = Graph()
        self._seeds: dict[torch.device, Node] = {}
        given = self._host.placeholder("inputs")
        inputs = reversed(nodes.placeholders(self.graph))
        self._values = {x: self._host.call_method("pop", (given,)) for x in inputs}
        if undivided:
            self._add_undivided()
        else:
            for group in self._partition.in_order():
                self._add_fusion(group) if group.ours else self._add_library_call(group.nodes[0])
        self._detached: dict[Node, Node] = {}  # a view that is returned and saved is one tensor
        self._host.output(map_aggregate(self.graph.output_node().args[0], self._result))
        host = GraphModule(module, self._host)
        self._run, self._replays = host.forward, Replays(host, nodes.placeholders(self.graph))

    def __call__(self, inputs: list[Any]) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(inputs)
        for seen in observers:
            seen.append(self)
        if self._is_to_prepare:
            self._is_to_prepare = False
            self._prepare()
        return self._run(inputs) if is_watched() else self._replays(inputs)

    def _prepare(self) -> None:
        """For the sizes and strides that were traced."""
        wanted = []
        for region, math in self.fusions:
            if isinstance(runner := self.runners[math.digest], Executor):
                with suppress(FuserError):  # a number that depends on data has no good example
                    wanted.append((runner, runner.problem(region.examples(math), region.device)))
        preparation.prepare(wanted)

    @property
    def is_one_fusion(self) -> bool:
        """Whether all that it does is to check some of its inputs, and hand some to a fusion."""
        if self.library_calls or self.held or len(self.fusions) != 1:
            return False
        ((region, math),) = self.fusions
        return (
            not region.needs_seed(math)
            and all(isinstance(x, Node) and x.op == "placeholder" for _, x, _ in self.checks)
            and all(x.op == "placeholder" for x in region.inputs)
            and all(y in region.outputs for y in nodes.results(self.graph))
        )

    def _add_library_call(self, node: Node) -> None:
        self._copy(node)
        if inner := opaque.program_of(node):
            self.held.append(inner)
            return
        works = nodes.tensors(node) and node.target is not getitem and not nodes.is_view(node)
        if works or node.target is aten._local_scalar_dense.default:
            self.library_calls.append(nodes.op_name(node))

    def _add_fusion(self, group: Group) -> None:
        checks = [check for node in group.nodes for check in checks_of(node)]
        late = [c for c in checks if self._source(c) in group.nodes]
        region = regions.of_group(group, self._partition, self._symbols, map(self._source, late))
        self._check([check for check in checks if check not in late])
        self._launch(region)
        self._check(late)

    def _add_undivided(self) -> None:
        region = regions.whole(self.graph, passing_inputs=False)
        checks = [check for node in region.nodes for check in checks_of(node)]
        self._check([check for check in checks if self._source(check) not in region.nodes])
        self._launch(region)

    def _source(self, check: Check) -> Any:
        subject = check.subject
        return self._partition.source(subject) if isinstance(subject, Node) else subject

    def _check(self, checks: Sequence[Check]) -> None:
        self.checks += checks
        for function, subject, arguments in checks:
            self._host.call_function(function, self._arguments((subject, *arguments)))

    def _launch(self, region: Region) -> None:
        with reporting(region):
            if (math := self._maths.get(outline := region.outline)) is None:
                math = replace(translate(region)._builder.math(), name=self._name or region.source)
                self._maths[outline] = math
            if math.digest not in self.runners:
                self.runners[math.digest] = self._make_runner(math)
        self.fusions.append((region, math))
        given = self._arguments(tuple(region.inputs))
        if region.needs_seed(math):
            given += (self._seed(region.device),)
        outputs = self._host.call_function(Fusion(region, math, self.runners[math.digest]), given)
        for number, node in enumerate(region.outputs):
            self._values[node] = self._host.call_function(getitem, (outputs, number))
        for node in filter(nodes.is_mutation, region.nodes):
            self._values[node] = self._values[nodes.operand(node)]

    def _seed(self, device: torch.device) -> Node:
        """One launch draws the seeds of all the graph's fusions."""
        if device not in self._seeds:
            self._seeds[device] = self._host.call_function(_seeds, (1, device))
        else:
            drawn: Any = self._seeds[device].args[0]
            self._seeds[device].update_arg(0, drawn + _SEED_STEP)
        count: Any = self._seeds[device].args[0]
        return self._host.call_function(getitem, (self._seeds[device], count - 1))

    def _result(self, x: Any) -> Any:
        """Autograd forbids updating a result that it knows for a view of a hidden tensor."""
        found = self._argument(x)
        is_view = (
            isinstance(x, Node) and nodes.is_view(x) and isinstance(nodes.value(x), torch.Tensor)
        )
        if is_view and nodes.storage(x).op == "call_function":
            if x not in self._detached:
                self._detached[x] = self._host.call_function(torch.detach, (found,))
            return self._detached[x]
        return found

    def _arguments(self, arguments: Any) -> Any:
        return map_aggregate(arguments, self._argument)

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            with self.graph.inserting_before(self.graph.output_node()):
                x = rewrites.computed(self.graph, sizes.expression(x), self._symbols)
        if isinstance(x, Node):
            return self._values[x] if x in self._values else self._copy(x)
        return x

    def _copy(self, node: Node) -> Node:
        copy = self._values[node] = self._host.node_copy(node, self._argument)
        copy.meta, copy.target = {TRACED: node}, binding(node)
        return copy


def _refuse_tangents(inputs: Sequence[Any]) -> None:
    unpack: Any = forward_ad.unpack_dual
    if any(isinstance(x, torch.Tensor) and unpack(x).tangent is not None for x in inputs):
        raise InputError(
            "A compiled function has no forward-mode derivative. Call the plain function."
        )


def _seeds(count: int, device: torch.device) -> torch.Tensor:
    """Drawn on the device, so that each replay of a CUDA graph draws anew."""
    return torch.empty(count, dtype=torch.int64, device=device).random_()
