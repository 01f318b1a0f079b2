"""An exported library computes what the fusion does, for every size that it accepts."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tvm_ffi
from support.pages import ROOT
from torch.nn import functional
from torch.testing import assert_close

import fuser_dsl
from fuser_dsl import (
    DataType,
    DefinitionError,
    FuserError,
    FusionDefinition,
    InputError,
    ScheduleError,
    export,
    load,
    ops,
)
from fuser_dsl.codegen import compiler
from fuser_dsl.planning import host
from fuser_dsl.planning.planner import Planner
from fuser_dsl.standalone import building
from fuser_dsl.standalone.generalising import generalised
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import Winner
from fuser_dsl.tuning import cli
from fuser_dsl.tuning.tasks import tasks_of


def norm(x, w):
    return functional.rms_norm(x, w.shape, w, 1e-6)


@pytest.fixture(scope="module")
def norm_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("norm") / "library.so"
    return export(norm, [torch.empty(512, 64), torch.empty(64)], path, dynamic={"x": [0]})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "library.so"


def test_a_dynamic_size_takes_any_value(path, device):
    w = torch.randn(256, device=device, dtype=torch.bfloat16)
    library = load(export(norm, [w.new_empty(512, 256), w], path, dynamic={"x": [0]}))
    for rows in (0, 1, 7, 512, 3001):
        x = torch.randn(rows, 256, device=device, dtype=torch.bfloat16)
        assert_close(library(x, w), norm(x.float(), w.float()).bfloat16())


def test_the_length_of_a_row_may_be_dynamic(path, device):
    example = torch.empty(8, 256, device=device)
    library = load(export(lambda x: x.softmax(1), [example], path, dynamic={"x": [0, 1]}))
    for shape in ((1, 1), (3, 77), (5, 9000)):
        x = torch.randn(shape, device=device)
        assert_close(library(x), x.softmax(1))


def several_kernels(x):
    centred = x - x.mean(0)
    return centred / centred.square().mean(1, keepdim=True).sqrt().mean(), x.var(0)


def views_and_repeats(x):
    y = x.exp()
    return y.reshape(-1), y.t(), y, x, x[1:, ::2]


def in_place(x):
    x.mul_(2)
    return x.sum(1)


@pytest.mark.parametrize("function", [several_kernels, views_and_repeats, in_place])
def test_sizes_follow_the_host_program(path, device, function):
    example = torch.empty(2048, 48, device=device)
    library = load(export(function, [example], path, dynamic={"x": [0]}))
    for rows in (3, 2048, 4099):
        x = torch.randn(rows, 48, device=device)
        expected = function(twin := x.clone())
        assert_close((library(x), x), (expected, twin), rtol=1e-4, atol=1e-4)


def test_a_launch_may_write_over_its_argument(path, device):
    def appended(cache, places, rows):
        cache[places] = rows.cumsum(1)
        return cache.sum(1)

    def arguments(length, count):
        tensors = torch.randn(length, 8), torch.arange(count) * 2, torch.randn(count, 8)
        return [x.to(device) for x in tensors]

    library = load(export(appended, arguments(100, 4), path, dynamic={"cache": 0, "rows": 0}))
    cache, *rest = arguments(50, 7)
    expected = appended(twin := cache.clone(), *rest)
    assert_close((library(cache, *rest), cache), (expected, twin), rtol=1e-4, atol=1e-4)


def test_a_size_that_a_kernel_only_divides_by_stays_dynamic(path):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], name="x")
        fd.add_output(ops.segment_set(ops.sum(x, [0])) / x.size(0))
    library = load(export(fd, [torch.empty(16, 8)], path, dynamic={"x": [0]}))
    x = torch.randn(5, 8)
    assert len(library.manifest["kernels"]) == 2
    assert_close(library(x), x.mean(0))


def test_scalars_layouts_and_seeds(path, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], name='x"%s\\')
        scale, shift = fd.define_scalar(DataType.Double), fd.define_scalar(DataType.Int32)
        fd.add_output(x * scale + shift)
        fd.add_output(ops.rand_like(x))
    example = torch.empty(6, 40, device=device).t()
    library = load(export(fd, [example, 1.0, 1], path, dynamic={0: [0, 1]}))
    x = torch.randn(9, 33, device=device).t()
    (y, first), (_, second) = library(x, 0.5, -3), library(x, 1, True)
    assert_close(y, x * 0.5 - 3)
    assert not torch.equal(first, second) and 0.3 < first.mean() < 0.7
    with pytest.raises(InputError, match=r'x"%s\\ must have stride 33 in axis 1, not 1'):
        library(x.contiguous(), 0.5, 1)
    with pytest.raises(InputError, match="must be from -2147483648 to 2147483647, not 4294967296"):
        library(x, 0.5, 2**32)


def test_a_hand_schedule_is_what_is_exported(path):
    def by_hand(fd, knobs):
        fd.tensors()[-1].split(0, 8).parallelize(1, "vectorize")

    fused, x = fuser_dsl.fuse(lambda x: x + 1, by_hand), torch.randn(100)
    library = load(export(fused, [torch.empty(64)], path, dynamic={"x": 0}))
    assert [kernel["origin"] for kernel in library.manifest["kernels"]] == ["manual"]
    assert torch.equal(library(x), x + 1)
    with pytest.warns(UserWarning, match="without the hand schedules of the functions that it"):
        export(lambda x: fused(x) * 2, [x], path)


@pytest.mark.parametrize("function", [norm, lambda x, w: functional.group_norm(x, 4, w)])
def test_a_tuned_kernel_is_what_is_exported(path, function):
    fused, args = fuser_dsl.fuse(function), [torch.randn(16, 64), torch.randn(64)]
    with fuser_dsl.testing.isolated_cache():
        for task in tasks_of(fused, args, None):
            best = task.heuristic()
            described = task.key, task.space.name, task.summary, best.params, best.steps
            Store.current().save_winner(Winner(*described, 1.0, 2.0, 1.0, True, True))
        library = load(export(fused, args, path, dynamic={"x": 0}))
    assert {kernel["origin"] for kernel in library.manifest["kernels"]} == {"tuned"}
    assert_close(library(args[0][:3], args[1]), function(args[0][:3], args[1]))


def test_what_the_trace_assumed_is_checked(path):
    def halved_if_long(x):
        return x / 2 if x.shape[0] > 10 else x

    library = load(export(halved_if_long, [torch.empty(64)], path, dynamic={"x": 0}))
    assert library(torch.ones(11)).tolist() == [0.5] * 11
    with pytest.raises(InputError, match="traced on the condition 5 > 10"):
        library(torch.ones(5))


X, W = torch.ones(4, 64), torch.ones(64)
Y = torch.zeros(4, 64)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X, W), r"expected 3 arguments \(x, w, the output\), but got 2"),
        ((X, 1.0, Y), "w must be a tensor"),
        ((X[0], W, Y), "x must have rank 2, not 1"),
        ((X.bfloat16(), W, Y), "x must have dtype float32, not bfloat16"),
        ((X[:, :8], W, Y), "x must have size 64 in axis 1, not 8"),
        ((X, W, Y[:3]), "the output must have size 4 in axis 0, not 3"),
        ((X[::2], W, Y[:2]), "x must have stride 64 in axis 0, not 128"),
        ((X, torch.ones(65)[1:], Y), "w must start at a multiple of 16 bytes"),
        ((Y, W, Y), "the output is written, so it must not share memory with x"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(norm_library, args, message):
    with pytest.raises((TypeError, ValueError), match=f"^norm: {message}"):
        tvm_ffi.load_module(norm_library)["norm"](*args)
    assert not Y.any()


def test_large_sizes_get_a_kernel_with_wide_indices_up_to_a_limit(path, device):
    def row_sums(x):
        return x.sum(-1)

    example = torch.empty(4, 4, 4096, device=device)
    library = load(export(row_sums, [example], path, dynamic={"x": [0, 1]}))
    x = torch.randn(2, 600, 4096, device=device)  # 32 bits allow 512 in each axis
    assert_close(library(x), row_sums(x), rtol=1e-4, atol=1e-3)
    library = load(
        export(row_sums, [example[..., 0].contiguous()[..., None]], path, dynamic={0: [0, 1]})
    )
    limit = library.manifest["limits"]["x.shape[1]"]
    with pytest.raises(InputError, match=f"must be from 1 to {limit}, not {limit + 1}"):
        library(torch.empty(1, limit + 1, 1, device=device))


WEIGHT = torch.ones(64)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda x: torch.linalg.vecdot(x, x).sort()[0], {}, DefinitionError, "sort.* to PyTorch"),
        (lambda x: x * WEIGHT, {}, DefinitionError, "tensors that are not among its arguments"),
        (torch.neg, {"name": "a-b"}, InputError, "the name 'a-b' must be a letter"),
        (lambda x: -x, {"dynamic": {"y": [0]}}, InputError, "'y', which is not .* from x"),
        (lambda x: -x, {"dynamic": {"x": [2]}}, InputError, "x has rank 2, so it has no axis 2"),
        (lambda x: -x.view(4, 64), {"dynamic": {"x": 0}}, FuserError, r"x.shape\[0\] cannot be dy"),
        (
            fuser_dsl.fuse(lambda x: -x, lambda fd, _: fd.tensors()[-1].parallelize(1, "block_x")),
            {"dynamic": {"x": 1}, "target": "cuda"},
            ScheduleError,
            r"cannot leave x.shape\[1\] dynamic",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(path, function, options, error, message):
    path.write_text("old")
    with pytest.raises(error, match=message):
        export(function, [X], path, **options)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_an_unknown_host_statement_is_refused_by_name(path, monkeypatch):
    monkeypatch.setattr(Planner, "_finish", lambda _: [host.Wait(host.Work("work"))])
    with pytest.raises(DefinitionError, match="cannot run the host statement Wait: wait work"):
        export(torch.neg, [X], path)


def test_a_new_export_to_the_same_path_is_what_loads(path):
    first = load(export(lambda x: x + 1, [W], path))
    second = load(export(lambda x: x + 2, [W], path))
    assert (first(W)[0], second(W)[0]) == (2, 3)


def test_damaged_and_newer_files_are_refused(path, norm_library, monkeypatch):
    for contents in (b"", b"text", norm_library.read_bytes()[:-100]):
        path.write_bytes(contents)
        with pytest.raises(InputError, match="is not a whole library"):
            load(path)
    monkeypatch.setattr(building, "FORMAT", 99)
    with pytest.raises(FuserError, match=r"has format 99, .* Upgrade"):
        load(export(lambda x: x + 1, [W], path))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored library is for x86-64")
def test_a_library_of_format_1_loads():
    library, x = load(Path(__file__).with_name("format-1.so")), torch.randn(5, 8)
    assert library.manifest["format"] == 1
    assert_close(library(x, x[0]), norm(x, x[0]))


ALONE = """
import os, sys
sys.modules.update(dict.fromkeys(["torch", "tvm", "fuser_dsl"]))
from concurrent.futures import ThreadPoolExecutor
import numpy as np, tvm_ffi

