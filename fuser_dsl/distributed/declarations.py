"""What a schedule says about devices and streams, and what the shards of a call imply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

import torch

from fuser_dsl.distributed.shardings import DIMENSIONS, STREAM, Division, Sharding
from fuser_dsl.errors import InputError, ScheduleError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.mesh import Mesh
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import DISTRIBUTED, Loop, ParallelType, Placement, Schedule
from fuser_dsl.planning import arguments
from fuser_dsl.planning.arguments import Arguments, TargetLike


class Declarations:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.math = schedule, schedule.math
        for number, placement in schedule.placements.items():
            self._check(number, placement)

    @cached_property
    def meshes(self) -> list[Mesh]:
        placements = self.schedule.placements.values()
        return list(dict.fromkeys(placement.mesh for placement in placements if placement.mesh))

    @property
    def processes(self) -> int:
        return 1 + max((max(mesh.devices) for mesh in self.meshes), default=0)

    def mesh(self, number: int) -> Mesh | None:
        """A tensor that only binds a loop to a mesh means the fusion's one mesh."""
        binds = any(loop.kind in DIMENSIONS for loop in self.schedule.placements[number].loops)
        own = self.schedule.placements[number].mesh
        if own is None and binds and len(self.meshes) != 1:
            raise ScheduleError(
                f"{self.schedule.name(number)} has a loop bound to a mesh, and the fusion has "
                f"{len(self.meshes) or 'no'} meshes. Give it one with set_device_mesh."
            )
        return own or (self.meshes[0] if binds else None)

    def problem(self, args: Arguments, target: TargetLike | None) -> Problem:
        """That of the whole tensors, of which `args` are shards. The layouts are the shards'."""
        arguments.check(self.math, args)
        device, wholes = arguments.device_of(self.math, args), list(args)
        for place, number in enumerate(self.math.inputs):
            if isinstance(number, int):
                shape = self._whole_shape(place, number, args[place].shape)
                wholes[place] = torch.empty(shape, dtype=args[place].dtype, device="meta")
        try:
            problem = arguments.problem_for(self.math, wholes, device if target is None else target)
        except InputError as error:
            note = " Sizes are those of whole tensors: a shard's, times the devices that divide it."
            raise InputError(f"{error}{note if self.meshes else ''}") from None
        return replace(problem, layouts=arguments.layouts_of(self.math, args))

    def shardings(self, problem: Problem) -> Mapping[int, Sharding]:
        """For each stage. A division of an axis past the stage's own divides a reduction."""
        return {
            number: self.sharding(number, [problem.value(axes.extent(x)) for x in stage.roots])
            for number, stage in self.math.stages.items()
        }

    def sharding(self, number: int, sizes: Sequence[int]) -> Sharding:
        """Of the roots whose `sizes` are given."""
        loops = (x for x in self._bound(number) if axes.leaves(x.axis)[0].value < len(sizes))
        return Sharding(
            self.mesh(number), frozenset(self._division(number, x, sizes) for x in loops)
        )

    def _bound(self, number: int) -> list[Loop]:
        return [loop for loop in self.schedule.placements[number].loops if loop.kind in DISTRIBUTED]

    def _devices(self, number: int, loop: Loop) -> int:
        mesh = self.mesh(number)
        assert mesh is not None
        return mesh.extent(DIMENSIONS[loop.kind])

    def _whole_shape(self, place: int, number: int, shard: torch.Size) -> list[int]:
        stage = self.math.stages[number]
        loops = [loop for loop in self._bound(number) if loop.kind is not STREAM]
        shape = []
        for root, given in zip(stage.axes, shard, strict=True):
            pieces = prod(self._devices(number, x) for x in loops if root in axes.leaves(x.axis))
            whole = index.constant(axes.extent(root))
            if whole is not None and pieces > 1 and whole != given * pieces:
                where = f"Argument {place} ({stage.name}): axis {root.value}"
                if whole % pieces:
                    raise InputError(
                        f"{where} has size {whole}, which {pieces} devices do not divide."
                    )
                raise InputError(
                    f"{where} is sharded over {pieces} devices, so a shard has {whole // pieces} "
                    f"of its {whole} elements, but got {given}. multidevice.shard_tensor cuts one."
                )
            shape.append(given * pieces)
        return shape

    def _division(self, number: int, loop: Loop, sizes: Sequence[int]) -> Division:
        bound = f"loop {loop.name!r} of {self.schedule.name(number)} is bound to {loop.kind.name}"
        root, *parts = axes.lineage([loop.axis])
        outside, count = 1, sizes[root.value]
        for part in parts:
            first, second = map(index.constant, axes.part_extents(part))
            factor = first or second or 1
            if count % factor or (first and second and first * second != count):
                raise InputError(
                    f"The {bound}, so its pieces must be equal, but "
                    f"{factor if count % factor else second} does not divide the size {count}."
                )
            first, second = (first, count // factor) if first else (count // factor, factor)
            outside, count = (outside, first) if part.op == "outer" else (outside * first, second)
        if loop.kind is not STREAM and count != (devices := self._devices(number, loop)):
            raise ScheduleError(
                f"The {bound}, so its extent must be that of the mesh {self.mesh(number)}, "
                f"{devices}, and it is {count}. Use outer_split(axis, {devices})."
            )
        return Division(loop.kind, root.value, max(1, outside), max(1, count))

    def _check(self, number: int, placement: Placement) -> None:
        """A schedule is never ignored, so refuses what only the schedule of a kernel could mean."""
        name, plain = self.schedule.name(number), Placement(placement.loops, mesh=placement.mesh)
        in_kernel = any(x.kind not in (ParallelType.serial, *DISTRIBUTED) for x in placement.loops)
        if in_kernel or placement != plain or self.schedule.groups or self.schedule.sharing:
            raise ScheduleError(
                f"The fusion is distributed over devices or streams, so its kernels are scheduled "
                f"for you, but {name} is also placed or bound inside a kernel. Keep only the "
                f"splits, the meshes, and the bindings to mesh_x, mesh_y and stream."
            )
        for loop in self._bound(number):
            bound = f"loop {loop.name!r} of {name} is bound to {loop.kind.name}"
            if any(term.op == "join" for term in axes.lineage([loop.axis])):
                raise ScheduleError(
                    f"{bound}, so it must be an axis or a part of one, not a merge."
                )
            if loop.kind is STREAM and self.math.reduces(number, loop.axis):
                raise ScheduleError(f"{bound}, but it is a reduction. Chunks must be independent.")
            mesh = self.mesh(number)
            if loop.kind is ParallelType.mesh_y and mesh and mesh.ndim < 2:
                raise ScheduleError(f"{bound}, but the mesh {mesh} has one dimension, mesh_x.")
