"""Reading the stored bytes of an image that is known by its path."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from PIL import Image

from tau_probe.core.errors import ImageError, brief
from .archives import read_archive
from .items import Item, check_size, split_member
from .remote import open_file


def read_content(item: Item) -> bytes | Image.Image:
    if item.error:
        raise ImageError(item.error)
    if item.content is not None:
        return item.content
    try:
        with open_file(item.path) as file:
            check_size(file.seek(0, os.SEEK_END))
            file.seek(0)
            return file.read()
    except ImageError:
        raise
    except Exception as error:  # Each remote file system has its own error types.
        raise ImageError(f"cannot read the file: {brief(error)}") from error


def content_hash(content: bytes | Image.Image) -> str:
    if isinstance(content, Image.Image):
        content = f"{content.size}".encode() + content.convert("RGB").tobytes()
    return hashlib.sha256(content).hexdigest()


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
        return content_hash(read_content(item))
    except ImageError:
        return ""
