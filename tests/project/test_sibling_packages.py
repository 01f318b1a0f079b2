"""`schedules` and `tuning` answer to both of their names, and no file of a user's shadows them."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
from support.pages import ROOT, examples

TRAINING = """
import schedules, tuning

assert (schedules.OWNER, tuning.OWNER) == ("the user", "the user")


@fuser_dsl.fuse
def shifted(x):
    return x.exp() + 1


x = torch.randn(64, 300)
torch.testing.assert_close(shifted(x), (x.double().exp() + 1).float())
assert fuser_dsl.fuse(lambda x: x.sum(1)).explain(x).kernels[0].scheduler == "reduction"

result = fuser_dsl.tuning.tune(shifted, [x], trials=3)
assert result.measured >= 2 and not any(trial.failure for trial in result.trials), result.trials
assert all(trial.params.keys() == {"threads"} for trial in result.trials)

(kernel,) = shifted.explain(x).kernels
torch.testing.assert_close(shifted(x), (x.double().exp() + 1).float())
assert sys.modules["tuning"] is tuning and sys.modules["schedules"] is schedules
print(Flat.__module__, kernel.scheduler, kernel.origin)
"""


def python(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FUSER_DSL_CACHE": str(cwd / "cache")}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_script_beside_files_of_those_names_fuses_tunes_and_registers_a_scheduler(tmp_path):
    for name in ("schedules", "tuning"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'the user'")
    registering = examples(ROOT / "docs/schedulers.md")
    (tmp_path / "train.py").write_text("\n".join(["import sys", *registering, TRAINING]))
    assert python("train.py", cwd=tmp_path).splitlines()[-1] == "__main__ flat tuned"


@pytest.mark.parametrize("name", ["schedules", "schedules.pointwise", "tuning", "tuning.cli.app"])
def test_both_names_give_the_same_module(name):
    assert import_module(name) is import_module(f"fuser_dsl.{name}")


@pytest.mark.parametrize(
    "module", ["tuning.cli", pytest.param("fuser_dsl.tuning.cli", marks=pytest.mark.slow)]
)
def test_the_command_runs_as_a_module(module, tmp_path):
    assert "layer_norm" in python("-m", module, "list", "--json", cwd=tmp_path)
