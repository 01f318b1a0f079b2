"""Hand schedules and tuned results hold wherever a fused function goes."""

import pytest
import torch
from support.eager import gradients
from torch import nn

import fuser_dsl
from fuser_dsl import DefinitionError, InputError, ScheduleError, fuse, named, testing
from fuser_dsl.planning import choice
from fuser_dsl.pytorch import report
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import Winner
from fuser_dsl.tuning.tasks import tasks_of

pytestmark = pytest.mark.filterwarnings("error:fuse")

EPS = 1e-6


def rms_norm(x, w):
    return x * torch.rsqrt(named(x * x, "squares").mean(-1, keepdim=True) + EPS) * w


def forward(fd, knobs):
    fd["squares"].split(1, knobs.choice("tile", [4, 8]))


def backward(fd, knobs):
    fd.tensors("sum")[0].split(1, knobs.choice("tile", [2, 4]))


class Model(nn.Module):
    def __init__(self, norm, device="cpu"):
        super().__init__()
        self.norm = lambda x, w: norm(x, w)  # Dynamo 2.11 takes any descriptor for the class's
        self.w = nn.Parameter(torch.randn(16, device=device))

    def forward(self, x):
        return self.norm(x.sin(), self.w) * 2


def inputs(device="cpu", rows=6):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, 16), 16]]


def slow(way):
    return pytest.param(way, marks=pytest.mark.slow)


def origins(function, *args):
    return sorted(kernel.origin for kernel in report(function, *args).kernels)


def compiled(way, model, **options):
    torch.compiler.reset()
    return (
        fuse(model)
        if way == "fuse"
        else torch.compile(model, backend=way, fullgraph=True, **options)
    )


def pretend_to_tune(fused, args, point=None):
    """Stores one candidate of each search as its winner."""
    for task in tasks_of(fused, args, None):
        best = task.space.candidate({**task.space.first, **(point or {})})
        described = task.key, task.space.name, task.summary, best.params, best.steps
        Store.current().save_winner(Winner(*described, 1.0, 2.0, 1.0, True, True, task.concrete))
    fuser_dsl.settings.invalidate()


def test_a_backward_schedule(device):
    fused, args = fuse(rms_norm, forward, backward), inputs(device)
    torch.testing.assert_close(gradients(fused, args), gradients(rms_norm, args))
    assert origins(lambda: fused(*args).sum().backward()) == ["manual", "manual"]
    assert [k.origin for k in fused.explain(*args, backward=True).kernels] == ["manual"]
    with pytest.raises(ScheduleError, match="<lambda>_backward leaves mm to PyTorch"):
        fuse(lambda x: x @ x.t(), backward_schedule=backward).explain(args[0], backward=True)


@pytest.mark.slow
def test_tuned_knobs_are_used_by_both_schedules():
    fused, args = fuse(rms_norm, forward, backward), inputs()

    def loops():
        return [fused.explain(*args, backward=b).kernels[0].loop_nest for b in (False, True)]

    with testing.isolated_cache():
        first = loops()
        pretend_to_tune(fused, args, {"tile": 4})
        assert [a == b for a, b in zip(first, loops(), strict=True)] == [True, False]
        with choice.tuning_mode("off"):
            assert loops() == first


@pytest.mark.parametrize("way", ["fuse", "fuser_dsl", slow("aot_eager"), slow("inductor")])
def test_hand_schedules_hold_in_a_model(way, device, monkeypatch):
    model = Model(fuse(rms_norm, forward, backward), device)
    plain, fast = Model(rms_norm, device), compiled(way, model)
    plain.w = model.w
    for rows, eps in [(6, 1e-6), (7, 1e-6), (7, 0.5)][: 1 if way == "inductor" else 3]:
        monkeypatch.setitem(globals(), "EPS", eps)
        x = inputs(device, rows)[0]
        ours, eager = ((y := f(x), torch.autograd.grad(y, [x, model.w], x)) for f in (fast, plain))
        torch.testing.assert_close(ours, eager)
    found = report(lambda: fast(x).backward(x.detach()))
    assert [k.origin for k in found.kernels].count("manual") == 2 and not found.library_calls


@pytest.mark.parametrize("way", [slow("fuse"), "aot_eager"])
def test_a_scheduled_method_holds(way):
    class Norm(nn.Linear):
        @fuse(schedule=forward)
        def forward(self, x):
            return rms_norm(x, self.bias)

    model, x = nn.Sequential(Norm(16, 16), nn.Tanh()), inputs()[0]
    fast = compiled(way, model)
    ours, eager = (torch.autograd.grad(f(x).sum(), model[0].bias) for f in (fast, model))
    torch.testing.assert_close(ours, eager)
    assert "manual" in origins(fast, x)


