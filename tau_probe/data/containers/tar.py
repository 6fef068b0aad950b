"""Images in a tar file, plain or in WebDataset's layout."""

import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO, Self

from tau_probe.core.errors import ImageError
from tau_probe.data.items import Item, size_error
from tau_probe.data.remote import open_file
from .base import NOT_IN_ARCHIVE, Container, damage_message
from .members import Member, samples, stem

MASK = "mask or other part of a sample"
_MASK_FIELD = re.compile(r"seg|mask|label|depth|annot|target|\bgt\b|semantic|instance", re.I)
_PNG_COLOUR_TYPE = slice(25, 26)  # its place in a PNG file's header
_PNG_GREY_OR_PALETTE = (b"\0", b"\3")
_STREAM_BUFFER_BYTES = 1 << 16  # a round number, not tuned


class TarContainer(Container):
    """The index holds the offset of each image's header."""

    stream_seeks = False

    def _stream(self, file: IO[bytes], passed_over: Counter[str], labelled: bool) -> Iterator[Item]:
        with tarfile.open(
            fileobj=file, mode="r|*", bufsize=_STREAM_BUFFER_BYTES, tarinfo=_StrictHeader
        ) as tar:
            for image in _images(tar, passed_over, load=True):
                yield image.as_item(self.archive)

    def _build_index(self, file: IO[bytes]) -> bool:
        names: list[str] = []
        self._offsets: dict[str, int] = {}
        try:
            with _open_uncompressed(file) as tar:
                for image in _images(tar, Counter(), load=False):
                    names.append(image.name)
                    self._offsets.setdefault(image.name, image.position)
        except tarfile.ReadError as error:
            if not names:  # It is compressed, whatever its name says, or it is no tar file.
                return False
            self.damage = damage_message(error)
        self.members = names
        return True

    def _read(self, member: str) -> bytes:
        if member not in self._offsets:
            raise ImageError(self.damage or NOT_IN_ARCHIVE)
        with open_file(self.archive) as file:
            file.seek(self._offsets[member])
            with _open_uncompressed(file) as tar:
                header = tar.next()
                if header is None or header.name != member:
                    raise ImageError("cannot read the archive: it changed while it was read")
                if problem := size_error(header.size):
                    raise ImageError(problem)
                return _content(tar, header)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end. Here only a block of zeros is."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"it is cut off or damaged ({error})") from error


def _open_uncompressed(file: IO[bytes]) -> tarfile.TarFile:
    """tarfile starts at the file's current position, and seeks past the members' content."""
    return tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictHeader)


def _images(tar: tarfile.TarFile, passed_over: Counter[str], *, load: bool) -> Iterator[Member]:
    for sample in samples(_members(tar), _webdataset_key, passed_over, load=load):
        images = _without_masks(sample)
        if len(images) < len(sample):
            passed_over[MASK] += len(sample) - len(images)
        yield from images


def _members(tar: tarfile.TarFile) -> Iterator[Member]:
    while (header := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]  # It would grow with the archive.
        if header.isfile():
            yield Member(header.name, header.size, header.offset, partial(_content, tar, header))


def _content(tar: tarfile.TarFile, header: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(header)
    return file.read() if file else b""


def _webdataset_key(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _without_masks(sample: list[Member]) -> list[Member]:
    """Drop `x.seg.png` or a grey `x.png` beside `x.jpg`. Numbered ones, as `x.1.jpg`, are kept."""
    if len(sample) < 2:
        return sample
    # WebDataset's field is what lies between the key and the extension: `seg` in `x.seg.png`.
    fields = [stem(posixpath.basename(image.name)).partition(".")[2] for image in sample]
    without_field = fields.count("")
    kept = []
    for image, field in zip(sample, fields, strict=True):
        if field:
            is_named_beside_image = without_field > 0 and field[0].isalpha()
            is_mask = is_named_beside_image or _MASK_FIELD.search(field) is not None
        else:
            is_mask = without_field > 1 and _is_single_channel_png(image)
        if not is_mask:
            kept.append(image)
    return kept or sample


def _is_single_channel_png(image: Member) -> bool:
    if not image.name.lower().endswith(".png"):
        return False
    if image.content is None and not image.error:  # An index is being built, so the tar can seek.
        image.load()
    return (image.content or b"")[_PNG_COLOUR_TYPE] in _PNG_GREY_OR_PALETTE
