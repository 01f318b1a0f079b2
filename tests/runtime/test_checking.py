"""FUSER_DSL_CHECK finds wrong kernels, and only those."""

import pytest
import torch
import torch.nn.functional as F

from fuser_dsl import FuserError, FusionDefinition, fuse, ops, reference, stats
from fuser_dsl.reference.comparison import fault_of
from fuser_dsl.runtime import binaries


@pytest.fixture(autouse=True)
def checking(monkeypatch, cache):
    monkeypatch.setenv("FUSER_DSL_CHECK", "1")


@pytest.fixture
def miscompile(monkeypatch):
    """From its call on, each kernel that is loaded gets the last element of an output wrong."""
    load = binaries.load

    def faulty(program):
        def entry(*operands):
            load(program)(*operands)
            output = operands[len(program.inputs)].detach()
            output[(-1,) * output.ndim] += 0.25

        return entry

    return lambda: monkeypatch.setattr(binaries, "load", faulty)


def checked_by(function, *args):
    before = stats().checked
    function(*args)
    return stats().checked - before


def test_a_kernel_is_checked_once_even_if_its_call_was_warm(monkeypatch, device):
    fused, x = fuse(lambda x: x.sin().sum(1)), torch.randn(9, 33, device=device)
    monkeypatch.setenv("FUSER_DSL_CHECK", "0")
    assert [checked_by(fused, x) for _ in range(5)] == [0] * 5
    monkeypatch.setenv("FUSER_DSL_CHECK", "1")
    assert [checked_by(fused, x) for _ in range(5)] == [1, 0, 0, 0, 0]


def test_the_setting_is_one_or_zero(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_CHECK", "please")
    with pytest.raises(FuserError, match=r"FUSER_DSL_CHECK is 'please'\. Set it to 1 or 0"):
        fuse(lambda x: x + 1)(torch.ones(3))


def test_a_mismatch_raises_each_time_with_a_script(define, device, miscompile, monkeypatch):
    x = torch.randn(9, 40, device=device)[:, 1:34]
    fd = define(lambda x: ops.sum(x * x, [1]).named("total"), x)
    message = r"'total' is wrong in 1 of 9 elements: at \[8\]"
    with monkeypatch.context() as undone:
        undone.setattr(binaries, "load", binaries.load)
        miscompile()
        for _ in range(2):
            with pytest.raises(FuserError, match=message) as error:
                fd.execute([x])
        script = str(error.value).split("\n\n", 1)[1]
        with pytest.raises(FuserError, match=message):
            exec(script, {})
    assert checked_by(exec, script, {}) == 1


def test_the_backend_checks_backward_kernels(device, miscompile):
    x = torch.randn(5, 7, device=device, requires_grad=True)
    y = torch.compile(lambda x: x.tanh() * 3, backend="fuser_dsl")(x)
    miscompile()
    with pytest.raises(FuserError, match="does not match the reference"):
        y.backward(torch.ones_like(y))


def test_an_input_that_is_overwritten_is_compared_with_what_it_was(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x * fd.define_scalar() + 1, x)
    x = torch.arange(40.0, device=device)
    assert checked_by(fd.execute, [x, 2.0]) == 1
    assert x.tolist() == [2 * n + 1 for n in range(40)]


def scattering(combine, dtype, device, in_place=False):
    """A definition whose points collide in the first five places, and its arguments."""
    with FusionDefinition() as fd:
        base, places, values = (
            fd.define_tensor([-1], dtype=t) for t in (dtype, torch.int64, dtype)
        )
        result = ops.scatter(base, places, values, 0, combine)
        fd.add_output(result, base if in_place else None)
    places = torch.cat([torch.randint(5, [3000]), torch.tensor([5, 6])])
    args = [torch.ones(20).to(dtype), places, (torch.rand(3002) * 9 + 1).to(dtype)]
    return fd, [x.to(device) for x in args]


@pytest.mark.parametrize("combine", [None, "sum"])
def test_a_kernel_that_updates_its_argument_in_place_passes(combine, device):
    fd, args = scattering(combine, torch.bfloat16, device, in_place=True)
    assert checked_by(fd.execute, args) >= 1
    assert args[0][5] == args[2][-2] + (combine == "sum")


@pytest.mark.parametrize(
    ("combine", "dtype"), [(None, torch.float32), (None, torch.int32), ("sum", torch.bfloat16)]
)
def test_colliding_points_may_come_in_any_order(combine, dtype):
    fd, (base, places, values) = scattering(combine, dtype, "cpu")
    result = base.clone()
    for point in torch.randperm(len(places)).tolist():
        result[places[point]] = values[point] + (result[places[point]] if combine else 0)
    assert fault_of([result], fd._math(), [base, places, values]) is None
    result[6] += 1
    assert "wrong in 1 of 20" in fault_of([result], fd._math(), [base, places, values])


def test_random_ops_draw_what_they_would_unchecked(monkeypatch, device):
    fused, x = fuse(lambda x: F.dropout(x) + torch.randn_like(x)), torch.ones(999, device=device)

    def drawn():
        torch.manual_seed(1)
        return fused(x).tolist(), torch.rand(3, device=device).tolist()

    before, with_check = stats().checked, drawn()
    assert stats().checked > before
    monkeypatch.delenv("FUSER_DSL_CHECK")
    assert drawn() == with_check


def junk(device):
    bits = torch.randint(-(2**31), 2**31, (4000, 6), dtype=torch.int32, device=device)
    return bits.view(torch.float32)


def cancelling(device):
    """Rows of very different sizes, each of which sums to nearly nothing."""
    half = torch.rand(40, 5000, device=device) * torch.logspace(-8, 8, 40, device=device)[:, None]
    return torch.cat([half, -half.flip(1)], 1)


def centred_twice(x):
    centred = x - x.mean(1, keepdim=True)
    return centred - centred.sum(1, keepdim=True)


def rounded_in_between(x):
    y = F.layer_norm(x.float(), x.shape[1:]).bfloat16()
    return (y.float() - F.layer_norm(x.float(), x.shape[1:])) * 1e3, (y * 7).floor().int()


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda x: (x.sum(1), x.softmax(1), x.var(1), (x * x).tanh() / x), junk),
        (lambda x: (x.sum(1), x.sum(1) > 0), cancelling),
        (lambda x: x.cumsum(1), cancelling),
        (lambda x: x.sum(), cancelling),
        (lambda x: x.var(1), lambda device: torch.randn(50, 3000, device=device) + 1e5),
        (centred_twice, lambda device: torch.rand(40, 1, device=device).repeat(1, 1 << 15)),
        (rounded_in_between, lambda device: torch.randn(300, 1000, device=device).bfloat16()),
    ],
    ids=[
        "junk",
        "rows that cancel",
        "a scan that cancels",
        "one sum that cancels",
        "a large mean",
        "constant rows",
        "bfloat16",
    ],
)
def test_rounding_raises_no_alarm(function, data, device):
    assert checked_by(fuse(function), data(device))


