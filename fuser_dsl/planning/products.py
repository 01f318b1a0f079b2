"""Which kernels might take a product back from the library, and what they would then be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import groupby

from fuser_dsl.analysis.products import is_product
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning import views
from fuser_dsl.planning.dataflow import Dataflow
from fuser_dsl.planning.groups import Group, Partition
from fuser_dsl.planning.segments import between, wanted

_MOST_KERNELS = 6  # after a product, that are offered with it


class Neighbourhoods:
    """`bases` gives the tensor behind each one that is only a view of it."""

    def __init__(self, partition: Partition, flow: Dataflow, bases: Mapping[Ref, Ref]) -> None:
        self._partition, self._math, self._views = partition, flow.math, bases
        self._wanted = set(wanted(flow.math))
        self._elements = flow.problem.elements

    def is_product(self, group: Group) -> bool:
        return group.sealed and is_product(self._math.stages[min(group.outputs).stage])

    def around(self, product: Group) -> Iterator[set[Group]]:
        """Sets of groups that could be one kernel with it, the largest first, and it alone last."""
        seen = []
        for core in self._cores(product):
            makers = _kernels(
                map(self._partition.maker.get, self._sources(filter(self.is_product, core)))
            )
            copiers = {x for x in makers - core if self._only_moves(x) and self._serves(x, core)}
            own = _kernels(map(self._partition.maker.get, self._sources([product])))
            for before in (own | copiers, copiers, set()):
                chosen = core | before
                chosen |= {x for x in self._producers(chosen) if self._is_view_for(x, chosen)}
                hull = self._partition.hull(chosen)
                if hull not in seen and not any(group.sealed for group in hull - chosen):
                    seen.append(hull)
                    yield hull

    def _cores(self, product: Group) -> Iterator[set[Group]]:
        """With the products that its readers feed, with those readers alone, and without them."""
        readers, sources = self._readers({product}), self._sources([product])
        later = self._onward(_kernels(readers))
        if following := set(filter(self.is_product, self._readers({product, *later}))):
            chain = {product, *later, *following, *filter(self.is_product, self._producers(later))}
            yield chain | _kernels(self._readers(following))
            yield chain
            yield chain - {x for x in later if not self._reads_as_many(x, product)}
        for after in (later, _kernels(readers)):
            feeding = filter(self.is_product, self._producers(after))
            yield {product, *after, *(x for x in feeding if self._sources([x]) & sources)}
            yield {product, *after}
        yield {product}

    def merged(self, groups: Set[Group]) -> Group:
        """It stores nothing just because the library would have needed it, and reads no view."""
        made = {ref for group in groups for ref in group.outputs}
        kept = frozenset(ref for ref in made if self._is_needed(ref, groups))
        return Group(kept, frozenset(between(self._math, kept, self._sources(groups) - made)[1]))

    def without_bystanders(self, whole: Group) -> tuple[Group, list[Group]]:
        """The rest of it, and a kernel for each tensor that it stores only in passing.

        Those are smaller than a product, and do not come of it, but were made by a kernel after
        it: a mask that other layers need too, or a bias that is saved for the backward pass.
        """
        stages = between(self._math, whole.outputs, whole.reads)[0]
        products = [n for n in stages if is_product(self._math.stages[n])]
        after, largest = (
            self._math.downstream(products),
            max(map(self._elements, products), default=0),
        )
        aside = {
            ref
            for ref in whole.outputs
            if ref.stage not in after
            and self._elements(ref.stage) < largest
            and any(x.stage in after for x in self._partition.maker[ref].outputs)
        }

        def making(outputs: frozenset[Ref]) -> Group:
            given = whole.reads | aside - outputs
            return Group(outputs, frozenset(between(self._math, outputs, given)[1]))

        results = groupby(sorted(aside), key=lambda ref: ref.stage)
        return making(whole.outputs - aside), [making(frozenset(refs)) for _, refs in results]

    def divided(self, whole: Group, is_taken: Callable[[Group], bool]) -> list[Group]:
        """Kernels that between them make its outputs, each repeating what it needs; or none.

        That is for outputs which are all sums, as the gradients of attention are. One that is no
        product goes into a kernel with a product.
        """

        def making(outputs: frozenset[Ref]) -> Group:
            return Group(outputs, frozenset(between(self._math, outputs, whole.reads)[1]))

        def is_beside(ref: Ref) -> bool:
            return not is_product(self._math.stages[ref.stage])

        stages = {ref.stage for ref in whole.outputs}
        needs = (between(self._math, [ref], whole.reads)[0] for ref in whole.outputs)
        if any(len(stages.intersection(each)) > 1 for each in needs) or len(stages) < 2:
            return []
        kernels: list[Group] = []
        for ref in sorted(sorted(whole.outputs), key=is_beside):
            alone = making(frozenset([ref]))
            if not (self._math.stages[ref.stage].reduction if is_beside(ref) else is_taken(alone)):
                return []
            pairs = ((n, making(kernel.outputs | {ref})) for n, kernel in enumerate(kernels))
            place, kernel = next((x for x in pairs if is_taken(x[1])), (len(kernels), alone))
            if kernel is alone and is_beside(ref):
                return []
            kernels[place : place + 1] = [kernel]
        return kernels

    def _onward(self, kernels: set[Group]) -> set[Group]:
        more = kernels | _kernels(x for group in kernels for x in self._partition.consumers(group))
        return self._onward(more) if len(kernels) < len(more) <= _MOST_KERNELS else kernels

    def _readers(self, groups: Iterable[Group]) -> set[Group]:
        """Also those that read through a view."""
        direct = {reader for group in groups for reader in self._partition.consumers(group)}
        seen = {group for group in direct if group.sealed and min(group.outputs) in self._views}
        return direct - seen | (self._readers(seen) if seen else set())

    def _reads_as_many(self, kernel: Group, product: Group) -> bool:
        """Whether it reads a tensor of the product's size, and not just sums of that."""
        most = max(self._elements(ref.stage) for ref in kernel.reads)
        return most >= self._elements(min(product.outputs).stage)

    def _serves(self, kernel: Group, groups: Set[Group]) -> bool:
        return self._readers([kernel]) <= groups and self._wanted.isdisjoint(kernel.outputs)

    def _only_moves(self, kernel: Group) -> bool:
        stages = between(self._math, kernel.outputs, kernel.reads)[0]
        return all(views.moved(self._math.stages[number]) for number in stages)

    def _producers(self, groups: Iterable[Group]) -> set[Group]:
        return {producer for group in groups for producer in self._partition.producers(group)}

    def _sources(self, groups: Iterable[Group]) -> set[Ref]:
        return {self._views.get(ref, ref) for group in groups for ref in group.reads}

    def _is_needed(self, ref: Ref, groups: Set[Group]) -> bool:
        return ref in self._wanted or not set(self._partition.readers(ref)) <= groups

    def _is_view_for(self, group: Group, groups: Set[Group]) -> bool:
        ref = min(group.outputs)
        return group.sealed and ref in self._views and not self._is_needed(ref, groups)


def _kernels(groups: Iterable[Group | None]) -> set[Group]:
    return {group for group in groups if group and not group.sealed}
