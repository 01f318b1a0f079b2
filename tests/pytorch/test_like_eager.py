"""Gradients, aliasing and errors that compilers are known to lose, through both ways in."""

import pytest
import torch
import torch.nn.functional as F
from support.eager import gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fuser_dsl import InputError, fuse


@pytest.fixture(params=["fuse", "backend"])
def wrap(request):
    torch.compiler.reset()
    return fuse if request.param == "fuse" else lambda f: torch.compile(f, backend="fuser_dsl")


def ramp(*shape, grad=False, device="cpu"):
    count = torch.Size(shape).numel()
    return torch.arange(1.0, count + 1, device=device).view(shape).clone().requires_grad_(grad)


def shares(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def test_state_that_is_updated_after_its_use(wrap, device):
    def step(w, state):
        y = w * (state + 1) + w * state.flip(0).clone()[0]
        state.mul_(10)
        return y

    args = ramp(3, grad=True, device=device), ramp(3, device=device)
    torch.testing.assert_close(gradients(wrap(step), args), gradients(step, args))


def test_an_argument_with_a_history_is_updated(wrap):
    def step(x, w, count):
        x[1:] = w * x[0].clone()
        return count.add_(1), x.view(len(x), -1)[1:]

    def observe(run):
        leaf, w, count = ramp(4, 3, grad=True), ramp(3, grad=True), ramp(3, 3)
        x = leaf * 2
        returned, rows = run(x[1:], w, count)
        assert returned is count and shares(rows, x)
        return x, count, rows, torch.autograd.grad(x.sum() + rows.sum(), (leaf, w))

    torch.testing.assert_close(observe(wrap(step)), observe(step))


def test_an_updated_argument_may_begin_anywhere(wrap):
    def step(x):
        x.fill_diagonal_(0)
        return x.view(len(x), -1)[1:]

    run = wrap(step)
    for start in (1, 2):
        ours, eager = ramp(8, 3), ramp(8, 3)
        torch.testing.assert_close((run(ours[start:]), ours), (step(eager[start:]), eager))


def test_diagonals_that_wrap_or_cross_a_cube():
    def fill(tall, cube):
        return tall.fill_diagonal_(0, wrap=True), cube.fill_diagonal_(0)

    torch.testing.assert_close(*(f(ramp(10, 3), ramp(3, 3, 3)) for f in (fuse(fill), fill)))


def test_a_value_that_was_copied_into_an_argument_stays_apart(wrap):
    x = ramp(3)
    assert not shares(wrap(lambda x: (y := x * 2, x.copy_(y))[0][1:])(x), x)


def test_gradients_keep_their_precision_where_autocast_is_off(wrap):
    def square(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    x = (ramp(3, 3) / 7).requires_grad_()
    with torch.autocast("cpu"):
        results = wrap(square)(x), square(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in results))


def test_a_tangent_outside_the_arguments_is_refused(wrap):
    with forward_ad.dual_level(), pytest.raises(InputError, match="no forward-mode derivative"):
        dual = forward_ad.make_dual(ramp(3), ramp(3))
        wrap(lambda x: x * dual)(ramp(3))


def test_checkpoints_inside_and_around(wrap, device):
    def block(x):
        return checkpoint(lambda t: F.dropout(t, 0.5) * t, x, use_reentrant=False)

    x = torch.ones(256, device=device, requires_grad=True)
    y = checkpoint(wrap(block), x, use_reentrant=False)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 256 and torch.equal(x.grad, 2 * y)


@pytest.mark.parametrize("grad", [False, True])
def test_results_share_memory_as_in_eager(wrap, grad):
    def function(x):
        zeros, first, second = torch.zeros_like(x), x.sort().values, x.sort().values
        return zeros, zeros[1:], zeros + x, first, second, second[1:]

    def sharing(results):
        return [[shares(a, b) for a in results] for b in results]

    x = ramp(3, grad=grad)
    assert sharing(wrap(function)(x)) == sharing(function(x))


def test_a_detached_twin_takes_no_gradient_away(wrap):
    x = ramp(3, grad=True)
    y, twin = wrap(lambda x: (y := x * x, y.detach()))(x)
    y.sum().backward()
    assert x.grad.tolist() == [2, 4, 6] and shares(y, twin) and not twin.requires_grad


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.uint8, lambda x: torch.full_like(x, 300)),
        (torch.int8, lambda x: F.pad(x, (1, 0), value=128)),
        (torch.int16, lambda x: x.clamp(max=2**20)),
        (torch.half, lambda x: x.masked_fill(x > 1, -1e9)),
    ],
)
def test_a_number_that_does_not_fit(wrap, dtype, function):
    for run in (function, wrap(function)):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(ramp(3).to(dtype))


def test_classes_as_bytes(wrap):
    args = ramp(2, 200, grad=True).cos(), torch.tensor([156, 0], dtype=torch.uint8)
    loss = wrap(lambda x, classes: F.cross_entropy(x, classes))
    torch.testing.assert_close(gradients(loss, args), gradients(F.cross_entropy, args))


def test_a_bad_class_where_only_the_gradient_is_wanted(wrap):
    gradient = wrap(lambda x, classes: torch.func.grad(F.cross_entropy)(x, classes))
    gradient(ramp(2, 3), torch.tensor([-100, 2]))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        gradient(ramp(2, 3), torch.tensor([0, 3]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_logits_are_not_copied_and_may_not_be_overwritten(dynamic):
    def head(x, w, labels):
        logits = x @ w
        return logits, F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    x, w = (torch.randn(shape).bfloat16().requires_grad_() for shape in [(2, 6, 8), (8, 40)])
    args = x, w, torch.randint(40, (2, 6))
    compiled = torch.compile(head, backend="fuser_dsl", dynamic=dynamic)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logits, loss = compiled(*args)
    assert {x.data_ptr() for x in saved if x.numel() == logits.numel()} == {logits.data_ptr()}
    torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in (loss, head(*args)[1])))

    logits, loss = compiled(*args)
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("has_bias", [False, True])
def test_no_call_misses_a_write_to_saved_logits(wrap, has_bias):
    def head(x, w):
        logits = F.linear(x, w, w[:, 0] if has_bias else None)
        return logits, (logits + 1).sin().sum()

    run, x, w = wrap(head), ramp(2, 3, 4, grad=True), ramp(5, 4)
    for _ in range(4):
        logits, loss = run(x, w)
        logits.div_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
