"""The whole computation, over all devices: each stage, and each move between shardings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuser_dsl.distributed.communication import COLLECTIVES, REDUCERS
from fuser_dsl.distributed.propagation import Propagation
from fuser_dsl.distributed.routes import Move, route
from fuser_dsl.distributed.shardings import DIMENSIONS, STREAM, Sharding
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.mesh import Mesh, Team
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning.dataflow import BOUNDARIES


class Turn(NamedTuple):
    """When a node runs: after how many loops in a row, and in a loop of how many chunks."""

    level: int
    chunks: int  # 0: in none


@dataclass(eq=False)
class Node:
    """A tensor of the math, in one sharding. It is an input, or is computed, or has moved."""

    ref: Ref
    sharding: Sharding
    operands: Mapping[Expr, Node] = field(default_factory=dict)  # for each read of the stage
    source: Node | None = None
    move: Move | None = None
    turn: Turn = field(init=False)

    def __post_init__(self) -> None:
        kind, chunks = self.move and self.move.kind, self.sharding.along(STREAM)
        level = max((node.turn.level for node in self.needs), default=0) + (kind == "assemble")
        self.turn = Turn(level, chunks.count if chunks and kind != "chunk" else 0)

    @property
    def needs(self) -> list[Node]:
        return [self.source] if self.source else list(self.operands.values())


class Graph:
    def __init__(self, propagation: Propagation) -> None:
        self.propagation, self.math = propagation, propagation.math
        self._nodes: list[Node] = []
        self._made: dict[Ref, Node] = {}
        self._moved: dict[tuple[Node, Move], Node] = {}
        self.inputs = {n: Node(Ref(n), self._given(n)) for n in propagation.problem.layouts}
        self._made.update({node.ref: node for node in self.inputs.values()})
        for number in propagation.accesses:
            self._compute(number)
        self.outputs = [self._at(ref, self._given(ref.stage)) for ref in self.math.outputs]
        self.updates = {
            n: self._at(ref, self._home(n, ref)) for n, ref in self.math.updates.items()
        }
        self.nodes = sorted(self._nodes, key=lambda node: node.turn)

    def folded(self, number: int) -> list[tuple[Team, ...]]:
        """For a reduction that no collective knows, the teams that gather its partial results."""
        stage, work = self.math.stages[number], self.propagation.work[number]
        if not stage.reduction or stage.reduction.reducer in REDUCERS or work.mesh is None:
            return []
        partial = work.stored(len(stage.axes)).partial
        return [work.mesh.lines(line) for kind, line in DIMENSIONS.items() if kind in partial]

    def _given(self, number: int) -> Sharding:
        """How a call takes or returns the tensor: its chunks are together."""
        return self.propagation.results[number].without(STREAM)

    def _home(self, number: int, ref: Ref) -> Sharding:
        """Where the new value of an input is wanted. One with no mesh is on every mesh."""
        home, made = self._given(number), self._given(ref.stage).mesh
        if home.mesh or not made:
            return home
        meshes = (sharding.mesh for sharding in self.propagation.results.values() if sharding.mesh)
        devices = sorted({device for mesh in meshes for device in mesh.devices})
        return home.on(made if sorted(made.devices) == devices else Mesh((tuple(devices),)))

    def _compute(self, number: int) -> None:
        access, work = self.propagation.accesses[number], self.propagation.work[number]
        stage, result = access.stage, self.propagation.results[number]
        if (
            stage.is_copy
            and len(stage.values) == 1
            and not stage.layout
            and stage.op not in BOUNDARIES
        ):
            operand = stage.reads[0].value
            moves = route(self._given(operand.stage), result)
            if any(move.kind in (*COLLECTIVES, "send") for move in moves):  # which makes the copy
                self._made[Ref(number)] = self._at(operand, result, Ref(number))
                return
        operands = {x: self._at(x.value, access.demand(x, work)) for x in access.reads}
        made = work.stored(len(stage.axes))
        made = replace(made, partial=frozenset()) if self.folded(number) else made
        for component in range(len(stage.dtypes)):
            ref = Ref(number, component)
            self._made[ref] = self._add(Node(ref, made, operands))

    def _at(self, ref: Ref, sharding: Sharding, known_as: Ref | None = None) -> Node:
        made, kept = self._made[ref], self.propagation.results[ref.stage]
        # What is wanted just as it was made need not go to the tensor's own sharding and back.
        is_direct = made.sharding == sharding or made.sharding.without(STREAM) == kept.without(
            STREAM
        )
        return self._routed(
            made if is_direct else self._routed(made, kept, ref), sharding, known_as or ref
        )

    def _routed(self, node: Node, sharding: Sharding, ref: Ref) -> Node:
        for move in route(node.sharding, sharding):
            if (node, move) not in self._moved:
                self._moved[node, move] = self._add(Node(ref, move.to, source=node, move=move))
            node = self._moved[node, move]
        return node

    def _add(self, node: Node) -> Node:
        self._nodes.append(node)
        return node
