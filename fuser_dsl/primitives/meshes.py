"""The primitive that says on which devices a tensor lives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.mesh import Mesh
from fuser_dsl.ir.schedule import Schedule


def set_device_mesh(schedule: Schedule, stage: int, devices: Sequence[Any]) -> Schedule:
    return schedule.placed(stage, mesh=mesh_of(devices))


def mesh_of(devices: Any) -> Mesh:
    """From ranks, or rows of them: in lists, tuples, ranges, arrays or a tensor."""
    given = _listed(devices)
    is_flat = not (isinstance(given, list) and given and isinstance(given[0], list))
    rows = [given] if is_flat else given
    if not all(isinstance(row, list) and row and len(row) == len(rows[0]) for row in rows):
        raise ScheduleError(f"a mesh is a list of ranks, or equally long lists of them: {given!r}.")
    ranks = [rank for row in rows for rank in row]
    if any(isinstance(rank, list) for rank in ranks):
        raise ScheduleError("a mesh has one dimension or two.")
    if any(type(rank) is not int or rank < 0 for rank in ranks) or len(set(ranks)) < len(ranks):
        raise ScheduleError(f"a mesh holds ranks of processes, from 0 up, each once: {given!r}.")
    return Mesh(tuple(map(tuple, rows)), 1 if is_flat else 2)


def _listed(x: Any) -> Any:
    x = x.tolist() if hasattr(x, "tolist") else x
    return list(map(_listed, x)) if isinstance(x, list | tuple | range) else x
