"""A fusion as a graph of its tensors, coloured by the kernel that computes each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fuser_dsl.display.markup import NEUTRAL, fill
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.planning import host

OUTSIDE = "#ffffff"  # the fill of inputs and views, which nothing computes


@dataclass(eq=False)
class Node:
    name: str
    detail: str
    fill: str
    operands: list[Node] = field(default_factory=list)
    is_output: bool = False


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # producers first
    legend: list[tuple[str, str]] = field(default_factory=list)  # a fill, and what it stands for

    def add(self, name: str, detail: str, fill: str, operands: Iterable[Node] = ()) -> Node:
        self.nodes.append(Node(name, detail, fill, list(dict.fromkeys(operands))))
        return self.nodes[-1]


def of_math(math: Math) -> Graph:
    graph, nodes = Graph(), dict[int, Node]()
    for number, stage in math.stages.items():
        colour = OUTSIDE if stage.is_input else NEUTRAL if stage.library else fill(0)
        operands = (nodes[producer] for producer in stage.producers)
        nodes[number] = graph.add(stage.name, stage.op, colour, operands)
        nodes[number].is_output = number in math.output_stages
    return graph


def of_program(program: host.HostProgram) -> Graph:
    """A tensor that two kernels each compute for themselves is drawn in both."""
    graph = Graph()
    add_program(graph, program)
    return with_legend(graph)


def with_legend(graph: Graph) -> Graph:
    if any(node.fill == NEUTRAL for node in graph.nodes):
        graph.legend.append((NEUTRAL, "left to PyTorch"))
    return graph


def add_program(
    graph: Graph, program: host.HostProgram, given: Sequence[Node | None] = ()
) -> list[Node]:
    """Draws a program whose arguments may be in the graph already, and returns its results."""
    pairs = zip(program.arguments, given, strict=False)
    makers: dict[host.Operand, Node] = {x: node for x, node in pairs if node}
    stacks: dict[host.Tensor, host.Tensor] = {}  # each with the chunk that a loop writes in it

    def add(tensor: host.Tensor, op: str, colour: str, operands: Iterable[host.Operand]) -> None:
        known = (makers[x] for x in operands if x in makers)
        makers[tensor] = graph.add(tensor.name, f"{op} {list(tensor.shape)}", colour, known)

    for argument in program.arguments:
        if isinstance(argument, host.Tensor) and argument not in makers:
            add(argument, "input", OUTSIDE, ())
    for statement in program.statements:
        match statement:
            case host.Launch():
                _add_launch(graph, statement, makers)
            case host.Call(tensor=tensor, call=call, operands=operands):
                add(tensor, call.name, NEUTRAL, operands)
            case host.View(tensor=tensor, base=base):
                add(tensor, "view", OUTSIDE, [base])
            case host.Select(tensor=tensor, base=base) if base in makers:
                add(tensor, "chunk", OUTSIDE, [base])
            case host.Select(tensor=tensor, base=base):
                stacks[base] = tensor
            case host.Collective(kind=kind, destination=host.Tensor() as tensor, source=source):
                add(tensor, kind, NEUTRAL, [source])
            case host.Exchange(messages=messages):
                for message in messages:
                    add(message.tensor, message.kind, NEUTRAL, [message.tensor])
            case host.SetStream(stream=host.SavedStream()):  # a loop has filled its stacks
                while stacks:
                    stack, chunk = stacks.popitem()
                    add(stack, "chunks", OUTSIDE, [chunk])
            case host.Copy(destination=destination, source=source):
                add(destination, "copy", NEUTRAL, [source])
                makers[destination].is_output = destination in program.arguments
            case host.Return(tensors=tensors):
                for tensor in tensors:
                    if tensor not in makers:
                        add(tensor, "empty", OUTSIDE, ())
                    makers[tensor].is_output = True
    return [makers[tensor] for tensor in program.results]


def _add_launch(graph: Graph, launch: host.Launch, makers: dict[host.Operand, Node]) -> None:
    math, kernel, choice = launch.problem.math, len(graph.legend), launch.choice
    graph.legend.append((fill(kernel), f"kernel {kernel}: {choice.scheduler} ({choice.origin})"))
    given = zip(math.inputs, launch.arguments, strict=True)
    nodes = {number: makers[x] for number, x in given if isinstance(number, int) and x in makers}

    def operands(stage: Stage) -> list[Node]:
        return [nodes[producer] for producer in stage.producers if producer in nodes]

    for number, stage in math.stages.items():
        if not stage.is_input:
            detail = f"{stage.op} {list(launch.problem.shape(number))}"
            nodes[number] = graph.add(stage.name, detail, fill(kernel), operands(stage))
    for output, tensor in zip(launch.variant.program.outputs, launch.outputs, strict=True):
        makers[tensor] = nodes[output.tensor.stage]
