"""What `test_processes` has torchrun start. Every process runs every case, in the same order."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support.pages import ROOT, examples
from support.sharding import Drawn, kernels_interpreted
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

from fuser_dsl import DataType, FusionDefinition, InputError, ParallelType, host, ops
from fuser_dsl.distributed import communication
from fuser_dsl.multidevice import Communicator, DeviceMesh, execute_with_dtensors, shard_tensor

WORLD = Communicator.instance(timeout=120)
D, RANK = WORLD.size(), WORLD.rank()
ALL, FIRST, BACKWARD = DeviceMesh(torch.arange(D)), DeviceMesh([0]), DeviceMesh(range(D)[::-1])
CALLS = {
    "allgather": (communication, "_allgather"),
    "reduce_scatter": (communication, "_reduce_scatter"),
    "allreduce": (dist, "all_reduce"),
    "all_to_all": (dist, "all_to_all_single"),
    "send_receive": (dist, "batch_isend_irecv"),
    **{name: (dist, name) for name in ("broadcast", "gather", "scatter", "reduce")},
}


@contextmanager
def communicating(**expected):
    """Asserts how often each function of torch.distributed is called."""
    with ExitStack() as stack:
        spies = {
            name: stack.enter_context(patch.object(*place, wraps=getattr(*place)))
            for name, place in CALLS.items()
        }
        yield
    assert +Counter({name: spy.call_count for name, spy in spies.items()}) == expected


def place(tv, mesh, axis=None):
    tv.set_device_mesh(mesh)
    if axis is not None:
        tv.outer_split(axis, mesh.size).parallelize(axis, ParallelType.mesh_x)
    return tv


def inputs(fd, *ranks, dtype=DataType.Float):
    return [fd.define_tensor([-1] * rank, dtype=dtype) for rank in ranks]


def check(fd, wholes, expected, **collectives):
    """Runs on this process's shards, and compares with its shard of the one-device result."""
    shards = list(map(shard_tensor, wholes, fd.fusion.inputs()))
    with communicating(**collectives):
        (got,) = fd.execute(shards)
    (where,) = fd.fec.get_output_shardings()
    if RANK not in where.mesh:
        expected = expected.new_empty(0)
    elif (axis := where.axis_sharded_on(ParallelType.mesh_x)) >= 0:
        expected = where.mesh.shard_tensor(expected, axis)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return where.axis_sharded_on(ParallelType.mesh_x)


def each_collective():
    x, copy, total = torch.randn(2 * D, 3 * D), ops.set, lambda tv: ops.sum(tv, [1])
    for name, op, source, result in [
        ("allgather", copy, (ALL, 0), (ALL, None)),
        ("allgather", copy, (BACKWARD, 1), (BACKWARD, None)),
        ("all_to_all", copy, (ALL, 0), (ALL, 1)),
        ("broadcast", copy, (FIRST, None), (ALL, None)),
        ("gather", copy, (ALL, 1), (FIRST, None)),
        ("scatter", copy, (FIRST, None), (ALL, 0)),
        ("send_receive", copy, (ALL, 0), (BACKWARD, 0)),
        ("allreduce", total, (ALL, 1), (ALL, None)),
        ("reduce_scatter", total, (ALL, 1), (ALL, 0)),
        ("reduce", total, (ALL, 1), (FIRST, None)),
        (None, copy, (ALL, None), (ALL, 0)),
    ]:
        with FusionDefinition() as fd:
            (tv,) = inputs(fd, 2)
            fd.add_output(place(op(place(tv, *source)), *result))
        check(fd, [x], x if op is copy else x.sum(1), **({name: 1} if name else {}))


def tensor_parallel_mlp():
    with FusionDefinition() as fd:
        x, w1, b1, w2, b2 = inputs(fd, 2, 2, 1, 2, 1)
        fd.add_output(ops.linear(ops.gelu(ops.linear(x, w1, b1)), w2, b2))
    place(w1, ALL, 0), place(b1, ALL, 0), place(w2, ALL, 1)
    args = [torch.randn(s) for s in [(6, 16), (8 * D, 16), (8 * D,), (16, 8 * D), (16,)]]
    hidden = functional.gelu(functional.linear(*args[:3]))
    assert check(fd, args, functional.linear(hidden, *args[3:]), allreduce=1) == -1


