"""What a fused function does besides computing is honoured, or refused by name."""

import functools
import logging
import os
import pickle
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fuser_dsl import DataType, DefinitionError, FusionDefinition, InputError, fuse, ops

X = torch.arange(4.0)


class Holder:
    @fuse
    def same(self, x):
        return x


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def test_a_counter_counts_calls():
    def step(state, x):
        state.count += 1
        return x * state.weight, state.count

    state, fused = types.SimpleNamespace(count=0, weight=X.clone().requires_grad_()), fuse(step)
    fused.explain(state, X)
    with pytest.warns(UserWarning, match="changes state.count at each call"):
        assert [fused(state, X)[1] for _ in range(3)] == [1, 2, 3]
    state.count = 0
    assert fused(state, X)[1] == state.count == 1


def test_what_is_set_once_settles(caplog):
    state, log = Holder(), []

    def function(x):
        log.append("traced")
        logging.getLogger(__name__).warning("traced")
        state.rows, state.used = x.size(0), True
        return x

    fused = fuse(function)
    for x in (X, X, X, X[:2], X[:2], X[:2]):
        fused(x)
        assert (state.rows, type(state.rows)) == (len(x), int)
    assert len(log) == 4


@pytest.mark.parametrize(
    "keep",
    [
        lambda kept, y: kept.rows.append({"y": y}),
        lambda kept, y: kept.table.update(y=y),
        lambda kept, y: kept.table.setdefault("new", []).append(y),
        lambda kept, y: setattr(kept, "new", types.SimpleNamespace(y=y)),
        lambda kept, y: setattr(kept, "new", lambda: y),
        lambda kept, y: setattr(kept, "total", y),
        lambda kept, y: kept.register_buffer("new", y),
    ],
)
def test_no_tensor_without_data_is_left_behind(keep):
    kept = torch.nn.Module()
    kept.rows, kept.table = [1], {"y": 1}
    kept.register_buffer("total", X)
    with pytest.raises(DefinitionError, match="assigns a tensor to kept"):
        fuse(lambda x: keep(kept, x * 2))(X)
    assert (kept.rows, kept.table, hasattr(kept, "new")) == ([1], {"y": 1}, False)
    assert kept.total is X


def test_a_cache_of_tensors_stays_usable():
    @functools.cache
    def ones(n):
        return torch.ones(n)

    assert fuse(lambda x: x + ones(x.size(0)))(X).tolist() == (X + ones(4)).tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, nest: nest.update(a=x * 2), r"entry of an argument, at nest\['a'\]"),
        (lambda x, nest: nest["b"].append(1), r"entry of an argument, at nest\['b'\]\[0\]"),
        (lambda x, nest: setattr(x, "data", x * 2), "assigns .data"),
        (lambda x, nest: setattr(x, "seen", True), "assigns to x.seen"),
        (lambda x, nest: x.requires_grad_(), "changes the requires_grad of x"),
        (lambda x, nest: nest["a"].register_hook(print), "changes the hooks of nest"),
        (lambda x, nest: nest["a"].sum().backward(), "calls backward"),
        (lambda x, nest: x.clone().requires_grad_(), "new tensor that requires a gradient"),
        (lambda x, nest: torch.set_grad_enabled(False), "changes the gradient mode"),
        (lambda x, nest: torch.set_default_dtype(torch.half), "changes the default dtype"),
        (lambda x, nest: torch.manual_seed(1), "generator's state, through manual_seed"),
        (lambda x, nest: torch.default_generator.manual_seed(1), "state of a Generator"),
        (lambda x, nest: torch.rand(4, generator=torch.Generator()), "makes a torch.Generator"),
        (lambda x, nest: checkpoint(torch.sin, nest["a"], use_reentrant=True), "reentrant"),
        (lambda x, nest: id(x), "takes the id of the argument x"),
        (lambda x, nest: x.data_ptr(), "calls data_ptr"),
        (lambda x, nest: (nest["a"] * 2).retain_grad(), "calls retain_grad"),
        (lambda x, nest: Reversed.apply(nest["a"])[1:], "would miss a hook or a backward method"),
        (lambda x, nest: x.unfold(0, 1, 2).neg_(), "through unfold"),
        (lambda x, nest: x.neg_().as_strided((2,), (1,)), "as_strided on a strided argument"),
    ],
)
def test_refusals_change_nothing(function, message):
    x, state = torch.arange(8.0)[::2], torch.get_rng_state()
    with pytest.raises(DefinitionError, match=message):
        fuse(function)(x, {"a": X.clone().requires_grad_(), "b": []})
    assert x.tolist() == [0, 2, 4, 6] and torch.equal(torch.get_rng_state(), state)
    assert torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda kept, grad: kept.rows.append(grad), "changes kept.rows in a hook"),
        (lambda kept, grad: setattr(kept, "count", kept.count + 1), "changes kept.count in a hook"),
        (lambda kept, grad: grad * X, "uses a tensor from outside"),
    ],
)
def test_a_backward_pass_leaves_nothing_behind(hook, message):
    def function(x):
        y = x * 2
        y.register_hook(lambda grad: hook(kept, grad))
        return y.sin()

    kept = types.SimpleNamespace(rows=[], count=0)
    with pytest.raises(DefinitionError, match=message):
        fuse(function)(X.clone().requires_grad_())
    assert vars(kept) == {"rows": [], "count": 0}


