"""Runs a graph: its regions as fusions, and what lies between them in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fuser_dsl.errors import FuserError
from fuser_dsl.ir.math import Math
from fuser_dsl.pytorch import alignment, nodes, regions, rewrites, sizes
from fuser_dsl.pytorch.bindings import binding
from fuser_dsl.pytorch.checks import Check, checks_of
from fuser_dsl.pytorch.partition import Group, Partition
from fuser_dsl.pytorch.regions import Region
from fuser_dsl.pytorch.translate import translate
from fuser_dsl.runtime.executor import Executor

aten = torch.ops.aten

Runner = Callable[[Sequence[Any], torch.device], list[torch.Tensor]]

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


class Program:
    """A compiled graph. It takes a list of inputs and empties it, so that each can be freed early.

    `runner` makes what runs the math of a region. With `undivided`, all of the graph is one region.
    """

    def __init__(
        self,
        module: GraphModule,
        runner: Callable[[Math], Runner] = Executor,
        undivided: bool = False,
    ) -> None:
        alignment.pad_products(module.graph)
        rewrites.prepare(module)
        self._boxed_call = True  # tells AOTAutograd about the list
        self.graph = module.graph
        self.fusions: list[tuple[Region, Math]] = []
        self.library_calls: list[str] = []
        self._make_runner = runner
        self.runners: dict[str, Runner] = {}  # the layers of a model share theirs
        self._symbols = rewrites.symbols(self.graph)
        self._partition = Partition(self.graph)
        self._host = Graph()
        given = self._host.placeholder("inputs")
        inputs = reversed(nodes.placeholders(self.graph))
        self._values = {x: self._host.call_method("pop", (given,)) for x in inputs}
        if undivided:
            self._add_undivided()
        else:
            for group in self._partition.in_order():
                self._add_fusion(group) if group.ours else self._add_library_call(group.nodes[0])
        self._host.output(map_aggregate(self.graph.output_node().args[0], self._result))
        self._run = GraphModule(module, self._host).forward

    def __call__(self, inputs: list[Any]) -> Any:
        for seen in observers:
            seen.append(self)
        return self._run(inputs)

    @property
    def is_one_fusion(self) -> bool:
        """Whether all that it does is to hand some of its inputs to a fusion."""
        if self.library_calls or len(self.fusions) != 1:
            return False
        ((region, math),) = self.fusions
        return (
            not region.needs_seed(math)
            and not any(check for node in region.nodes for check in checks_of(node))
            and all(x.op == "placeholder" for x in region.inputs)
            and all(y in region.outputs for y in nodes.results(self.graph))
        )

    def _add_library_call(self, node: Node) -> None:
        self._copy(node)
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
        for function, subject, arguments in checks:
            self._host.call_function(function, self._arguments((subject, *arguments)))

    def _launch(self, region: Region) -> None:
        with _reporting(region):
            math = translate(region)._builder.math()
            if math.digest not in self.runners:
                self.runners[math.digest] = self._make_runner(math)
        self.fusions.append((region, math))
        run, device = self.runners[math.digest], region.device

        def fusion(*inputs: Any) -> list[torch.Tensor]:
            try:
                return run(inputs, device)
            except Exception:
                with _reporting(region):
                    raise

        given = self._arguments(tuple(region.inputs))
        if region.needs_seed(math):
            given += (self._host.call_function(_seed, (device,)),)
        outputs = self._host.call_function(fusion, given)
        for number, node in enumerate(region.outputs):
            self._values[node] = self._host.call_function(getitem, (outputs, number))
        for node in filter(nodes.is_mutation, region.nodes):
            self._values[node] = self._values[nodes.operand(node)]

    def _result(self, x: Any) -> Any:
        """Autograd forbids updating a result that it knows for a view of a hidden tensor."""
        found = self._argument(x)
        is_view = (
            isinstance(x, Node) and nodes.is_view(x) and isinstance(nodes.value(x), torch.Tensor)
        )
        if is_view and nodes.storage(x).op == "call_function":
            return self._host.call_method("detach", (found,))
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
        copy.meta, copy.target = {}, binding(node)
        return copy


def _seed(device: torch.device) -> torch.Tensor:
    """Drawn on the device, so that each replay of a CUDA graph draws anew."""
    return torch.empty((), dtype=torch.int64, device=device).random_()


@contextmanager
def _reporting(region: Region) -> Iterator[None]:
    """Adds a script that reproduces it to any error that we did not raise on purpose."""
    try:
        yield
    except (FuserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        note = "This is a bug in fuser-dsl. Please report it with this script:"
        error.add_note(f"{note}\n\n{region.script()}")
        raise
