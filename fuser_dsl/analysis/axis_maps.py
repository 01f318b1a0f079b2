"""How the axes of a producer and a consumer correspond.

`index_map` is trusted: it says exactly which element of the producer a read means, and so decides
legality and addresses. `to_producer` and `to_consumer` only propose loops, which are then checked.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import count, product

from fuser_dsl.analysis.domains import admits, disjoint, missing
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.ir.rewrite import Rewriter

Terms = tuple[Expr | None, ...]  # for each loop of some tensor, its counterpart in another

_COMPARED = 4  # reads of one producer, in each of two readers


def reads_of(consumer: Stage, producer: int) -> list[Expr]:
    return [read for read in consumer.reads if read.value.stage == producer]


@lru_cache(maxsize=4096)
def index_map(
    roots: tuple[Expr, ...], loops: tuple[Expr, ...], read: Expr, reader: tuple[Expr, ...]
) -> Rewriter:
    """Turns terms of a producer, with these `roots` and `loops`, into terms of a reader's axes.

    The value does not depend on a phantom, so any index in range is right. The reader passes the
    one that makes the producer's loops its own, if there is one.
    """
    given = dict(zip(roots, read.args[1:], strict=True))
    phantoms = [leaf for leaf in axes.leaves(*loops) if leaf.op == "phantom"]
    unknowns = {p: axes.phantom(-1 - p.value, axes.extent(p)) for p in phantoms}
    found: dict[Expr, Expr] = {}
    if phantoms:
        patterns = Rewriter(given | unknowns).each(loops)
        in_step = list(zip(patterns, reader, strict=False))
        for pattern, term in in_step + [(p, term) for p in patterns for term in reader]:
            attempt = dict(found)
            if _match(pattern, term, attempt):
                found = attempt
    return Rewriter(given | {p: found.get(unknown, index.ZERO) for p, unknown in unknowns.items()})


def _match(pattern: Expr, term: Expr, found: dict[Expr, Expr]) -> bool:
    """Unifies `pattern`, whose unknowns are phantoms with negative numbers, with `term`."""
    if pattern is term:
        return True
    if not (axes.is_axis(pattern) and axes.is_axis(term)):
        return False
    if axes.extent(pattern) is not axes.extent(term):
        return False
    if pattern.op == "phantom" and pattern.value < 0:
        return found.setdefault(pattern, term) is term
    if pattern.op == "join":
        halves = zip(pattern.args[:2], axes.split(term, *pattern.args[2:4]), strict=True)
        return all(_match(a, b, found) for a, b in halves)
    same_part = pattern.op == term.op in axes.PARTS and pattern.args[1:] == term.args[1:]
    return same_part and _match(pattern.args[0], term.args[0], found)


def same_loop(
    math: Math,
    producer: int,
    loops: tuple[Expr, ...],
    mine: int,
    consumer: int,
    reader: tuple[Expr, ...],
    theirs: int,
) -> bool:
    """Whether iteration i of `reader[theirs]` reads only what that of `loops[mine]` makes."""
    if mine >= len(loops) or theirs >= len(reader):
        return False
    loop, other = loops[mine], reader[theirs]
    if axes.extent(loop) is not axes.extent(other):
        return False
    if math.reduces(producer, loop) or math.stages[producer].update:
        return False
    return axes.extent(loop) is index.ONE or all(
        index_map(math.stages[producer].axes, loops, read, reader)(loop) is other
        for read in reads_of(math.stages[consumer], producer)
    )


def _pairs(math: Math, producer: int, consumer: int, loose: bool) -> list[tuple[Expr, Expr]]:
    """The producer's roots that every read indexes by one and the same axis, with that axis.

    `loose` also pairs axes that differ by a shift or in extent, as across a slice or a pad.
    """
    if math.stages[producer].update or producer in math.bases:
        return []  # an update's loops are not over its axes
    reads = reads_of(math.stages[consumer], producer)
    pairs = []
    for place, root in enumerate(math.stages[producer].axes, start=1):
        indices = {read.args[place] for read in reads}
        if loose:
            indices = set(map(_unshifted, indices))
        if len(indices) != 1 or not _is_structural(axis := indices.pop()):
            continue
        if axes.extent(axis) is axes.extent(root) or (loose and axis.op == "root"):
            pairs.append((root, axis))
    return pairs


def _unshifted(x: Expr) -> Expr:
    moving = [(atom, k) for atom, k in index.terms(x).items() if find("root", atom)]
    return moving[0][0] if len(moving) == 1 and moving[0][1] == 1 else x


def _is_structural(x: Expr) -> bool:
    return all(leaf.op == "root" for leaf in axes.leaves(x))


def to_producer(
    math: Math, producer: int, consumer: int, terms: Terms, loose: bool = False
) -> Terms:
    """The consumer's `terms` on the producer's axes. What it lacks of a term becomes a phantom."""
    known = {axis: root for root, axis in reversed(_pairs(math, producer, consumer, loose))}
    phantoms = _Phantoms()
    # A producer that sees one part of a split sees the whole, with a phantom for the other part.
    sources = axes.lineage(known)
    for part in sources:
        if part.op in axes.PARTS:
            known |= {p: phantoms(p) for p in axes.parts(part) if p not in sources}
    return _carry(math.stages[producer], terms, axes.solve(known), phantoms)


def to_consumer(
    math: Math, producer: int, consumer: int, terms: Terms, loose: bool = False
) -> Terms:
    """The producer's `terms` on the consumer's axes."""
    known = dict(_pairs(math, producer, consumer, loose))
    return _carry(math.stages[consumer], terms, known, _Phantoms())


def _across(math: Math, producer: int, reader: int, other: int, terms: Terms) -> Terms:
    """The `reader`'s terms on the axes of another, which reads `producer` at the same indices."""
    mine, theirs = (reads_of(math.stages[n], producer)[:_COMPARED] for n in (reader, other))
    for a, b in product(mine, theirs):
        known = dict(zip(find("root", *a.args[1:]), find("root", *b.args[1:]), strict=False))
        alike = all(axes.extent(x) is axes.extent(y) for x, y in known.items())
        if alike and Rewriter(known).each(a.args[1:]) == b.args[1:]:
            return _carry(math.stages[other], terms, known, _Phantoms())
    return (None,) * len(terms)


