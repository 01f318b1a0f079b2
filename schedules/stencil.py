"""Pipelines whose stages read each other at shifted indices, as in image processing.

The output goes tile by tile. Each stage that is read at several places is inlined, which repeats
it; computed for each tile, which repeats only its halo; or stored whole, which costs traffic.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from math import prod

from fuser_dsl import (
    FusionDefinition,
    MemoryType,
    ParallelType,
    ScheduleError,
    TensorView,
    schedule,
)
from fuser_dsl.scheduling import (
    Expr,
    Math,
    Problem,
    Scheduler,
    Space,
    definition_of,
    recipes,
    reused_stages,
    sizing,
    tensor,
    traffic,
)
from fuser_dsl.scheduling.sizing import powers

from .pointwise import Pointwise, short_axes

INLINED, TILED, WHOLE = "itw"
MOST_STAGES = 24
FEW_PLANES, FEW_COLUMNS = 4, 8
CHEAP_WORK = 12  # ops and reads that may be repeated for each element, to save storing a stage


@dataclass(frozen=True)
class StencilParams:
    stages: str  # a letter for each reused stage, producers first: (i)nlined, (t)iled or (w)hole
    tile_rows: int
    tile_columns: int
    vector: int
    threads: int  # in a block; on the CPU, 1 keeps the work on the calling thread
    flat: bool = False  # inline everything and sweep as `pointwise` does, whatever the rest says


class Stencil(Scheduler[StencilParams]):
    name, priority = "stencil", 25

    def why_not(self, math: Math) -> str | None:
        if not all(stage.is_input or stage.is_elementwise for stage in math.stages.values()):
            return "it is not all elementwise"
        if len(math.output_stages) != 1 or len(math.stages[min(math.output_stages)].axes) < 2:
            return "it does not have just one output, of two or more axes"
        layout = math.stages[min(math.output_stages)].layout or ()
        if len(layout) > 3 and layout[-1] == 1:
            return "its output has the channels innermost, and tiles are of rows and columns"
        reused = reused_stages(math)
        if not any(stage.has_window and stage.places > 2 for stage in reused):
            return "no stage is read at three or more neighbouring indices"
        return f"it has more than {MOST_STAGES} stages" if len(reused) > MOST_STAGES else None

    def suggest(self, problem: Problem) -> StencilParams:
        letters, stages = [], reused_stages(problem.math)
        # Inlining one that follows another would multiply the places at which that is read.
        later = problem.math.downstream(c for r in stages for c in problem.math.consumers[r.stage])
        for reused in stages:
            cheap = reused.work * (reused.places - 1) <= CHEAP_WORK
            cheap &= not (reused.has_window and reused.stage in later)
            stored = TILED if reused.has_window else WHOLE
            letters.append(WHOLE if reused.is_deep else INLINED if cheap else stored)
        if WHOLE in letters:  # what a whole stage reads cannot wait for the output's tiles
            last = len(letters) - letters[::-1].index(WHOLE)
            letters[:last] = [WHOLE if letter == TILED else letter for letter in letters[:last]]
        flat = _wastes_tiles(problem, letters) and not Pointwise().why_not(problem.math)
        flat &= not any(reused.is_deep for reused in stages)
        output = min(problem.math.output_stages)
        if problem.target.is_cuda:
            # With no tile to hold them, it is a thread's two lanes that share their reads.
            vector = 2 if TILED not in letters and problem.shape(output)[-1] % 2 == 0 else 1
            return StencilParams("".join(letters), 16, 128 // vector, vector, 256, flat)
        threads = 1 + (problem.target.processors > 1 and problem.elements(output) > 4096)
        # Long runs suit the hardware's prefetcher.
        columns = min(4096, max(64, sizing.ceil_power(problem.shape(output)[-1])))
        vector = problem.target.vector_bytes // 2
        return StencilParams("".join(letters), 32, columns, vector, threads, flat)

    def space(self, problem: Problem) -> Space:
        suggested, cuda = self.suggest(problem), problem.target.is_cuda
        options = [INLINED + TILED * r.has_window + WHOLE for r in reused_stages(problem.math)]
        if len(options) <= 3:
            stages = {"".join(letters) for letters in product(*options)}
        else:
            given = suggested.stages
            stages = {given[:n] + x + given[n + 1 :] for n, xs in enumerate(options) for x in xs}
            stages |= {given.replace(TILED, INLINED), given.replace(TILED, WHOLE)}
        return {
            "stages": sorted(stages),
            "tile_rows": powers(2, 64) if cuda else powers(4, 128),
            "tile_columns": powers(32, 256) if cuda else powers(64, 4096),
            "vector": [1, 2, 4] if cuda else powers(8, problem.target.vector_bytes),
            "threads": powers(128, 512) if cuda else [suggested.threads],
            **({"flat": [False, True]} if suggested.flat else {}),
        }

    def schedule(self, problem: Problem, params: StencilParams) -> FusionDefinition:
        math, cuda = problem.math, problem.target.is_cuda
        if params.flat:
            if reason := Pointwise().why_not(math):
                raise ScheduleError(f"it cannot be flat: {reason}.")
            sweep = Pointwise().suggest(problem)
            if cuda and (short := short_axes(traffic(problem))):
                sweep = replace(sweep, vector=1, unroll=1, short_axes=short)
            return Pointwise().schedule(problem, sweep)
        fd, (output,) = definition_of(math), math.output_stages
        if len(params.stages) != len(reused_stages(math)) or params.stages.strip("itw"):
            raise ScheduleError(
                f"stages must be {len(reused_stages(math))} of the letters i, t, w."
            )
        choices = dict(
            zip((reused.stage for reused in reused_stages(math)), params.stages, strict=True)
        )
        tiled, whole = ([n for n, x in choices.items() if x == letter] for letter in (TILED, WHOLE))
        if math.upstream(whole).intersection(tiled):
            raise ScheduleError("a stage that is stored whole cannot read one that is tiled.")
        stored = {output, *tiled, *whole}
        inlined = (n for n, stage in math.stages.items() if n not in stored and not stage.is_input)
        schedule.compute_inline(recipes.tensors_of(fd, inlined))
        # On the CPU a few planes, such as colours, go innermost, and so share what they all read.
        fused = not cuda and 1 < prod(problem.shape(output)[:-2]) <= FEW_PLANES
        for number in [*whole, output]:
            inside = fused and number == output
            outside = _tile(tensor(fd, number), math.stages[number].axes, params, inside)
        for tv in recipes.tensors_of(fd, reversed(tiled)):
            tv.compute_at(tensor(fd, output), outside)
        for tv in recipes.tensors_of(fd, tiled):
            tv.set_memory_type(MemoryType.shared if cuda else MemoryType.local)
        for number in stored:
            tv = tensor(fd, number)
            _sweep(tv, outside if number in tiled else len(tv.loop_names) - 2, params, cuda)
        if fused:
            loops = ("rows", "columns", "row", "element", "planes", "lane")
            recipes.arrange(tensor(fd, output), *loops)
        return fd


def _wastes_tiles(problem: Problem, letters: list[str]) -> bool:
    """Whether most of a tile's threads or lanes would idle, or move half words to share nothing."""
    (output,) = problem.math.output_stages
    *planes, _, columns = problem.shape(output)
    if columns < FEW_COLUMNS or not problem.target.is_cuda:
        return columns < FEW_COLUMNS
    is_narrow = problem.math.stages[output].dtypes[0].itemsize < 4
    return (columns <= 64 and prod(planes) > FEW_PLANES) or (is_narrow and {*letters} == {INLINED})


