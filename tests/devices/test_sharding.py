"""What one process can check: plans, refusals, and a mesh of one device."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.sharding import Drawn

from fuser_dsl import (
    FusionDefinition,
    InputError,
    ScheduleError,
    fuse,
    get_val_tolerances,
    ops,
    testing,
    tuning,
)
from fuser_dsl.multidevice import Communicator, DeviceMesh, shard_tensor

MESH = DeviceMesh([0, 1])


def row_sum(shape=(-1, -1)):
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(fd.define_tensor(shape, name="x"), [1]).named("total"))
    return fd


def shard(tv, axis, count=2, mesh=MESH):
    return tv.set_device_mesh(mesh).outer_split(axis, count).parallelize(axis, "mesh_x")


@pytest.mark.parametrize(
    ("shape", "schedule", "given", "error", "message"),
    [
        (
            (-1, -1),
            lambda x, _: shard(x, 0, 4, range(4)),
            (2, 3),
            InputError,
            "needs 4 processes, and the world has 2",
        ),
        (
            (5, 3),
            lambda x, _: shard(x, 0),
            (2, 3),
            InputError,
            "size 5, which 2 devices do not divide",
        ),
        (
            (8, 3),
            lambda x, _: shard(x, 0),
            (8, 3),
            InputError,
            "a shard has 4 of its 8 elements, but got 8",
        ),
        (
            (8, 3),
            lambda x, _: shard(x, 0),
            (4, 2),
            InputError,
            "expected size 3 in axis 1, but got 2",
        ),
        ((-1, -1), lambda x, y: shard(y, 0), (5, 3), InputError, "2 does not divide the size 5"),
        (
            (-1, -1),
            lambda x, y: y.split(0, 2).parallelize(0, "stream"),
            (5, 3),
            InputError,
            "2 does not divide the size 5",
        ),
        (
            (-1, -1),
            lambda x, _: shard(x, 0, 4),
            (4, 3),
            ScheduleError,
            r"that of the mesh \[0, 1\], 2, and it is 4",
        ),
        (
            (-1, -1),
            lambda x, _: x.parallelize(0, "mesh_x"),
            (1, 3),
            ScheduleError,
            "Give it one with set_device_mesh",
        ),
        (
            (-1, -1),
            lambda x, _: x.set_device_mesh(MESH).parallelize(0, "mesh_y"),
            (1, 3),
            ScheduleError,
            "has one dimension",
        ),
        (
            (-1, -1),
            lambda x, y: y.parallelize(1, "stream"),
            (4, 3),
            ScheduleError,
            "it is a reduction",
        ),
        ((-1, -1), lambda x, _: shard(x.merge(0), 0), (4, 3), ScheduleError, "not a merge"),
        (
            (-1, -1),
            lambda x, y: shard(y, 0).parallelize(1, "grid_x"),
            (4, 3),
            ScheduleError,
            "its kernels are scheduled for you",
        ),
    ],
)
def test_mistakes_are_refused_before_any_communication(
    shape, schedule, given, error, message, monkeypatch
):
    monkeypatch.setenv("WORLD_SIZE", "2")
    fd = row_sum(shape)
    schedule(fd["x"], fd["total"])
    with pytest.raises(error, match=message):
        fd.execute([torch.ones(given)])
    assert not dist.is_initialized()


@pytest.mark.parametrize("devices", [[], [0, 0], [-1], [0.5], [[0, 1], [2]], [[[0]]], "01", 2])
def test_bad_meshes_are_refused(devices):
    with pytest.raises(ScheduleError, match=r"DeviceMesh\(.*\): a mesh"):
        DeviceMesh(devices)


def test_a_shard_follows_the_splits(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    x, mesh = row_sum()["x"], DeviceMesh(torch.arange(4).view(2, 2))
    x.set_device_mesh(mesh).outer_split(1, 2).outer_split(2, 2).parallelize(2, "mesh_x")
    x.parallelize(0, "mesh_y")
    assert (mesh.size, mesh.shape) == (4, [2, 2])
    assert shard_tensor(torch.arange(16).view(2, 8), x).tolist() == [[2, 3, 6, 7]]
    with pytest.raises(InputError, match="2 does not divide the size 3"):
        shard_tensor(torch.ones(2, 6), x)


def test_a_plan_prints_its_communication():
    fd = row_sum()
    shard(fd["x"], 1), shard(fd["total"], 0)
    plan = fd.explain([torch.empty(8, 32, device="meta")], target="cuda")
    assert plan.collectives == ["reduce_scatter"] and len(plan.kernels) == 1
    assert "reduce_scatter(total.pieces, op=sum, team=[0, 1]) -> total.reduce_scatter" in str(plan)
    assert "reduce_scatter" in plan._repr_mimebundle_()["image/svg+xml"]


def test_a_sharded_rfactor_is_an_allreduce():
    fd = row_sum()
    shard(fd["x"], 1)
    partial = fd["total"].outer_split(1, 2).rfactor([2])
    partial.set_device_mesh(MESH).parallelize(1, "mesh_x")
    assert fd.explain([torch.ones(4, 8)]).collectives == ["allreduce"]


def test_a_sharding_is_never_dropped_or_misread():
    fd, x = row_sum(), torch.ones(4, 8)
    shard(fd["x"], 1).set_allocation_domain(fd["x"].get_loop_domain(), True)
    assert fd.explain([x]).collectives == ["allreduce"]
    with pytest.raises(ScheduleError, match="stored in their own order"):
        fd["x"].set_allocation_domain([1, 2, 0])
    with pytest.raises(ScheduleError, match="distributed over devices or streams"):
        fd.auto_schedule([x])
    with pytest.raises(ScheduleError, match="its schedule cannot shard it"):
        fuse(lambda x: x.mean(0), schedule=lambda fd, _: shard(fd["x"], 0))(x)


def test_no_reference_is_worked_out_from_a_shard():
    fd, x = row_sum(), torch.ones(4, 8)
    shard(fd["x"], 1)
    for ask in (fd.validate, partial(get_val_tolerances, fd.fusion)):
        with pytest.raises(InputError, match="has only a part of its inputs"):
            ask([x])


def test_the_schedule_is_in_the_repro_script():
    fd = row_sum()
    shard(fd["x"], 1)
    exec(fd.repro_script_for(), scope := {})
    assert scope["fd"].fusion == fd.fusion


def test_a_shard_uses_the_results_tuned_for_its_shape():
    local, sharded, x = row_sum(), row_sum(), torch.randn(64, 512)
    shard(sharded["x"], 0)
    with testing.isolated_cache():
        assert sharded.explain([x]).kernels[0].origin == "heuristic"
        tuning.tune(local, [x], trials=1)
        assert sharded.explain([x]).kernels[0].origin == "tuned"


def test_every_collective_runs_with_one_rank(device):
    """On a GPU, this is NCCL."""
    world, kinds = Communicator.instance(), set()
    assert (world.size(), world.rank(), world.local_size(), world.local_rank()) == (1, 0, 1, 0)
    for seed in range(40 if device == "cuda" else 6):
        drawn = Drawn(seed, 1)
        drawn.check(device)
        kinds.update(drawn.fd.explain(drawn.shards(device)).collectives)
    assert kinds >= {"allgather", "allreduce"}
