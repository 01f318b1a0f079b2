"""What `explain` reports, without compiling or running."""

import dataclasses
import re

import pytest
import torch

from fuser_dsl import DefinitionError, MemoryType, ScheduleError, fuse, ops, stats
from fuser_dsl.language.knobs import Knobs

META = torch.empty(64, 1024, device="meta")


@pytest.fixture
def row_sum(define):
    return define(lambda x: ops.sum((x * x).named("squares"), [1]).named("total"), META)


@pytest.mark.parametrize(("target", "marker"), [("cpu", ".text"), ("cuda", "__global__")])
def test_every_view_of_a_kernel_comes_without_a_compile(row_sum, target, marker):
    before = stats()
    plan = row_sum.explain([META], target=target)
    (kernel,) = plan.kernels
    assert plan.library_calls == plan.cuts == []
    assert (kernel.scheduler, kernel.origin) == ("reduction", "heuristic")
    assert "not been tuned" in kernel.origin_reason
    assert dataclasses.is_dataclass(kernel.params)
    assert "total" in kernel.loop_nest
    assert type(kernel.tir).__name__ == "PrimFunc"
    assert marker in kernel.code
    assert kernel.tensors["total"].elements_computed == 64
    assert stats() == before


def test_the_source_of_a_schedule_gives_its_loop_nest(row_sum):
    (kernel,) = row_sum.explain([META], target="cuda").kernels
    scope, fd = {}, kernel.definition()
    exec(kernel.schedule_source, scope)
    scope["by_hand"](fd, Knobs([META], None))
    (again,) = fd.explain([META], target="cuda").kernels
    assert (again.scheduler, again.origin) == ("manual", "manual")
    assert again.loop_nest == kernel.loop_nest


def test_tensors_show_what_a_hand_schedule_stores(row_sum):
    row_sum["squares"].compute_at(row_sum["total"], 1)
    tensors = row_sum.explain([META], target="cpu").kernels[0].tensors
    assert tensors["squares"].memory_type is MemoryType.local
    assert tensors["squares"].storage_shape == (1024,)
    assert tensors["squares"].elements_computed == 64 * 1024
    with pytest.raises(KeyError, match=r"no tensor 'square'\. It has: x, squares, total"):
        tensors["square"]


def test_a_plan_prints_as_its_host_program(define):
    def layer(x, y):
        product = ops.matmul(x, ops.permute(y, [1, 0]).named("yt")).named("product")
        return ops.tanh(product).named("out")

    x = torch.ones(2, 3)
    assert str(define(layer, x, x).explain([x, x]).host_program).splitlines() == [
        "program(x: float32[2, 3], y: float32[2, 3]):",
        "  yt = view y as float32[3, 2] with strides (1, 3)",
        "  # the library keeps it: on the CPU, ours are used only when asked for",
        "  product = library matmul(x, yt)",
        "  free yt",
        "  out = allocate float32[2, 2]",
        "  # cut at product (16 bytes): it comes from the library call matmul",
        "  launch pointwise(product) -> out",
        "  free product",
        "  return out",
    ]


def test_names_are_only_text(define):
    x = torch.ones(3)
    fd = define(lambda x: (-x).named('"""); raise SystemExit # {0}'), x)
    assert torch.equal(fd.execute([x])[0], -x)


def test_costs_count_bytes_launches_and_copies(define, row_sum):
    plan = row_sum.explain([META], target="cpu")
    assert plan.bytes_moved == plan.least_bytes == 4 * (64 * 1024 + 64)
    assert (plan.launches, plan.copies, plan.kernels[0].resources) == (1, 0, [])

    size = 4 * META.numel()
    cut = define(lambda x: ops.segment_set(x + 1) * 2, META).explain([META], target="cpu")
    assert str(cut).endswith(
        f"2 launches, 0 copies, {4 * size:,} bytes moved (2.00 times the least, {2 * size:,})"
    )
    negated = torch.ones(64, 1024)._neg_view()
    copied = define(lambda x: x + 1, negated).explain([negated])
    assert (copied.copies, copied.bytes_moved, copied.least_bytes) == (1, 4 * size, 2 * size)


