"""Loops over chunks, on one device."""

import pytest
import torch

from fuser_dsl import FusionDefinition, ops, stats, testing
from fuser_dsl.multidevice import MultiDeviceExecutor, MultiDeviceExecutorParams
from fuser_dsl.planning import host


def mlp(chunks, name="x", axis=0):
    with FusionDefinition() as fd:
        x, up, down = (fd.define_tensor([-1, -1], name=name) for name in ("x", "up", "down"))
        hidden = ops.relu(ops.matmul(x, up)).named("hidden")
        fd.add_output(ops.matmul(hidden, down).named("y"))
    fd[name].outer_split(axis, chunks).parallelize(axis, "stream")
    return fd


def arguments(device, rows=12, width=8):
    shapes = (rows, width), (width, 6 * width), (6 * width, 12)
    return [torch.randn(shape, device=device) / width**0.5 for shape in shapes]


def loops(fd, args):
    body = fd.explain(args).host_program.body
    return [s for s in body if isinstance(s, host.For) and s.index.name == "chunk"]


@pytest.mark.parametrize(
    ("name", "axis", "launches"), [("x", 0, 6), ("y", 0, 6), ("y", 1, 1), ("hidden", 1, 6)]
)
def test_chunks_give_the_whole_result(name, axis, launches, device):
    fd, args, before = mlp(6, name, axis), arguments(device), stats()
    testing.assert_matches(fd, args)
    assert stats().launches - before.launches == launches
    assert [loop.count for loop in loops(fd, args)] == [6]


def test_results_are_written_in_place():
    (loop,) = loops(mlp(3), arguments("cpu"))
    assert not any(isinstance(statement, host.Copy) for statement in loop.body)


def test_chunks_of_different_axes_take_two_loops(device):
    fd = mlp(2, "up", 1)
    fd["y"].outer_split(0, 3).parallelize(0, "stream")
    testing.assert_matches(fd, arguments(device))
    assert [loop.count for loop in loops(fd, arguments(device))] == [2, 3]


def test_a_chunk_knows_its_place_and_may_be_misaligned(device):
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, -1]), fd.define_scalar()
        fd.add_output(y := ops.triu(x) * scale + ops.rand_like(x))
    y.parallelize(0, "stream")
    testing.assert_matches(fd, [torch.randn(5, 1003, device=device), 3.0])


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [2, 4])
def test_a_profile_shows_work_on_several_streams(streams):
    fd, args = mlp(8), arguments("cuda", 2048, 512)
    executor = MultiDeviceExecutor(fd.fusion, MultiDeviceExecutorParams(number_of_streams=streams))
    executor.run(args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        executor.run(args)
        torch.cuda.synchronize()
    ours = [event for event in profile.events() if "fuser_dsl" in event.name]
    assert len(ours) == 8 and len({event.device_resource_id for event in ours}) == streams


@pytest.mark.gpu
def test_chunks_are_ordered_after_the_caller_and_before_what_follows():
    fd, (x, up, down) = mlp(8), arguments("cuda", 2048, 512)
    expected, graph = (x @ up).relu() @ down, torch.cuda.CUDAGraph()
    with torch.cuda.stream(caller := torch.cuda.Stream()):
        caller.wait_stream(torch.cuda.default_stream())
        for scale in (1.0, 2.0, 4.0):
            torch.cuda._sleep(10**7)
            (y,) = fd.execute([x * scale, up, down])
            torch.testing.assert_close(y / scale, expected, rtol=1e-4, atol=1e-4)
            assert torch.cuda.current_stream() == caller
    with torch.cuda.graph(graph):
        (y,) = fd.execute([x, up, down])
    x *= 2
    graph.replay()
    torch.testing.assert_close(y / 2, expected, rtol=1e-4, atol=1e-4)
