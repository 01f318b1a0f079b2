"""`fuse` as a user meets it: arguments, results, state, errors, definitions and plans."""

import pickle
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_like_eager, gradients

import fuser_dsl
from fuser_dsl import DefinitionError, InputError, ScheduleError, fuse, named, testing
from fuser_dsl.ir.problem import H100
from fuser_dsl.language.knobs import Knobs
from fuser_dsl.pytorch import table
from fuser_dsl.tuning.workloads import WORKLOADS

Pair = namedtuple("Pair", "first second")
SCALE = 2.0


@fuse
def doubled(x):
    return x * 2


def row_energy(x, w):
    return named((x * w) ** 2, "squares").sum(1)


def test_importing_loads_no_compiler():
    heavy = ["torch._dynamo", "torch._inductor", "tvm", "sympy"]
    code = f"import sys, fuser_dsl; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_are_ours_and_right(name, device):
    workload = WORKLOADS[name]
    shape = (3, 4, 10, 16) if len(workload.cpu_shapes[0]) == 4 else (37, 301)
    args, fused = workload.make_inputs(shape, torch.bfloat16, device), fuse(workload.function)
    testing.assert_matches(fused, args)
    testing.assert_plan(fused, args, kernels=None if "nhwc" in name else 1, library_calls=[])


@pytest.mark.parametrize("shape", [(3, 32, 7, 6), (5, 32)])
def test_group_norm_is_one_kernel(shape, device):
    fused = fuse(lambda x, w, b: F.group_norm(x, 4, w, b))
    args = [torch.randn(size, device=device) for size in (shape, 32, 32)]
    testing.assert_plan(fused, args, kernels=1, library_calls=[])
    testing.assert_matches(fused, args, grad=True)


def test_the_gradient_of_cross_entropy_is_elementwise():
    fused = fuse(lambda x, labels: F.cross_entropy(x, labels))
    args = [torch.randn(64, 999, dtype=torch.bfloat16), torch.randint(999, (64,))]
    assert [k.scheduler for k in fused.explain(*args, backward=True).kernels] == ["pointwise"]


def test_a_small_costly_table_is_computed_once():
    fused = fuse(lambda x, angles: (x @ x) * angles.cos())
    small, large = fused.explain(torch.ones(64, 64), torch.ones(64)).kernels
    assert small.definition().tensors("cos") and not large.definition().tensors("cos")


def test_one_trace_serves_many_shapes():
    traces = []

    def function(x):
        traces.append(None)
        return x.view(x.size(0), -1).sum(1) / x.size(0)

    fused = fuse(function)
    for shape in [(4, 3, 5), (7, 2, 9)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fused(x), x.sum((1, 2)) / len(x))
    assert len(traces) == 1


def test_python_numbers_from_shapes_stay_right():
    def function(x):
        return x * x.size(1) ** -0.5 + int(x.size(1)) if len(x) > 3 else x - 1

    fused = fuse(function)
    for shape in [(4, 4), (4, 9), (2, 9), (1, 9), (4, 4)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fused(x), function(x))


def test_definitions_are_symbolic():
    workload = WORKLOADS["layer_norm"]
    small, large = (workload.make_inputs(s, torch.float32, "cpu") for s in [(8, 8), (5, 33)])
    fused = fuse(workload.function)
    fd = fused.definition(*small)
    assert fd._math().digest == fused.definition(*large)._math().digest
    torch.testing.assert_close(fd.execute(large), [workload.function(*large)])


def test_a_definition_refuses_sizes_that_the_function_treats_otherwise():
    fd = fuse(lambda x: x + 1 if x.size(0) > 4 else x - 1).definition(torch.ones(8))
    assert fd.execute([torch.ones(5)])[0].tolist() == [2] * 5
    with pytest.raises(InputError, match="traced on the condition 3 > 4"):
        fd.execute([torch.ones(3)])


