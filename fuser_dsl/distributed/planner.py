"""Writes one process's host program for a fusion that is distributed over devices or streams."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import gcd

from fuser_dsl.analysis.products import PRODUCTS
from fuser_dsl.distributed import communication
from fuser_dsl.distributed.declarations import Declarations
from fuser_dsl.distributed.drafts import Collective, Draft, Loop, Messages, Step
from fuser_dsl.distributed.graph import Graph
from fuser_dsl.distributed.local import local_math
from fuser_dsl.distributed.propagation import Propagation
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import LibraryCall, ScalarInput
from fuser_dsl.ir.problem import Layout, Problem
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning import host
from fuser_dsl.planning.dataflow import Dataflow
from fuser_dsl.planning.planner import Planner, Statements, Varying
from fuser_dsl.planning.segmenter import Part

STREAMS = 4  # that the chunks of a loop take in turn


def program(
    declarations: Declarations,
    problem: Problem,
    variant: Varying,
    copied: Collection[int] = (),
    streams: int = STREAMS,
) -> host.HostProgram:
    """`problem` has the sizes of the whole tensors, and the layouts of this process's shards."""
    graph = Graph(Propagation(problem, declarations.shardings(problem)))
    draft = local_math(graph, communication.rank())
    numbers = {
        a: b
        for a, b in zip(problem.math.inputs, draft.inputs, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    }
    local = replace(
        problem, math=draft.math(), layouts={numbers[n]: x for n, x in problem.layouts.items()}
    )
    planned = _StepPlanner(local, draft, variant, streams, [numbers[n] for n in copied]).program()
    return replace(planned, processes=declarations.processes)


class _StepPlanner(Planner):
    def __init__(
        self,
        problem: Problem,
        draft: Draft,
        variant: Varying,
        streams: int,
        copied: Collection[int] = (),
        arguments: Sequence[host.Value] | None = None,
    ) -> None:
        super().__init__(problem, None, variant, copied, arguments)
        self._draft, self._streams = draft, streams
        self._pending: dict[int, host.Work] = {}  # by the stage that began each

    def _donations(self, flow: Dataflow, parts: Sequence[Part]) -> Mapping[Ref, Ref]:
        return {}  # a collective may be reading a tensor long after it began

    def _library(self, ref: Ref, call: LibraryCall, part: Part) -> Statements:
        """Communication begins as soon as it can, and is waited for when its result is needed."""
        first = call.operands[0] if call.operands else None
        if step := self._draft.steps.get(ref.stage):
            if isinstance(step.action, Loop):
                yield from self._loop(step.action, step)
            else:
                work = self._pending[ref.stage] = host.Work(self._math.stages[ref.stage].name)
                yield from self._communicate(work, step.action, step)
        elif isinstance(first, Ref) and first.stage in self._draft.steps:
            if first.stage in self._pending:
                yield host.Wait(self._pending.pop(first.stage))
        else:
            yield from super()._library(ref, call, part)

    def _finish(self) -> Statements:
        yield from map(host.Wait, self._pending.values())
        yield from super()._finish()

    def _returned(self) -> tuple[host.Tensor, ...]:
        return tuple(self._places[ref].tensor for ref in self._draft.outputs)

    def _communicate(
        self, work: host.Work, action: Collective | Messages, step: Step
    ) -> Statements:
        source = self._places[step.operands[0]] if step.operands else None
        given, result = source.tensor if source else None, None
        for ref in step.results:
            allocation = self._allocate(ref, self._packed_strides(ref))
            result = allocation.tensor
            # Nothing else reads a partial result, so it is reduced where it lies.
            in_place = isinstance(action, Collective) and action.kind in ("allreduce", "reduce")
            if in_place and source and source.layout == self._places[ref].layout:
                yield host.View(result, source.tensor, allocation.strides, 0)
                given = result
            else:
                yield allocation
        if isinstance(action, Collective):
            yield host.Collective(
                work, action.kind, action.team, result, given, action.root, action.reducer
            )
        else:
            ends = ("send", given, action.receiver), ("receive", result, action.sender)
            messages = (
                host.Message(kind, x, peer) for kind, x, peer in ends if x and peer is not None
            )
            yield host.Exchange(work, tuple(messages), action.team)

    def _loop(self, loop: Loop, step: Step) -> Statements:
        """Each chunk goes on a stream of the pool, after what is on the caller's so far."""
        for ref in step.results:
            yield self._allocate(ref, self._packed_strides(ref))
        caller, used = host.SavedStream("caller"), min(loop.count, self._streams)
        turn = host.PooledStream(loop.index % used if used < loop.count else loop.index)
        body = (host.SetStream(turn), host.Synchronize(caller), *self._chunk(loop, step))
        yield host.GetStream(caller)
        yield host.For(loop.index, loop.count, body)
        yield host.SetStream(caller)
        each = host.Scalar("stream", DataType.Int)
        yield host.For(each, used, (host.Synchronize(host.PooledStream(each)),))

    def _chunk(self, loop: Loop, step: Step) -> Statements:
        math, operands = loop.body.math(), iter(zip(step.operands, loop.picks, strict=True))
        arguments: list[host.Value] = []
        found: dict[int, Layout] = {}
        for given in math.inputs:
            if isinstance(given, ScalarInput):
                arguments.append(self._scalars.get(given.value, loop.index))
                continue
            ref, pick = next(operands)
            tensor, found[given] = self._places[ref].tensor, self._places[ref].layout
            if pick is not None:
                chunk = host.Tensor(math.stages[given].name, tensor.dtype, tensor.shape[1:])
                yield host.Select(chunk, tensor, pick)
                tensor, found[given] = chunk, _of_any_chunk(found[given], tensor.dtype)
            arguments.append(tensor)
        problem = replace(self._problem, math=math, layouts=found)
        planner = _StepPlanner(problem, loop.body, self._variant, self._streams, (), arguments)
        planned = planner.program()
        body = list(planned.body[:-1])
        for tensor, ref, stack, slot in zip(
            planned.results, loop.body.outputs, step.results, loop.slots, strict=True
        ):
            place = self._places[stack]
            layout = _of_any_chunk(place.layout, tensor.dtype)
            is_unread = not math.consumers[ref.stage]
            fits = layout == planner._places[ref].layout
            is_only = planned.results.count(tensor) == 1 and slot.condition is None
            select = host.Select(tensor, place.tensor, slot.place)
            if not (is_only and _redirect(body, select, fits, is_unread)):
                select = replace(select, tensor=replace(tensor, name=f"{tensor}.slot"))
                store = (select, host.Copy(select.tensor, tensor))
                body += store if slot.condition is None else [host.If(slot.condition, store)]
        yield from body


def _of_any_chunk(stack: Layout, dtype: DataType) -> Layout:
    return Layout(stack.strides[1:], gcd(stack.alignment, stack.strides[0] * dtype.itemsize))


def _redirect(body: list[host.Statement], slot: host.Select, fits: bool, is_unread: bool) -> bool:
    """Has a tensor made in its slot, if it `fits` there as planned or no plan depends on that."""
    for place, made in enumerate(body):
        if isinstance(made, host.Allocate) and made.tensor is slot.tensor and fits:
            body[place] = slot
            return True
        if isinstance(made, host.Call) and made.tensor is slot.tensor and _is_flat_product(made):
            if not (fits or (is_unread and len(made.tensor.shape) == 2)):
                return False
            body[place : place + 1] = [slot, replace(made, strides=None)]
            return True
    return False


def _is_flat_product(call: host.Call) -> bool:
    ranks = [len(x.shape) for x in call.operands[:2] if isinstance(x, host.Tensor)]
    return call.call.name in PRODUCTS and ranks[0] >= 2 and ranks[1] == 2