def sequence_parallel_layer_norm():
    with FusionDefinition() as fd:
        x, scale, shift, w1, w2 = inputs(fd, 3, 1, 1, 2, 2)
        normed = ops.layer_norm(x, [16], scale, shift)
        fd.add_output(x + ops.linear(ops.linear(normed, w1), w2))
    place(x, ALL, 1), place(w1, ALL, 0), place(w2, ALL, 1)
    args = [torch.randn(s) for s in [(2, 3 * D, 16), (16,), (16,), (4 * D, 16), (16, 4 * D)]]
    expected = args[0] + functional.layer_norm(args[0], [16], *args[1:3]) @ args[3].T @ args[4].T
    assert check(fd, args, expected, allgather=1, reduce_scatter=1) == 1


def attention_by_heads():
    with FusionDefinition() as fd:
        x, w, out = fd.define_tensor([2, 5, 8]), fd.define_tensor([D * 4, 8]), inputs(fd, 2)[0]
        heads = ops.permute(ops.reshape(ops.linear(x, w), [2, 5, D, 4]), [0, 2, 1, 3])
        mixed = ops.sdpfa_fwd(heads, heads, heads, is_causal=True)[0]
        fd.add_output(ops.linear(ops.reshape(ops.permute(mixed, [0, 2, 1, 3]), [2, 5, -1]), out))
    place(w, ALL, 0), place(out, ALL, 1)
    args = [torch.randn(s) for s in [(2, 5, 8), (D * 4, 8), (8, D * 4)]]
    q = (args[0] @ args[1].T).view(2, 5, D, 4).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    check(fd, args, mixed.transpose(1, 2).flatten(2) @ args[2].T, allreduce=1)


def allgather_then_matmul():
    a, b = torch.randn(6 * D, 8), torch.randn(8, 2 * D)
    for collectives in ({"allgather": 3}, {"broadcast": D}, {"broadcast": 2 * D}):
        with FusionDefinition() as fd:
            x, w = inputs(fd, 2, 2)
            fd.add_output(y := ops.matmul(x, w))
        place(x, ALL, 0), place(w, ALL, 1)
        if "allgather" in collectives:  # each chunk has a third of every shard
            y.outer_split(0, D).outer_split(1, 3).parallelize(1, ParallelType.stream)
        else:
            y.outer_split(0, collectives["broadcast"]).parallelize(0, ParallelType.stream)
        assert check(fd, [a, b], a @ b, **collectives) == 1


def matmul_then_reduce_scatter():
    a, b = torch.randn(6 * D, 4 * D), torch.randn(4 * D, 5)
    for collectives in ({"reduce_scatter": 3}, {"reduce": D}, {"reduce": 2 * D}):
        with FusionDefinition() as fd:
            x, w = inputs(fd, 2, 2)
            fd.add_output(y := ops.matmul(x, w))
        place(x, ALL, 1), place(w, ALL, 0), place(y, ALL, 0)
        if "reduce_scatter" in collectives:
            y.outer_split(1, 3).parallelize(1, ParallelType.stream)
        else:
            x.outer_split(0, collectives["reduce"]).parallelize(0, ParallelType.stream)
        assert check(fd, [a, b], a @ b, **collectives) == 0


def reductions_keep_their_meaning():
    x = torch.randn(4, 2 * D)
    x[0, -1], x[1, 0], x[2] = torch.nan, -torch.nan, -x[2].abs()
    for op, whole, expected in [
        (ops.max, x, x.amax(1)),
        (ops.min, x, x.amin(1)),
        (ops.max, x > 2, (x > 2).any(1)),
        (ops.sum, torch.ones(1, 257 * D).bfloat16(), torch.tensor([257.0 * D]).bfloat16()),
    ]:
        with FusionDefinition() as fd:
            fd.add_output(op(place(fd.define_tensor([-1, -1], dtype=whole.dtype), ALL, 1), [1]))
        check(fd, [whole], expected, allreduce=1)


def updates_in_place():
    with FusionDefinition() as fd:
        weight, gradients = inputs(fd, 1, 2)
        fd.add_output(weight - ops.sum(place(gradients, ALL, 0), [0]), weight)
    w, g = torch.randn(3), torch.randn(D, 3)
    fd.execute([updated := w.clone(), ALL.shard_tensor(g, 0)])
    torch.testing.assert_close(updated, w - g.sum(0))