def _tile(tv: TensorView, dimensions: tuple[Expr, ...], params: StencilParams, fused: bool) -> int:
    """Counts the loops outside a tile."""
    recipes.merge_as(tv, "planes", dimensions[:-2])
    recipes.merge_as(tv, "rows", dimensions[-2:-1])
    recipes.merge_as(tv, "columns", dimensions[-1:])
    recipes.split_inner(tv, "rows", row=(params.tile_rows, ParallelType.serial))
    recipes.split_inner(tv, "columns", column=(params.tile_columns, ParallelType.serial))
    if params.threads > 1:
        grid = {"planes": ParallelType.grid_z, "rows": ParallelType.grid_y}
        recipes.bind(tv, **grid, columns=ParallelType.grid_x)
    if fused:
        recipes.bind(tv, planes=ParallelType.unroll)
        return recipes.arrange(tv, "rows", "columns", "planes", "row", "column") - 3
    return recipes.arrange(tv, "planes", "rows", "columns", "row", "column") - 2


def _sweep(tv: TensorView, outside: int, params: StencilParams, cuda: bool) -> None:
    """Schedules the loops within a tile, or within the window of one."""
    if len(tv.loop_names) == outside:
        return
    recipes.rename(tv, len(tv.loop_names) - 1, "element")
    recipes.split_inner(tv, "element", lane=(params.vector, ParallelType.vectorize))
    if cuda:
        while tv.loop_names.index("element") > outside:
            place = tv.loop_names.index("element") - 1
            recipes.rename(tv.merge(place), place, "element")
        recipes.split_inner(tv, "element", thread=(params.threads, ParallelType.block_x))
        recipes.bind(tv, element=ParallelType.unroll)
