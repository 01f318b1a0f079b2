"""The command line, run in this process except where a new one is the point."""

import json
import subprocess
import sys

import pytest
import torch

import fuser_dsl
from fuser_dsl import testing
from fuser_dsl.runtime import binaries
from fuser_dsl.store.records import Winner
from fuser_dsl.tuning.cli import main, reading
from fuser_dsl.tuning.tasks import tasks_of
from fuser_dsl.tuning.workloads import WORKLOADS

USER_FILE = """
import torch, fuser_dsl
print("a user's file may print")

def rms_norm(x, w, eps):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * w

declared = fuser_dsl.FusionDefinition()

def by_hand(fd, knobs):
    fd["y"].split(0, knobs.choice("[red]tile", [4, 8]))

@fuser_dsl.fuse(schedule=by_hand)
def scheduled(a, b):
    return fuser_dsl.named(a + b, "y")
"""
RMS_NORM = "my_ops.py:rms_norm --input NxH --input H:f32 --size N=4,16 --size H=96 --arg eps=1e-6"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command that must exit with `code`. Gives stdout, parsed if JSON, or else stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_ops.py").write_text(USER_FILE)
    (tmp_path / "broken.py").write_text("def f(:")

    def run(words, code=0):
        with pytest.raises(SystemExit) as exit_:
            main(words.split())
        out, err = capsys.readouterr()
        assert (exit_.value.code or 0) == code, err
        return err if code else json.loads(out) if "--json" in words else out

    return run


@pytest.mark.parametrize(
    "text",
    [
        "4096x768",
        "4096X768",
        "4096,768",
        " 4096, 768 ",
        "4096 x 768",
        "4096\u00d7768",
        "4096*768",
        "4096 768",
        "(4096, 768)",
        "[4_096,768,]",
        "torch.Size([4096, 768])",
    ],
)
def test_shapes_are_read_as_typed(text):
    assert reading.shape(text) == (4096, 768)


@pytest.mark.parametrize("text", ["4,096", "4,196x768", "4096x", "-1x8", "1.5x8", "4kx8", "8xx8"])
def test_doubtful_shapes_are_refused(text):
    with pytest.raises(reading.UsageError, match="is not a shape"):
        reading.shape(text)


def test_named_sizes_may_hold_an_x():
    assert reading.dimensions("ctxx2xmax_len", ["ctx", "max_len", "max"]) == ("ctx", 2, "max_len")
    assert reading.tensor_input("():i64", []) == ((), torch.int64)


def test_dtypes_and_values_are_read_as_typed():
    words = ["bf16", "BFloat16", "torch.bfloat16", "DataType.BFloat16", " BF16"]
    assert set(map(reading.dtype, words)) == {torch.bfloat16}
    assert [reading.dtype(w) for w in ("FP16", "float", "Double")] == [
        torch.half,
        torch.float,
        torch.double,
    ]
    values = [reading.argument(f"a = {text}")[1] for text in ("1e-6", "-1", "true", "-inf", "tanh")]
    assert values == [1e-6, -1, True, -torch.inf, "tanh"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune layernorm", "Did you mean layer_norm?"),
        ("tune layer_norm --shape 4096", "--shape 4096: layer_norm takes 2 positive sizes"),
        (f"tune row_sum --shape {10**20}x2", "too large"),
        (f"explain row_sum --shape {10**12}x{10**12}", "too large"),
        ("tune layer_norm --dtype float17", "'float17' is not a dtype"),
        ("tune layer_norm --dtype int32", "takes a floating-point dtype"),
        ("tune layer_norm --device tpu", "--device 'tpu'"),
        ("tune layer_norm --device cuda:63", "no such GPU"),
        ("tune layer_norm --seconds 0", "--seconds"),
        ("tune layer_norm --input 8x8", "give it --shape"),
        ("explain absent.py:f --shape 8", "no Python file absent.py"),
        ("explain broken.py:f --shape 8", "Cannot import broken.py: SyntaxError"),
        ("explain my_ops.py:f --shape 8", "no function 'f'. It has: rms_norm, by_hand, scheduled"),
        ("explain my_ops.py:rms_norm", "Describe each tensor"),
        ("explain my_ops.py:rms_norm --input Nx8", "--size N="),
        ("explain my_ops.py:rms_norm --input 8 --size M=1", "--size M: no --input"),
        ("explain my_ops.py:rms_norm --input 8 --arg eps", "write NAME=VALUE"),
        ("explain my_ops.py:rms_norm --input 8 --input 8", "'eps'"),
        ("bench my_ops.py:rms_norm --input 4x8 --input 7 --arg eps=1", "fails on inputs 4x8, 7"),
        ("bench row_sum --shape 8x8 --compare my_ops.py", "--compare my_ops.py"),
        ("tune my_ops.py:declared --shape 8x8", "tuning.tune(declared, inputs)"),
        ("bench row_sum --shape 8x8 --save absent/b.json", "no directory absent"),
    ],
)
def test_bad_input_is_named(cli, words, message):
    assert message in cli(words, code=2)


