"""Declaring a fusion: inputs, outputs, names, promotion, and what is refused."""

import copy

import numpy as np
import pytest
import torch
from language_support import ar, declared, run, same

from fuser_dsl import DataType, DefinitionError, FusionDefinition, InputError, ScheduleError, ops
from fuser_dsl.language.builder import MAX_RANK, MAX_TENSORS


def row_sum():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=torch.float32, name="x")
        fd.add_output(ops.sum((x * x).named("squares"), [1], keepdim=True).named("total"))
    return fd


def test_ops_import_as_modules():
    from fuser_dsl.ops import add
    from fuser_dsl.schedule import inline_most

    assert (add, inline_most) == (FusionDefinition.ops.add, FusionDefinition.sched.inline_most)


def test_one_definition_serves_many_shapes(device):
    fd = row_sum()
    for x in (ar(2, 3, device=device), ar(5, 70, device=device).T):
        same(fd.execute([x])[0], (x * x).sum(1, keepdim=True))


def test_tensors_are_found_by_name_and_by_op():
    fd = row_sum()
    cache = fd["x"].cache_after()
    assert [x.name for x in fd.tensors()] == ["x", "x.cache", "squares", "total"]
    assert fd.tensors("sum") == [fd["total"]] and fd["x.cache"] is cache
    assert cache.named("kept") is fd["kept"]
    with pytest.raises(DefinitionError, match=r"'square'.* x, kept, squares, total"):
        fd["square"]


def test_names_are_unique_and_no_part_of_the_math():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        first, second = ops.softmax(x), ops.softmax(x)
        fd.add_output(first + second)
    digest = fd._math().digest
    assert {"softmax.max", "softmax", "softmax_2.sum", "softmax_2"} <= {
        t.name for t in fd.tensors()
    }
    assert x.named("softmax").name == "softmax" != first.name
    assert second.named("softmax").name != "softmax"
    assert len({t.name for t in fd.tensors()}) == len(fd.tensors())
    assert fd._math().digest == digest


def test_a_hand_schedule_runs_and_can_be_taken_back(device):
    fd, x = row_sum(), ar(3, 37, device=device)
    before = fd.loop_nest()
    fd["total"].split(1, 8).rfactor([1])
    twin = copy.deepcopy(fd)
    assert fd.explain([x]).kernels[0].scheduler == "manual"
    same(fd.execute([x])[0], (x * x).sum(1, keepdim=True))
    fd.undo(2)
    assert fd.loop_nest() == before != twin.loop_nest()
    assert fd.explain([x]).kernels[0].scheduler != "manual"
    same(fd.manual_execute([x])[0], (x * x).sum(1, keepdim=True))


def test_math_may_grow_after_it_has_run():
    fd, x = row_sum(), ar(2, 3)
    fd.execute([x])
    twin = fd.copy()
    fd.add_output(fd["total"] + 1)
    assert (len(fd.execute([x])), len(twin.execute([x]))) == (2, 1)


def test_auto_schedule_leaves_a_schedule_to_edit():
    fd, x = row_sum(), ar(5, 70)
    params = fd.auto_schedule([x], unroll=2)
    assert params.unroll == 2 and fd.explain([x]).kernels[0].scheduler == "manual"
    same(fd.execute([x])[0], (x * x).sum(1, keepdim=True))
    with pytest.raises(ScheduleError, match=r"no param 'unrol'.*unroll"):
        fd.auto_schedule([x], unrol=2)


