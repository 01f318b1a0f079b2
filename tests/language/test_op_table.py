"""Every op against PyTorch. The ops of one family and dtype share a fusion, to save compiles."""

from functools import cache

import pytest
import torch
from language_support import declared, same
from op_table import ALL, FAMILIES, arguments

from fuser_dsl import ops, reference

# Kernels for the other types run with the slow tests. All types are checked op by op.
COMPILED = (torch.float32, torch.bfloat16, torch.int32)
# These have tests of their own, or are refused.
ELSEWHERE = """compute constant_edge mirror_edge read_beyond reduce_axis repeat_edge dropout normal
rand_like randn_like uniform grouped_mm sdpfa_bwd sdpfa_fwd shape size complex imag real scaled_mm
cutlass_nvfp4_grouped_mm nv_block_quantize nv_grouped_block_quantize
preprocess_grouped_matmul_input_sf scan update"""


@cache
def fusion_of(family, dtype):
    """The definition, and which of its outputs each case has."""
    places, outputs = {}, []

    def everything(*handles):
        for case in FAMILIES[family]:
            if dtype in case.dtypes:
                results = case.ours(*handles)
                results = results if isinstance(results, tuple) else (results,)
                places[case] = slice(len(outputs), len(outputs) + len(results))
                outputs.extend(results)
        return outputs

    return declared(everything, *arguments(family, dtype)), places


def check(family, dtype, outputs):
    faults = []
    for case, place in fusion_of(family, dtype)[1].items():
        expected = case.expected(*arguments(family, dtype))
        try:
            for actual, wanted in zip(outputs[place], expected, strict=True):
                same(actual.cpu(), wanted, **tolerances(family, wanted.dtype))
        except AssertionError as error:
            faults.append(f"{case.name}: {error}")
    assert not faults, "\n\n".join(faults)


def tolerances(family, dtype):
    if dtype not in (torch.float32, torch.float64):
        return {}
    precision = 3e-6 if dtype is torch.float32 else 1e-13
    return {"rtol": precision, "atol": precision * (0.1 if family == "elementwise" else 5)}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


@pytest.mark.parametrize("dtype", ALL, ids=name_of)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_math_matches_pytorch(family, dtype):
    fd, _ = fusion_of(family, dtype)
    check(family, dtype, reference.evaluate(fd._math(), arguments(family, dtype), float64=False))


@pytest.mark.parametrize(
    "dtype",
    [t if t in COMPILED else pytest.param(t, marks=pytest.mark.slow) for t in ALL],
    ids=name_of,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_match_pytorch(family, dtype, device):
    fd, _ = fusion_of(family, dtype)
    check(family, dtype, fd.execute([x.to(device) for x in arguments(family, dtype)]))


def test_the_table_has_every_op():
    listed = {case.name.partition(":")[0] for cases in FAMILIES.values() for case in cases}
    assert listed | set(ELSEWHERE.split()) == set(ops.__all__)
