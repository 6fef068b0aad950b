"""Files that hold several images: multi-page TIFF, multi-frame DICOM and animations."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import SEPARATOR, ImageRef, is_archive
from .decode.images import Page, Stack, count_pages
from .items import Item, size_error
from .open_files import OpenFiles, key_of
from .remote import open_file

# A file with such a name is not opened to be listed. The decoder refuses a stack that has one.
_ONE_PAGE_SUFFIXES = (".jpg", ".jpeg", ".bmp", ".heic")

_stacks = OpenFiles[tuple[Stack, str]](32, lambda opened: len(opened[0].data))


def with_pages(items: Iterable[Item]) -> Iterator[Item]:
    """Put the pages of each stack in its place. A remote file must have been read to count."""
    for item in items:
        if item.content is None and item.path.lower().endswith(_ONE_PAGE_SUFFIXES):
            yield item
        elif SEPARATOR in item.path and item.ref.region:
            yield in_its_file(item)
        else:
            yield from split(item, _count(item))


def split(item: Item, count: int) -> Iterator[Item]:
    """The pages of a file that has `count`. With only one, the file keeps its path and hash."""
    if count == 1:
        yield item
        return
    whole = item.ref
    for number in range(count):
        yield part_of(item, replace(whole, frame=number))


def part_of(whole: Item, part: ImageRef) -> Item:
    """A page or frame takes its file's label and other columns."""
    content_hash = whole.hash and part.hash_within(whole.hash)
    return replace(whole, path=str(part), hash=content_hash, group=whole.group or _group_of(part))


def in_its_file(item: Item) -> Item:
    """A page, frame or box that has no group takes its file as one."""
    return item if item.group else replace(item, group=_group_of(item.ref))


def read_page(ref: ImageRef, content: object, read: Callable[[ImageRef], bytes]) -> Page:
    """The page that `ref` names. `content` is its file's bytes, if those have been read."""
    whole = ref.without_region()

    def opened() -> tuple[Stack, str]:
        data = content if isinstance(content, bytes) else read(whole)
        return Stack(data), hashlib.sha256(data).hexdigest()

    stack, whole_hash = _stacks.get(key_of(whole, content), opened)
    return Page(stack, ref.frame or 0, whole_hash, ref.hash_within(whole_hash))


def _group_of(ref: ImageRef) -> str:
    return str(ref.without_region().absolute())


def _count(item: Item) -> int:
    """1 if it cannot be told. Reading the image will then say what is wrong."""
    if item.error or not item.path:  # With no path, pages could not be told from the next image.
        return 1
    if isinstance(item.content, bytes):
        return count_pages(io.BytesIO(item.content))
    ref = item.ref
    if not (ref.is_remote or ref.member or is_archive(ref.file)):
        with suppress(OSError, ValueError, ImageError), open_file(ref) as file:
            if not size_error(os.fstat(file.fileno()).st_size):
                return count_pages(file)
    return 1
