"""Cuts a fusion into kernels that schedulers accept, sending few bytes through memory.

The whole graph is tried first, or each of its `sections` if it is deep. Failing that:

1. Stages fall into *atoms*, without asking anyone: each joins its readers, if they are all in one
   atom. Cheap stages belong to none, and are made again by whoever reads them.
2. Groups merge across the largest tensors first. A part may be refused and yet the whole accepted,
   so a tensor's maker is offered with all its readers before it is offered with each, and at last
   everything that is connected is offered at once.
3. A tensor that is still stored is computed again instead, where that reads less.
4. Each of the library's products is offered together with the kernels around it.

Of equal merges the smallest goes first, so a stage is shown to the schedulers O(log n) times.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from fuser_dsl import settings
from fuser_dsl.analysis.siblings import kind_of
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.math import LibraryCall
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning import registry, siblings
from fuser_dsl.planning.choice import why_slower
from fuser_dsl.planning.dataflow import BOUNDARIES, Dataflow
from fuser_dsl.planning.groups import Group, Partition
from fuser_dsl.planning.host import Cut
from fuser_dsl.planning.products import Neighbourhoods
from fuser_dsl.planning.registry import Scheduler
from fuser_dsl.planning.retractions import Retractions
from fuser_dsl.planning.sections import Sections
from fuser_dsl.planning.segments import Extractor, Segment, between, operands, tensor_name

MAX_OPERANDS = 400  # of one kernel: with its scratch they must fit CUDA's 4 KB of parameters
MAX_SIBLING_OPERANDS = 1500  # a table of them may fill the 32 KB that CUDA 13 allows
SIBLINGS = "siblings"  # the scheduler that is asked last, and only once nothing more will merge
_MAX_RECOMPUTED = 24  # stages in one kernel, or arithmetic would cost more than memory did
_MAX_BETWEEN = 8  # kernels that a merge may take in only because they lie on the way
_HUB_READS = 32  # from which each question about a group costs too much to be asked many times
_PIECES = 8  # that a refused atom is broken into


@dataclass(frozen=True)
class Verdict:
    """What the schedulers said of a group. One whose outputs are all empty needs none of them."""

    refusal: str | None
    segment: Segment | None = None
    problem: Problem | None = None
    scheduler: Scheduler | None = None


class Part(NamedTuple):
    """A kernel, a view or a library call, and the cuts just before it."""

    group: Group
    verdict: Verdict | None  # None: the group is sealed
    cuts: tuple[Cut, ...] = ()
    reason: str = ""  # why the library keeps a product


class Segmenter:
    def __init__(self, problem: Problem) -> None:
        self.flow, self.extractor = Dataflow(problem), Extractor(problem)
        self._math, self._sections = problem.math, Sections(self.flow)
        self._verdicts: dict[Group, Verdict] = {}
        self._retractions = Retractions(problem.math)
        self._refused: set[tuple[Group, str]] = set()
        self._left: dict[Group, str] = {}  # the library's products, each with the reason
        self._stored: dict[Ref, str] = {}  # products that a larger kernel would not have stored
        self._stretched: set[Ref] = set()  # tensors whose every element is read many times
        self._parts: list[Part] | None = None  # until something is retracted

    def parts(self) -> list[Part]:
        """In an order in which they can run."""
        if self._parts is None:
            self._parts = self._segmented()
        return self._parts

    def _segmented(self) -> list[Part]:
        if (
            not self.flow.calls
            and not self._sections.reasons
            and (parts := self._uncut()) is not None
        ):
            return parts
        self._views = self.flow.views(relabelling=True)
        self._required = self.flow.required | set(self._views.values())
        self._start_from_atoms()
        while self._merge_by_traffic() or self._merge_connected():
            pass
        self._recompute()
        while self._merge_by_traffic():
            pass
        self._merge_siblings()
        self._take_products()
        return [self._part(group) for group in self._partition.running_order(self.flow.donors)]

    @cached_property
    def kernels(self) -> list[Problem]:
        """Those of its parts, before anything is retracted."""
        return [x.verdict.problem for x in self.parts() if x.verdict and x.verdict.problem]

    def verdict(self, group: Group) -> Verdict:
        if group not in self._verdicts:
            self._verdicts[group] = self._ask(group)
        return self._verdicts[group]

    def retract(self, group: Group, scheduler: Scheduler, error: ScheduleError) -> None:
        """Counts as a refusal what only scheduling or lowering the group has revealed."""
        self._retractions.add(group, scheduler.name, str(error).partition("\n")[0])
        self._parts = None
        for known, verdict in list(self._verdicts.items()):
            if verdict.scheduler and self._retractions.reason(known, verdict.scheduler.name):
                del self._verdicts[known]

    def _ask(self, group: Group, as_siblings: bool = False) -> Verdict:
        if not any(map(self.flow.bytes, group.outputs)):
            return Verdict(None)
        most = MAX_SIBLING_OPERANDS if as_siblings else MAX_OPERANDS
        if len(group.outputs) + len(group.reads) > most:
            return Verdict(f"one kernel takes at most {most} tensors")
        segment = self.extractor.segment(group.outputs, group.reads, self.flow.orders)
        for number, stage in segment.math.stages.items():
            if stage.op in BOUNDARIES and segment.math.consumers[number]:
                return Verdict(BOUNDARIES[stage.op].format(stage.name), segment)
        if reason := self._early_write(group, segment):
            return Verdict(reason, segment)
        problem = segment.problem(self.flow.layout, self.flow.problem.target)
        reasons, calls = [], any(stage.library for stage in segment.math.stages.values())
        for scheduler in registry.schedulers().values():
            is_asked = isinstance(scheduler, registry.Rival) or not calls
            if (scheduler.name == SIBLINGS) != as_siblings or not is_asked:
                continue
            reason = self._retractions.reason(group, scheduler.name)
            if (reason := reason or registry.refusal(scheduler, problem)) is None:
                return Verdict(None, segment, problem, scheduler)
            if calls or not isinstance(scheduler, registry.Rival):
                reasons.append(f"{scheduler.name}: {reason.removesuffix('.')}")
        return Verdict("; ".join(reasons) or "no scheduler is installed", segment)

    def _are_siblings(self, group: Group) -> bool:
        """Whether its independent parts can share a launch. If so, that becomes its verdict."""
        if (verdict := self._ask(group, as_siblings=True)).refusal is None:
            self._verdicts[group] = verdict
        return verdict.refusal is None

    def _merge_siblings(self) -> None:
        for groups in siblings.candidates(
            self._partition, self.flow, lambda x: self.verdict(x).problem
        ):
            size = max(len(group.outputs) + len(group.reads) for group in groups)
            for start in range(0, len(groups), step := max(1, MAX_SIBLING_OPERANDS // size)):
                chosen = set(groups[start : start + step])
                if len(chosen) > 1 and self._are_siblings(self._partition.union(chosen)):
                    self._partition.merge(chosen)

    def _take_products(self) -> None:
        partition = self._partition
        near = Neighbourhoods(partition, self.flow, self._views)
        for product in partition.in_order(filter(near.is_product, partition.positions)):
            if product in partition.positions:
                self._left[product] = self._offer(product, near)

    def _offer(self, product: Group, near: Neighbourhoods) -> str:
        """Makes it part of a kernel, or says why not: at best, why a possible one is too slow."""
        if (setting := settings.matmul()) == "library":
            return "FUSER_DSL_MATMUL is library"
        slower, refusals, ref = list[str](), list[str](), min(product.outputs)

        def is_taken(group: Group) -> bool:
            verdict = self.verdict(group)
            if not (isinstance(verdict.scheduler, registry.Rival) and verdict.problem):
                refusals.append(verdict.refusal or "it is empty")
                return False
            if reason := setting == "auto" and why_slower(verdict.problem, verdict.scheduler):
                slower.append(reason)
            return not reason

        def kernels_for(whole: Group) -> list[Group]:
            if is_taken(whole):
                return [whole]
            main, aside = near.without_bystanders(whole)
            if any(self.verdict(group).refusal for group in aside):
                return []
            found = [main] if aside and is_taken(main) else near.divided(main, is_taken)
            return found and [*aside, *found]

        for groups in near.around(product):
            if 0 < len(kernels := kernels_for(whole := near.merged(groups))) <= len(groups):
                self._partition.merge(groups, *kernels)
                return ""
            if ref not in whole.outputs and (reasons := slower or refusals):
                self._stored.setdefault(ref, f"no kernel holds it with its readers ({reasons[-1]})")
        return slower[0] if slower else self._stored.get(ref, refusals[-1])

    def _early_write(self, group: Group, segment: Segment) -> str | None:
        """An update can be in place only in a kernel that does not also read what it replaces."""
        for ref, own in zip(segment.outputs, segment.math.outputs, strict=True):
            donor, update = self.flow.donors.get(ref), segment.math.stages[own.stage].update
            if update and donor in group.reads:
                readers = segment.math.consumers[segment.stage_of(donor)]
                if set(readers) - {own.stage, update.base.value.stage}:
                    name = tensor_name(self._math, donor)
                    return f"{name} must be read before it is updated in place"
        return None

    def _uncut(self) -> list[Part] | None:
        """At most one kernel, and then the views."""
        flow = self.flow
        for relabelling in (False, True):
            viewed = flow.views(relabelling)
            stored = (*flow.required.difference(viewed), *viewed.values())
            outputs = frozenset(ref for ref in stored if not flow.is_given(ref.stage))
            whole = Group(outputs, frozenset(between(self._math, outputs, ())[1]))
            if self.verdict(whole).refusal is None:
                views = [
                    Part(Group(frozenset([ref]), frozenset([base]), sealed=True), None)
                    for ref, base in viewed.items()
                ]
                return [Part(whole, self.verdict(whole)), *views] if outputs else views
        return None

    def _start_from_atoms(self) -> None:
        """Breaks up the atoms that are refused, and then stores the cheap stages that they read."""
        anchors: set[int] = set()
        pinned: set[int] = set()
        while True:
            cheap = self.flow.cheap(self._required, pinned)
            atoms, settled = self._atoms(anchors, cheap), len(anchors) + len(pinned)
            self._partition = Partition(atoms, self._required)
            if self._sections.reasons:  # nobody is asked about the atoms of an accepted section
                self._merge_connected()
            for group, stages in atoms.items():
                merged = group not in self._partition.positions
                if merged or group.sealed or self.verdict(group).refusal is None:
                    continue
                stages = [number for number in stages if number not in self._math.bases]
                if len(stages) > 1:
                    anchors.update(stages[1 :: -(-len(stages) // _PIECES)])
                else:
                    producers = set(self._math.stages[stages[0]].producers)
                    pinned.update((producers & cheap.keys()) - self._math.bases.keys())
            if len(anchors) + len(pinned) == settled:
                return

    def _atoms(self, anchors: Set[int], cheap: dict[int, Ref | None]) -> dict[Group, list[int]]:
        """Each atom with the stages that it owns, last first. Producers come before consumers."""
        flow, required = self.flow, {ref.stage for ref in self._required}
        # A view that no reader makes anew is computed, since kernels read only packed tensors.
        viewed = {ref.stage: base for ref, base in self._views.items() if ref.stage in cheap}
        sealed = {*flow.calls, *viewed}
        owned: defaultdict[int, list[int]] = defaultdict(list)
        readers: defaultdict[Ref, set[int]] = defaultdict(set)
        reads: defaultdict[int, set[Ref]] = defaultdict(set)
        outputs: dict[int, list[Ref]] = {}
        for number, stage in reversed(flow.stages.items()):
            if stage.is_input or (number in cheap and number not in required):
                continue
            made = [Ref(number, k) for k in range(len(stage.dtypes))]
            apart = number in required or number in anchors or made[0] in self._stretched
            final = not stage.is_elementwise or stage.op in BOUNDARIES
            sections = {self._sections.of[n] for n in (number, *readers[made[0]])}
            alone = apart or final or len(readers[made[0]]) != 1 or len(sections) > 1
            if alone and number not in self._math.bases:
                head = number
                outputs[head] = [ref for ref in made if readers[ref] or ref in self._required]
            else:
                (head,) = readers[made[0]]
                reads[head].remove(made[0])
            owned[head].append(number)
            sources = [viewed[number]] if number in viewed else operands(stage)
            if number not in sealed:
                sources = [x for ref in sources if (x := cheap.get(ref.stage, ref))]
                domain, elements = flow.domain(number), flow.problem.elements
                self._stretched.update(x for x in sources if elements(x.stage) < domain)
            reads[head].update(sources)
            for source in sources:
                readers[source].add(head)
        return {
            Group(frozenset(outputs[head]), frozenset(reads[head]), head in sealed): owned[head]
            for head in sorted(owned)
        }

    def _objection(self, groups: Collection[Group], hull: Set[Group]) -> str | None:
        """Why `groups` cannot be one kernel, together with the rest of their hull."""
        for group in self._partition.in_order(hull):
            if call := self._call(group):
                return f"the library call {call.name} must run between them"
            if group.sealed:
                return f"the view {tensor_name(self._math, min(group.outputs))} lies between them"
        if len(sections := set(map(self._section, hull))) > 1:
            return self._sections.reasons[min(sections)]
        if len(hull) - len(groups) > _MAX_BETWEEN:
            return f"{len(hull) - len(groups)} other kernels must run between them"
        precedent = self._precedent(hull)
        if precedent in self._refused:
            return "no kernel can hold both sides, as was found for a tensor like this one"
        refusal = self.verdict(self._partition.union(hull)).refusal
        if refusal and precedent:
            self._refused.add(precedent)
        return refusal and f"no kernel can hold both sides ({refusal})"

    def _precedent(self, hull: Set[Group]) -> tuple[Group, str] | None:
        """A group that reads many tensors is offered with only one of their makers of each kind."""
        *others, hub = sorted(hull, key=lambda group: len(group.reads))
        if len(others) != 1 or len(hub.reads) < _HUB_READS:
            return None
        segment = self.verdict(others[0]).segment
        return (hub, kind_of(segment.math)) if segment else None

    def _section(self, group: Group) -> int:
        return self._sections.of[max(group.outputs).stage]

    def _try(self, groups: Collection[Group]) -> bool:
        if len(groups) < 2 or self._objection(groups, hull := self._partition.hull(groups)):
            return False
        self._partition.merge(hull)
        return True

    def _around(self, ref: Ref, with_maker: bool) -> list[Group]:
        """The kernels that read `ref`, after the one that makes it; none if there is no such."""
        readers = [group for group in self._partition.readers(ref) if not group.sealed]
        if not with_maker:
            return readers
        maker = self._partition.maker.get(ref)
        return [maker, *readers] if maker and not maker.sealed else []

    def _merge_by_traffic(self) -> bool:
        """Joining a maker to its readers saves a write and a read. Joining readers saves a read."""

        def entry(ref: Ref, with_maker: bool) -> tuple[int, bool, int, Ref, bool]:
            segments = (self.verdict(group).segment for group in self._around(ref, with_maker))
            size = sum(len(segment.math.stages) for segment in segments if segment)
            saved = self.flow.bytes(ref) * (1 + with_maker)
            return -saved, ref in self._stretched, size, ref, with_maker

        read = {ref for group in self._partition.positions for ref in group.reads}
        queue = sorted(entry(ref, with_maker) for ref in read for with_maker in (False, True))
        merged = False
        while queue:
            *_, ref, with_maker = popped = heapq.heappop(queue)
            if len(groups := self._around(ref, with_maker)) < 2:
                continue
            if (current := entry(ref, with_maker)) > popped:
                heapq.heappush(queue, current)
                continue
            pairs = [(groups[0], g) for g in groups[1:]] if with_maker else pairwise(groups)
            if self._try(groups) or any(map(self._try, pairs)):
                merged = True
                heapq.heappush(queue, entry(ref, with_maker))
        return merged

    def _merge_connected(self) -> bool:
        alive = self._partition.positions.keys()
        return sum(self._try(groups) for groups in list(self._connected()) if groups <= alive) > 0

    def _connected(self) -> Iterator[set[Group]]:
        """Kernels of one section that share tensors, with as many sealed groups before them."""
        partition = self._partition
        depths: dict[Group, int] = {}
        touching: defaultdict[tuple[Ref, int, int], list[Group]] = defaultdict(list)
        for group in partition.in_order(partition.positions):
            before = (depths[producer] + producer.sealed for producer in partition.producers(group))
            depths[group] = max(before, default=0)
            for ref in () if group.sealed else group.outputs | group.reads:
                touching[ref, depths[group], self._section(group)].append(group)
        while touching:
            (_, depth, section), pending = touching.popitem()
            component = set()
            while pending:
                if (group := pending.pop()) not in component:
                    component.add(group)
                    for ref in group.outputs | group.reads:
                        pending += touching.pop((ref, depth, section), ())
            yield component

    def _recompute(self) -> None:
        repeated: Counter[Group] = Counter()  # how many stages each kernel has taken on
        for ref in sorted(self._partition.maker.keys() - self._required - self._stretched):
            maker, readers = self._partition.maker[ref], self._partition.readers(ref)
            room = _MAX_RECOMPUTED - max(repeated[group] for group in readers)
            apart = any(self._section(group) != self._section(maker) for group in readers)
            if maker.sealed or apart or not (recipe := self._recipe(ref, maker, room)):
                continue
            sources, stages = recipe
            for old, new in self._without_storing(ref, sources).items():
                self._partition.replace(old, new)
                repeated[new] = repeated[old] + (stages if old in readers else 0)

    def _recipe(self, ref: Ref, maker: Group, room: int) -> tuple[set[Ref], int] | None:
        """The stored tensors and reductions that `ref` comes from, and in how many stages."""
        sources: set[Ref] = set()
        stored = (maker.reads | maker.outputs) - {ref}
        seen, pending = {ref}, [ref]
        while pending and len(seen) - len(sources) - len(pending) <= room:
            stage = self._math.stages[(current := pending.pop()).stage]
            if not stage.is_elementwise or current in stored:
                sources.add(current)
            else:
                pending += [x for x in operands(stage) if x not in seen]
                seen.update(pending)
        stages = len(seen) - len(sources)
        return None if stages > room or ref in sources else (sources, stages)

    def _without_storing(self, ref: Ref, sources: Set[Ref]) -> dict[Group, Group]:
        """What changes if its readers make `ref` from `sources`; nothing, unless that pays."""
        maker, readers = self._partition.maker[ref], self._partition.readers(ref)
        exported = sources - maker.reads - maker.outputs
        added = [*exported, *(x for group in readers for x in sources - group.reads)]
        if sum(map(self.flow.bytes, added)) >= self.flow.bytes(ref) * (1 + len(readers)):
            return {}
        outputs = maker.outputs - {ref} | exported
        changed = {group: Group(group.outputs, group.reads - {ref} | sources) for group in readers}
        changed[maker] = Group(outputs, frozenset(between(self._math, outputs, maker.reads)[1]))
        return {} if any(self.verdict(new).refusal for new in changed.values()) else changed

    def _part(self, group: Group) -> Part:
        cuts = tuple(self._cuts(group))
        if group.sealed:
            return Part(group, None, cuts, self._left.get(group, ""))
        verdict = self.verdict(group)
        if verdict.refusal:
            stage = self._math.stages[max(group.outputs).stage]
            raise ScheduleError(
                f"No scheduler accepts {stage.name} ({stage.op}), even alone ({verdict.refusal}). "
                f"Schedule the fusion by hand."
            )
        return Part(group, verdict, cuts)

    def _call(self, group: Group) -> LibraryCall | None:
        return self._math.stages[min(group.outputs).stage].library if group.sealed else None

    def _cuts(self, group: Group) -> Iterator[Cut]:
        partition, stages, call = self._partition, self._math.stages, self._call(group)
        if group.sealed and not call:
            return
        for ref in sorted(group.reads):
            maker = partition.maker.get(ref)
            if maker and maker.sealed and not stages[ref.stage].library:  # a view: look behind it
                maker = next(iter(partition.producers(maker)), None)
            if maker is None:
                continue
            if ref in self._stored and not maker.sealed:
                reason = self._stored[ref]
            elif earlier := self._call(maker):
                reason = f"it comes from the library call {earlier.name}"
            elif call:
                reason = f"the library call {call.name} reads it"
            else:
                reason = self._objection((maker, group), partition.hull((maker, group))) or ""
            yield Cut(tensor_name(self._math, ref), self.flow.bytes(ref), reason)
