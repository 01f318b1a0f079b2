"""The generated CUDA, compiled for the host, is right; and each way of breaking it is noticed."""

import re
from functools import reduce

import pytest
import torch
from support import emulator
from support.emulator import EmulationError
from support.fuzzing import features

from fuser_dsl import FusionDefinition, fuse, ops
from fuser_dsl.codegen.cuda import nvrtc
from fuser_dsl.reference.comparison import fault_of
from fuser_dsl.schedules.inner_persistent import InnerPersistent

HALVES = torch.bfloat16, torch.float16


def planned(function, *args):
    with FusionDefinition() as fd:
        for output in function(*(fd.define_tensor(x.shape, dtype=x.dtype) for x in args)):
            fd.add_output(output)
    return fd._math(), fd._executor().program(args, "cuda")


def emulated(program, args):
    """The outputs with the threads in one order, and in the other."""
    run = emulator.function_of(program)
    return [run(torch.device("cpu"), *args) for _ in range(2)]


def check(function, *args):
    math, program = planned(function, *args)
    for outputs in emulated(program, args):
        assert not (fault := fault_of(outputs, math, args)), fault
    return {f for k in program.launches for f in features.of(k.choice.schedule, k.variant.program)}


def centred_rows():
    return check(
        lambda x: [ops.cast(x - ops.mean(x, [1], keepdim=True), torch.bfloat16)],
        (torch.randn(3, 8192) + torch.arange(8192) / 999).bfloat16(),
    )


def long_sums():
    return check(lambda x: [ops.sum(x, [1])], torch.randn(2, 200_001))


