"""Faults that random schedules have found, each with its right value."""

import torch
from support.fuzzing.trials import execute

from fuser_dsl import FusionDefinition, ops, schedule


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