class _Phantoms(dict[Expr, Expr]):
    """One phantom for each axis that a tensor lacks."""

    def __call__(self, axis: Expr) -> Expr:
        return self.setdefault(axis, axes.phantom(len(self), axes.extent(axis)))


def _carry(stage: Stage, terms: Terms, known: Mapping[Expr, Expr], phantoms: _Phantoms) -> Terms:
    @cache
    def carry(term: Expr) -> Expr | None:
        if term in known:
            return known[term]
        sources = axes.children(term)
        carried = list(map(carry, sources))
        if not any(carried):
            return None
        return _refit(term, [c or phantoms(s) for c, s in zip(carried, sources, strict=True)])

    results = (term and carry(term) for term in terms)
    return tuple(term if term and admits(stage, term) else None for term in results)


def _refit(term: Expr, sources: Sequence[Expr]) -> Expr:
    """The same split or merge of other axes, whose extents may differ."""
    unchanged = list(map(axes.extent, sources)) == list(map(axes.extent, axes.children(term)))
    if term.op == "join":
        return axes.merge(sources[0], sources[1], axes.extent(term) if unchanged else None)
    outer, inner = axes.part_extents(term)
    if not unchanged:
        if outer is index.ceildiv(axes.extent(term.args[0]), inner):
            outer = index.ceildiv(axes.extent(sources[0]), inner)
        else:
            inner = index.ceildiv(axes.extent(sources[0]), outer)
    return axes.split(sources[0], outer, inner)[term.op == "inner"]


