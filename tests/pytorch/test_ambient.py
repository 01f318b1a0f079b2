"""A trace serves for as long as all that it read stays the same, and no longer.

Most functions here return what they read as a constant, so that no kernel is compiled.
"""

import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque

import numpy
import pytest
import torch
from torch import nn

from fuser_dsl import DefinitionError, fuse
from fuser_dsl.pytorch import tracing

X = torch.arange(4.0)
SCALE = 1


@pytest.fixture
def traces(monkeypatch):
    made, begin = [], tracing.Trace.__init__
    monkeypatch.setattr(tracing.Trace, "__init__", lambda *a: made.append(0) or begin(*a))
    return made


def world():
    """Ways to read a number, each with a way to change it."""

    class Base:
        inherited = through_super = shadowed = 1

        def __call__(self):
            return self.called

        def method(self):
            return 1

        @staticmethod
        def global_in_method():
            return SCALE

    class Thing(Base):
        @property
        def computed(self):
            return self._hidden

        def up(self):
            return super().through_super

        def __getattr__(self, name):
            if name not in self.extras:
                raise AttributeError(name)
            return self.extras[name]

    class Slotted:
        __slots__ = ("a",)

    class Proxy:
        def __getattribute__(self, name):
            return super().__getattribute__("real" if name == "alias" else name)

    @dataclasses.dataclass
    class Options:
        a: int = 1

    class Colour(enum.Enum):
        RED, BLUE = 1, 2

    def default(a=1, *, b=1):
        return a + b

    def swapped():
        return 1

    @torch.no_grad()
    def decorated():
        return cell

    @functools.cache
    def singleton():
        return types.SimpleNamespace(a=1)

    @functools.lru_cache
    def remembered():
        return thing.remembered

    def forget(value):
        thing.remembered = value
        remembered.cache_clear()

    def lazily():
        yield thing.yielded

    def imported():
        from ambient_settings import a

        return a

    def matched():
        match options:
            case Options(a=a):
                return a

    def set_cell(value):
        nonlocal cell
        cell = value

    def put(owner, key):
        return functools.partial(operator.setitem, owner, key)

    def attr(owner, name):
        return functools.partial(setattr, owner, name)

    cell, thing, slotted, proxy, options = 1, Thing(), Slotted(), Proxy(), Options()
    vars(thing).update(extras={"extra": 1}, called=1, _hidden=1, w0=1, yielded=1, got=1, seen=1)
    slotted.a, proxy.real, thing.colour = 1, 1, Colour.RED
    inner, hidden = types.SimpleNamespace(a=1), types.SimpleNamespace(a=1)
    nest = {"rows": [{"a": 1}, inner], "other": 0}
    module = sys.modules["ambient_settings"] = types.ModuleType("ambient_settings")
    module.a = module.b = 1
    long, names, queue, order = [0] * 5000, set(), deque([1]), OrderedDict(a=1, b=2)
    counts, table, grid, raw = Counter(), numpy.ones(3), numpy.ones((2, 2)), bytearray(2)
    lists, local, variable = defaultdict(int), threading.local(), contextvars.ContextVar("v")
    keyed, bound, flags = {thing: 1}, functools.partial(default, b=1), {}
    layer, optimizer = nn.Dropout(0.5), torch.optim.SGD([nn.Parameter(X.clone())], lr=1)
    weak, tagged = weakref.ref(layer), X.clone()
    values = flags.values()
    records, scaler = numpy.ones(2, [("a", int)]), torch.amp.GradScaler("cpu")
    local.a = tagged.a = layer.a = thing.remembered = 1
    return {
        "pattern": (matched, attr(options, "a")),
        "format": (lambda: "{0.a}".format(slotted), attr(slotted, "a")),  # noqa: UP030, UP032
        "deep copy": (lambda: copy.deepcopy(hidden).a, attr(hidden, "a")),
        "view of a dict": (lambda: sum(values), put(flags, "b")),
        "cell": (lambda: cell, set_cell),
        "decorated": (decorated, set_cell),
        "global in a method": (lambda: thing.global_in_method(), put(globals(), "SCALE")),
        "class attribute": (lambda: thing.inherited, attr(Base, "inherited")),
        "shadowed": (lambda: thing.shadowed, attr(thing, "shadowed")),
        "super": (lambda: thing.up(), attr(Base, "through_super")),
        "property": (lambda: thing.computed, attr(thing, "_hidden")),
        "__getattr__": (lambda: thing.extra, put(thing.extras, "extra")),
        "__getattribute__": (lambda: proxy.alias, attr(proxy, "real")),
        "__call__": (lambda: thing(), attr(thing, "called")),
        "method": (lambda: thing.method(), lambda n: setattr(Thing, "method", lambda _: n)),
        "computed name": (lambda: getattr(thing, f"w{len(raw) - 2}"), attr(thing, "w0")),
        "absent": (lambda: getattr(options, "b", 0), attr(options, "b")),
        "attrgetter": (lambda: operator.attrgetter("got")(thing), attr(thing, "got")),
        "vars": (lambda: vars(thing)["seen"], attr(thing, "seen")),
        "generator": (lambda: next(lazily()), attr(thing, "yielded")),
        "slot": (lambda: slotted.a, attr(slotted, "a")),
        "dataclass": (lambda: dataclasses.asdict(options)["a"], attr(options, "a")),
        "enum": (lambda: thing.colour.value, lambda n: setattr(thing, "colour", Colour(n % 2 + 1))),
        "nest": (lambda: nest["rows"][0]["a"], put(nest["rows"][0], "a")),
        "unknown owner": (lambda: [*nest["rows"]][-1].a, attr(inner, "a")),
        "through *args": (lambda: (lambda *a: a[0].a)(hidden), attr(hidden, "a")),
        "get": (lambda: flags.get("a", 0), put(flags, "a")),
        "object as key": (lambda: keyed[thing], put(keyed, thing)),
        "long list": (lambda: sum(long), put(long, 4999)),
        "length": (lambda: len(queue), queue.append),
        "set": (lambda: sum(names), names.add),
        "order": (lambda: next(iter(order)), lambda n: order.move_to_end(next(iter(order)))),
        "counter": (lambda: counts["a"], put(counts, "a")),
        "defaultdict": (lambda: lists["a"], put(lists, "a")),
        "array": (lambda: float(table[1]), table.fill),
        "view of an array": (lambda: float(grid.T.sum()), put(grid, (0, 1))),
        "bytes": (lambda: raw[0], lambda n: put(raw, 0)(n % 256)),
        "module": (lambda: module.b, attr(module, "b")),
        "import": (imported, attr(module, "a")),
        "environment": (lambda: os.getenv("AMBIENT"), lambda n: os.environ.update(AMBIENT=str(n))),
        "thread local": (lambda: local.a, attr(local, "a")),
        "context": (lambda: variable.get(0), variable.set),
        "default": (lambda: default(), lambda n: setattr(default, "__defaults__", (n,))),
        "keyword default": (lambda: default(), put(default.__kwdefaults__, "b")),
        "partial": (lambda: bound(), put(bound.keywords, "b")),
        "code": (
            lambda: swapped(),
            lambda n: attr(swapped, "__code__")(eval(f"lambda: {n}").__code__),
        ),
        "cached object": (lambda: singleton().a, lambda n: setattr(singleton(), "a", n)),
        "cleared cache": (lambda: remembered(), forget),
        "record of an array": (lambda: int(records[0]["a"]), records["a"].fill),
        "loss scale": (lambda: scaler.get_scale(), attr(scaler, "_init_scale")),
        "weak reference": (lambda: weak().a, attr(layer, "a")),
        "layer": (lambda: layer.p, attr(layer, "p")),
        "on a tensor": (lambda: tagged.a, attr(tagged, "a")),
        "learning rate": (
            lambda: optimizer.param_groups[0]["lr"],
            put(optimizer.param_groups[0], "lr"),
        ),
    }


