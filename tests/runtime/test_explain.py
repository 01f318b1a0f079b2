"""What `explain` reports, without compiling or running."""

import dataclasses

import pytest
import torch

from fuser_dsl import MemoryType, ops, stats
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