def test_scalars_vectors_and_size_arithmetic(device):
    with FusionDefinition() as fd:
        x, scale, shape = fd.define_tensor([-1, -1]), fd.define_scalar(), fd.define_vector(2)
        fd.add_output(ops.reshape(x * scale / x.size(1), shape) + fd.define_scalar(0.5))
        fd.add_output(ops.iota(ops.div(x.size(0) * x.size(1) - 1, shape[0])))
    x = ar(4, 6, device=device)
    for shape in ([3, 8], (2, -1)):
        reshaped, counted = fd.execute([x, 3.0, shape])
        same(reshaped, (x * 3 / 6).reshape(shape) + 0.5)
        same(counted, torch.arange(23 // shape[0], device=device))
    with pytest.raises(InputError, match="hold 24 elements cannot become axes that hold 25"):
        fd.execute([x, 3.0, [5, 5]])


def test_outputs_may_repeat_be_inputs_or_overwrite_them(device):
    with FusionDefinition() as fd:
        x, mean = fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=DataType.BFloat16)
        fd.add_output(mean * 0.5 + ops.mean(x, [0]), mean)
        for output in (x, doubled := ops.stride_order(x * 2, [0, 1]), doubled):
            fd.add_output(output)
    x, mean = ar(2, 3, device=device), torch.ones(3, dtype=torch.bfloat16, device=device)
    outputs = fd.execute([x, mean])
    same(outputs, [x, x * 2, x * 2])
    assert outputs[1].stride() == (1, 2) and mean.tolist() == [2, 3, 4]


def test_a_fusion_without_tensor_inputs_runs_where_it_is_told(device):
    (y,) = declared(lambda: ops.full([2], 7, DataType.Int32)).execute([], device=device)
    same(y, torch.full([2], 7, dtype=torch.int32, device=device))


HALF, BF16, INT32, INT = DataType.Half, DataType.BFloat16, DataType.Int32, DataType.Int
FLOAT, DOUBLE, BOOL = DataType.Float, DataType.Double, DataType.Bool


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda t: t(BF16) + t(BF16), FLOAT),
        (lambda t: t(HALF) * 2.0, FLOAT),
        (lambda t: t(INT32) + 1, INT32),
        (lambda t: t(INT32) * 0.5, DOUBLE),
        (lambda t: t(BOOL) + 1, INT),
        (lambda t: t(INT) / t(INT), FLOAT),
        (lambda t: ops.div(t(INT32), t(INT)), INT),
        (lambda t: t(FLOAT) + t(DOUBLE, []), FLOAT),
        (lambda t: t(INT) + t(DOUBLE, []), DOUBLE),
        (lambda t: t(FLOAT) / t(FLOAT).size(0), FLOAT),
        (lambda t: np.float64(2) * t(FLOAT) + np.int64(1), FLOAT),
        (lambda t: ops.where(t(BOOL), t(HALF), 0.0), HALF),
        (lambda t: ops.where(t(BOOL), t(HALF), t(FLOAT, [])), HALF),
        (lambda t: ops.where(t(BOOL), t(HALF), t(BF16)), FLOAT),
        (lambda t: ops.where(t(BOOL), 2.0, -1.0), DOUBLE),
        (lambda t: ops.sum(t(INT32)), INT),
        (lambda t: ops.sum(t(BOOL), [0]), INT),
        (lambda t: ops.sum(t(HALF), [0]), HALF),
        (lambda t: ops.sum(t(HALF), FLOAT), FLOAT),
    ],
)
def test_promotion(build, dtype):
    with FusionDefinition() as fd:
        assert build(lambda kind, shape=(-1,): fd.define_tensor(shape, dtype=kind)).dtype() is dtype


def test_comparisons_with_numbers_that_the_type_rounds_or_cannot_hold():
    halves, small = torch.tensor([0.1, 0.2]).half(), torch.tensor([44, 200], dtype=torch.uint8)
    outputs = run(lambda h, s: [ops.eq(h, 0.1), s < 300, s > -1], halves, small)
    assert [y.tolist() for y in outputs] == [[True, False], [True, True], [True, True]]


