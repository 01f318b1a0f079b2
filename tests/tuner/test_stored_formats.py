"""Results that version 1 wrote must keep working. Never regenerate these files: add new ones."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tuner_support import launch_of, row_sums

import fuser_dsl
from fuser_dsl.ir.problem import H100
from fuser_dsl.store import export as store_export
from fuser_dsl.store.records import Key, Trial, hardware

STORED = Path(__file__).parent / "stored"
ROW_SUMS = "be0184f6ede5f8e2ba17330225ff251d17e5c4e19ce904dc89f69d2de6edd63e"
SOFTMAX = "50089da201e0f96686c622785e0d2cd55086ff939b9b2b26d0ee0b0c45b7ea1c"


def test_the_keys_of_stored_results_do_not_change():
    key = Key.of(launch_of(row_sums(), [torch.zeros(5, 7)]).problem)
    assert (key.math, key.layout, key.shapes) == (ROW_SUMS, "dense", ((5, 7),))
    plan = fuser_dsl.fuse(lambda x: x.softmax(-1)).explain(torch.empty(5, 7))
    assert plan.kernels[0]._problem.math.digest == SOFTMAX
    cpu = replace(H100, kind="cpu", arch="x86-64-v3", processors=8)
    assert [hardware(H100), hardware(cpu)] == ["NVIDIA H100 80GB HBM3", "x86-64-v3 CPU, threads=8"]


@pytest.mark.parametrize("name", ["version-1.sqlite", "version-1.json"])
def test_a_version_1_winner_is_still_used(name, store, monkeypatch):
    if name.endswith(".json"):
        monkeypatch.setenv("FUSER_DSL_TUNED", str(STORED / name))
    else:
        shutil.copyfile(STORED / name, store.path)
    (kernel,) = row_sums().explain([torch.empty(64, 4096)], target=H100).kernels
    assert (kernel.origin, kernel.scheduler) == ("tuned", "reduction")
    assert "96" in kernel.loop_nest


def test_a_version_1_store_can_still_be_read_and_written(store):
    shutil.copyfile(STORED / "version-1.sqlite", store.path)
    (winner,) = store_export.read(STORED / "version-1.json")
    store.save_trial(winner.key, winner.space, Trial({}, 1.0, None, {}))
    assert store.winners() == [winner]
    trials = store.trials(winner.key, winner.space)
    assert [(t.seconds, t.failure) for t in trials] == [(1e-5, None), (None, "hang: "), (1.0, None)]
