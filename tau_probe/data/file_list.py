"""The files of a source, listed once and read back as often as needed."""

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import islice
from operator import attrgetter

from .items import Item

_ITEMS_PER_BLOCK = 1024  # a round number, not tuned
_FIELDS = tuple(field.name for field in fields(Item) if field.name != "content")


class FileList:
    """Holds items compressed. Paths are alike, so that takes about 10 bytes a file."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._blocks: list[bytes] = []
        self.files = 0
        self.archives = 0  # how many of the files are archives
        remaining = iter(items)
        while block := list(islice(remaining, _ITEMS_PER_BLOCK)):
            self._blocks.append(zlib.compress(to_json(block).encode(), level=1))
            self.files += len(block)
            self.archives += sum(item.is_archive for item in block)

    def __iter__(self) -> Iterator[Item]:
        for block in self._blocks:
            yield from from_json(zlib.decompress(block))


def to_json(items: Iterable[Item]) -> str:
    """Without their content. The text holds the secrets of signed URLs, so never store it."""
    return json.dumps(list(map(attrgetter(*_FIELDS), items)))


def from_json(text: str | bytes) -> list[Item]:
    return [Item(**dict(zip(_FIELDS, values, strict=True))) for values in json.loads(text)]
