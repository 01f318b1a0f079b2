"""The shape of lowered programs: where barriers, waits, guards and wide accesses end up."""

import pytest
import torch

from fuser_dsl import FusionDefinition, ops, schedule
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, find
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering import lower, nest
from fuser_dsl.lowering.barriers import with_barriers
from fuser_dsl.planning.arguments import problem_for


def lowered(fd, *args, target="cuda"):
    made = fd._history.schedule
    return lower(made, problem_for(made.original, args, target))


def statements(program, kind):
    return [s for x in program.launches for s in nest.walk(x.body) if isinstance(s, kind)]


def row_sums(*reducers):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1]).named("x")
        for number, reducer in enumerate(reducers or [ops.sum]):
            fd.add_output(reducer(x, [1]).named(f"r{number}"))
    return fd


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_loop_that_rewrites_shared_memory_gets_a_barrier_each_way():
    tile, out = (nest.Buffer(n, DataType.Float, MemoryType.shared, index.lift(4)) for n in (0, 1))
    write = nest.Store((tile,), index.ZERO, (nest.load(out, index.ZERO),))
    read = nest.Store((out,), index.ZERO, (nest.load(tile, index.ONE),))
    loop = nest.For(index.var("i", 3), index.ZERO, index.lift(3), (write, read))
    (result,) = with_barriers((loop,), {tile})
    assert result.body == (nest.Barrier(), write, nest.Barrier(), read)


@pytest.mark.parametrize(("threads", "barriers"), [(32, 0), (8, 0), (256, 1), (40, 1)])
def test_a_block_reduction_needs_a_barrier_only_across_teams(threads, barriers):
    fd = row_sums()
    fd["r0"].split(1, threads).parallelize(0, "grid_x").parallelize(2, "block_x")
    expected = barriers + 3 * (threads == 40)  # which fills no whole warps, and so folds in a tree
    assert len(statements(lowered(fd, meta(4, 1000)), nest.Barrier)) == expected


def test_grouped_reductions_share_their_loop_and_their_barrier():
    fd = row_sums(ops.sum, ops.max)
    for name in ("r0", "r1"):
        fd[name].split(1, 128).parallelize(0, "grid_x").parallelize(2, "block_x")
    apart = lowered(fd, meta(4, 1024))
    schedule.group_reductions([fd["r0"], fd["r1"]])
    together = lowered(fd, meta(4, 1024))
    for kind in (nest.For, nest.Barrier):
        assert (len(statements(apart, kind)), len(statements(together, kind))) == (2, 1)


def test_the_last_block_finishes_a_reduction_across_blocks():
    fd = row_sums()
    fd["r0"].split(1, 128).parallelize(0, "grid_y").parallelize(1, "grid_x").parallelize(
        2, "block_x"
    )
    program = lowered(fd, meta(4, 1024))
    (tail,) = statements(program, nest.LastBlock)
    assert (len(program.launches), tail.count.value, program.counters.size.value) == (1, 8, 4)
    assert len(lowered(fd, meta(4, 1024), target="cpu").launches) == 2


def test_a_circular_buffer_has_a_prologue_a_main_loop_and_an_epilogue():
    fd = row_sums()
    cache = fd["x"].cache_after()
    fd["r0"].split(1, 4).split(1, 32).parallelize(0, "grid_x")
    fd["r0"].parallelize(2, "block_x").parallelize(3, "vectorize")
    schedule.transform_like(fd["r0"])
    schedule.parallelize_like(fd["r0"])
    cache.compute_at(fd["r0"], 2).set_memory_type("shared").circular_buffer(4)
    program = lowered(fd, meta(2, 1280))
    loops = statements(program, nest.For)
    copies = [any(getattr(s, "asynchronous", False) for s in loop.body) for loop in loops]
    assert ([loop.stop.value for loop in loops], copies) == ([3, 7, 3], [True, True, False])
    assert {wait.pending for wait in statements(program, nest.Wait)} == {2}


def test_only_the_ragged_vector_is_guarded():
    fd = row_sums()
    fd["r0"].split(1, 16).parallelize(2, "vectorize")
    program = lowered(fd, meta(3, 100), target="cpu")
    guarded = [store for store in statements(program, nest.Store) if store.guard is not TRUE]
    assert len(guarded) == 1
    assert 6 in [loop.stop.value for loop in statements(program, nest.For)]


@pytest.mark.parametrize(("columns", "width"), [(64, 8), (68, 4), (66, 2), (67, 1)])
def test_an_access_is_as_wide_as_its_alignment_allows(columns, width):
    with FusionDefinition() as fd:
        y = ops.set(fd.define_tensor([-1, -1], dtype=torch.bfloat16))
        fd.add_output(y)
    y.split(1, 8).parallelize(2, "vectorize")
    stores = statements(lowered(fd, meta(4, columns, dtype=torch.bfloat16)), nest.Store)
    loads = find("load", *(value for store in stores for value in store.values))
    assert max(store.width for store in stores) == max(load.value.width for load in loads) == width


@pytest.mark.parametrize(("n", "dtype"), [(46340, DataType.Int32), (46341, DataType.Int)])
def test_indices_are_64_bits_wide_only_when_they_must_be(n, dtype):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, 1]) + fd.define_tensor([1, -1]))
    assert lowered(fd, meta(n, 1), meta(1, n)).index_dtype is dtype


def test_combining_wide_partial_results_leaves_registers_for_more_blocks():
    with FusionDefinition() as fd:
        fd.add_output(ops.var(fd.define_tensor([-1] * 3, dtype=torch.bfloat16), [1]))
    (kernel,) = fd.explain([meta(16, 4096, 320, dtype=torch.bfloat16)], target="cuda").kernels
    assert kernel.resources[0].registers <= 64