def _foreign():
    with FusionDefinition() as other:
        return other.define_tensor([2, 3], name="y")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda fd, x: x + fd["four"], r"ops.add\(x, four\): .*axis -1 differ: 3 and 4"),
        (lambda fd, x: x + _foreign(), "y belongs to another fusion"),
        (lambda fd, x: x + torch.ones(3), "torch.Tensor. Declare it"),
        (lambda fd, x: x % 1j, "complex"),
        (lambda fd, x: x + "1", "expected a number"),
        (lambda fd, x: x & x, "integers or booleans, not Float"),
        (lambda fd, x: ops.where(x, x, x), "must be Bool"),
        (lambda fd, x: bool(x > 0), "no Python bool"),
        (lambda fd, x: ops.sum(x, []), "dims is empty"),
        (lambda fd, x: ops.sum(x, [1, -1]), "twice"),
        (lambda fd, x: ops.var_mean(x, [2]), "axis 2 is out of range"),
        (lambda fd, x: ops.var_mean(ops.cast(x, HALF), [0]), "Float or Double, not Half"),
        (lambda fd, x: ops.max(x, [0], dtype=FLOAT), "no dtype"),
        (lambda fd, x: ops.argmax(x[:, :0], 1), "empty axis"),
        (lambda fd, x: ops.reshape(x, [4, 2]), "hold 6 elements .* hold 8"),
        (lambda fd, x: ops.reshape(x, [-1, -1]), "only one size"),
        (lambda fd, x: ops.reshape(x, [-1, 4]), "hold 6 elements"),
        (lambda fd, x: ops.squeeze(x, [0]), "axis 0 has size 2, not 1"),
        (lambda fd, x: ops.squeeze(ops.flip(x, 0), [0], True), "axis 0 has size 2, not 1"),
        (lambda fd, x: ops.permute(x, [0]), "each of"),
        (lambda fd, x: ops.expand(x, [4, 3]), "only size 1 stretches"),
        (lambda fd, x: ops.broadcast(x, [True, False]), "false once for each"),
        (lambda fd, x: ops.slice(x, [-1, 0], [2, 2]), "0 <= start <= end"),
        (
            lambda fd, x: ops.slice(x, [0, 0], [2, 4], manual_normalization=True),
            "0:4 is not within",
        ),
        (lambda fd, x: x[::-1], "ops.flip"),
        (lambda fd, x: x[2], "index 2 is out of range for axis 0"),
        (lambda fd, x: x[0, 0, 0], "at most 2 indices"),
        (lambda fd, x: ops.pad(x, [1]), "two widths"),
        (lambda fd, x: ops.pad(x, [-4, 0]), "cannot be negative"),
        (lambda fd, x: ops.pad(ops.cast(x, INT), [1, 1], 0.5), "cannot hold"),
        (lambda fd, x: ops.cat([x, ops.cast(x, HALF)]), "is Half"),
        (lambda fd, x: ops.gather(x, x, 0), "indices are integers"),
        (lambda fd, x: ops.iota(3, 0.5), "cannot count in Int"),
        (lambda fd, x: ops.uniform(0, 1, [2], rng_seed=1), "both"),
        (lambda fd, x: x @ x, "inner sizes differ: 3 and 2"),
        (lambda fd, x: ops.topk(x, 4), "k is 4, for 3"),
        (lambda fd, x: ops.cast(x, DataType.Float8_e8m0fnu), "Float8_e8m0fnu is not supported"),
        (lambda fd, x: ops.imag(x), "takes a complex value"),
        (lambda fd, x: ops.scaled_mm(x, x), "fp8 and fp4"),
        (lambda fd, x: x.cache_after() + 1, "made by the schedule"),
        (lambda fd, x: fd.define_tensor([2], dtype=torch.complex32), "complex32 is not"),
        (lambda fd, x: fd.define_tensor([-2]), "-1, for any"),
        (lambda fd, x: fd.define_tensor([2], [True, True]), "contiguity"),
        (lambda fd, x: fd.define_tensor([2, 2], stride_order=[0, 0]), "twice"),
        (lambda fd, x: fd.define_tensor([2], is_cpu=True), "0-d"),
        (lambda fd, x: fd.define_tensor(sizes=[2], strides=[-1]), "none negative"),
        (lambda fd, x: fd.define_tensor([1] * (MAX_RANK + 1)), f"may have {MAX_RANK} axes"),
        (lambda fd, x: fd.add_output(x.size(0)), "expected a tensor"),
        (lambda fd, x: fd.add_output(x, x + 1), "is not an input"),
    ],
)
def test_bad_math_is_refused(build, message):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 3], name="x")
        fd.define_tensor([4], name="four")
        fd.add_output(x + 1)
        with pytest.raises(DefinitionError, match=message):
            build(fd, x)


def test_a_refused_op_changes_nothing():
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, 3]), fd.define_tensor([5, 4])
        fd.add_output(x + 1)
        digest, source = fd._math().digest, repr(fd)
        with pytest.raises(DefinitionError, match=r"ops\.layer_norm"):
            ops.layer_norm(x, [5, 3], weight)
    assert (fd._math().digest, repr(fd)) == (digest, source)
    assert ops.layer_norm(x).name == "layer_norm"


def test_an_expanded_axis_can_be_squeezed():
    x = ar(3)
    same(
        run(lambda x: ops.squeeze(ops.expand(x, [4, -1]) + 1, [0], squeeze_expanded=True), x), x + 1
    )


def test_auto_schedule_ignores_what_no_output_needs_and_refuses_library_calls():
    x = ar(5, 8)
    fd = declared(lambda x: [ops.sum(x, [0]), ops.welford(x, [1])[0]][-1], x)
    fd.auto_schedule([x])
    same(fd.execute([x]), [x.mean(1)])
    with pytest.raises(ScheduleError, match="library call"):
        declared(lambda x: ops.argsort(x, 1) + 1, x).auto_schedule([x])


def test_arguments_may_be_nested():
    same(declared(ops.sub, ar(3), ar(3)).execute([[ar(3), -ar(3)]]), [ar(3) * 2])


def test_an_axis_of_any_size_does_not_broadcast():
    fd = declared(lambda x, y: x + y, ar(3), ar(3))
    with pytest.raises(InputError, match=r"expected size 3.* got 1"):
        fd.execute([ar(3), ar(1)])


def test_an_incomplete_fusion_does_not_run():
    with pytest.raises(NotImplementedError, match="no outputs"):
        FusionDefinition().execute([])
    with pytest.raises(DefinitionError, match="with FusionDefinition"):
        ops.iota(3)


def test_a_long_chain_does_not_recurse_and_a_longer_one_is_refused(monkeypatch):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for _ in range(2000):
            x = x + 1
        fd.add_output(x)
    assert len(fd._math().stages) == 2001 < MAX_TENSORS and repr(fd).count("ops.add") == 2000
    monkeypatch.setattr("fuser_dsl.language.builder.MAX_TENSORS", 2001)
    with pytest.raises(DefinitionError, match="may have 2001 tensors"):
        x + 1
