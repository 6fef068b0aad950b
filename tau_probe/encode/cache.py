"""The feature cache: one SQLite file for each backbone and precision.

SQLite gives what a shared cache needs: atomic commits that survive a kill, writers in several
processes, and indexed look-ups among millions of rows. A faulty cache never fails a run.
The same folder holds backbones' graphs, and one size limit covers both.
"""

import hashlib
import math
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tau_probe.core.errors import TauProbeError, brief, warn
from tau_probe.core.files import remove
from tau_probe.runtime.kept_graph import MODEL_FILE

_PREFIX = "features-v2-"
_DIGEST = "[0-9a-f]" * 24
# Any version's files, so that old ones are evicted and cleared too.
_OUR_FILES = (f"features-v[0-9]-{_DIGEST}.sqlite", f"graph-v[0-9]-{_DIGEST}")
_DEFAULT_GIGABYTES = 10
_CHECK_SIZE_EVERY = 0.01  # of the limit, in bytes written; the cache overshoots by about as much
_LOCK_TIMEOUT_SECONDS = 60  # how long to wait for another process's write
_KEYS_PER_QUERY = 900  # Older SQLite builds allow 999 parameters in a statement.
_OPEN_ATTEMPTS = 20  # with the pause below, a second in all
_OPEN_PAUSE_SECONDS = 0.05
_SCHEMA = """
    PRAGMA page_size = 32768;
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS about (description TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB);
"""


def entry_key(content_hash: str, view: str, output: str) -> bytes:
    return hashlib.sha256(f"{content_hash}/{view}/{output}".encode()).digest()[:16]


class FeatureCache:
    """float32 vectors by key. Safe to share between threads."""

    def __init__(self, folder: Path, namespace: str, description: str) -> None:
        digest = hashlib.sha256(namespace.encode()).hexdigest()
        self.path = folder / f"{_PREFIX}{digest[:24]}.sqlite"
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._writable = True
        self._fault: str | None = None  # the warning to give on closing
        self._limit = size_limit()
        self._unchecked = 0  # bytes written since the size was last looked at
        self._last_older_row = 0  # Rows up to this one were written by earlier runs.
        with self._guarded():
            folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self.path, _LOCK_TIMEOUT_SECONDS, check_same_thread=False
            )
            self._prepare(self._database, description)
            newest = self._database.execute("SELECT max(rowid) FROM entries").fetchone()
            self._last_older_row = newest[0] or 0
            mark_used(self.path)

    def get(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        """The vectors that are there. One that fails its checksum counts as missing."""
        rows = []
        with self._guarded():
            if self._database is None:
                return {}
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                part = keys[start : start + _KEYS_PER_QUERY]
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
                self._unchecked += sum(len(value) for *_, value in rows)
                if self._unchecked > self._limit * _CHECK_SIZE_EVERY:
                    self._make_room(self._database)

    def _make_room(self, database: sqlite3.Connection) -> None:
        """Evict other files, then this one's oldest entries, but none that this run wrote."""
        self._unchecked = 0
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        room = self._limit - evict(self.path, database.execute(size).fetchone()[0])
        oldest = "SELECT rowid FROM entries WHERE rowid <= ? ORDER BY rowid LIMIT 64"
        while self._writable and database.execute(size).fetchone()[0] > room:
            with database:
                query = f"DELETE FROM entries WHERE rowid IN ({oldest})"
                self._writable = database.execute(query, [self._last_older_row]).rowcount > 0
        if not self._writable:
            self._fault = (
                f"The feature cache is full, at {self._limit / 1e9:g} GB, so a rerun will embed "
                "some of these images again. TAU_PROBE_CACHE_GB sets the limit."
            )

    def close(self) -> None:
        with self._guarded():
            if self._database:
                if self._unchecked and self._writable:
                    self._make_room(self._database)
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
                time.sleep(_OPEN_PAUSE_SECONDS)
        with database:
            database.execute("INSERT OR IGNORE INTO about VALUES (?)", [description])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the lock. After a fault, stop writing, and delete the file if it is damaged."""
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
    return [_describe_one(path) for path in _contents(folder)]


def _describe_one(path: Path) -> CacheFile:
    if path.is_dir():
        has_graph = (path / MODEL_FILE).exists()
        description = "a backbone's graph" if has_graph else "a note that a backbone has no graph"
        return CacheFile(description, 0, _size(path))
    try:
        with closing(sqlite3.connect(path, _LOCK_TIMEOUT_SECONDS)) as database:
            query = "SELECT max(description), (SELECT count(*) FROM entries) FROM about"
            description, entries = database.execute(query).fetchone()
    except sqlite3.Error:
        description, entries = "(damaged)", 0
    return CacheFile(str(description), entries, _size(path))


def size_limit() -> float:
    """In bytes."""
    stated = os.environ.get("TAU_PROBE_CACHE_GB") or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if 0 <= float(stated) <= math.inf:
            return 1e9 * float(stated)
    raise TauProbeError(f"TAU_PROBE_CACHE_GB must be a number of gigabytes, not {stated!r}.")


def mark_used(path: Path) -> None:
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(path)


def evict(keep: Path, needed: int | None = None) -> int:
    """Make room for `keep` by deleting the least recently used files.

    `needed` is the bytes that `keep` takes, by default its size on disk. Returns the bytes that
    the other files still take.
    """
    others = 0
    with suppress(OSError):  # Another run may be evicting too.
        by_age = sorted(_contents(keep.parent), key=lambda path: path.stat().st_mtime)
        sizes = {path: _size(path) for path in by_age if path != keep}
        others = sum(sizes.values())
        room = size_limit() - (needed or _size(keep))
        for path, size in sizes.items():
            if others > room:
                _delete(path)
                others -= size
    return others


def clear(folder: Path) -> None:
    try:
        for path in _contents(folder):
            _delete(path)
    except OSError as error:
        raise TauProbeError(f"Cannot clear {folder}: {brief(error)}.") from error


def _contents(folder: Path) -> list[Path]:
    """Our own files only: the folder may be one that the user keeps other things in."""
    return [path for pattern in _OUR_FILES for path in sorted(folder.glob(pattern))]


def _size(path: Path) -> int:
    parts = path.rglob("*") if path.is_dir() else path.parent.glob(f"{path.name}*")
    return sum(part.stat().st_size for part in parts)


def _delete(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        remove(path.with_name(path.name + suffix))
