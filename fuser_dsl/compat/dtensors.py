"""Runs a fusion on PyTorch's `DTensor`s, whose placements become its schedule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fuser_dsl.distributed.declarations import Declarations
from fuser_dsl.distributed.shardings import Division, Sharding
from fuser_dsl.errors import InputError
from fuser_dsl.ir.mesh import Mesh
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.history import scheduling
from fuser_dsl.language.meshes import OutputSharding, output_shardings
from fuser_dsl.language.schedulable import IterDomain
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.planning.arguments import flattened
from fuser_dsl.primitives.meshes import mesh_of
from fuser_dsl.runtime.executor import Executor

_KINDS = (ParallelType.mesh_y, ParallelType.mesh_x)  # of a mesh's dimensions, in PyTorch's order


class _Sharded:
    """A copy of a definition, sharded as some DTensors are."""

    def __init__(self, definition: FusionDefinition, inputs: Sequence[Any]) -> None:
        self._definition, self._meshes = definition.copy(), dict[Mesh, DeviceMesh]()
        self._places: dict[object, list[tuple[DeviceMesh, list[Placement]]]] = {}  # by plan
        flat = flattened(inputs)
        with scheduling(None):
            for tv, given in zip(self._definition.fusion.inputs(), flat, strict=False):
                if (
                    isinstance(given, DTensor)
                    and isinstance(tv, TensorView)
                    and tv.ndim == given.ndim
                ):
                    self._meshes[_declare(tv, given)] = given.device_mesh

    def __call__(self, shards: Sequence[Any]) -> list[DTensor]:
        executor, args = self._definition._executor(), self._definition._arguments(shards)
        if (plan := executor.plan(args)) not in self._places:
            shardings = output_shardings(executor, executor.problem(args))
            outputs = zip(self._definition.fusion.outputs(), shardings, strict=True)
            self._places[plan] = [_placed(tv.name, x, self._meshes) for tv, x in outputs]
        results = zip(plan(*args), self._places[plan], strict=True)
        return [DTensor.from_local(shard, *place) for shard, place in results]


_known: WeakKeyDictionary[Executor, dict[object, _Sharded]] = WeakKeyDictionary()


def execute(definition: FusionDefinition, inputs: Sequence[Any]) -> list[DTensor]:
    if not isinstance(inputs, list | tuple) or not any(isinstance(x, DTensor) for x in inputs):
        raise InputError(
            "execute_with_dtensors: expected a list of arguments with a DTensor in it."
        )
    known = _known.setdefault(definition._executor(), {})
    key = tuple(isinstance(x, DTensor) and (x.device_mesh, x.placements, x.shape) for x in inputs)
    if key not in known:
        known[key] = _Sharded(definition, inputs)
    return known[key]([x.to_local() if isinstance(x, DTensor) else x for x in inputs])


def _declare(tv: TensorView, given: DTensor) -> Mesh:
    """Shards `tv` as `given` is, or checks that the schedule does."""
    mesh, kinds = mesh_of(given.device_mesh.mesh), _KINDS[-given.device_mesh.ndim :]
    wanted = Sharding(mesh)
    for kind, placement, count in zip(
        kinds, given.placements, given.device_mesh.shape, strict=True
    ):
        if type(placement) is Shard:
            axis = placement.dim % given.ndim
            wanted = wanted.plus(Division(kind, axis, wanted.pieces(axis), count))
            if given.size(axis) % wanted.pieces(axis):
                raise InputError(
                    f"{tv.name}: {wanted.pieces(axis)} devices do not divide the size "
                    f"{given.size(axis)}."
                )
        elif not placement.is_replicate():
            raise InputError(
                f"{tv.name} is placed as {placement!r}. Redistribute it to Shard or Replicate."
            )
    declared = Declarations(tv._history.schedule).sharding(tv._number, given.shape)
    if declared.mesh is None:
        tv.set_device_mesh(mesh)
        rest = dict(enumerate(tv._scheduled.axes))
        for kind, axis, _, count in wanted.ordered:
            place = tv._axis(IterDomain(tv, rest[axis]))
            rest[axis] = tv.outer_split(place, count).parallelize(place, kind).axis(place + 1).term
    elif (declared.mesh, declared.over_mesh) != (mesh, wanted.over_mesh):
        raise InputError(
            f"{tv.name} is placed as {given.placements} on the mesh {mesh}, but is scheduled "
            f"as {tv}. Redistribute it, or leave it unscheduled."
        )
    return mesh


def _placed(
    name: str, sharding: OutputSharding, meshes: dict[Mesh, DeviceMesh]
) -> tuple[DeviceMesh, list[Placement]]:
    mesh = meshes.get(sharding.mesh or next(iter(meshes)))
    if mesh is None:
        raise InputError(f"{name} is on the mesh {sharding.mesh}, which no input has.")
    placements: list[Placement] = []
    said = Sharding()
    for kind, count in zip(_KINDS[-mesh.ndim :], mesh.shape, strict=True):
        axis = sharding.axis_sharded_on(kind)
        placements.append(Replicate() if axis < 0 else Shard(axis))
        said = said if axis < 0 else said.plus(Division(kind, axis, said.pieces(axis), count))
    if said.divisions != set(sharding._divisions):
        raise InputError(
            f"The shards of {name} are interleaved, which a DTensor's placements cannot say. "
            f"Give it a mesh and a sharding of its own."
        )
    return mesh, placements
