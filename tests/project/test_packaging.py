"""An installed copy works away from the checkout. It borrows the dependencies installed here."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.pages import README, ROOT, examples

OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
WHERE = "import fuser_dsl, schedules, tuning; print(fuser_dsl.__file__, *schedules.__path__)"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["FUSER_DSL_CACHE"] = str(cwd / "cache")
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(directory):
    """Built from a copy, since a build leaves files beside the source."""
    source = directory / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, cwd=directory)
    (built,) = directory.glob("*.whl")
    shutil.rmtree(source)
    return built


def repository(_):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, pytest.param(repository, marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_first_example_and_the_command(requirement, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, command = home / "bin/python", home / "bin/fuser-dsl"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # A path named this way is searched last, and the editable install in it stays inactive.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = ("install", *OFFLINE, "--ignore-installed", requirement(tmp_path))
    run(python, "-m", "pip", *install, cwd=tmp_path)

    example = tmp_path / "example.py"
    example.write_text(f"{examples(README)[0]}\n{WHERE}")
    paths = run(python, example, cwd=tmp_path).splitlines()[-1].split()
    assert paths == [str(packages / "fuser_dsl/__init__.py"), str(packages / "schedules")]
    assert all((packages / name / "py.typed").exists() for name in ("fuser_dsl", "tuning"))

    arguments = ("layer_norm", "--shape", "8x64", "--device", "cpu", "--json")
    assert "inner_persistent" in str(json.loads(run(command, "explain", *arguments, cwd=tmp_path)))
    exported = ("row_sum", "--shape", "8x64", "--device", "cpu", "--output", "sum.so")
    assert "row_sum(x: float32[8, 64])" in run(command, "export", *exported, cwd=tmp_path)
