"""The feature cache: one SQLite file for each backbone and precision.

SQLite gives what a shared cache needs: atomic commits that survive a kill, writers in several
processes, and indexed look-ups among millions of rows. A faulty cache never fails a run.
"""

import hashlib
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tau_probe.core.errors import TauProbeError, brief, warn

_PREFIX = "features-v2-"
_ANY_VERSION = "features-v[0-9]-*.sqlite"
_WAIT_SECONDS = 60
_KEYS_A_QUERY = 900
_SCHEMA = """
    PRAGMA page_size = 32768;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS about (description TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB);
"""
_OPEN_ATTEMPTS = 20


def entry_key(content_hash: str, view: str, output: str) -> bytes:
    return hashlib.sha256(f"{content_hash}/{view}/{output}".encode()).digest()[:16]


class FeatureCache:
    """float32 vectors by key. Safe to share between threads."""

    def __init__(self, folder: Path, namespace: str, description: str) -> None:
        self.path = (
            folder / f"{_PREFIX}{hashlib.sha256(namespace.encode()).hexdigest()[:24]}.sqlite"
        )
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._writable = True
        self._fault: str | None = None
        with self._guarded():
            folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, _WAIT_SECONDS, check_same_thread=False)
            self._prepare(self._database, description)

    def get(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        rows = []
        with self._guarded():
            for start in range(0, len(keys) if self._database else 0, _KEYS_A_QUERY):
                assert self._database is not None
                part = keys[start : start + _KEYS_A_QUERY]
                query = f"SELECT * FROM entries WHERE key IN ({','.join('?' * len(part))})"
                rows += self._database.execute(query, part).fetchall()
        return {
            key: np.frombuffer(value, np.float32)
            for key, checksum, value in rows
            if isinstance(key, bytes) and isinstance(value, bytes)
            if zlib.crc32(key + value) == checksum
        }

    def put(self, entries: Mapping[bytes, np.ndarray]) -> None:
        stored = ((key, value.tobytes()) for key, value in entries.items())
        rows = [(key, zlib.crc32(key + value), value) for key, value in stored]
        with self._guarded():
            if self._database and self._writable:
                with self._database:
                    self._database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        with self._guarded():
            if self._database:
                self._database.close()
            self._database = None
        if self._fault:
            warn(self._fault)

    @staticmethod
    def _prepare(database: sqlite3.Connection, description: str) -> None:
        for attempt in range(_OPEN_ATTEMPTS, 0, -1):
            try:
                database.executescript(_SCHEMA)
                break
            except sqlite3.OperationalError as error:
                # When two runs create the file at once, SQLite refuses one instead of waiting.
                if error.sqlite_errorname != "SQLITE_BUSY" or attempt == 1:
                    raise
                threading.Event().wait(0.05)
        with database:
            database.execute("INSERT OR IGNORE INTO about VALUES (?)", [description])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, OSError) as error:
                self._writable = False
                damaged = type(error) is sqlite3.DatabaseError
                if damaged and self._database:
                    self._database.close()
                    self._database = None
                    with suppress(OSError):
                        _delete(self.path)
                outcome = "was damaged and is discarded" if damaged else "cannot be written"
                self._fault = self._fault or (
                    f"The feature cache in {self.path.parent} {outcome} ({brief(error)}). "
                    "The results are not affected."
                )


@dataclass(frozen=True)
class CacheFile:
    description: str
    entries: int
    size: int


def describe(folder: Path) -> list[CacheFile]:
    found = []
    for path in sorted(folder.glob(_ANY_VERSION)):
        try:
            with closing(sqlite3.connect(path, _WAIT_SECONDS)) as database:
                query = "SELECT max(description), (SELECT count(*) FROM entries) FROM about"
                description, entries = database.execute(query).fetchone()
        except sqlite3.Error:
            description, entries = "(damaged)", 0
        size = sum(part.stat().st_size for part in folder.glob(f"{path.name}*"))
        found.append(CacheFile(str(description), entries, size))
    return found


def clear(folder: Path) -> None:
    """Delete our own files only: the folder may be one that the user keeps other things in."""
    try:
        for path in folder.glob(_ANY_VERSION):
            _delete(path)
    except OSError as error:
        raise TauProbeError(f"Cannot clear {folder}: {brief(error)}.") from error


def _delete(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
