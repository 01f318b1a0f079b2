"""The casts of the 8-bit floats have PyTorch's bits."""

from dataclasses import replace

import pytest
import torch
from support import emulator

from fuser_dsl import FusionDefinition, ops
from fuser_dsl.ir.problem import H100
from fuser_dsl.lowering import lower

TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def conversions(dtype):
    """Every code; and every value, each tie between two and its neighbours, and what is beyond."""
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    values = codes.float().nan_to_num(0, 0, 0).sort().values
    ties = torch.cat(
        [(values[1:] + values[:-1]) / 2, torch.tensor([464, -464, 61440, 1e-30, 3e38])]
    )
    near = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    floats = torch.cat(
        [codes.float(), ties, *near, torch.tensor([torch.inf, -torch.inf, 1e3, -1e6])]
    )
    floats = floats.repeat(256)
    with FusionDefinition() as fd:
        fd.add_output(ops.cast(fd.from_pytorch(floats), dtype))
        fd.add_output(ops.cast(fd.define_tensor([len(floats)], dtype=dtype), torch.float32))
    return fd, [floats, codes.repeat(len(floats) // 256)]


def check(results, args):
    for result, wanted in zip(results, (args[0].to(args[1].dtype), args[1].float()), strict=True):
        result, wanted = result.cpu().float(), wanted.float()
        torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(result.signbit() | result.isnan(), wanted.signbit() | wanted.isnan())


@pytest.mark.parametrize("dtype", TYPES)
def test_casts_match_pytorch(device, dtype):
    fd, args = conversions(dtype)
    check(fd.execute([x.to(device) for x in args]), args)


@pytest.mark.parametrize(
    ("dtype", "arch"), [(TYPES[0], "sm_80"), (TYPES[0], "sm_90"), (TYPES[1], "sm_90")]
)
def test_the_generated_cuda_matches_pytorch(dtype, arch):
    fd, args = conversions(dtype)
    for tv in fd.tensors("cast"):
        tv.split(0, 8).split(0, 128)
        tv.parallelize(0, "grid_x").parallelize(1, "block_x").parallelize(2, "vectorize")
    problem = fd._problem(args, replace(H100, arch=arch))
    check(emulator.compiled(lower(fd._history.schedule, problem), problem)(args), args)
