"""The shipped prior, and the script that makes it."""

import gzip
import json

import pytest
import torch
from tuner_support import row_sums

from benchmarks import search
from fuser_dsl import FuserError, tuning
from fuser_dsl.tuning import prior, session
from tools import prior as script

H100 = "NVIDIA H100 80GB HBM3"


def test_it_is_small_and_holds_none_of_the_held_out_problems():
    assert prior.FILE.stat().st_size < script.MOST_BYTES
    held_out = {label for labels in search.HELD_OUT.values() for label in labels}
    wanted = {label for labels in script.PROBLEMS.values() for label in labels}
    assert not held_out & ({past.label for past in prior.read(prior.FILE)} | wanted)


def test_hardware_and_schedulers_that_it_has_not_seen_get_none_of_it():
    assert prior.relevant(H100, "reduction")
    assert prior.relevant("x86-64-v4 CPU, threads=48", "pointwise")
    assert prior.relevant("NVIDIA GeForce RTX 4090", "reduction") == []
    assert prior.relevant("generic CPU, threads=1", "pointwise") == []
    assert prior.relevant(H100, "a plugin's") == []


def test_what_the_script_times_teaches_a_search_beside_the_users_trials(tmp_path, monkeypatch):
    monkeypatch.setattr(prior, "FILE", file := tmp_path / "prior.json.gz")
    words = "time --device cpu --jobs 1 --trials 4 --problem row_sum:8x512:f32"
    script.main(words.split())
    (past,) = prior.read(file)
    assert (past.scheduler, len({str(t.params) for t in past.trials})) == ("reduction", 5)
    script.main(words.split())
    assert prior.read(file) == [past]

    cost_model, taught = session.cost_model, []
    monkeypatch.setattr(session, "cost_model", lambda h, s: taught.append(h) or cost_model(h, s))
    first = tuning.tune(row_sums(), [torch.randn(8, 256)], trials=2)
    tuning.tune(row_sums(), [torch.randn(8, 300)], trials=2)
    assert taught == [[past.trials], [past.trials, first.trials[::-1]]]
    assert past.trials[0].features.keys() == first.trials[0].features.keys()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"junk", "Cannot read"),
        (
            gzip.compress(
                json.dumps({"format": prior.FORMAT, "version": 2, "searches": []}).encode()
            ),
            "not a prior of version 1",
        ),
    ],
    ids=["damaged", "newer"],
)
def test_another_file_is_refused(tmp_path, contents, message):
    (file := tmp_path / "prior.json.gz").write_bytes(contents)
    with pytest.raises(FuserError, match=message):
        prior.read(file)