def test_a_gradient_taken_inside():
    x, fused = X.clone().requires_grad_(), fuse(lambda a, b: torch.autograd.grad(a @ b, b)[0])
    assert fused(x.detach().requires_grad_(), x).tolist() == X.tolist()
    assert fused(x, x).tolist() == (2 * X).tolist()
    with pytest.raises(DefinitionError, match="cannot see whether a was computed from it"):
        fused(x * 3, x)
    x.register_hook(torch.neg)
    with pytest.raises(DefinitionError, match="gradient of b, which has hooks"):
        fused(X, x)


def test_an_argument_marked_dirty():
    class Doubled(Reversed):
        forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))

    with pytest.raises(DefinitionError, match=r"through a torch\.autograd\.Function"):
        fuse(lambda x: Doubled.apply(x).sin())(X.clone().requires_grad_() * 1)


def test_an_updated_argument_that_overlaps_itself():
    with pytest.raises(InputError, match="x in place, whose elements share memory"):
        fuse(lambda x: x[0].neg_())(X.clone().unfold(0, 2, 1))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_transforms_are_refused_by_name(transform):
    with pytest.raises(InputError, match="or another transform"):
        transform(fuse(lambda x: x.sum()))(X)


def test_gradients_turned_back_on():
    x = X.clone().requires_grad_()
    with torch.no_grad():
        y, z = fuse(lambda x: (torch.enable_grad()(torch.square)(x), x * x))(x)
    y.sum().backward()
    assert x.grad.tolist() == (2 * X).tolist() and not z.requires_grad


def test_constants_that_each_run_makes_anew():
    table = X.numpy().copy()
    fused = fuse(lambda x: x + torch.from_numpy(table))
    assert fused(X).tolist() == (2 * X).tolist()
    table.fill(1)
    assert fused(X).tolist() == (X + 1).tolist()
    x = X.clone().requires_grad_()
    fuse(lambda x: torch.masked.sum(x, 0, mask=x > 1))(x).backward()
    assert x.grad.tolist() == [0, 0, 1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_tracers_see_the_function():
    fused = fuse(lambda x: x * 2)
    for _ in range(5):
        fused(X)
    for traced in (make_fx(lambda x: fused(x))(X), torch.jit.trace(lambda x: fused(x), X)):
        assert traced(X + 1).tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.trace(),
        lambda x: x.quantile(0.3),
        lambda x: F.binary_cross_entropy(x, x.detach().round(), x.detach()[0]),
        lambda x: x * {3: 2.0, 14: 5.0}[x.size(0)],
        lambda x: x * round(x.size(0), -1),
    ],
)
def test_what_needs_numbers_for_sizes(function, device):
    fused = fuse(function)
    for n in (3, 14):
        x = torch.rand(n, n, device=device, requires_grad=True)
        ours, eager = ((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (fused, function))
        torch.testing.assert_close(ours, eager)


def while_tracing(action):
    """Runs `action` while another thread is in the middle of a trace."""
    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=fuse(lambda x: (inside.set(), done.wait(1), x)[2]), args=[X])
    thread.start()
    inside.wait()
    try:
        return action()
    finally:
        done.set()
        thread.join()


def test_other_threads_go_on():
    call, layer = torch.nn.Module.__call__, torch.compile(torch.nn.Tanh(), backend="eager")
    layer(X)
    assert torch.equal(while_tracing(lambda: layer(X)), X.tanh())
    assert while_tracing(lambda: torch.nn.Module.__call__) is call


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_can_trace():
    def fork():
        if (child := os.fork()) == 0:
            os._exit(fuse(lambda x: x[1:])(X).tolist() != [1, 2, 3])
        return child

    assert os.waitpid(while_tracing(fork), 0)[1] == 0


def test_pickling():
    assert pickle.loads(pickle.dumps(Holder.same)) is Holder.same
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], name="x")
        fd.add_output(ops.compute(x.shape(), lambda i: x[i] * 2).named("y"))
    fd["y"].split(0, 3).cache_before()
    expected, _ = fd.execute([X]), fd.fec
    twin = pickle.loads(pickle.dumps(fd))
    assert (repr(twin), twin.loop_nest()) == (repr(fd), fd.loop_nest())
    torch.testing.assert_close(twin.execute([X]), expected)
    twin.undo()
    assert twin.loop_nest() != fd.loop_nest()


def test_older_nvfuser_spellings():
    with FusionDefinition() as fd:
        x = fd.define_tensor(symbolic_sizes=[-1, -1], contiguous=[True, True])
        y = fd.ops.reshape(x, [2, 2], fd.define_vector([1, 4], dtype=DataType.Int))
        y = fd.ops.squeeze(y, original_shape=[1, 4], dims=[0]) * fd.define_constant(2.0)
        y = fd.ops.broadcast_in_dim(y, output_shape=[3, 4], broadcast_dims=[1])
        fd.add_output(fd.ops.sum(y, axes=[1]))
        fd.add_output(fd.ops.neg(fd.define_tensor(2)), [0, 1])
    total, negated = fd.execute([X.view(2, 2), X.view(2, 2)])
    assert total.tolist() == [12] * 3 and negated.stride() == (1, 2)
