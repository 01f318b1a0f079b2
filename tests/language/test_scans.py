"""Scans, conditional reductions and top-k: the stages that carry something along an axis."""

from itertools import pairwise
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

from fuser_dsl import DefinitionError, FusionDefinition, ScheduleError, ops, testing
from fuser_dsl.ir.expr import find
from fuser_dsl.lowering import nest


def recurrence(dim=1):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        _, h = ops.scan((a, b), dim, lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))
        fd.add_output((h.named("h") * 2).named("out"))
    return fd


def stepped(a, b):
    states = [b[:, 0].double()]
    for t in range(1, a.size(1)):
        states.append(states[-1] * a[:, t] + b[:, t])
    return torch.stack(states, 1).float()


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", [(3, 1), (37, 333), (1, 9001)])
def test_a_recurrence_keeps_its_order(device, shape, dim):
    a, b = torch.rand(shape, device=device), torch.randn(shape, device=device)
    args = [x.T.contiguous() for x in (a, b)] if dim == 0 else [a, b]
    testing.assert_plan(fd := recurrence(dim), args, kernels=1, library_calls=[])
    assert_close(fd.execute(args)[0].movedim(dim, 1), 2 * stepped(a, b))


def test_blocks_threads_and_lanes_share_one_row(device):
    fd = recurrence()
    fd["h"].split(1, 4).split(1, 96).outer_split(1, 3)
    for axis, kind in {0: "grid_x", 1: "grid_y", 3: "block_x", 4: "vectorize"}.items():
        fd["h"].parallelize(axis, kind)
    a, b = torch.rand(2, 2501, device=device), torch.randn(2, 2501, device=device)
    assert_close(fd.execute([a, b])[0], 2 * stepped(a, b))


def test_a_scan_starts_from_its_first_element(device):
    with FusionDefinition() as fd:
        fd.add_output(ops.scan(fd.define_tensor([-1]), 0, lambda left, right: left))
    assert fd.execute([torch.arange(5.0, 300, device=device)])[0].eq(5).all()


def test_a_half_is_carried_in_float32(device):
    with FusionDefinition() as fd:
        fd.add_output(ops.cumsum(fd.define_tensor([-1], dtype=torch.bfloat16), 0))
    assert fd.execute([torch.ones(4096, dtype=torch.bfloat16, device=device)])[0][-1] == 4096


def test_the_combiner_is_part_of_the_math_and_of_its_source():
    fd, names = recurrence(), {}
    exec(fd.repro_script_for(), names)
    with FusionDefinition() as other:
        a, b = other.define_tensor([-1, -1]), other.define_tensor([-1, -1])
        other.add_output(ops.scan((a, b), 1, lambda p, q: (p[0] * q[0], p[1] + q[1]))[1] * 2)
    assert names["fd"].fusion == fd.fusion != other.fusion


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h: h.merge(0), "cannot be merged"),
        (lambda h: h.reorder({2: 1}), "must stay in their order"),
        (lambda h: h.parallelize(2, "grid_y"), "only the outermost bound to the grid"),
        (lambda h: h.parallelize(1, "vectorize"), "only the innermost vectorized"),
        (lambda h: h.compute_inline(), "cannot be inlined"),
    ],
)
def test_a_step_that_would_lose_the_order_is_refused(step, message):
    with pytest.raises(ScheduleError, match=message):
        step(recurrence()["h"].split(1, 8))


def test_a_reader_cannot_enter_a_thread_s_own_loops():
    fd = recurrence()
    fd["out"].split(1, 8).parallelize(1, "block_x")
    with pytest.raises(ScheduleError, match="can share at most 2 loops"):
        fd["h"].compute_at(fd["out"], 3)


def test_a_combiner_cannot_read_tensors():
    with FusionDefinition() as fd, pytest.raises(DefinitionError, match="only its arguments"):
        x = fd.define_tensor([4])
        ops.scan(x, 0, lambda left, right: left + right + x[0])


def ragged_sums():
    with FusionDefinition() as fd:
        values, offsets = fd.define_tensor([-1]), fd.define_tensor([-1], dtype=torch.int64)
        k = ops.reduce_axis(values.size(0))
        inside = lambda i: (k >= offsets[i]) & (k < offsets[i + 1])  # noqa: E731
        fd.add_output(
            ops.compute([offsets.size(0) - 1], lambda i: ops.sum(values[k], k, where=inside(i)))
        )
    return fd


def test_ragged_rows_cost_what_they_hold(device):
    values, ends = torch.randn(3000, device=device), [0, 5, 5, 1200, 2999]
    values[-1] = nan
    args = [values, torch.tensor(ends, device=device)]
    (kernel,) = ragged_sums().explain(args).kernels
    loops = [
        s for launch in kernel._launch.variant.program.launches for s in nest.walk(launch.body)
    ]
    assert any(
        find("load", s.start) and find("load", s.stop) for s in loops if isinstance(s, nest.For)
    )
    wanted = torch.stack([values[a:b].sum() for a, b in pairwise(ends)])
    assert_close(ragged_sums().execute(args)[0], wanted, atol=1e-4, rtol=1e-4)


def test_a_condition_guards_the_reads_under_it(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        k = ops.reduce_axis(3)
        fd.add_output(ops.compute(x.shape(), lambda i: ops.max(x[i - k], k, where=k <= i)))
    x = torch.tensor([-3.0, -9, -8, -7, 1], device=device)
    assert fd.execute([x])[0].tolist() == [-3, -3, -3, -7, 1]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_top_k_orders_values_as_pytorch_does_and_takes_each_place_once(device, dtype, largest):
    x = torch.tensor([[4, nan, -inf, 4, 0, -2.5, inf], [1, 1, 1, 1, 1, -nan, 1]], device=device)
    x = (x if dtype.is_floating_point else x.nan_to_num(7, 2**30, -(2**31))).to(dtype)
    with FusionDefinition() as fd:
        for result in ops.topk(fd.from_pytorch(x), 5, 1, largest, True):
            fd.add_output(result)
    testing.assert_plan(fd, [x], kernels=1, library_calls=[])
    values, places = fd.execute([x])
    assert_close(values, x.cpu().topk(5, 1, largest).values.to(device), equal_nan=True)
    assert_close(x.gather(1, places), values, equal_nan=True)
    assert all(len(set(row)) == 5 for row in places.tolist())
