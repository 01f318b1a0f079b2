"""Short reductions, short scatters and sums over all rows need not cut a fusion."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support import emulator
from support.engines import SMALL

from fuser_dsl import export, fuse, load, testing
from fuser_dsl.ir.problem import H100
from fuser_dsl.planning import restatements
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.planner import Planner


def nearest(a, b):
    return (a[:, None] - b).square().sum(-1).min(1)


def smoothed(a, b):
    weights = (-((a[:, :1] - b[:, 0]) ** 2)).exp()
    return (weights * b[:, 1]).sum(1) / weights.sum(1)


def distilled(a, b):
    return F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="batchmean")


def normed_and_peak(a, b):
    return (y := F.rms_norm(a + b, a.shape[1:])), y.abs().amax()


def smoothed_labels(a, labels):
    wanted = torch.full_like(a, 0.01).scatter(1, labels, 0.9)
    return (wanted * a.log_softmax(-1)).sum(1)


def chosen(a, labels):
    return a.log_softmax(-1).gather(1, labels)


def points(rows):
    return [torch.randn(rows, 3), torch.randn(rows + 5, 3)]


def matrices(rows):
    return [torch.randn(rows, 300) for _ in range(2)]


def labelled(rows):
    return [torch.randn(rows, 300), torch.randint(300, (rows, 1))]


CASES = {
    nearest: (points, 1),
    smoothed: (points, 1),
    distilled: (matrices, 2),
    normed_and_peak: (matrices, 2),
    smoothed_labels: (labelled, 1),
}


@pytest.fixture
def forced(monkeypatch):
    """Whatever it costs."""
    monkeypatch.setattr(restatements, "_is_better", lambda *_: True)


@pytest.mark.parametrize("function", CASES)
def test_each_input_is_read_once(function):
    arguments, kernels = CASES[function]
    plan = testing.assert_plan(fuse(function), arguments(4096), kernels, [], H100)
    assert plan.bytes_moved < 1.05 * plan.least_bytes


@pytest.mark.parametrize("function", CASES)
def test_the_result_is_eagers(function, forced, device):
    testing.assert_matches(fuse(function), [x.to(device) for x in CASES[function][0](37)])


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
def test_the_result_is_eagers_in_the_emulator(function, forced):
    args = CASES[function][0](37)
    math = fuse(function).definition(*args)._math()
    found = emulator.function_of(Planner(problem_for(math, args, SMALL)).program())(
        torch.device("cpu"), *args
    )
    expected = function(*args)
    torch.testing.assert_close(found, expected if isinstance(expected, tuple) else [expected])


def test_the_gradient_of_a_chosen_log_probability_is_one_pass(device):
    a, labels = labelled(4096)
    plan = fuse(chosen).explain(a.requires_grad_(), labels, backward=True, target=H100)
    assert [kernel.scheduler for kernel in plan.kernels] == ["pointwise"]
    testing.assert_matches(fuse(chosen), [x.to(device) for x in labelled(37)], grad=True)


def test_the_gradient_of_smoothed_labels_is_one_kernel(device):
    fused = fuse(lambda a, labels: F.cross_entropy(a, labels[:, 0], label_smoothing=0.1))
    a, labels = labelled(4096)
    plan = fused.explain(a.requires_grad_(), labels, backward=True, target=H100)
    assert plan.bytes_moved < 1.05 * plan.least_bytes
    testing.assert_matches(fused, [x.to(device) for x in labelled(37)], grad=True)


@pytest.mark.parametrize(("axis", "cuts"), [(1, 1), (2, 0)])
def test_costly_work_is_stored_unless_neighbours_share_it(axis, cuts):
    fused = fuse(lambda x, w: x * (w.sqrt() / (w + 1)).tanh().unsqueeze(axis))
    args = [torch.rand(4, 256, 256), torch.rand(4, 256)]
    assert str(fused.explain(*args)).count("is read too often") == cuts
    testing.assert_matches(fused, args)


def test_points_that_collide_and_special_values_are_kept(forced, device):
    def function(x, places, y):
        total = x.tanh().scatter_add(1, places, y)
        return total.amax(1), (x[:, :, None] * y[:, None]).amin(2).sum(1)

    x, y = torch.randn(6, 40), torch.randn(6, 3)
    y[:3, 1] = torch.tensor([nan, inf, -inf])
    args = [z.to(device) for z in (x, torch.randint(2, (6, 3)), y)]
    torch.testing.assert_close(fuse(function)(*args), function(*args), equal_nan=True)


def test_an_update_in_place_stays_one(forced):
    def function(cache, places, y):
        return cache.scatter_(1, places, y).sum(1)

    args = [*labelled(64), torch.randn(64, 1)]
    assert [x.scheduler for x in fuse(function).explain(*args).kernels] == ["update", "reduction"]


def test_a_size_that_an_export_leaves_dynamic_is_not_unrolled(forced, tmp_path):
    def function(x):
        return x.sum(0).softmax(-1)

    library = load(export(function, [torch.empty(3, 50, 40)], tmp_path / "f.so", dynamic={"x": 0}))
    torch.testing.assert_close(library(x := torch.randn(5, 50, 40)), function(x))


def test_a_sum_of_what_is_scattered_keeps_its_rounding_and_its_check():
    def total(places, y, dtype):
        return y.new_zeros(1, 4).scatter_add(1, places, y).to(dtype).sum(1, keepdim=True)

    places, y = torch.tensor([[0, 0]]), torch.tensor([[1e5, -99999.0]])
    assert fuse(total)(places, y, torch.half).item() == 1
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        fuse(total)(places + 9, y, torch.float)
    picked = fuse(lambda a, label: a.log_softmax(0).gather(0, label))
    testing.assert_matches(picked, [torch.randn(5), torch.tensor(1)], grad=True)


@pytest.mark.parametrize(("tuned", "kernels"), [("sum", 3), ("exp", 2)])
def test_only_a_tuned_kernel_that_would_be_lost_keeps_the_plan(tuned, kernels, monkeypatch):
    def is_tuned(problem):
        return any(stage.op == tuned for stage in problem.math.stages.values())

    monkeypatch.setattr(restatements, "is_tuned", is_tuned)
    fused = fuse(lambda a, b, c: (nearest(a, b).values, c.exp().cumsum(1)))
    assert len(fused.explain(*points(4096), torch.randn(40, 50)).kernels) == kernels
