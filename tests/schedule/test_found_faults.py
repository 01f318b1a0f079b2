"""Faults that random schedules have found, each with its right value."""

from dataclasses import replace

import pytest
import torch
from support.fuzzing.trials import execute

from fuser_dsl import FusionDefinition, ScheduleError, ops, schedule
from fuser_dsl.codegen.targets import cpu_target


def test_a_value_passed_through_global_memory_is_read_after_the_barrier(back_end):
    with FusionDefinition() as fd:
        x = fd.define_tensor([231])
        top = ops.max(x, [0], keepdim=True)
        fd.add_output(x - top)
    top.split(0, 40).parallelize(1, "block_x").set_memory_type("global")
    schedule.transform_like(top)
    schedule.parallelize_like(top)
    x = torch.randn(231)
    assert torch.equal(execute(fd, [x], back_end)[0], x - x.max())
    assert "__restrict__ max" not in fd.explain([x], target="cuda").kernels[0].code


def test_a_reshape_inlined_into_a_longer_axis_is_not_replayed_on_it(back_end):
    with FusionDefinition() as fd:
        x, last = fd.define_tensor([8, 2]), fd.define_tensor([1])
        flat = ops.reshape(x, [-1])
        fd.add_output(ops.cat([flat, last], 0))
    flat.compute_inline()
    schedule.transform_like(x)
    args = [torch.randn(8, 2), torch.randn(1)]
    assert torch.equal(execute(fd, args, back_end)[0], torch.cat([args[0].view(-1), args[1]]))


def test_an_index_that_wraps_around_is_not_read_as_consecutive():
    """LLVM's loop vectorizer got this wrong, for AVX-512."""
    with FusionDefinition() as fd:
        x = fd.define_tensor([12, 12])
        edged = ops.repeat_edge(x)
        y = ops.compute((12, 12), lambda i, j: edged[(i + 1) % 12, j - 2] + edged[i, j + 4])
        fd.add_output(y)
    y.tile({0: 4, 1: 2})
    x.cache_after().compute_at(y, 2).merge(2)
    row, columns = torch.randn(12), torch.arange(12)
    expected = row[(columns - 2).clamp(min=0)] + row[(columns + 4).clamp(max=11)]
    assert torch.equal(fd.execute([row.expand(12, 12)])[0], expected.expand(12, 12))


def test_a_long_chain_of_functions_compiles():
    with FusionDefinition() as fd:
        t = fd.define_tensor([-1])
        for _ in range(6):
            t = ops.tanh(ops.exp(t))
        fd.add_output(t)
    expected = x = torch.randn(67)
    for _ in range(6):
        expected = expected.exp().tanh()
    torch.testing.assert_close(fd.execute([x])[0], expected)


def test_float64_constants_keep_all_their_bits(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1], dtype=torch.float64) * 2.0**-60)
    x = torch.ones(3, dtype=torch.float64, device=device)
    assert torch.equal(fd.execute([x])[0], x * 2.0**-60)
    bits = torch.tensor(2.0**-60, dtype=torch.float64).view(torch.int64).item()
    assert str(bits) in fd.explain([x], target="cuda").kernels[0].code


def test_a_reduction_across_blocks_can_be_explained():
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(fd.define_tensor([-1, -1]), [1]).named("total"))
    (kernel,) = fd.explain([torch.empty(2, 2**22, device="meta")], target="cuda").kernels
    assert kernel.tensors["total"].storage_shape == (2,)


def test_a_tile_far_larger_than_its_tensor_takes_only_the_tensors_memory():
    with FusionDefinition() as fd:
        doubled = fd.define_tensor([-1, -1]) * 2
        fd.add_output(y := doubled + 1)
    doubled.compute_at(y.split(0, 2**31 - 1).parallelize(0, "grid_x"), 1)
    x = torch.randn(20, 30)
    assert torch.equal(fd.execute([x])[0], x * 2 + 1)
    doubled.set_memory_type("local")
    with pytest.raises(ScheduleError, match="bytes in each thread"):
        fd.execute([x])


