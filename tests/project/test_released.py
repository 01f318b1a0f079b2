"""Programs that were written against version 0.1.0 keep working.

`released/` holds that version's public names and its manual's examples. Never edit those files:
if a test here fails, add an alias.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from support import surface
from support.pages import examples

import fuser_dsl
from fuser_dsl import testing
from fuser_dsl.tuning.workloads import WORKLOADS
from tools.listings import own_schedulers

RELEASED = Path(__file__).with_name("released")
FROZEN = json.loads((RELEASED / "surface.json").read_text())
# Users are handed these, and never import them. So a class may move, if its entry here follows.
RETURNED = {
    "fuser_dsl.display.listings": "LoopNest",
    "fuser_dsl.language.explain": "Kernel Plan TensorReport",
    "fuser_dsl.language.knobs": "Knobs",
    "fuser_dsl.language.meshes": "OutputSharding",
    "fuser_dsl.language.profiler": "FusionProfile KernelProfile",
    "fuser_dsl.planning.host": "Cut",
    "fuser_dsl.pytorch.fused": "Fused",
    "fuser_dsl.pytorch.reports": "KernelReport",
    "fuser_dsl.runtime.stats": "Stats",
    "fuser_dsl.runtime.timing": "Timing",
    "fuser_dsl.scheduling": "Problem Target",
    "fuser_dsl.testing.benchmark": "Timings",
    "fuser_dsl.tuning.results": "KernelResult Results",
}
# These took any arguments only to raise an error, so no call of them worked.
REFUSED = ("fuser_dsl.ops:complex", "fuser_dsl.ops:imag", "fuser_dsl.ops:real")
# These compile through PyTorch's tracer, or start the tuner's workers.
SLOW = ("README", "pytorch", "tuning")


def present(module):
    """What is there now under the released names of one module."""
    if module == "returned":
        values = {n: resolve_name(f"{m}:{n}") for m, x in RETURNED.items() for n in x.split()}
    else:
        values = vars(import_module(module))
    found = {}
    for name, value in values.items():
        if f"{module}:{name}" in FROZEN["names"]:
            found |= surface.describe(f"{module}:{name}", value)
    return found


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in FROZEN["names"]}))
def test_released_names_take_the_calls_that_they_took(module):
    old = {name: x for name, x in FROZEN["names"].items() if name.startswith(f"{module}:")}
    new = present(module)
    assert [name for name in old if name not in new] == []
    worked = {name: x for name, x in old.items() if x and name not in REFUSED}
    calls = {name: list(surface.broken_calls(x, new[name] or [])) for name, x in worked.items()}
    assert {name: faults for name, faults in calls.items() if faults} == {}


@pytest.mark.parametrize(
    ("changed", "faults"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, []),
        (lambda x, b=1, *, c=2: 0, ["a is gone, or has moved", "x is new, and required"]),
        (lambda a, d=3, b=1, *, c=2: 0, ["b is gone, or has moved"]),
        (lambda a, b=1: 0, ["c is gone, or has moved"]),
        (lambda a, b=5, *, c=2: 0, ["the default of b was 1"]),
    ],
)
def test_a_signature_may_only_grow(changed, faults):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert list(surface.broken_calls(old, surface.parameters(changed))) == faults


def test_released_commands_flags_and_workloads_remain():
    assert set(FROZEN["commands"]) <= set(surface.command_line())
    assert set(FROZEN["workloads"]) <= set(WORKLOADS)


def run(page, monkeypatch):
    module = ModuleType(f"released_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for example in examples(page):
        exec(compile(example, page, "exec"), vars(module))
    return module


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in sorted(RELEASED.glob("*.md"))
    ],
)
def test_the_released_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, FUSER_DSL_CACHE=str(tmp_path / "cache")):
        run(page, monkeypatch)


def test_the_released_example_of_a_scheduler_schedules(monkeypatch):
    flat = run(RELEASED / "schedulers.md", monkeypatch).Flat
    fused = fuser_dsl.fuse(lambda x: x.exp())
    with own_schedulers():
        fuser_dsl.register_scheduler(flat)
        testing.assert_matches(fused, [x := torch.randn(5, 300)])
        (kernel,) = fused.explain(x).kernels
    assert kernel.scheduler == "flat"
    assert "for thread in 256:  # block_x" in kernel.loop_nest
