"""The test images that a probe gets wrong."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tau_probe.core.files import PathLike
from tau_probe.core.rows import Row, metadata_table
from tau_probe.data.tables.writer import write_table
from tau_probe.detect.evaluation import Measured
from .eval_sets import ScoredSets

# With `score` and `p_value`, `fit` and `update` refuse the table, as they do one of scores.
COLUMNS: dict[str, type] = {
    **dict.fromkeys(("path", "mistake", "data", "label", "predicted"), str),
    **dict.fromkeys(("confidence", "score", "p_value"), float),
}

Mistake = tuple[Row, dict[str, Any]]  # the image, and its record under `COLUMNS`


def mistakes_of(sets: ScoredSets) -> list[Mistake]:
    """Wrong labels, missed images and false alarms, each with the worst first."""
    classes, found = sets.detector.classes, list[Mistake]()
    for name, data in sets.known.items():
        is_wrong = data.labelled & (data.verdicts.label != data.truth)
        found += _listed("wrong label", name, data, is_wrong, data.verdicts.confidence, classes)
    if not sets.detector.calibration.can_flag:
        return found
    for name, data in sets.unfamiliar.items():
        found += _listed("missed", name, data, ~data.verdicts.is_ood, -data.verdicts.score, classes)
    for name, data in sets.known.items():
        flagged = data.verdicts.is_ood
        found += _listed("false alarm", name, data, flagged, data.verdicts.score, classes)
    return found


def _listed(
    mistake: str, name: str, data: Measured, mask: Tensor, severity: Tensor, classes: list[str]
) -> Iterator[Mistake]:
    said, about = data.verdicts, data.embeddings.rows
    order = severity.argsort(descending=True, stable=True)
    for number in order[mask[order]].tolist():
        row = about.row(number)
        figures = {key: getattr(said, key)[number] for key in ("confidence", "score", "p_value")}
        record = {
            "path": row.path,
            "mistake": mistake,
            "data": name,
            "label": row.label,
            "predicted": classes[int(said.label[number])] if classes else None,
            **{key: None if torch.isnan(value) else float(value) for key, value in figures.items()},
        }
        yield row, record


def write_mistakes(
    path: PathLike, by_probe: dict[str, list[Mistake]], root: PathLike | None
) -> None:
    """With the images' own columns, and with a column `probe` if there are two."""
    columns = COLUMNS | ({"probe": str} if len(by_probe) > 1 else {})
    rows = [row for mistakes in by_probe.values() for row, _ in mistakes]
    ours = [record | {"probe": name} for name, each in by_probe.items() for _, record in each]
    headings, theirs = metadata_table(rows, columns)
    records = (record | cells for record, cells in zip(ours, theirs, strict=True))
    write_table(path, columns | dict.fromkeys(headings, str), records, root)
