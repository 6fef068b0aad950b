"""The files whose pages, frames or boxes are being read, so that each is opened once."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tau_probe.core.image_ref import ImageRef

_MAX_BYTES = 256 << 20
_MIN_FILES = 2  # whatever their size, as the threads pass from one to the next

Opened = TypeVar("Opened")


class OpenFiles(Generic[Opened]):
    """Holds the `limit` most recently used, or fewer if their `size` in bytes is large."""

    def __init__(self, limit: int, size: Callable[[Opened], int]) -> None:
        self._limit, self._size = limit, size
        self._held: OrderedDict[Hashable, Opened] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable | None, open_it: Callable[[], Opened]) -> Opened:
        """With no key, nothing is held."""
        if key is None:
            return open_it()
        with self._lock:  # Otherwise the threads that want one file would each read it.
            if key not in self._held:
                self._held[key] = open_it()
                while len(self._held) > _MIN_FILES and (
                    len(self._held) > self._limit
                    or sum(map(self._size, self._held.values())) > _MAX_BYTES
                ):
                    self._held.popitem(last=False)
            self._held.move_to_end(key)
            return self._held[key]


def key_of(ref: ImageRef, content: object = None) -> Hashable | None:
    """It changes when a local file does. A remote file has none, unless it has been read."""
    if isinstance(content, bytes):  # An open file holds its bytes, so no other has their id.
        return id(content), ref.frame
    try:
        status = os.stat(ref.file)
    except (OSError, ValueError):
        return None
    return ref.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
