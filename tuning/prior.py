"""The searches that ship with the tuner, so that a first search does not start from nothing.

`tools/prior.py` makes the file. It holds trials rather than trees, so that any XGBoost can learn
from it, together with the user's own.
"""

from __future__ import annotations

import gzip
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fuser_dsl import FuserError
from fuser_dsl.store.records import Trial

from .features import is_of_params, param_features

FILE = Path(__file__).with_name("prior.json.gz")
FORMAT, VERSION = "fuser-dsl prior", 1
_SAME_CHIP = {"NVIDIA H200": "NVIDIA H100 80GB HBM3"}  # with faster memory


class Past(NamedTuple):
    """One search. Its first trial is the heuristic's, and all have a time."""

    hardware: str
    scheduler: str
    label: str  # the workload, its shape and its dtype
    trials: Sequence[Trial]


def relevant(hardware: str, scheduler: str) -> list[Past]:
    """Those on this model of GPU, or on CPUs with this instruction set, if one had this scheduler.

    What was learned elsewhere might mislead, so other searches go without.
    """
    alike = [entry for entry in _entries(FILE) if family(entry["hardware"]) == family(hardware)]
    return list(map(_past, alike)) if any(x["scheduler"] == scheduler for x in alike) else []


def family(hardware: str) -> str:
    return _SAME_CHIP.get(hardware) or hardware.partition(", threads=")[0]


def read(file: Path) -> list[Past]:
    return list(map(_past, _entries(file)))


def write(file: Path, searches: Sequence[Past]) -> None:
    data = {"format": FORMAT, "version": VERSION, "searches": list(map(_entry, searches))}
    file.write_bytes(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), mtime=0))
    _entries.cache_clear()


@cache
def _entries(file: Path) -> list[dict[str, Any]]:
    try:
        data = json.loads(gzip.decompress(file.read_bytes()))
    except (OSError, EOFError, ValueError) as error:
        raise FuserError(f"Cannot read {file} ({error}). Install fuser-dsl again.") from error
    match data:
        case {"format": name, "version": version, "searches": list(searches)}:
            if (name, version) == (FORMAT, VERSION):
                return searches
    raise FuserError(f"{file} is not a prior of version {VERSION}. Install fuser-dsl again.")


def _entry(past: Past) -> dict[str, Any]:
    """By columns, which compress well. The features of params are made again on reading."""
    trials = past.trials
    counts = sorted({name for t in trials for name in t.features if not is_of_params(name)})
    return past._asdict() | {
        "trials": [float(f"{trial.seconds:.4g}") for trial in trials],
        "params": {name: [t.params[name] for t in trials] for name in trials[0].params},
        "counts": {x: [float(f"{t.features.get(x, 0):.3g}") for t in trials] for x in counts},
    }


def _past(entry: dict[str, Any]) -> Past:
    def row(columns: str, number: int) -> dict[str, Any]:
        return {name: column[number] for name, column in entry[columns].items()}

    trials, first = [], row("params", 0)
    for number, seconds in enumerate(entry["trials"]):
        params = row("params", number)
        features = row("counts", number) | param_features(params, first)
        trials.append(Trial(params, seconds, None, features))
    return Past(entry["hardware"], entry["scheduler"], entry["label"], trials)
