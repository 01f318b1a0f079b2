"""Tuning results as a JSON file: sorted, a line for each field and step, and only data."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from fuser_dsl.store.records import StoreError, Winner

FORMAT = "fuser-dsl tuning results"
VERSION = 1


def dumps(winners: Iterable[Winner]) -> str:
    def entry(winner: Winner) -> str:
        record = winner.to_json()
        steps = _block("[", map(json.dumps, record.pop("steps")), "]")
        fields = {name: json.dumps(value, sort_keys=True) for name, value in record.items()}
        return _object(fields | {"steps": steps})

    entries = map(entry, sorted(winners, key=lambda winner: (winner.key, winner.space)))
    header = {"format": json.dumps(FORMAT), "version": str(VERSION)}
    return _object(header | {"winners": _block("[", entries, "]")}) + "\n"


def read(path: Path) -> tuple[Winner, ...]:
    """The winners in an exported file, which is parsed again only when it changes."""
    try:
        status = path.stat()
        return _parse(path.absolute(), status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise StoreError(f"Cannot read tuning results from {path}: {error.strerror}.") from error


@lru_cache(maxsize=4)
def _parse(path: Path, *stamp: int) -> tuple[Winner, ...]:
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise StoreError(f"{path} is not valid JSON: {error}.") from error
    match data:
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            raise StoreError(
                f"{path} was exported by a newer fuser-dsl (version {version}; this one knows up "
                f"to {VERSION}). Upgrade to read it."
            )
        case {"format": name, "version": 1, "winners": list(entries)} if name == FORMAT:
            return tuple(_winner(entry, n, path) for n, entry in enumerate(entries, 1))
    raise StoreError(f"{path} is not a file that `fuser-dsl cache export` wrote.")


def _winner(entry: object, number: int, path: Path) -> Winner:
    try:
        return Winner.from_json(entry)
    except ValueError as error:
        raise StoreError(f"Entry {number} of {path} is damaged: {error}.") from error


def _object(fields: dict[str, str]) -> str:
    return _block("{", (f'"{name}": {fields[name]}' for name in sorted(fields)), "}")


def _block(opening: str, items: Iterable[str], closing: str) -> str:
    body = ",\n".join(items).replace("\n", "\n  ")
    return f"{opening}\n  {body}\n{closing}" if body else opening + closing