@pytest.fixture(autouse=True)
def put_back(monkeypatch):
    monkeypatch.setenv("AMBIENT", "1")
    monkeypatch.setitem(globals(), "SCALE", 1)
    monkeypatch.setitem(sys.modules, "ambient_settings", None)


@pytest.mark.parametrize("name", list(world()))
def test_a_change_is_followed_and_no_change_is_free(name, traces):
    read, write = world()[name]
    fused = fuse(lambda x: (x, read()))
    for value in (3, 4):
        before = fused(X)[1], fused(X)[1]
        count = len(traces)
        assert before == (fused(X)[1], read()) and len(traces) == count
        write(value)
        assert fused(X)[1] == read() != before[0]


@pytest.mark.parametrize("seed", range(4))
def test_random_state_changed_at_random(seed):
    rng, ways = random.Random(seed), list(world().values())
    reads = [read for read, _ in rng.sample(ways, 12)]

    def function(x):
        taken = [read() for read in reads[:6]]
        return x, taken + [read() for read in reads[6:] if len(repr(taken)) % 2]

    fused = fuse(function)
    for step in range(60):
        rng.choice(ways)[1](rng.choice([step, step, 0, 1]))
        assert repr(fused(X)) == repr(function(X))


def test_equal_numbers_of_another_type_or_sign_are_changes():
    state = [0]
    fused = fuse(lambda x: (x, state[0], *state))
    for state[0] in (0, 0.0, -0.0, False, numpy.float32(0).item(), float("nan")):
        assert repr(fused(X)[1:]) == repr((state[0],) * 2)


