"""CUDA kernels run from any thread, and in graphs that are replayed at once."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuser_dsl import fuse, ops
from fuser_dsl.runtime import workspace

pytestmark = pytest.mark.gpu


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def has_context():
    context = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
    return bool(context)


@pytest.mark.parametrize("way", ["execute", "fuse", "backend"])
def test_a_warm_call_may_be_the_first_thing_that_a_thread_does(way, define):
    x = torch.ones(1 << 20, device="cuda")
    fd = define(lambda x: ops.sum(x * 2, [0]), x)
    total = {
        "execute": lambda x: fd.execute([x])[0],
        "fuse": fuse(lambda x: (x * 2).sum()),
        "backend": torch.compile(lambda x: (x * 2).sum(), backend="fuser_dsl"),
    }[way]
    for _ in range(5):
        total(x)
    assert in_a_new_thread(lambda: (has_context(), total(x).item())) == (False, 2.0**21)


@pytest.mark.parametrize("reserve", ["ample", "spent"])
def test_graphs_captured_on_one_stream_may_be_replayed_at_once(reserve):
    total, side = fuse(lambda x: x.sum(0)), torch.cuda.Stream()
    inputs = [torch.ones(65536, 64, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        total(inputs[0])
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph, x in zip(graphs, inputs, strict=False):
        with torch.cuda.graph(graph, stream=side):
            if reserve == "spent":
                workspace.counters(workspace._by_device[x.device.index]._unused or 1, x.device)
            outputs += [total(x) for _ in range(20)]
    streams = [torch.cuda.Stream() for _ in graphs]
    for turn in range(1, 51):
        for x in inputs:
            x.fill_(turn)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(side):
            uncaptured = [total(inputs[2]) for _ in range(5)]
        torch.cuda.synchronize()
        assert torch.stack(outputs + uncaptured).unique().tolist() == [65536 * turn]


def test_each_stream_and_each_captured_launch_has_counters_of_its_own():
    device, side = torch.device("cuda", 0), torch.cuda.Stream()
    held = [workspace.counters(4, device)]
    assert workspace.counters(4, device) is held[0]
    with torch.cuda.stream(side):
        held.append(workspace.counters(4, device))
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
        held += [workspace.counters(4, device) for _ in range(2)]
        torch.ones(1, device=device)
    held.append(workspace.counters(1 << 20, device))
    assert len({x.data_ptr() for x in held}) == 5
    assert not torch.cat(held).any()
