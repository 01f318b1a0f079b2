"""How dividing the work of a stage divides what it reads.

A division follows an index through splits and joins as far as it stays a whole digit of that index.
Any other use of a divided axis takes the index that it has in the whole tensor, and so needs all of
the axis that it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from fuser_dsl.analysis.products import PRODUCTS
from fuser_dsl.distributed.shardings import Division, Sharding
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import Expr, find, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import Rewriter, rebuild
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import ParallelType

Value = Callable[[Expr], int]
Coordinates = Mapping[ParallelType, Expr]  # which piece of each division is at hand


class _Followed(NamedTuple):
    term: Expr  # as it indexes a shard
    divisions: list[Division]  # of the term. Their axis means nothing.

    @property
    def pieces(self) -> int:
        return prod(division.count for division in self.divisions)


def _descend(term: Expr, division: Division, value: Value) -> Division | None:
    """The division of a root that would divide `term` so."""
    if term.op == "root":
        fits = value(axes.extent(term)) % (division.outer * division.count) == 0
        return division._replace(axis=term.value) if fits else None
    if term.op in axes.PARTS:
        outside = max(1, value(axes.part_extents(term)[0])) if term.op == "inner" else 1
        return _descend(term.args[0], division._replace(outer=division.outer * outside), value)
    if term.op == "join" and (found := _side(division, value(term.args[2]))):
        return _descend(term.args[found[0]], found[1], value)
    return None


def _side(division: Division, outer_extent: int) -> tuple[int, Division] | None:
    """Which of two digits holds the division, 0 or 1, and what it is of that digit."""
    if outer_extent % (division.outer * division.count) == 0:
        return 0, division
    if division.outer % outer_extent == 0:
        return 1, division._replace(outer=division.outer // outer_extent)
    return None


def in_whole(local: Expr, extent: Expr, division: Division, coordinate: Expr) -> Expr:
    """Where the element at `local` of one piece is, on an axis of that `extent`."""
    run = index.floordiv(extent, division.outer * division.count)
    skipped = index.mul(index.floordiv(local, run), division.count - 1) if division.outer > 1 else 0
    return index.add(local, index.mul(index.add(skipped, coordinate), run))


class Access:
    """One stage. In the sharding of its work, the axes that it reduces follow its own."""

    def __init__(self, problem: Problem, number: int) -> None:
        self._problem, self.stage = problem, problem.math.stages[number]
        self.roots, self.reads = self.stage.axes + self.stage.reduced, self.stage.reads
        self._divisible = set(range(len(self.roots)))
        if self.stage.scan:
            self._divisible -= {root.value for root in self.stage.scan.axes}
        if self.stage.update or number in problem.math.bases:
            self._divisible = set()
        if self.stage.library:
            self._describe_call()

    def admits(self, division: Division) -> bool:
        return division.axis in self._divisible

    def proposals(self, read: Expr, divisions: Iterable[Division]) -> list[Division]:
        """The divisions of the work under which `read` would find its operand divided so."""
        found = []
        for division in divisions:
            proposal = _descend(read.args[1 + division.axis], division, self._problem.value)
            if proposal and self.admits(proposal):
                demand = self.demand(read, Sharding(None, frozenset([proposal])))
                found += [proposal] * (division in demand.divisions)
        return found

    def demand(self, read: Expr, work: Sharding) -> Sharding:
        """The sharding that the operand must have."""
        followed = self._indices(read, work).items()
        divisions = (d._replace(axis=axis) for axis, found in followed for d in found.divisions)
        return Sharding(work.mesh, frozenset(divisions))

    def local(self, work: Sharding, at: Coordinates, operands: Mapping[Expr, Ref]) -> Stage:
        """The stage as one device or chunk computes it, given the shard for each of `reads`."""
        stage = self.stage
        roots = {root: self._local_root(root, work) for root in self.roots}
        own = tuple(roots[root] for root in stage.axes)
        if call := stage.library:
            shards = (operands[read] for read in self.reads)
            given = [next(shards) if isinstance(x, Ref) else x for x in call.operands]
            if any(at[kind] is not index.ZERO for kind in work.stored(len(own)).partial):
                given[2:] = [None] * len(given[2:])  # one device adds the bias
            return replace(stage, axes=own, library=replace(call, operands=tuple(given)))
        rewrite = Rewriter({root: self._global(root, work, at) for root in self.roots})
        for node in postorder(stage.expressions):
            if node.op == "read":
                followed = self._indices(node, work)
                indices = (
                    followed[axis].term if axis in followed else rewrite(x)
                    for axis, x in enumerate(node.args[1:])
                )
                condition = rewrite(node.args[0])
                rewrite.define(
                    node, scalar.read(operands[node], node.dtype, (*indices,), condition)
                )
            elif axes.children(node) and _is_divided(node, work):
                rewrite.define(node, axes.arithmetic(rebuild(node, rewrite.each(node.args))))
        return stage.evaluating(rewrite).over(lambda root: roots.get(root, root))

    def _local_root(self, root: Expr, work: Sharding) -> Expr:
        return axes.root(root.value, index.floordiv(axes.extent(root), work.pieces(root.value)))

    def _global(self, root: Expr, work: Sharding, at: Coordinates) -> Expr:
        place = self._local_root(root, work)
        for division in reversed(work.ordered):
            if division.axis == root.value:
                work = work.without(division.kind)
                extent = index.floordiv(axes.extent(root), work.pieces(root.value))
                place = in_whole(place, extent, work.local(division), at[division.kind])
        return place

    def _indices(self, read: Expr, work: Sharding) -> dict[int, _Followed]:
        """By axis, the indices of `read` that stay within one shard."""
        found: dict[int, _Followed] = {}
        taken: set[ParallelType] = set()
        shape = self._problem.shape(read.value.stage)
        for axis, term in enumerate(read.args[1:]):
            followed = _is_divided(term, work) and self._follow(term, shape[axis], work)
            if followed and taken.isdisjoint(kinds := {d.kind for d in followed.divisions}):
                found[axis] = followed
                taken |= kinds
        return found

    def _follow(self, term: Expr, extent: int, work: Sharding) -> _Followed | None:
        """`term` is used as an index that runs up to `extent`."""
        value = self._problem.value
        if not _is_divided(term, work):
            return None if find("read", term) else _Followed(term, [])
        if not axes.is_axis(term) or value(axes.extent(term)) != extent:
            return None
        if term.op == "root":
            divisions = [division for division in work.ordered if division.axis == term.value]
            return _Followed(self._local_root(term, work), divisions)
        sizes = term.args[2:4] if term.op == "join" else axes.part_extents(term)
        outer, inner = map(value, sizes)
        if term.op == "join":
            high, low = (
                self._follow(term.args[0], outer, work),
                self._follow(term.args[1], inner, work),
            )
            if not high or not low or outer * inner != extent:
                return None
            shifted = [d._replace(outer=d.outer * max(1, outer)) for d in low.divisions]
            pieces = high.pieces, low.pieces, high.pieces * low.pieces
            joined = axes.join(high.term, low.term, *map(index.floordiv, term.args[2:], pieces))
            return _Followed(joined, high.divisions + shifted)
        if not (whole := self._follow(term.args[0], outer * inner, work)):
            return None
        sides = _Followed(term, []), _Followed(term, [])
        for division in whole.divisions:
            if not (found := _side(division, outer)):
                return None
            sides[found[0]].divisions.append(found[1])
        parts = axes.split(whole.term, *map(index.floordiv, sizes, (x.pieces for x in sides)))
        side = axes.PARTS.index(term.op)
        return _Followed(parts[side], sides[side].divisions)

    def _describe_call(self) -> None:
        """Gives a library call the reads that it would have in index notation."""
        call, problem = self.stage.library, self._problem
        assert call is not None
        refs = [x for x in call.operands if isinstance(x, Ref)]
        operands = [problem.math.stages[ref.stage] for ref in refs]
        ranks = [len(operand.axes) for operand in operands]
        numbers = _signature(call.name, dict(call.options), len(self.roots), ranks)
        if call.name in PRODUCTS:
            self.roots += (axes.root(len(self.roots), operands[0].shape[-1]),)
        self._divisible = {n for of_operand in numbers for n in of_operand if n is not None}
        reads = []
        for ref, operand, of_operand in zip(refs, operands, numbers, strict=True):
            indices = [index.ZERO if n is None else self.roots[n] for n in of_operand]
            for axis, (n, size) in enumerate(
                zip(of_operand, problem.shape(ref.stage), strict=True)
            ):
                if n is not None and size != problem.value(axes.extent(self.roots[n])):
                    indices[axis] = index.ZERO
                    if call.name == "scatter":  # the others broadcast
                        self._divisible.discard(n)
            reads.append(scalar.read(ref, operand.dtypes[ref.component], tuple(indices)))
        self.reads = tuple(reads)


def _signature(
    name: str, options: Mapping[str, object], rank: int, ranks: Sequence[int]
) -> list[list[int | None]]:
    """The axis of the work that goes with each axis of each operand. A product's sum is last."""

    def batched(batches: int, operand: int, *last: int | None) -> list[int | None]:
        own = max(0, operand - len(last))
        return [*range(batches - own, batches), *last][-operand:] if operand else []

    if name == "matmul":
        batches = rank - sum(operand > 1 for operand in ranks)
        second = batched(batches, ranks[1], rank, rank - 1) if ranks[1] > 1 else [rank]
        return [batched(batches, ranks[0], batches, rank), [*second]]
    if name == "linear":
        first = batched(ranks[0] - 1, ranks[0], rank)
        return [
            first,
            batched(0, ranks[1], rank - 1, rank),
            *(batched(0, n, rank - 1) for n in ranks[2:]),
        ]
    if name == "sdpfa_fwd":
        return [batched(rank - 2, operand, None, None) for operand in ranks]
    free = range(rank) if "dim" in options else ()  # scans, sorts and scatters
    return [[a if a in free and a != options["dim"] else None for a in range(n)] for n in ranks]


def _is_divided(term: Expr, work: Sharding) -> bool:
    divided = {division.axis for division in work.divisions}
    return any(root.value in divided for root in find("root", term))
