"""Merging a tool's labels into the label table. No earlier label is dropped or changed unasked."""

from collections import defaultdict
from dataclasses import dataclass, field

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.spellings import Spellings
from tau_probe.data.fetch import hash_or_empty, with_members
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item
from tau_probe.data.sources import Source
from .exports import read_export
from .matcher import Match, by_content, match
from .table import LabelTable, Row, row_of

_ROWS_AT_ONCE = 1024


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
    overwrite: bool = False,
) -> Merge:
    """Add the labels in a tool's export to a label table, with each image's path in the pool.

    Args:
        export: A filled-in table, a labelling tool's export, or class folders.
        pool: The images that the export is about.
        out: The label table. It is made if it is missing.
        root: The folder that the tables' paths start from, if not their own.
        overwrite: Let the export correct an earlier label.

    Returns:
        What was added, and what was not.

    Examples:
        >>> merge_labels("test/", "test/", "labels.csv").added
        30
    """
    table = LabelTable(out, root)
    table.check_writable()
    answers = read_export(export, root)
    if not answers:
        raise TauProbeError(f"{export} names no images.")
    source = Source(pool, labelled=False, root=root)
    matches = match(answers, source)
    if not any(found.paths for found in matches):
        names = some([_why_unmatched(found) for found in matches])
        raise TauProbeError(f"None of the images in {export} is in the pool: {names}.")
    spell = Spellings()
    with table.editing(spell) as rows:
        merge = Merge(changed=follow_content(rows, source))
        _take(_labels_given(matches, spell, str(export), merge), rows, overwrite, merge)
        merge.total = sum(bool(row.label) for row in rows)
    return merge


def follow_content(rows: list[Row], pool: Source) -> list[str]:
    """Give each row a hash, and the path where that content is now. Say which paths changed."""
    now: list[str] = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        items = with_members(Item(row.path) for row in rows[start : start + _ROWS_AT_ONCE])
        now += map(hash_or_empty, items)
    for row, content in zip(rows, now, strict=True):
        row.hash = row.hash or content
    stale = [(row, new) for row, new in zip(rows, now, strict=True) if row.hash != new]
    moved = by_content(pool, {row.hash for row, _ in stale})
    lines = []
    for row, content in stale:
        if row.hash in moved:
            lines.append(f"{row.path}: its row now names {moved[row.hash][0]}")
            row.path = moved[row.hash][0]
        elif content:
            lines.append(f"{row.path}: the image that was labelled is no longer in the pool")
    return lines


def _why_unmatched(found: Match) -> str:
    if found.path_changed:
        return f"{found.answer.name} (its content has changed)"
    return found.answer.name + (f" (could be {some(found.paths)})" if found.paths else "")


def _labels_given(
    matches: list[Match], spell: Spellings, export: str, merge: Merge
) -> list[tuple[Match, list[str]]]:
    given: dict[str, tuple[Match, list[str]]] = {}
    for found in matches:
        labels = list(filter(None, (spell(label, export) for label in found.answer.labels)))
        if not labels:
            merge.skipped.append(found.answer.name)
        elif len(found.paths) != 1:
            merge.unmatched.append(_why_unmatched(found))
        else:
            if found.path_changed:
                merge.changed.append(f"{found.answer.name}: its label went to {found.paths[0]}")
            given.setdefault(found.hash or found.paths[0], (found, []))[1].extend(labels)
    return list(given.values())


def _take(
    given: list[tuple[Match, list[str]]], rows: list[Row], overwrite: bool, merge: Merge
) -> None:
    earlier: dict[str, list[Row]] = defaultdict(list)
    for each in rows:
        for key in filter(None, (each.path, each.hash)):
            earlier[key].append(each)
    for found, labels in given:
        path, label = found.paths[0], labels[0]
        row = row_of(earlier[path] + earlier[found.hash], path, found.hash)
        if len(set(labels)) > 1:
            merge.conflicts.append(f"{path}: the export says {' and '.join(sorted(set(labels)))}")
        elif row is None:
            rows.append(Row(path, label, found.answer.picked, found.hash))
            merge.added += 1
        elif not row.label:
            row.label, row.picked = label, row.picked or found.answer.picked
            merge.added += 1
        elif row.label == label:
            merge.unchanged += 1
        elif overwrite:
            merge.corrected.append(f"{path}: {row.label} is now {label}")
            for copy in (row, *earlier[found.hash]):
                copy.label = copy.label and label
        else:
            merge.conflicts.append(f"{path}: kept {row.label}; the export says {label}")
