"""Bulk copies in kernels that are bound by memory. Each random schedule is refused or right."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from support import engines
from support.fuzzing.steps import Scheduling, move

from fuser_dsl import FusionDefinition, ScheduleError, ops, schedule
from fuser_dsl.lowering import nest
from fuser_dsl.scheduling import recipes

FUNCTIONS = {
    "pointwise": (lambda x, y: x * 2 + y, lambda x, y: x * 2 + y),
    "sliced": (
        lambda x, y: x[:, 1:, 8:] - y[:, :-1, :-8],
        lambda x, y: x[:, 1:, 8:] - y[:, :-1, :-8],
    ),
    "row sums": (lambda x, y: ops.sum(x * y, [2]), lambda x, y: (x * y).sum(2)),
    "column peaks": (lambda x, y: ops.max(x + y, [1]), lambda x, y: (x + y).amax(1)),
}


def drawn(seed):
    """Tiles whose inputs come by bulk loads, and whose results may leave by bulk stores."""
    draw = random.Random(seed)
    ours, theirs = FUNCTIONS[draw.choice(list(FUNCTIONS))]
    shape = draw.randint(1, 3), draw.randint(2, 21), 8 * draw.randint(2, 9)
    args = [torch.randint(-8, 8, shape).float() for _ in range(2)]
    with FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * 3) for _ in args]
        fd.add_output(out := ours(*inputs))
    views = [tv for tv in fd.intermediates() if tv._stage.op == "slice"]
    tiles = [tv.cache_after() for tv in views or inputs]
    schedule.compute_inline([tv for tv in fd.intermediates() if tv not in tiles])
    is_staged = out.ndim == 3 and draw.random() < 0.7
    work = out.cache_before() if is_staged else out
    columns = draw.choice([16, 32])
    work.tile({1: draw.choice([4, 8]), 2: columns})
    for axis, kind in draw.sample(
        [(0, "grid_y"), (1, "grid_x"), (2, "cluster_x")], draw.randint(0, 2)
    ):
        work.parallelize(axis, kind)
    recipes.propagate(work, -1, [out, *tiles])
    if is_staged:
        work.compute_at(out.parallelize(3, "bulk"), 3)
    work.parallelize(3, "block_y").parallelize(4, "block_x")
    for tile in [*tiles, *[work] * is_staged]:
        if tile is not work:
            tile.compute_at(work, 3).parallelize(3, "bulk")
        with suppress(ScheduleError):
            if draw.random() < 0.4:
                tile.set_allocation_domain([3, 4], swizzle=4 * columns)
            if draw.random() < 0.7:
                tile.circular_buffer(3 if tile is work else 2 + seed % 3)
    scheduling = Scheduling(fd, draw, [])
    for _ in range(draw.choice([0, 0, 1, 2, 4])):
        with suppress(ScheduleError):
            exec(next(move(scheduling)), {"fd": fd, "schedule": schedule})
    return fd, args, theirs(*args)


@pytest.mark.parametrize(
    ("machine", "seeds"),
    [
        ("simulator", range(60)),
        ("emulator", range(100, 112)),
        ("cpu", range(8)),
        pytest.param("cuda", range(60), marks=pytest.mark.gpu),
    ],
)
def test_random_schedules_with_bulk_copies(machine, seeds):
    counts = Counter()
    for seed in seeds:
        with suppress(ScheduleError):
            fd, args, expected = drawn(seed)
            copies = engines.statements(engines.lowered(fd, args)[0], nest.BulkCopy)
            (result,) = engines.execute(fd, args, machine)
            assert torch.equal(result, expected), seed
            counts.update({"stores" if copy.stores else "loads" for copy in copies})
    assert counts["loads"] >= len(seeds) // 2 and counts["stores"] >= len(seeds) // 10, counts


def test_a_gpu_without_a_copy_engine_is_refused():
    with FusionDefinition() as fd:
        fd.add_output((x := fd.define_tensor([8, 32])) + 1)
    x.cache_after().parallelize(0, "bulk")
    with pytest.raises(ScheduleError, match="has no copy engine"):
        engines.lowered(fd, [torch.randn(8, 32)], replace(engines.SMALL, arch="sm_80"))


@pytest.mark.parametrize("rows", [16, 18])
def test_boxes_fill_storage_of_a_whole_axis_only_if_they_divide_it(rows):
    with FusionDefinition() as fd:
        fd.add_output(y := (x := fd.define_tensor([-1, 32])) + 1)
    x.cache_after().split(0, 4).parallelize(1, "bulk")
    y.parallelize(1, "block_x")
    args = [torch.randn(rows, 32)]
    if rows % 4:
        with pytest.raises(ScheduleError, match="past the end of its storage"):
            engines.lowered(fd, args)
    else:
        assert torch.equal(engines.execute(fd, args, "simulator")[0], args[0] + 1)
