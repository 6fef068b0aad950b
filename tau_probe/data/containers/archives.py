"""Images inside tar (WebDataset), zip and Parquet files, read in place and never unpacked."""

import posixpath
import re
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import IO, Self

from tau_probe.core.errors import brief
from tau_probe.data.folders import reason_to_pass_over
from tau_probe.data.items import Item, join_member, size_error, split_member
from tau_probe.data.remote import RETRY_WAITS, open_file, reason, worth_retrying
from .hub import LabelError, parquet_items

ANNEX = "mask or other part of a sample"
_MAX_LABEL_BYTES = 1024
_MAX_MEMBERS_A_SAMPLE = 64  # `cat.1.jpg` to `cat.9999.jpg` share a key, and are not one sample.
_MASK_FIELD = re.compile(r"seg|mask|label|depth|annot|target|\bgt\b|semantic|instance", re.I)
_PNG_GREY_OR_PALETTE = (b"\0", b"\3")

Member = tuple[str, int, Callable[[], bytes]]  # name, size, and how to read it


def read_archive(path: str, passed_over: Counter[str], *, labelled: bool = False) -> Iterator[Item]:
    """Yield each image with its bytes. Damage ends the archive with one error item."""
    waits, done = iter(RETRY_WAITS), 0
    while True:
        counts = Counter[str]()
        try:
            for item in islice(_read_once(path, counts, labelled), done, None):
                done += 1
                yield item
        except LabelError:
            raise
        except Exception as error:  # tarfile, zipfile, zlib, pyarrow and fsspec share no type.
            if worth_retrying(error, waits):
                continue
            yield Item(path, error=f"cannot read the archive to its end: {reason(error)}")
        passed_over.update(counts)
        return


def _read_once(path: str, passed_over: Counter[str], labelled: bool) -> Iterator[Item]:
    with open_file(path) as file:
        if path.lower().endswith(".parquet"):
            yield from parquet_items(path, file, passed_over, labelled=labelled)
        elif path.lower().endswith(".zip"):
            for sample in _samples(path, _zip_members(file), _stem, passed_over):
                yield from sample
        else:
            for sample in _samples(path, _tar_members(file), _webdataset_key, passed_over):
                images = _without_annexes(sample)
                passed_over.update([ANNEX] * (len(sample) - len(images)))
                yield from images


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end. Only a block of zeros is."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"it is cut off or damaged ({error})") from error


def _tar_members(file: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r|*", bufsize=1 << 16, tarinfo=_Header) as tar:
        while (member := tar.next()) is not None:
            tar.members.clear()  # type: ignore[attr-defined]  # It would grow with the shard.
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, member.size, content.read


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, member.file_size, partial(archive.read, member)


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _webdataset_key(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _samples(
    path: str, members: Iterator[Member], key: Callable[[str], str], passed_over: Counter[str]
) -> Iterator[list[Item]]:
    """A sample is the neighbours that share a key. `.cls` holds its label."""
    images: list[Item] = []
    labels: dict[str, str] = {}

    def finished() -> list[Item]:
        sample = []
        for item in images:
            name = split_member(item.path)[1]
            label = labels.get(_stem(name)) or labels.get(key(name)) or item.label
            sample.append(replace(item, label=label))
        images.clear()
        labels.clear()
        return sample

    try:
        for _, neighbours in groupby(members, key=lambda member: key(member[0])):
            yield finished()
            previous = ""
            for name, size, read in neighbours:
                if len(images) >= _MAX_MEMBERS_A_SAMPLE and _stem(name) != previous:
                    yield finished()
                previous = _stem(name)
                if name.endswith(".cls") and size <= _MAX_LABEL_BYTES:
                    labels[_stem(name)] = read().decode(errors="replace").strip()
                elif why := reason_to_pass_over(name):
                    passed_over[why] += 1
                else:
                    images.append(_member_item(path, name, size, read))
    except tarfile.ReadError:
        yield finished()
        raise
    yield finished()


def _member_item(path: str, name: str, size: int, read: Callable[[], bytes]) -> Item:
    folder = posixpath.basename(posixpath.dirname(name)).removeprefix(".") or None
    item = Item(join_member(path, name), folder, error=size_error(size))
    try:
        return item if item.error else replace(item, content=read())
    except (zipfile.BadZipFile, RuntimeError) as error:
        return replace(item, error=brief(error))


def _without_annexes(sample: list[Item]) -> list[Item]:
    """Drop `x.seg.png` beside `x.jpg`. Numbered members, as in `x.1.jpg`, are images."""
    if len(sample) < 2:
        return sample
    names = [posixpath.basename(split_member(item.path)[1]) for item in sample]
    fields = [_stem(name).partition(".")[2] for name in names]

    def is_annex(item: Item, name: str, field: str) -> bool:
        if field:
            return bool(_MASK_FIELD.search(field)) or ("" in fields and field[0].isalpha())
        flat = isinstance(item.content, bytes) and item.content[25:26] in _PNG_GREY_OR_PALETTE
        return flat and name.lower().endswith(".png") and fields.count("") > 1

    kept = [each[0] for each in zip(sample, names, fields, strict=True) if not is_annex(*each)]
    return kept or sample
