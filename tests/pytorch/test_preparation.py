"""The backend plans and compiles a graph's fusions side by side, and keeps the plans on disk."""

import sys

import pytest
import torch

from fuser_dsl import settings, stats, testing
from fuser_dsl.planning.planner import Planner
from fuser_dsl.pytorch import report
from fuser_dsl.runtime import builders, preparation

X = torch.randn(8, 8)


def layers(x):
    return ((x.sin() @ x).softmax(1) @ x).sum(0)


def run(**options):
    torch._dynamo.reset()
    fast = torch.compile(layers, backend="fuser_dsl", **options)
    torch.testing.assert_close(fast(X), layers(X))
    return fast


@pytest.fixture
def planned(monkeypatch):
    """The plans that this process makes, with an empty cache."""
    made, plan = [], Planner.program
    monkeypatch.setattr(Planner, "program", lambda self: made.append(1) or plan(self))
    with testing.isolated_cache():
        yield made


def test_builders_plan_and_compile_and_a_terminal_sees_progress(planned, monkeypatch, capsys):
    monkeypatch.setattr(builders, "count", lambda: 2)
    monkeypatch.setattr(preparation, "_WORTH_A_START", 2)
    monkeypatch.setattr(preparation, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    before = stats()
    try:
        run()
        assert dict(builders.each(int, ["1", "one"])) == {0: 1, 1: None}
    finally:
        builders.stop()
    assert not planned
    assert (stats().compiles - before.compiles, stats().disk_hits) == (3, before.disk_hits)
    assert "compiled 3 of 3 fusions" in capsys.readouterr().err


def test_plans_are_reused_unless_damaged_or_tuned_since(planned):
    run()
    run()
    assert len(planned) == 3
    next((settings.cache_dir() / "plans").iterdir()).write_bytes(b"junk")
    run()
    assert len(planned) == 4
    run(options={"tuning_seconds": 0.05})
    assert {kernel.origin for kernel in report(run(), X).kernels} == {"tuned"}
