"""Finds the siblings in some math: the parts that share nothing but inputs, and views of them.

Siblings that do the same are a *family*, and are scheduled and compiled once. So are those that
differ only in shape, if each takes all its elements alike: their tensors then count as flat.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import TRUE, Expr, postorder
from fuser_dsl.ir.math import Math, ScalarInput, Stage
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref

LENGTH = index.size(2**20)  # of the tensors of a flat family; no fusion has that many sizes


@dataclass(frozen=True)
class Sibling:
    stages: tuple[int, ...]  # which stage of the whole stands for each of its family's
    length: Expr | None = None  # its own LENGTH, if the family is flat


@dataclass(frozen=True, eq=False)
class Family:
    math: Math  # with all the scalar inputs of the whole
    members: tuple[Sibling, ...]

    @property
    def is_flat(self) -> bool:
        return self.members[0].length is not None


@lru_cache(maxsize=32)
def families(math: Math) -> tuple[Family, ...]:
    parts = [(stages, _lifted(math, stages)) for stages in _joined(math, [*_components(math)])]
    flat = [_flattened(part) for _, part in parts]
    alike = Counter(each[0].digest for each in flat if each)
    found: dict[str, tuple[Math, list[Sibling]]] = {}
    for (stages, part), each in zip(parts, flat, strict=True):
        own, length = each if each and alike[each[0].digest] > 1 else (part, None)
        found.setdefault(own.digest, (own, []))[1].append(Sibling(stages, length))
    return tuple(Family(own, tuple(members)) for own, members in found.values())


def kind_of(math: Math) -> str:
    """Fusions of one kind would be one family, if they were siblings."""
    return " ".join((_flattened(x.math) or (x.math,))[0].digest for x in families(math))


def _components(math: Math) -> Iterator[tuple[int, ...]]:
    """The live stages of each sibling: what it shares, as it is first read, and then the rest."""
    live, shared = math.upstream(math.output_stages), _shared(math)
    left = {n: None for n in math.stages if n in live and n not in shared}
    position = {number: place for place, number in enumerate(left)}
    while left:
        found = [next(iter(left))]
        del left[found[0]]
        for number in found:
            for other in (*math.stages[number].producers, *math.consumers[number]):
                if left.pop(other, True) is None:
                    found.append(other)
        found.sort(key=position.__getitem__)
        read = (p for n in found for p in math.stages[n].producers if p in shared)
        yield *dict.fromkeys(x for number in read for x in shared[number]), *found


def _joined(math: Math, parts: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Elementwise parts that sweep one input are one sibling, if that leaves several such.

    Apart, each would read the input for itself, and none could overwrite it.
    """
    eldest = list(range(len(parts)))
    sweeper: dict[int, int] = {}
    for place, part in enumerate(parts):
        stages = [math.stages[number] for number in part]
        if not any(stage.reduction for stage in stages) and _flattened(_lifted(math, part)):
            swept = (n for n, x in zip(part, stages, strict=True) if x.is_input and x.axes)
            met = {place, *(eldest[sweeper.setdefault(number, place)] for number in swept)}
            eldest = [min(met) if x in met else x for x in eldest] if len(met) > 1 else eldest
    if sum(count > 1 for count in Counter(eldest).values()) < 2:
        return parts
    joined: dict[int, dict[int, None]] = {}
    for first, part in zip(eldest, parts, strict=True):
        joined.setdefault(first, {}).update(dict.fromkeys(part))
    return [tuple(stages) for stages in joined.values()]


def _shared(math: Math) -> dict[int, tuple[int, ...]]:
    """Inputs, and their views and casts, which each sibling makes anew: each with its lineage."""
    found: dict[int, tuple[int, ...]] = {}
    for number, stage in math.stages.items():
        is_cheap = stage.is_elementwise and number not in math.output_stages
        if stage.is_input:
            found[number] = (number,)
        elif is_cheap and _only_moves(stage) and (source := found.get(stage.producers[0])):
            found[number] = (*source, number)
    return found


def _only_moves(stage: Stage) -> bool:
    value = stage.values[0]
    moved = value.args[0] if value.op == "cast" else value
    return len(stage.values) == 1 and tuple(stage.reads) == (moved,)


def _lifted(math: Math, numbers: tuple[int, ...]) -> Math:
    moves = {old: new for new, old in enumerate(numbers)}
    stages = {new: math.stages[old].redirected(moves) for old, new in moves.items()}
    scalars = (x for x in math.inputs if isinstance(x, ScalarInput))
    wanted = {ref for ref in (*math.outputs, *math.updates.values()) if ref.stage in moves}
    outputs = sorted(Ref(moves[ref.stage], ref.component) for ref in wanted)
    inputs = [number for number, stage in stages.items() if stage.is_input]
    return Math(
        stages, (*inputs, *scalars), tuple(ref for ref in outputs if ref.stage not in inputs)
    )


def _flattened(math: Math) -> tuple[Math, Expr] | None:
    """The same math on tensors of one axis, and their length; if no element's place matters."""
    shapes = {stage.shape for stage in math.stages.values()} - {()}
    if len(shapes) != 1:
        return None
    stages = {n: flat for n, stage in math.stages.items() if (flat := _flat_stage(stage, *shapes))}
    return (
        (replace(math, stages=stages), index.mul(*shapes.pop()))
        if len(stages) == len(math.stages)
        else None
    )


def _flat_stage(stage: Stage, shape: tuple[Expr, ...]) -> Stage | None:
    reduces_all = stage.reduction and not stage.axes and stage.guard is TRUE
    if not (stage.is_input or stage.is_elementwise or reduces_all):
        return None
    own = [root for root in stage.roots if axes.extent(root) is not index.ONE]
    whole = [size for size in shape if size is not index.ONE]
    if stage.roots and list(map(axes.extent, own)) != whole:
        return None
    flat, rewrite = axes.roots([LENGTH] if stage.roots else []), Rewriter()
    for read in (read for read in stage.reads if read.args != (TRUE,)):
        places = [x for x, size in zip(read.args[1:], shape, strict=False) if size is not index.ONE]
        if read.args[0] is not TRUE or places != own or not flat:
            return None
        rewrite.define(read, Expr("read", read.dtype, (TRUE, *flat), read.value))
    besides = postorder(stage.values, stop=lambda node: node.op == "read")
    if any(node.op in ("root", "size") for node in besides):
        return None
    reduction = stage.reduction and replace(stage.reduction, axes=flat)
    values = rewrite.each(stage.values)
    return Stage(stage.name, stage.op, () if reduction else flat, stage.dtypes, values, reduction)
