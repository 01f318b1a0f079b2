"""Small combinations of primitives that the schedulers share. They find loops by name.

Each example starts from this fusion:

>>> from fuser_dsl import FusionDefinition, ParallelType
>>> from fuser_dsl.scheduling import recipes
>>> with FusionDefinition() as fd:
...     fd.add_output(y := (fd.define_tensor([8, 1024], name="x") + 1).named("y"))
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import SWIZZLES, ParallelType
from fuser_dsl.language import schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.schedulable import IterDomain
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.scheduling.structure import Structure, tensor

FRAGMENT = {
    "warp": ParallelType.block_z,
    "row": ParallelType.block_y,
    "quad": ParallelType.block_x,
    "octet": ParallelType.unroll,
    "half": ParallelType.unroll,
    "pair": ParallelType.vectorize,
}


def merge_as(tv: TensorView, name: str, dimensions: Sequence[Expr]) -> None:
    """Merges the loops over `dimensions`, outermost first, into one called `name`."""
    if not dimensions:
        return
    merged = IterDomain(tv, dimensions[0])
    for dimension in dimensions[1:]:
        places = [tv._axis(axis) for axis in (merged, IterDomain(tv, dimension))]
        merged = tv.merge(*places).axis(min(places))
    rename(tv, tv._axis(merged), name)


def merge_in_order(tv: TensorView, name: str, *names: str) -> None:
    """Merges those of the named loops that exist into one, which goes first."""
    for _ in range(arrange(tv, *names) - 1):
        tv.merge(0)
    rename(tv, 0, name)


def rename(tv: TensorView, axis: int, name: str) -> None:
    """Names a loop. Another loop that has that name already gets a prime after it."""
    if name in tv.loop_names and tv.loop_names[axis] != name:  # the user chose this name too
        tv.axis(name).named(f"{name}'")
    tv.axis(axis).named(name)


def split_inner(tv: TensorView, loop: str, **parts: tuple[int, ParallelType]) -> None:
    """Splits `parts` off a loop, innermost first, each with its extent and binding.

    What is left keeps the loop's name. Parts of extent 1, and a loop that is absent, are skipped.

    >>> lane, thread = (4, ParallelType.vectorize), (64, ParallelType.block_x)
    >>> recipes.split_inner(y, "i1", lane=lane, thread=thread)
    >>> print(fd.loop_nest())
    for i0 in 8:
      for i1 in 4:
        for thread in 64:  # block_x
          for lane in 4:  # vectorize
            y = add(x)
    """
    for name, (extent, kind) in parts.items():
        if loop in tv.loop_names and (extent > 1 or kind is ParallelType.unswitch):
            place = tv.loop_names.index(loop)
            tv.split(place, extent)
            rename(tv, place, loop)
            rename(tv, place + 1, name)
            bind(tv, **{name: kind})


def split_outer(tv: TensorView, loop: str, name: str, count: int, kind: ParallelType) -> None:
    """Splits a loop into `count` runs of consecutive iterations, chosen by a new outer loop.

    >>> recipes.split_outer(y, "i1", "piece", 2, ParallelType.grid_x)
    >>> print(fd.loop_nest())
    for i0 in 8:
      for piece in 2:  # grid_x
        for i1 in 512:
          y = add(x)
    """
    if loop in tv.loop_names and count > 1:
        place = tv.loop_names.index(loop)
        tv.outer_split(place, count)
        rename(tv, place, name)
        rename(tv, place + 1, loop)
        bind(tv, **{name: kind})


def bind(tv: TensorView, **kinds: ParallelType) -> None:
    """Binds those of the named loops that exist."""
    for name, kind in kinds.items():
        if name in tv.loop_names and kind is not ParallelType.serial:
            tv.parallelize(name, kind)


def arrange(tv: TensorView, *names: str) -> int:
    """Moves those of the named loops that exist to the front, in order, and counts them.

    >>> recipes.arrange(y, "i1", "lane")
    1
    >>> y.loop_names
    ('i1', 'i0')
    """
    present = [name for name in names if name in tv.loop_names]
    if tuple(present) != tv.loop_names[: len(present)]:
        tv.reorder({name: place for place, name in enumerate(present)})
    return len(present)


def count(tv: TensorView, *names: str) -> int:
    """How many of the named loops exist."""
    return sum(name in tv.loop_names for name in names)


def propagate(reference: TensorView, loops: int, tensors: Iterable[TensorView]) -> None:
    """Gives `tensors` the reference's first `loops` loops, and their bindings."""
    if others := [tv for tv in tensors if tv is not reference]:
        schedule.transform_like(reference, others, pos=loops)
        schedule.parallelize_like(reference, loops, others)
        for tv in others:
            if _points(tv) is _points(reference) and _repeats(tv):
                raise ScheduleError(
                    f"{tv.name} cannot take the loops of {reference.name}, and would be computed "
                    f"many times over."
                )