def test_an_update_in_place_costs_what_it_writes():
    def append(cache, places, rows):
        cache.index_copy_(0, places, rows)

    plan = fuse(append).explain(torch.empty(4096, 64), torch.arange(4), torch.empty(4, 64))
    assert plan.bytes_moved == plan.least_bytes == 4 * (8 + 2 * 64 * 4)


def two_phases(define):
    """The second launch keeps 64 KB in shared memory."""
    x = torch.empty(64, 16384, device="meta")
    fd = define(lambda x: ops.flip(ops.flip((x + 1).named("a"), [0]).named("b"), [1]).named("c"), x)
    fd["a"].split(1, 128).parallelize(0, "grid_x").parallelize(2, "block_x")
    fd["b"].compute_at(fd["c"], 1).set_memory_type("shared")
    for name in "bc":
        fd[name].split(1, 256).parallelize(2, "block_x")
    fd["c"].parallelize(0, "grid_x")
    return fd.explain([x], target="cuda")


def test_each_cuda_launch_shows_what_it_takes_of_a_multiprocessor(define):
    plan = two_phases(define)
    first, second = plan.kernels[0].resources
    assert (plan.launches, plan.bytes_moved) == (2, 2 * plan.least_bytes)
    assert (first.threads, first.shared_bytes, second.threads) == (128, 0, 256)
    assert 0 < first.registers <= 32 and first.spilled_bytes == 0 and first.occupancy == 1
    assert (second.shared_bytes, second.limited_by) == (65536, "shared memory")
    assert re.search(r"256 threads, \d+ registers, 0 bytes of spills, .* occupancy", str(plan))
    if not torch.cuda.is_available():  # so it is for an H100
        assert (second.resident_blocks, second.occupancy) == (3, 24 / 64)


@pytest.mark.gpu
def test_registers_and_occupancy_are_the_drivers(define):
    from cuda.bindings import driver

    from fuser_dsl.codegen.cuda import nvrtc

    (kernel,) = two_phases(define).kernels
    arch, attribute = kernel._problem.target.arch, driver.CUfunction_attribute
    torch.zeros(1, device="cuda")
    _, module = driver.cuModuleLoadData(nvrtc.compile_source(kernel.code, arch).cubin)
    for suffix, used in zip(("", "_1"), kernel.resources, strict=True):
        _, f = driver.cuModuleGetFunction(module, f"{kernel.name}_{arch}_kernel{suffix}".encode())
        allowance = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.cuFuncSetAttribute(f, allowance, used.shared_bytes)
        _, registers = driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, f)
        _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            f, used.threads, used.shared_bytes
        )
        assert (used.registers, used.resident_blocks) == (registers, blocks)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_source_of_a_schedule_outlasts_an_edit_to_the_math(define, target):
    def norm(x):
        return x * ops.rsqrt(ops.sum(x * x, [1], keepdim=True))

    def edited(x):
        return x * ops.rsqrt(ops.sum(ops.abs(x * 2) * x, [1], keepdim=True) + 1) * 3

    (kernel,) = define(norm, META).explain([META], target).kernels
    exec(kernel.schedule_source, scope := {})
    scope["by_hand"](fd := define(edited, META), None)
    assert fd.explain([META], target).bytes_moved == kernel.bytes_moved
    loops = [
        re.findall(r"for .*", x.loop_nest) for x in (kernel, *fd.explain([META], target).kernels)
    ]
    assert loops[0] == loops[1]

    with pytest.raises(DefinitionError, match=r"find\('sum', 0\): the math has 0 of those"):
        scope["by_hand"](define(ops.rsqrt, META), None)
    with pytest.raises(ScheduleError, match=r"sum_\d\.axis\('i0'\): sum_\d has no axis 'i0'"):
        scope["by_hand"](define(lambda x: x * ops.rsqrt(ops.sum(x * x, [0, 1])), META), None)
