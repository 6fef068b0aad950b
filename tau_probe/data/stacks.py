"""Files that hold several images: multi-page TIFF, multi-frame DICOM and animations."""

import hashlib
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import SEPARATOR, ImageRef, is_archive
from .decode.images import Page, Stack, count_pages
from .items import Item, size_error
from .remote import open_file

# A file with such a name is not opened to be listed. The decoder refuses a stack that has one.
_ONE_PAGE_SUFFIXES = (".jpg", ".jpeg", ".bmp", ".heic")
# Stacks are kept so that each is read and hashed once, not once a page. These bound the memory.
_MAX_STACKS_KEPT = 32
_MAX_BYTES_KEPT = 256 << 20
_MIN_STACKS_KEPT = 2  # whatever their size, as the threads pass from one to the next

_kept: OrderedDict[object, tuple[Stack, str]] = OrderedDict()
_lock = threading.Lock()


def with_pages(items: Iterable[Item]) -> Iterator[Item]:
    """Put the pages of each stack in its place. A remote file must have been read to count."""
    for item in items:
        if item.content is None and item.path.lower().endswith(_ONE_PAGE_SUFFIXES):
            yield item
        elif SEPARATOR in item.path and item.ref.region:
            yield in_its_stack(item)
        else:
            yield from split(item, _count(item))


def split(item: Item, count: int) -> Iterator[Item]:
    """The pages of a file that has `count`. With only one, the file keeps its path and hash."""
    if count == 1:
        yield item
        return
    whole, group = item.ref, item.group or _group_of(item.ref)
    for number in range(count):
        ref = replace(whole, frame=number)
        yield replace(
            item, path=str(ref), hash=item.hash and ref.hash_within(item.hash), group=group
        )


def in_its_stack(item: Item) -> Item:
    """A page that has no group takes its file as one."""
    if item.group or SEPARATOR not in item.path or item.ref.frame is None:
        return item
    return replace(item, group=_group_of(item.ref))


def read_page(ref: ImageRef, content: object, read: Callable[[ImageRef], bytes]) -> Page:
    """The page that `ref` names. `content` is its file's bytes, if those have been read."""
    whole = ref.without_region()
    # A kept stack holds its bytes, so no other object can have their id.
    key = id(content) if isinstance(content, bytes) else _stamp(whole)

    def opened() -> tuple[Stack, str]:
        data = content if isinstance(content, bytes) else read(whole)
        return Stack(data), hashlib.sha256(data).hexdigest()

    stack, whole_hash = opened() if key is None else _kept_stack(key, opened)
    return Page(stack, ref.frame or 0, ref.hash_within(whole_hash))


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


def _stamp(ref: ImageRef) -> object:
    """It changes when a local file does. A remote file has none."""
    try:
        status = os.stat(ref.file)
    except (OSError, ValueError):
        return None
    return ref.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _kept_stack(key: object, opened: Callable[[], tuple[Stack, str]]) -> tuple[Stack, str]:
    with _lock:  # Otherwise the threads that want one stack would each read it.
        if key not in _kept:
            _kept[key] = opened()
        _kept.move_to_end(key)
        while len(_kept) > _MIN_STACKS_KEPT and (
            len(_kept) > _MAX_STACKS_KEPT
            or sum(len(stack.data) for stack, _ in _kept.values()) > _MAX_BYTES_KEPT
        ):
            _kept.popitem(last=False)
        return _kept[key]