def test_a_definition_holds_library_calls():
    def function(x, w):
        return (x @ w.t()).relu().sort(1).values * 2

    args = [torch.randn(4, 5), torch.randn(3, 5)]
    fused = fuse(function)
    torch.testing.assert_close(fused.definition(*args).execute(args), [function(*args)])
    plan = fused.explain(*args)
    assert (plan.library_calls, len(plan.kernels)) == (["mm", "sort"], 2)
    assert "left to PyTorch: mm, sort" in repr(plan)


def test_names_and_the_backward_definition():
    x, w = torch.randn(4, 5), torch.randn(5)
    assert named(x, "anything") is x
    fused = fuse(row_energy)
    fd = fused.definition(x, w=w)
    assert (fd["x"].ndim, fd["w"].ndim, fd["squares"].ndim) == (2, 1, 2)
    assert fd is not fused.definition(x, w)
    backward = fused.definition(x, w, backward=True)
    expected = torch.autograd.grad(row_energy(x.requires_grad_(), w.requires_grad_()).sum(), [x, w])
    torch.testing.assert_close(backward.execute([x, w, torch.ones(4)]), list(expected))


def test_explain_needs_no_data_and_no_gpu():
    x, w = torch.empty(512, 1024, device="meta"), torch.empty(1024, device="meta")
    with testing.no_compiles():
        (kernel,) = fuse(row_energy).explain(x, w, target="cuda").kernels
        assert fuse(row_energy).explain(x, w, backward=True).kernels
    assert kernel.scheduler == "reduction" and "threadIdx" in kernel.code


def test_a_module_without_data_is_explained_but_not_run():
    fused = fuse(torch.nn.LayerNorm(1024, device="meta"))
    x = torch.empty(512, 1024, device="meta")
    (kernel,) = fused.explain(x, target="cuda").kernels
    assert kernel.scheduler == "inner_persistent"
    with pytest.raises(InputError, match="meta"):
        fused(torch.ones(512, 1024))


def test_a_functional_call_is_refused_by_name_and_leaves_the_module_whole():
    layer = torch.nn.Linear(3, 3)
    fused = fuse(lambda x, w: torch.func.functional_call(layer, {"weight": w}, (x,)))
    with pytest.raises(DefinitionError, match="functional_call"):
        fused(torch.ones(2, 3), torch.ones(3, 3))
    assert type(layer.weight) is torch.nn.Parameter


def test_a_hand_schedule_runs_with_gradients(device):
    seen = []

    def by_hand(fd, knobs):
        seen.append((knobs.inputs[0].shape, knobs.target.kind))
        fd["squares"].split(1, knobs.choice("tile", [4, 8]))

    fused = fuse(row_energy, schedule=by_hand)
    args = [torch.randn(s, device=device, requires_grad=True) for s in [(3, 10), (10,)]]
    torch.testing.assert_close(gradients(fused, args), gradients(row_energy, args))
    assert seen == [((3, 10), device)]
    assert [kernel.origin for kernel in fused.explain(*args).kernels] == ["manual"]
    with pytest.raises(ScheduleError, match="leaves mm to PyTorch"):
        fuse(lambda x: x @ x.t(), schedule=by_hand)(args[0])


def test_knobs():
    knobs = Knobs([torch.ones(2, 3).t(), 7], H100, {"b": 4})
    assert (knobs.choice("a", [1, 2]), knobs.choice("b", range(2, 6, 2))) == (1, 4)
    assert knobs.space == {"a": (1, 2), "b": (2, 4)} and knobs.values == {"a": 1, "b": 4}
    assert knobs.inputs[0].is_meta and knobs.inputs[0].stride() == (1, 3)
    with pytest.raises(ScheduleError, match="its own name"):
        knobs.choice("a", [3])


