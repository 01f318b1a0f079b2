"""Updates: what they write, what that costs, and what is refused."""

import pytest
import torch
from torch.testing import assert_close

from fuser_dsl import DefinitionError, FusionDefinition, ScheduleError, fuse, ops, testing
from fuser_dsl.planning import host


def cache_write(also=lambda old: None):
    with FusionDefinition() as fd:
        old, new = fd.define_tensor([-1, -1, -1]).named("old"), fd.define_tensor([-1, -1])
        position = fd.define_tensor([-1], dtype=torch.int64)
        write = lambda b, d: ((b, position[b], d), new[b, d])  # noqa: E731
        fd.add_output(ops.update(old, new.shape(), write, name="cache"), old)
        if (extra := also(old)) is not None:
            fd.add_output(extra)
    return fd


def cache_arguments(device):
    old, new = torch.randn(3, 50, 24, device=device), torch.randn(3, 24, device=device)
    position, wanted = torch.tensor([7, 0, 49], device=device), old.clone()
    wanted[range(3), position] = new
    return [old, new, position], wanted


def histogram(dtype, combine):
    with FusionDefinition() as fd:
        base, values = (fd.define_tensor([-1, 8], dtype=dtype) for _ in range(2))
        rows = fd.define_tensor([-1], dtype=torch.int32)
        add = lambda t, d: ((rows[t], d), values[t, d])  # noqa: E731
        fd.add_output(ops.update(base, values.shape(), add, combine, name="totals"))
    return fd


def moves_whole_tensors(plan):
    copies = [s for s in plan.host_program.statements if isinstance(s, host.Copy | host.Allocate)]
    return bool(copies) or any("cache.base" in kernel.tensors for kernel in plan.kernels)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_cache_is_written_in_place_at_the_cost_of_what_is_written(device, by_hand):
    fd, (args, wanted) = cache_write(), cache_arguments(device)
    if by_hand:
        fd["cache"].split("d", 4).parallelize("b", "grid_x").parallelize(2, "vectorize")
    plan = fd.explain(args)
    assert not moves_whole_tensors(plan)
    assert plan.kernels[0].tensors["cache"].elements_computed == 3 * 24
    version = args[0]._version
    fd.execute(args)
    assert torch.equal(args[0], wanted) and args[0]._version > version


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    "read", [lambda old: ops.sum(old, 1), lambda old: old[:, 7], lambda old: old]
)
def test_the_old_value_is_read_before_it_is_overwritten(device, read, by_hand):
    fd, (args, wanted) = cache_write(read), cache_arguments(device)
    before = args[0].clone()
    (result,) = (fd.manual_execute if by_hand else fd.execute)(args)
    candidates = [x for x in (before.sum(1), before[:, 7], before) if x.shape == result.shape]
    assert any(torch.allclose(result, x, atol=1e-5) for x in candidates)
    assert torch.equal(args[0], wanted)


def test_an_argument_that_shares_the_overwritten_memory_keeps_its_old_value(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(x + ops.flip(y, [0]), x)
    apart = [torch.arange(4096.0, device=device) for _ in range(2)]
    for args in (apart, [torch.arange(4096.0, device=device)] * 2):
        fd.execute(args)
        assert args[0].eq(4095).all()
    assert not moves_whole_tensors(fd.explain(apart))


@pytest.mark.parametrize(
    ("dtype", "combine"),
    [
        *((dtype, "sum") for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int8)),
        (torch.float16, "max"),
        (torch.float64, "prod"),
        (torch.bool, "min"),
    ],
)
def test_no_contribution_is_lost_whatever_is_bound(device, dtype, combine):
    rows = torch.randint(4, (200,), dtype=torch.int32, device=device)
    values = torch.randint(-1, 2, (200, 8), device=device).to(dtype)
    values = values * 2 - 1 if combine == "prod" else values
    fd = histogram(dtype, combine)
    fd["totals"].parallelize("t", "grid_x").parallelize("d", "vectorize")
    testing.assert_matches(fd, [values[:5].clone(), values, rows])


def test_a_place_out_of_range_is_clamped(device):
    rows = torch.tensor([-(2**31), 9], dtype=torch.int32, device=device)
    base, values = torch.zeros(3, 8, device=device), torch.ones(2, 8, device=device)
    (totals,) = histogram(torch.float32, "sum").execute([base, values, rows])
    assert totals[:, 0].tolist() == [1, 0, 1]


def test_of_colliding_overwrites_the_last_wins_on_the_cpu():
    rows, values = torch.zeros(40_000, dtype=torch.int32), torch.randn(40_000, 8)
    (result,) = histogram(torch.float32, None).execute([torch.zeros(2, 8), values, rows])
    assert torch.equal(result[0], values[-1])


@pytest.mark.parametrize("by_hand", [False, True])
def test_atomic_sums_are_reported_and_give_way_to_deterministic_algorithms(by_hand):
    fd = histogram(torch.float32, "sum")
    if by_hand:
        fd["totals"].parallelize("t", "grid_x").parallelize("d", "block_x")
    args = [torch.zeros(3, 8), torch.ones(99, 8), torch.zeros(99, dtype=torch.int32)]
    assert "no fixed order" in repr(fd.explain(args, "cuda"))
    torch.use_deterministic_algorithms(True)
    try:
        assert "no fixed order" not in repr(fd.explain(args, "cuda"))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_condition_skips_points(device):
    with FusionDefinition() as fd:
        bins = fd.define_tensor([-1], dtype=torch.int64)
        count = lambda i: (bins[i], 1, bins[i] >= 0)  # noqa: E731
        fd.add_output(ops.update(ops.full([3], 0, torch.int32), bins.shape(), count, "sum"))
    assert fd.execute([torch.tensor([2, -1, 2, 0, -5], device=device)])[0].tolist() == [1, 0, 2]


def test_its_source_declares_it_again():
    fd, (args, wanted) = cache_write(), cache_arguments("cpu")
    names = {}
    exec(fd.repro_script_for(), names)
    assert names["fd"].fusion == fd.fusion
    assert "cache[" in fd.loop_nest()
    names["fd"].execute(args)
    assert_close(args[0], wanted)


def test_what_cannot_be_an_update_is_refused():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        with pytest.raises(DefinitionError, match="combine is sum, prod, max, min or None"):
            ops.update(x, [2], lambda i: (i, 1.0), "mean")
        with pytest.raises(DefinitionError, match=r"must return \(place, value\)"):
            ops.update(x, [2], lambda i: x[i])
        with pytest.raises(DefinitionError, match="runs from 3 to 4"):
            ops.update(x, [2], lambda i: (i + 3, 1.0))
        written = ops.update(x, [2], lambda i: (i, 1.0), name="written")
        fd.add_output(after := written + 1)
    with pytest.raises(ScheduleError, match="no element of it is final"):
        written.compute_at(after, 1)
    with pytest.raises(ScheduleError, match="both are stored whole"):
        fd["written.base"].compute_inline()


def test_the_loops_of_a_kernel_in_place_show_no_copy():
    fused = fuse(lambda cache, place, new: cache.index_copy_(0, place, new * 2).sum(()) * 0)
    plan = fused.explain(torch.ones(100, 8), torch.tensor([3]), torch.ones(1, 8))
    assert "100" not in str(plan.kernels[0].loop_nest)