def test_one_accumulator_is_allowed_its_drift():
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(fd.define_tensor([-1]), [0]))
    x = torch.full([1 << 18], 0.1)
    assert checked_by(fd.manual_execute, [x]) == 1
    assert fault_of(fd.manual_execute([x]), fd._math(), [x])  # as it would be of a short chain


@pytest.mark.parametrize("error", [1e-3, torch.nan, torch.inf])
def test_rounding_excuses_only_the_elements_that_it_moves(error, define):
    x = torch.cat([cancelling("cpu")[-3:], torch.rand(3, 10000)])
    math = define(lambda x: ops.sum(x, [1]), x)._math()
    (sums,) = reference.evaluate(math, [x], float64=False)
    sums[0] += 100  # of terms whose sizes add up to 1e11
    assert fault_of([sums], math, [x]) is None
    sums[4] *= 1 + error
    assert "is wrong in 1 of 6 elements: at [4]" in fault_of([sums], math, [x])


@pytest.mark.gpu
def test_a_captured_launch_is_checked_at_the_next_one_outside_a_graph(define):
    x = torch.randn(1 << 20, device="cuda")
    fd, graph = define(lambda x: ops.sum(x, [0]), x), torch.cuda.CUDAGraph()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FUSER_DSL_CHECK")
        (expected,) = fd.execute([x])
    before = stats().checked
    with torch.cuda.graph(graph):
        (total,) = fd.execute([x])
    graph.replay()
    assert stats().checked == before and total == expected
    assert checked_by(fd.execute, [x]) == 1


def test_a_total_that_is_truncated_may_fall_on_either_side():
    """Noise that moves many of the integers at once cancels in the second scan."""
    with FusionDefinition() as fd:
        x, factors = (fd.define_tensor([-1, -1]) for _ in range(2))
        whole = ops.cast(ops.cast(ops.cumsum(x, 1), torch.int64), torch.float32)
        fd.add_output(
            ops.scan((factors, whole), 1, lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))[1]
        )
    args = [torch.empty(6056, 48).uniform_(1, 9).T, torch.empty(48, 6056).uniform_(-1, 1)]
    assert not fault_of(fd.execute(args), fd._math(), args, chain=6056)