def test_keywords_constants_and_nests():
    def function(batch, scale=1, *, flip=False):
        y = (batch["x"] + batch["more"][0]) * scale
        return {"pair": Pair(-y if flip else y, None), "rows": y.size(0), "same": [batch["x"]]}

    batch = {"x": torch.arange(4), "more": (torch.arange(4), "text")}
    fused = fuse(function)
    for kwargs in [{}, {"scale": 1.0}, {"scale": True, "flip": True}, {"scale": 3}]:
        result = fused(batch, **kwargs)
        torch.testing.assert_close(result, function(batch, **kwargs))
        assert type(result["pair"]) is Pair and result["same"][0] is batch["x"]


def test_one_tensor_passed_twice_is_not_assumed_next_time():
    fused, x, y = fuse(lambda a, b: a - b), torch.ones(4), torch.zeros(4)
    assert fused(x, x).tolist() == [0] * 4 and fused(x, y).tolist() == [1] * 4


def test_views_alias_and_copies_do_not():
    x = torch.ones(4, 4)
    view, copy, y, flat = fuse(lambda x: (x.t(), x.clone(), (y := x + 1), y.view(-1)))(x)
    assert view.data_ptr() == x.data_ptr() != copy.data_ptr() and y.data_ptr() == flat.data_ptr()


def test_globals_and_closures_are_followed(monkeypatch):
    bias = torch.ones(4)
    fused, x = fuse(lambda x: x * SCALE + bias), torch.ones(4)
    assert fused(x).tolist() == [3] * 4
    bias.add_(1)
    assert fused(x).tolist() == [4] * 4
    bias = torch.zeros(4)
    assert fused(x).tolist() == [2] * 4
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert fused(x).tolist() == [5] * 4


def test_a_module_trains_and_evaluates(device):
    ours, theirs = (torch.nn.BatchNorm1d(6).to(device) for _ in range(2))
    fused, x = fuse(ours), torch.randn(8, 6, device=device)
    for module in (fused, theirs):
        module(x).square().mul(x).sum().backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    ours.eval(), theirs.eval()
    torch.testing.assert_close(fused(x), theirs(x))
    ours.double(), theirs.double()
    torch.testing.assert_close(fused(x.double()), theirs(x.double()))


def test_as_a_method():
    class Counter:
        def __init__(self, step):
            self.step, self.total = step, torch.zeros(4)

        @fuse
        def add(self, x):
            self.total += x * self.step

    a, b = Counter(1), Counter(2)
    for counter in (a, b, a):
        counter.add(torch.ones(4))
    assert a.total.tolist() == b.total.tolist() == [2] * 4


def test_an_optimizer_step_updates_in_place_in_one_kernel(device):
    def step(p, m, g):
        m.mul_(0.9).add_(g, alpha=0.1)
        p.addcdiv_(m, g * g + 1, value=-0.01)

    ours = list(torch.randn(3, 33, device=device))
    theirs = [x.clone() for x in ours]
    fused = fuse(step)
    assert fused(*ours) is step(*theirs) is None
    torch.testing.assert_close(ours, theirs)
    testing.assert_plan(fused, ours, kernels=1, library_calls=[])
    with pytest.raises(InputError, match="updates p in place, which shares memory with g"):
        fused(ours[0], ours[1], ours[0])


def test_a_write_waits_for_library_calls_that_read_the_old_value():
    def function(x, y):
        product = (y + 1) @ x.t()
        x.copy_(y + 1)
        return product

    x, y = torch.randn(4, 4), torch.randn(4, 4)
    expected = (y + 1) @ x.t()
    torch.testing.assert_close((fuse(function)(x, y), x), (expected, y + 1))


def test_dropout_keeps_its_mask_for_the_gradient(device):
    fused = fuse(lambda x: F.dropout(x, 0.25))
    x = torch.ones(4096, device=device, requires_grad=True)
    torch.manual_seed(1)
    y = fused(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and not torch.equal(fused(x), y)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3]) and 0.2 < (y == 0).float().mean() < 0.3
    torch.manual_seed(1)
    assert torch.equal(fused(x), y) and fused.explain(x).library_calls == []


