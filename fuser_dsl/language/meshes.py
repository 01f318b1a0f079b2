"""The handles that users hold to meshes and shardings, and how a tensor is cut into shards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fuser_dsl.distributed import communication
from fuser_dsl.distributed.declarations import Declarations
from fuser_dsl.distributed.propagation import Propagation
from fuser_dsl.distributed.shardings import DIMENSIONS, Division, Sharding
from fuser_dsl.errors import InputError
from fuser_dsl.ir import index
from fuser_dsl.ir.mesh import Mesh, X
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.language.history import naming
from fuser_dsl.language.schedulable import member
from fuser_dsl.primitives.meshes import mesh_of
from fuser_dsl.runtime.executor import Executor

if TYPE_CHECKING:
    from fuser_dsl.language.tensor import TensorView


class DeviceMesh(Mesh):
    """Ranks in a list, or in rows. `mesh_x` runs along the list or a row, `mesh_y` across rows."""

    def __init__(self, devices: Any) -> None:
        with naming("DeviceMesh", devices):
            mesh = mesh_of(devices)
        super().__init__(mesh.rows, mesh.ndim)

    def __repr__(self) -> str:
        return f"DeviceMesh({self})"

    @property
    def size(self) -> int:
        return len(self.devices)

    @property
    def shape(self) -> list[int]:
        return [len(self.rows), len(self.rows[0])][-self.ndim :]

    def shard_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """This process's part of `tensor`, when `axis` is sharded along `mesh_x`."""
        if not -tensor.ndim <= axis < tensor.ndim:
            raise InputError(
                f"shard_tensor: the tensor has {tensor.ndim} axes, and no axis {axis}."
            )
        division = Division(ParallelType.mesh_x, axis % tensor.ndim, 1, self.extent(X))
        if tensor.size(axis) % division.count:
            raise InputError(
                f"shard_tensor: {division.count} devices do not divide the size "
                f"{tensor.size(axis)}."
            )
        return _shard(tensor, Sharding(self, frozenset([division])))


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This process's part of `tensor`, as the schedule declares that `tv` is sharded."""
    declared = list(map(index.constant, tv._shape))
    if len(declared) != tensor.ndim or any(
        n not in (None, m) for n, m in zip(declared, tensor.shape, strict=True)
    ):
        raise InputError(
            f"shard_tensor: expected all of {tv!r}, but got shape {tuple(tensor.shape)}."
        )
    return _shard(tensor, Declarations(tv._history.schedule).sharding(tv._number, tensor.shape))


def _shard(tensor: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    """A process outside the mesh gets the first shard, since a call reads sizes off its shape."""
    if (mesh := sharding.mesh) is None:
        return tensor
    device = communication.rank() if communication.rank() in mesh else mesh.devices[0]
    for kind, axis, outer, count in reversed(sharding.over_mesh):
        pieces = tensor.unflatten(axis, (outer, count, tensor.size(axis) // (outer * count)))  # type: ignore[no-untyped-call]
        tensor = pieces.select(axis + 1, mesh.coordinate(device, DIMENSIONS[kind])).flatten(
            axis, axis + 1
        )
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class OutputSharding:
    """Where one output is."""

    mesh: DeviceMesh | None  # None: every process has all of it
    _divisions: tuple[Division, ...]

    def axis_sharded_on(self, parallel_type: ParallelType | str) -> int:
        """The axis that is sharded along that dimension of the mesh, or -1 if none is."""
        kind = member(ParallelType, parallel_type)
        return next((division.axis for division in self._divisions if division.kind is kind), -1)


def output_shardings(executor: Executor, problem: Problem) -> list[OutputSharding]:
    if not (executor.declarations and executor.declarations.meshes):
        return []
    results = Propagation(problem, executor.declarations.shardings(problem)).results
    found = (results[ref.stage] for ref in problem.math.outputs)
    return [
        OutputSharding(DeviceMesh(x.mesh.tolist()) if x.mesh else None, tuple(x.over_mesh))
        for x in found
    ]
