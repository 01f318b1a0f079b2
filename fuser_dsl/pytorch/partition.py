"""Cuts a graph into regions, each to become one fusion, and the ops between them.

Views belong to no region. Whoever needs one makes it from its source: a fusion as an index
expression, PyTorch for free.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from torch.fx import Graph, Node

from fuser_dsl.pytorch import chores, in_place, nodes, products, table
from fuser_dsl.pytorch.products import elements

_COSTLY = ("cos", "erf", "exp", "log", "sigmoid", "sin", "tan", "tanh")
_COPIES = ("clone", "index", "index_select")
_REUSE = 8


@dataclass(eq=False)
class Group:
    """A region, or one node that PyTorch runs. Sets of nodes are bit masks of their positions."""

    nodes: list[Node]
    ours: bool
    members: int
    ancestors: int = 0
    dependants: set[Node] = field(default_factory=set)  # the nodes outside it that need one inside
    is_batch: bool = False  # of chores


class Partition:
    """Grows regions from producer to consumer, for as long as the groups can run in some order."""

    def __init__(self, graph: Graph, left: Mapping[Node, str] | None = None) -> None:
        self.left = dict(left or {})  # the products that stay plain calls, each with the reason
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self._ours = {node for node in graph.nodes if table.covers(node)}
        self._needs: dict[Node, list[Node]] = {}
        self._readers: dict[Node, list[Node]] = {}  # of each piece of memory
        self._reduced: set[Node] = set()  # comes from a reduction in its region
        self._costly: set[Node] = set()  # comes from a transcendental function, and no reduction
        self._groups: dict[Group, None] = {}
        self.group_of: dict[Node, Group] = {}
        for node in graph.nodes:
            if node.op == "call_function" and not self.is_free(node):
                self._place(node)
        self._join_siblings()
        for node in filter(products.is_product, graph.nodes):
            if not (self.group_of[node].ours or node in (left or ())):
                self._offer(node)
        for first, *others in chores.batches(graph, list(self._groups)):
            for group in others:
                self._join(self.group_of[first.nodes[0]], group)
            self.group_of[first.nodes[0]].is_batch = True
        for group in self._groups:
            group.nodes.sort(key=self.position.__getitem__)

    @cached_property
    def calls_library(self) -> bool:
        return not all(group.ours for group in self._groups)

    @property
    def with_products(self) -> list[Group]:
        return [x for x in self._groups if x.ours and any(map(products.is_product, x.nodes))]

    def is_free(self, node: Node) -> bool:
        """Whether it does no work, and is made again wherever it is needed."""
        if nodes.is_view(node):
            return node in self._ours
        return node.op == "call_function" and nodes.is_size(node)

    def source(self, node: Node) -> Node:
        """What a chain of free views starts from."""
        while nodes.is_view(node) and node in self._ours:
            node = nodes.operand(node)
        return node

    def in_order(self) -> Iterator[Group]:
        """Each group where its last node was, or sooner if another needs it."""
        done: set[Group] = set()

        def visit(group: Group) -> Iterator[Group]:
            if group not in done:
                done.add(group)
                for node in group.nodes:
                    for need in self._needs[node]:
                        yield from visit(self.group_of[need])
                yield group

        for node, group in self.group_of.items():
            if node is group.nodes[-1]:
                yield from visit(group)

    def _place(self, node: Node) -> None:
        producers = [p for p in map(self.source, node.all_input_nodes) if p in self.group_of]
        needs = self._needs[node] = list(producers)
        for written in nodes.written_by(node):
            needs += self._readers.get(nodes.storage(written), [])
        for read in node.all_input_nodes:
            self._readers.setdefault(nodes.storage(read), []).append(node)

        group = self.group_of[node] = Group([node], node in self._ours, 1 << self.position[node])
        self._groups[group] = None
        for need in needs:
            group.ancestors |= self.group_of[need].ancestors | self.group_of[need].members
            self.group_of[need].dependants.add(node)
        if group.ours:
            joined = [p for p in producers if p in self._ours and not self._is_table_for(p, node)]
            self._classify(node, joined)
            for producer in sorted(joined, key=self.position.__getitem__, reverse=True):
                self._join(self.group_of[producer], self.group_of[node])

    def _classify(self, node: Node, producers: list[Node]) -> None:
        shrinks = any(elements(x) > elements(node) for x in node.all_input_nodes)
        if shrinks or not self._reduced.isdisjoint(producers):
            self._reduced.add(node)
        elif nodes.op_name(node) in _COSTLY or not self._costly.isdisjoint(producers):
            self._costly.add(node)

    def _is_table_for(self, producer: Node, consumer: Node) -> bool:
        """Whether storing it beats computing it again at each use, as for rotary embeddings."""
        is_whole = nodes.op_name(consumer) not in in_place.UPDATES  # or it writes only a part
        is_reused = is_whole and elements(consumer) >= _REUSE * elements(producer)
        is_costly = producer in self._costly and nodes.REMADE not in producer.meta
        return nodes.STORED in producer.meta or (is_costly and is_reused)

    def _join_siblings(self) -> None:
        """Regions that read one tensor read it together, if no library call keeps them apart.

        It is enough that they wait for the same, or that the same is the first to wait for them.
        """
        calls = [group for group in self._groups if not group.ours]
        library = sum(group.members for group in calls)

        def before(group: Group) -> object:
            return group.ancestors & library

        def after(group: Group) -> object:
            return next((call for call in calls if call.ancestors & group.members), group)

        families = list(self._readers.values()) if library else [list(self.group_of)]
        for moment, family in product((before, after), families):
            eldest: dict[object, Node] = {}
            for node in family if len({self.group_of[x] for x in family}) > 1 else ():
                group = self.group_of[node]
                if group.ours and not (library and chores.is_counter(group)):
                    when = moment(group), nodes.tensors(node)[0].device
                    self._join(self.group_of[eldest.setdefault(when, node)], group)

    def _offer(self, product: Node) -> None:
        readers = sorted(self.group_of[product].dependants, key=self.position.__getitem__)
        after = next((self.group_of[x] for x in readers if x in self._ours), None)
        if after and (chain := self._chain(product, after)):
            copiers = (x for node in chain for x in self._copiers(node))
            self._take(chain, [after, *copiers, *self._epilogues(chain, after)])
            return
        rows = self.source(product.all_input_nodes[-2:][0])
        before = self.group_of[rows] if rows in self._ours and rows in self.group_of else None
        if reason := products.why_left(product, *(x.nodes if x else () for x in (after, before))):
            self.left[product] = reason
        else:
            self._take([product], [after, before if products.has_one_row(product) else None])

    def _chain(self, product: Node, region: Group) -> list[Node]:
        """The products on either side of a region, if nothing else needs what lies between."""

        def large(node: Node) -> bool:
            return elements(node) == elements(product)

        feeding = (x for node in region.nodes for x in self._needs[node])
        inner = [x for x in dict.fromkeys(feeding) if products.is_product(x) and large(x)]
        held = [x for x in (*inner, *region.nodes) if large(x)]
        outer = dict.fromkeys(
            x for node in held for x in self._users(node) if x not in region.nodes
        )
        is_chain = outer and all(map(products.is_product, outer)) and products.joins_chain(product)
        return [*inner, *outer] if is_chain else []

    def _users(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            if not self.is_free(user):
                yield user
            elif nodes.is_view(user):
                yield from self._users(user)

    def _copiers(self, product: Node) -> Iterator[Group]:
        """The regions that only gather its factors, or lay them out as the library wants them."""
        for maker in (self.group_of[x] for x in self._needs[product] if x in self._ours):
            if all(nodes.op_name(node) in _COPIES for node in maker.nodes):
                yield maker

    def _epilogues(self, chain: list[Node], region: Group) -> Iterator[Group]:
        """The regions that combine its result with statistics from the region before it.

        If it has one result, also a region that reads that alone, to gate it or to lay it out.
        """
        readers = list(self._users(chain[-1]))
        is_single = region.dependants.isdisjoint(chain[:-1])
        for reader in filter(self._ours.__contains__, readers):
            group, needs = self.group_of[reader], self._needs[reader]
            is_alone = {*readers} <= {*group.nodes} and self._reduced.isdisjoint(group.nodes)
            normalises = any(
                self.group_of[x] is region and nodes.STORED not in x.meta for x in needs
            )
            if normalises or (is_single and is_alone):
                yield group

    def _take(self, taken: list[Node], regions: list[Group | None]) -> None:
        for node in taken:
            self.group_of[node].ours = True
            self.left.pop(node, None)
        members = [*(region.nodes[0] for region in regions[:1] if region), *taken]
        members += (region.nodes[0] for region in regions[1:] if region)
        for node in members[1:]:
            self._join(self.group_of[members[0]], self.group_of[node])

    def _join(self, a: Group, b: Group) -> None:
        """Makes two regions one, unless a path between them leads through a third group."""
        if a is b or not (a.ours and b.ours):
            return
        members = a.members | b.members
        ancestors = (a.ancestors | b.ancestors) & ~members
        later = self._after(a, b)
        if any(group.members & ancestors for group in later):
            return
        for group in later:
            group.ancestors |= members | ancestors
        if len(a.nodes) < len(b.nodes):
            a, b = b, a
        a.nodes += b.nodes
        a.members, a.ancestors = members, ancestors
        self.group_of.update(dict.fromkeys(b.nodes, a))
        a.dependants = {x for x in a.dependants | b.dependants if self.group_of[x] is not a}
        del self._groups[b]

    def _after(self, *groups: Group) -> set[Group]:
        """The other groups that wait for any of these."""
        found, pending = set(groups), list(groups)
        while pending:
            reached = {self.group_of[node] for node in pending.pop().dependants} - found
            found |= reached
            pending += reached
        return found.difference(groups)
