"""Scripts written for nvFuser, with the import changed."""

import gc
from unittest import SkipTest

import pytest
import torch
from language_support import ar, declared, same

import fuser_dsl
from fuser_dsl import (
    DataType,
    DefinitionError,
    FuserError,
    Fusion,
    FusionDefinition,
    FusionGuard,
    IdMappingMode,
    InputError,
    ParallelType,
    ScheduleError,
    SchedulerType,
    TensorViewBuilder,
    fusion,
    idm,
    ops,
    pytorch_utils,
    schedule,
)

SUM_OF_TWO = """\
Inputs:
  T0_g_float[iS0{10}]
  T1_g_float[iS1{10}]
Outputs:
  T2_g_float[iS2{10}]

%kernel_math {
T2_g_float[iS2{10}]
   = T0_g_float[iS0{10}]
   + T1_g_float[iS1{10}];
} // %kernel_math\x20
"""


def sum_of_two(shape):
    graph = fusion.Fusion()
    guard = fusion.FusionGuard(graph)
    builder = fusion.TensorViewBuilder().n_dims(len(shape)).shape(shape).contiguity(True)
    a, b = builder.build(), builder.build()
    graph.add_input(a)
    graph.add_input(b)
    graph.add_output(total := fusion.ops.add(a, b))
    del guard
    return graph, (a, b, total)


def test_a_guarded_fusion_prints_its_math_tensors_and_axes(capsys):
    graph, tensors = sum_of_two([10])
    graph.print_math()
    assert capsys.readouterr().out == SUM_OF_TWO
    assert [x.to_string(0) for x in tensors] == [f"T{n}_g_float[iS{n}{{10}}]" for n in range(3)]
    assert [x.axis(0).to_string() for x in tensors] == [f"iS{n}{{10}}" for n in range(3)]
    assert [x.axis(0).extent().to_string(0) for x in tensors] == ["10"] * 3


def test_a_guarded_fusion_runs_automatically_or_as_scheduled(device):
    graph, (a, _, total) = sum_of_two([2, 4, 8])
    x, y = torch.randn(2, 2, 4, 8, device=device)
    cache = fusion.FusionExecutorCache(graph)
    same(cache.execute([x, y]), [x + y])
    assert cache.is_compiled([x, y]) and "__global__" in cache.get_cuda_kernel([x, y])
    assert cache.get_most_recent_scheduled_ir() == cache.get_scheduled_ir([x, y])

    total.merge(0).merge(0).split(0, 32)
    total.axis(0).parallelize(fusion.ParallelType.grid_x)
    total.axis(1).parallelize(fusion.ParallelType.block_x)
    a.cache_after().compute_at(total, -1)
    assert str(total) == "T2_g_float[iblockIdx.x11{2}, ithreadIdx.x12{32}] produce_pos( 2 )"
    assert "threadIdx.x" in graph.print_kernel()
    executor = fusion.KernelExecutor()
    with pytest.raises(FuserError, match="compile first"):
        executor.run([x, y])
    executor.compile(graph, [x, y])
    same(executor.run([x, y]), [x + y])


def test_guards_may_end_in_any_order():
    first, second = Fusion(), Fusion()
    guard = FusionGuard(first)
    with FusionGuard(second):
        assert ops.iota(2).fusion() is second
    assert ops.iota(2).fusion() is first
    guard = FusionGuard(second)
    assert ops.iota(2).fusion() is second
    del guard
    gc.collect()
    with pytest.raises(DefinitionError, match="needs a fusion"):
        ops.iota(2)


