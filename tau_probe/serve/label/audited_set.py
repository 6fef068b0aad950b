"""The images that were audited, and their way into the label table, where they are corrected."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tau_probe.audits.findings import Finding
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError, require, some, warn
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import Row
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import entries, read_ahead
from tau_probe.data.tables.conflicts import allowing_conflicts
from tau_probe.encode.reader import Reader
from tau_probe.labels.merge import fill_metadata
from tau_probe.labels.table import LabelRow, LabelTable
from .audit_table import COPY, LEAK


@dataclass(frozen=True)
class AuditedSet:
    entries: list[Any]  # those of the pool, without the other set of a leak
    images: dict[str, Row]  # those that the findings name, by path, with their hashes
    root: PathLike | None
    fps: float | None

    @classmethod
    def of(
        cls, pool: Images, findings: list[Finding], root: PathLike | None, fps: float | None
    ) -> "AuditedSet":
        ours = {each.path for each in findings}
        ours |= {each.related for each in findings if each.issue == COPY and each.related}
        theirs = {each.related for each in findings if each.issue == LEAK and each.related} - ours
        named = ours | theirs
        # A remote stack is listed as one file until it has been read.
        named |= {str(ImageRef.parse(path).without_region()) for path in named}
        audited = []
        images: dict[str, Row] = {}
        for entry in entries(pool):
            listed = listed_items(entry, root, fps, labelled=False)
            found = map(_as_row, with_downloads(i for i in listed if absolute(i.path) in named))
            here = {row.path: row for row in found}
            if theirs.isdisjoint(here) or not ours.isdisjoint(here):
                audited.append(entry)
            images |= here
        # The other set need not be given: its images are only shown.
        return cls(audited, {path: Row(path) for path in sorted(theirs)} | images, root, fps)

    def copy_into(self, table: LabelTable, findings: list[Finding]) -> int:
        """Add the images that the table lacks, or `fit` would miss them. Return how many.

        Those that it has keep their labels.
        """
        listed = {row.path for row in table.rows() if row.label or row.reviewed}
        try:
            data = self._as_audited(table, findings)
        except TauProbeError:
            if not (listed and all(each.path in listed for each in findings if each.label)):
                raise
            data = []  # The table itself was audited, and the pool only says where its images are.
        with table.editing() as rows:
            if any(image.metadata() for image in self.images.values()):
                fill_metadata(
                    rows, data or listed_items(self.entries, self.root, self.fps, labelled=False)
                )
            return _add_missing(rows, data, table)

    def _as_audited(self, table: LabelTable, findings: list[Finding]) -> list[Item]:
        with allowing_conflicts():  # Both rows are copied, and the review asks which is right.
            listed = listed_items(self.entries, self.root, self.fps, labelled=True)
            data = [item for item in listed if not item.error]
        labels = defaultdict(set)
        for item in data:
            labels[absolute(item.path)].add(item.label)
        require(
            all(each.label in labels.get(each.path, {each.label}) for each in findings),
            f"The pool's labels are not those that were audited, and {table.path} lacks them. Give "
            f"the audited data as the pool, or the audited table as {argument('out')}.",
        )
        return data


def _add_missing(rows: list[LabelRow], data: list[Item], table: LabelTable) -> int:
    settled = {row.path: row for row in rows if row.label or row.reviewed}
    blank = {row.path: place for place, row in enumerate(rows) if row.path not in settled}
    given = {(absolute(item.path), item.label): item for item in data}
    paths = {path for path, _ in given}
    elsewhere = {row.hash: row for row in rows if row.hash and row.label and row.path not in paths}
    # `fit` takes an image with no label as known. A pool must not join labelled data that way.
    has_classes = any(row.label not in (None, JUNK) for row in rows)
    with_unlabelled = not has_classes or any(label for _, label in given)
    wanted = (
        item
        for (path, label), item in given.items()
        if path not in settled and (label or (with_unlabelled and path not in blank))
    )
    differing = [
        path
        for path, row in settled.items()
        if path in paths
        and not row.reviewed
        and not {(path, row.label), (path, None)} & given.keys()
    ]
    spellings = {row.label.lower(): row.label for row in rows if row.label}
    added = set()
    for found in map(_as_row, with_downloads(wanted)):
        row = replace(found, label=spellings.get((found.label or "").lower(), found.label))
        if row.hash in elsewhere and row.label not in (None, elsewhere[row.hash].label):
            differing.append(elsewhere[row.hash].path)
            continue
        if (place := blank.pop(row.path, None)) is None:
            rows.append(LabelRow(**row.values()))
        else:
            rows[place] = replace(rows[place], label=row.label, hash=row.hash)
        added.add(row.path)
    if differing and added:
        warn(
            f"{len(differing):,} images keep their label in {table.path}, which is not the "
            f"audited one: {some(differing)}."
        )
    return len(added)


def listed_items(
    data: Images, root: PathLike | None, fps: float | None, *, labelled: bool
) -> Iterator[Item]:
    """What is known about each image, of files and stored embeddings. Nothing is embedded."""
    reader = Reader(data, labelled=labelled, root=root, fps=fps)
    yield from reader.items()
    for stored in reader.stored():
        for chunk in stored.chunks({"features"}, labelled=labelled):
            yield from (Item(**row.values()) for row in chunk.embeddings.rows if row.path)


def with_downloads(items: Iterable[Item]) -> Iterator[Item]:
    """A remote image is read only if its hash is not known, as it is in stored embeddings."""
    for is_known, run in groupby(items, lambda item: bool(item.hash)):
        if is_known:
            yield from run
        else:
            yield from read_ahead(run)


def _as_row(item: Item) -> Row:
    content = item.hash or hash_or_empty(item)
    return replace(Row(**item.values()), path=absolute(item.path), hash=content)
