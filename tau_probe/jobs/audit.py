"""`audit`: likely wrong labels, strays, copies and leaks in a set of images."""

import re
from collections import Counter
from dataclasses import asdict
from typing import Unpack

import torch

from tau_probe.audits.findings import Audit, Finding, examine
from tau_probe.audits.inputs import gather
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.files import (
    PathLike,
    check_apart,
    check_not_an_input,
    check_report_output,
    expanded,
)
from tau_probe.core.rows import PLACE_COLUMNS, place_columns
from tau_probe.data.input_types import Images
from tau_probe.data.tables.conflicts import allowing_conflicts
from tau_probe.data.tables.paths import PathWriter, portable
from tau_probe.data.tables.reader import read_table
from tau_probe.data.tables.writer import check_table_output, write_table
from tau_probe.encode.reader import Reader
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderOptions, EncoderSettings

MAX_IMAGES = 2_000_000  # a bound on memory, which holds every feature and a small picture of each
COLUMNS = {
    "path": str,
    "label": str,
    "issue": str,
    "severity": float,
    "suggested": str,
    "related": str,
}


def audit(
    data: Images,
    *,
    against: Images | None = None,
    out: PathLike | None = None,
    report: PathLike | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    strict: bool = False,
    seed: int = 0,
    **options: Unpack[EncoderOptions],
) -> Audit:
    """Find likely wrong labels, strays that belong to no class, copies, and leaks.

    Args:
        data: Images or their stored embeddings. Without labels, only strays and copies are found.
        against: Another set, such as the test images. A copy across the two is a leak.
        out: A table to write.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        strict: Fail at the first unreadable image.
        seed: The source of every random choice.
        **options: The backbone, and how to run it.

    Returns:
        `findings`, each with the table's columns; `overlaps` between classes, each with `first`,
            `second` and `share`; the counts `images` and `left_out`; and `not_checked`, the reason
            for each issue that was not looked for.

    Examples:
        >>> found = audit("train/", against="train/red/r000.png", backbone=model).findings
        >>> [each.path for each in found if each.issue == "leak"]
        ['train/red/r000.png']
    """
    if out is not None:
        check_table_output(out, may_hold_labels=_is_an_audit(out))
        check_not_an_input(out, [data, against])
    check_report_output(report)
    check_apart(out, report)
    with allowing_conflicts():
        readers = [Reader(data, labelled=True, root=root, fps=fps, strict=strict).require_images()]
    if against is not None:
        readers.append(
            Reader(against, labelled=False, root=root, fps=fps, strict=strict).require_images()
        )
    total = sum(reader.total or 0 for reader in readers)
    require(total <= MAX_IMAGES, f"audit takes {MAX_IMAGES:,} images at most. Split the set.")
    encoder = choose_encoder(readers[0], EncoderSettings(**options))
    generator = torch.Generator().manual_seed(seed)
    found = examine(gather(readers, encoder, generator), generator)
    left_out: Counter[str] = Counter()
    for reader in readers:
        left_out += Counter(reader.left_out())
    found.left_out = dict(left_out)
    if out is not None:
        _write(out, found, root)
    if report is not None:
        from tau_probe.report.audit import write_audit_report

        write_audit_report(report, found, encoder.spec.preprocessing if encoder else None, out)
    return found


def _is_an_audit(table: PathLike) -> bool:
    """Whether this is an earlier audit that is safe to replace: nobody has corrected its labels."""
    headings: dict[str, str] = {}
    try:
        rows = read_table(table, ("path",), headings)
        edited = any(row.get("label") and row["label"] == row.get("suggested") for _, row in rows)
    except TauProbeError:
        return False
    return [name for name in headings if name not in PLACE_COLUMNS] == list(COLUMNS) and not edited


def _write(out: PathLike, found: Audit, root: PathLike | None) -> None:
    folder = expanded(out).parent if root is None else expanded(root)
    relative = PathWriter(folder)

    def placed(name: str) -> str:  # A row of bare features has a number for a name, and no folder.
        return str(folder / name) if re.fullmatch(r"(against, )?row \d+", name) else name

    def cells(each: Finding) -> dict[str, object]:
        related = portable(relative(placed(each.related))) if each.related else None
        return (
            asdict(each)
            | {"path": placed(each.path), "related": related}
            | found.places.get(each.path, {})
        )

    records = list(map(cells, found.findings))
    write_table(out, COLUMNS | place_columns(records), records, folder)
