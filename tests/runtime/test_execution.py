"""Any tensors that PyTorch can make, and any shape of plan, give the right answer."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuser_dsl import (
    DataType,
    FuserError,
    FusionDefinition,
    ParallelType,
    ops,
    settings,
    stats,
    testing,
)
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.runtime import kernels
from fuser_dsl.runtime.executor import recording


def numbered(*shape, device="cpu"):
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32, device=device).view(shape)


def test_one_definition_serves_every_layout(define, device):
    base = numbered(16, 64, device=device)
    fd = define(lambda x: x + 1, base)
    layouts = [
        base,
        base.t(),
        base.flatten()[1:961].view(15, 64),
        base[:, 1:],
        base[:, ::2],
        base[:1].expand(16, 64),
        base[:1].as_strided((1, 64), (99, 1)),
        base[:0],
        torch.complex(base, base).conj().imag,
        torch.nn.Parameter(base),
    ]
    for x in layouts * 2:
        (y,) = fd.execute([x])
        assert torch.equal(y, x + 1)
        assert not y.requires_grad


def test_elements_at_odd_addresses_are_read(define):
    x = torch.frombuffer(bytearray(257), dtype=torch.float32, offset=1)
    assert torch.equal(define(lambda x: x + 1, x).execute([x])[0], torch.ones(64))


def test_empty_outputs_take_no_kernel_and_empty_sums_are_zero(define, device):
    fd = define(lambda x: ops.sum(x, [1]), torch.ones(1, 1))
    assert not fd.explain([torch.ones(0, 3)]).kernels
    assert fd.execute([torch.ones(0, 3, device=device)])[0].shape == (0,)
    assert fd.execute([torch.ones(2, 0, device=device)])[0].tolist() == [0, 0]


def test_a_host_tensor_of_rank_0_joins_tensors_anywhere(define, device):
    x, y = numbered(8, device=device), torch.tensor(3.0)
    product, doubled = define(lambda x, y: (x * y, y * 2), x, y).execute([x, y])
    assert torch.equal(product, x * 3)
    assert doubled.item() == 6


def test_outputs_may_be_inputs_and_may_repeat(define):
    x = numbered(8)
    same, first, second = define(lambda x: (x, y := -x, y), x).execute([x])
    assert same is x
    assert torch.equal(first, -x)
    assert torch.equal(second, -x)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.permute(x, [1, 0]), lambda x: x.t()),
        (lambda x: ops.reshape(x, [2, -1, 3]), lambda x: x.view(2, -1, 3)),
        (lambda x: x[1:, 2::2], lambda x: x[1:, 2::2]),
        (lambda x: ops.broadcast_in_dim(x[2], [5, 6], [1]), lambda x: x[2].expand(5, 6)),
    ],
)
def test_a_view_takes_no_kernel(define, ours, theirs):
    x = numbered(5, 6)[1:]
    fd = define(ours, x)
    testing.assert_plan(fd, [x], kernels=0)
    (y,) = fd.execute([x])
    assert torch.equal(y, theirs(x))
    assert y.data_ptr() == theirs(x).data_ptr()


def test_what_is_not_a_view_is_copied(define):
    x = numbered(4, 6).t()
    flat, same = define(lambda x: (ops.reshape(x, [-1]), ops.set(x)), x).execute([x])
    assert torch.equal(flat, x.flatten())
    assert torch.equal(same, x)
    assert same.data_ptr() != x.data_ptr()


def test_library_calls_run_between_kernels_on_views(define, device):
    x, y = torch.randn(2, 8, 8, device=device)
    fd = define(lambda x, y: ops.tanh(ops.matmul(x * 2, ops.permute(y, [1, 0]))), x, y)
    testing.assert_plan(fd, [x, y], kernels=2, library_calls=["matmul"])
    with torch.autocast(device):
        (z,) = fd.execute([x, y])
    torch.testing.assert_close(z, torch.tanh(x * 2 @ y.t()))


def test_a_scalar_may_give_a_size_and_a_negative_bound(device):
    with FusionDefinition() as fd:
        count, start = fd.define_scalar(DataType.Int), fd.define_scalar(DataType.Int)
        fd.add_output(ops.iota(count)[start:] * 2)
    for count, start in [(5, 1), (7, -2), (5, 1)]:
        (y,) = fd.execute([count, start], device=device)
        assert torch.equal(y, torch.arange(count, device=device)[start:] * 2)


def test_updates_see_the_old_values_of_every_input(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([4, 4]), fd.define_tensor([4, 4])
        fd.add_output(ops.permute(y, [1, 0]), x)
        fd.add_output(ops.permute(x, [1, 0]) + x, y)
        fd.add_output(x[1])
    a, b = numbered(4, 4, device=device), -numbered(4, 8, device=device)[:, ::2]
    for _ in range(2):
        old_a, old_b = a.clone(), b.clone()
        (row,) = fd.execute([a, b])
        assert torch.equal(a, old_b.t())
        assert torch.equal(b, old_a.t() + old_a)
        assert torch.equal(row, old_a[1])


def test_eight_threads_share_one_fusion_and_compile_each_kernel_once(define, cache, device):
    fd = define(lambda x: ops.sum(x * x, [1]), torch.ones(1, 1))
    together, before = threading.Barrier(8), stats()

    def work(number):
        together.wait()
        for step in range(25):
            x = torch.full((4, 64 + number % 2), float(number + step), device=device)
            assert torch.equal(fd.execute([x])[0], (x * x).sum(1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert stats().compiles - before.compiles == 2
    assert stats().launches - before.launches == 200


def test_a_warm_call_plans_nothing_until_something_changes(define, monkeypatch, capsys):
    x = numbered(8)
    fd = define(lambda x: x + 1, x)
    fd.execute([x])

    def planned():
        fd.execute([x])
        return "launch pointwise(x)" in capsys.readouterr().out

    monkeypatch.setenv("FUSER_DSL_DUMP", "segments")
    assert [planned(), planned()] == [True, False]
    settings.invalidate()
    assert [planned(), planned()] == [True, False]
    monkeypatch.setenv("FUSER_DSL_TUNING", "require")
    with pytest.raises(FuserError, match="no tuned result"):
        fd.execute([x])


def test_every_stage_can_be_dumped(define, monkeypatch, capsys):
    x = numbered(8)
    fd = define(lambda x: x + 1.0625, x)  # math that no other test has left a kernel for
    kernel = fd.explain([x]).kernels[0]
    monkeypatch.setenv("FUSER_DSL_DUMP", "Params, loops,tir,code")
    fd.execute([x])
    printed = capsys.readouterr().out
    assert all(str(text) in printed for text in (kernel.params, kernel.loop_nest, kernel.tir))
    assert kernel.code in printed
    monkeypatch.setenv("FUSER_DSL_DUMP", "ptx")
    with pytest.raises(FuserError, match=r"names 'ptx'\. Choose from segments, params"):
        fd.execute([x])


def test_recording_sees_warm_calls_and_other_threads(define):
    x = numbered(8)
    fd = define(lambda x, y: y + 1, x, x)
    fd.execute([-x, x])
    with recording() as launches, recording(whole=True) as calls, ThreadPoolExecutor(1) as pool:
        pool.submit(fd.execute, [-x, x]).result()
    fd.execute([-x, x])
    ((problem, scheduler, (argument,)),) = launches
    assert scheduler.name == "pointwise"
    assert argument is x
    assert [call.problem.math.digest for call in calls] == [problem.math.digest]


def test_poison_is_overwritten_by_a_whole_kernel(define):
    x = numbered(8)
    math = define(lambda x: x + 1, x)._math()
    run = kernels.compiled(Schedule.initial(math), problem_for(math, [x]), poison=True)
    assert torch.equal(run([x])[0], x + 1)
    assert kernels.poisoned(problem_for(math, [x]).target, (3,), (1,), torch.bfloat16).isnan().all()


def test_an_executor_that_has_run_can_be_copied(define):
    x = numbered(8)
    executor = define(lambda x: x + 1, x)._executor()
    executor([x])
    assert torch.equal(copy.deepcopy(executor)([x])[0], x + 1)


def test_a_hand_schedule_decides_the_layout_of_its_output(define):
    x = numbered(4, 6)
    fd = define(lambda x: (x + 1).named("y"), x)
    fd["y"].set_allocation_domain([1, 0]).parallelize(0, ParallelType.grid_x)
    (y,) = fd.execute([x])
    assert torch.equal(y, x + 1)
    assert y.stride() == (1, 4)


@pytest.mark.slow
def test_more_elements_than_32_bits_can_count(device):
    with FusionDefinition() as fd:
        x, y = (fd.define_tensor(shape, dtype=torch.uint8) for shape in ([-1, 1], [1, -1]))
        fd.add_output(x + y)
    for n in (8, 9, 10, 11, 46341):
        ones = torch.ones(n, 1, dtype=torch.uint8, device=device)
        (z,) = fd.execute([ones, ones.t()])
        assert z.min() == z.max() == 2


@pytest.mark.gpu
def test_a_reduction_across_blocks_runs_in_graphs_and_on_many_streams(define):
    x = torch.ones(1 << 22, device="cuda")
    fd = define(lambda x: ops.sum(x, [0]), x)
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        (captured,) = fd.execute([x])
    x.fill_(2)
    torch.cuda.synchronize()
    totals = []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 5:
        with torch.cuda.stream(stream):
            totals += fd.execute([x])
        graph.replay()
    torch.cuda.synchronize()
    assert {total.item() for total in [captured, *totals]} == {2.0**23}
