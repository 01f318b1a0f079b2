"""Unusual machines and environments work, or say what to install, and `doctor` names each."""

import os
import platform
import re
import subprocess
import sys
from configparser import ConfigParser
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.pages import ROOT
from tuner_support import plus_one, tiled

import fuser_dsl
from fuser_dsl import FuserError, tuning
from fuser_dsl.codegen import compiler, libraries, targets
from fuser_dsl.codegen.cuda import runtime
from fuser_dsl.ir.problem import H100
from fuser_dsl.tuning import model
from fuser_dsl.tuning.cli import installation
from fuser_dsl.tuning.runner import Runner


def test_nothing_that_is_required_shares_files_with_another_package():
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    required = setup["options"]["install_requires"] + setup["options.extras_require"]["cuda"]
    assert not re.findall("xgboost|nccl|==", required)


def test_the_tuner_says_so_when_it_does_without_xgboost(monkeypatch):
    monkeypatch.setattr(model, "find_spec", lambda _: None)
    with pytest.warns(UserWarning, match="learns nothing from past searches"):
        result = tuning.tune(plus_one(), [torch.ones(4096)], schedule=tiled(2, 4, 8), trials=2)
    assert result.measured == 2


def test_doctor_names_packages_that_clash(monkeypatch):
    packages = [
        SimpleNamespace(name="xgboost", requires=None),
        SimpleNamespace(name="xgboost_cpu", requires=["numpy"]),
        SimpleNamespace(name="server", requires=["apache-tvm-ffi==0.1.9"]),
    ]
    monkeypatch.setattr(installation.metadata, "distributions", lambda: packages)
    with pytest.raises(FuserError, match="xgboost and xgboost-cpu overwrite"):
        installation.shared_files()
    assert "but server pins 0.1.9" in installation.tvm_ffi()


@pytest.mark.parametrize(
    ("driver", "advice"), [((12, 8), "driver 580 or later"), ((13, 0), r"fuser-dsl\[cuda\]")]
)
def test_pytorch_for_cuda_12_is_told_what_to_install(monkeypatch, driver, advice):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(runtime, "_driver_version", lambda: driver)
    monkeypatch.setattr(compiler, "_has_cuda", lambda: False)
    for action in (installation.cuda, lambda: compiler.load("kernel.so", H100)):
        with pytest.raises(FuserError, match=advice):
            action()


def test_pytorch_for_cuda_12_gets_the_runtime_that_tvm_needs(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    runtime.preload()
    with open("/proc/self/maps") as maps:
        assert "libcudart.so.13" in maps.read()


WARM = """
import torch, fuser_dsl
with fuser_dsl.FusionDefinition() as fd:
    fd.add_output(fd.define_tensor([-1]) * 3)
assert fd.execute([torch.ones(1 << 20)])[0].eq(3).all()
"""


def test_a_warm_cache_needs_no_compiler_and_runs_nothing_from_the_temporary_directory():
    exec(WARM, {})
    check = "assert not any('fuser-dsl-' in line for line in open('/proc/self/maps'))"
    subprocess.run([sys.executable, "-c", WARM + check], env=os.environ | {"PATH": ""}, check=True)


def test_a_cold_cache_without_a_compiler_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for action in (installation.c_compiler, libraries.cc):
        with pytest.raises(FuserError, match="not on the PATH"):
            action()


def test_hosts_of_two_architectures_share_no_kernel(monkeypatch):
    here = compiler.version.__wrapped__()
    monkeypatch.setattr(platform, "machine", lambda: "another")
    assert compiler.version.__wrapped__() != here


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86")
def test_without_avx2_a_kernel_makes_no_call_for_each_lane(monkeypatch):
    old = replace(targets.cpu_target(), arch="generic", vector_bytes=16)
    monkeypatch.setattr("fuser_dsl.planning.arguments.cpu_target", lambda: old)
    fused, x = fuser_dsl.fuse(lambda x: x.softmax(1)), 30 * torch.randn(8, 100)
    code = fused.explain(x).kernels[0].code
    assert "ymm" not in code and "fmaf" not in code
    torch.testing.assert_close(fused(x), x.softmax(1), rtol=1e-6, atol=1e-30)


def test_a_cluster_does_without_a_gpu_that_is_old_or_broken(monkeypatch):
    """Ray is mocked, and no cluster is started."""
    pytest.importorskip("ray")
    from fuser_dsl.tuning import cluster

    def call(worker, method, arguments, timeout):
        if worker._node == "broken":
            raise cluster.Failure("crash", "no driver")
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: worker._node)
        return Runner().hardware(*arguments)

    names = "Tesla T4", "broken", H100.name
    nodes = [{"NodeID": x, "Alive": True, "Resources": {"CPU": 1, "GPU": 1}} for x in names]
    monkeypatch.setattr(
        cluster, "ray", SimpleNamespace(is_initialized=lambda: True, nodes=lambda: nodes)
    )
    monkeypatch.setattr(cluster.RayWorker, "start", lambda _: None)
    monkeypatch.setattr(cluster.RayWorker, "call", call)
    with cluster.ray_workers("mock", H100) as workers:
        assert [timer.hardware for timer in workers.timers] == [H100.name]