def test_inputs_are_in_the_order_that_add_input_gives():
    graph = Fusion()
    with FusionGuard(graph):
        a, b = (TensorViewBuilder().num_dims(1).build() for _ in range(2))
    graph.add_output(a - b)
    graph.add_input(b)
    executor = fuser_dsl.FusionExecutorCache(graph)
    with pytest.raises(DefinitionError, match="input_0 is used, but is not an input"):
        executor.execute([ar(2)])
    graph.add_input(a)
    assert executor.execute([ar(2), ar(2) * 3])[0].tolist() == [0, 2]
    assert rebuilt(graph._definition).execute([ar(2), ar(2) * 3])[0].tolist() == [0, 2]
    with pytest.raises(DefinitionError, match="cannot have 1 and 2 axes"):
        TensorViewBuilder().n_dims(1).shape([2, 3])


def test_values_know_their_definitions_and_uses():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, 1, -1]), fd.define_scalar()
        scaled = scale * x
        fd.add_output(total := ops.sum(scaled, [2]))
    assert x.definition() is None and x.uses() == scale.uses() == [scaled.definition()]
    assert scaled.definition().input(1) is x and total.definition().output(0) is total
    assert x.is_fusion_input() and total.is_fusion_output() and not scaled.is_fusion_output()
    assert x.has_broadcast() and total.has_reduction() and (total.ndim, total.num_dims()) == (2, 3)
    assert scale.is_symbolic() and x.size(1).is_const_int() and not scale.is_tensor()
    assert fd.fusion.vals() == [x, scale, scaled, total]
    assert "op = add, initial value = float(0), allreduce = false )" in fd.fusion.print_math()
    outer, inner = total.split(2, 3).get_loop_domain()[2:]
    assert str(total.domain()) == "[iS6{i0}, bS7{1}, rS9{( ceilDiv(i1, 3) )}, rS10{3}]"
    split = inner.definition()
    assert (split.outer(), split.input(0)) == (outer, total.get_logical_domain()[2])


def test_a_reshape_is_a_squeeze_then_merges_and_splits_then_a_broadcast():
    with FusionDefinition() as fd:
        y = ops.reshape(fd.define_tensor([1, 2, 3]), [3, 2, 1])
    reshaped = y.definition().input(0)
    kinds = [type(x.definition()) for x in (y, reshaped, reshaped.definition().input(0))]
    assert kinds == [fuser_dsl.BroadcastOp, fuser_dsl.ReshapeOp, fuser_dsl.SqueezeOp]
    split = reshaped.get_logical_domain()[0].definition()
    merge = split.input(0).definition()
    assert isinstance(split, fuser_dsl.Split) and isinstance(merge, fuser_dsl.Merge)
    assert [split.outer(), split.inner()] == reshaped.get_logical_domain()
    assert [merge.outer(), merge.inner()] == reshaped.get_root_domain()
    assert merge.outer().definition() is None and not y.has_root()


def test_the_id_model_maps_axes_through_ops_and_equal_transforms():
    with FusionDefinition() as fd:
        x, row, other = (fd.define_tensor(shape) for shape in ([4, 6], [1, 6], [4, 6]))
        fd.add_output(y := x + row)
        fd.add_output(z := -other)
    rows = y.axis(0)
    for tensor in (y, z):
        tensor.split(0, 2)
    model = idm.IdModel(fd.fusion)
    exact = model.maybe_build_graph(IdMappingMode.exact)
    mapped = exact.disjoint_val_sets().strict_are_mapped
    assert mapped(x.axis(1), row.axis(1)) and not mapped(row.axis(0), rows)
    assert model.maybe_build_graph(IdMappingMode.broadcast).strict_are_mapped(row.axis(0), rows)
    assert not mapped(y.axis(1), z.axis(1))
    exact.map_vals(x.axis(0), other.axis(0))
    assert mapped(y.axis(1), z.axis(1)) and not mapped(y.axis(0), z.axis(1))


def rebuilt(fd):
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), names)
    with FusionDefinition() as twin:
        names["nvfuser_fusion"](twin)
    return twin


