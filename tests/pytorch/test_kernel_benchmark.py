"""The benchmark of the kernels that models need."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kernels.py"


@pytest.mark.slow
def test_each_case_is_checked_timed_and_written(tmp_path, device):
    cases, results = ["rms_norm_fp8", "kv_cache_update"], tmp_path / "results.jsonl"
    options = f"--device {device} --scale 1/256 --without compile --rounds 1 --json"
    subprocess.run([sys.executable, SCRIPT, *cases, *options.split(), results], check=True)
    rows = list(map(json.loads, results.read_text().splitlines()))
    assert [row["case"] for row in rows] == cases
    for row in rows:
        assert row["seconds"].keys() == {"fuse", "eager", "limit"}
        assert row["kernels"] and not row["library_calls"]