def check(rows):
    x, w = np.random.rand(rows, 64).astype("f"), np.random.rand(64).astype("f")
    norm(x, w, y := np.empty_like(x))
    np.testing.assert_allclose(y, x * w / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6), 1e-5)

def threads():
    return len(os.listdir("/proc/self/task"))

norm, before = tvm_ffi.load_module(sys.argv[1], keep_module_alive=False)["norm"], threads()
check(1000)
assert threads() == before + 2
if not (child := os.fork()):
    check(1000)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
with ThreadPoolExecutor(3) as pool:
    list(pool.map(check, range(1, 3000, 50)))
del norm
assert sys.argv[1] not in open("/proc/self/maps").read()
"""


def test_it_runs_with_only_tvm_ffi_from_threads_and_after_a_fork(norm_library):
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    subprocess.run([sys.executable, "-c", ALONE, norm_library], env=environment, check=True)


def test_it_runs_from_cpp(norm_library, tmp_path):
    from tvm_ffi import libinfo

    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    ffi, caller = libinfo.find_libtvm_ffi(), tmp_path / "caller"
    build = ["c++", "-std=c++17", ROOT / "examples/caller.cc", "-o", caller, *includes, ffi]
    subprocess.run([*build, f"-Wl,-rpath,{os.path.dirname(ffi)}"], check=True)
    printed = subprocess.check_output([caller, norm_library, "3", "64"], text=True)
    expected = norm(torch.arange(192.0).view(3, 64), 2 * W).flatten()
    assert_close(torch.tensor([*map(float, printed.split())]), expected, rtol=1e-5, atol=1e-5)
    refused = subprocess.run([caller, norm_library, "3", "32"], capture_output=True, text=True)
    assert refused.stderr == "norm: x must have size 64 in axis 1, not 32.\n"


def test_the_command(tmp_path, capsys, device):
    (tmp_path / "mine.py").write_text("def scaled(x, w, by=1): return x * w * by")
    words = f"export {tmp_path}/mine.py:scaled --input NxH:bf16 --input H:bf16 --size N=16 "
    words += f"--size H=32 --arg by=4 --device {device} --output {tmp_path}/mine.so --json"
    for more, status in (("--dynamic M", 2), ("--size N=8", 2), ("--dynamic N", 0)):
        with pytest.raises(SystemExit, match=str(status)):
            cli.main(shlex.split(f"{words} {more}"))
    printed = capsys.readouterr()
    assert "--dynamic M: no size has that name" in printed.err
    assert json.loads(printed.out)["outputs"][0]["shape"] == ["x.shape[0]", 32]
    x = torch.ones(5, 32, dtype=torch.bfloat16, device=device)
    assert torch.equal(load(tmp_path / "mine.so")(x, x[0]), 4 * x)


def test_a_row_of_any_length_is_not_unrolled_into_registers():
    plan = fuser_dsl.fuse(lambda x: x.softmax(1)).explain(torch.empty(8, 256), target="cuda")
    (launch,) = plan.host_program.launches
    variants = generalised(launch, list(launch.problem.sizes))
    assert min(most for _, most in variants[-1].dynamic) >= 2**30
    for variant in variants:
        lengths = re.findall(r"float \w+\[(\d+)\];", compiler.source(variant.program))
        assert max(map(int, lengths)) <= 16
