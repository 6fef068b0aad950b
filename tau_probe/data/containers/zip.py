"""Images in a zip file."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO

from tau_probe.core.errors import ImageError
from tau_probe.data.items import Item, size_error
from tau_probe.data.remote import open_file
from .base import NOT_IN_ARCHIVE, Container
from .members import Member, samples, stem


class ZipContainer(Container):
    """The index is the zip file's own directory."""

    def _stream(self, file: IO[bytes], passed_over: Counter[str], labelled: bool) -> Iterator[Item]:
        with zipfile.ZipFile(file) as archive:
            for image in _images(archive, passed_over, load=True):
                yield image.as_item(self.archive)

    def _build_index(self, file: IO[bytes]) -> bool:
        self._directory = zipfile.ZipFile(file)
        self._entries: dict[str, zipfile.ZipInfo] = {}
        names = []
        for image in _images(self._directory, Counter(), load=False):
            names.append(image.name)
            self._entries.setdefault(image.name, image.position)
        self.members = names
        return True

    def _read(self, member: str) -> bytes:
        entry = self._entries.get(member)
        if entry is None:
            raise ImageError(NOT_IN_ARCHIVE)
        if problem := size_error(entry.file_size):
            raise ImageError(problem)
        # The directory is kept and the file is not: an open file would be locked on Windows, and
        # would share its position with forked processes.
        with self._lock, open_file(self.archive) as file:
            self._directory.fp = file
            try:
                return self._directory.read(entry)
            except RuntimeError as error:  # a password, or an unknown kind of compression
                raise ImageError(
                    "the member is encrypted, or its compression is unknown"
                ) from error


def _images(archive: zipfile.ZipFile, passed_over: Counter[str], *, load: bool) -> Iterator[Member]:
    members = (
        Member(entry.filename, entry.file_size, entry, partial(archive.read, entry))
        for entry in archive.infolist()
        if not entry.is_dir()
    )
    for sample in samples(members, stem, passed_over, load=load):
        yield from sample
