"""Image pipelines at sizes that do not divide, scheduled automatically and in the classic ways."""

import pytest
import torch
from support.fuzzing.trials import execute

from benchmarks.pipelines import PIPELINES, blur
from fuser_dsl import schedule


def producers(fd):
    return [tv for tv in fd.tensors() if tv.name != "out" and not tv.is_fusion_input()]


def whole(fd):
    fd["out"].parallelize("y", "grid_x")


def inlined(fd):
    schedule.compute_inline(producers(fd))
    fd["out"].split("x", 8).parallelize("x.inner", "vectorize")


def tiled(fd):
    out = fd["out"].tile({"y": 4, "x": 8})
    out.parallelize("y.outer", "grid_y").parallelize("x.outer", "grid_x")
    for tv in reversed(producers(fd)):
        tv.compute_at(out, "x.outer")
    for tv in producers(fd):
        if tv.loop_names[-1] != "x.outer":
            tv.parallelize(-1, "block_x")
    out.parallelize("x.inner", "block_x")


def problem(name, image):
    define, reference, shapes = PIPELINES[name]
    args = [torch.rand(shape) + 0.5 for shape in shapes(*image)]
    return define(), args, reference(*(x.double() for x in args)).float()


@pytest.mark.parametrize("style", [whole, inlined, tiled])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_classic_schedules(name, style, back_end):
    fd, args, expected = problem(name, (15, 27))
    style(fd)
    torch.testing.assert_close(execute(fd, args, back_end)[0], expected)


@pytest.mark.parametrize("name", PIPELINES)
def test_automatic_schedules(name, device):
    fd, args, expected = problem(name, (83, 301))
    args = [x.to(device) for x in args]
    torch.testing.assert_close(fd.execute(args)[0].cpu(), expected)
    assert len(fd.explain(args).kernels) == 1


def test_a_tile_stores_and_computes_just_its_halo():
    image = torch.empty(66, 130)

    def trade(style):
        fd = blur()
        style(fd)
        report = fd.explain([image]).kernels[0].tensors["blur_x"]
        return report.storage_shape, report.elements_computed

    assert trade(whole) == ((66, 128), 66 * 128)
    assert trade(inlined) == ((), 3 * 64 * 128)
    assert trade(tiled) == ((6, 8), 64 // 4 * 6 * 128)


def test_halos_add_up_through_stages():
    fd, args, _ = problem("harris", (36, 68))
    tiled(fd)
    report = fd.explain(args).kernels[0].tensors
    assert [report[name].storage_shape for name in ("xx", "dx", "gray")] == [
        (6, 10),
        (6, 10),
        (8, 12),
    ]
