"""DATA and POOL: folders, tables, archives, URLs and in-memory images, as one stream of items."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.image_ref import ImageRef, is_url
from tau_probe.core.kept_name import picked_of
from tau_probe.core.spellings import Spellings
from .containers.registry import count_images, new_container
from .datasets import public_sets
from .datasets.collections import held_collection, is_collection
from .datasets.memory import IN_MEMORY, HeldImages, held_images
from .fetch import MemberReader, fetched_ahead, is_unread_member, with_members
from .file_list import FileList
from .files import FileLister
from .frames import checked_fps, with_frames
from .items import Item
from .layouts import UNLABELLED_FOLDERS, FolderLayout
from .stacks import split, with_pages
from .urls import parse_given

_MEMBERS_PER_BATCH = 1024  # a bound on memory, as a batch's bytes are held
_MAX_ARCHIVES_COUNTED = 32  # Opening more would hold up a large job's start.
_MAX_ITEMS_SAMPLED_FROM = 5000  # a bound on time, where skipping an item means reading it


class Source:
    """The images that `data` names, in a stable order. It is listed once, when first needed.

    With `labelled`, items carry labels and mistakes in them are errors. Without it, folder names
    and label columns are never looked at. Each video gives `fps` frames a second.
    """

    def __init__(
        self, data: Any, *, labelled: bool, root: PathLike | None = None, fps: float | None = None
    ) -> None:
        self._data, self._labelled, self._fps = data, labelled, checked_fps(fps)
        self._root = None if root is None else expanded(root)
        self._files = FileLister(labelled, self._root)
        self._in_archives: Counter[str] = Counter()
        self._remote_pages: dict[str, int] = {}  # how many each remote stack was found to have
        self._begun: Iterator[Item] | None = None  # a pass whose first items `sample` has taken
        self.is_rereadable = not isinstance(data, Iterator)

    @property
    def passed_over(self) -> Counter[str]:
        return self._files.passed_over + self._in_archives

    def __iter__(self) -> Iterator[Item]:
        begun, self._begun = self._begun, None
        return begun or self._items()

    def stream(self) -> Iterator[Item]:
        """The items for one pass that decodes them. Only here is a remote stack found out."""
        return read_ahead(self, self._remote_pages)

    def count(self) -> int | None:
        """How many items there are, if that is cheap to learn. Listing also finds mistakes.

        A stack in an archive or at a URL counts as one.
        """
        if not self.is_rereadable:
            return None
        total, archives = 0, 0
        for part in self._parts:
            if isinstance(part, FileList):
                total += part.files - part.archives
                archives += part.archives
            elif part.count is None:
                return None
            else:
                total += part.count
        if not archives:
            return total
        if archives > _MAX_ARCHIVES_COUNTED:
            return None
        inside = count_images([item.ref for item in self.files() if item.is_archive])
        return None if inside is None else total + inside

    def files(self) -> Iterator[Item]:
        """The images and unopened archives, where `data` is paths."""
        return (item for part in self._parts if isinstance(part, FileList) for item in part)

    def sample(self, size: int, matters: Callable[[Item], bool]) -> list[Item]:
        """About `size` items from all over the source. No later pass misses any.

        Archives and images in memory must be read to be skipped. Their sample is therefore the
        first items, unless `matters` is true of one of those.
        """
        lists = [part for part in self._parts if isinstance(part, FileList) and not part.archives]
        if self.is_rereadable and len(lists) == len(self._parts):
            step = max(1, sum(part.files for part in lists) // size)
            return with_members(islice(self.files(), 0, None, step))
        items = iter(self)
        head = list(islice(items, size))
        self._begun = chain(head, items)
        if len(head) < size or not any(map(matters, head)) or not self._can_restart():
            return head
        self._begun = None
        return _evenly_spaced(islice(chain(head, items), _MAX_ITEMS_SAMPLED_FROM), size)

    def _can_restart(self) -> bool:
        unsized = (isinstance(part, HeldImages) and part.count is None for part in self._parts)
        return self.is_rereadable and not any(unsized)

    @cached_property
    def _parts(self) -> list[FileList | HeldImages]:
        if not self.is_rereadable:
            return []
        alone = isinstance(self._data, str | os.PathLike | ImageRef)
        parts: list[FileList | HeldImages] = []
        for are_paths, group in groupby(entries(self._data), is_path):
            if are_paths:
                parts.append(FileList(item for path in group for item in self._list(path, alone)))
            else:
                parts += map(self._held, group)
        return parts

    def _list(self, path: str | ImageRef, alone: bool) -> Iterator[Item]:
        ref = parse_given(path) if isinstance(path, str) else path
        return with_pages(with_frames(self._files.of(ref, alone=alone), self._fps))

    def _held(self, entry: Any) -> HeldImages:
        if isinstance(entry, Item):
            return HeldImages(None if entry.is_archive else 1, lambda: iter([entry]))
        if is_collection(entry):
            return held_collection(entry, labelled=self._labelled, root=self._root, fps=self._fps)
        return held_images(entry)

    def _items(self) -> Iterator[Item]:
        self._in_archives = Counter()
        members = MemberReader()
        parts: Iterable[Iterable[Item]]
        if self.is_rereadable:
            parts = [chain.from_iterable(self._parts)]
        else:  # One entry at a time, so that a live stream is never asked for more than is needed.
            parts = (
                self._list(entry, alone=False) if is_path(entry) else self._held(entry)
                for entry in entries(self._data)
            )
        for part in parts:
            for item in self._with_archives_read(part, members):
                if (picked := picked_of(item.path, item.picked)) != item.picked:
                    item = replace(item, picked=picked)
                yield item if self._labelled or item.label is None else replace(item, label=None)

    def _with_archives_read(self, files: Iterable[Item], members: MemberReader) -> Iterator[Item]:
        for are_members, group in groupby(files, is_unread_member):
            if are_members:
                while batch := list(islice(group, _MEMBERS_PER_BATCH)):
                    yield from with_pages(members.fill(batch))
                continue
            for item in group:
                if item.is_archive:
                    yield from with_pages(self._images_in(item))
                elif item.path in self._remote_pages:
                    yield from split(item, self._remote_pages[item.path])
                else:
                    yield item

    def _images_in(self, archive: Item) -> Iterator[Item]:
        inside = new_container(archive.ref).stream(self._in_archives, labelled=self._labelled)
        spell, layout = Spellings(), FolderLayout(archive.path, separator=None)
        for item in inside:
            label = None
            if self._labelled and item.path != archive.path:  # That one reports damage.
                layout.add_image(item.ref.member)
                label = archive.label if item.label is None else item.label
                label = None if label in UNLABELLED_FOLDERS else spell(label, archive.path)
            yield replace(item, label=label).with_metadata_from(archive)
        layout.check(by_last_folder=True)


def read_ahead(items: Iterable[Item], page_counts: dict[str, int] | None = None) -> Iterator[Item]:
    """The same items with the remote ones read, and so with a remote stack as its pages.

    `page_counts`, if given, is filled with how many pages each of those stacks has.
    """
    for item in fetched_ahead(_sharing_downloads(items)):
        if item.content is None or not is_url(item.path) or item.ref.member:
            yield item
            continue
        pages = list(with_pages([item]))
        if len(pages) > 1 and page_counts is not None:
            page_counts[item.path] = len(pages)
        yield from pages


def _sharing_downloads(items: Iterable[Item]) -> Iterator[Item]:
    """Parts of one remote file that follow each other are given its bytes, from one request."""
    for file, group in groupby(items, _remote_stack):
        if file is None:
            yield from group
            continue
        pages = list(group)
        if len(pages) > 1:  # A lone page is left to the decoding threads, which read many at once.
            (read,) = fetched_ahead([Item.at(file)])
            pages = [replace(page, content=read.content, error=read.error) for page in pages]
        yield from pages


def _remote_stack(item: Item) -> ImageRef | None:
    is_part = item.is_unread and is_url(item.path) and item.ref.region
    return item.ref.without_region() if is_part else None


def is_path(entry: Any) -> bool:
    return isinstance(entry, str | ImageRef)


def entries(data: Any) -> Iterator[Any]:
    """Flatten one or many inputs. A path comes out as a string, and a signed URL as an ImageRef."""
    if isinstance(data, str) and data.startswith(public_sets.SCHEME):
        yield public_sets.local_copy(data)
    elif isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        if is_url(path):
            ref = parse_given(path)
            yield path if str(ref) == path else ref
        else:
            yield os.path.expanduser(path)
    elif isinstance(data, Item | ImageRef | Embeddings) or is_collection(data):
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


def _evenly_spaced(items: Iterable[Item], size: int) -> list[Item]:
    """Between `size` and twice as many, from a stream whose length is not known."""
    kept: list[Item] = []
    step = 1
    for number, item in enumerate(items):
        if number % step == 0:
            kept.append(item)
        if len(kept) == 2 * size:
            kept, step = kept[::2], 2 * step
    return kept