def test_repr_is_python_that_declares_the_same_math():
    def function(x, i, scale):
        (count,), k = i.shape(), ops.reduce_axis((1, 3))
        variance, mean = ops.var_mean(x, dims=[1], correction=0, keepdim=True)
        y = ops.where(x > 1 / 3, (x - mean) * variance, float("-inf")).named("it's {y}")
        z = ops.compute((count,), lambda fd: ops.max(ops.mirror_edge(y)[fd + k, 0] * scale, k))
        return z, ops.cast(ops.dropout(y[i, None, 1:-1], 0.1), torch.bfloat16), ops.argmax(x, 1)

    fd = declared(function, ar(4, 6), torch.tensor([1, 0]), 2.0)
    for twin in (rebuilt(fd), rebuilt(fd.copy())):
        assert twin.fusion == fd.fusion and twin["it's {y}"].dtype() is DataType.Float


def test_a_repro_script_declares_schedules_and_runs():
    x = ar(4, 6).T
    fd = declared(lambda x: ops.sum(x, [1]).named("total"), x)
    fd["total"].parallelize(0, ParallelType.grid_x)
    with pytest.raises(InputError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute([x], save_repro_inputs=True, _enable_options=["id_model"])
    exec(fd.last_repro_script(), names := {})
    assert names["fd"].loop_nest() == fd.loop_nest() and names["inputs"][0].stride() == x.stride()
    with pytest.raises(InputError, match="no option 'fast'"):
        fd.execute([x], _disable_options=["fast"])


def test_validate_compares_with_the_math_or_with_given_outputs(device):
    x = torch.randn(5, 9, device=device)
    fd = declared(lambda x: ops.softmax(ops.dropout(x)), x)
    assert fd.validate([x])[0].shape == x.shape and fd.validate_definition() == (True, None)
    with pytest.raises(AssertionError, match="output 0 is wrong"):
        fd.manual_validate([x], [x])
    assert FusionDefinition().validate_definition()[0] is False


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (ops.exp, SchedulerType.pointwise),
        (lambda x: ops.sum(x, [1]), SchedulerType.reduction),
        (ops.layer_norm, SchedulerType.inner_persistent),
    ],
)
def test_one_scheduler_fits_each_plain_fusion(function, kind, device):
    x = torch.randn(16, 64, device=device)
    fd = declared(function, x)
    assert schedule.find_compatible_schedulers(fd.fusion, [x]) == [kind]
    accepted, reason = schedule.can_schedule(fd.fusion, SchedulerType.transpose, [x])
    assert not accepted and reason
    with pytest.raises(ScheduleError, match="transpose scheduler refuses"):
        schedule.schedule(fd.fusion, SchedulerType.transpose, [x])
    params = schedule.compute_heuristics(fd.fusion, kind, [x])
    assert {params} == {schedule.schedule(fd.fusion, kind, [x])}
    params.vector = 2
    with pytest.raises(AttributeError, match=r"no field 'vectr'.*vector"):
        params.vectr = 2
    schedule.schedule(fd.fusion, kind, params)
    assert "V" in fd.fusion.print_math()
    fd.manual_validate([x])


def test_equal_fusions_share_an_executor_until_it_is_evicted():
    cache, x = fuser_dsl.LRUCache(max_fusions=2), ar(3)
    adding = lambda n: declared(lambda x: x + n, x)  # noqa: E731
    first, again, *_, late = (cache.cache_compile(adding(n).fusion) for n in (1, 1, 2, 3, 1))
    assert first is again is not late and cache.num_fusions() == 2
    assert "Cache Lookups: 5\nCache Hits: 1" in cache.stats()
    fd = adding(1)
    assert not hasattr(fd, "fec")
    fd.fec = cache.cache_compile(fd.fusion)
    del fd._fusion
    same(fd.execute([x]), fd.fec.execute([x]))
    cached = fuser_dsl.LruFusionCache()(adding)
    assert cached(1)._executor() is cached(1)._executor() is not cached(2)._executor()


