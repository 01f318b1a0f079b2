"""The SQLite file of tuning results.

Each operation is one transaction on a connection of its own, so threads and processes may share
a store, and one that is killed loses nothing that it had saved.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fuser_dsl.settings import cache_dir
from fuser_dsl.store.records import Key, StoreError, Trial, Winner

APPLICATION_ID = 0x46555345  # "FUSE"
LOCK_SECONDS = 60
HISTORY = 20_000  # trials; reading more would eat into a search's budget

# Entry n takes a store from version n to version n + 1. Released entries never change.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE winners (
            math TEXT NOT NULL, hardware TEXT NOT NULL, layout TEXT NOT NULL,
            shapes TEXT NOT NULL, space TEXT NOT NULL,
            record TEXT NOT NULL,
            PRIMARY KEY (math, hardware, layout, shapes, space))""",
        """CREATE TABLE trials (
            id INTEGER PRIMARY KEY,
            math TEXT NOT NULL, hardware TEXT NOT NULL, layout TEXT NOT NULL,
            shapes TEXT NOT NULL, space TEXT NOT NULL,
            params TEXT NOT NULL, seconds REAL, failure TEXT, features TEXT NOT NULL,
            UNIQUE (hardware, math, layout, shapes, space, params),
            CHECK ((seconds IS NULL) != (failure IS NULL)))""",
    ),
)

_SEARCH = "math, hardware, layout, shapes, space"
_TRIAL = "params, seconds, failure, features"


@dataclass(frozen=True)
class Store:
    """Reading never creates or changes the file. Any fault raises `StoreError`."""

    path: Path

    @staticmethod
    def current() -> Store:
        return Store(cache_dir() / "tuning.sqlite")

    def winners(self, math: str | None = None) -> list[Winner]:
        """All of them, or those of one `Math.digest`."""
        return self._winners(*(("", ()) if math is None else ("WHERE math = ?", (math,))))

    def twins(self, concrete: str) -> list[Winner]:
        """Those whose concrete digest begins so."""
        return self._winners("WHERE instr(record, ?)", (f'"{concrete}:',))

    def _winners(self, where: str, values: tuple[str, ...]) -> list[Winner]:
        with self._reported():
            rows = self._select(f"SELECT record FROM winners {where} ORDER BY {_SEARCH}", values)
            return [Winner.from_json(json.loads(record)) for (record,) in rows]

    def trials(self, key: Key, space: str) -> list[Trial]:
        """Those of one search, oldest first."""
        query = f"SELECT {_TRIAL} FROM trials WHERE ({_SEARCH}) = (?, ?, ?, ?, ?) ORDER BY id"
        with self._reported():
            return [_trial(*row) for row in self._select(query, _columns(key, space))]

    def history(self, hardware: str) -> dict[tuple[Key, str], list[Trial]]:
        """The newest trials that were timed on `hardware`, by key and space."""
        query = (
            f"SELECT math, layout, shapes, space, {_TRIAL} FROM trials "
            f"WHERE hardware = ? AND seconds IS NOT NULL ORDER BY id DESC LIMIT {HISTORY}"
        )
        searches: dict[tuple[Key, str], list[Trial]] = {}
        with self._reported():
            for math, layout, shapes, space, *trial in self._select(query, (hardware,)):
                key = Key(math, hardware, layout, tuple(map(tuple, json.loads(shapes))))
                searches.setdefault((key, space), []).append(_trial(*trial))
        return searches

    def trial_count(self) -> int:
        with self._reported():
            return sum(count for (count,) in self._select("SELECT count(*) FROM trials", ()))

    def check(self) -> None:
        """Reads every page, so that damage is found before anything is written over it."""
        with self._reported():
            for (verdict,) in self._select("PRAGMA quick_check(1)", ()):
                if verdict != "ok":
                    raise sqlite3.DatabaseError(" ".join(verdict.split()))

    def save_trial(self, key: Key, space: str, trial: Trial) -> None:
        """It replaces any earlier trial of the same params."""
        params = json.dumps(dict(trial.params), sort_keys=True)
        values = (params, trial.seconds, trial.failure, json.dumps(dict(trial.features)))
        with self._writing() as db:
            db.execute(
                f"REPLACE INTO trials ({_SEARCH}, {_TRIAL}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*_columns(key, space), *values),
            )

    def save_winner(self, winner: Winner) -> None:
        with self._writing() as db:
            _put(db, winner)

    def merge(self, winners: Iterable[Winner]) -> int:
        """Adds those that are new, or better than the store's own, and counts them."""
        query = f"SELECT record FROM winners WHERE ({_SEARCH}) = (?, ?, ?, ?, ?)"
        self.check()
        added = 0
        with self._writing() as db:
            for new in winners:
                row = db.execute(query, _columns(new.key, new.space)).fetchone()
                old = row and Winner.from_json(json.loads(row[0]))
                if not old or (new.finished, -new.seconds) > (old.finished, -old.seconds):
                    _put(db, new)
                    added += 1
        return added

    def clear(self) -> None:
        if self.path.exists():
            self.check()
            with self._writing() as db:
                db.execute("DELETE FROM winners")
                db.execute("DELETE FROM trials")

    def _select(self, query: str, values: tuple[str, ...]) -> list[sqlite3.Row]:
        if not self.path.exists():
            return []
        # "rw" creates nothing, and lets SQLite roll back what a killed writer left half done.
        with self._connect("rw") as db:
            if self._version(db) == len(MIGRATIONS):
                return db.execute(query, values).fetchall()
            with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
                db.backup(copy)
                self._migrate(copy)
                return copy.execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._reported():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._connect("rwc") as db:
                db.execute("BEGIN IMMEDIATE")
                self._migrate(db)
                yield db
                db.execute("COMMIT")

    def _connect(self, mode: str) -> closing[sqlite3.Connection]:
        uri = f"{self.path.absolute().as_uri()}?mode={mode}"
        return closing(sqlite3.connect(uri, uri=True, timeout=LOCK_SECONDS, isolation_level=None))

    def _version(self, db: sqlite3.Connection) -> int:
        version, owner, tables = db.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if tables and owner != APPLICATION_ID:
            raise StoreError(f"{self.path} is another program's database. Move it away.")
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self.path} was written by a newer fuser-dsl (schema version {version}; this one "
                f"knows up to {len(MIGRATIONS)}). Upgrade, or set FUSER_DSL_CACHE to another place."
            )
        return int(version)

    def _migrate(self, db: sqlite3.Connection) -> None:
        for version in range(self._version(db), len(MIGRATIONS)):
            for statement in MIGRATIONS[version]:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {version + 1}")

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreError(f"The tuning store {self.path} cannot be used: {error}.") from error
        except (sqlite3.DatabaseError, ValueError) as error:
            raise StoreError(
                f"The tuning store {self.path} is damaged ({error}), and was left as it is. "
                "Restore it, or move it away to start afresh."
            ) from error


def _columns(key: Key, space: str) -> tuple[str, ...]:
    return key.math, key.hardware, key.layout, json.dumps(key.shapes), space


def _put(db: sqlite3.Connection, winner: Winner) -> None:
    values = (*_columns(winner.key, winner.space), json.dumps(winner.to_json()))
    db.execute(f"REPLACE INTO winners ({_SEARCH}, record) VALUES (?, ?, ?, ?, ?, ?)", values)


def _trial(params: str, seconds: float | None, failure: str | None, features: str) -> Trial:
    return Trial(json.loads(params), seconds, failure, json.loads(features))