def test_autocast_and_inference_mode(device):
    def function(x, w):
        return F.linear(x, w).relu()

    fused, args = fuse(function), torch.randn(2, 8, 8, device=device)
    with torch.inference_mode():
        torch.testing.assert_close(fused(*args), function(*args))
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(fused(*args), function(*args))


def test_custom_gradients_and_nested_fusions():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad * 3)

    x = torch.randn(5, requires_grad=True)
    y = fuse(lambda x: doubled(Straight.apply(x)))(x).sum()
    y.backward(retain_graph=True), y.backward()
    assert x.grad.tolist() == [12] * 5
    with pytest.raises(DefinitionError, match="would get no gradient"):
        fuse(lambda other: Straight.apply(x) * other)(torch.ones(5))


def test_a_number_read_from_a_tensor():
    assert_like_eager(lambda x: x / x.max().item(), torch.rand(9), library_calls=None)


def test_a_branch_on_values_names_its_line():
    def function(x):
        if x.sum() > 0:
            return x
        return -x

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(DefinitionError, match=rf"test_fuse.py, line {line}:\n +if x.sum\(\) > 0"):
        fuse(function)(torch.ones(3))


def test_what_a_trace_would_get_wrong_is_refused():
    state = {"total": torch.zeros(3)}

    def accumulate(x):
        state["total"] = state["total"] + x

    with pytest.raises(DefinitionError, match="assigns a tensor"):
        fuse(accumulate)(torch.ones(3))
    assert state["total"].tolist() == [0] * 3
    with pytest.raises(DefinitionError, match=r"cannot use \.grad"):
        fuse(lambda p: p if p.grad is None else p - p.grad)(torch.ones(3))
    with pytest.raises(DefinitionError, match="returns a range"):
        fuse(lambda x: range(3))(torch.ones(3))


def test_bad_arguments():
    with pytest.raises(InputError, match=r"row_energy\(x, w\): missing .* 'w'; got 1"):
        fuse(row_energy)(torch.ones(2, 3))
    with pytest.raises(InputError, match=r"(?s)\(3\) must.*\(4\).*line \d+.*x \(2, 3\).*w \(4,\)"):
        fuse(row_energy)(torch.ones(2, 3), torch.ones(4))
    with pytest.raises(InputError, match="x must be a plain, dense tensor"):
        doubled(torch.ones(3).to_sparse())
    with pytest.raises(InputError, match="must be callable"):
        fuse(3)


def test_an_index_out_of_range_raises_on_the_cpu():
    logits = torch.randn(3, 5)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        fuse(lambda x, labels: F.cross_entropy(x, labels))(logits, torch.tensor([0, -100, 5]))
    with pytest.raises(IndexError, match="index -1 is out of bounds"):
        fuse(lambda x, rows: F.embedding(rows - 1, x))(logits, torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="index 15 is out of bounds"):
        fuse(lambda x, codes: x[(codes >> 4).long()])(logits, torch.tensor([0, 255]).byte())


def test_our_own_bug_raises_with_a_script(monkeypatch):
    def broken(*arguments):
        raise KeyError("a bug")

    op = torch.ops.aten.exp.default
    monkeypatch.setitem(table.TABLE, op, table.Entry(broken, lambda _: True, False))
    with pytest.raises(KeyError) as caught:
        fuse(lambda x: x.view(-1).exp())(torch.ones(2, 3))
    script = caught.value.__notes__[0].partition("script:")[2]
    with pytest.raises(KeyError, match="a bug"):
        exec(script, {})


def test_pickling_and_warm_calls():
    x = torch.ones(4)
    doubled(x)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    before = fuser_dsl.stats().launches
    with testing.no_compiles():
        assert doubled(x).tolist() == [2] * 4
    assert fuser_dsl.stats().launches == before + 1
    assert pickle.loads(pickle.dumps(fuse(row_energy))).function is row_energy
