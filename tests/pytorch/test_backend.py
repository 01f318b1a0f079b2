"""`torch.compile(backend="fuser_dsl")` on small functions and modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.eager import calls_of, gradients
from torch import nn

import fuser_dsl
from fuser_dsl import testing
from fuser_dsl.pytorch import report
from fuser_dsl.pytorch.program import observing
from fuser_dsl.runtime import timing


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, **options):
    return torch.compile(function, backend="fuser_dsl", **options)


class Block(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width), nn.Dropout(dropout)
        )

    def forward(self, x):
        heads = self.qkv(self.before_attention(x)).chunk(3, -1)
        q, k, v = (h.unflatten(-1, (2, -1)).transpose(1, 2) for h in heads)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


def is_product_or_attention(name):
    return name in ("mm", "addmm", "bmm") or "attention" in name


def test_a_transformer_block_leaves_only_products_and_attention(device):
    ours = Block().to(device)
    theirs, args = copy.deepcopy(ours), [torch.randn(3, 5, 16, device=device, requires_grad=True)]
    with observing() as programs:
        results = gradients(compiled(ours), args)
    torch.testing.assert_close(results, gradients(theirs, args), rtol=1e-4, atol=1e-4)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-4, atol=1e-4)
    assert len(programs) == 2 and all(map(is_product_or_attention, calls_of(programs)))


def test_dynamic_shapes_compile_one_graph(device):
    def function(x, w):
        y = F.linear(F.layer_norm(x, x.shape[-1:]), w) * x.size(1) ** -0.5
        return torch.cat([y[:, 1:], y], 1).softmax(-1).flatten(0, 1) + x.size(0)

    fast, w = compiled(function, dynamic=True), torch.randn(7, 8, device=device, requires_grad=True)
    with observing() as programs:
        for shape in [(3, 5, 8), (4, 9, 8)]:
            args = [torch.randn(shape, device=device, requires_grad=True), w]
            torch.testing.assert_close(gradients(fast, args), gradients(function, args))
    assert len(set(programs)) == 2 and set(calls_of(programs)) == {"mm"}


def test_autocast_and_dropout(device):
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.5)).to(device)
    x = torch.randn(32, 16, device=device)
    with torch.autocast(device, torch.bfloat16), observing() as programs:
        y, kept = compiled(model)(x), model[:2](x) * 2
    y.sum().backward()
    assert y.dtype is torch.bfloat16 and torch.equal(y, kept * (y != 0))
    assert 0.4 < (y != 0).sum() / (kept != 0).sum() < 0.6
    torch.testing.assert_close(model[0].bias.grad, 2.0 * (y != 0).sum(0))
    assert all(map(is_product_or_attention, calls_of(programs)))


def test_a_retained_graph_with_dynamic_shapes():
    x = torch.randn(4, 6, requires_grad=True)
    y = compiled(lambda x: (x @ x.t()).sin().sum(), dynamic=True)(x)
    first, second = (torch.autograd.grad(y, x, retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)


def test_an_optimizer_step(device):
    ours, theirs = (nn.Parameter(torch.ones(33, device=device)) for _ in range(2))
    steps = [torch.optim.AdamW([p], lr=0.1, foreach=False).step for p in (ours, theirs)]
    fast, before = compiled(steps[0]), fuser_dsl.stats().launches
    for _ in range(2):
        ours.grad = theirs.grad = torch.randn(33, device=device)
        fast(), steps[1]()
    torch.testing.assert_close(ours, theirs)
    assert fuser_dsl.stats().launches > before


def test_graph_breaks_changing_numbers_and_fused_functions():
    square = fuser_dsl.fuse(lambda x: fuser_dsl.named(x * x, "square"))

    def function(x, scale):
        return {"y": square(x) * scale if x.sum() > 0 else (x, None)}

    fast = compiled(function)
    for x, scale in [(torch.ones(4), 0.5), (torch.ones(4), 1.5), (-torch.ones(4), 2.5)]:
        torch.testing.assert_close(fast(x, scale), function(x, scale))


def test_max_autotune_tunes_a_graph_on_one_budget_and_runs_it_once(capsys, monkeypatch):
    def function(x, w, steps):
        steps.add_(1)
        return ((x * 3).softmax(1) @ w).sum(1)

    x, w, steps = torch.randn(16, 256), torch.randn(256, 8), torch.zeros(4)
    with testing.isolated_cache():
        monkeypatch.setenv("FUSER_DSL_TUNING", "require")
        fast = compiled(function, options={"tuning_seconds": 0.2})
        for _ in range(3):
            torch.testing.assert_close(fast(x, w, steps), function(x, w, steps.clone()))
        assert steps.tolist() == [3] * 4
        origins = [kernel.origin for kernel in report(fast, x, w, steps).kernels]
    assert len(origins) > 1 and set(origins) == {"tuned"}
    table = capsys.readouterr().err.partition("fuser-dsl tuned a graph:")[2].strip().splitlines()
    assert len(table) == 2 + len(origins)
    assert table[-1].split()[:2] == ["total", str(len(origins))]


def test_unknown_modes_and_options():
    with pytest.raises(RuntimeError, match="no mode 'fastest'"):
        compiled(lambda x: x + 1, mode="fastest")(torch.ones(2))
    with pytest.raises(RuntimeError, match="no option 'seconds'"):
        compiled(lambda x: x + 2, options={"seconds": 1})(torch.ones(2))


def test_the_report_of_a_model(device):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Tanh())))
    with torch.no_grad():
        found = report(compiled(model.to(device)), torch.randn(4, 8, device=device))
    (kernel,) = found.kernels
    assert (kernel.launches, kernel.ops, kernel.shape) == (3, ("tanh",), (4, 8))
    assert kernel.seconds > 0 and kernel.share_of_limit > 0
    assert found.library_calls == {"addmm": 3} and "Left to PyTorch: 3 addmm." in repr(found)


def test_the_limit_counts_only_what_a_gather_reads(monkeypatch):
    def race(rivals, args, traffic, **options):
        counted.append(traffic)
        return timed(rivals, args, traffic=traffic, **options)

    counted, timed = [], timing.race
    monkeypatch.setattr(timing, "race", race)
    picked = fuser_dsl.fuse(lambda x, labels: x[:, 1:].float().flatten(0, 1).gather(1, labels))
    report(picked, torch.randn(2, 5, 1000).bfloat16(), torch.randint(1000, (8, 1)))
    assert counted == [8 * (2 + 8 + 4)]  # a logit, a label and a result for each row


def test_a_result_can_be_updated_in_place():
    x, w = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 8)
    results = [
        gradients(lambda x, f=f: f(x, w).relu_(), [x])
        for f in (compiled(lambda x, w: F.linear(x, w)), F.linear)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN stands in for MKL")
def test_wide_linear_layers_run_in_onednn():
    def heads(x, w, b):
        return F.linear(x, w), F.linear(x.t().contiguous().t(), w, b[::2]), F.linear(x, w[:99])

    fast, w, b = fuser_dsl.fuse(heads), torch.randn(4099, 256), torch.randn(2 * 4099)
    for rows in (128, 3):
        x = torch.randn(rows, 256)
        torch.testing.assert_close(
            fast(x, w, b), heads(x, w, b), atol=1e-4, rtol=1e-4, check_stride=True
        )
    with torch.profiler.profile() as profile:
        fast(x, w, b)
    names = [event.name for event in profile.events()]
    assert (names.count("mkldnn::_linear_pointwise"), names.count("aten::mm")) == (2, 1)


@pytest.mark.gpu
def test_cuda_graph_capture():
    model = Block(dropout=0.5).cuda().requires_grad_(False)
    fast, x = compiled(model), torch.randn(3, 5, 16, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fast(x)
    with torch.cuda.graph(graph, stream=stream):
        y = fast(x)
    x.normal_()
    replays = []
    for _ in range(400):
        graph.replay()
        replays.append(y.clone())
    assert not torch.equal(replays[0], replays[1])
    torch.testing.assert_close(torch.stack(replays).mean(0), model.eval()(x), rtol=0, atol=0.25)
