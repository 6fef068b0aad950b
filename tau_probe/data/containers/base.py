"""What tar, zip and Parquet files have in common. They are read in place, and never unpacked."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import ImageRef
from tau_probe.data.hub_columns import LabelError
from tau_probe.data.items import Item
from tau_probe.data.remote import RETRY_WAITS, open_file, reason, wait_to_retry, with_retries

NOT_IN_ARCHIVE = "not in the archive"


class Container(ABC):
    """One archive. `stream` reads all its images in one pass, and `read` any one of them.

    `list` and `read` use an index, which is built on first use. A container that cannot seek, such
    as a compressed tar or any remote archive, has none, and they stream it from its start instead.
    Several threads may share a container.
    """

    stream_seeks = True  # whether `_stream` needs a file that can seek

    def __init__(self, archive: ImageRef) -> None:
        self.archive = archive
        # Set with the index: the name or row number of each image, in order.
        self.members: Sequence[str | int] = ()
        self.damage = ""  # why the index ends before the archive does
        self._can_seek: bool | None = None
        self._lock = threading.Lock()

    def stream(self, passed_over: Counter[str], *, labelled: bool = False) -> Iterator[Item]:
        """Yield each image with its bytes. Damage ends the stream with one error item.

        A failed read starts again, and gives up only after attempts that reach no further image.
        """
        waits, yielded = iter(RETRY_WAITS), 0
        while True:
            counts = Counter[str]()
            try:
                with open_file(self.archive, seeks=self.stream_seeks) as file:
                    for item in islice(self._stream(file, counts, labelled), yielded, None):
                        waits, yielded = iter(RETRY_WAITS), yielded + 1
                        yield item
            except LabelError:
                raise
            except Exception as error:  # tarfile, zipfile, zlib, pyarrow and fsspec share no type.
                if wait_to_retry(error, waits):
                    continue
                yield Item.at(self.archive, error=damage_message(error))
            passed_over.update(counts)
            return

    def can_seek(self) -> bool:
        """Whether there is an index. The first call builds it."""
        if self.archive.is_remote:
            return False
        with self._lock:
            if self._can_seek is None:
                try:
                    with open_file(self.archive) as file:
                        self._can_seek = self._build_index(file)
                except Exception:  # `stream` retries, or reports what is wrong with the file.
                    return False
            return self._can_seek

    def list(self) -> Sequence[ImageRef]:
        """The images, in the order that `stream` gives them."""
        if self.can_seek():
            return [self.archive.of_member(str(member)) for member in self.members]
        refs = (item.ref for item in self.stream(Counter()))
        return [ref for ref in refs if ref.member]

    def read(self, ref: ImageRef) -> bytes:
        """The bytes of `ref.member`. If it cannot be read, that is an ImageError."""
        if self.can_seek():
            return with_retries(lambda: self._read(ref.member), "cannot read the archive")
        found = Cursor(self).find([ref.member])[ref.member]
        if not isinstance(found.content, bytes):
            raise ImageError(found.error)
        return found.content

    @abstractmethod
    def _stream(self, file: IO[bytes], passed_over: Counter[str], labelled: bool) -> Iterator[Item]:
        """One attempt at `stream`."""

    @abstractmethod
    def _build_index(self, file: IO[bytes]) -> bool:
        """Set `members` and whatever `_read` needs. Return False if the file cannot be indexed."""

    @abstractmethod
    def _read(self, member: str) -> bytes:
        """Read one member through the index."""


class Cursor:
    """Finds members by streaming, and stays where it stopped.

    Members that are asked for in the archive's own order therefore take one pass in all.
    """

    def __init__(self, container: Container) -> None:
        self.container = container
        self._remaining: Iterator[Item] = iter(())

    def find(self, members: Iterable[str]) -> dict[str, Item]:
        """An item for each member, with its content or an error."""
        wanted = {str(self.container.archive.of_member(member)): member for member in members}
        found: dict[str, Item] = {}
        why_missing = self._advance(wanted, found)
        if wanted:  # The rest may lie behind the cursor.
            self._remaining = self.container.stream(Counter())
            why_missing = self._advance(wanted, found)
        return found | {member: Item(path, error=why_missing) for path, member in wanted.items()}

    def _advance(self, wanted: dict[str, str], found: dict[str, Item]) -> str:
        """Move entries from `wanted` to `found`, and return why any are left."""
        for item in self._remaining:
            if item.path == self.container.archive.file:
                return item.error
            if item.path in wanted:
                found[wanted.pop(item.path)] = item
                if not wanted:
                    break
        return NOT_IN_ARCHIVE


def damage_message(error: Exception) -> str:
    return f"cannot read the archive to its end: {reason(error)}"