def refitted(term: Expr, old: Expr, new: Expr) -> Expr:
    """The same splits and merges, with `new` where `old` was."""
    done = {old: new}
    for axis in axes.lineage([term]):
        if axis is not old:
            sources = [done[source] for source in axes.children(axis)]
            done[axis] = _refit(axis, sources) if sources else axis
    return done[term]


def counterparts(math: Math, reference: int, terms: Iterable[Expr]) -> dict[int, Terms]:
    """The reference's `terms` in every stage that is connected to it."""
    found = _along_paths(math, reference, terms := tuple(terms))
    short = (n for n, there in found.items() if math.stages[n].producers[1:] and _shortfall(there))
    if any(missing(math.stages[n], [x for x in found[n] if x]) for n in short):
        for number, known in _pieced_together(math, reference).items():
            whole = _carry(math.stages[number], terms, known, _Phantoms())
            found[number] = min(found[number], whole, key=_shortfall)
    return found


def _pieced_together(math: Math, reference: int) -> dict[int, dict[Expr, Expr]]:
    """The reference's roots in the stages that no one path brings them all to.

    Two sums of f(a[i], b[j]) have their i in common through `a`, and their j through `b`.
    """
    roots = math.stages[reference].roots
    found, gained = _along_paths(math, reference, roots), set()
    edges = [(p, c) for c in math.stages if c in found for p in math.stages[c].producers]

    def offer(number: int, more: Terms) -> None:
        both = tuple(old or new for old, new in zip(found[number], more, strict=True))
        if both != found[number] and disjoint([x for x in both if x]):
            found[number] = both
            gained.add(number)

    for producer, consumer in edges:
        offer(consumer, to_consumer(math, producer, consumer, found[producer]))
    for number in found:
        offer(number, _unanchored(math.stages[reference], math.stages[number], found[number]))
    for producer, consumer in reversed(edges):
        if consumer in gained:
            offer(producer, to_producer(math, producer, consumer, found[consumer]))
    return {n: {root: x for root, x in zip(roots, found[n], strict=True) if x} for n in gained}


def _unanchored(reference: Stage, stage: Stage, known: Terms) -> Terms:
    """A sum of f(a[i], j) has its j in common with no tensor. Any axis as long will do for it."""

    def is_free(root: Expr, own: Stage) -> bool:
        return root in own.reduced and root not in find("root", *own.reads)

    spare = missing(stage, [x for x in known if x]) if stage.values else []
    return tuple(
        next(
            (
                x
                for x in spare
                if axes.extent(x) is axes.extent(root)
                and (is_free(root, reference) or is_free(x, stage))
            ),
            None,
        )
        for root in reference.roots
    )


def _along_paths(math: Math, reference: int, terms: Terms) -> dict[int, Terms]:
    """Each stage is reached by the path that loses least, to reductions and broadcasts."""
    found: dict[int, Terms] = {}
    ticket = count()
    queue: list[tuple[int, int, int, Terms]] = [(0, next(ticket), reference, terms)]
    while queue:
        _, _, number, here = heapq.heappop(queue)
        if number in found:
            continue
        found[number] = here
        producers = [p for p in math.stages[number].producers if p not in found]
        consumers = [c for c in math.consumers[number] if c not in found]
        onward = [(p, to_producer(math, p, number, here, loose=True)) for p in producers]
        onward += [(c, to_consumer(math, number, c, here, loose=True)) for c in consumers]
        for producer, there in onward[: len(producers)]:
            if _shortfall(there) > _shortfall(here):  # as through a slice that is then reshaped
                others = (c for c in math.consumers[producer] if c not in found)
                onward += [(c, _across(math, producer, number, c, here)) for c in others]
        for neighbour, there in onward:
            kept = sum(leaf.op == "root" for term in there if term for leaf in axes.leaves(term))
            heapq.heappush(queue, (_shortfall(there) * 1024 - kept, next(ticket), neighbour, there))
    return found


def _shortfall(terms: Terms) -> int:
    """How many are lost, wholly or in part."""
    return sum(term is None or bool(find("phantom", term)) for term in terms)