def test_what_was_not_read_may_change(traces):
    class Trainer:
        def step(self, x):
            return x, self.options["a"], len(self.rows)

    trainer = Trainer()
    trainer.options, trainer.rows, trainer.steps = {"a": 1.5}, [0], 0
    fused = fuse(trainer.step)
    for n in range(4):
        trainer.steps = trainer.options["b"] = trainer.rows[0] = n
        trainer.options = dict(trainer.options, a=3 / 2)
        assert fused(X)[1:] == (1.5, 1)
    assert len(traces) == 1


def test_other_tensors_and_equal_records_take_the_place_of_those_traced(traces):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        y: torch.Tensor

    fused = fuse(lambda batch: batch.x - batch.y)
    for n in range(3):
        assert fused(Batch(X * n, X)).tolist() == (X * (n - 1)).tolist()
    assert len(traces) == 1
    fused = fuse(lambda batch: batch.x - batch.y)
    assert not fused(Batch(X, X)).any() and fused(Batch(X * 2, X)).tolist() == X.tolist()


def test_attributes_of_an_argument():
    fused, x = fuse(lambda x: (x, getattr(x, "scale", 1))), X.clone()
    for _ in range(5):
        assert fused(x)[1] == 1
    x.scale = 2
    assert (fused(x)[1], fused(X)[1]) == (2, 1)


def test_what_only_a_real_argument_shows():
    fused, other = fuse(lambda a, b: (a, a is b)), X.clone()
    assert [fused(X, b)[1] for b in (other, X, other, X)] == [False, True] * 2
    fused = fuse(lambda x: x.as_strided((2,), (1,), x.storage_offset()))
    assert fused(X[:3]).tolist() == [0, 1]
    with pytest.raises(DefinitionError, match="storage_offset, and x has one"):
        fused(X[1:])


def test_tensors_as_keys():
    kept, other = X.clone(), X.clone()
    fused = fuse(lambda *xs: (xs[0], len(set(xs))))
    assert [fused(X, b)[1] for b in (other, X, other)] == [2, 1, 2]
    rates, chosen = {id(kept): 1, id(other): 2}, [kept]
    fused = fuse(lambda x: (x, rates[id(chosen[0])]))
    assert [fused(X)[1] for chosen[0] in (kept, other)] == [1, 2]
    frozen = {kept}
    fused = fuse(lambda x: (x, x in frozen))
    assert not fused(other)[1]
    with pytest.raises(DefinitionError, match="whether the argument x is a tensor outside"):
        fused(kept)


def test_objects_as_keys_of_an_argument():
    layer, fused = nn.Identity(), fuse(lambda given: [key.training for key in given])
    assert [fused({layer.train(mode): X}) for mode in (True, False)] == [[True], [False]]


def test_a_switch_of_pytorch():
    fused = fuse(lambda x: (x, torch.backends.cuda.flash_sdp_enabled()))
    assert fused(X)[1]
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert not fused(X)[1]


