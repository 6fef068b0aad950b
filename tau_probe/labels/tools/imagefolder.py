"""Hugging Face's imagefolder: images beside a `metadata.csv`."""

from dataclasses import asdict
from pathlib import Path

from tau_probe.core.rows import metadata_table
from tau_probe.data.tables.items import PATH_COLUMNS
from tau_probe.data.tables.writer import write_table
from tau_probe.labels.records import ToolBatch

TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_COLUMNS = {"file_name": str, "label": str, "rank": int, "predicted": str, "reason": str}


def write(folder: Path, batch: ToolBatch) -> None:
    # Another column that could name the image would be taken for the copy's name.
    picks = [copy.pick for copy in batch.copies]
    headings, cells = metadata_table(picks, taken=[*_COLUMNS, *PATH_COLUMNS])
    rows = (
        {
            **asdict(copy.pick),
            **own,
            "file_name": copy.name,
            "label": copy.pick.predicted if batch.suggest else None,
        }
        for copy, own in zip(batch.copies, cells, strict=True)
    )
    write_table(folder / TABLES[0], _COLUMNS | dict.fromkeys(headings, str), rows)