def _points(tv: TensorView) -> Expr:
    return index.mul(*map(axes.extent, tv._stage.roots))


def _repeats(tv: TensorView) -> bool:
    """Whether it has a loop over an axis that it lacks."""
    return bool(find("phantom", *(axis.term for axis in tv.get_loop_domain())))


def sweep_together(tensors: Sequence[TensorView], loops: int) -> None:
    """`schedule.share_loops`, unless there is only one tensor or no loop to share."""
    if len(tensors) > 1 and loops:
        schedule.share_loops(tensors, loops)


def inline(reference: TensorView, loops: int, tensors: Sequence[TensorView]) -> None:
    """Moves `tensors` into the reference's first `loops` loops, as far as each can go."""
    if tensors and loops:
        schedule.inline_at(reference, loops, best_effort=True, selected_tensors=tensors)


def tensors_of(fd: FusionDefinition, numbers: Iterable[int]) -> list[TensorView]:
    """The handles to those stages."""
    return [tensor(fd, number) for number in numbers]


def stream_outputs(fd: FusionDefinition, structure: Structure) -> None:
    """Writes the outputs that run over all dimensions past the caches."""
    for number in sorted(structure.skeleton.output_stages.intersection(structure.stages)):
        if structure.is_full(number) and number not in structure.reductions:
            tensor(fd, number).bypass_cache()


def cache_overwritten(
    fd: FusionDefinition, structure: Structure, problem: Problem, least_readers: int = 1
) -> list[TensorView]:
    """A copy of each input that an output may overwrite, so that it is read once and first.

    An input that fewer than `least_readers` stages read gets none.
    """
    readers = structure.skeleton.consumers
    wanted = {given for _, given in problem.overwrites if len(readers[given]) >= least_readers}
    chosen = (n for n in structure.cacheable_inputs() if n in wanted and structure.is_full(n))
    return [tv.cache_after() for tv in tensors_of(fd, chosen)]


def cache_inputs(
    fd: FusionDefinition, structure: Structure, full_only: bool = True
) -> list[TensorView]:
    """A copy of each input that can follow the reference's loops."""
    chosen = (n for n in structure.cacheable_inputs() if structure.is_full(n) or not full_only)
    return [tv.cache_after() for tv in tensors_of(fd, chosen)]


def fragments(tv: TensorView, rows: str, columns: str) -> None:
    """Shares a tile out among threads as the tensor cores do, in loops that go last.

    `rows` has a multiple of 64 iterations, and `columns` a multiple of 8. A thread is left with
    two neighbours of every 8 columns, in two rows that are 8 apart.

    >>> recipes.fragments(y.tile({"i0": 64, "i1": 128}), "i0.inner", "i1.inner")
    >>> print(fd.loop_nest())
    for i0.outer in 1:
      for i1.outer in 8:
        for warp in 4:  # block_z
          for row in 8:  # block_y
            for quad in 4:  # block_x
              for octet in 16:  # unroll
                for half in 2:  # unroll
                  for pair in 2:  # vectorize
                    y = add(x)
    """
    for loop, names, factors in (
        (rows, ("warp", "half", "row"), (16, 8)),
        (columns, ("octet", "quad", "pair"), (8, 2)),
    ):
        place = tv._axis(loop)
        tv.split(place, factors[0]).split(place + 1, factors[1])
        for offset, name in enumerate(names):
            rename(tv, place + offset, name)
    tv.reorder({name: place - len(FRAGMENT) for place, name in enumerate(FRAGMENT)})
    bind(tv, **FRAGMENT)


def load_tile(tv: TensorView, lines: str, along: str, stages: int = 1) -> None:
    """Makes a copy a bulk load into swizzled storage, whose lines run `along` that loop.

    It must be the loop that is contiguous in the source. A longer one than 128 bytes is cut.
    """
    most = SWIZZLES[-1] // tv.dtype().itemsize
    order, length = [lines, along], axes.extent(tv.axis(along).term).value
    if length > most:
        tv.split(along, length := most)
        order = [f"{along}.outer", lines, f"{along}.inner"]
        tv.parallelize(order[0], ParallelType.unroll)
    tv.reorder({name: place - len(order) for place, name in enumerate(order)})
    tv.set_allocation_domain(order, swizzle=length * tv.dtype().itemsize)
    tv.parallelize(lines, ParallelType.bulk)
    if stages > 1:
        tv.circular_buffer(stages)
