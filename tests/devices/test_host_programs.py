"""Host programs written by hand."""

import pytest
import torch

from fuser_dsl import DefinitionError, FusionDefinition, InputError, host, ops


def scaled():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, -1]) * fd.define_scalar())
    return fd


def normalised():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(ops.permute(ops.softmax(ops.cumsum(x, 0), 1), [1, 0]))
    return fd


def test_loops_branches_streams_and_kernels(device):
    program = host.Program(device)
    x, w, turns = program.input([5, 3, 3]), program.input([3, 3]), program.scalar()
    result, caller = program.allocate([5, 3, 3]), program.get_current_stream()
    with program.loop(turns) as i:
        program.set_current_stream(program.stream(i % 2))
        program.synchronize(caller)
        (chunk,) = program.launch(scaled(), [program.select(x, i), i + 0.5])
        with program.when((i % 2).equals(0)):
            program.copy(program.select(result, i), program.matmul(chunk, w))
        with program.otherwise():
            (turned,) = program.post(normalised(), [program.linear(chunk, w)])
            program.copy(program.select(result, i), *program.launch(scaled(), [turned, 2]))
        program.free(chunk)
    program.set_current_stream(caller)
    with program.loop(2) as number:
        program.synchronize(program.stream(number))
    program.output(program.view(result, [5, 9]))

    a, b = torch.randn(3, 3, 5, device=device).permute(2, 0, 1), torch.randn(3, 3, device=device)
    chunks = [row * (i + 0.5) for i, row in enumerate(a)]
    expected = [
        2 * (c @ b.T).cumsum(0).softmax(1).T if i % 2 else c @ b for i, c in enumerate(chunks)
    ]
    assert program.can_run() == (True, "")
    torch.testing.assert_close(program.run([a, b, 5])[0], torch.stack(expected).flatten(1))
    assert "  for i in range(scalar):\n    switch to streams[i % 2]\n" in str(program)


def test_collectives_with_one_rank(device):
    """On a GPU, this is NCCL."""
    program = host.Program(device)
    x = program.input([1, 5], torch.int16)
    moved = ("allgather", "all_to_all", "broadcast", "gather", "scatter")
    floats = program.input([1, 5], torch.bfloat16)
    results = [getattr(program, kind)(x) for kind in moved]
    results += [program.allreduce(floats), program.reduce_scatter(floats), program.reduce(floats)]
    program.wait(*results)
    program.output(*results)
    values = torch.arange(5, device=device)[None]
    outputs = program.run([values.short(), values.bfloat16()])
    assert [y.flatten().tolist() for y in outputs] == [[0, 1, 2, 3, 4]] * 8


def test_it_says_why_it_cannot_run():
    program = host.Program()
    total = program.allreduce(program.input([2]), team=[0, 3])
    assert program.can_run() == (False, "it never waits for allreduce")
    program.wait(total)
    assert "needs 4 processes, and the world has 1" in program.can_run()[1]
    with pytest.raises(InputError, match="cannot run: it uses device 3"):
        program.run([torch.ones(2)])
    assert host.Program("cuda").can_run()[0] == torch.cuda.is_available()


def after_its_loop(program, x):
    with program.loop(2) as i:
        row = program.select(x, i)
    program.output(row)


def compared_wrongly(program, x):
    with program.loop(2) as i, program.when(i == 0):
        pass


def looping_in_a_group(program, x):
    with program.coalesced(), program.loop(2) as i:
        program.send(program.select(x, i), 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (after_its_loop, "made in a block that has ended"),
        (looping_in_a_group, "cannot be in a `loop` or `when` of their own"),
        (compared_wrongly, r"write `a.equals\(b\)`"),
        (lambda p, x: (p.free(x), p.output(x)), "x was freed"),
        (lambda p, x: p.output(p.allgather(x)), "Call `wait` first"),
        (lambda p, x: p.scatter(x), "a piece for each of the 1 members"),
        (lambda p, x: p.allreduce(x, "mean"), "op is one of sum, prod, max, min"),
        (lambda p, x: p.broadcast(x, root=1), "root is a place in the team"),
        (lambda p, x: p.matmul(x, x), r"matmul\(x, x\)"),
        (lambda p, x: p.copy(x, p.select(x, 0)), "has shape"),
        (lambda p, x: p.select(x, 2), "no index 2"),
        (lambda p, x: p.launch(normalised(), [x]), "not one kernel. Use `post`"),
        (lambda p, x: p.post(normalised(), [torch.ones(2, 3)]), "Declare it with `input`"),
        (lambda p, x: p.otherwise().__enter__(), "right after a `when` block"),
    ],
)
def test_mistakes_are_refused_as_they_are_written(mistake, message):
    program = host.Program()
    with pytest.raises(DefinitionError, match=message):
        mistake(program, program.input([2, 3], name="x"))


def test_arguments_are_checked():
    program = host.Program()
    x = program.input([2, 2], name="x")
    program.copy(program.select(x, 0), program.select(x, 1))
    program.run([given := torch.eye(2)])
    assert given.tolist() == [[0, 1], [0, 1]]
    for args, message in [
        ([], "Expected 1 argument"),
        ([torch.ones(2, 3)], r"expected shape \(2, 2\)"),
        ([given.double()], "expected dtype"),
        ([given.T], "written in place"),
    ]:
        with pytest.raises(InputError, match=message):
            program.run(args)
