"""Merging a tool's labels into the label table. An earlier label is never dropped or changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from tau_probe.data.fetch import hash_or_empty, with_members
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source
from tau_probe.data.table_paths import locate
from tau_probe.data.table_reader import read_table
from tau_probe.data.table_writer import check_table_output, holds_predictions, write_table
from .incoming import read_export
from .matching import Match, match

_COLUMNS = ("path", "label", "picked", "hash")


@dataclass
class Merge:
    """Each list holds one line of text for each image that was not taken."""

    added: int = 0
    unchanged: int = 0
    total: int = 0
    conflicts: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)


def merge_labels(
    export: PathLike, pool: Any, out: PathLike = "labels.csv", *, root: PathLike | None = None
) -> Merge:
    """Add the labels in `export` to the table `out`, with each image's path in `pool`."""
    out = Path(out)
    check_table_output(out, may_hold_labels=True)
    answers = read_export(export, root)
    if not answers:
        raise TauProbeError(f"{export} names no images.")
    matches = match(answers, Source(pool, labelled=False, root=root))
    if not any(found.paths for found in matches):
        names = some([answer.name for answer in answers])
        raise TauProbeError(f"None of the images in {export} is in the pool: {names}.")
    with _one_at_a_time(out):
        spell = Spellings()
        rows = _earlier_rows(out, root, spell)
        merge = _merge(rows, matches, spell, str(export))
        if merge.added:
            columns = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)], str)
            write_table(out, columns, rows, root)
    return merge


@contextmanager
def _one_at_a_time(out: Path) -> Iterator[None]:
    """Two merges at once would each rewrite the table without the other's labels."""
    from filelock import FileLock

    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(f".{out.name}.lock")):
        yield


def _earlier_rows(out: Path, root: PathLike | None, spell: Spellings) -> list[dict[str, str]]:
    rows = []
    for line, row in read_table(out) if out.exists() and out.stat().st_size else []:
        if holds_predictions(row):
            raise TauProbeError(f"{out} is a table of scores, not labels. Choose another --out.")
        if not all(is_text(cell) for name, cell in row.items() if name != "path"):
            raise TauProbeError(f"{out}, line {line} {SAVE_AS_UTF8}.")
        if not row["path"].strip():
            raise TauProbeError(f"{out}, line {line}: the path is empty.")
        spell(row.get("label"), f"{out}, line {line}")
        rows.append({**row, "path": absolute(locate(row["path"], root or out.parent))})
    unhashed = [row for row in rows if not row.get("hash")]
    for row, item in zip(
        unhashed, with_members(Item(row["path"]) for row in unhashed), strict=True
    ):
        row["hash"] = hash_or_empty(item)
    return rows


def _merge(
    rows: list[dict[str, str]], matches: list[Match], spell: Spellings, export: str
) -> Merge:
    merge = Merge()
    given: dict[str, tuple[Match, list[str]]] = {}
    for found in matches:
        name = found.answer.name
        labels = list(filter(None, (spell(label, export) for label in found.answer.labels)))
        if not labels:
            merge.skipped.append(name)
        elif len(found.paths) != 1:
            merge.unmatched.append(
                name + (f" (could be {some(found.paths)})" if found.paths else "")
            )
        else:
            given.setdefault(found.hash or found.paths[0], (found, []))[1].extend(labels)
    # A labelled row wins over an unlabelled one for the same image.
    ordered = sorted(rows, key=lambda row: bool(row.get("label", "").strip()))
    earlier = {key: row for row in ordered for key in (row["path"], row["hash"]) if key}
    for found, labels in given.values():
        path = found.paths[0]
        known = [earlier[key] for key in (path, found.hash) if key in earlier]
        before = next(filter(None, (spell(row.get("label"), export) for row in known)), None)
        if len(set(labels)) > 1:
            merge.conflicts.append(f"{path}: the export says {' and '.join(sorted(set(labels)))}")
        elif before == labels[0]:
            merge.unchanged += 1
        elif before:
            merge.conflicts.append(f"{path}: kept {before}; the export says {labels[0]}")
        else:
            if not known:
                rows.append({"path": path, "hash": found.hash})
            row = known[0] if known else rows[-1]
            row.update(label=labels[0], picked=row.get("picked") or found.answer.picked)
            merge.added += 1
    merge.total = sum(bool(row.get("label", "").strip()) for row in rows)
    return merge
