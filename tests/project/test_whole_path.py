"""One kernel, from a hand schedule through the tuner and two compilers, to a bare process."""

import subprocess
import sys

import numpy as np
import torch
from support.eager import gradients
from torch import nn
from torch.profiler import profile

import fuser_dsl
from fuser_dsl import testing, tuning
from fuser_dsl.pytorch import report

ROWS, WIDTH = 64, 256


def norm(x, w):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w


def forward(fd, knobs):
    out = fd.find("output", -1)
    sums = [t for t in fd.tensors("sum") if t.loop_names == ("i0", "r1")]
    lanes = knobs.choice("lanes", [32, 64])
    kind = "block_x" if knobs.target.is_cuda else "vectorize"
    fd.sched.compute_inline(fd.intermediates())
    for tensor in (out, *sums):
        tensor.split(1, lanes).parallelize(0, "grid_x").parallelize(2, kind)
    fd.sched.inline_at(out, 1, best_effort=True, selected_tensors=sums)


def backward(fd, knobs):
    forward(fd, knobs)
    (columns,) = (t for t in fd.tensors("sum") if t.loop_names == ("r0", "i1"))
    columns.split("i1", 32).reorder(["i1.outer", "r0"]).parallelize("i1.outer", "grid_x")
    columns.parallelize("i1.inner", "block_x" if knobs.target.is_cuda else "vectorize")


class Model(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.norm = lambda *args: fused(*args)  # Dynamo 2.11 fails on `fused` as an attribute
        self.w = nn.Parameter(torch.randn(WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.project(self.norm(x, self.w))


BARE = """
import sys
sys.modules.update(dict.fromkeys(["torch", "tvm", "fuser_dsl"]))
import numpy as np, tvm_ffi

x, w = np.load("x.npy"), np.load("w.npy")
tvm_ffi.load_module("./norm.so")["norm"](x, w, y := np.empty_like(x))
np.save("y.npy", y)
"""


def test_a_norm_goes_from_its_schedule_to_production(tmp_path, device):
    fused = fuser_dsl.fuse(norm, schedule=forward, backward_schedule=backward)
    model = Model(fused).to(device)
    x, w = torch.randn(ROWS, WIDTH, device=device, requires_grad=True), model.w
    close = {"rtol": 1e-4, "atol": 1e-4}
    with testing.isolated_cache():
        searches = tuning.tune(fused, [x, w], trials=2).kernels
        assert [(k.scheduler, k.measured) for k in searches] == [("manual", 2)] * 2
        torch.testing.assert_close(gradients(fused, [x, w]), gradients(norm, [x, w]), **close)
        kernels = [fused.explain(x, w, backward=b).kernels[0] for b in (False, True)]
        for kernel, search in zip(kernels, searches, strict=True):
            assert f"inner in {search.params['lanes']}:" in kernel.loop_nest

        for backend in ("fuser_dsl", "inductor"):
            torch.compiler.reset()
            compiled = torch.compile(model, backend=backend, fullgraph=True)
            torch.testing.assert_close(compiled(x), model.project(norm(x, w)), **close)
            with profile() as profiler:
                compiled(x).backward(x.detach())
            assert {k.name for k in kernels} <= {event.name for event in profiler.events()}
            assert [k.origin for k in report(compiled, x).kernels] == ["manual"]

        path = fuser_dsl.export(fused, [x, w], tmp_path / "norm.so", dynamic={"x": [0]})
    library, x, w = fuser_dsl.load(path), torch.randn(5, WIDTH, device=device), w.detach()
    assert [(k["name"], k["origin"]) for k in library.manifest["kernels"]] == [
        (kernels[0].name, "manual")
    ]
    torch.testing.assert_close(library(x, w), norm(x, w), **close)
    if device == "cpu":
        np.save(tmp_path / "x.npy", x.numpy())
        np.save(tmp_path / "w.npy", w.numpy())
        subprocess.run([sys.executable, "-c", BARE], cwd=tmp_path, check=True)
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), norm(x, w), **close)