def test_a_schedule_that_cannot_hold_says_why():
    def bump(x):
        return x.add_(named(x * x, "squares"))

    class Settings:
        scale = 1.0

    def caller(x):
        settings.scale = 3.0
        return scaled(x)

    x, settings = torch.ones(2, 8), Settings()
    scaled = fuse(lambda x: named(x * settings.scale, "squares"), forward)
    with pytest.warns(UserWarning, match="without its schedule, since it updates a tensor"):
        assert fuse(lambda x: fuse(bump, forward)(x) + 1)(x).unique().tolist() == [3]
    with pytest.warns(UserWarning, match="state that its caller has just changed"):
        assert compiled("aot_eager", caller)(x).unique().tolist() == [6]


@pytest.mark.parametrize("way", ["fuse", slow("aot_eager")])
def test_a_tuned_function_holds_in_a_model(way):
    norm, (x, w) = fuse(rms_norm), inputs()
    with testing.isolated_cache(), torch.no_grad():
        assert "tuned" not in origins(compiled(way, Model(norm)), x)
        pretend_to_tune(norm, [x, w])
        model = Model(norm)
        fast = compiled(way, model)
        torch.testing.assert_close(fast(x), model(x))
        assert "tuned" in origins(fast, x)


@pytest.mark.slow
def test_a_tuned_whole_comes_before_its_tuned_part():
    norm, (x, w) = fuse(rms_norm), inputs()
    outer = fuse(Model(norm))
    with testing.isolated_cache(), torch.no_grad():
        pretend_to_tune(outer, [x])
        pretend_to_tune(norm, [x, w])
        assert origins(outer, x) == ["tuned"]


def test_the_backend_finds_what_was_tuned_through_fuse():
    def weight_first(w, x):
        return rms_norm(x, w)

    x, w = inputs()
    with testing.isolated_cache(), torch.no_grad():
        pretend_to_tune(fuse(weight_first), [w, x])
        with choice.tuning_mode("require"):
            assert origins(compiled("fuser_dsl", weight_first), w, x) == ["tuned"]
        assert origins(compiled("fuser_dsl", rms_norm), x[:5], w) == ["heuristic"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_is_exported_as_plain_ops(strict):
    model, x = Model(fuse(rms_norm, forward)), torch.randn(6, 16)
    exported = torch.export.export(model, (x,), strict=strict)
    assert "fuser_dsl.run" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(x), model(x))


def test_a_custom_op(device):
    op, args = fuse(rms_norm, forward, backward).as_custom_op("tests::norm"), inputs(device)
    torch.library.opcheck(op, args)
    torch.testing.assert_close(gradients(op, args), gradients(rms_norm, args))
    assert origins(lambda: op(*args).sum().backward()) == ["manual", "manual"]
    model = Model(op, device)
    exported = torch.export.export(model, (args[0].detach(),))
    assert "tests.norm" in exported.graph_module.code
    torch.testing.assert_close(exported.module()(args[0]), model(args[0]))


@pytest.mark.slow
def test_a_custom_op_with_options_and_several_results():
    def function(x, bias=None, power=2, *, scale=1.0):
        y = x**power * scale
        return y if bias is None else y + bias, x.argmax(0)

    op, (x, bias) = fuse(function).as_custom_op("tests::several"), inputs()
    torch.library.opcheck(op, (x.t().detach().requires_grad_(),))
    ours, eager = (f(x, bias.detach(), 3, scale=0.5) for f in (op, function))
    torch.testing.assert_close(ours, eager)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y, _ in (ours, eager)))


def test_what_cannot_be_a_custom_op():
    x = torch.ones(3)
    with pytest.raises(InputError, match="such as 'mine::norm'"):
        fuse(rms_norm).as_custom_op("norm")
    for function, reason in [
        (lambda y: y * x, "not among its arguments"),
        (lambda y: y.neg_(), "in place"),
        (lambda y: torch.rand_like(y), "random numbers"),
        (lambda y: y.aminmax(), "Annotate it"),
    ]:
        with pytest.raises(DefinitionError, match=reason):
            fuse(function).as_custom_op("tests::refused")(x)
    assert x.tolist() == [1, 1, 1]
