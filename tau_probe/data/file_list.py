"""The files of a source, listed once and read back as often as needed."""

import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

from .items import Item, is_archive
from .urls import SignedUrl, signed

_ITEMS_A_BLOCK = 1024


class Listing:
    """Compressed, as paths are alike: about 10 bytes a file."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._blocks: list[bytes] = []
        self.files, self.has_archives = 0, False
        remaining = iter(items)
        while block := list(islice(remaining, _ITEMS_A_BLOCK)):
            self._blocks.append(zlib.compress(to_json(block).encode(), 1))
            self.files += len(block)
            self.has_archives |= any(is_archive(item.path) for item in block)

    def __iter__(self) -> Iterator[Item]:
        return (item for block in self._blocks for item in from_json(zlib.decompress(block)))


def to_json(items: Iterable[Item]) -> str:
    """Without their content. The text holds the secrets of signed URLs, so never store it."""
    return json.dumps(
        [(i.path, _secret(i.path), i.label, i.picked, i.error, i.group, i.hash) for i in items]
    )


def _secret(path: str) -> str:
    return path.full if isinstance(path, SignedUrl) else ""


def from_json(text: str | bytes) -> list[Item]:
    return [
        Item(signed(path, full) if full else path, label, picked, None, *rest)
        for path, full, label, picked, *rest in json.loads(text)
    ]
