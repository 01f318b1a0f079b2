"""Which schedule a kernel gets, given what the store holds, and what `explain` says of it."""

from dataclasses import replace

import pytest
import torch
from tuner_support import plus_one, row_sums, winner_for

from fuser_dsl import FuserError, settings
from fuser_dsl.ir.schedule import Step
from fuser_dsl.store import export as store_export


@pytest.fixture
def winner():
    return winner_for(row_sums(), [torch.randn(16, 512)], params={"unroll": 3})


def kernel_for(*shape, dtype=torch.float32):
    return row_sums(dtype).explain([torch.empty(shape, dtype=dtype)]).kernels[0]


def test_a_miss_creates_no_store(store):
    kernel = kernel_for(16, 512)
    assert (kernel.origin, kernel.origin_reason) == (
        "heuristic",
        "this math has not been tuned with these dtypes",
    )
    assert not store.path.exists()


def test_a_winner_is_used_whatever_the_names_and_gives_the_right_answer(store, winner):
    store.save_winner(winner)
    fd, x = row_sums(), torch.randn(16, 512)
    fd["squares"].named("renamed")
    kernel = fd.explain([x]).kernels[0]
    assert (kernel.origin, kernel.params.unroll) == ("tuned", 3)
    torch.testing.assert_close(fd.execute([x])[0], x.square().sum(1))


@pytest.mark.parametrize(
    ("shape", "origin"),
    [
        ((32, 256), "nearest"),
        ((8, 1000), "nearest"),
        ((33, 512), "heuristic"),
        ((16, 255), "heuristic"),
    ],
)
def test_a_near_shape_is_within_twice_in_every_size(store, winner, shape, origin):
    store.save_winner(winner)
    kernel = kernel_for(*shape)
    assert (kernel.origin, kernel.params.unroll == 3) == (origin, origin == "nearest")
    assert "the closest being 16x512" in kernel.origin_reason


def test_the_nearest_of_several_is_used(store, winner):
    store.merge([winner, winner_for(row_sums(), [torch.randn(30, 512)], params={"unroll": 6})])
    assert [kernel_for(rows, 512).params.unroll for rows in (17, 28)] == [3, 6]


def test_a_miss_says_what_differs(store, winner):
    store.save_winner(replace(winner, key=winner.key._replace(hardware="an abacus")))
    assert "other hardware: an abacus" in kernel_for(16, 512).origin_reason
    store.save_winner(winner)
    assert kernel_for(16, 512, dtype=torch.float64).origin == "heuristic"
    misaligned = torch.empty(16 * 512 + 1)[1:].view(16, 512)
    reason = row_sums().explain([misaligned]).kernels[0].origin_reason
    assert reason == "tuned for another layout: (dense), not (dense aligned to 4)"


@pytest.mark.parametrize(
    "step",
    [
        Step("split", {"stage": 99, "axis": 0, "factor": 2, "inner_split": True}),
        Step("split", {"stage": 1, "axis": 0, "factor": "2 + 2", "inner_split": True}),
        Step("print", {}),
    ],
)
def test_stored_steps_are_checked_again(store, winner, step):
    store.save_winner(replace(winner, steps=(step,)))
    kernel = kernel_for(16, 512)
    assert kernel.origin == "heuristic"
    assert "the tuned schedule is not legal here: Step 1" in kernel.origin_reason


def test_steps_outlive_the_params_of_an_older_scheduler(store, winner):
    store.save_winner(winner)
    tuned = kernel_for(16, 512).loop_nest
    store.save_winner(replace(winner, params={"gone": 1}))
    kernel = kernel_for(16, 512)
    assert (kernel.origin, kernel.params, kernel.loop_nest) == ("tuned", None, tuned)


@pytest.mark.parametrize("won", [True, False])
def test_a_hand_schedule_is_used_only_if_it_beat_the_heuristic(store, won):
    scheduled, args = plus_one(), [torch.randn(64)]
    scheduled["y"].split(0, 5)
    winner = winner_for(plus_one(), args, space="manual:1", steps=scheduled._history.steps)
    store.save_winner(replace(winner, beat_heuristic=won))
    kernel = plus_one().explain(args).kernels[0]
    assert (kernel.origin, kernel.scheduler) == ("tuned", "manual" if won else "pointwise")


def test_tuned_results_can_be_turned_off_or_required(store, winner, monkeypatch):
    store.save_winner(winner)
    monkeypatch.setenv("FUSER_DSL_TUNING", "Off")
    assert kernel_for(16, 512).origin_reason == "FUSER_DSL_TUNING is off"
    monkeypatch.setenv("FUSER_DSL_TUNING", "require")
    assert kernel_for(16, 512).origin == "tuned"
    with pytest.raises(FuserError, match=r"require, but .* 17x512 has no tuned result"):
        row_sums().execute([torch.randn(17, 512)])
    monkeypatch.setenv("FUSER_DSL_TUNING", "maybe")
    with pytest.raises(FuserError, match=r"'maybe'. Choose from on, off, require"):
        kernel_for(16, 512)


def test_an_exported_file_is_read_in_place(store, winner, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_DSL_TUNED", str(file := tmp_path / "tuned.json"))
    with pytest.warns(UserWarning, match="Cannot read tuning results"):
        assert "No such file" in kernel_for(16, 512).origin_reason
    file.write_text(store_export.dumps([winner]))
    assert kernel_for(16, 512).params.unroll == 3
    assert not store.path.exists()


def test_a_damaged_store_is_reported_and_kernels_still_run(store):
    store.path.write_bytes(junk := b"junk" * 999)
    settings.invalidate()
    with pytest.warns(UserWarning, match="is damaged"):
        assert "is damaged" in kernel_for(4, 8).origin_reason
        assert row_sums().execute([torch.ones(4, 8)])[0].tolist() == [8] * 4
    assert store.path.read_bytes() == junk
