"""Merging a tool's labels into the label table. No earlier label is dropped or changed unasked."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.rows import Row
from tau_probe.core.spellings import Spellings
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source
from tau_probe.data.stacks import with_pages
from .exports import read_export
from .matcher import Match, by_content, match
from .table import LabelRow, LabelTable, find_row


@dataclass
class Merge:
    """What `merge_labels` did. Each list holds one line of text an image.

    Attributes:
        added: Images that had no label.
        unchanged: Images that had this label already.
        total: Labels in the table now.
        conflicts: Not taken, as the image has another label, or two in the export.
        skipped: Not labelled in the export.
        unmatched: Not taken, as no single image in the pool fits.
        changed: Paths that hold another image than when they were labelled.
        corrected: Earlier labels that `overwrite` replaced.
    """

    added: int = 0
    unchanged: int = 0
    total: int = 0
    conflicts: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)


def merge_labels(
    export: PathLike,
    pool: Images,
    out: PathLike = "labels.csv",
    *,
    root: PathLike | None = None,
    fps: float | None = None,
    overwrite: bool = False,
) -> Merge:
    """Add the labels in a tool's export to a label table, with each image's path in the pool.

    An image's `group` and your other columns come from the pool, or else from the export.

    Args:
        export: A filled-in table, a labelling tool's export, or class folders.
        pool: The images that the export is about.
        out: The label table. It is made if it is missing.
        root: The folder that the tables' paths start from, if not their own.
        fps: Frames to take from each second of a video; 2 by default.
        overwrite: Let the export correct an earlier label.

    Returns:
        What was added, and what was not.

    Examples:
        >>> merge_labels("test/", "test/", "labels.csv").added
        30
    """
    table = LabelTable(out, root)
    table.check_writable()
    annotations = read_export(export, root)
    if not annotations:
        raise TauProbeError(f"{export} names no images.")
    source = Source(pool, labelled=False, root=root, fps=fps)
    matches = match(annotations, source)
    if not any(found.images for found in matches):
        names = some([_why_unmatched(found) for found in matches])
        raise TauProbeError(f"None of the images in {export} is in the pool: {names}.")
    spell = Spellings()
    with table.editing(spell) as rows:
        merge = Merge(changed=follow_content(rows, source))
        if any(image.metadata() for found in matches for image in found.images):
            fill_metadata(rows, source)
        _add_labels(_labels_given(matches, spell, str(export), merge), rows, overwrite, merge)
        merge.total = sum(bool(row.label) for row in rows)
    return merge


def follow_content(rows: list[LabelRow], pool: Source) -> list[str]:
    """Give each row a hash, and the path where that content is now. Say which paths changed."""
    rows[:] = [page for row in rows for page in _by_page(row)]
    at_paths = Source([Item(row.path) for row in rows], labelled=False)
    hashes_now = {item.path: hash_or_empty(item) for item in at_paths}
    stale = []
    for place, row in enumerate(rows):
        now = hashes_now.get(row.path, "")
        if not row.hash:
            rows[place] = replace(row, hash=now)
        elif row.hash != now:
            stale.append(place)
    moved = by_content(pool, {rows[place].hash for place in stale})
    lines = []
    for place in stale:
        row = rows[place]
        if row.hash in moved:
            lines.append(f"{row.path}: its row now names {moved[row.hash].path}")
            rows[place] = replace(row, path=moved[row.hash].path)
        elif hashes_now.get(row.path):
            lines.append(f"{row.path}: the image that was labelled is no longer in the pool")
    return lines


def _by_page(row: LabelRow) -> list[LabelRow]:
    """A row that labels a whole stack becomes one for each page, as the pool's images are."""
    pages = list(with_pages([Item(row.path, hash=row.hash, group=row.group)])) if row.label else []
    if len(pages) < 2 or row.hash not in ("", hash_or_empty(Item(row.path))):
        return [row]
    first, *rest = (replace(row, path=p.path, hash=p.hash, group=p.group) for p in pages)
    return [first, *(replace(page, line=None) for page in rest)]


def fill_metadata(rows: list[LabelRow], pool: Iterable[Row]) -> None:
    """Fill in missing groups and user's cells from the pool, so that earlier labels have them."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        places[row.path].append(place)
    for image in pool if rows else ():
        if image.metadata():
            for place in places.get(absolute(image.path), []):
                rows[place] = rows[place].with_metadata_from(image)


def _why_unmatched(found: Match) -> str:
    name = found.annotation.name
    if found.path_changed:
        return f"{name} (its content has changed)"
    if found.images:
        return f"{name} (could be {some([image.path for image in found.images])})"
    return name


def _labels_given(
    matches: list[Match], spell: Spellings, export: str, merge: Merge
) -> list[tuple[Row, list[str]]]:
    """Each image that the export labels, with every label that it gives that image."""
    given: dict[str, tuple[Row, list[str]]] = {}
    for found in matches:
        annotation = found.annotation
        labels = list(filter(None, (spell(label, export) for label in annotation.labels)))
        if not labels:
            merge.skipped.append(annotation.name)
        elif len(found.images) != 1:
            merge.unmatched.append(_why_unmatched(found))
        else:
            image = replace(found.images[0], picked=annotation.row.picked)
            image = image.with_metadata_from(annotation.row)
            if found.path_changed:
                merge.changed.append(f"{annotation.name}: its label went to {image.path}")
            _, so_far = given.setdefault(image.hash or image.path, (image, []))
            so_far.extend(labels)
    return list(given.values())


def _add_labels(
    given: list[tuple[Row, list[str]]], rows: list[LabelRow], overwrite: bool, merge: Merge
) -> None:
    earlier: dict[str, list[int]] = defaultdict(list)  # places in `rows`, by path and by hash
    for number, row in enumerate(rows):
        for key in filter(None, (row.path, row.hash)):
            earlier[key].append(number)
    for image, labels in given:
        path, label = image.path, labels[0]
        if len(set(labels)) > 1:
            merge.conflicts.append(f"{path}: the export says {' and '.join(sorted(set(labels)))}")
            continue
        place = find_row(rows, earlier[path] + earlier[image.hash], image)
        if place is None:
            rows.append(LabelRow(**replace(image, label=label).values()))
            merge.added += 1
            continue
        row = rows[place] = rows[place].with_metadata_from(image)
        if not row.label:
            rows[place] = replace(row, label=label, picked=row.picked or image.picked)
            merge.added += 1
        elif row.label == label:
            merge.unchanged += 1
        elif overwrite:
            merge.corrected.append(f"{path}: {row.label} is now {label}")
            for copy in (place, *earlier[image.hash]):
                if rows[copy].label:
                    rows[copy] = replace(rows[copy], label=label)
        else:
            merge.conflicts.append(f"{path}: kept {row.label}; the export says {label}")
