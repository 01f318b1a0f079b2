"""What a scan asks of its schedule: the loops along its axis must visit the elements in order."""

from __future__ import annotations

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.ordering import Tree, nests
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.schedule import BLOCK, GRID, ParallelType, Schedule


def scanning(schedule: Schedule, stage: int) -> list[int]:
    """The depths of the loops along the scanned axis."""
    scan, loops = schedule.math.scans[stage], schedule.placements[stage].loops
    return [depth for depth, loop in enumerate(loops) if scan.runs_along(loop.axis)]


def check_loops(schedule: Schedule) -> None:
    for stage in schedule.math.scans:
        loops = [schedule.placements[stage].loops[depth] for depth in scanning(schedule, stage)]
        pieces, kinds = [loop.axis for loop in loops], [loop.kind for loop in loops]
        if not all(map(domains.is_piece, pieces)):
            fault = "cannot be merged. Split them only"
        elif pieces != sorted(pieces, key=domains.significance):
            fault = "must stay in their order, the outer part of each split first"
        elif any(kind in GRID for kind in kinds[1:]):
            fault = "can have only the outermost bound to the grid"
        elif sum(kind in BLOCK for kind in kinds) > 1:
            fault = "can have only one bound to threads"
        elif ParallelType.vectorize in kinds[:-1]:
            fault = "can have only the innermost vectorized"
        else:
            continue
        names = ", ".join(repr(loop.name) for loop in loops)
        raise ScheduleError(
            f"{schedule.name(stage)} is a scan, so the loops along its axis ({names}) {fault}."
        )


def check_readers(schedule: Schedule, tree: Tree) -> None:
    """Threads learn what came before them only once each has scanned its own elements."""
    for stage in schedule.math.scans:
        loops, readers = schedule.placements[stage].loops, computed(schedule).consumers[stage]
        for depth in (d for d in scanning(schedule, stage) if loops[d].kind in BLOCK):
            inside = (n.members for n in nests(tree) if n.depth > depth and stage in n.members)
            for reader in (m for members in inside for m in members if m in readers):
                raise ScheduleError(
                    f"the scan {schedule.name(stage)} is not final inside its loop "
                    f"{loops[depth].name!r}, which threads share out, so {schedule.name(reader)} "
                    f"can share at most {depth + 1} loops with it."
                )
