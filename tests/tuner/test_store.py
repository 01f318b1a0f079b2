"""The store, and exported files. Nothing here is timed."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from fuser_dsl.ir.schedule import Step
from fuser_dsl.store import database as store_module
from fuser_dsl.store import export as store_export
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import Key, StoreError, Trial, Winner

KEY = Key("digest", "a GPU", "dense", ((8, 4), ()))
STEPS = (Step("split", {"stage": 1, "factor": 4, "axis": 0}), Step("merge", {"stage": 1}))
WINNER = Winner(KEY, "pointwise", "add", {"b": 1, "a": "x"}, STEPS, 1e-3, 2e-3, 5e-4, True, True)
TRIAL = Trial({"a": 1}, 1e-3, None, {"waves": 2.0})


def execute(store, statement):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def test_reading_creates_nothing(tmp_path):
    store = Store(tmp_path / "absent" / "tuning.sqlite")
    store.check()
    store.clear()
    assert (store.winners(), store.trials(KEY, "s"), store.history("a GPU")) == ([], [], {})
    assert not store.path.parent.exists()


def test_records_come_back_as_they_went_in(tmp_path):
    store, hostile = Store(tmp_path / "a dir?#%20'" / "t.sqlite"), "'); DROP TABLE trials; --"
    failed = Trial({hostile: None}, None, hostile, {})
    store.save_winner(WINNER)
    store.save_trial(KEY, hostile, TRIAL)
    store.save_trial(KEY, hostile, failed)
    assert store.winners() == store.winners("digest") == [WINNER]
    assert store.winners("another") == []
    assert store.trials(KEY, hostile) == [TRIAL, failed]
    assert store.history("a GPU") == {(KEY, hostile): [TRIAL]}
    assert store.history("another GPU") == {}


def test_a_trial_replaces_one_of_the_same_params(store):
    store.save_trial(KEY, "s", TRIAL)
    store.save_trial(KEY, "s", again := replace(TRIAL, seconds=5.0))
    assert store.trials(KEY, "s") == [again]


def test_writers_that_race_to_create_the_store_lose_nothing(store):
    def write(n):
        store.save_trial(KEY, "s", replace(TRIAL, params={"a": n}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(24)))
    assert sorted(trial.params["a"] for trial in store.trials(KEY, "s")) == list(range(24))


def test_merging_keeps_the_faster_and_the_finished(store):
    faster, slower = replace(WINNER, seconds=1e-4), replace(WINNER, seconds=1.0)
    assert store.merge([WINNER]) == 1
    assert store.merge([WINNER, slower, replace(faster, finished=False)]) == 0
    assert store.merge([faster]) == 1
    assert store.winners() == [faster]


def test_an_older_store_is_read_in_place_and_migrated_by_a_write(store, monkeypatch):
    store.save_winner(WINNER)
    later = (
        *store_module.MIGRATIONS,
        ("UPDATE winners SET record = replace(record, 'add', 'sub')",),
    )
    monkeypatch.setattr(store_module, "MIGRATIONS", later)
    before, migrated = store.path.read_bytes(), [replace(WINNER, summary="sub")]
    assert store.winners() == migrated
    assert store.path.read_bytes() == before
    store.save_trial(KEY, "s", TRIAL)
    assert execute(store, "PRAGMA user_version") == [(len(later),)]
    assert store.winners() == migrated


DAMAGE = {
    "is damaged": lambda store: store.path.write_bytes(b"not a database, " * 99),
    "is damaged .*malformed": lambda store: store.path.write_bytes(store.path.read_bytes()[:5000]),
    "newer fuser-dsl .schema version 99": lambda store: execute(store, "PRAGMA user_version = 99"),
    "another program's": lambda store: execute(store, "PRAGMA application_id = 7"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_unusable_store_is_reported_and_never_overwritten(store, message):
    store.save_winner(WINNER)
    DAMAGE[message](store)
    before = store.path.read_bytes()
    uses = [store.winners, store.check, store.clear, lambda: store.merge([WINNER])]
    for use in (
        *uses,
        lambda: store.save_winner(WINNER),
        lambda: store.save_trial(KEY, "s", TRIAL),
    ):
        with pytest.raises(StoreError, match=message):
            use()
    assert store.path.read_bytes() == before


def test_an_export_is_sorted_and_has_a_line_for_each_step(tmp_path):
    other = replace(WINNER, key=KEY._replace(shapes=((16, 4), ())), steps=())
    text = store_export.dumps([other, WINNER])
    assert text == store_export.dumps([WINNER, other])
    assert '        ["merge", {"stage": 1}]' in text.splitlines()
    (file := tmp_path / "tuned.json").write_text(text)
    assert store_export.read(file) == (WINNER, other)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_may_be_saved_again_on_windows(tmp_path, encoding):
    (file := tmp_path / "t.json").write_text(store_export.dumps([WINNER]), encoding, newline="\r\n")
    assert store_export.read(file) == (WINNER,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=2), "newer fuser-dsl"),
        (lambda data: data.pop("format"), "not a file that `fuser-dsl cache export` wrote"),
        (lambda data: data["winners"].append(3), "Entry 2 .* not an object"),
        (lambda data: data["winners"][0].pop("steps"), "Entry 1 .* 'steps' is missing"),
        (lambda data: data["winners"][0].update(seconds=0), "'seconds' is malformed"),
        (lambda data: data["winners"][0].update(shapes=[["8"]]), "'shapes' is malformed"),
    ],
)
def test_a_bad_export_is_refused_by_cause(tmp_path, change, message):
    change(data := json.loads(store_export.dumps([WINNER])))
    (file := tmp_path / "tuned.json").write_text(json.dumps(data))
    with pytest.raises(StoreError, match=message):
        store_export.read(file)