def test_a_mirrored_read_gets_a_window(back_end):
    with FusionDefinition() as fd:
        e = ops.exp(fd.define_tensor([-1])).named("e")
        edged = ops.mirror_edge(e)
        fd.add_output(y := ops.compute(e.shape(), lambda i: edged[i - 2] + edged[i + 1]))
    e.compute_at(y.split(0, 8), 1)
    x = torch.randn(41)
    padded = torch.nn.functional.pad(x.exp()[None], (2, 1), mode="reflect")[0]
    torch.testing.assert_close(execute(fd, [x], back_end)[0], padded[:-3] + padded[3:])
    assert fd.explain([x]).kernels[0].tensors["e"].storage_shape[0] <= 8 + 3 + 2


def test_inline_most_means_the_fusion_last_defined_or_scheduled():
    def chain():
        with FusionDefinition() as fd:
            fd.add_output(ops.neg(ops.exp(fd.define_tensor([8])).named("e")))
        return fd

    first = chain()
    first["e"].split(0, 2)
    second = chain()
    schedule.inline_most()
    assert ("allocate" in first.loop_nest(), "allocate" in second.loop_nest()) == (True, False)


@pytest.mark.parametrize("value", ["a", None, 0, 2.0])
def test_bad_params_are_refused(value):
    with FusionDefinition() as fd:
        fd.add_output(ops.neg(fd.define_tensor([64])))
    with pytest.raises(ScheduleError, match="vector must be an int of 1 or more"):
        fd.auto_schedule([torch.empty(64)], vector=value)


def test_avx512_code_never_takes_a_mask_from_sign_bits():
    """That instruction reaches only 16 registers, and LLVM has given it one of the other 16."""
    with FusionDefinition() as fd:
        fd.add_output(y := ops.neg(fd.define_tensor([300])))
    y.split(0, 7).parallelize(0, "grid_x").parallelize(1, "vectorize")
    avx512 = replace(cpu_target(), arch="x86-64-v4", vector_bytes=64)
    code = fd.explain([torch.empty(300)], target=avx512).kernels[0].code
    assert "{%k" in code
    assert "movmsk" not in code


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_chain_that_reuses_its_values_compiles(dtype, device):
    """Written out as a tree it has 2**60 nodes, and TVM would walk them all."""

    def chain(a, b, where):
        for _ in range(60):
            a, b = where(b > a, b, a), a - b
        return a

    with FusionDefinition() as fd:
        fd.add_output(chain(*(fd.define_tensor([-1], dtype=dtype) for _ in "ab"), ops.where))
    args = [torch.randint(-9, 9, (100,), device=device).to(dtype) for _ in "ab"]
    fd.explain(args, target="cuda").precompile()
    torch.testing.assert_close(fd.execute(args)[0], chain(*args, torch.where))


def test_an_online_sum_inside_a_vector_of_rows_has_a_level_for_each(back_end):
    with FusionDefinition() as fd:
        top = ops.max(x := fd.define_tensor([-1, -1]), [1], keepdim=True)
        fd.add_output(total := ops.sum(ops.exp(x - top), [1]))
    schedule.online(top, total.split(1, 4), axis=1)
    schedule.transform_like(total.split(0, 4).parallelize(1, "vectorize"))
    schedule.parallelize_like(total)
    schedule.inline_most()
    given = torch.randn(6, 11) * 5
    expected = (given - given.amax(1, keepdim=True)).exp().sum(1)
    torch.testing.assert_close(execute(fd, [given], back_end)[0].cpu(), expected)


def test_skipping_in_the_second_half_of_an_online_sum_is_refused():
    with FusionDefinition() as fd:
        top = ops.max(x := fd.define_tensor([-1, -1]), [1], keepdim=True)
        fd.add_output(total := ops.sum(ops.exp(x - top), [1]))
    schedule.online(top, total.split(1, 4), axis=1)
    total.rfactor([1])
    with pytest.raises(ScheduleError, match="adds up partial sums"):
        schedule.skip_masked([total])