def test_after_tune_a_new_process_uses_the_winner_and_compiles_nothing(cli, device):
    words = f"tune layer_norm --shape 16x3001 --dtype BF16 --device {device} --trials 3"
    (case,) = cli(f"{words} --json")
    assert case["measured"] == 3
    assert all(case[f"{name}_seconds"] > 0 for name in ("eager", "heuristic", "tuned", "limit"))
    script = f"""
import json, sys, torch, fuser_dsl
from tuning.workloads import WORKLOADS
workload = WORKLOADS["layer_norm"]
fused = fuser_dsl.fuse(workload.function)
args = workload.make_inputs((16, 3001), torch.bfloat16, "{device}")
fused(*args)
kernel = fused.explain(*args).kernels[0]
searched = sorted({{"optuna", "xgboost"}} & sys.modules.keys())
print(json.dumps([kernel.origin, vars(kernel.params), fuser_dsl.stats().compiles, searched]))
"""
    told = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    assert json.loads(told.stdout) == ["tuned", case["kernels"][0]["params"], 0, []]
    with testing.no_compiles():
        header, _, row = cli(words).splitlines()
    assert header.split()[:5] == ["case", "eager", "heuristic", "tuned", "limit"]
    assert row.split()[-3:] == ["0", "0", "cached"]


@pytest.mark.parametrize("params", [{}, {"vector": 1}], ids=["the heuristic won", "another won"])
def test_the_speedup_is_that_of_the_times_beside_it(cli, store, params):
    workload = WORKLOADS["row_sum"]
    args = workload.make_inputs((8, 512), torch.float32, "cpu")
    (task,) = tasks_of(fuser_dsl.fuse(workload.function), args, None)
    won = task.space.candidate(task.space.first | params)
    store.save_winner(
        Winner(task.key, task.space.name, "", won.params, won.steps, 1, 9, 1, True, True)
    )
    (case,) = cli("tune row_sum --shape 8x512 --device cpu --json")
    assert case["speedup"] == case["heuristic_seconds"] / case["tuned_seconds"]
    assert (case["speedup"] == 1) == (not params)


def test_results_survive_export_clear_and_import(cli, store):
    def origins():
        return [case["kernels"][0]["origin"] for case in cli(f"explain {RMS_NORM} --json")]

    tuned = cli(f"tune {RMS_NORM} --trials 1 --json")
    assert [case["shapes"] for case in tuned] == [[[4, 96], [96]], [[16, 96], [96]]]
    assert origins() == ["tuned"] * 2
    assert "4x96, 96" in cli("cache show")
    assert cli("cache export tuned.json --json")["exported"] == 2
    (mine := store.path.parent / "kernels" / "mine.so").touch()
    assert cli("cache clear --kernels --json") == {"results": 0, "kernels": 2}
    assert mine.exists()
    assert cli("cache clear --json") == {"results": 2, "kernels": 0}
    assert origins() == ["heuristic"] * 2
    assert cli("cache import tuned.json --json") == {"imported": 2, "skipped": 0}
    assert cli("cache import tuned.json --json") == {"imported": 0, "skipped": 2}
    assert origins() == ["tuned"] * 2
    assert "not valid JSON" in cli("cache import my_ops.py", code=1)


