"""The audited images' pixels, read again once their features are known."""

import io
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tau_probe.core import progress
from tau_probe.core.errors import ImageError
from tau_probe.data.decode.images import Content, decode
from tau_probe.data.fetch import content_hash, fetched_ahead, in_reading_order, read_content
from tau_probe.data.items import Item
from tau_probe.data.sources import Source
from tau_probe.data.thumbnails import preview
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.reader import Reader
from . import close_ups, pictures

_FILES_AT_ONCE = 64  # a bound on memory
_DETAILED_SIDE = 2 * pictures.SIDE  # the least that decoding for a miniature reduces a photo to


class Miniatures(NamedTuple):
    grey: Tensor  # uint8 [N, SIDE, SIDE]
    readable: Tensor  # [N]: which are filled in
    detailed: Tensor  # [N]: which images hold far more than their miniature shows


class Quality(NamedTuple):
    """Of two copies, the greater is the one to keep."""

    pixels: int = 0
    stored_bytes: int = 0


class ImageFiles:
    """`quality` holds the rows whose close-ups have been read."""

    def __init__(
        self, readers: list[Reader], paths: list[str], hashes: list[str], encoder: Encoder | None
    ) -> None:
        self._readers, self._paths, self._hashes = readers, paths, hashes
        self._decode = encoder.spec.preprocessing.decode if encoder else decode
        self.quality: dict[int, Quality] = {}

    def miniatures(self) -> Miniatures:
        count = len(self._paths)
        grey = np.zeros((count, pictures.SIDE, pictures.SIDE), np.uint8)
        readable, detailed = np.zeros((2, count), bool)

        def keep(rows: list[int], content: Content) -> None:
            grey[rows], size = self._decode(
                content, lambda image: (pictures.miniature(image), image.size), pictures.SIDE
            )
            readable[rows], detailed[rows] = True, min(size) >= _DETAILED_SIDE

        self._read(range(count), keep, "Reading pictures")
        return Miniatures(*map(torch.from_numpy, (grey, readable, detailed)))

    @contextmanager
    def close_ups(self, rows: list[int]) -> Iterator[Callable[[int], Tensor | None]]:
        """A function that gives any of these rows' RGB picture, or None if its file has gone.

        They wait in a temporary file, because under a fixed camera every image needs one.
        """
        spans: dict[int, tuple[int, int]] = {}
        lock = threading.Lock()
        with tempfile.TemporaryFile() as spill:

            def keep(rows: list[int], content: Content) -> None:
                jpeg, (width, height) = self._decode(
                    content, lambda image: (preview(image, close_ups.SIDE), image.size)
                )
                quality = Quality(width * height, len(content) if isinstance(content, bytes) else 0)
                with lock:
                    spans.update(dict.fromkeys(rows, (spill.tell(), len(jpeg))))
                    self.quality.update(dict.fromkeys(rows, quality))
                    spill.write(jpeg)

            def picture(row: int) -> Tensor | None:
                if row not in spans:
                    return None
                start, length = spans[row]
                spill.seek(start)
                pixels = np.array(Image.open(io.BytesIO(spill.read(length))))
                return torch.from_numpy(pixels).permute(2, 0, 1).float()

            if rows:
                self._read(rows, keep, "Reading look-alikes")
            yield picture

    def _read(
        self, rows: Iterable[int], keep: Callable[[list[int], Content], None], title: str
    ) -> None:
        """Call `keep`, from several threads, with each file and the rows that have its content."""
        unread: dict[str, list[int]] = defaultdict(list)
        paths = {}
        for row in rows:
            unread[self._hashes[row] or self._paths[row]].append(row)
            paths[row] = self._paths[row]
        named = set(paths.values())

        def read(item: Item) -> None:
            with suppress(ImageError):
                content = read_content(item)
                for key in (content_hash(content), item.path or "?"):
                    if found := unread.pop(key, None):
                        keep(found, content)

        def remaining() -> Iterator[str]:
            """Stored features name their files, which are read once the listed images are done."""
            yield from [paths[row] for rows in unread.values() for row in rows if paths[row]]

        listed = chain.from_iterable(reader.items() for reader in self._readers)
        with (
            progress.task(title, len(paths)) as advance,
            ThreadPoolExecutor(torch.get_num_threads()) as threads,
        ):
            for items in (
                (item for item in listed if item.path in named),
                Source(in_reading_order(remaining()), labelled=False),
            ):
                ahead = fetched_ahead(items)
                while part := list(islice(ahead, _FILES_AT_ONCE)):
                    advance(len(list(threads.map(read, part))))
