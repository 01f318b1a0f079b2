"""One process's share of the graph, as ordinary math on its shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from fuser_dsl.distributed import wire
from fuser_dsl.distributed.access import in_whole
from fuser_dsl.distributed.communication import GATHERING, REDUCING, SCATTERING
from fuser_dsl.distributed.drafts import Collective, Draft, Loop, Messages, Slot, blank
from fuser_dsl.distributed.graph import Graph, Node
from fuser_dsl.distributed.routes import Move
from fuser_dsl.distributed.shardings import DIMENSIONS, STREAM, Division, Sharding
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import ScalarInput, Stage
from fuser_dsl.ir.mesh import Team
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.planning import host
from fuser_dsl.planning.segments import tensor_name


def local_math(graph: Graph, rank: int) -> Draft:
    """It takes the same arguments as the whole. An output that other devices have is empty."""
    program = _Program(graph, rank)
    for turn, nodes in groupby(graph.nodes, key=lambda node: node.turn):
        scope = _Loop(program, turn.chunks) if turn.chunks else program
        scope.add(list(nodes))
    return program.finished()


class _Scope:
    """The program itself, or the body of one loop."""

    def __init__(self, graph: Graph, rank: int) -> None:
        self.graph, self.rank, self.draft = graph, rank, Draft()
        self._refs: dict[Node, Ref] = {}
        self._stages: dict[int, int] = {}  # what each stage of the whole became

    def add(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.source and node.move:
                ref = self._move(node, node.source, node.move)
            elif not node.sharding.is_on(self.rank):
                continue
            else:
                if node.ref.stage not in self._stages:
                    self._stages[node.ref.stage] = self._compute(node)
                ref = node.ref._replace(stage=self._stages[node.ref.stage])
            if ref is not None:
                self._refs[node] = ref

    def ref(self, node: Node) -> Ref:
        return self._refs[node]

    def name(self, node: Node, suffix: str = "") -> str:
        return ".".join(filter(None, [tensor_name(self.graph.math, node.ref), suffix]))

    def shape(self, node: Node) -> tuple[Expr, ...]:
        return node.sharding.local_shape(self.graph.math.stages[node.ref.stage].shape)

    def coordinates(self, sharding: Sharding) -> dict[ParallelType, Expr]:
        if (mesh := sharding.mesh) is None:
            return {}
        return {kind: index.lift(mesh.coordinate(self.rank, n)) for kind, n in DIMENSIONS.items()}

    def _compute(self, node: Node) -> int:
        number, propagation = node.ref.stage, self.graph.propagation
        work, access = propagation.work[number], propagation.accesses[number]
        operands = {read: self.ref(operand) for read, operand in node.operands.items()}
        stage = access.local(work, self.coordinates(work), operands)
        if not work.stored(len(stage.axes)).partial:
            return self.draft.add(stage).stage
        unfinished = replace(stage, name=f"{stage.name}.partial", dtypes=self._accumulators(node))
        made = self.draft.add(unfinished).stage
        for turn, teams in enumerate(folds := self.graph.folded(number), start=1):
            made = self._fold(made, stage if turn == len(folds) else unfinished, self._team(teams))
        return made

    def _fold(self, made: int, final: Stage, team: Team | None) -> int:
        """Gathers each value of a partial reduction, and reduces over the team in a kernel."""
        assert team and final.reduction
        member, values = axes.root(len(final.axes), len(team)), []
        for component, dtype in enumerate(self.draft.stages[made].dtypes):
            stack = blank(f"{final.name}.pieces", [axes.extent(member), *final.shape], dtype)
            action = Collective("allgather", team)
            (pieces,) = self.draft.step(action.kind, action, [Ref(made, component)], [stack])
            values.append(self.draft.read(pieces, [member, *final.axes]))
        over_team = replace(final.reduction, axes=(member,), guard=TRUE)
        folded = replace(final, values=tuple(values), reduction=over_team, loops=None)
        return self.draft.add(folded).stage

    def _move(self, node: Node, source: Node, move: Move) -> Ref | None:
        if move.kind == "send":
            return self._send(node, source, *move.teams)
        if team := self._team(move.teams):
            return self._collective(node, source, move, team)
        if not node.sharding.is_on(self.rank):
            return None
        if move.kind == "keep":
            return self.ref(source)
        (division,) = node.sharding.divisions - source.sharding.divisions
        return self._slice(node, source, division)

    def _slice(self, node: Node, source: Node, division: Division) -> Ref:
        axis, coordinate = division.axis, self.coordinates(node.sharding)[division.kind]
        ref, local = self.ref(source), source.sharding.local(division)

        def element(*place: Expr) -> Expr:
            moved = in_whole(place[axis], self.shape(source)[axis], local, coordinate)
            return self.draft.read(ref, (*place[:axis], moved, *place[axis + 1 :]))

        return self.draft.tabulate(self.name(node, "shard"), "slice", self.shape(node), element)

    def _send(self, node: Node, source: Node, senders: Team, receivers: Team) -> Ref | None:
        pairs = [(a, b) for a, b in zip(senders, receivers, strict=True) if a != b]
        receiver, sender = dict(pairs).get(self.rank), {b: a for a, b in pairs}.get(self.rank)
        if receiver is None and sender is None:
            if self.rank not in receivers:
                return None
            copy = partial(self.draft.read, self.ref(source))
            return self.draft.tabulate(self.name(node), "set", self.shape(node), lambda *x: copy(x))
        team = tuple(sorted({rank for pair in pairs for rank in pair}))
        received = blank(self.name(node, "received"), self.shape(node), self.dtype(node))
        operands = [] if receiver is None else [self.ref(source)]
        results = [] if sender is None else [received]
        got = self.draft.step("send", Messages(team, receiver, sender), operands, results)
        return got[0] if got else None

    def _collective(self, node: Node, source: Node, move: Move, team: Team) -> Ref | None:
        draft, have, want, dtype = self.draft, source.sharding, node.sharding, self.dtype(source)
        reducer = self._reducer(node) if move.kind in REDUCING else None
        operands, shape, wired = [], self.shape(node), dtype
        if have.is_on(self.rank):
            ref = self._contribution(source, move)
            if reducer:
                ref = draft.mapped(
                    self.name(node, "sent"), ref, partial(wire.encoded, reducer=reducer)
                )
            if move.kind in SCATTERING:
                (new,) = want.divisions - have.divisions
                ref = draft.stacked(self.name(node, "pieces"), ref, have.local(new), packed=True)
            operands, wired = [ref], draft.dtype(ref)
        if move.kind in GATHERING:
            (old,) = have.divisions - want.divisions
            piece = want.plus(old).local_shape(self.graph.math.stages[node.ref.stage].shape)
            shape = (index.lift(len(team)), *piece)
        results = [blank(self.name(node, move.kind), shape, wired)] * want.is_on(self.rank)
        action = Collective(move.kind, team, self._root(move, want), reducer)
        if not (got := draft.step(move.kind, action, operands, results)):
            return None
        if move.kind in GATHERING:
            return draft.unstacked(
                self.name(node, "joined"), got[0], want.local(old), self.shape(node)
            )
        if reducer is None:
            return got[0]
        return draft.mapped(
            self.name(node),
            got[0],
            lambda x: scalar.cast(wire.decoded(x, reducer, dtype), self.dtype(node)),
        )

    def _contribution(self, source: Node, move: Move) -> Ref:
        return self.ref(source)

    def _root(self, move: Move, sharding: Sharding) -> host.Number | None:
        return move.root

    def _team(self, teams: Sequence[Team]) -> Team | None:
        return next((team for team in teams if self.rank in team), None)

    def _reducer(self, node: Node) -> str:
        reduction = self.graph.math.stages[node.ref.stage].reduction
        return reduction.reducer if reduction else "sum"

    def _accumulators(self, node: Node) -> tuple[DataType, ...]:
        stage = self.graph.math.stages[node.ref.stage]
        return tuple(value.dtype for value in stage.values) or stage.dtypes

    def dtype(self, node: Node) -> DataType:
        """A partial result stays in the type in which it is accumulated."""
        stage = self.graph.math.stages[node.ref.stage]
        dtypes = self._accumulators(node) if node.sharding.partial else stage.dtypes
        return dtypes[node.ref.component]


class _Program(_Scope):
    def __init__(self, graph: Graph, rank: int) -> None:
        super().__init__(graph, rank)
        self.stacks: dict[Node, Ref] = {}  # all the chunks of what is in chunks
        for given in graph.math.inputs:
            if isinstance(given, ScalarInput):
                self.draft.inputs.append(given)
            else:
                node = graph.inputs[given]
                self._refs[node] = self.draft.input(
                    self.name(node), self.shape(node), self.dtype(node)
                )

    def finished(self) -> Draft:
        self.draft.outputs += map(self._output, self.graph.outputs)
        for number, node in self.graph.updates.items():
            if node.sharding.is_on(self.rank):
                self.draft.updates[self._refs[self.graph.inputs[number]].stage] = self._refs[node]
        return self.draft

    def _output(self, node: Node) -> Ref:
        if node.sharding.is_on(self.rank):
            return self.ref(node)
        zero = scalar.const(0, self.dtype(node))
        return self.draft.tabulate(self.name(node), "full", [index.ZERO], lambda _: zero)

    def stack(self, node: Node, chunks: Division) -> Ref:
        return self.draft.stacked(
            self.name(node, "chunks"), self.ref(node), node.sharding.local(chunks)
        )

    def _move(self, node: Node, source: Node, move: Move) -> Ref | None:
        if move.kind not in ("chunk", "assemble"):
            return super()._move(node, source, move)
        if not node.sharding.is_on(self.rank):
            return None
        if move.kind == "chunk":
            self.stacks[node] = self.stack(source, _chunks(node.sharding))
            return None
        chunks = node.sharding.local(_chunks(source.sharding, move.owners))
        return self.draft.unstacked(self.name(node), self.stacks[source], chunks, self.shape(node))


class _Loop(_Scope):
    def __init__(self, program: _Program, count: int) -> None:
        super().__init__(program.graph, program.rank)
        self._program, self._count = program, count
        self._index = host.Scalar("chunk", DataType.Int)
        self._parameter = scalar.parameter(len(self.graph.math.inputs), DataType.Int)
        self._operands: list[tuple[Ref, host.Number | None]] = []
        self.draft.inputs += [x for x in self.graph.math.inputs if isinstance(x, ScalarInput)]
        self.draft.inputs.append(ScalarInput("chunk", self._parameter))

    def add(self, nodes: Sequence[Node]) -> None:
        super().add(nodes)
        members = set(nodes)
        later = {x for node in self.graph.nodes if node not in members for x in node.needs}
        kept = [node for node in nodes if node in later and node in self._refs]
        if not kept and not self.draft.steps:
            return
        self.draft.outputs += map(self.ref, kept)
        operands, picks = zip(*self._operands, strict=True) if self._operands else ((), ())
        action = Loop(self._index, self._count, self.draft, picks, tuple(map(self._slot, kept)))
        stacks = self._program.draft.step("loop", action, operands, list(map(self._stack, kept)))
        self._program.stacks.update(zip(kept, stacks, strict=True))

    def ref(self, node: Node) -> Ref:
        if node not in self._refs:
            if node in self._program.stacks:
                self._refs[node] = self._take(node, self._program.stacks[node], self._index)
            else:
                self._refs[node] = self._take(node, self._program.ref(node), None)
        return self._refs[node]

    def coordinates(self, sharding: Sharding) -> dict[ParallelType, Expr]:
        return super().coordinates(sharding) | {STREAM: index.clamped(self._parameter, self._count)}

    def _take(self, node: Node, outside: Ref, pick: host.Number | None) -> Ref:
        self._operands.append((outside, pick))
        shape = self._program.draft.shape(outside)
        name = self.name(node, "" if pick is None else "chunk")
        return self.draft.input(name, shape if pick is None else shape[1:], self.dtype(node))

    def _contribution(self, source: Node, move: Move) -> Ref:
        if not move.owners or move.kind == "reduce":
            return self.ref(source)
        own = _chunks(move.to, move.owners)
        return self._take(source, self._program.stack(source, own), self._turn(own)[1])

    def _root(self, move: Move, sharding: Sharding) -> host.Number | None:
        return self._turn(_chunks(sharding, move.owners))[0] if move.owners else move.root

    def _turn(self, own: Division) -> tuple[host.Scalar | host.Formula, host.Number]:
        """Whose chunk this is, and which of theirs."""
        if own.count == 1:
            return self._index, 0
        return self._index // own.count, self._index % own.count

    def _owners(self, node: Node) -> Division | None:
        """Those who alone end up with each chunk."""
        return node.move.owners if node.move and node.move.kind == "reduce" else None

    def _slot(self, node: Node) -> Slot:
        if not (owners := self._owners(node)):
            return Slot(self._index)
        owner, place = self._turn(_chunks(node.sharding, owners))
        return Slot(place, owner.equals(self.coordinates(node.sharding)[owners.kind].value))

    def _stack(self, node: Node) -> Stage:
        """Laid out as the chunks lie in the whole tensor, so that assembling them moves nothing."""
        chunks, shape = _chunks(node.sharding, self._owners(node)), self.shape(node)
        stack = blank(
            self.name(node, "chunks"), [index.lift(chunks.count), *shape], self.dtype(node)
        )
        return replace(
            stack, layout=(*range(1, chunks.axis + 1), 0, *range(chunks.axis + 1, len(shape) + 1))
        )


def _chunks(sharding: Sharding, owners: Division | None = None) -> Division:
    """All the chunks, or those that one of their `owners` has."""
    chunks = sharding.along(STREAM)
    assert chunks is not None
    if owners is None:
        return chunks
    return chunks._replace(outer=chunks.outer * owners.count, count=chunks.count // owners.count)
