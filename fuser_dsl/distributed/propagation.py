"""Gives every stage a sharding, from those that the schedule declares.

Divisions go forward, from operands to what is computed of them. Then they go backward, to tensors
of which every reader wants only the same piece. An input stays as it was declared.
"""

from __future__ import annotations

from collections.abc import Mapping

from fuser_dsl.analysis.products import PRODUCTS
from fuser_dsl.distributed.access import Access
from fuser_dsl.distributed.shardings import STREAM, Division, Sharding
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.problem import Problem


class Propagation:
    def __init__(self, problem: Problem, declared: Mapping[int, Sharding]) -> None:
        self.problem, self.math, self._declared = problem, problem.math, declared
        live = self.math.upstream(self.math.output_stages)
        stages = self.math.stages.items()
        self.accesses = {n: Access(problem, n) for n, s in stages if n in live and not s.is_input}
        self.work: dict[int, Sharding] = {}  # how each stage is computed
        self.results = {n: declared[n] for n, s in stages if s.is_input}  # and how it is kept
        for number in self.accesses:
            self._follow_operands(number)
        for number in reversed(self.accesses):
            self._follow_readers(number)
        for number in self.accesses:
            self._stream(number, self._proposals(number, self.work[number], streams=True))
        for number in reversed(self.accesses):
            self._stream(number, self._common_demand(number).ordered)

    def _follow_operands(self, number: int) -> None:
        declared, rank = self._declared[number], len(self.math.stages[number].axes)
        kept = Sharding(declared.mesh, declared.stored(rank).divisions)
        meshes = [m for read in self._leading(number) if (m := self.results[read.value.stage].mesh)]
        mesh = declared.mesh if declared.mesh in meshes or not meshes else meshes[0]
        reductions = declared.divisions - kept.divisions
        chunks = declared.along(STREAM)
        start = Sharding(declared.mesh if reductions else mesh, reductions)
        start = start.adopting([chunks] if chunks and self.accesses[number].admits(chunks) else [])
        work = start.adopting(self._proposals(number, start, streams=False))
        if declared.mesh is None:
            kept = kept.on(mesh).adopting(work.stored(rank).ordered)
        elif not work.stored(rank).partial and not self._is_light(number):
            work = Sharding(declared.mesh, start.divisions)
        self.work[number], self.results[number] = work, kept
        if work.mesh == kept.mesh:
            self._divide_work(number, kept.ordered)

    def _follow_readers(self, number: int) -> None:
        if self._declared[number].mesh or number in self.math.output_stages:
            return
        wanted, result = self._common_demand(number), self.results[number]
        if wanted.mesh and result.mesh in (None, wanted.mesh):
            self.results[number] = result = result.on(wanted.mesh).adopting(wanted.over_mesh)
            self.work[number] = self.work[number].on(wanted.mesh)
            self._divide_work(number, result.over_mesh)

    def _stream(self, number: int, divisions: list[Division]) -> None:
        """Chunks share no reduction. They may begin or end with the stage's communication."""
        rank = len(self.math.stages[number].axes)
        offered = [d for d in divisions if d.kind is STREAM and d.axis < rank][:1]
        if not (self.work[number].along(STREAM) or self.results[number].along(STREAM)):
            self.results[number] = self.results[number].adopting(offered)
        self._divide_work(
            number, [d for d in offered if self.results[number].along(STREAM) in (None, d)]
        )

    def _divide_work(self, number: int, divisions: list[Division]) -> None:
        admitted = filter(self.accesses[number].admits, divisions)
        self.work[number] = self.work[number].adopting(admitted)

    def _leading(self, number: int) -> list[Expr]:
        """The reads, in the order in which they get their way. A product's weight is first."""
        access = self.accesses[number]
        call, reads = access.stage.library, list(access.reads)
        return [*reads[1::-1], *reads[2:]] if call and call.name in PRODUCTS else reads

    def _proposals(self, number: int, work: Sharding, streams: bool) -> list[Division]:
        found = []
        for read in self._leading(number):
            operand = self.results[read.value.stage]
            if streams or operand.mesh == work.mesh:
                divisions = [d for d in operand.ordered if (d.kind is STREAM) == streams]
                found += self.accesses[number].proposals(read, divisions)
        return found

    def _common_demand(self, number: int) -> Sharding:
        """What all who read a stage agree on. If that is not even the mesh, it has none."""
        readers = [n for n in self.math.consumers[number] if n in self.accesses]
        demands = [
            self.accesses[reader].demand(read, self.work[reader])
            for reader in readers
            for read in self.accesses[reader].reads
            if read.value.stage == number
        ]
        if not demands:
            return Sharding()
        meshes = {demand.mesh for demand in demands}
        divisions = frozenset.intersection(*(demand.divisions for demand in demands))
        return Sharding(meshes.pop() if len(meshes) == 1 else None, divisions)

    def _is_light(self, number: int) -> bool:
        """Whether to compute it where its operands are and move it, rather than move them."""
        stage, elements = self.math.stages[number], self.problem.elements
        return not stage.library and elements(number) <= max(
            map(elements, stage.producers), default=0
        )