def dtensors():
    mesh = init_device_mesh("cpu", (2, D // 2))
    with FusionDefinition() as fd:
        fd.add_output(ops.matmul(*inputs(fd, 2, 2)))
    a, b = torch.randn(4, 8), torch.randn(8, 6)
    x = distribute_tensor(a, mesh, [Shard(0), Shard(1)])
    w = distribute_tensor(b, mesh, [Replicate(), Shard(0)])
    with communicating(allreduce=2):
        execute_with_dtensors(fd, [x, w])
        (y,) = execute_with_dtensors(fd, [x, w])
    assert y.placements == (Shard(0), Replicate())
    torch.testing.assert_close(y.full_tensor(), a @ b)
    with communicating():
        with pytest.raises(InputError, match="execute_with_dtensors takes those"):
            fd.execute([x, w])
        with pytest.raises(InputError, match="Redistribute it to Shard or Replicate"):
            execute_with_dtensors(fd, [x.from_local(a, mesh, [Partial(), Partial()]), w])
        place(fd.fusion.inputs()[0], ALL, 0)
        with pytest.raises(InputError, match="but is scheduled as"):
            execute_with_dtensors(fd, [x, w])


def teams_that_only_their_members_know():
    """Each half of the world has a mesh of its own."""
    half = init_device_mesh("cpu", (2, D // 2), mesh_dim_names=("data", "tensor"))["tensor"]
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(*inputs(fd, 1)))
    x = DTensor.from_local(torch.tensor([10.0**RANK]), half, [Shard(0)])
    (total,) = execute_with_dtensors(fd, [x])
    assert total.to_local() == sum(10.0**rank for rank in half.mesh.tolist())


def shardings_follow_the_sizes_of_each_call():
    with FusionDefinition() as fd:
        (x,) = inputs(fd, 1)
        fd.add_output(ops.reshape(x, fd.define_vector(2)))
    whole = torch.arange(2.0 * D)
    given = distribute_tensor(whole, init_device_mesh("cpu", (D,)), [Shard(0)])
    for shape in ([D, 2], [1, 2 * D]):
        (y,) = execute_with_dtensors(fd, [given, shape])
        assert torch.equal(y.full_tensor(), whole.view(shape))
    place(x, ALL, 0)
    for shape, axis in [([D, 2], 0), ([1, 2 * D], 1), ([D, 2], 0)]:
        fd.execute([given.to_local(), shape])
        assert fd.fec.get_output_shardings()[0].axis_sharded_on("mesh_x") == axis


def a_strided_shard_of_one_element():
    with FusionDefinition() as fd:
        fd.add_output(place(ops.set(place(*inputs(fd, 1), ALL, 0)), ALL))
    table = torch.randn(D, 3)
    assert torch.equal(fd.execute([table[RANK : RANK + 1, 0]])[0], table[:, 0])


def a_program_by_hand():
    program = host.Program()
    x = program.input([D, 2])
    results = [
        program.allgather(x),
        program.allreduce(x, "max"),
        program.reduce_scatter(x),
        program.all_to_all(x),
        program.broadcast(x, root=1),
        program.scatter(x, root=0, team=BACKWARD.devices),
        program.gather(x),
        program.reduce(x),
    ]
    program.wait(*results)
    ring, direct = program.allocate([D, 2]), program.allocate([D, 2])
    with program.coalesced() as work:
        program.receive(ring, (RANK - 1) % D)
        program.send(x, (RANK + 1) % D)
    program.wait(work)
    program.wait(program.receive(direct, RANK - 1) if RANK % 2 else program.send(x, RANK + 1))
    program.output(*results, ring, direct)
    each = torch.randn(D, D, 2)
    *got, gathered, reduced, ring, direct = program.run([each[RANK]])
    expected = [each, each.amax(0), each.sum(0)[RANK], each[:, RANK], each[1]]
    torch.testing.assert_close(got, [*expected, each[-1][D - 1 - RANK]])
    torch.testing.assert_close(ring, each[RANK - 1])
    if RANK == 0:
        torch.testing.assert_close([gathered, reduced], [each, each.sum(0)])
    if RANK % 2:
        torch.testing.assert_close(direct, each[RANK - 1])


def the_example_in_the_manual():
    with communicating(allreduce=1):
        exec(examples(ROOT / "docs" / "devices.md")[0], {})


def random_shardings():
    with kernels_interpreted():
        for seed in range(int(sys.argv[1])):
            print("seed", seed)
            Drawn(seed, D).check()


CASES = [
    *(each_collective, tensor_parallel_mlp, sequence_parallel_layer_norm, attention_by_heads),
    *(allgather_then_matmul, matmul_then_reduce_scatter, reductions_keep_their_meaning),
    *(teams_that_only_their_members_know, shardings_follow_the_sizes_of_each_call),
    *(
        a_strided_shard_of_one_element,
        updates_in_place,
        dtensors,
        a_program_by_hand,
        the_example_in_the_manual,
        random_shardings,
    ),
]

if __name__ == "__main__":
    for case in CASES:
        torch.manual_seed(0)
        case()
    WORLD.barrier()
    print(f"rank {RANK} passed {len(CASES)} cases")