def test_the_profiler_reports_each_kernel(device):
    x = torch.randn(8, 16, device=device)
    fd = declared(lambda x: ops.sum(ops.segment_set(ops.exp(x)), [1]), x)
    with fuser_dsl.PythonProfiler() as profiler:
        same(fd.execute([x]), [x.exp().sum(1)])
        assert [k.scheduler for k in profiler.profile.kernel_profiles] == ["pointwise", "reduction"]
        fd.manual_execute([x])
    profile = profiler.profile
    assert (profile.segments, profile.input_bytes, profile.output_bytes) == (1, 512, 32)
    assert profile.kernel_profiles[0].scheduler == "user" and profile.kernel_time_ms > 0


def test_the_open_profiler_can_be_read_and_reset():
    fd = declared(ops.neg, ar(4))
    with fuser_dsl.PythonProfiler() as profiler:
        fd.execute([ar(4)])
        assert fuser_dsl.get_fusion_profile() is profiler.profile
        fuser_dsl.reset_profiler()
        with pytest.raises(FuserError, match="No fusion was executed"):
            fuser_dsl.get_fusion_profile()
    with pytest.raises(FuserError, match="inside `with PythonProfiler"):
        fuser_dsl.get_fusion_profile()


def test_a_guarded_fusion_translates_to_python():
    graph, _ = sum_of_two([10])
    exec(fuser_dsl.translate_fusion(graph), names := dict(vars(fuser_dsl)))
    with FusionDefinition() as fd:
        names["nvfuser_fusion"](fd)
    assert fd.fusion == graph
    (kernel,) = fd.explain([ar(10), ar(10)]).kernels
    with pytest.raises(DefinitionError, match="cut from another fusion"):
        fuser_dsl.translate_fusion(kernel.definition().fusion)


def test_tolerances_are_those_at_which_validation_fails():
    x = 100 * torch.randn(5, 33)
    fd = declared(lambda x: (ops.sum(x, [1]), ops.argmax(x, 1)), x)
    total, where = x.double().sum(1), x.argmax(1)
    (absolute, relative), of_integers = fuser_dsl.get_val_tolerances(fd.fusion, [x])
    assert of_integers == (0, 0)
    allowed = absolute + relative * total.abs()
    near, far = ([(total + share * allowed).float(), where] for share in (0.9, 1.1))
    fuser_dsl.validate_with_auto_inferred_outputs(fd.fusion, near, [x])
    with pytest.raises(AssertionError, match="output 0 is wrong in 5 of 5"):
        fuser_dsl.validate_with_auto_inferred_outputs(fd.fusion, far, [x])


def test_outputs_that_the_arguments_do_not_determine_are_not_validated():
    in_place = declared(ops.neg, ar(4))
    in_place.add_output(*in_place.fusion.outputs(), *in_place.fusion.inputs())
    for fd in (in_place, declared(ops.dropout, ar(4))):
        assert len(fuser_dsl.get_val_tolerances(fd.fusion, [ar(4)])) == 1
        with pytest.raises(InputError, match=r"Use fd.validate\(args\)"):
            fuser_dsl.validate_with_auto_inferred_outputs(fd.fusion, [ar(4)], [ar(4)])


def test_module_level_helpers():
    describe = fuser_dsl.compute_tensor_descriptor
    assert describe([2, 5, 3, 4], [60, 1, 20, 5]) == ([True] * 4, [3, 0, 2, 1])
    assert describe([2, 1, 3], [4, 4, 1]) == ([False, None, True], [2, 1, 0])
    assert describe([4, 3], [0, 1]) == ([None, True], [1, 0])
    assert "0.0.10" < fuser_dsl.version() < "10000.0"
    assert pytorch_utils.torch_dtype_to_nvfuser_dtype(torch.bfloat16) is DataType.BFloat16
    assert pytorch_utils.python_scalar_to_nvfuser_dtype(1.0) is DataType.Double
    assert (pytorch_utils.DEVICE_PROPERTIES is not None) == torch.cuda.is_available()

    @pytorch_utils.retry_on_oom_or_skip_test
    def greedy():
        raise torch.OutOfMemoryError

    with pytest.raises(SkipTest):
        greedy()
