"""Reading the stored bytes of an image that is known by its path."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from PIL import Image

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import SEPARATOR, ImageRef, is_url
from .containers.base import Cursor
from .containers.registry import container_of
from .decode.images import Content, Crop, Page, SharedImage
from .frames import names_video, read_frame
from .items import Item
from .open_files import OpenFiles, key_of
from .remote import MAX_READS_AT_ONCE, read_bytes
from .stacks import read_page

CHANGED = (
    "not the image that was labelled: its content no longer matches the table's `hash`. If the "
    "picture is the same, empty that cell"
)
# Reading ahead starts with a few requests, and adds some whenever the consumer had to wait.
# These are round numbers, not tuned.
_FIRST_READS_AT_ONCE = 8
_READS_ADDED_PER_WAIT = 4
_MAX_BYTES_AHEAD = 256 << 20  # a bound on memory

_with_boxes = OpenFiles[SharedImage](64, lambda image: image.size_in_memory)


def read_content(item: Item) -> Content:
    """The image of a file, URL or archive member, still encoded. Any failure is an ImageError."""
    if item.error:
        raise ImageError(item.error)
    ref = item.ref
    content = _content(item, ref)
    if item.hash and content_hash(content, ref) != item.hash:
        raise ImageError(CHANGED)
    return content


def content_hash(content: Content, ref: ImageRef | None = None) -> str:
    """The SHA-256 of a file's bytes. A frame or box of it, if `ref` names one, has its own."""
    if isinstance(content, Page | Crop):
        return content.hash
    if isinstance(content, Image.Image):
        is_deep = content.mode.startswith(("I", "F"))  # RGB would clip these at 255.
        pixels = content if is_deep else content.convert("RGB")
        content = f"{content.size}".encode() + pixels.tobytes()
    whole = hashlib.sha256(content).hexdigest()
    return whole if ref is None else ref.hash_within(whole)


def hash_or_empty(item: Item) -> str:
    """The hash of what is at the item's path now. It is empty if that cannot be read."""
    if item.error:
        return ""
    ref = item.ref
    try:
        return content_hash(_content(item, ref), ref)
    except ImageError:
        return ""


def _content(item: Item, ref: ImageRef) -> Content:
    if ref.box is None:
        return item.content if isinstance(item.content, Image.Image) else _image(item, ref)
    whole = ref.without_box()

    def opened() -> SharedImage:
        image = _image(item, whole)
        return SharedImage(
            image, image.file_hash if isinstance(image, Page) else content_hash(image)
        )

    shared = _with_boxes.get(key_of(whole, item.content), opened)
    return Crop(shared, ref.box, ref.hash_within(shared.file_hash))


def _image(item: Item, ref: ImageRef) -> bytes | Page:
    if names_video(ref):
        return read_frame(ref)
    if ref.frame is not None:
        return read_page(ref, item.content, _read)
    return item.content if isinstance(item.content, bytes) else _read(ref)


def _read(ref: ImageRef) -> bytes:
    return container_of(ref).read(ref) if ref.member else read_bytes(ref)


def _with_content(item: Item) -> Item:
    try:
        return replace(item, content=_read(item.ref))
    except ImageError as error:
        return replace(item, error=str(error))


def fetched_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, with the remote ones read already, as many at once as latency needs."""
    pending: deque[Future[Item] | Item] = deque()
    depth, typical_size = _FIRST_READS_AT_ONCE, 1.0
    pool = ThreadPoolExecutor(MAX_READS_AT_ONCE, "tau-probe-read")  # Threads start when needed.
    try:
        for item in items:
            is_remote = item.is_unread and is_url(item.path) and not item.ref.region
            pending.append(pool.submit(_with_content, item) if is_remote else item)
            while pending and (len(pending) >= depth or isinstance(pending[0], Item)):
                first = pending.popleft()
                if isinstance(first, Future):
                    if not first.done():
                        depth += _READS_ADDED_PER_WAIT
                    first = first.result()
                    size = len(first.content) if isinstance(first.content, bytes) else 0
                    # A moving average, which jumps at once when a large file arrives.
                    typical_size = max(0.9 * typical_size + 0.1 * size, size / 2, 1)
                    affordable = max(2, int(_MAX_BYTES_AHEAD / typical_size))
                    depth = min(depth, MAX_READS_AT_ONCE, affordable)
                yield first
        for each in pending:
            yield each.result() if isinstance(each, Future) else each
    finally:
        pool.shutdown(cancel_futures=True)


def is_unread_member(item: Item) -> bool:
    return item.is_unread and SEPARATOR in item.path and bool(item.ref.member)


class MemberReader:
    """Reads batches of archive members, for one thread.

    `read_content` streams an archive that cannot seek from its start, for each member. This passes
    over it once for a whole batch, and the next batch goes on from where that one stopped.
    """

    def __init__(self) -> None:
        self._cursor: Cursor | None = None

    def fill(self, items: Iterable[Item]) -> list[Item]:
        """The same items. Each that names a member has its content, or an error."""
        filled = list(items)
        by_archive: dict[ImageRef, dict[int, str]] = defaultdict(dict)
        for place, item in enumerate(filled):
            if is_unread_member(item):
                ref = item.ref
                by_archive[ref.whole_file()][place] = ref.member
        for archive, members in by_archive.items():
            found = self._find(archive, set(members.values()))
            for place, member in members.items():
                read = found[member]
                filled[place] = replace(filled[place], content=read.content, error=read.error)
        return filled

    def _find(self, archive: ImageRef, members: set[str]) -> dict[str, Item]:
        container = container_of(archive)
        if container.can_seek():
            return {m: _with_content(Item.at(archive.of_member(m))) for m in _by_row(members)}
        if self._cursor is None or self._cursor.container.archive != container.archive:
            self._cursor = Cursor(container)
        return self._cursor.find(members)


def with_members(items: Iterable[Item]) -> list[Item]:
    """One batch of `MemberReader`."""
    return MemberReader().fill(items)


def in_reading_order(paths: Iterable[str]) -> Iterator[Item]:
    """Items for these paths, reordered so that reading them takes one pass over each archive.

    A member that its archive no longer holds may be left out.
    """
    by_archive: dict[ImageRef, dict[str, list[str]]] = defaultdict(dict)
    for item in map(Item, paths):
        if is_unread_member(item):
            ref = item.ref
            by_archive[ref.whole_file()].setdefault(ref.member, []).append(item.path)
        else:
            yield item
    for archive, wanted in by_archive.items():
        container = container_of(archive)
        if container.can_seek():
            yield from (Item(path) for member in _by_row(wanted) for path in wanted[member])
            continue
        for found in container.stream(Counter()):
            for path in wanted.pop(found.ref.member, []):
                yield Item(path, content=found.content, error=found.error)
            if not wanted:
                break


def _by_row(members: Iterable[str]) -> list[str]:
    """This puts Parquet's row numbers in order, so that each row group is read once."""
    return sorted(members, key=lambda member: (len(member), member))
