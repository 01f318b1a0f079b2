"""Bad arguments are refused by name, on a first call and on a warm one."""

import numpy
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fuser_dsl import DataType, FusionDefinition, InputError, ops

X, W = torch.ones(4, 8), torch.ones(8)


def released():
    x = torch.ones(8)
    x.untyped_storage().resize_(0)
    return x


@pytest.fixture(scope="module")
def scaled():
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, -1]).named("x"), fd.define_tensor([-1]).named("w")
        fd.add_output(x * w * fd.define_scalar(DataType.Double) + fd.define_scalar(DataType.Int))
    fd.execute([X, W, 2.0, 1])
    return fd


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([X, W], r"Expected 4 arguments \(x, w, .*\), but got 2"),
        ([X, W, 2.0, 1, 1], "Expected 4 arguments .* but got 5"),
        ([X, 3, 2.0, 1], r"Argument 1 \(w\): expected a tensor, but got an int"),
        ([X.numpy(), W, 2.0, 1], r"Argument 0 \(x\): expected a tensor, but got a ndarray"),
        ([X, X, 2.0, 1], r"Argument 1 \(w\): expected rank 1, but got rank 2, of shape \(4, 8\)"),
        ([X.double(), W, 2.0, 1], r"\(x\): expected dtype torch.float32, but got torch.float64"),
        ([X, W.to("meta"), 2.0, 1], r"\(w\): expected device cpu, where x is, but got meta"),
        ([X.to("meta"), W.to("meta"), 2.0, 1], r"\(x\): expected a tensor with data"),
        ([X, released(), 2.0, 1], r"\(w\): expected a tensor with data"),
        ([X.to_sparse(), W, 2.0, 1], r"\(x\): expected a dense tensor"),
        ([X, W[:7], 2.0, 1], r"\(w\): expected size 8 in axis 0, to match axis 1 of x, but got 7"),
        ([X, W, "2", 1], "Argument 2 .*: expected a Python number, but got a str"),
        ([X, W, W, 1], "Argument 2 .*: expected a Python number, but got a Tensor"),
        ([X, W, 2.0, 1.5], "Argument 3 .*: expected an int, but got a float"),
        ([X, W, 2.0, 2**70], "Argument 3 .*: expected an int that fits torch.int64"),
    ],
)
def test_a_bad_argument_is_named(scaled, args, message):
    with pytest.raises(InputError, match=message):
        scaled.execute(args)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_fake_tensor_never_reaches_a_kernel(scaled):
    with pytest.raises(InputError, match="expected a tensor with data"):
        scaled.execute([X, FakeTensorMode().from_tensor(W), 2.0, 1])


@pytest.mark.parametrize("numbers", [(3, 2), (True, False), (numpy.float32(0.5), numpy.int64(7))])
def test_scalars_may_be_any_kind_of_number(scaled, numbers):
    (y,) = scaled.execute([X, W, *numbers])
    assert torch.equal(y, X * float(numbers[0]) + int(numbers[1]))


def test_a_static_size_is_checked():
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1, 3]).named("x"))
    with pytest.raises(InputError, match=r"\(x\): expected size 3 in axis 1, but got 8"):
        fd.execute([X])


def test_a_requirement_is_checked_and_shows_the_shapes(define):
    fd = define(lambda x: ops.reshape(x, [-1, 5]), X)
    with pytest.raises(InputError, match=r"32.*The tensors are: x \(4, 8\)"):
        fd.execute([X])


def test_an_expanded_tensor_is_not_written_in_place():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1]).named("x")
        fd.add_output(x + 1, x)
    with pytest.raises(InputError, match=r"\(x\): .* written in place, but got an expanded one"):
        fd.execute([W.expand(4, 8)])


def test_an_unknown_target_is_refused(scaled):
    with pytest.raises(InputError, match="'cpu' or 'cuda', but got 'tpu'"):
        scaled.explain([X, W, 2.0, 1], target="tpu")


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused(scaled):
    with pytest.raises(InputError, match="expected device cuda:0, where x is, but got cpu"):
        scaled.execute([X.cuda(), W, 2.0, 1])
