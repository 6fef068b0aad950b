"""Reading the stored bytes of an image that is known by its path."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from PIL import Image

from tau_probe.core.errors import ImageError
from .containers.archives import read_archive
from .items import Item, is_url, split_member
from .remote import MAX_READS_AT_ONCE, read_bytes

CHANGED = (
    "not the image that was labelled: its content no longer matches the table's `hash`. If the "
    "picture is the same, empty that cell"
)
_FIRST_READS_AT_ONCE = 8
_BYTES_AHEAD = 256 << 20


def read_content(item: Item) -> bytes | Image.Image:
    if item.error:
        raise ImageError(item.error)
    content = read_bytes(item.path) if item.content is None else item.content
    if item.hash and content_hash(content) != item.hash:
        raise ImageError(CHANGED)
    return content


def content_hash(content: bytes | Image.Image) -> str:
    if isinstance(content, Image.Image):
        deep = content.mode.startswith(("I", "F"))  # RGB would clip these at 255.
        content = (
            f"{content.size}".encode() + (content if deep else content.convert("RGB")).tobytes()
        )
    return hashlib.sha256(content).hexdigest()


def fetched_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, with the remote ones read already, as many at once as latency needs."""
    pending: deque[Future[Item] | Item] = deque()
    depth, mean_size = _FIRST_READS_AT_ONCE, 1.0
    pool = ThreadPoolExecutor(MAX_READS_AT_ONCE, "tau-probe-read")  # Threads start when needed.
    try:
        for item in items:
            is_remote = item.content is None and not item.error and is_url(item.path)
            pending.append(pool.submit(_fetched, item) if is_remote else item)
            while pending and (len(pending) >= depth or isinstance(pending[0], Item)):
                first = pending.popleft()
                if isinstance(first, Future):
                    waited, first = not first.done(), first.result()
                    size = len(first.content) if isinstance(first.content, bytes) else 0
                    mean_size = max(0.9 * mean_size + 0.1 * size, size / 2, 1)
                    affordable = max(2, int(_BYTES_AHEAD / mean_size))
                    depth = min(depth + 4 * waited, MAX_READS_AT_ONCE, affordable)
                yield first
        yield from (each.result() if isinstance(each, Future) else each for each in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _fetched(item: Item) -> Item:
    try:
        return replace(item, content=read_bytes(item.path))
    except ImageError as error:
        return replace(item, error=str(error))


def with_members(items: Iterable[Item]) -> list[Item]:
    """Fill in the items that point into archives, passing over each archive once."""
    items = list(items)
    wanted: dict[str, set[str]] = defaultdict(set)
    for item in items:
        file, member = split_member(item.path)
        if member and item.content is None and not item.error:
            wanted[file].add(item.path)
    found: dict[str, Item] = {}
    for file, paths in wanted.items():
        why = "not in the archive"
        for stored in read_archive(file, Counter()):
            if stored.path in paths:
                paths.remove(stored.path)
                found[stored.path] = stored
            elif stored.path == file:
                why = stored.error
            if not paths:
                break
        found |= {path: Item(path, error=why) for path in paths}
    return [
        replace(item, content=found[item.path].content, error=found[item.path].error)
        if item.path in found
        else item
        for item in items
    ]


def hash_or_empty(item: Item) -> str:
    try:
        return content_hash(read_content(replace(item, hash="")))
    except ImageError:
        return ""
