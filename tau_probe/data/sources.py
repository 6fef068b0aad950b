"""DATA and POOL: folders, tables, archives, URLs and in-memory images, as one stream of items."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.spellings import Spellings
from .containers.archives import read_archive
from .datasets import public_sets
from .datasets.collections import held_collection, is_collection
from .datasets.memory import IN_MEMORY, Held, held_images
from .decode.images import has_more_pages
from .fetch import fetched_ahead, with_members
from .file_list import Listing
from .files import Files
from .items import Item, is_archive, is_url, split_member
from .layouts import UNLABELLED_FOLDERS, Layout
from .remote import open_file
from .tables.items import is_table as is_table
from .tables.items import table_items as table_items
from .urls import concealed

_ROWS_PER_ARCHIVE_PASS = 1024
_ITEMS_SAMPLED_FROM = 5000  # where each must be read to be passed
_HAS_ONE_PAGE = re.compile(r"\.(jpe?g|png|webp|bmp|gif|avif|heic)$", re.IGNORECASE)


class Source:
    """The images that `data` names, in a stable order. It is listed once, when first needed.

    With `labelled`, items carry labels and mistakes in them are errors. Without it, folder names
    and label columns are never looked at.
    """

    def __init__(self, data: Any, *, labelled: bool, root: PathLike | None = None) -> None:
        self._data, self._labelled = data, labelled
        self._root = None if root is None else expanded(root)
        self._files = Files(labelled, self._root)
        self._in_archives: Counter[str] = Counter()
        self._begun: Iterator[Item] | None = None  # a pass that `sample` has looked into
        self.is_rereadable = not isinstance(data, Iterator)

    @property
    def passed_over(self) -> Counter[str]:
        return self._files.passed_over + self._in_archives

    def __iter__(self) -> Iterator[Item]:
        begun, self._begun = self._begun, None
        return begun or self._items()

    def stream(self) -> Iterator[Item]:
        """The items for one pass that decodes them: read ahead, and with skipped pages reported."""
        stacks, count = list[str](), 0
        for item in fetched_ahead(self):
            if _has_more_pages(item):
                count += 1
                stacks += [item.path or "one in memory"] * (count <= 3)
            yield item
        if stacks:
            warn(
                f"Pages or frames after the first were skipped in {count:,} of the files, such as "
                f"{some(stacks)}. To read them, save each as its own file."
            )

    def count(self) -> int | None:
        """How many items there are, if that is cheap to learn. It also finds mistakes early."""
        if not self.is_rereadable:
            return None
        counts = [
            part.count if isinstance(part, Held) else None if part.has_archives else part.files
            for part in self._parts
        ]
        return None if None in counts else sum(count or 0 for count in counts)

    def files(self) -> Iterator[Item]:
        """The images and unopened archives, where `data` is paths."""
        return (item for part in self._parts if isinstance(part, Listing) for item in part)

    def sample(self, size: int, matters: Callable[[Item], bool]) -> list[Item]:
        """About `size` items from all over the source. No later pass misses any.

        Where passing over an item means reading it, they are the first ones, unless one of those
        `matters`.
        """
        count = self.count()
        if count is not None and all(isinstance(part, Listing) for part in self._parts):
            return with_members(islice(self.files(), 0, None, max(1, count // size)))
        items = iter(self)
        head = list(islice(items, size))
        self._begun = chain(head, items)
        if len(head) < size or not any(map(matters, head)) or not self._can_restart():
            return head
        self._begun, kept, step = None, [], 1
        for number, item in enumerate(islice(chain(head, items), _ITEMS_SAMPLED_FROM)):
            kept += [item] * (number % step == 0)
            if len(kept) == 2 * size:
                kept, step = kept[::2], 2 * step
        return kept

    def _can_restart(self) -> bool:
        unsized = (isinstance(part, Held) and part.count is None for part in self._parts)
        return self.is_rereadable and not any(unsized)

    @cached_property
    def _parts(self) -> list[Listing | Held]:
        if not self.is_rereadable:
            return []
        alone = isinstance(self._data, str | os.PathLike)
        parts: list[Listing | Held] = []
        for are_paths, group in groupby(entries(self._data), lambda entry: isinstance(entry, str)):
            if are_paths:
                parts.append(
                    Listing(i for path in group for i in self._files.of(path, alone=alone))
                )
            else:
                parts += map(self._held, group)
        return parts

    def _held(self, entry: Any) -> Held:
        if isinstance(entry, Item):
            return Held(None if is_archive(entry.path) else 1, lambda: iter([entry]))
        if is_collection(entry):
            return held_collection(entry, labelled=self._labelled, root=self._root)
        return held_images(entry)

    def _items(self) -> Iterator[Item]:
        self._in_archives = Counter()
        if self.is_rereadable:
            found = self._opened(chain.from_iterable(self._parts))
        else:  # Nothing is asked of a live stream before its last item has been passed on.
            parts = (
                self._files.of(entry, alone=False) if isinstance(entry, str) else self._held(entry)
                for entry in entries(self._data)
            )
            found = chain.from_iterable(map(self._opened, parts))
        for item in found:
            yield item if self._labelled or item.label is None else replace(item, label=None)

    def _opened(self, files: Iterable[Item]) -> Iterator[Item]:
        for are_members, group in groupby(files, _points_into_archive):
            while are_members and (members := list(islice(group, _ROWS_PER_ARCHIVE_PASS))):
                yield from with_members(members)
            for item in group:
                if item.content is None and is_archive(item.path):
                    yield from self._members(item)
                else:
                    yield item

    def _members(self, archive: Item) -> Iterator[Item]:
        inside = read_archive(archive.path, self._in_archives, labelled=self._labelled)
        spell, layout = Spellings(), Layout(archive.path, joint=None)
        for item in inside:
            label = None
            if self._labelled and not (item.error and item.path == archive.path):
                layout.add_image(split_member(item.path)[1])
                label = archive.label if item.label is None else item.label
                label = None if label in UNLABELLED_FOLDERS else spell(label, archive.path)
            yield replace(item, label=label, group=item.group or archive.group)
        layout.check(by_last_folder=True)


def entries(data: Any) -> Iterator[Any]:
    """Flatten one or many inputs. Paths come out as strings."""
    if isinstance(data, str) and data.startswith(public_sets.SCHEME):
        yield public_sets.local_copy(data)
    elif isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        yield concealed(path) if is_url(path) else os.path.expanduser(path)
    elif isinstance(data, (Item, Embeddings)) or is_collection(data):
        yield data
    elif getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O"):  # an array of paths
        yield from entries(list(data))
    elif isinstance(data, IN_MEMORY):
        yield data
    elif isinstance(data, Iterable):
        if isinstance(data, dict) and any(map(is_collection, data.values())):
            raise TauProbeError(f"This holds several splits: {some(list(data))}. Pass one of them.")
        for entry in data:
            yield from entries(entry)
    else:
        raise TauProbeError(
            "Images must be paths, bytes, PIL images, arrays, a DataFrame or a Dataset, not "
            f"{type(data).__name__}."
        )


def _points_into_archive(item: Item) -> bool:
    return item.content is None and not item.error and bool(split_member(item.path)[1])


def _has_more_pages(item: Item) -> bool:
    if isinstance(item.content, bytes):
        return has_more_pages(io.BytesIO(item.content))
    if item.content is None and not item.error and not _HAS_ONE_PAGE.search(item.path):
        with suppress(OSError, TauProbeError), open_file(item.path) as file:
            return has_more_pages(file)
    return False
