"""The matmul scheduler, and who gets each product."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import engines
from support.engines import SMALL
from support.products import Case, scheduled

from fuser_dsl import FuserError, FusionDefinition, ops, testing, tuning
from fuser_dsl.codegen.targets import cpu_target, cuda_target
from fuser_dsl.ir.problem import H100
from fuser_dsl.lowering import lower, nest
from fuser_dsl.planning import registry
from fuser_dsl.runtime import generalisation
from fuser_dsl.runtime.timing import Timing
from fuser_dsl.tuning import products


@pytest.mark.parametrize("seed", range(8))
def test_random_products_are_right_in_the_emulator(seed):
    case = Case.drawn(seed, 264)
    args = case.arguments()
    found = scheduled(case.definition(args), args, SMALL, seed if seed % 3 else None)
    case.check(args, engines.run(*found, args, "emulator"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_products_are_right_on_the_gpu(seed):
    case = Case.drawn(seed, 1600)
    args = case.arguments()
    case.check(
        args,
        engines.run(*scheduled(case.definition(args), args, cuda_target(0), seed), args, "cuda"),
    )


@pytest.mark.parametrize("epilogue", ["none", "bias", "gated"])
@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
def test_products_on_the_cpu(epilogue, transposed):
    case = Case(29, 72, 40, (2,), transposed[0], transposed, epilogue, torch.float32, torch.float32)
    args = case.arguments()
    case.check(
        args, engines.run(*scheduled(case.definition(args), args, cpu_target()), args, "cpu")
    )


@pytest.mark.parametrize("partners", ["rows", "columns"])
def test_a_cluster_shares_the_loads_of_one_factor(partners):
    """The second block's addresses have high bits, which once reached a descriptor's strides."""
    case, scheduler = Case(136, 264, 72), registry.schedulers()["matmul"]
    args = case.arguments()
    _, problem = scheduled(case.definition(args), args, SMALL)
    params = replace(
        scheduler.suggest(problem), rows=64, columns=128, pieces=1, stages=3, partners=partners
    )
    schedule = scheduler.apply(problem, params)
    loads = [s for s in engines.statements(lower(schedule, problem), nest.BulkCopy) if not s.stores]
    assert {load.sharers for load in loads} == {1, 2}
    case.check(args, engines.run(schedule, problem, args, "emulator"))


def defined(function, *shapes, dtype=torch.bfloat16):
    args = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    with FusionDefinition() as fd:
        fd.add_output(function(*(fd.define_tensor([-1] * x.ndim, dtype=dtype) for x in args)))
    return fd, args


def activated(x, w):
    return ops.silu(ops.linear(x, w))


@pytest.mark.parametrize(
    ("function", "shapes", "options", "reason"),
    [
        (ops.linear, [(4096, 4096)] * 2, {}, "nothing is fused with it"),
        (activated, [(1100, 16384), (2048, 16384)], {}, "no clear gain"),
        (activated, [(8192, 1001), (4096, 1001)], {}, "multiples of 16 bytes"),
        (activated, [(8192, 1024)] * 2, {"dtype": torch.float32}, "not float32"),
        (
            activated,
            [(8192, 1024)] * 2,
            {"target": replace(H100, arch="sm_80")},
            "no matrix instruction",
        ),
        (activated, [(8192, 1024)] * 2, {"target": "cpu"}, "only when asked for"),
    ],
)
def test_explain_says_why_the_library_keeps_a_product(function, shapes, options, reason):
    fd, args = defined(function, *shapes, dtype=options.get("dtype", torch.bfloat16))
    plan = fd.explain(args, target=options.get("target", H100))
    assert plan.library_calls == ["linear"]
    assert (
        reason in str(plan.host_program).partition("the library keeps it: ")[2].partition("\n")[0]
    )


def test_the_setting_says_who_gets_a_product(monkeypatch):
    def calls(function):
        fd, args = defined(function, (8192, 1024), (4096, 1024))
        return len(fd.explain(args, target=H100).library_calls)

    for setting, expected in (("", [1, 0]), ("ours", [0, 0]), (" Library", [1, 1])):
        monkeypatch.setenv("FUSER_DSL_MATMUL", setting)
        assert [calls(ops.linear), calls(activated)] == expected
    monkeypatch.setenv("FUSER_DSL_MATMUL", "cublas")
    with pytest.raises(FuserError, match="Choose from auto, ours, library"):
        calls(activated)


def test_a_kernels_source_gives_the_same_kernel():
    fd, args = defined(activated, (8192, 1024), (4096, 1024))
    (kernel,) = fd.explain(args, target=H100).kernels
    exec(kernel.schedule_source, names := {})
    names["by_hand"](copy := kernel.definition(), None)
    assert engines.lowered(copy, args, H100)[0].digest == kernel._launch.variant.program.digest


def test_a_changing_row_count_shares_a_kernel(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "ours")
    fd, _ = defined(activated, (1, 1), (1, 1))
    executor, weights, programs = (
        fd._executor(),
        torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta"),
        set(),
    )
    with testing.isolated_cache():
        for rows in range(30000, 33000, 250):
            problem = executor.problem([weights.new_empty(rows, 1024), weights], H100)
            (launch,) = executor._program(problem, generalisation.shared, []).launches
            programs.add(launch.variant.program.digest)
    assert len(programs) == generalisation.SPECIALISED + 1


@pytest.mark.parametrize(("fused", "calls"), [(0.5, []), (2.0, ["linear"])])
def test_the_tuner_races_the_library(fused, calls, monkeypatch):
    times = {"fused": Timing((fused,)), "apart": Timing((1.0,))}
    monkeypatch.setattr(products, "timing", SimpleNamespace(race=lambda *_, **__: times))
    fd, _ = defined(activated, (1, 1), (1, 1), dtype=torch.float32)
    args = [torch.randn(40, 32), torch.randn(48, 32)]
    with testing.isolated_cache():
        assert fd.explain(args).library_calls == ["linear"]
        result = tuning.tune(fd, args, trials=1)
        plan = fd.explain(args)
        assert "matmul" in [kernel.scheduler for kernel in result.kernels]
        assert plan.library_calls == calls
        assert ("took 2.00 times as long" in str(plan)) == bool(calls)
        torch.testing.assert_close(
            fd.execute(args)[0], torch.nn.functional.silu(args[0] @ args[1].T)
        )
