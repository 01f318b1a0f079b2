"""The moves that take a tensor from one sharding to another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fuser_dsl.distributed.shardings import DIMENSIONS, STREAM, Division, Sharding
from fuser_dsl.ir.mesh import Mesh, Team
from fuser_dsl.ir.schedule import ParallelType


class Move(NamedTuple):
    """A collective, "send", or one of these, which need no communication.

    keep      some devices drop their copy
    slice     each keeps its own piece
    chunk     the tensor enters a loop over chunks
    assemble  it leaves one
    """

    kind: str
    to: Sharding
    teams: tuple[Team, ...] = ()  # that communicate side by side. For a send: from and to.
    root: int | None = None  # a place in each team
    # The division of the mesh whose pieces are runs of chunks, if the root takes turns with them.
    owners: Division | None = None


def route(have: Sharding, want: Sharding) -> list[Move]:
    """Communication goes inside a loop over chunks wherever it can, so that the two overlap."""
    moves: list[Move] = []
    while have != want:
        moves += _next_moves(have, want)
        have = moves[-1].to
    return moves


def _next_moves(have: Sharding, want: Sharding) -> Iterator[Move]:
    old, new = have.along(STREAM), want.along(STREAM)
    if old == new:
        yield from _within(have, want) if have.mesh == want.mesh else _across(have, want)
    elif old:
        yield from _leaving_loop(have, want.without(STREAM), old)
    elif new:
        yield from _entering_loop(have, want.without(STREAM), new)


def _leaving_loop(have: Sharding, want: Sharding, chunks: Division) -> Iterator[Move]:
    if want.admits(chunks):
        yield from route(have, want.plus(chunks))
        have = want.plus(chunks)
    elif (owners := _owners(want, have, chunks)) and owners.kind in have.partial:
        have = have.without(owners.kind)
        yield Move("reduce", have, _lines(have, owners.kind), owners=owners)
        yield Move("assemble", have.without(STREAM).plus(owners), owners=owners)
        return
    yield Move("assemble", have.without(STREAM))


def _entering_loop(have: Sharding, want: Sharding, chunks: Division) -> Iterator[Move]:
    if have.admits(chunks):
        yield Move("chunk", have.plus(chunks))
    elif (owners := _owners(have, want, chunks)) and not have.partial:
        to = have.without(owners.kind).plus(chunks)
        yield Move("broadcast", to, _lines(have, owners.kind), owners=owners)
    else:
        yield from route(have, want)


def _owners(sharded: Sharding, other: Sharding, chunks: Division) -> Division | None:
    """The division by which each device has a run of whole chunks, if it is all that is amiss."""
    amiss = [division for division in sharded.ordered if not division.agrees_with(chunks)]
    if len(amiss) != 1 or sharded.mesh != other.mesh:
        return None
    (owners,) = amiss
    is_clear = sharded.without(owners.kind).admits(owners) and other.without(STREAM).admits(owners)
    fits = owners.outer == chunks.outer and chunks.count % owners.count == 0
    return owners if fits and is_clear else None


def _within(have: Sharding, want: Sharding) -> Iterator[Move]:
    """One move on one mesh. Slices go first, so that less is sent."""
    for new in want.over_mesh:
        if not have.along(new.kind) and new.kind not in have.partial and have.admits(new):
            yield Move("slice", have.plus(new))
            return
    kinds = [
        k for k in DIMENSIONS if k in have.partial or have.along(k) not in (None, want.along(k))
    ]
    kind, wanted = kinds[0], want.along(kinds[0])
    reduces, teams = kind in have.partial, _lines(have, kind)
    if wanted and have.admits(wanted):
        name = "reduce_scatter" if reduces else "all_to_all"
        yield Move(name, have.without(kind).plus(wanted), teams)
    else:
        yield Move("allreduce" if reduces else "allgather", have.without(kind), teams)


def _across(have: Sharding, want: Sharding) -> Iterator[Move]:
    """From one mesh to another: shard to shard if they are alike, else by way of one device."""
    source, target = have.mesh, want.mesh
    assert target is not None, "what has a mesh is never wanted by what has none"
    is_whole = not have.over_mesh and not have.partial
    if source is None or (is_whole and all(device in source for device in target.devices)):
        yield Move("keep", have.on(target))
    elif have.over_mesh and have.on(target) == want and _shape(source) == _shape(target):
        yield Move("send", want, (source.devices, target.devices))
    else:
        root = next((device for device in source.devices if device in target), source.devices[0])
        for move in _collecting(have, root):
            yield move
            have = move.to
        yield from _distributing(have, want, root)


def _collecting(have: Sharding, root: int) -> Iterator[Move]:
    for kind, dimension in DIMENSIONS.items():
        assert have.mesh is not None
        to = have.without(kind).on(have.mesh.through(root, dimension))
        if kind in have.partial or have.along(kind):
            name = "reduce" if kind in have.partial else "gather"
            yield Move(name, to, _lines(have, kind), have.mesh.coordinate(root, dimension))
        elif to != have:
            yield Move("keep", to)
        have = to


def _distributing(have: Sharding, want: Sharding, root: int) -> Iterator[Move]:
    target = want.mesh
    assert target is not None
    if not want.over_mesh:
        if others := [device for device in target.devices if device != root]:
            team = tuple(sorted([root, *others]))
            yield Move("broadcast", want, (team,), team.index(root))
        return
    if root not in target:
        sender, root = root, target.devices[0]
        yield Move("send", have := have.on(Mesh(((root,),))), ((sender,), (root,)))
    column = target.through(root, DIMENSIONS[ParallelType.mesh_x])
    for kind, mesh in ((ParallelType.mesh_y, column), (ParallelType.mesh_x, target)):
        to, place = (
            have.on(mesh).adopting([want.along(kind)]),
            mesh.coordinate(root, DIMENSIONS[kind]),
        )
        if to != have:
            yield Move("scatter" if want.along(kind) else "broadcast", to, _lines(to, kind), place)
        have = to


def _lines(sharding: Sharding, kind: ParallelType) -> tuple[Team, ...]:
    assert sharding.mesh is not None
    return sharding.mesh.lines(DIMENSIONS[kind])


def _shape(mesh: Mesh) -> list[int]:
    return list(map(mesh.extent, DIMENSIONS.values()))
