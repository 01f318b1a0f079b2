"""Biases and channels-last order around convolutions. The tests turn both on for the CPU too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_like_eager, gradients, real_strides
from torch import nn

from fuser_dsl.pytorch import convolutions, nodes
from fuser_dsl.pytorch.program import observing

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(convolutions, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(convolutions, "_has_tensor_cores", lambda dtype: True)
    monkeypatch.setattr(convolutions, "_LEAST_BYTES", 1)


def calls(programs, op):
    return [node for program in programs for node in program.graph.nodes if node.target is op]


def is_channels_last(node):
    return node.meta["val"].movedim(1, -1).is_contiguous()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Linear(4 * 6 * 6, 2)

    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        y = y + self.up(F.max_pool2d(y, 2))
        return self.head(y.view(len(y), -1)), y, y[:, 1:]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_runs_channels_last_and_no_visible_stride_changes(device, dynamic):
    ours = Network().to(device, torch.float64)
    theirs = copy.deepcopy(ours)
    args = [torch.randn(2, 3, 6, 6, device=device, dtype=torch.float64, requires_grad=True)]
    with observing() as programs:
        found = gradients(torch.compile(ours, backend="fuser_dsl", dynamic=dynamic), args)
    expected = gradients(theirs, args)
    torch.testing.assert_close(found, expected, check_stride=True)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad)
        assert real_strides(mine.grad) == real_strides(other.grad)
    forward = calls(programs, aten.convolution.default)
    backward = calls(programs, aten.convolution_backward.default)
    assert len(forward) == len(backward) == 2
    assert all(x.args[2] is None and all(map(is_channels_last, x.args[:2])) for x in forward)
    assert all(not x.args[-1][2] and all(map(is_channels_last, x.args[:3])) for x in backward)


FOLLOWERS = {
    "nothing": lambda y: y,
    "a view that the new order forbids": lambda y: y.view(-1, 4).softmax(1),
    "strides of its own": lambda y: y.as_strided((3, 3), (5, 2)) + 1,
    "a library call": lambda y: y.flatten(2).sort().values,
    "tokens": lambda y: y.flatten(2).mT @ y[0, :, 0],
}


@pytest.mark.parametrize("follower", FOLLOWERS.values(), ids=FOLLOWERS)
def test_whatever_follows_sees_what_eager_gives(device, follower):
    shapes = (2, 3, 6, 6), (5, 3, 3, 3), (5,)
    args = [torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes]
    assert_like_eager(lambda *x: follower(F.conv2d(*x)), *args, library_calls=None)


@pytest.mark.parametrize(
    ("follower", "channels_last"),
    [(lambda y: F.max_pool2d(y.relu(), 2), True), (lambda y: F.layer_norm(y, [4]), False)],
    ids=["window", "rows"],
)
def test_a_kernel_that_slides_or_reduces_rows_does_not_transpose(device, follower, channels_last):
    """Small whole numbers are exact in TF32. cuDNN has no channels-last order for float64."""
    args = [torch.randint(4, s, device=device).float() for s in [(2, 3, 6, 6), (5, 3, 3, 3)]]
    with observing() as programs:
        assert_like_eager(lambda *x: follower(F.conv2d(*x)), *args, library_calls=["convolution"])
    (region,) = (region for region, _ in programs[0].fusions if len(region.nodes) > 1)
    images = filter(nodes.tensors, (*region.inputs, *region.outputs))
    assert set(map(is_channels_last, images)) == {channels_last}


def test_products_alone_keep_their_order(device):
    args = [
        torch.randn(s, device=device, dtype=torch.float64) for s in [(2, 3, 6, 6), (5, 3, 1, 1)]
    ]
    with observing() as programs:
        assert_like_eager(F.conv2d, *args, library_calls=["convolution"])
    assert not programs[0].fusions


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(device, rank):
    shapes = (2, 4, *[5] * rank), (6, 2, *[2] * rank), (6,)
    args = [torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes]
    convolve = getattr(F, f"conv{rank}d")
    assert_like_eager(
        lambda *x: convolve(*x, groups=2).relu(), *args, library_calls=["convolution"]
    )
