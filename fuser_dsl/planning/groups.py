"""A fusion cut into groups of stages, kept free of cycles while the groups merge."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import NamedTuple

from fuser_dsl.ir.scalar import Ref


class Group(NamedTuple):
    """All the stages that it takes to make `outputs` from `reads`."""

    outputs: frozenset[Ref]
    reads: frozenset[Ref]
    sealed: bool = False  # a library call or a view: it is no kernel, and joins none


class Partition:
    """Groups that between them make every `required` tensor, in some order that could run."""

    def __init__(self, groups: Iterable[Group], required: Set[Ref]) -> None:
        self._required = required
        self.positions: dict[Group, int] = {}
        self.maker: dict[Ref, Group] = {}
        self._readers: defaultdict[Ref, set[Group]] = defaultdict(set)
        for position, group in enumerate(groups):
            self._add(group, position)

    def readers(self, ref: Ref) -> list[Group]:
        return self.in_order(self._readers[ref])

    def in_order(self, groups: Iterable[Group]) -> list[Group]:
        return sorted(groups, key=self.positions.__getitem__)

    def producers(self, group: Group) -> set[Group]:
        return {self.maker[ref] for ref in group.reads if ref in self.maker}

    def consumers(self, group: Group) -> set[Group]:
        return {reader for ref in group.outputs for reader in self._readers[ref]}

    def hull(self, groups: Collection[Group]) -> set[Group]:
        """`groups` and all that lie on a path between two of them, which must merge with them."""
        after = self._reach(groups, self.consumers)
        return self._reach(groups, lambda group: self.producers(group) & after)

    def union(self, groups: Set[Group]) -> Group:
        made = {ref for group in groups for ref in group.outputs}
        reads = frozenset(ref for group in groups for ref in group.reads if ref not in made)
        kept = (ref for ref in made if ref in self._required or not self._readers[ref] <= groups)
        return Group(frozenset(kept), reads)

    def merge(self, hull: Set[Group], *merged: Group) -> None:
        """The hull becomes its union, or else `merged`: no more groups than it has, in order.

        Only the groups that stand among the hull's are moved, to either side of it.
        """
        merged = merged or (self.union(hull),)
        before = self.in_order(self._reach(hull, self.producers) - hull)
        after = self.in_order(self._reach(hull, self.consumers) - hull)
        places = sorted(self.positions[group] for group in (*before, *hull, *after))
        for group in hull:
            self._remove(group)
        self.positions.update(zip(before, places, strict=False))
        self.positions.update(zip(reversed(after), reversed(places), strict=False))
        for group, place in zip(merged, places[len(before) :], strict=False):
            self._add(group, place)

    def replace(self, old: Group, new: Group) -> None:
        """`new` reads only what is made before `old`. If it makes nothing, it is dropped."""
        position = self.positions[old]
        self._remove(old)
        if new.outputs:
            self._add(new, position)

    def running_order(self, donors: Mapping[Ref, Ref]) -> list[Group]:
        """As the user wrote the stages, but that a tensor's readers precede what replaces it."""

        def entry(group: Group) -> tuple[Ref, bool, Ref, Group]:
            replaced = [donors[ref] for ref in group.outputs if ref in donors]
            before = [group, *(reader for ref in replaced for reader in self._readers[ref])]
            return max(max(x.outputs) for x in before), bool(replaced), max(group.outputs), group

        waiting = {group: len(self.producers(group)) for group in self.positions}
        ready = sorted(entry(group) for group, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[-1])
            for consumer in self.consumers(order[-1]):
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, entry(consumer))
        return order

    def _reach(self, start: Collection[Group], onward: Callable[[Group], Set[Group]]) -> set[Group]:
        """What `onward` leads to, without leaving the stretch of positions that `start` spans."""
        places = [self.positions[group] for group in start]
        stretch = range(min(places), max(places) + 1)
        found, pending = set(start), list(start)
        while pending:
            for group in onward(pending.pop()):
                if group not in found and self.positions[group] in stretch:
                    found.add(group)
                    pending.append(group)
        return found

    def _add(self, group: Group, position: int) -> None:
        self.positions[group] = position
        self.maker.update(dict.fromkeys(group.outputs, group))
        for ref in group.reads:
            self._readers[ref].add(group)

    def _remove(self, group: Group) -> None:
        del self.positions[group]
        for ref in group.outputs:
            del self.maker[ref]
        for ref in group.reads:
            self._readers[ref].remove(group)
