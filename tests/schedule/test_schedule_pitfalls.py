"""Schedules that other compilers have got wrong, on the CPU, in the simulator and on CUDA."""

import pytest
import torch
from support.fuzzing.trials import execute

from fuser_dsl import FusionDefinition, MemoryType, ops, schedule


def ar(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def reduction(op, rank=1):
    """A definition, its input, and `op` of that over the last axis."""
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1] * rank)
        result = op(x, [rank - 1])
        fd.add_output(result)
    return fd, x, result


def result(fd, back_end, *args, dynamic=False):
    (output,) = execute(fd, args, back_end, dynamic=range(9) if dynamic else ())
    return output.tolist()


@pytest.mark.parametrize("n", [37, 1037])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_rfactor_of_an_uneven_split(back_end, n, dynamic):
    fd, _, total = reduction(ops.sum)
    total.split(0, 8).rfactor([1]).set_memory_type(MemoryType.global_)
    assert result(fd, back_end, ar(n) + 1, dynamic=dynamic) == n * (n + 1) / 2
    total.split(0, 2).rfactor([1]).compute_at(total, 1)
    assert result(fd, back_end, ar(n) + 1, dynamic=dynamic) == n * (n + 1) / 2


@pytest.mark.parametrize("factor", [2, 4])
@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
def test_an_uneven_split_of_an_inner_loop_stays_in_its_tile(back_end, factor, order):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for tensor in ops.set(x), ops.sum(x, [0]):
            fd.add_output(tensor)
            tensor.split(0, 3).split(1, factor).reorder(order)
    copy, total = execute(fd, [ar(12)], back_end)
    assert (copy.tolist(), total.item()) == (ar(12).tolist(), 66)


@pytest.mark.parametrize("factor", [2, 4])
def test_an_uneven_split_across_a_broadcast(back_end, factor):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1, -1])
        doubled = x * 2
        total = ops.sum(ops.broadcast(doubled, [False, True]) + y, [0, 1])
        fd.add_output(total)
    total.merge(0).split(0, 3).split(1, factor)
    doubled.compute_at(total, 2)
    assert result(fd, back_end, ar(12), torch.ones(12, 5)) == 2 * 66 * 5 + 60


@pytest.mark.parametrize("memory", [MemoryType.local, MemoryType.shared])
@pytest.mark.parametrize("dynamic", [False, True])
def test_more_stages_than_iterations(back_end, memory, dynamic):
    fd, x, total = reduction(ops.sum)
    tile = x.cache_after()
    total.split(0, 4)
    tile.compute_at(total, 1).set_memory_type(memory).circular_buffer(4)
    for n in (1, 4, 8, 13, 17, 1001):
        assert result(fd, back_end, torch.ones(n), dynamic=dynamic) == n


@pytest.mark.parametrize("rows", ["serial", "grid_x", "block_y"])
def test_idle_lanes_of_a_partial_warp_add_no_zeros(back_end, rows):
    fd, _, top = reduction(ops.max, rank=2)
    top.parallelize(0, rows).parallelize(1, "block_x")
    assert result(fd, back_end, -(ar(2, 11) + 1)) == [-1, -12]


@pytest.mark.parametrize("threads", [1, 31, 33, 40, 96, 1000])
def test_a_block_reduction_over_any_number_of_threads(back_end, threads):
    fd, _, total = reduction(ops.sum)
    total.parallelize(0, "block_x")
    assert result(fd, back_end, ar(threads) + 1) == threads * (threads + 1) / 2


@pytest.mark.parametrize("inner", ["serial", "vectorize"])
@pytest.mark.parametrize("n", [10, 1001])
def test_a_consumer_under_a_split_loop_of_symbolic_length(back_end, inner, n):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        c = a + b
        d = 2 * c
        e = d + a
        fd.add_output(e)
    d.split(0, 4).parallelize(1, inner)
    schedule.transform_like(d)
    schedule.parallelize_like(d)
    c.compute_at(e, 1)
    assert result(fd, back_end, ar(n), ar(n), dynamic=True) == (5 * ar(n)).tolist()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("rows", ["grid_x", "serial"])
def test_reductions_back_to_back(back_end, grouped, rows):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        sums = [ops.sum(x, [1], keepdim=True), ops.sum(2 * x, [1], keepdim=True)]
        y = sums[0] + sums[1] + x
        fd.add_output(y)
    y.split(0, 2).parallelize(0, rows).parallelize(1, "block_y").parallelize(2, "block_x")
    schedule.transform_like(y)
    schedule.parallelize_like(y)
    if grouped:
        schedule.group_reductions(fd.tensors(op="sum"))
    schedule.inline_most()
    for _ in range(200 if back_end == "cuda" else 1):
        assert result(fd, back_end, torch.ones(8, 64)) == [[193] * 64] * 8


@pytest.mark.parametrize("inlined", [False, True])
def test_padding_keeps_its_bounds_in_a_split_reduction(back_end, inlined):
    with FusionDefinition() as fd:
        padded = ops.pad(fd.define_tensor([-1]), [1, 2], 5.0)
        total = ops.sum(padded, [0])
        fd.add_output(total)
    total.split(0, 4).split(0, 32).parallelize(1, "block_x").parallelize(2, "vectorize")
    partial = total.rfactor([0, 2])
    padded.compute_inline() if inlined else padded.compute_at(partial, 2)
    assert result(fd, back_end, torch.ones(4099)) == 4114


def test_one_pass_softmax_of_a_wholly_masked_chunk(back_end):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        top = ops.max(x, [1], keepdim=True)
        weights = ops.exp(x - top)
        total = ops.sum(weights, [1], keepdim=True)
        fd.add_output(weights / total)
    schedule.online(top, total)
    total.split(-1, 2).rfactor([-1])
    x = torch.tensor([[-torch.inf, -torch.inf, 0, 0], [-torch.inf] * 4])
    (y,) = execute(fd, [x], back_end)
    assert y[0].tolist() == [0, 0, 0.5, 0.5]
    assert y[1].isnan().all()


@pytest.mark.parametrize("shape", [(3, 1), (6, 1024), (5, 3001)])
@pytest.mark.parametrize("memory", [MemoryType.local, MemoryType.shared])
def test_a_row_sum_with_all_seven_primitives(back_end, shape, memory):
    fd, x, total = reduction(ops.sum, rank=3)
    tile = x.cache_after()
    total.merge(0)  # [rows, columns]
    total.split(1, 4).split(1, 64)  # [rows, steps, 64, 4]
    total.reorder({1: 2})  # [rows, 64, steps, 4]
    partial = total.rfactor([2, 3])
    total.parallelize(0, "grid_x").parallelize(1, "block_x")
    partial.parallelize(1, "block_x").compute_at(total, 2)
    tile.compute_at(partial, 3).parallelize(3, "vectorize")
    tile.set_memory_type(memory).circular_buffer(3)

    used = {step.primitive for step in fd._history.steps}
    assert used >= {"split", "merge", "reorder", "compute_at", "rfactor", "parallelize"}
    assert "circular_buffer" in used
    data = torch.randint(-9, 10, (2, *shape)).float()
    assert result(fd, back_end, data) == data.sum(2).tolist()
