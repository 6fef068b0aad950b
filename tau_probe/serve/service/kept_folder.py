"""The folder of flagged images and a random sample, which is the pool for the next labels."""

import logging
import os
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import BoundedSemaphore

from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import check_writable, replacing
from tau_probe.core.kept_name import FLAGGED, SAMPLED, KeptName
from tau_probe.data.fetch import content_hash
from .image_header import suffix_of
from .settings import MEGABYTE

OUTCOMES = (FLAGGED, SAMPLED, "copy", "full", "failed")
RESCAN_SECONDS = 10  # Other processes add files, and people clear them away.
_MAX_PENDING = 16  # a bound on memory, if the disk is slower than the traffic
_BLOCK_BYTES = 4096  # what even the smallest file takes on a disk

log = logging.getLogger("tau_probe.serve")


class KeptFolder:
    """It never deletes, as a label table may name any of its files. When full, it takes no more.

    Attributes:
        outcomes: What became of the images that it should have kept, counted by `OUTCOMES`.
        problem: Why the latest was not kept, or empty.
    """

    def __init__(self, folder: Path, share: float, max_megabytes: float) -> None:
        check_writable(folder, folder=True)
        self._folder, self._share, self._max_bytes = folder, share, max_megabytes * MEGABYTE
        self._writer = ThreadPoolExecutor(1, "tau-probe-keep")
        self._room = BoundedSemaphore(_MAX_PENDING)
        self._since_kept = 0
        self._hashes: set[str] = set()
        self._bytes, self._scanned_at = 0, -float("inf")
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.problem = ""

    def offer(self, content: bytes, is_flagged: bool) -> Future[None] | None:
        """Call it from one thread, for every image scored. It returns any write."""
        self._since_kept += 1
        digest = content_hash(content)
        # The sample is drawn from all images, or it would lack its share of flagged ones and
        # could not set a threshold. The hash draws it, so an image sent again has no second chance.
        is_sampled = int(digest[:8], 16) < self._share * 16**8
        if not (is_sampled or is_flagged):
            return None
        name = KeptName(SAMPLED if is_sampled else FLAGGED, digest, self._since_kept)
        self._since_kept = 0
        if not self._room.acquire(blocking=False):
            self._note("failed", f"Images arrive faster than {self._folder} can be written.")
            return None
        write = self._writer.submit(self._keep, content, name)
        write.add_done_callback(lambda _: self._room.release())
        return write

    def _keep(self, content: bytes, name: KeptName) -> None:
        if time.monotonic() - self._scanned_at > RESCAN_SECONDS:
            self._scan()
        size = max(len(content), _BLOCK_BYTES)
        if name.hash in self._hashes:
            self._note("copy", self.problem)
        elif self._bytes + size > self._max_bytes:
            limit = f"{self._max_bytes / MEGABYTE:g} MB"
            self._note("full", f"{self._folder} is at its limit of {limit}. Move its images away.")
        else:
            try:
                with replacing(self._folder / f"{name}{suffix_of(content)}") as scratch:
                    scratch.write_bytes(content)
            except (TauProbeError, OSError) as error:
                reason = getattr(error.__cause__ or error, "strerror", None) or error
                self._note("failed", f"Cannot write in {self._folder}: {reason}.")
            else:
                self._hashes.add(name.hash)
                self._bytes += size
                self._note(name.kind, "")

    def _scan(self) -> None:
        self._hashes, self._bytes = set(), 0
        for parent, _, files in os.walk(self._folder):
            for file in files:
                with suppress(OSError):  # Someone has just moved it.
                    self._bytes += max(os.path.getsize(os.path.join(parent, file)), _BLOCK_BYTES)
                if name := KeptName.of(file):
                    self._hashes.add(name.hash)
        self._scanned_at = time.monotonic()

    def _note(self, outcome: str, problem: str) -> None:
        self.outcomes[outcome] += 1
        if problem and problem != self.problem:
            log.warning("An image was not kept. %s", problem)
        self.problem = problem