def test_a_fused_function_brings_its_own_knobs(cli):
    (case,) = cli("tune my_ops.py:scheduled --shape 64 --json")
    (kernel,) = case["kernels"]
    assert (kernel["scheduler"], kernel["trials"], list(kernel["params"])) == (
        "manual",
        2,
        ["[red]tile"],
    )


@pytest.mark.parametrize("backward", ["", "--backward"])
def test_compile_leaves_bench_nothing_to_compile(cli, backward, device):
    words = f"silu_mul --shape 8x64 --device {device} {backward} --json"
    (case,) = cli(f"compile {words}")
    assert case["compiled"] == case["kernels"] == 1 + bool(backward)
    with testing.no_compiles():
        assert cli(f"bench {words}")["results"][0]["share_of_limit"] > 0


RESULTS = """
def in_a_dict(x):
    return {"y": x * x}

def places(x):
    return {"y": x * x, "more": [x.argmax(0)]}

def in_place(x):
    x.mul_(3)

def constant(x):
    return x.argmax(0)
"""


@pytest.mark.parametrize(
    ("words", "wrong", "message"),
    [
        ("in_a_dict --backward", torch.float32, "output 0 is wrong"),
        ("places --backward", torch.int64, "output 1 is wrong"),
        ("in_place", torch.float32, "tensor argument 0 after the call is wrong"),
    ],
)
def test_bench_checks_all_that_a_function_gives(cli, tmp_path, monkeypatch, words, wrong, message):
    load = binaries.load

    def faulty(program):
        def entry(*operands):
            load(program)(*operands)
            for y in operands[len(program.inputs) :][: len(program.outputs)]:
                y.detach().add_(y.dtype is wrong)

        return entry

    monkeypatch.setattr(binaries, "load", faulty)
    (tmp_path / "results.py").write_text(RESULTS)
    assert message in cli(f"bench results.py:{words} --input 4x8:f32 --device cpu", 1)


def test_backward_needs_a_result_with_a_gradient(cli, tmp_path):
    (tmp_path / "results.py").write_text(RESULTS)
    error = cli("bench results.py:constant --backward --input 4x8:f32 --device cpu", 2)
    assert "no result depends on a floating-point input" in error


def test_bench_fails_on_a_slowdown_relative_to_the_limit(cli, tmp_path):
    words, file = "bench row_sum --shape 8x64 --device cpu", tmp_path / "saved.json"
    cli(f"{words} --save saved.json")
    saved = json.loads(file.read_text())

    def pretend(share):
        saved["results"][0]["share_of_limit"] = share
        file.write_text(json.dumps(saved))

    pretend(1e-9)
    assert "vs saved" in cli(f"{words} --compare saved.json")
    pretend(1e9)
    assert "slower than in saved.json" in cli(f"{words} --compare saved.json --save saved.json", 1)
    assert json.loads(file.read_text()) == saved
    assert "no result for row_sum 8x64 bfloat16" in cli(
        f"{words} --dtype bf16 --compare saved.json", 2
    )


def test_explain_plans_for_a_gpu_without_one(cli):
    with testing.no_compiles():
        assert "block_x" in cli("explain softmax --shape 4096x4096 --device gpu --seconds 5")


def test_list_names_the_workloads(cli):
    assert "layer_norm" in [workload["name"] for workload in cli("list --json")]
    assert "4096x1600" in cli("list")


def test_doctor_and_the_cache_report_a_damaged_store(cli, store):
    assert all(finding["ok"] for finding in cli("doctor --json"))
    store.path.write_bytes(junk := b"junk" * 999)
    cli("doctor", code=1)
    for words in ("cache show", "cache clear", "cache export a.json", "tune row_sum --shape 2x2"):
        assert "is damaged" in cli(words, code=1)
    assert store.path.read_bytes() == junk