def test_rows_are_reduced_through_shuffles_and_shared_memory():
    assert centred_rows() >= {"barrier", "shuffle", "wide access"}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_shifted_and_strided_lanes_share_wide_loads(dtype):
    def windows(x):
        padded = ops.constant_edge(x)

        def element(row, i):
            return ops.maximum(padded[row, 2 * i - 3], padded[row, (i // 2) * 4 + 5])

        return [ops.compute([x.size(0), x.size(1) // 2], element)]

    x = (torch.rand(1024, 640) * 200).to(dtype)
    check(windows, x)
    check(windows, x[:, :-1])
    with FusionDefinition() as fd:
        fd.add_output(*windows(fd.from_pytorch(x)))
    (kernel,) = fd.explain([x], "cuda").kernels
    assert "fd_load16(" in kernel.code.partition('extern "C"')[2]


def test_the_last_block_finishes_a_sum():
    assert "last block" in long_sums()


@pytest.mark.parametrize(
    ("case", "old", "new", "message"),
    [
        (centred_rows, r"__syncthreads\(\);", "", "is wrong"),
        (centred_rows, r"(__shfl_xor_sync\(.*), 16\)", r"\1, 8)", "is wrong"),
        (centred_rows, r"\(uint\)a << 16", "(uint)a << 15", "is wrong"),
        (centred_rows, r'"f"\(b\), "f"\(a\)', '"f"(a), "f"(b)', "is wrong"),
        (long_sums, r'"r"\(count - 1\)', '"r"(count)', "counters dirty"),
        (centred_rows, r"\(const uint4\*\)p", "((const uint4*)p + 1)", "16 bytes out of range"),
        (centred_rows, r"\(const uint4\*\)p", "(const uint4*)((char*)p + 2)", "16 misaligned"),
        (centred_rows, r"__syncthreads", r"if (threadIdx.x > 31) \g<0>", "disagree on a barrier"),
        (centred_rows, r"cvt\.rn\.bf16x2", "cvt.rz.bf16x2", "Add ptx::cvt_rz_bf16x2_f32 to"),
        (centred_rows, r"__syncthreads", "__nanosleep", "__nanosleep has no stand-in"),
    ],
    ids=[
        "a dropped barrier",
        "a wrong shuffle",
        "a wrong cast",
        "swapped halves",
        "a counter that does not wrap",
        "a load that is off by one",
        "a misaligned load",
        "a divergent barrier",
        "a new instruction",
        "a new function",
    ],
)
def test_a_mutation_is_noticed(case, old, new, message, monkeypatch):
    trimmed = nvrtc.trimmed

    def mutated(source):
        text, count = re.subn(old, new, trimmed(source))
        if not count:
            pytest.fail(f"the kernel has no {old} to mutate")
        return text

    monkeypatch.setattr(nvrtc, "compile_source", lambda *_: nvrtc.Binary(b"", ""))
    monkeypatch.setattr(nvrtc, "trimmed", mutated)
    with pytest.raises((AssertionError, EmulationError), match=message):
        case()


@pytest.mark.parametrize("count", [1 << 16, 4099], ids=["packed", "one by one"])
def test_casts_to_and_from_half_types_give_pytorchs_bits(count):
    every = torch.arange(-(1 << 15), 1 << 15).short()[torch.randperm(1 << 16)[:count]]
    halves = [every.view(dtype) for dtype in HALVES]
    # Halfway between neighbours, where only rounding to even is right.
    ties = [(x.float() + (every + 1).view(x.dtype).float()) / 2 for x in halves]

    def casts(cast, bfloat16, float16, *ties):
        narrow = [cast(x, dtype) for x, dtype in zip(ties, HALVES, strict=True)]
        return narrow + [cast(x, torch.float32) for x in (bfloat16, float16, *narrow)]

    args = [*halves, *ties]
    _, program = planned(lambda *inputs: casts(ops.cast, *inputs), *args)
    expected = casts(torch.Tensor.to, *args)
    torch.testing.assert_close(emulated(program, args)[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_function_of_floats_is_the_one_that_was_asked_for(dtype):
    unary = (
        "exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc erfinv erfcinv lgamma sin cos "
        "tan asin acos atan sinh cosh asinh acosh atanh sqrt rsqrt floor ceil trunc round abs neg"
    )
    binary = "pow atan2 fmod nextafter div maximum minimum"
    special = torch.tensor([0.0, -0.0, 1, -1, 0.5, 2.5, torch.inf, -torch.inf, torch.nan])
    values = torch.cat([special, torch.randn(11) * 2]).to(dtype)
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    check(
        lambda x, y: (
            [getattr(ops, name)(x) for name in unary.split()]
            + [getattr(ops, name)(x, y) for name in binary.split()]
        ),
        x,
        y,
    )


def variance(x, bias, scale):
    return torch.sigmoid((x + bias) * scale).float().view(16, 8, -1).var(-1)


VARIANCE_SHAPES = (16, 32, 254, 254), (32, 1, 1), (32, 1, 1)


@pytest.fixture
def in_pieces(monkeypatch):
    """Blocks share each sum through global memory, though a cluster could hold its row."""
    monkeypatch.setattr(InnerPersistent, "why_not_for", lambda *_: "not in this test")


def test_no_negative_number_is_shifted_and_no_loop_ends_at_a_negated_shift(in_pieces):
    """The last of four blocks has one turn fewer, which a floored quotient says."""
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in VARIANCE_SHAPES]
    code = fuse(variance).explain(*args, target="cuda").kernels[0].code
    assert not re.search(r"for \(.*>> .*\* -1\); \+\+", code)
    shifted = re.findall(r"blockIdx\.y\) \* -1\)((?: \+ \d+\))*) >> ", code)
    assert shifted and all(sum(map(int, re.findall(r"\d+", added))) >= 3 for added in shifted)


@pytest.mark.gpu
def test_a_reduction_whose_blocks_take_unequal_turns_is_right(in_pieces):
    args = [torch.randn(shape, device="cuda").bfloat16() for shape in VARIANCE_SHAPES]
    torch.testing.assert_close(fuse(variance)(*args), variance(*args), rtol=1e-2, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_every_short_integer_becomes_its_float(dtype):
    values = torch.arange(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1).to(dtype)
    _, program = planned(lambda x: [ops.cast(x, torch.float32)], values)
    assert torch.equal(emulated(program, [values])[0][0], values.float())


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32])
def test_a_long_chain_of_maxima_compiles(dtype):
    """Each names its operands several times, and TVM would write them all out."""

    def peak(x):
        return [reduce(lambda a, b: ops.abs(ops.maximum(a, b)), (x[n] for n in range(40)))]

    check(peak, (torch.randn(40, 50) * 100).to(dtype))