def test_a_size_is_asked_for_its_type():
    def kinds(x):
        size = x.size(0)
        return x, isinstance(size, (int, float))

    assert fuse(kinds)(X)[1]


def test_tensors_outside_that_cannot_be_inputs():
    stop, layer = torch.tensor(2), nn.LazyLinear(2)
    with pytest.raises(DefinitionError, match="branches on the values"):
        fuse(lambda x: x[:stop])(X)
    with pytest.raises(DefinitionError, match="plain, dense tensor, got UninitializedParameter"):
        fuse(layer)(X)


def test_a_number_in_a_tensor_outside():
    scale = torch.tensor(2.0)
    fused = fuse(lambda x: x * scale.item())
    assert [(scale.add_(1), fused(X)[1])[1] for _ in range(2)] == [3, 4]


def test_hooks_come_and_go():
    model = nn.Sequential(nn.Identity(), nn.Identity())
    fused = fuse(model)
    for register in (
        lambda: model[1].register_forward_hook(lambda module, args, y: y[1:]),
        lambda: model.register_forward_pre_hook(lambda module, args: args[0][2:]),
        lambda: nn.modules.module.register_module_forward_hook(lambda module, args, y: y[1:]),
    ):
        assert len(fused(X)) == 4
        with register():
            assert len(fused(X)) == len(model(X)) < 4
    model.append(nn.Unflatten(0, (2, 2)))
    assert fused(X).shape == (2, 2)


def test_what_a_backward_pass_reads():
    class Reversed(torch.autograd.Function):
        strength = 2
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * -Reversed.strength)

    layer, x = nn.Identity(), X.clone().requires_grad_()
    fused = fuse(lambda x: Reversed.apply(layer(x)))
    seen = [torch.autograd.grad(fused(x).sum(), x)[0][0]]
    Reversed.strength = 3
    seen += [torch.autograd.grad(fused(x).sum(), x)[0][0]]
    layer.register_full_backward_hook(lambda module, grads, _: (-grads[0],))
    seen += [torch.autograd.grad(fused(x).sum(), x)[0][0]]
    assert seen == [-2, -3, 3]


def test_the_default_device():
    fused = fuse(lambda x: (x, torch.ones(1).device))
    assert [fused(X)[1].type for _ in range(5)] == ["cpu"] * 5
    with torch.device("meta"):
        assert fused(X)[1].type == "meta"


steps, rng = itertools.count(), numpy.random.default_rng(0)


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda: random.random(), "state of a Random"),
        (lambda: random.uniform(0, 1), "state of a Random"),
        (lambda: numpy.random.rand(), "state of a RandomState"),
        (lambda: rng.normal(), "state of a Generator"),
        (lambda: next(steps), "an iterator, of type count"),
        (lambda: time.time(), r"time.time\(\)"),
        (lambda: len(open(__file__).read()), r"open\(\)"),  # noqa: SIM115
    ],
)
def test_what_cannot_be_watched_is_refused(read, name):
    def function(x):
        try:
            return x * read()
        except Exception:
            return x

    with pytest.raises(DefinitionError, match=name):
        fuse(function)(X)
    assert repr(steps) == "count(0)"


def test_no_trace_keeps_its_module_alive():
    class Layer(nn.Linear):
        def hook(self, *args):
            pass

        @fuse
        def forward(self, x):
            return self.inner(x) * self.bias

    layer = Layer(4, 4)
    layer.inner = nn.Identity()
    layer.inner.register_forward_hook(layer.hook)
    layer(X), layer(X)
    watched = [weakref.ref(x) for x in (layer, layer.bias, layer.inner)]
    del layer
    gc.collect()
    assert [x() for x in watched] == [None] * 3 and not Layer.forward._traces


def test_what_the_collector_runs_is_no_part_of_the_function(traces):
    times = []

    class Garbage:
        def __del__(self):
            times.append(time.time())

    def note(phase, info):
        times.append(time.perf_counter())

    def function(x):
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        gc.collect(1)
        return SCALE

    fused, before = fuse(function), list(gc.callbacks)
    gc.callbacks.append(note)
    try:
        assert [fused(X), fused(X)] == [1, 1]
    finally:
        gc.callbacks.remove(note)
    assert len(times) >= 3 and len(traces) == 1 and gc.callbacks == before
