"""The probe that a folder holds, loaded again whenever the folder changes."""

import gc
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.probe.probe import Probe
from .served_probe import ServedProbe, fingerprint_of
from .settings import ServiceSettings

POLL_SECONDS = 0.5  # Polling works on network disks and through swapped links; file events do not.
_RETRY_SECONDS = 60  # A load can also fail for a passing reason, such as a lack of memory.

log = logging.getLogger("tau_probe.serve")


class WatchedProbe:
    """The first load is done at once, and raises its errors.

    Attributes:
        current: The one to score with. It is replaced only by one that is warm.
        swaps: How often it has been replaced.
        problem: Why the folder's probe is not the current one, or empty.
    """

    def __init__(
        self, folder: Path, load: Callable[[Path], Probe], settings: ServiceSettings
    ) -> None:
        self._folder, self._load, self._settings = folder, load, settings
        self._stamp, self._tried_at = _stamp(folder), time.monotonic()
        self.current = ServedProbe(load(folder), folder, settings, None)
        self.swaps, self.problem = 0, ""
        self._retired: weakref.ref[ServedProbe] | None = None  # one whose backbone was replaced
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    def watch(self) -> None:
        """Start watching, unless it is already. A forked worker lacks its parent's thread."""
        if self._thread is None or not self._thread.is_alive():
            self._stopped = threading.Event()
            self._thread = threading.Thread(target=self._poll, name="tau-probe-watch", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """It waits for a load in progress, as Python aborts if it exits during one."""
        self._stopped.set()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()

    def _poll(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            stamp = _stamp(self._folder)  # before the load, so that a change during it is seen
            is_retry = self.problem and time.monotonic() - self._tried_at > _RETRY_SECONDS
            if stamp != self._stamp or is_retry:
                self._reload()
                self._stamp, self._tried_at = stamp, time.monotonic()
            if self._retired is not None and self._retired() is None:  # Its last batch is done.
                self._retired = None
                gc.collect()  # An encoder is in a cycle, and could hold its weights for days.

    def _reload(self) -> None:
        try:
            probe = self._load(self._folder)
            if fingerprint_of(probe) != self.current.fingerprint:
                earlier = self.current
                self.current = ServedProbe(probe, self._folder, self._settings, earlier)
                if earlier.encoder is not self.current.encoder:
                    self._retired = weakref.ref(earlier)
                self.swaps += 1
                log.info("Swapped to probe %s.", self.current.fingerprint)
            elif self.problem:
                log.info("The folder holds probe %s again.", self.current.fingerprint)
            self.problem = ""
        except Exception as error:  # Whatever is wrong with the new one, the old one still works.
            problem = str(error) if isinstance(error, TauProbeError) else brief(error)
            if problem != self.problem:
                log.warning("Probe %s stays. %s", self.current.fingerprint, problem)
            self.problem = problem


def _stamp(folder: Path) -> set[tuple[object, ...]]:
    """It covers every file, since a probe is mended by restoring whichever was damaged."""
    stamp: set[tuple[object, ...]] = set()
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names if not name.startswith(".")):
            with suppress(OSError):  # A save has just removed it.
                found = os.stat(path)
                stamp.add((path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return stamp
