"""A run's SQLite file. One process writes it, a transaction per trial; any number may read it."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tilefarm.errors import InputError, TilefarmError

FILE = "store.sqlite"
FORMAT = 1
APPLICATION_ID = int.from_bytes(b"tfrm")

# A JSON_TEXT column is read and written as the value that its text spells.
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value JSON_TEXT NOT NULL);
CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE studies (
    key TEXT PRIMARY KEY, dispatch TEXT NOT NULL, sizes JSON_TEXT NOT NULL, target TEXT NOT NULL,
    card TEXT NOT NULL, cache TEXT NOT NULL, weight REAL NOT NULL, program TEXT NOT NULL,
    choices JSON_TEXT NOT NULL, bytes REAL NOT NULL, flops REAL NOT NULL, unit TEXT NOT NULL
);
CREATE TABLE trials (
    trial INTEGER PRIMARY KEY, study TEXT NOT NULL REFERENCES studies, config JSON_TEXT NOT NULL,
    generator TEXT NOT NULL, baseline INTEGER NOT NULL, status TEXT NOT NULL, device TEXT NOT NULL,
    time_us REAL, message TEXT NOT NULL, stopped_early INTEGER NOT NULL,
    samples_us JSON_TEXT NOT NULL, kernel TEXT, resources JSON_TEXT NOT NULL,
    finished REAL NOT NULL, UNIQUE (study, config)
);
CREATE TABLE finals (
    study TEXT PRIMARY KEY REFERENCES studies, device TEXT NOT NULL, samples_us JSON_TEXT NOT NULL,
    trial INTEGER NOT NULL, time_us REAL NOT NULL, baseline_us REAL NOT NULL, speedup REAL NOT NULL,
    speedup_low REAL NOT NULL, speedup_high REAL NOT NULL, verdict TEXT NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
sqlite3.register_converter("JSON_TEXT", json.loads)


@dataclass(frozen=True)
class Study:
    key: str  # a hash of everything that the study's times depend on
    dispatch: str
    sizes: list[str]  # Sizes at which the dispatch is launched alike share a study.
    target: str
    card: str
    cache: str
    weight: float
    program: str  # a blob
    choices: dict[str, list[Any]]
    bytes: float = 0  # that one launch must move
    flops: float = 0
    unit: str = "vector"  # which of the card's arithmetic limits applies

    @property
    def size(self) -> str:
        return "; ".join(self.sizes)


@dataclass(frozen=True)
class Trial:
    study: str
    config: dict[str, Any]  # empty for the baseline
    generator: str
    baseline: bool
    status: str
    finished: float  # Unix time
    device: str = ""
    time_us: float | None = None
    message: str = ""
    stopped_early: bool = False
    samples_us: list[float] = field(default_factory=list)
    kernel: str | None = None  # a blob
    resources: dict[str, float] = field(default_factory=dict)
    trial: int | None = None  # The store gives the number.


@dataclass(frozen=True)
class Final:
    """A study's finalists timed against its baseline, and what came of it."""

    study: str
    device: str
    samples_us: dict[str, list[float]]  # by trial; empty for one that is wrong at this size
    trial: int
    time_us: float
    baseline_us: float
    speedup: float
    speedup_low: float
    speedup_high: float
    verdict: str


Record = TypeVar("Record", Study, Trial, Final)
_TABLES = {Study: "studies", Trial: "trials", Final: "finals"}


class Store:
    def __init__(self, folder: Path, write: bool = False) -> None:
        self.folder, self._resources = folder, contextlib.ExitStack()
        path = folder / FILE
        if write:
            self._claim()
        elif not path.is_file():
            raise InputError(f"{folder} is not a run: it has no {FILE}")
        try:
            self._db = sqlite3.connect(path, timeout=60, detect_types=sqlite3.PARSE_DECLTYPES)
            self._resources.callback(self._db.close)
            self._db.row_factory = sqlite3.Row
            self._prepare(write)
        except (sqlite3.DatabaseError, InputError) as error:
            self.close()
            raise InputError(f"{path}: {error}") from None

    def _claim(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self._resources.enter_context((self.folder / "lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise TilefarmError(f"another sweep is writing to {self.folder}") from None

    def _prepare(self, write: bool) -> None:
        if write and not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.executescript(_SCHEMA)
        self._db.execute("PRAGMA synchronous = NORMAL")
        if self._db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise InputError("not a tilefarm store")
        if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise InputError(f"format {found} needs a newer tilefarm; this one reads {FORMAT}")

    def close(self) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Every write happens inside one."""
        try:
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            raise TilefarmError(f"cannot write to {self.folder / FILE}: {error}") from None

    def put(self, record: Record) -> int:
        """Add a record, and return its number. Only a candidate's trial cannot be replaced."""
        row = {
            name: json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else value
            for name, value in dataclasses.asdict(record).items()
        }
        verb = "INSERT" if isinstance(record, Trial) and not record.baseline else "REPLACE"
        columns, slots = ", ".join(row), ", ".join(f":{name}" for name in row)
        command = f"{verb} INTO {_TABLES[type(record)]} ({columns}) VALUES ({slots})"
        return self._db.execute(command, row).lastrowid or 0

    def _select(self, kind: type[Record], where: str = "1", *values: object) -> list[Record]:
        query = f"SELECT * FROM {_TABLES[kind]} WHERE {where} ORDER BY rowid"
        return [kind(**row) for row in self._db.execute(query, values)]

    def studies(self, outdated: bool = False) -> list[Study]:
        """Those of the sweep as it last ran. `outdated` adds those of its earlier forms."""
        known = {study.key: study for study in self._select(Study)}
        return (
            list(known.values()) if outdated else [known[key] for key in self.fact("studies", [])]
        )

    def trials(self, study: str | None = None) -> list[Trial]:
        return self._select(Trial, "study = ?", study) if study else self._select(Trial)

    def trial(self, number: int) -> Trial:
        found = self._select(Trial, "trial = ?", number) if abs(number) < 2**63 else []
        if not found:
            raise InputError(f"{self.folder} has no trial {number}")
        return found[0]

    def final(self, study: str) -> Final | None:
        return next(iter(self._select(Final, "study = ?", study)), None)

    def put_fact(self, name: str, value: Sequence[object] | dict[str, Any]) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def fact(self, name: str, default: Any = None) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row[0] if row else default

    def put_blob(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        self._db.execute(
            "INSERT OR IGNORE INTO blobs VALUES (?, ?)", (digest, zlib.compress(data, 3))
        )
        return digest

    def blob(self, digest: str) -> bytes:
        row = self._db.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        return zlib.decompress(row[0])
